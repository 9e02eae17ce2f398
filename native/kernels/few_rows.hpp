// A few rows times a large matrix, which is read once where it lies. BLAS would spend most of its
// time on packing that matrix.
#pragma once

#include "kernels/matrix.hpp"

namespace starloom {

constexpr int kMostFewRows = 12;

template <class T>
bool suits_few_rows(Matrix<T> b, Matrix<T> c) {
    return c.rows > 1 && c.rows <= kMostFewRows && c.columns >= 256 && b.row_major;
}

// sums += a b, for `kTerms` columns of a and rows of b.
template <class T, int kTerms>
STARLOOM_VECTORISED void add_terms(Matrix<T> a, Matrix<T> b, Matrix<T> sums) {
    using Vector [[gnu::vector_size(32)]] = T;
    constexpr int kLanes = 32 / sizeof(T);
    const int64_t height = a.rows, width = b.columns, from_row = b.leading, to_row = sums.leading;
    const T* const from = b.data;
    T* const to = sums.data;
    T factors[kMostFewRows][kTerms];
    for (int i = 0; i < height; ++i) {
        for (int k = 0; k < kTerms; ++k) factors[i][k] = a.at(i, k);
    }
    // Each factor serves two vectors, which also gives two independent chains of additions.
    int64_t j = 0;
    for (; j + 2 * kLanes <= width; j += 2 * kLanes) {
        Vector rows[kTerms][2];
        for (int k = 0; k < kTerms; ++k) {
            std::memcpy(&rows[k][0], from + k * from_row + j, 32);
            std::memcpy(&rows[k][1], from + k * from_row + j + kLanes, 32);
            __builtin_prefetch(from + (k + kTerms) * from_row + j, 0, 2);
        }
        for (int i = 0; i < height; ++i) {
            Vector* const sum = reinterpret_cast<Vector*>(to + i * to_row + j);
            Vector first = sum[0], second = sum[1];
            for (int k = 0; k < kTerms; ++k)
                first += factors[i][k] * rows[k][0], second += factors[i][k] * rows[k][1];
            sum[0] = first, sum[1] = second;
        }
    }
    for (; j < width; ++j) {
        for (int i = 0; i < height; ++i) {
            for (int k = 0; k < kTerms; ++k)
                to[i * to_row + j] += factors[i][k] * from[k * from_row + j];
        }
    }
}

// c += alpha a b. Terms are summed in runs no longer than BLAS's, so it is as accurate.
template <class T>
void gemm_few_rows(T alpha, Matrix<T> a, Matrix<T> b, Matrix<T> c) {
    constexpr int kRun = 252, kAtOnce = 6, kWidest = 4096 / sizeof(T);
    thread_local Scratch<T> scratch;
    for (int j = 0; j < c.columns; j += kWidest) {
        const int width = std::min(kWidest, c.columns - j);
        const Matrix<T> sums = Matrix<T>::in(scratch, c.rows, width, true);
        for (int k = 0; k < a.columns;) {
            sums.clear();
            for (const int end = std::min(k + kRun, a.columns); k < end;) {
                const int terms = end - k < kAtOnce ? 1 : kAtOnce;
                (terms == 1 ? add_terms<T, 1> : add_terms<T, kAtOnce>)(a.block(0, k, a.rows, terms),
                                                                       b.block(k, j, terms, width),
                                                                       sums);
                k += terms;
            }
            for (int i = 0; i < c.rows; ++i) {
                for (int n = 0; n < width; ++n) c.at(i, j + n) += alpha * sums.at(i, n);
            }
        }
    }
}

}  // namespace starloom
