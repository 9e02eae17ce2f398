#include "exec/c_call.hpp"

#include <bit>
#include <cstring>
#include <utility>

#include "pool/host_pool.hpp"

#if !defined(__x86_64__) && !defined(__aarch64__)
#error "Native task bodies need the x86-64 or AArch64 calling convention"
#endif

namespace starloom {
namespace {

template <size_t>
using Word = uint64_t;
template <size_t>
using Float = double;

template <class Result, size_t... W, size_t... F>
Result call(void* function, const uint64_t* words, const double* floats, std::index_sequence<W...>,
            std::index_sequence<F...>) {
    return reinterpret_cast<Result (*)(Word<W>..., Float<F>...)>(function)(words[W]...,
                                                                           floats[F]...);
}

// Copies between a strided array and `packed`, and returns the end of what it copied there.
char* copy(const sl_array& array, char* strided, int axis, char* packed, bool unpack) {
    const bool last_is_dense = axis == array.ndim - 1 && array.strides[axis] == array.itemsize;
    if (axis == array.ndim || last_is_dense) {
        size_t bytes = array.itemsize * (last_is_dense ? array.shape[axis] : 1);
        unpack ? std::memcpy(strided, packed, bytes) : std::memcpy(packed, strided, bytes);
        return packed + bytes;
    }
    for (int64_t i = 0; i < array.shape[axis]; ++i) {
        packed = copy(array, strided + i * array.strides[axis], axis + 1, packed, unpack);
    }
    return packed;
}

}  // namespace

uint64_t CCall::invoke(void* function, bool returns_float) {
    std::vector<std::pair<Indirect*, HostBuffer>> copies;
    for (Indirect& argument : indirect_) {
        void* pointer = &argument.bits;  // and the descriptor
        if (argument.passing >= Passing::Packed) {
            const sl_array& array = argument.array;
            size_t bytes = array.itemsize;
            for (int axis = 0; axis < array.ndim; ++axis) bytes *= array.shape[axis];
            char* packed = copies.emplace_back(&argument, bytes).second.data();
            copy(array, static_cast<char*>(array.data), 0, packed, false);
            pointer = packed;
        }
        values_[argument.index] = reinterpret_cast<uint64_t>(pointer);
    }

    uint64_t words[kMaxWords] = {};
    double floats[kMaxFloats] = {};
    uint64_t* word = words;
    double* next_float = floats;
    for (uint32_t i = 0; i < values_.size(); ++i) {
        if (floats_ >> i & 1) {
            *next_float++ = std::bit_cast<double>(values_[i]);
        } else {
            *word++ = values_[i];
        }
    }

    constexpr auto all_words = std::make_index_sequence<kMaxWords>();
    constexpr auto all_floats = std::make_index_sequence<kMaxFloats>();
    uint64_t result =
        returns_float
            ? std::bit_cast<uint64_t>(call<double>(function, words, floats, all_words, all_floats))
            : call<uint64_t>(function, words, floats, all_words, all_floats);

    for (auto& [argument, packed] : copies) {
        if (argument->passing != Passing::PackedAndWritten) continue;
        copy(argument->array, static_cast<char*>(argument->array.data), 0, packed.data(), true);
    }
    return result;
}

}  // namespace starloom
