// Native task bodies for sl.linalg: BLAS and LAPACK calls on tiles, in place.
//
// A tile is a two-dimensional float32 or float64 sl_array with unit stride along one axis.
#pragma once

#include <functional>
#include <span>

namespace starloom {

struct TileKernel {
    const char* name;
    const char* prototype;
    void* function;
};

// Looks up the Fortran routines by name ("dgemm"). Call it before any kernel runs.
void use_blas(const std::function<void*(const char*)>& address_of);
// Overrides the choice between strips.hpp and BLAS, on a CPU with AVX-512. Returns the old one.
bool use_strips(bool wanted);
std::span<const TileKernel> tile_kernels();

}  // namespace starloom
