// The stencil of granularity.py on OpenMP tasks if compiled with -fopenmp, and else on StarPU.
//
// For each line "ITERATIONS ROWS" on standard input, it prints the seconds from the first
// submission to the last task's end, and then the last row.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void point(long iterations, const uint64_t* left, const uint64_t* centre, const uint64_t* right,
           uint64_t* out);

static _Alignas(64) uint64_t cells[2][WIDTH][8];  // a cache line each
static long iterations;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

#ifdef _OPENMP

static void start(void) {}
static void stop(void) {}

// GCC's runtime slows down as more tasks wait on one address. Without the wait after every second
// row, it would need tasks twenty times as long.
static double run(long rows) {
    double seconds;
#pragma omp parallel
#pragma omp single
    {
        const double began = now();
        for (long row = 0; row < rows; ++row) {
            for (int i = 0; i < WIDTH; ++i) {
                const uint64_t* left = cells[row % 2][(i + WIDTH - 1) % WIDTH];
                const uint64_t* centre = cells[row % 2][i];
                const uint64_t* right = cells[row % 2][(i + 1) % WIDTH];
                uint64_t* out = cells[1 - row % 2][i];
#pragma omp task depend(in : left[0], centre[0], right[0]) depend(out : out[0])
                point(iterations, left, centre, right, out);
            }
            if (row % 2) {
#pragma omp taskwait
            }
        }
#pragma omp taskwait
        seconds = now() - began;
    }
    return seconds;
}

#else
#include <starpu.h>

static void start(void) {
    if (starpu_init(NULL)) exit(1);
}
static void stop(void) { starpu_shutdown(); }

static uint64_t* cell(void* buffer) { return (uint64_t*)STARPU_VECTOR_GET_PTR(buffer); }

static void body(void* buffers[], void* unused) {
    (void)unused;
    point(iterations, cell(buffers[0]), cell(buffers[1]), cell(buffers[2]), cell(buffers[3]));
}

static struct starpu_codelet codelet = {
    .cpu_funcs = {body}, .nbuffers = 4, .modes = {STARPU_R, STARPU_R, STARPU_R, STARPU_W}};

// Registering is not timed, and tasks are filled in directly, which spares starpu_task_insert's
// parsing of its arguments.
static double run(long rows) {
    starpu_data_handle_t handles[2][WIDTH];
    for (int k = 0; k < 2 * WIDTH; ++k) {
        starpu_vector_data_register(&handles[k % 2][k / 2], STARPU_MAIN_RAM,
                                    (uintptr_t)cells[k % 2][k / 2], 8, sizeof(uint64_t));
    }
    const double began = now();
    for (long row = 0; row < rows; ++row) {
        for (int i = 0; i < WIDTH; ++i) {
            struct starpu_task* task = starpu_task_create();
            task->cl = &codelet;
            task->handles[0] = handles[row % 2][(i + WIDTH - 1) % WIDTH];
            task->handles[1] = handles[row % 2][i];
            task->handles[2] = handles[row % 2][(i + 1) % WIDTH];
            task->handles[3] = handles[1 - row % 2][i];
            if (starpu_task_submit(task)) exit(1);
        }
    }
    starpu_task_wait_for_all();
    const double seconds = now() - began;
    for (int k = 0; k < 2 * WIDTH; ++k) starpu_data_unregister(handles[k % 2][k / 2]);
    return seconds;
}

#endif

int main(void) {
    start();
    for (long rows; scanf("%ld %ld", &iterations, &rows) == 2;) {
        for (int i = 0; i < WIDTH; ++i) cells[0][i][0] = i;
        printf("%.9f", run(rows));
        for (int i = 0; i < WIDTH; ++i) printf(" %" PRIu64, cells[rows % 2][i][0]);
        printf("\n");
        fflush(stdout);
    }
    stop();
    return 0;
}
