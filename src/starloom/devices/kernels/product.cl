// Matrix products. A group stages a slab of a and of b in local memory, and each of its work items
// keeps BLOCK x BLOCK sums in registers.
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define SIDE (BLOCK * GROUP)
#define SLAB 16

#ifdef FOR_ARRAYS
// c = a * b for stacks with any strides. It is launched as a fused kernel is.
#define STORE(element, sum) element = sum
__kernel __attribute__((reqd_work_group_size(GROUP * GROUP, 1, 1))) void FOR_ARRAYS(
    __global char* p0, __global char* p1, __global char* p2, __global char* alarms,
    __global const long* restrict w) {
    const int rows = w[6], columns = w[7], depth = w[8], lower_only = 0;
    const long a_down = w[10], a_along = w[11], b_down = w[13], b_along = w[14];
    const long tall = (w[6] + SIDE - 1) / SIDE, wide = (w[7] + SIDE - 1) / SIDE;
    const long group = get_group_id(0), matrix = group / wide / tall;
    __global const REAL* a = (__global const REAL*)(p0 + w[0]) + matrix * w[9];
    __global const REAL* b = (__global const REAL*)(p1 + w[1]) + matrix * w[12];
    __global REAL* c = (__global REAL*)(p2 + w[2]) + matrix * w[15];
    const int x = get_local_id(0) % GROUP, y = get_local_id(0) / GROUP;
    const long top = group / wide % tall * SIDE, first = group % wide * SIDE;
#else
// c += alpha * a * b for row-major tiles.
#define STORE(element, sum) element += alpha * sum
__kernel __attribute__((reqd_work_group_size(GROUP, GROUP, 1))) void update(
    int rows, int columns, int depth, REAL alpha, __global const REAL* a, __global const REAL* b,
    __global REAL* c) {
    const long a_down = TRANSPOSE_A ? 1 : depth, a_along = TRANSPOSE_A ? rows : 1;
    const long b_down = TRANSPOSE_B ? 1 : columns, b_along = TRANSPOSE_B ? depth : 1;
    const int x = get_local_id(0), y = get_local_id(1);
    const long top = get_group_id(1) * SIDE, first = get_group_id(0) * SIDE;
    int lower_only = LOWER_ONLY;
#endif
    __local REAL left[SLAB][SIDE], right[SLAB][SIDE];
    const int needed_depth = first > top && lower_only ? 0 : depth;
    REAL sums[BLOCK][BLOCK] = {{0}};

    for (long start = 0; start < needed_depth; start += SLAB) {
        for (int item = y * GROUP + x; item < SLAB * SIDE; item += GROUP * GROUP) {
            const int along = item % SLAB, across = item / SLAB;
            const long k = start + along, i = top + across, j = first + across;
            left[along][across] = k < depth && i < rows ? a[i * a_down + k * a_along] : 0;
            right[along][across] = k < depth && j < columns ? b[k * b_down + j * b_along] : 0;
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
                STORE(c[row * columns + column], sums[i][j]);
            }
        }
    }
}
