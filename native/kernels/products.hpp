// Matrix products in any mix of layouts, by BLAS, strips.hpp or few_rows.hpp.
#pragma once

#include <atomic>

#include "kernels/blas.hpp"
#include "kernels/few_rows.hpp"

#ifdef __x86_64__
#include "kernels/strips.hpp"
#endif

namespace starloom {

inline bool can_run_strips() {
#ifdef __x86_64__
    __builtin_cpu_init();  // this runs while the library loads
    return __builtin_cpu_supports("avx512f");
#else
    return false;
#endif
}

inline std::atomic<bool> strips_in_use = can_run_strips();

// Whether strips.hpp, and not BLAS, should update c from the rows of the operands.
template <class T, class... Operands>
bool suits_strips(Matrix<T> c, Operands... operands) {
    constexpr int kLeastSide = 16;
    return !kIsComplex<T> && strips_in_use.load(std::memory_order_relaxed) && c.row_major &&
           (operands.row_major && ...) && std::min(c.rows, c.columns) >= kLeastSide;
}

// Calls it with the class, where that exists.
template <class T, class Call>
void with_strips([[maybe_unused]] Call&& call) {
#ifdef __x86_64__
    if constexpr (!kIsComplex<T>) call(Strips<T>());
#endif
}

// c += alpha a b.
template <class T>
void gemm(RealOf<T> alpha, Matrix<T> a, Matrix<T> b, Matrix<T> c) {
    if (!c.rows || !c.columns || !a.columns) return;
    if constexpr (!kIsComplex<T>) {
        if (suits_few_rows(b, c)) return gemm_few_rows<T>(alpha, a, b, c);
        if (suits_few_rows(a.transposed(), c.transposed()))
            return gemm_few_rows<T>(alpha, b.transposed(), a.transposed(), c.transposed());
    }
    if (suits_strips(c.transposed(), b.transposed()))
        return gemm<T>(alpha, b.transposed(), a.transposed(), c.transposed());
    if (suits_strips(c, a))
        return with_strips<T>(
            [&](auto strips) { strips.multiply(alpha, a, b.transposed(), c, false); });
    if (c.columns > 1 && (c.row_major || c.rows == 1))
        return gemm<T>(alpha, b.transposed(), a.transposed(), c.transposed());
    if constexpr (kIsComplex<T>) {  // BLAS conjugates only what it transposes
        thread_local Scratch<T> left, right;
        if (a.conjugated && !a.row_major) a = a.copied(left, false);
        if (b.conjugated && (!b.row_major || c.columns == 1)) b = b.copied(right, false);
    }
    if (c.columns == 1) {
        const Matrix<T> stored = a.transposed(a.row_major);
        return Blas<T>::gemv(a.transposition(), stored.rows, stored.columns, alpha, a.data,
                             a.leading, b.data, b.row_step(), 1, c.data, c.row_step());
    }
    Blas<T>::gemm(a.transposition(), b.transposition(), c.rows, c.columns, a.columns, alpha, a.data,
                  a.leading, b.data, b.leading, 1, c.data, c.leading);
}

// c += alpha a a', on and below the diagonal.
template <class T>
void syrk(RealOf<T> alpha, Matrix<T> a, Matrix<T> c) {
    if (suits_strips(c, a))
        return with_strips<T>([&](auto strips) { strips.multiply(alpha, a, a, c, true); });
    if constexpr (kIsComplex<T>) {
        thread_local Scratch<T> scratch;
        if (a.row_major != c.row_major) a = a.copied(scratch, c.row_major);
        a.conjugated = a.row_major;
    }
    Blas<T>::herk(c.triangle(true), a.transposition(), c.rows, a.columns, alpha, a.data, a.leading,
                  1, c.data, c.leading);
}

}  // namespace starloom
