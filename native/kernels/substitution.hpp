// Solves with a small triangle, on which OpenBLAS's trsm is far below its usual rate.
#pragma once

#include "kernels/matrix.hpp"

namespace starloom {

constexpr int kLargestTriangle = 16;

// Takes several columns of b at once, one in each lane of a few vectors.
template <class T, int kVectorBytes>
[[gnu::always_inline]] inline void substitute_in_lanes(Matrix<T> t, Matrix<T> b, bool lower,
                                                       bool unit) {
    typedef T Vector __attribute__((vector_size(kVectorBytes), may_alias));
    constexpr int kLanes = 128 / sizeof(T), kVectors = 128 / kVectorBytes;
    const int n = t.rows;
    auto row = [&](int step) { return lower ? step : n - 1 - step; };
    T factors[kLargestTriangle][kLargestTriangle];
    for (int i = 0; i < n; ++i) {
        for (int k = 0; k < i; ++k) factors[i][k] = t.at(row(i), row(k));
        factors[i][i] = unit ? 1 : 1 / t.at(row(i), row(i));
    }

    alignas(64) T x[kLargestTriangle][kLanes] = {};
    const int64_t pitch = b.row_major ? 1 : b.leading;
    for (int first = 0; first < b.columns; first += kLanes) {
        const int lanes = std::min(kLanes, b.columns - first);
        auto for_each_element = [&](auto&& move) {
            if (!b.row_major && lower && n == kLargestTriangle) {  // as in a Cholesky
                for (int lane = 0; lane < lanes; ++lane) {
                    T* column = &b.at(0, first + lane);
                    for (int i = 0; i < kLargestTriangle; ++i) move(column[i], x[i][lane]);
                }
                return;
            }
            for (int i = 0; i < n; ++i) {
                T* values = &b.at(row(i), first);
                for (int lane = 0; lane < lanes; ++lane) move(values[lane * pitch], x[i][lane]);
            }
        };
        for_each_element([](T& given, T& copy) { copy = given; });
        for (int i = 0; i < n; ++i) {
            Vector* const unknown = reinterpret_cast<Vector*>(x[i]);
            Vector sums[kVectors];
            for (int v = 0; v < kVectors; ++v) sums[v] = unknown[v];
            for (int k = 0; k < i; ++k) {
                const Vector* known = reinterpret_cast<const Vector*>(x[k]);
                for (int v = 0; v < kVectors; ++v) sums[v] -= factors[i][k] * known[v];
            }
            for (int v = 0; v < kVectors; ++v) unknown[v] = sums[v] * factors[i][i];
        }
        for_each_element([](T& given, T& copy) { given = copy; });
    }
}

#ifdef __x86_64__
template <class T>
[[gnu::target("avx2,fma")]] void substitute_with_avx2(Matrix<T> t, Matrix<T> b, bool lower,
                                                      bool unit) {
    substitute_in_lanes<T, 32>(t, b, lower, unit);
}
#endif

// b = inverse(t) b.
template <class T>
void substitute(Matrix<T> t, Matrix<T> b, bool lower, bool unit) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        return substitute_with_avx2(t, b, lower, unit);
    }
#endif
    substitute_in_lanes<T, 16>(t, b, lower, unit);
}

}  // namespace starloom
