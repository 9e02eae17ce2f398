// Native task bodies for sl.linalg and sl.sparse. src/starloom/linalg/kernels.py describes them.
//
// A tile is a two-dimensional sl_array with unit stride along one axis. Each kernel that computes
// takes single and double precision, and has a twin for complex numbers.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace starloom {

struct TileKernel {
    std::string name;
    const char* prototype;
    void* function;
};

// Looks up the Fortran routines by name ("dgemm"). Call it before any kernel runs.
void use_blas(const std::function<void*(const char*)>& address_of);
// Overrides the choice between strips.hpp and BLAS, on a CPU with AVX-512. Returns the old one.
bool use_strips(bool wanted);
std::vector<TileKernel> tile_kernels();

}  // namespace starloom
