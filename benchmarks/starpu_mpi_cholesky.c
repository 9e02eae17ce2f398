// The algorithm of sl.linalg.cholesky on StarPU-MPI: the same loops, priorities and
// layout, on the OpenBLAS of SciPy's wheel.
//
//     mpiexec -n RANKS starpu_mpi_cholesky N TILE NAP_US
//
// Rank 0 prints the GFLOP/s, from a barrier before the first submission to one after the last task.
#include <math.h>
#include <starpu_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void scipy_dpotrf_(char*, int*, double*, int*, int*);
void scipy_dtrsm_(char*, char*, char*, char*, int*, int*, double*, double*, int*, double*, int*);
void scipy_dsyrk_(char*, char*, int*, int*, double*, double*, int*, double*, double*, int*);
void scipy_dgemm_(char*, char*, int*, int*, int*, double*, double*, int*, double*, int*, double*,
                  double*, int*);

static int order, side, count;
static double one = 1, minus_one = -1;

// StarPU-MPI's progress thread spins, which halves the speed of a rank that has one core. Through
// MPI's profiling interface, this makes it rest after polls that found nothing.
static int nap_us;

int MPI_Test(MPI_Request* request, int* done, MPI_Status* status) {
    static int fruitless;
    const int result = PMPI_Test(request, done, status);
    fruitless = *done ? 0 : fruitless + 1;
    if (nap_us && fruitless % 8 == 7) usleep(nap_us);
    return result;
}

static double* tile_of(void* buffer) { return (double*)STARPU_MATRIX_GET_PTR(buffer); }

static void potrf(void* buffers[], void* unused) {
    int info;
    scipy_dpotrf_("L", &side, tile_of(buffers[0]), &side, &info);
    if (info) MPI_Abort(MPI_COMM_WORLD, 1);
}

static void trsm(void* buffers[], void* unused) {
    scipy_dtrsm_("R", "L", "T", "N", &side, &side, &one, tile_of(buffers[0]), &side,
                 tile_of(buffers[1]), &side);
}

static void syrk(void* buffers[], void* unused) {
    scipy_dsyrk_("L", "N", &side, &side, &minus_one, tile_of(buffers[0]), &side, &one,
                 tile_of(buffers[1]), &side);
}

static void gemm(void* buffers[], void* unused) {
    scipy_dgemm_("N", "T", &side, &side, &side, &minus_one, tile_of(buffers[0]), &side,
                 tile_of(buffers[1]), &side, &one, tile_of(buffers[2]), &side);
}

static struct starpu_codelet potrf_codelet = {
    .cpu_funcs = {potrf}, .nbuffers = 1, .modes = {STARPU_RW}};
static struct starpu_codelet trsm_codelet = {
    .cpu_funcs = {trsm}, .nbuffers = 2, .modes = {STARPU_R, STARPU_RW}};
static struct starpu_codelet syrk_codelet = {
    .cpu_funcs = {syrk}, .nbuffers = 2, .modes = {STARPU_R, STARPU_RW}};
static struct starpu_codelet gemm_codelet = {
    .cpu_funcs = {gemm}, .nbuffers = 3, .modes = {STARPU_R, STARPU_R, STARPU_RW}};

static double entry(int i, int j) { return i == j ? order : 1.0 / (1 + (i + j) % 17); }

static void factorise(starpu_data_handle_t a[count][count]) {
    for (int k = 0; k < count; k++) {
        starpu_mpi_task_insert(MPI_COMM_WORLD, &potrf_codelet, STARPU_PRIORITY, count - k,
                               STARPU_RW, a[k][k], 0);
        for (int i = k + 1; i < count; i++) {
            starpu_mpi_task_insert(MPI_COMM_WORLD, &trsm_codelet, STARPU_PRIORITY, count - k,
                                   STARPU_R, a[k][k], STARPU_RW, a[i][k], 0);
        }
        for (int j = k + 1; j < count; j++) {
            starpu_mpi_task_insert(MPI_COMM_WORLD, &syrk_codelet, STARPU_PRIORITY, count - j,
                                   STARPU_R, a[j][k], STARPU_RW, a[j][j], 0);
            for (int i = j + 1; i < count; i++) {
                starpu_mpi_task_insert(MPI_COMM_WORLD, &gemm_codelet, STARPU_PRIORITY, count - j,
                                       STARPU_R, a[i][k], STARPU_R, a[j][k], STARPU_RW, a[i][j], 0);
            }
        }
    }
}

// y = L x or y = L' x, each rank adding the lower tiles that it holds.
static void multiply(double* tiles[count][count], int transposed, const double* x, double* y) {
    for (int i = 0; i < order; i++) y[i] = 0;
    for (int j = 0; j < order; j++) {
        for (int i = j; i < order; i++) {
            const double* tile = tiles[i / side][j / side];
            if (!tile) continue;
            y[transposed ? j : i] += tile[j % side * side + i % side] * x[transposed ? i : j];
        }
    }
    MPI_Allreduce(MPI_IN_PLACE, y, order, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static int is_correct(double* tiles[count][count]) {
    double x[order], halfway[order], found[order];
    for (int i = 0; i < order; i++) x[i] = 1 + i % 7;
    multiply(tiles, 1, x, halfway);
    multiply(tiles, 0, halfway, found);
    for (int i = 0; i < order; i += 13) {
        double expected = 0;
        for (int j = 0; j < order; j++) expected += entry(i, j) * x[j];
        if (!(fabs(found[i] - expected) < 1e-11 * expected)) return 0;
    }
    return 1;
}

int main(int argc, char** argv) {
    if (argc != 4) return 2;
    order = atoi(argv[1]);
    side = atoi(argv[2]);
    nap_us = atoi(argv[3]);
    if (side < 1 || order % side) return 2;
    count = order / side;

    int provided, rank, ranks;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (starpu_mpi_init_conf(&argc, &argv, 0, MPI_COMM_WORLD, NULL)) return 2;
    int grid_rows = sqrt(ranks);
    while (ranks % grid_rows) grid_rows--;
    const int grid_columns = ranks / grid_rows;

    starpu_data_handle_t handles[count][count];
    double* tiles[count][count];
    for (int i = 0; i < count; i++) {
        for (int j = 0; j <= i; j++) {
            const int owner = i % grid_rows * grid_columns + j % grid_columns;
            double* tile = owner == rank ? aligned_alloc(64, sizeof(double) * side * side) : NULL;
            for (int at = 0; tile && at < side * side; at++) {
                tile[at] = entry(i * side + at % side, j * side + at / side);
            }
            tiles[i][j] = tile;
            starpu_matrix_data_register(&handles[i][j], tile ? STARPU_MAIN_RAM : -1,
                                        (uintptr_t)tile, side, side, side, sizeof(double));
            starpu_mpi_data_register(handles[i][j], i * count + j, owner);
        }
    }

    starpu_mpi_barrier(MPI_COMM_WORLD);
    const double began_us = starpu_timing_now();
    factorise(handles);
    starpu_mpi_wait_for_all(MPI_COMM_WORLD);
    starpu_mpi_barrier(MPI_COMM_WORLD);
    const double taken_us = starpu_timing_now() - began_us;

    for (int i = 0; i < count; i++) {
        for (int j = 0; j <= i; j++) starpu_data_unregister(handles[i][j]);
    }
    starpu_mpi_shutdown();
    const int correct = is_correct(tiles);
    if (rank == 0 && correct) printf("%.2f\n", (double)order * order * order / 3 / taken_us / 1e3);
    if (rank == 0 && !correct) fprintf(stderr, "L L' differs from A\n");
    MPI_Finalize();
    return !correct;
}
