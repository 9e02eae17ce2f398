// The LU and QR factors of a tall panel, and applying them to other columns.
//
// Both work on a column-major copy, and halve it until its columns fit the cache.
#pragma once

#include <span>
#include <utility>

#include "kernels/triangles.hpp"

namespace starloom {

// Row i changes places with row `pivots[i] - first_row`, for each i in turn. A pivot that is
// not in the matrix, as a program's own might be, is left out.
template <class T>
void swap_rows(Matrix<T> a, std::span<const int32_t> pivots, int first_row, bool backwards) {
    const int count = pivots.size(), run = a.row_major ? a.columns : 1;
    for (int j = 0; j < a.columns; j += run) {
        for (int step = 0; step < count; ++step) {
            const int i = backwards ? count - 1 - step : step, other = pivots[i] - first_row;
            if (other > i && other < a.rows)
                std::swap_ranges(&a.at(i, j), &a.at(i, j) + run, &a.at(other, j));
        }
    }
}

template <class T>
void getrf_by_halves(Matrix<T> a, std::span<int32_t> pivots, int first_row) {
    const int m = a.rows, n = a.columns;
    if (n <= kLargestTriangle) {
        int32_t words[2 * kLargestTriangle] = {};
        BlasInt status = 0;
        Blas<T>::getrf(m, n, a.data, a.leading, words, &status);
        const int width = words[1] ? 1 : 2;  // of LAPACK's integers, none of which is zero
        for (int i = 0; i < n; ++i) pivots[i] = first_row + words[i * width] - 1;
        return;
    }
    const int half = first_half(n), rest = n - half;
    const Matrix<T> left = a.block(0, 0, m, half), right = a.block(0, half, m, rest);
    const Matrix<T> upper = right.block(0, 0, half, rest);
    const Matrix<T> lower = left.block(half, 0, m - half, half);
    const Matrix<T> corner = right.block(half, 0, m - half, rest);
    getrf_by_halves(left, pivots.first(half), first_row);
    swap_rows(right, pivots.first(half), first_row, false);
    trsm(left.block(0, 0, half, half), upper, true, true);
    gemm<T>(-1, lower, upper, corner);
    getrf_by_halves(corner, pivots.last(rest), first_row + half);
    swap_rows(lower, pivots.last(rest), first_row + half, false);
}

// The pivots count rows from `first_row`. A zero pivot stays on the diagonal, as in LAPACK.
template <class T>
void getrf(Matrix<T> a, std::span<int32_t> pivots, int first_row) {
    thread_local Scratch<T> scratch;
    const Matrix<T> copy = a.copied(scratch, false);
    getrf_by_halves(copy, pivots, first_row);
    copy.copy_to(a);
}

// c -= v t v' c, which applies the reflections whose vectors are the columns of v.
template <class T>
void reflect(Matrix<T> v, Matrix<T> t, Matrix<T> c) {
    thread_local Scratch<T> first, second;
    const auto along = Matrix<T>::in(first, v.columns, c.columns, c.row_major);
    const auto scaled = Matrix<T>::in(second, v.columns, c.columns, c.row_major);
    along.clear(), scaled.clear();
    gemm<T>(1, v.adjoint(), c, along);
    gemm<T>(1, t, along, scaled);
    gemm<T>(-1, v, scaled, c);
}

// The vectors keep their ones and zeros, so that plain products can apply them.
template <class T>
void geqrt_by_halves(Matrix<T> a, Matrix<T> r, Matrix<T> t) {
    const int m = a.rows, n = a.columns;
    if (n == 1) {
        Blas<T>::larfg(m, a.data, a.data + 1, 1, t.data);
        r.at(0, 0) = std::exchange(a.at(0, 0), 1);
        return;
    }
    const int half = std::bit_floor(unsigned(n - 1)), rest = n - half;
    const Matrix<T> left = a.block(0, 0, m, half), upper = a.block(0, half, half, rest);
    const Matrix<T> corner = a.block(half, half, m - half, rest);
    const Matrix<T> first = t.block(0, 0, half, half), second = t.block(half, half, rest, rest);
    geqrt_by_halves(left, r, first);
    reflect(left, first.adjoint(), a.block(0, half, m, rest));
    upper.copy_to(r.block(0, half, half, rest));
    geqrt_by_halves(corner, r.block(half, half, rest, rest), second);

    // The two triangles of t are joined by -first left' corner second.
    const Matrix<T> joint = t.block(0, half, half, rest);
    gemm<T>(1, left.block(half, 0, m - half, half).adjoint(), corner, joint);
    upper.clear();
    gemm<T>(1, first, joint, upper);
    joint.clear();
    gemm<T>(-1, upper, second, joint);
    upper.clear();
}

// a becomes v, where the old a is (1 - v t v') times r with zeros below it.
template <class T>
void geqrt(Matrix<T> a, Matrix<T> r, Matrix<T> t) {
    thread_local Scratch<T> panel, triangle;
    const Matrix<T> copy = a.copied(panel, false);
    const auto factor = Matrix<T>::in(triangle, t.rows, t.columns, false);
    r.clear(), factor.clear();
    geqrt_by_halves(copy, r, factor);
    copy.copy_to(a), factor.copy_to(t);
}

}  // namespace starloom
