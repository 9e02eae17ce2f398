// c += alpha * a * b for row-major matrices. A group stages a slab of a and of b in local memory,
// and each of its work items keeps BLOCK x BLOCK sums in registers.
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define SIDE (BLOCK * GROUP)
#define SLAB 16

__kernel __attribute__((reqd_work_group_size(GROUP, GROUP, 1))) void update(
    int rows, int columns, int depth, REAL alpha, __global const REAL* a, __global const REAL* b,
    __global REAL* c) {
    __local REAL left[SLAB][SIDE], right[SLAB][SIDE];
    const int x = get_local_id(0), y = get_local_id(1);
    const long top = get_group_id(1) * SIDE, first = get_group_id(0) * SIDE;
    int lower_only = LOWER_ONLY;
    const int needed_depth = first > top && lower_only ? 0 : depth;
    REAL sums[BLOCK][BLOCK] = {{0}};

    for (int start = 0; start < needed_depth; start += SLAB) {
        for (int item = y * GROUP + x; item < SLAB * SIDE; item += GROUP * GROUP) {
            const int along = item % SLAB, across = item / SLAB;
            const long k = start + along, i = top + across, j = first + across;
            left[along][across] =
                k < depth && i < rows ? a[TRANSPOSE_A ? k * rows + i : i * depth + k] : 0;
            right[along][across] =
                k < depth && j < columns ? b[TRANSPOSE_B ? j * depth + k : k * columns + j] : 0;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < SLAB; ++k) {
            for (int i = 0; i < BLOCK; ++i) {
                for (int j = 0; j < BLOCK; ++j) {
                    sums[i][j] += left[k][y * BLOCK + i] * right[k][x * BLOCK + j];
                }
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    for (int i = 0; i < BLOCK; ++i) {
        for (int j = 0; j < BLOCK; ++j) {
            const long row = top + y * BLOCK + i, column = first + x * BLOCK + j;
            if (row < rows && column < columns && !(lower_only && column > row)) {
                c[row * columns + column] += alpha * sums[i][j];
            }
        }
    }
}
