/* StarPU per-task cost, end to end (submit all + wait).  Prints microseconds per task.
 *   gcc -O2 starpu_overhead.c -o overhead $(pkg-config --cflags --libs starpu-1.3)
 *   STARPU_SILENT=1 STARPU_NCPU=2 STARPU_NOPENCL=0 \
 *     STARPU_SCHED=lws ./overhead independent|chain|stencil [tasks=100000]
 * independent: no data.  chain: RW on one 8-double vector.
 * stencil: periodic, 16 wide, two rows in turn; each task reads 3 cells and writes 1.
 * Bodies are empty.  Under dm* schedulers the codelets carry a history model,
 * calibrated by the untimed warm-up pass. */
#include <starpu.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 16, LEN = 8 };
static double cells[2][WIDTH][LEN];
static starpu_data_handle_t h[2][WIDTH];

static void nothing(void* buffers[], void* arg) {
    (void)buffers;
    (void)arg;
}

static struct starpu_perfmodel model = {.type = STARPU_HISTORY_BASED};
static struct starpu_codelet cl = {.cpu_funcs = {nothing}};

static void run(char shape, int n) {
    for (int k = 0; k < n; k++) {
        int i = k % WIDTH, src = k / WIDTH % 2, err;
        if (shape == 'i')
            err = starpu_task_insert(&cl, 0);
        else if (shape == 'c')
            err = starpu_task_insert(&cl, STARPU_RW, h[0][0], 0);
        else
            err = starpu_task_insert(&cl, STARPU_R, h[src][(i + WIDTH - 1) % WIDTH], STARPU_R,
                                     h[src][i], STARPU_R, h[src][(i + 1) % WIDTH], STARPU_W,
                                     h[1 - src][i], 0);
        if (err) exit(1);
    }
    starpu_task_wait_for_all();
}

int main(int argc, char** argv) {
    if (argc < 2) return 2;
    char shape = argv[1][0];
    int n = argc > 2 ? atoi(argv[2]) : 100000;
    const char* sched = getenv("STARPU_SCHED");
    model.symbol = argv[1];
    if (sched && !strncmp(sched, "dm", 2)) cl.model = &model;
    if (shape == 'c') {
        cl.nbuffers = 1;
        cl.modes[0] = STARPU_RW;
    }
    if (shape == 's') {
        cl.nbuffers = 4;
        cl.modes[0] = cl.modes[1] = cl.modes[2] = STARPU_R;
        cl.modes[3] = STARPU_W;
    }
    if (starpu_init(NULL)) return 1;
    for (int r = 0; r < 2; r++)
        for (int i = 0; i < WIDTH; i++)
            starpu_vector_data_register(&h[r][i], STARPU_MAIN_RAM, (uintptr_t)cells[r][i], LEN,
                                        sizeof(double));
    run(shape, 1024);
    double t0 = starpu_timing_now();
    run(shape, n);
    printf("%.3f\n", (starpu_timing_now() - t0) / n);
    for (int r = 0; r < 2; r++)
        for (int i = 0; i < WIDTH; i++) starpu_data_unregister(h[r][i]);
    starpu_shutdown();
    return 0;
}
