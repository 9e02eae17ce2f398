// Conversions between NumPy's types, whose own loops for that are private.
#include <complex>
#include <type_traits>

#include "array/loop.hpp"

namespace starloom::array {
namespace {

struct Truth {
    uint8_t byte;  // any but zero is true
};

template <class T>
constexpr bool kIsComplex = requires { typename T::value_type; };

template <class To, class From>
To converted(From value) {
    if constexpr (std::is_same_v<From, Truth>) {
        return converted<To>(uint8_t(value.byte != 0));
    } else if constexpr (std::is_same_v<To, Truth>) {
        return {value != 0};
    } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                         sizeof(To) < 4) {
        return To(int32_t(value));
    } else {
        return To(value);
    }
}

// Both arrays are contiguous.
template <class From, class To>
void cast(char** arguments, const intptr_t* count, const intptr_t*, void*) {
    const From* in = reinterpret_cast<From*>(arguments[0]);
    To* out = reinterpret_cast<To*>(arguments[1]);
    for (intptr_t i = 0, n = *count; i < n; ++i) out[i] = converted<To>(in[i]);
}

template <class Call>
Loop::Function with_type(char code, Call&& call) {
    switch (code) {
        case '?':
            return call(Truth());
        case 'b':
            return call(int8_t());
        case 'B':
            return call(uint8_t());
        case 'h':
            return call(int16_t());
        case 'H':
            return call(uint16_t());
        case 'i':
            return call(int32_t());
        case 'I':
            return call(uint32_t());
        case 'l':
        case 'q':
            return call(int64_t());
        case 'L':
        case 'Q':
            return call(uint64_t());
        case 'f':
            return call(float());
        case 'd':
            return call(double());
        case 'F':
            return call(std::complex<float>());
        case 'D':
            return call(std::complex<double>());
        default:
            return nullptr;
    }
}

}  // namespace

Loop::Function cast_function(char from, char to) {
    static_assert(sizeof(long) == 8);
    if (const auto faster = faster_function("cast", {from, '-', '>', to})) return faster;
    return with_type(from, [&]<class From>(From) {
        return with_type(to, []<class To>(To) -> Loop::Function {
            // What a float that is out of range becomes in these depends on how NumPy was built.
            constexpr bool is_vague =
                std::is_floating_point_v<From> && std::is_unsigned_v<To> && sizeof(To) >= 4;
            if constexpr (is_vague || (kIsComplex<From> && !kIsComplex<To>)) {
                return nullptr;
            } else {
                return cast<From, To>;
            }
        });
    });
}

}  // namespace starloom::array
