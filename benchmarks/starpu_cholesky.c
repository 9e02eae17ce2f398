/* Tiled fp64 Cholesky (lower, right-looking) on StarPU + OpenBLAS.  Prints GFLOP/s (n^3/3).
 *   gcc -O2 starpu_cholesky.c -o cholesky $(pkg-config --cflags --libs starpu-1.3) -lopenblas -lm
 * Against the OpenBLAS in SciPy's wheel (L=.../site-packages/scipy.libs), for a fair comparison:
 *   gcc -O2 -DSCIPY_BLAS starpu_cholesky.c -o cholesky $(pkg-config --cflags --libs starpu-1.3) \
 *     $L/libscipy_openblas-*.so -Wl,-rpath,$L -lm
 *   STARPU_SILENT=1 STARPU_NCPU=2 STARPU_NOPENCL=0 \
 *     OPENBLAS_NUM_THREADS=1 STARPU_SCHED=lws ./cholesky 4096 256
 * Tiles are contiguous and column-major.  Timed: submit + wait (not fill or registration).
 * Exits 1 unless L L^T matches A on sampled entries.  OPENBLAS_VERBOSE=2 names the kernel. */
#include <math.h>
#include <starpu.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef SCIPY_BLAS
#define F(name) scipy_##name##_
#else
#define F(name) name##_
#endif
void F(dpotrf)(char*, int*, double*, int*, int*);
void F(dtrsm)(char*, char*, char*, char*, int*, int*, double*, double*, int*, double*, int*);
void F(dsyrk)(char*, char*, int*, int*, double*, double*, int*, double*, double*, int*);
void F(dgemm)(char*, char*, int*, int*, int*, double*, double*, int*, double*, int*, double*,
              double*, int*);

static int n, b, nt;
static double one = 1, minus = -1, **tile;
#define P(i) ((double*)STARPU_MATRIX_GET_PTR(d[i]))
#define AT(i, j) tile[(i) / b * nt + (j) / b][(j) % b * b + (i) % b]
#define H(i, j) h[(i) * nt + (j)]

static void potrf(void* d[], void* a) {
    int info;
    F(dpotrf)("L", &b, P(0), &b, &info);
    if (info) exit(1);
}
static void trsm(void* d[], void* a) {
    F(dtrsm)("R", "L", "T", "N", &b, &b, &one, P(0), &b, P(1), &b);
}
static void syrk(void* d[], void* a) {
    F(dsyrk)("L", "N", &b, &b, &minus, P(0), &b, &one, P(1), &b);
}
static void gemm(void* d[], void* a) {
    F(dgemm)("N", "T", &b, &b, &b, &minus, P(0), &b, P(1), &b, &one, P(2), &b);
}

#define CODELET(f, count, ...)                                                \
    static struct starpu_perfmodel f##_model = {.type = STARPU_HISTORY_BASED, \
                                                .symbol = "peers_" #f};       \
    static struct starpu_codelet f##_cl = {.cpu_funcs = {f},                  \
                                           .nbuffers = count,                 \
                                           .modes = {__VA_ARGS__},            \
                                           .model = &f##_model,               \
                                           .name = #f}
CODELET(potrf, 1, STARPU_RW);
CODELET(trsm, 2, STARPU_R, STARPU_RW);
CODELET(syrk, 2, STARPU_R, STARPU_RW);
CODELET(gemm, 3, STARPU_R, STARPU_R, STARPU_RW);

static double entry(int i, int j) { return i == j ? n : 1.0 / (1 + (i + j) % 17); }

int main(int argc, char** argv) {
    if (argc < 3) return 2;
    n = atoi(argv[1]);
    b = atoi(argv[2]);
    nt = n / b;
    if (n % b || starpu_init(NULL)) return 2;
    tile = calloc(nt * nt, sizeof *tile);
    starpu_data_handle_t* h = calloc(nt * nt, sizeof *h);
    for (int i = 0; i < nt; i++)
        for (int j = 0; j <= i; j++) {
            double* t = tile[i * nt + j] = aligned_alloc(64, sizeof(double) * b * b);
            for (int c = 0; c < b; c++)
                for (int r = 0; r < b; r++) t[c * b + r] = entry(i * b + r, j * b + c);
            starpu_matrix_data_register(&H(i, j), STARPU_MAIN_RAM, (uintptr_t)t, b, b, b,
                                        sizeof(double));
        }

    double t0 = starpu_timing_now();
    for (int k = 0; k < nt; k++) {
        starpu_task_insert(&potrf_cl, STARPU_RW, H(k, k), 0);
        for (int i = k + 1; i < nt; i++)
            starpu_task_insert(&trsm_cl, STARPU_R, H(k, k), STARPU_RW, H(i, k), 0);
        for (int i = k + 1; i < nt; i++) {
            starpu_task_insert(&syrk_cl, STARPU_R, H(i, k), STARPU_RW, H(i, i), 0);
            for (int j = k + 1; j < i; j++)
                starpu_task_insert(&gemm_cl, STARPU_R, H(i, k), STARPU_R, H(j, k), STARPU_RW,
                                   H(i, j), 0);
        }
    }
    starpu_task_wait_for_all();
    double us = starpu_timing_now() - t0;

    for (int i = 0; i < nt; i++)
        for (int j = 0; j <= i; j++) starpu_data_unregister(H(i, j));
    starpu_shutdown();
    for (int s = 0; s < 500; s++) {
        int i = rand() % n, j = s % 5 ? rand() % (i + 1) : i;
        double sum = 0;
        for (int k = 0; k <= j; k++) sum += AT(i, k) * AT(j, k);
        if (!(fabs(sum - entry(i, j)) < 1e-12 * n)) {
            fprintf(stderr, "wrong at %d,%d\n", i, j);
            return 1;
        }
    }
    printf("%.2f\n", (double)n * n * n / 3 / us / 1e3);
    return 0;
}
