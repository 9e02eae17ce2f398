// The plain loops that `babel` is measured against. Each thread calls one on its own part.
#include <stddef.h>

void copy(const double* restrict a, const double* restrict b, double* restrict c, size_t n) {
    for (size_t i = 0; i < n; ++i) c[i] = a[i];
}

void add(const double* restrict a, const double* restrict b, double* restrict c, size_t n) {
    for (size_t i = 0; i < n; ++i) c[i] = a[i] + b[i];
}

void triad(const double* restrict a, const double* restrict b, double* restrict c, size_t n) {
    for (size_t i = 0; i < n; ++i) c[i] = a[i] + 0.5 * b[i];
}
