#include "kernels/tiles.hpp"

#include "kernels/panels.hpp"
#include "kernels/small_systems.hpp"
#include "kernels/sparse.hpp"

namespace starloom {
namespace {

// BLAS packs what it reads but updates its result where it lies. Rows of a tile that are a multiple
// of the page size apart compete for the same cache sets, which costs about a tenth of the speed.
// So with enough `work` per element, the result is updated in a padded copy. Strips need none.
template <class T, class Update>
void update_in_cache_friendly_copy(Matrix<T> c, int64_t work, Update&& update) {
    constexpr int64_t kLeastWork = 128, kMostBytes = 16 << 20;
    const int64_t bytes = int64_t{c.rows} * c.columns * sizeof(T);
    const bool conflicts = c.leading * sizeof(T) % 2048 == 0;
    if (!conflicts || work < kLeastWork || bytes > kMostBytes) return update(c);
    thread_local Scratch<T> scratch;
    const Matrix<T> copy = c.copied(scratch, c.row_major);
    update(copy);
    copy.copy_to(c);
}

// BLAS touches a product's result once for every 256 or so terms, so a copy needs more to pay off.
constexpr int kTermsPerUnitOfWork = 4;

template <class Single, class Double>
struct Kernels {
    // Calls `call(a, rest...)` with each array as a matrix of the first one's precision.
    template <class Call, class... Arrays>
    static void with_matrices(Call&& call, const sl_array* a, Arrays... rest) {
        if (a->itemsize == sizeof(Double))
            return call(Matrix<Double>::of(*a), Matrix<Double>::of(*rest)...);
        call(Matrix<Single>::of(*a), Matrix<Single>::of(*rest)...);
    }

    static void gemm(double alpha, const sl_array* a, bool transpose_a, const sl_array* b,
                     bool transpose_b, sl_array* c) {
        auto run = [&]<class T>(Matrix<T> a, Matrix<T> b, Matrix<T> c) {
            a = a.adjoint(transpose_a), b = b.adjoint(transpose_b);
            auto update = [&](Matrix<T> result) { starloom::gemm<T>(alpha, a, b, result); };
            if (suits_strips(c, a)) return update(c);
            update_in_cache_friendly_copy(c, a.columns / kTermsPerUnitOfWork, update);
        };
        with_matrices(run, a, b, c);
    }

    static void syrk(double alpha, const sl_array* a, sl_array* c) {
        auto run = [&]<class T>(Matrix<T> a, Matrix<T> c) {
            auto update = [&](Matrix<T> result) { starloom::syrk<T>(alpha, a, result); };
            if (suits_strips(c, a)) return update(c);
            update_in_cache_friendly_copy(c, a.columns / 2 / kTermsPerUnitOfWork, update);
        };
        with_matrices(run, a, c);
    }

    // Solving from the right is solving the transposed system from the left.
    static void trsm(const sl_array* t, bool transposed, sl_array* b, bool left, bool lower,
                     bool unit) {
        lower ^= transposed == left;
        auto run = [&]<class T>(Matrix<T> t, Matrix<T> b) {
            t = t.adjoint(transposed).transposed(!left);
            auto update = [&](Matrix<T> x) { starloom::trsm(t, x.transposed(!left), lower, unit); };
            if (lower && !unit && suits_strips(b.transposed(left), t)) return update(b);
            update_in_cache_friendly_copy(b, t.rows, update);
        };
        with_matrices(run, t, b);
    }

    // An update and a solve in one task, so that the tile is copied once and stays in the cache.
    static void gemm_trsm(const sl_array* a, const sl_array* b, const sl_array* t, sl_array* c) {
        auto run = [&]<class T>(Matrix<T> a, Matrix<T> b, Matrix<T> t, Matrix<T> c) {
            auto update = [&](Matrix<T> result) {
                starloom::gemm<T>(-1, a, b.adjoint(), result);
                starloom::trsm(t.adjoint().transposed(), result.transposed(), true);
            };
            if (suits_strips(c, a, b, t)) return update(c);
            update_in_cache_friendly_copy(c, t.rows, update);
        };
        with_matrices(run, a, b, t, c);
    }

    static void potrf(sl_array* a) {
        auto update = [](auto result) { starloom::potrf(result), result.clear_above_diagonal(); };
        with_matrices([&](auto a) { update_in_cache_friendly_copy(a, a.rows, update); }, a);
    }

    static void getrf(sl_array* a, int32_t* pivots, int64_t first_row) {
        with_matrices([&](auto a) { starloom::getrf(a, {pivots, size_t(a.columns)}, first_row); },
                      a);
    }

    static void geqrt(sl_array* a, sl_array* r, sl_array* t) {
        with_matrices([](auto... each) { starloom::geqrt(each...); }, a, r, t);
    }

    static void reflect(const sl_array* v, const sl_array* t, bool transposed, sl_array* c) {
        auto run = [&](auto v, auto t, auto c) { starloom::reflect(v, t.adjoint(transposed), c); };
        with_matrices(run, v, t, c);
    }

    static void gesv(const sl_array* a, const sl_array* b, sl_array* x, bool* are_regular) {
        *are_regular = a->itemsize == sizeof(Double) ? solve_stack<Double, Double>(*a, b, *x)
                                                     : solve_stack<Single, Double>(*a, b, *x);
    }

    static void csrmm(const sl_array* starts, const sl_array* columns, const sl_array* values,
                      const sl_array* x, sl_array* y) {
        auto run = [&]<class T, class Index>(T, Index) {
            multiply_rows(static_cast<Index*>(starts->data), static_cast<Index*>(columns->data),
                          static_cast<T*>(values->data), static_cast<T*>(x->data),
                          static_cast<T*>(y->data), y->shape[0], y->shape[1]);
        };
        auto by_index = [&](auto value) {
            starts->itemsize == 8 ? run(value, int64_t{}) : run(value, int32_t{});
        };
        values->itemsize == sizeof(Double) ? by_index(Double{}) : by_index(Single{});
    }

    static void add_to(std::vector<TileKernel>& kernels, const std::string& prefix) {
        auto add = [&](const char* name, auto* function, const char* prototype) {
            kernels.push_back({prefix + name, prototype, reinterpret_cast<void*>(function)});
        };
        add("gemm", gemm,
            "void (double alpha, sl_array *a, bool transpose_a, sl_array *b, bool transpose_b, "
            "sl_array *c)");
        add("syrk", syrk, "void (double alpha, sl_array *a, sl_array *c)");
        add("trsm", trsm,
            "void (sl_array *t, bool transposed, sl_array *b, bool left, bool lower, bool unit)");
        add("gemm_trsm", gemm_trsm, "void (sl_array *a, sl_array *b, sl_array *t, sl_array *c)");
        add("potrf", potrf, "void (sl_array *a)");
        add("getrf", getrf, "void (sl_array *a, int32_t *pivots, int64_t first_row)");
        add("geqrt", geqrt, "void (sl_array *a, sl_array *r, sl_array *t)");
        add("reflect", reflect, "void (sl_array *v, sl_array *t, bool transposed, sl_array *c)");
        add("gesv", gesv, "void (sl_array *a, sl_array *b, sl_array *x, bool *are_regular)");
        add("csrmm", csrmm,
            "void (sl_array *starts, sl_array *columns, sl_array *values, sl_array *x, "
            "sl_array *y)");
    }
};

// The rest only move elements, of any type.

void copy_kernel(const sl_array* source, sl_array* target) {
    const int outer = std::abs(target->strides[0]) < std::abs(target->strides[1]);
    auto ordered = [&](const int64_t* pair) { return std::array{pair[outer], pair[!outer]}; };
    array::copy_box(static_cast<char*>(target->data), ordered(target->strides).data(),
                    static_cast<char*>(source->data), ordered(source->strides).data(),
                    ordered(target->shape).data(), 2, target->itemsize);
}

void clear_kernel(sl_array* target) {
    alignas(16) char zero[32] = {};
    const sl_array zeros{.data = zero, .itemsize = 0, .ndim = 2, .shape = {}, .strides = {}};
    copy_kernel(&zeros, target);
}

// Calls `call(a)` with a matrix of some type that has the array's size.
template <class Call>
void with_elements(const sl_array* a, Call&& call) {
    if (a->itemsize == 4) return call(Matrix<float>::of(*a));
    if (a->itemsize == 8) return call(Matrix<double>::of(*a));
    call(Matrix<std::complex<double>>::of(*a));
}

void identity_kernel(sl_array* a, bool is_single, int64_t first_row, int64_t first_column) {
    clear_kernel(a);
    for (int64_t i = 0; i < a->shape[0]; ++i) {
        const int64_t j = first_row + i - first_column;
        if (j < 0 || j >= a->shape[1]) continue;
        void* element = static_cast<char*>(a->data) + i * a->strides[0] + j * a->strides[1];
        is_single ? *static_cast<float*>(element) = 1 : *static_cast<double*>(element) = 1;
    }
}

void diagonal_kernel(const sl_array* a, sl_array* target) {
    sl_array diagonal = *a;
    diagonal.strides[1] += diagonal.strides[0];
    copy_kernel(&diagonal, target);
}

void swap_kernel(sl_array* a, const sl_array* pivots, int64_t first_row, bool backwards) {
    const std::span rows(static_cast<const int32_t*>(pivots->data), pivots->shape[1]);
    with_elements(a, [&](auto a) { swap_rows(a, rows, first_row, backwards); });
}

void mirror_kernel(sl_array* a) {
    with_elements(a, [](auto a) {
        constexpr int kStep = 16;
        for (int first = 0; first < a.rows; first += kStep) {
            const int size = std::min(kStep, a.rows - first);
            if (first)
                a.block(first, 0, size, first).transposed().copy_to(a.block(0, first, first, size));
            for (int i = first; i < first + size; ++i) {
                for (int j = first; j < i; ++j) a.at(j, i) = a.at(i, j);
            }
        }
    });
}

}  // namespace

void use_blas(const std::function<void*(const char*)>& address_of) {
    Blas<float>::load("s", address_of);
    Blas<double>::load("d", address_of);
    Blas<std::complex<float>>::load("c", address_of);
    Blas<std::complex<double>>::load("z", address_of);
}

bool use_strips(bool wanted) { return strips_in_use.exchange(wanted && can_run_strips()); }

std::vector<TileKernel> tile_kernels() {
    auto address = [](auto* function) { return reinterpret_cast<void*>(function); };
    std::vector<TileKernel> kernels = {
        {"copy", "void (sl_array *source, sl_array *target)", address(copy_kernel)},
        {"clear", "void (sl_array *target)", address(clear_kernel)},
        {"identity", "void (sl_array *a, bool is_single, int64_t first_row, int64_t first_column)",
         address(identity_kernel)},
        {"swap_rows", "void (sl_array *a, sl_array *pivots, int64_t first_row, bool backwards)",
         address(swap_kernel)},
        {"diagonal", "void (sl_array *a, sl_array *target)", address(diagonal_kernel)},
        {"mirror", "void (sl_array *a)", address(mirror_kernel)}};
    Kernels<float, double>::add_to(kernels, "");
    Kernels<std::complex<float>, std::complex<double>>::add_to(kernels, "complex_");
    return kernels;
}

}  // namespace starloom
