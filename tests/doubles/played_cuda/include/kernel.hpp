// What a CUDA kernel needs in order to be compiled for the CPU.
#pragma once

#include <crt/host_defines.h>
#include <math.h>
#include <stddef.h>

#include <cupy/atomics.cuh>
#include <initializer_list>
#include <utility>

struct Index {
    unsigned x, y, z;
};

struct Kernel {
    bool has_barriers;
    size_t parameter_count;
    const size_t* parameter_sizes;
    void (*run_thread)(void** arguments);
};

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __trap();
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

template <class A, class B>
auto min(A a, B b) {
    return b < a ? b : a;
}

template <class A, class B>
auto max(A a, B b) {
    return a < b ? b : a;
}

template <auto function, class Type = decltype(function)>
struct Describe;

template <auto function, class... Parameters>
struct Describe<function, void (*)(Parameters...)> {
    static constexpr size_t sizes[] = {sizeof(Parameters)..., 0};

    template <size_t... i>
    static void call(void** arguments, std::index_sequence<i...>) {
        function(*static_cast<Parameters*>(arguments[i])...);
    }

    static constexpr Kernel kernel(bool has_barriers) {
        return {has_barriers, sizeof...(Parameters), sizes,
                [](void** all) { call(all, std::index_sequence_for<Parameters...>()); }};
    }
};
