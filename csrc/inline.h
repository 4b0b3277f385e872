#pragma once

// Marks a function that kernels share, on the host and on a device.
//
// Note [One copy per instruction set]
// The linker keeps one copy of an ordinary inline function, and may pick the one that was compiled for
// AVX-512 for every caller. So all that a kernel calls has internal linkage: functions marked like this,
// and nothing from the C++ standard library.
#ifdef __CUDACC__
#define TS_INLINE static __host__ __device__ __forceinline__
#else
#define TS_INLINE static inline __attribute__((always_inline))
#endif
