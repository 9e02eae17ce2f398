// Code that moves elements without looking at them.
#pragma once

#include <cstdint>
#include <cstring>

// The loader picks the copy that suits the processor.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define STARLOOM_VECTORISED [[gnu::target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")]]
#else
#define STARLOOM_VECTORISED
#endif

namespace starloom::array {

// They may alias anything, and a complex64 is aligned like a float.
template <int kSize>
struct ItemOf {
    struct [[gnu::may_alias]] Type {
        char bytes[kSize];
    };
};
template <>
struct ItemOf<1> {
    using Type = uint8_t;
};
template <>
struct ItemOf<2> {
    using Type [[gnu::may_alias]] = uint16_t;
};
template <>
struct ItemOf<4> {
    using Type [[gnu::may_alias]] = uint32_t;
};
template <>
struct ItemOf<8> {
    using Type [[gnu::may_alias, gnu::aligned(4)]] = uint64_t;
};

// Calls `call.operator()<size>()`.
template <class Call>
decltype(auto) with_item_size(int size, Call&& call) {
    switch (size) {
        case 1:
            return call.template operator()<1>();
        case 2:
            return call.template operator()<2>();
        case 4:
            return call.template operator()<4>();
        case 8:
            return call.template operator()<8>();
        case 16:
            return call.template operator()<16>();
        default:
            return call.template operator()<32>();
    }
}

// Copies a box of elements between two sets of strides. They must not overlap.
void copy_box(char* to, const int64_t* to_strides, const char* from, const int64_t* from_strides,
              const int64_t* extents, int ndim, int item_size);

// In these three, all arrays are contiguous but `source`. `chosen` counts the mask's true elements.
void compress(char* to, const char* from, const char* mask, int64_t count, int64_t chosen,
              int item_size);
void expand(char* to, const char* from, const char* mask, int64_t count, int64_t chosen,
            int item_size);
// The indices are int64, and lie between `-length` and `length - 1`.
void take(char* to, const char* source, int64_t stride, int64_t length, const char* indices,
          int64_t count, int item_size);

}  // namespace starloom::array
