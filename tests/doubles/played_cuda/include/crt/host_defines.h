// NVIDIA's headers ask for this one, which comes only with the CUDA compiler.
#pragma once

#define __host__
#define __device__
#define __global__
#define __shared__ static  // blocks run one at a time
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __device_builtin__
#define __cudart_builtin__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
