// Solves each of a stack of small systems. LAPACK spends more on each call than on the arithmetic,
// and OpenBLAS takes a lock there, so that two threads are no faster than one.
#pragma once

#include "array/box.hpp"
#include "kernels/sparse.hpp"

namespace starloom {

constexpr int kLargestSmallSystem = 24;  // rows, and right-hand sides

// Gaussian elimination with LAPACK's pivots. Each row has its right-hand sides after it.
template <class T, int kWidth>
[[gnu::always_inline]] inline bool eliminate(T (*rows)[kWidth], int n, int width) {
    auto size = [](T value) { return std::abs(std::real(value)) + std::abs(std::imag(value)); };
    T* order[kLargestSmallSystem];
    for (int i = 0; i < n; ++i) order[i] = rows[i];
    for (int k = 0; k < n; ++k) {
        int best = k;
        auto largest = size(order[k][k]);
        for (int i = k + 1; i < n; ++i) {
            const auto each = size(order[i][k]);
            best = each > largest ? i : best;
            largest = std::max(largest, each);
        }
        if (largest == 0) return false;
        std::swap(order[k], order[best]);
        const T* pivot = order[k];
        for (int i = k + 1; i < n; ++i) {
            T* row = order[i];
            const T factor = row[k] / pivot[k];
            for (int j = k + 1; j < width; ++j) row[j] -= plain_product(factor, pivot[j]);
        }
    }
    for (int j = n; j < width; ++j) {
        T x[kLargestSmallSystem];
        for (int i = 0; i < n; ++i) x[i] = order[i][j];
        for (int k = n; k-- > 0;) {
            x[k] /= order[k][k];
            for (int i = 0; i < k; ++i) x[i] -= plain_product(order[i][k], x[k]);
        }
        for (int i = 0; i < n; ++i) rows[i][j] = x[i];
    }
    return true;
}

// It computes in T. Without b, it inverts. Returns false if any matrix is singular.
template <class Stored, class T>
bool solve_stack(const sl_array& a, const sl_array* b, const sl_array& x) {
    const int axes = a.ndim - 2, n = a.shape[axes], columns = x.shape[axes + 1];
    array::Box<3> stack;
    for (int d = 0; d < axes; ++d)
        stack.add_inner(a.shape[d], {a.strides[d], b ? b->strides[d] : 0, x.strides[d]});
    bool are_regular = true;
    stack.for_each([&](const auto& offsets) {
        auto at = [&](const sl_array& array, int which, int i, int j) -> Stored& {
            char* first = static_cast<char*>(array.data) + offsets[which];
            return *reinterpret_cast<Stored*>(first + i * array.strides[axes] +
                                              j * array.strides[axes + 1]);
        };
        static thread_local T rows[kLargestSmallSystem][2 * kLargestSmallSystem];
        auto* const own = rows;
        for (int i = 0; i < n; ++i) {
            for (int j = 0; j < n; ++j) own[i][j] = at(a, 0, i, j);
            for (int j = 0; j < columns; ++j) own[i][n + j] = b ? T(at(*b, 1, i, j)) : T(i == j);
        }
        are_regular &= eliminate(own, n, n + columns);
        for (int i = 0; i < n; ++i) {
            for (int j = 0; j < columns; ++j) at(x, 2, i, j) = Stored(own[i][n + j]);
        }
    });
    return are_regular;
}

}  // namespace starloom
