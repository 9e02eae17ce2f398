// The routines of BLAS and LAPACK that the kernels call.
#pragma once

#include <bit>
#include <functional>
#include <string>

#include "kernels/matrix.hpp"

namespace starloom {

// BLAS may be built for 32-bit or 64-bit integers. With the low half first, this serves both.
using BlasInt = std::conditional_t<std::endian::native == std::endian::little, int64_t, int>;

// Fortran takes every argument by address, so C++ references match its numbers.
template <class T>
struct Blas {
    using Flag = const char*;
    using Int = const BlasInt&;
    using Real = const RealOf<T>&;
    static inline void (*gemm)(Flag, Flag, Int, Int, Int, const T&, const T*, Int, const T*, Int,
                               const T&, T*, Int);
    static inline void (*gemv)(Flag, Int, Int, const T&, const T*, Int, const T*, Int, const T&, T*,
                               Int);
    static inline void (*herk)(Flag, Flag, Int, Int, Real, const T*, Int, Real, T*, Int);
    static inline void (*trsm)(Flag, Flag, Flag, Flag, Int, Int, const T&, const T*, Int, T*, Int);
    static inline void (*potrf)(Flag, Int, T*, Int, BlasInt*);
    static inline void (*getrf)(Int, Int, T*, Int, void* pivots, BlasInt*);
    static inline void (*larfg)(Int, T* alpha, T* x, Int, T* tau);

    static void load(const std::string& prefix, const std::function<void*(const char*)>& find) {
        auto load_one = [&](auto& routine, const char* name) {
            routine =
                reinterpret_cast<std::decay_t<decltype(routine)>>(find((prefix + name).c_str()));
        };
        load_one(gemm, "gemm");
        load_one(gemv, "gemv");
        load_one(herk, kIsComplex<T> ? "herk" : "syrk");
        load_one(trsm, "trsm");
        load_one(potrf, "potrf");
        load_one(getrf, "getrf");
        load_one(larfg, "larfg");
    }
};

}  // namespace starloom
