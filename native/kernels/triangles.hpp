// Triangular solves and Cholesky factors.
//
// OpenBLAS's own trsm and potrf run well below its gemm rate, so larger tiles are halved until
// nearly all the work is in products.
#pragma once

#include "kernels/products.hpp"
#include "kernels/substitution.hpp"

namespace starloom {

inline int first_half(int size) { return (size / 2 + 15) / 16 * 16; }

template <class T>
void trsm_by_blas(Matrix<T> t, Matrix<T> b, bool lower, bool unit) {
    thread_local Scratch<T> scratch;
    t = t.copied(scratch, false);
    const Matrix<T> stored = b.transposed(b.row_major);
    Blas<T>::trsm(b.row_major ? "R" : "L", t.triangle(lower), b.row_major ? "T" : "N",
                  unit ? "U" : "N", stored.rows, stored.columns, 1, t.data, t.leading, b.data,
                  b.leading);
}

// b = inverse(t) b. With `unit`, the diagonal counts as ones.
template <class T>
void trsm(Matrix<T> t, Matrix<T> b, bool lower, bool unit = false) {
    const int n = t.rows;
    if (lower && !unit && n <= kMostStripColumns && suits_strips(b.transposed(), t))
        return with_strips<T>([&](auto strips) { strips.solve(t, b.transposed()); });
    if (n > kLargestTriangle) {
        const int half = first_half(n);
        // Substitution starts at the top of a lower triangle and the bottom of an upper one.
        const int first = lower ? 0 : n - half, rest = lower ? half : 0;
        Matrix<T> solved = b.block(first, 0, half, b.columns);
        Matrix<T> remaining = b.block(rest, 0, n - half, b.columns);
        trsm(t.block(first, first, half, half), solved, lower, unit);
        gemm<T>(-1, t.block(rest, first, n - half, half), solved, remaining);
        return trsm(t.block(rest, rest, n - half, n - half), remaining, lower, unit);
    }
    if constexpr (kIsComplex<T>) {
        trsm_by_blas(t, b, lower, unit);
    } else {
        substitute(t, b, lower, unit);
    }
}

// It stops at the first pivot that is not positive, leaves a zero there, and returns false.
template <class T>
bool potrf(Matrix<T> a) {
    const int n = a.rows;
    if (n > kLargestTriangle) {
        const int half = first_half(n);
        Matrix<T> top = a.block(0, 0, half, half), below = a.block(half, 0, n - half, half);
        Matrix<T> corner = a.block(half, half, n - half, n - half);
        if (!potrf(top)) return false;
        trsm(top.adjoint().transposed(), below.transposed(), true);
        syrk<T>(-1, below, corner);
        return potrf(corner);
    }
    BlasInt status = 0;
    Blas<T>::potrf(a.triangle(true), n, a.data, a.leading, &status);
    const int order = static_cast<int>(status);
    if (order) a.at(order - 1, order - 1) = 0;
    return !order;
}

}  // namespace starloom
