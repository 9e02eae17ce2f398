#include <starloom.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

void axpy(long n, double alpha, const double* x, double* y) {
    for (long i = 0; i < n; ++i) y[i] += alpha * x[i];
}

float mixed(signed char a, float b, unsigned short c, double d, int e, int f, int g, int h, long i,
            const char* text) {
    return a + b + c + d + e + f + g + h + i + strlen(text);
}

int echo(int status, double* unused) { return status; }

void number_rows(sl_array* a) {
    for (int64_t i = 0; i < a->shape[0]; ++i) {
        for (int64_t j = 0; j < a->shape[1]; ++j) {
            *(double*)((char*)a->data + i * a->strides[0] + j * a->strides[1]) = i;
        }
    }
}

static atomic_int started, steps;

static int reaches(atomic_int* counter, int target) {
    const struct timespec pause = {0, 100000};
    for (int i = 0; i < 100000 && *counter < target; ++i) nanosleep(&pause, NULL);
    return *counter >= target;
}

void step(double* x) {
    if (reaches(&started, 1)) *x += 1, ++steps;
}

/* Called with the GIL held: every step runs between its first line and its last. */
int let_steps_run(int count) {
    started = 1;
    return reaches(&steps, count);
}
