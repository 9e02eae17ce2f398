// The kernels that kernels.py describes, for OpenCL and for CUDA or HIP. A group of LANES work
// items takes a tile at a time, and each item EACH elements of it. REAL is the arrays' type, and
// BITS the unsigned integer of its size.
#ifdef __OPENCL_VERSION__
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#define KERNEL __kernel void
#define ARRAY(type) __global type* restrict
#define LANE get_local_id(0)
#define GROUP get_group_id(0)
#define GROUPS get_num_groups(0)
#define GROUP_Y get_group_id(1)
#define GROUPS_Y get_num_groups(1)
#define COUNT_UP(counter) atomic_inc(counter)
typedef ulong u64;
#else
#define KERNEL extern "C" __global__ void
#define ARRAY(type) type* __restrict__
#define LANE threadIdx.x
#define GROUP blockIdx.x
#define GROUPS gridDim.x
#define GROUP_Y blockIdx.y
#define GROUPS_Y gridDim.y
#define COUNT_UP(counter) atomicAdd(counter, 1u)
typedef unsigned long long u64;
#endif
typedef unsigned int u32;

#define TILE (LANES * EACH)

// Groups go along a row in x, and take turns over the rows in y. The tally is: the wrong words;
// the row, column, value and right value of one; and `ticket`, to show that the kernel ran.
KERNEL march(ARRAY(u32) memory, ARRAY(const u32) expected, ARRAY(const u32) written,
             ARRAY(u32) tally, u64 start, u64 stop, u32 first_row, u32 checks, u32 expected_step,
             u32 writes, u32 written_step, u32 spare, u32 ticket) {
    for (u64 row = start / ROW + GROUP_Y; row * ROW < stop; row += GROUPS_Y) {
        const u32 number = first_row + (u32)row;
        for (u32 j = 0; j < EACH; ++j) {
            const u32 column = GROUP * TILE + j * LANES + LANE;
            const u64 i = row * ROW + column;
            if (i < start || i >= stop) continue;
            if (checks) {
                const u32 found = memory[i], right = expected[column] + number * expected_step;
                if (found != right && COUNT_UP(tally) == 0) {
                    tally[1] = (u32)row;
                    tally[2] = column;
                    tally[3] = found;
                    tally[4] = right;
                }
            }
            if (writes && column % MODULUS != spare)
                memory[i] = written[column] + number * written_step;
            if (i == stop - 1) tally[5] = ticket;
        }
    }
}

#define FOR_EACH(statement)                                              \
    for (u64 tile = (u64)GROUP * TILE; tile < n; tile += (u64)GROUPS * TILE) { \
        if (tile + TILE <= n) {                                          \
            for (u32 j = 0; j < EACH; ++j) {                             \
                const u64 i = tile + j * LANES + LANE;                   \
                statement;                                               \
            }                                                            \
        } else {                                                         \
            for (u64 i = tile + LANE; i < n; i += LANES) statement;      \
        }                                                                \
    }

#define WRITING(name, value)                                                        \
    KERNEL name(ARRAY(const REAL) a, ARRAY(const REAL) b, ARRAY(REAL) c, u64 n) {   \
        FOR_EACH(c[i] = value)                                                      \
    }

#define SUMMING(name, type, term)                                                      \
    KERNEL name(ARRAY(const type) a, ARRAY(const type) b, ARRAY(type) sums, u64 n) {   \
        type sum = 0;                                                                  \
        FOR_EACH(sum += term)                                                          \
        sums[GROUP * LANES + LANE] = sum;                                              \
    }

WRITING(stream_write, (REAL)SCALAR)
WRITING(stream_copy, a[i])
WRITING(stream_mul, (REAL)SCALAR * b[i])
WRITING(stream_add, a[i] + b[i])
WRITING(stream_triad, a[i] + (REAL)SCALAR * b[i])
SUMMING(stream_read, BITS, a[i])
SUMMING(stream_dot, REAL, a[i] * b[i])
