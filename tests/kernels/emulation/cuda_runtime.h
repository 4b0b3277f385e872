// Just enough of CUDA for csrc/cuda to compile as C++ and run on the CPU, one block at a time.
//
// With EMULATE_WITH_THREADS each CUDA thread is an OS thread, so that TSan sees races between them.
// Otherwise they are fibers, which is fast enough to train with.
#pragma once

#include <ucontext.h>

#include <barrier>
#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  explicit dim3(unsigned x = 1) : x(x) {}
  unsigned x;
};
inline thread_local dim3 threadIdx, blockIdx;
inline dim3 gridDim;

enum cudaError_t { cudaSuccess };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

template <class Words>
void __stcs(Words* address, Words words) {
  *address = words;
}

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

inline cudaError_t cudaHostGetDevicePointer(void** mapped, void* host, unsigned) {
  *mapped = host;
  return cudaSuccess;
}

namespace emulation {

inline std::function<void()> body;

#ifdef EMULATE_WITH_THREADS

inline std::barrier<>* barrier;

inline void synchronize() { barrier->arrive_and_wait(); }

inline void run_grid(unsigned threads) {
  std::barrier<> in_block(threads), between_blocks(threads);  // Blocks take turns with the shared memory.
  barrier = &in_block;
  std::vector<std::jthread> running;
  for (unsigned thread = 0; thread < threads; ++thread) {
    running.emplace_back([&, thread] {
      for (threadIdx.x = thread, blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
        body();
        between_blocks.arrive_and_wait();
      }
    });
  }
}

#else

struct Fiber {
  ucontext_t context;
  char stack[1 << 15];
};
inline ucontext_t scheduler;
inline Fiber fibers[1024];
inline bool has_yielded;

inline void synchronize() {
  has_yielded = true;
  swapcontext(&fibers[threadIdx.x].context, &scheduler);
}

inline void resume(bool is_new) {
  ucontext_t& context = fibers[threadIdx.x].context;
  if (is_new) {
    getcontext(&context);
    context.uc_stack = {fibers[threadIdx.x].stack, 0, sizeof(Fiber::stack)};
    context.uc_link = &scheduler;
    makecontext(&context, +[] { body(); }, 0);
  }
  swapcontext(&scheduler, &context);
}

// All threads of a block meet the same barriers. So if the first meets none, the rest are plain calls.
inline void run_grid(unsigned threads) {
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (bool is_new = true; is_new || has_yielded; is_new = false) {
      has_yielded = false;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        is_new&& threadIdx.x > 0 && !has_yielded ? body() : resume(is_new);
      }
    }
  }
}

#endif

inline std::mutex launching;

}  // namespace emulation

inline void __syncthreads() { emulation::synchronize(); }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  std::lock_guard lock(emulation::launching);
  gridDim = config->gridDim;
  emulation::body = [&] { kernel(arguments...); };
  emulation::run_grid(config->blockDim.x);
  return cudaSuccess;
}
