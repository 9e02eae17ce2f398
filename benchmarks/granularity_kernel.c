// The one kernel that every contender of granularity.py calls, from one shared library.
#include <stdint.h>

// Each iteration needs the one before, so the time is proportional to their number. The steps are
// affine, which lets the benchmark check a result without repeating the work.
uint64_t iterate(long iterations, uint64_t left, uint64_t centre, uint64_t right) {
    uint64_t x = 3 * left + 5 * (centre ^ centre >> 29) + 7 * right;
    for (long i = 0; i < iterations; ++i) x = x * 6364136223846793005u + 1;
    return x;
}

void point(long iterations, const uint64_t* left, const uint64_t* centre, const uint64_t* right,
           uint64_t* out) {
    *out = iterate(iterations, *left, *centre, *right);
}
