// driver_types.h includes this header of CUDA's compiler, which the runtime's wheel may lack.
#pragma once
#define __host__
#define __device__
#define __device_builtin__
#define CUDARTAPI
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
