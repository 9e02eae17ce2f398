#pragma once

#include <starloom.h>

#include <algorithm>

namespace starloom {

// To Fortran, a row-major matrix is the transpose of a column-major one.
template <class T>
struct Matrix {
    T* data;
    int rows, columns;
    int leading;
    bool row_major;

    static Matrix of(const sl_array& array) {
        const int rows = static_cast<int>(array.shape[0]);
        const int columns = static_cast<int>(array.shape[1]);
        const bool row_major = columns == 1 || array.strides[1] == array.itemsize;
        const int64_t step = array.strides[row_major ? 0 : 1] / array.itemsize;
        // The stride of an axis of length one is arbitrary.
        const int leading = std::max<int64_t>({step, row_major ? columns : rows, 1});
        return {static_cast<T*>(array.data), rows, columns, leading, row_major};
    }

    T& at(int64_t i, int64_t j) const {
        return data[row_major ? i * leading + j : j * leading + i];
    }
    Matrix transposed(bool really = true) const {
        return really ? Matrix{data, columns, rows, leading, !row_major} : *this;
    }
    Matrix block(int i, int j, int height, int width) const {
        return {&at(i, j), height, width, leading, row_major};
    }
    const char* transposition() const { return row_major ? "T" : "N"; }
    const char* triangle(bool lower) const { return lower != row_major ? "L" : "U"; }
};

}  // namespace starloom
