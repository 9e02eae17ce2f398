#include "kernels/tiles.hpp"

#include <starloom.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <string>
#include <type_traits>

#include "kernels/scratch.hpp"
#include "kernels/substitution.hpp"

#ifdef __x86_64__
#include "kernels/strips.hpp"
#endif

namespace starloom {
namespace {

// BLAS may be built for 32-bit or 64-bit integers. With the low half first, this serves both.
using BlasInt = std::conditional_t<std::endian::native == std::endian::little, int64_t, int>;

// Fortran takes every argument by address, so C++ references match its integers.
template <class T>
struct Blas {
    using Flag = const char*;
    using Int = const BlasInt&;
    static inline void (*gemm)(Flag, Flag, Int, Int, Int, const T*, const T*, Int, const T*, Int,
                               const T*, T*, Int);
    static inline void (*syrk)(Flag, Flag, Int, Int, const T*, const T*, Int, const T*, T*, Int);
    static inline void (*potrf)(Flag, Int, T*, Int, BlasInt*);

    static void load(const std::string& prefix, const std::function<void*(const char*)>& find) {
        auto load_one = [&](auto& routine, const char* name) {
            routine =
                reinterpret_cast<std::decay_t<decltype(routine)>>(find((prefix + name).c_str()));
        };
        load_one(gemm, "gemm");
        load_one(syrk, "syrk");
        load_one(potrf, "potrf");
    }
};

#ifdef __x86_64__
bool can_run_strips() {
    __builtin_cpu_init();  // this runs while the library loads
    return __builtin_cpu_supports("avx512f");
}

// The strips are tuned for Intel's CPUs. AMD's use BLAS, even those that have AVX-512.
std::atomic<bool> strips_in_use = can_run_strips() && __builtin_cpu_is("intel");
#else
bool can_run_strips() { return false; }

std::atomic<bool> strips_in_use = false;
#endif

// Whether strips.hpp, and not BLAS, should update c from the rows of the operands.
template <class T, class... Operands>
bool suits_strips(Matrix<T> c, Operands... operands) {
    constexpr int kLeastSide = 16;
    return strips_in_use.load(std::memory_order_relaxed) && c.row_major &&
           (operands.row_major && ...) && std::min(c.rows, c.columns) >= kLeastSide;
}

template <class T>
void gemm(T alpha, Matrix<T> a, Matrix<T> b, Matrix<T> c) {
#ifdef __x86_64__
    if (suits_strips(c, a, b.transposed())) {
        return Strips<T>::multiply(alpha, a, b.transposed(), c, false);
    }
    if (suits_strips(c.transposed(), b.transposed(), a)) {
        return Strips<T>::multiply(alpha, b.transposed(), a, c.transposed(), false);
    }
#endif
    if (c.row_major) return gemm(alpha, b.transposed(), a.transposed(), c.transposed());
    const T one = 1;
    Blas<T>::gemm(a.transposition(), b.transposition(), c.rows, c.columns, a.columns, &alpha,
                  a.data, a.leading, b.data, b.leading, &one, c.data, c.leading);
}

template <class T>
void syrk(Matrix<T> a, Matrix<T> c) {
#ifdef __x86_64__
    if (suits_strips(c, a)) return Strips<T>::multiply(-1, a, a, c, true);
#endif
    const T minus_one = -1, one = 1;
    Blas<T>::syrk(c.triangle(true), a.transposition(), c.rows, a.columns, &minus_one, a.data,
                  a.leading, &one, c.data, c.leading);
}

// OpenBLAS's own trsm and potrf run well below its gemm rate, so larger tiles are halved until
// nearly all the work is in gemm and syrk.
int first_half(int size) { return (size / 2 + 15) / 16 * 16; }

template <class T>
void trsm(Matrix<T> t, Matrix<T> b, bool lower) {
    const int n = t.rows;
#ifdef __x86_64__
    if (lower && n <= Strips<T>::kMostColumns && suits_strips(b.transposed(), t)) {
        return Strips<T>::solve(t, b.transposed());
    }
#endif
    if (n > kLargestTriangle) {
        const int half = first_half(n);
        // Substitution starts at the top of a lower triangle and the bottom of an upper one.
        const int first = lower ? 0 : n - half, rest = lower ? half : 0;
        Matrix<T> solved = b.block(first, 0, half, b.columns);
        Matrix<T> remaining = b.block(rest, 0, n - half, b.columns);
        trsm(t.block(first, first, half, half), solved, lower);
        gemm<T>(-1, t.block(rest, first, n - half, half), solved, remaining);
        return trsm(t.block(rest, rest, n - half, n - half), remaining, lower);
    }
    substitute(t, b, lower);
}

// Returns the order of the first leading minor that is not positive, or zero.
template <class T>
int potrf(Matrix<T> a) {
    const int n = a.rows;
    if (n > kLargestTriangle) {
        const int half = first_half(n);
        Matrix<T> top = a.block(0, 0, half, half), below = a.block(half, 0, n - half, half);
        Matrix<T> corner = a.block(half, half, n - half, n - half);
        if (int order = potrf(top)) return order;
        trsm(top, below.transposed(), true);
        syrk(below, corner);
        int order = potrf(corner);
        return order ? half + order : 0;
    }
    BlasInt status = 0;
    Blas<T>::potrf(a.triangle(true), n, a.data, a.leading, &status);
    int order = static_cast<int>(status);
    // Some builds let NaN through. Any NaN or infinity in the triangle reaches the diagonal.
    for (int i = 0; i < n && !order; ++i) {
        if (!std::isfinite(a.at(i, i))) order = i + 1;
    }
    return order;
}

template <class T>
void clear_above_diagonal(Matrix<T> a) {
    if (a.row_major) {
        for (int i = 0; i + 1 < a.rows; ++i) std::fill_n(&a.at(i, i + 1), a.columns - i - 1, T{0});
    } else {
        for (int j = 1; j < a.columns; ++j) std::fill_n(&a.at(0, j), j, T{0});
    }
}

// BLAS packs what it reads but updates its result where it lies. Rows of a tile that are a multiple
// of the page size apart compete for the same cache sets, which costs about a tenth of the speed.
// So with enough `work` per element, the result is updated in a padded copy. Strips need none.
template <class T, class Update>
void update_in_cache_friendly_copy(Matrix<T> c, int64_t work, Update&& update) {
    constexpr int64_t kLeastWork = 128, kMostBytes = 16 << 20, kLine = 64 / sizeof(T);
    const int64_t lines = c.row_major ? c.rows : c.columns,
                  length = c.row_major ? c.columns : c.rows;
    const int64_t leading = ((length + kLine - 1) / kLine | 1) * kLine;
    const int64_t bytes = lines * leading * sizeof(T);
    const bool conflicts = c.leading * sizeof(T) % 2048 == 0;
    if (!conflicts || work < kLeastWork || bytes > kMostBytes) return update(c);

    thread_local Scratch<T> scratch;
    T* aligned = scratch.at_least(lines * leading);
    for (int64_t i = 0; i < lines; ++i)
        std::copy_n(c.data + i * c.leading, length, aligned + i * leading);
    update(Matrix<T>{aligned, c.rows, c.columns, static_cast<int>(leading), c.row_major});
    for (int64_t i = 0; i < lines; ++i)
        std::copy_n(aligned + i * leading, length, c.data + i * c.leading);
}

template <class Call>
auto by_precision(const sl_array* array, Call&& call) {
    return array->itemsize == 8 ? call(double{}) : call(float{});
}

// BLAS touches a product's result once for every 256 or so terms, so a copy needs more to pay off.
constexpr int kTermsPerUnitOfWork = 4;

void gemm_kernel(double alpha, const sl_array* a, bool transpose_a, const sl_array* b,
                 bool transpose_b, sl_array* c) {
    by_precision(c, [&]<class T>(T) {
        Matrix<T> left = Matrix<T>::of(*a).transposed(transpose_a),
                  right = Matrix<T>::of(*b).transposed(transpose_b);
        auto update = [&](Matrix<T> result) { gemm<T>(alpha, left, right, result); };
        const auto result = Matrix<T>::of(*c);
        if (suits_strips(result, left, right.transposed())) return update(result);
        update_in_cache_friendly_copy(result, left.columns / kTermsPerUnitOfWork, update);
    });
}

void syrk_kernel(const sl_array* a, sl_array* c) {
    by_precision(c, [&]<class T>(T) {
        const auto rows = Matrix<T>::of(*a), result = Matrix<T>::of(*c);
        auto update = [&](Matrix<T> result) { syrk(rows, result); };
        if (suits_strips(result, rows)) return update(result);
        update_in_cache_friendly_copy(result, rows.columns / 2 / kTermsPerUnitOfWork, update);
    });
}

// Solving from the right is solving the transposed system from the left.
void trsm_kernel(const sl_array* t, bool transposed, sl_array* b, bool left) {
    const bool upper = transposed == left;
    by_precision(b, [&]<class T>(T) {
        const auto triangle = Matrix<T>::of(*t).transposed(upper), result = Matrix<T>::of(*b);
        auto update = [&](Matrix<T> result) { trsm(triangle, result.transposed(!left), !upper); };
        if (!upper && suits_strips(result.transposed(left), triangle)) return update(result);
        update_in_cache_friendly_copy(result, triangle.rows, update);
    });
}

// An update and a solve in one task, so that the tile is copied once and stays in the cache.
void gemm_trsm_kernel(const sl_array* a, const sl_array* b, const sl_array* t, sl_array* c) {
    by_precision(c, [&]<class T>(T) {
        const auto left = Matrix<T>::of(*a), right = Matrix<T>::of(*b);
        const auto triangle = Matrix<T>::of(*t), result = Matrix<T>::of(*c);
        auto update = [&](Matrix<T> result) {
            gemm<T>(-1, left, right.transposed(), result);
            trsm(triangle, result.transposed(), true);
        };
        if (suits_strips(result, left, right, triangle)) return update(result);
        update_in_cache_friendly_copy(result, triangle.rows, update);
    });
}

int64_t potrf_kernel(sl_array* a, int64_t first_row) {
    int order = 0;
    by_precision(a, [&]<class T>(T) {
        update_in_cache_friendly_copy(Matrix<T>::of(*a), a->shape[0], [&](Matrix<T> result) {
            order = potrf(result);
            clear_above_diagonal(result);
        });
    });
    return order ? first_row + order : 0;
}

}  // namespace

void use_blas(const std::function<void*(const char*)>& address_of) {
    Blas<float>::load("s", address_of);
    Blas<double>::load("d", address_of);
}

bool use_strips(bool wanted) { return strips_in_use.exchange(wanted && can_run_strips()); }

std::span<const TileKernel> tile_kernels() {
    static const TileKernel kernels[] = {
        {"gemm",
         "void (double alpha, sl_array *a, bool transpose_a, sl_array *b, bool transpose_b, "
         "sl_array *c)",
         reinterpret_cast<void*>(gemm_kernel)},
        {"syrk", "void (sl_array *a, sl_array *c)", reinterpret_cast<void*>(syrk_kernel)},
        {"trsm", "void (sl_array *t, bool transposed, sl_array *b, bool left)",
         reinterpret_cast<void*>(trsm_kernel)},
        {"gemm_trsm", "void (sl_array *a, sl_array *b, sl_array *t, sl_array *c)",
         reinterpret_cast<void*>(gemm_trsm_kernel)},
        {"potrf", "int64_t (sl_array *a, int64_t first_row)",
         reinterpret_cast<void*>(potrf_kernel)},
    };
    return kernels;
}

}  // namespace starloom
