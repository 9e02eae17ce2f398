/* Bodies that are right or wrong depending on their arguments. */
#include <starloom.h>

void set(double* x, long first, long last) {
    for (long i = first; i <= last; ++i) x[i] = 7;
}

void add(const double* x, double* y, long n) {
    for (long i = 0; i < n; ++i) y[i] += x[i];
}

void set_block(sl_array* a, long rows, long columns) {
    for (long i = 0; i < rows; ++i) {
        for (long j = 0; j < columns; ++j) {
            *(double*)((char*)a->data + i * a->strides[0] + j * a->strides[1]) = 7;
        }
    }
}

static double* kept;

void keep(double* x) { kept = x; }

void set_kept(double* unused) { *kept = 7; }
