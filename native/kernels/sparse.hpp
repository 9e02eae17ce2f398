// Some rows of a product with a matrix in the CSR format. It adds in SciPy's order.
#pragma once

#include "kernels/matrix.hpp"

namespace starloom {

// Without the rescue of infinities that C asks for, as in NumPy and SciPy.
template <class T>
T plain_product(T a, T b) {
    if constexpr (kIsComplex<T>) {
        return {a.real() * b.real() - a.imag() * b.imag(),
                a.real() * b.imag() + a.imag() * b.real()};
    } else {
        return a * b;
    }
}

// x and y are contiguous. `starts` has an entry for each row of y and for the next, and `columns`
// and `values` begin at the first of those.
template <class T, class Index>
void multiply_rows(const Index* starts, const Index* columns, const T* values, const T* x, T* y,
                   int64_t rows, int64_t width) {
    constexpr int kAhead = 256;  // the processor's own prefetching is a sixth slower
    for (int64_t i = 0; i < rows; ++i) {
        const Index first = starts[i] - starts[0], end = starts[i + 1] - starts[0];
        if (width == 1) {
            __builtin_prefetch(values + first + kAhead);
            __builtin_prefetch(columns + first + kAhead);
            T sum{};
            for (Index at = first; at < end; ++at) sum += plain_product(values[at], x[columns[at]]);
            y[i] = sum;
            continue;
        }
        T* const sums = y + i * width;
        std::fill_n(sums, width, T{});
        for (Index at = first; at < end; ++at) {
            const T value = values[at], *terms = x + columns[at] * width;
            for (int64_t j = 0; j < width; ++j) sums[j] += plain_product(value, terms[j]);
        }
    }
}

}  // namespace starloom
