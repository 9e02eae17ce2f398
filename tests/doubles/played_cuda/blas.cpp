// The parts of cuBLAS and cuSOLVER that Starloom calls. They have the conventions of the Fortran
// libraries, so SciPy's do the arithmetic.
#include <library_types.h>

#include <string>

#include "machine.hpp"

namespace {

constexpr int kInvalidValue = 7, kExecutionFailed = 13, kNotSupported = 15;

struct Handle {
    int gpu;
    cudaStream_t stream = nullptr;
};

using Routine = void (*)(...);
auto& routines = *new std::map<std::string, Routine>;

template <class Real>
Routine routine(const char* name) {
    return routines.at((sizeof(Real) == 4 ? "s" : "d") + std::string(name));
}

const char* transposed(int operation) { return operation ? "T" : "N"; }
const char* triangle(int fill) { return fill ? "U" : "L"; }

struct Matrix {
    const void* address;
    int rows, columns, leading;
};

template <class Real>
int launch(Handle* handle, std::initializer_list<Matrix> matrices, std::function<void()> work) {
    return api<int>([&](Call& call) {
        Stream& stream = call.stream(handle->stream);
        require(handle->gpu == call.current() && handle->gpu == stream.gpu, kExecutionFailed);
        for (auto [address, rows, columns, leading] : matrices) {
            require(rows >= 0 && columns >= 0 && leading >= std::max(rows, 1), kInvalidValue);
            if (!rows || !columns) continue;
            const auto* block = find(machine().device_memory, address);
            const Real* last =
                static_cast<const Real*>(address) + (columns - 1L) * leading + rows - 1;
            require(block && block->second.gpu == handle->gpu, kExecutionFailed);
            require(block == find(machine().device_memory, last), kExecutionFailed);
        }
        call.enqueue(stream, std::move(work));
    });
}

Matrix factor(const void* address, int operation, int rows, int columns, int leading) {
    return {address, operation ? columns : rows, operation ? rows : columns, leading};
}

template <class Real>
int gemm(Handle* handle, int op_a, int op_b, int m, int n, int k, Real* alpha, Real* a, int lda,
         Real* b, int ldb, Real* beta, Real* c, int ldc) {
    return launch<Real>(handle,
                        {factor(a, op_a, m, k, lda), factor(b, op_b, k, n, ldb), {c, m, n, ldc}},
                        [=, alpha = *alpha, beta = *beta] {
                            routine<Real>("gemm")(transposed(op_a), transposed(op_b), &m, &n, &k,
                                                  &alpha, a, &lda, b, &ldb, &beta, c, &ldc);
                        });
}

template <class Real>
int gemm_batched(Handle* handle, int op_a, int op_b, int m, int n, int k, Real* alpha, Real* a,
                 int lda, long long step_a, Real* b, int ldb, long long step_b, Real* beta, Real* c,
                 int ldc, long long step_c, int count) {
    int status = 0;
    for (int i = 0; i < count && !status; ++i, a += step_a, b += step_b, c += step_c) {
        status = gemm(handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc);
    }
    return status;
}

// What CuPy's `@` calls.
int gemm_typed(Handle* handle, int op_a, int op_b, int m, int n, int k, void* alpha, void* a,
               int type_a, int lda, void* b, int type_b, int ldb, void* beta, void* c, int type_c,
               int ldc) {
    auto call = [&]<class Real>(Real*) {
        auto real = [](void* address) { return static_cast<Real*>(address); };
        return gemm(handle, op_a, op_b, m, n, k, real(alpha), real(a), lda, real(b), ldb,
                    real(beta), real(c), ldc);
    };
    if (type_a != type_c || type_b != type_c || type_c > CUDA_R_64F) return kNotSupported;
    return type_c == CUDA_R_32F ? call(static_cast<float*>(c)) : call(static_cast<double*>(c));
}

template <class Real>
int syrk(Handle* handle, int fill, int op, int n, int k, Real* alpha, Real* a, int lda, Real* beta,
         Real* c, int ldc) {
    return launch<Real>(handle, {factor(a, op, n, k, lda), {c, n, n, ldc}},
                        [=, alpha = *alpha, beta = *beta] {
                            routine<Real>("syrk")(triangle(fill), transposed(op), &n, &k, &alpha, a,
                                                  &lda, &beta, c, &ldc);
                        });
}

template <class Real>
int trsm(Handle* handle, int right, int fill, int op, int unit, int m, int n, Real* alpha, Real* a,
         int lda, Real* b, int ldb) {
    const int order = right ? n : m;
    return launch<Real>(handle, {{a, order, order, lda}, {b, m, n, ldb}}, [=, alpha = *alpha] {
        routine<Real>("trsm")(right ? "R" : "L", triangle(fill), transposed(op), unit ? "U" : "N",
                              &m, &n, &alpha, a, &lda, b, &ldb);
    });
}

template <class Real>
int potrf_workspace(Handle*, int, int n, Real*, int, int* count) {
    *count = n;
    return 0;
}

template <class Real>
int potrf(Handle* handle, int fill, int n, Real* a, int lda, Real* workspace, int count,
          int* info) {
    if (count < n) return kInvalidValue;
    return launch<Real>(handle, {{a, n, n, lda}, {workspace, count, 1, std::max(count, 1)}},
                        [=] { routine<Real>("potrf")(triangle(fill), &n, a, &lda, info); });
}

int create(Handle** handle) {
    return api<int>([&](Call& call) { *handle = new Handle{call.current()}; });
}

int destroy(Handle* handle) {
    delete handle;
    return 0;
}

int set_stream(Handle* handle, cudaStream_t stream) {
    handle->stream = stream;
    return 0;
}

int get_pointer_mode(Handle*, int* mode) { return *mode = 0; }
int set_pointer_mode(Handle*, int mode) { return mode ? kInvalidValue : 0; }  // host scalars only

}  // namespace

// The loader asks `find_NAME` for the function that NAME stands for.
#define EXPORT(name, ...)                                                            \
    extern "C" void* find_##name() { return reinterpret_cast<void*>(&__VA_ARGS__); } \
    extern "C" void name() __attribute__((ifunc("find_" #name)));
#define EXPORT_BOTH(prefix, suffix, function)  \
    EXPORT(prefix##S##suffix, function<float>) \
    EXPORT(prefix##D##suffix, function<double>)

EXPORT(cublasCreate_v2, create)
EXPORT(cublasDestroy_v2, destroy)
EXPORT(cublasSetStream_v2, set_stream)
EXPORT(cublasGetPointerMode_v2, get_pointer_mode)
EXPORT(cublasSetPointerMode_v2, set_pointer_mode)
EXPORT(cublasGemmEx, gemm_typed)
EXPORT(cusolverDnCreate, create)
EXPORT(cusolverDnDestroy, destroy)
EXPORT(cusolverDnSetStream, set_stream)
EXPORT_BOTH(cublas, gemm_v2, gemm)
EXPORT_BOTH(cublas, gemmStridedBatched, gemm_batched)
EXPORT_BOTH(cublas, syrk_v2, syrk)
EXPORT_BOTH(cublas, trsm_v2, trsm)
EXPORT_BOTH(cusolverDn, potrf, potrf)
EXPORT_BOTH(cusolverDn, potrf_bufferSize, potrf_workspace)

extern "C" void played_set_routine(const char* name, Routine address) { routines[name] = address; }
