#pragma once

#include <starloom.h>

#include <algorithm>
#include <complex>

#include "array/items.hpp"
#include "kernels/scratch.hpp"

namespace starloom {

template <class T>
using RealOf = decltype(std::real(T{}));
template <class T>
constexpr bool kIsComplex = !std::is_same_v<T, RealOf<T>>;

constexpr int kMostStripColumns = 384;  // see strips.hpp

// To Fortran, a row-major matrix is the transpose of a column-major one.
template <class T>
struct Matrix {
    T* data;
    int rows, columns;
    int leading;
    bool row_major;
    bool conjugated = false;  // so it may only be read, and `at` gives the stored value

    static Matrix of(const sl_array& array) {
        const int rows = static_cast<int>(array.shape[0]);
        const int columns = static_cast<int>(array.shape[1]);
        const bool row_major = columns == 1 || array.strides[1] == array.itemsize;
        const int64_t step = array.strides[row_major ? 0 : 1] / array.itemsize;
        // The stride of an axis of length one is arbitrary.
        const int leading = std::max<int64_t>({step, row_major ? columns : rows, 1});
        return {static_cast<T*>(array.data), rows, columns, leading, row_major};
    }
    // Its lines are an odd number of cache lines apart, so they don't compete for cache sets.
    static Matrix in(Scratch<T>& scratch, int rows, int columns, bool row_major) {
        constexpr int kLine = 64 / sizeof(T);
        const int leading = (((row_major ? columns : rows) + kLine - 1) / kLine | 1) * kLine;
        T* data = scratch.at_least(size_t(row_major ? rows : columns) * leading);
        return {data, rows, columns, leading, row_major};
    }

    int64_t row_step() const { return row_major ? leading : 1; }
    int64_t column_step() const { return row_major ? 1 : leading; }
    T& at(int64_t i, int64_t j) const {
        return data[row_major ? i * leading + j : j * leading + i];
    }
    Matrix transposed(bool really = true) const {
        return really ? Matrix{data, columns, rows, leading, !row_major, conjugated} : *this;
    }
    Matrix adjoint(bool really = true) const {
        Matrix result = transposed(really);
        result.conjugated ^= really && kIsComplex<T>;
        return result;
    }
    Matrix block(int i, int j, int height, int width) const {
        return {&at(i, j), height, width, leading, row_major, conjugated};
    }
    const char* transposition() const { return conjugated ? "C" : row_major ? "T" : "N"; }
    const char* triangle(bool lower) const { return lower != row_major ? "L" : "U"; }

    void copy_to(Matrix to) const {
        constexpr int64_t kSize = sizeof(T);
        const Matrix from = transposed(!to.row_major);
        to = to.transposed(!to.row_major);
        const int64_t to_strides[] = {to.leading * kSize, kSize}, shape[] = {to.rows, to.columns};
        const int64_t strides[] = {from.row_step() * kSize, from.column_step() * kSize};
        array::copy_box(reinterpret_cast<char*>(to.data), to_strides,
                        reinterpret_cast<const char*>(data), strides, shape, 2, kSize);
        if constexpr (kIsComplex<T>) {
            for (int i = 0; conjugated && i < to.rows; ++i) {
                for (int j = 0; j < to.columns; ++j) to.at(i, j) = std::conj(to.at(i, j));
            }
        }
    }
    Matrix copied(Scratch<T>& scratch, bool as_row_major) const {
        const Matrix copy = in(scratch, rows, columns, as_row_major);
        return copy_to(copy), copy;
    }
    void clear() const {
        for (int64_t i = 0; i < (row_major ? rows : columns); ++i)
            std::fill_n(data + i * leading, row_major ? columns : rows, T{});
    }
    void clear_above_diagonal() const {
        for (int i = 0; row_major && i < std::min(rows, columns - 1); ++i)
            std::fill_n(&at(i, i + 1), columns - i - 1, T{});
        for (int j = 1; !row_major && j < columns; ++j)
            std::fill_n(&at(0, j), std::min(j, rows), T{});
    }
};

}  // namespace starloom
