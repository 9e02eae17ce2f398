// A hash of the shapes and types in a call.
#pragma once

#include <bit>

#include "python/python.hpp"

namespace starloom {

// Each step is a bijection, so two calls that differ in one word never collide.
struct Digest {
    uint64_t hash = 0;
    double bytes = 0;  // broadcast views can add up to more than 64 bits hold

    void add(uint64_t word) { hash = std::rotl((hash ^ word) * 0x9e3779b97f4a7c15, 29); }

    void add(PyArrayObject* array) {
        int64_t size = PyArray_ITEMSIZE(array);
        add(size << 16 | PyArray_DESCR(array)->kind << 8 | PyArray_NDIM(array));
        for (int i = 0; i < PyArray_NDIM(array); ++i) {
            add(PyArray_DIM(array, i));
            size *= PyArray_DIM(array, i);
        }
        bytes += size;
    }
};

}  // namespace starloom
