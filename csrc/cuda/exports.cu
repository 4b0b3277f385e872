#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/adamw.cuh"
#include "cuda/exports.h"
#include "cuda/norm.cuh"

namespace ts::cuda {
namespace {

// These keep half a megabyte of loads in flight, several times what a link holds, and leave most of the GPU
// to the forward pass that runs beside them.
constexpr int64_t kAdamBlocks = 32;
constexpr int64_t kNormElementsPerBlock = 16 * kNormThreads * kLanes;

template <class Function>
cudaError_t with_format(TsDtype dtype, Function function) {
  if (dtype == kTsBFloat16) return function(BFloat16{});
  if (dtype == kTsFloat16) return function(Float16{});
  return function(Float32{});
}

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), int64_t blocks, int threads, void* stream,
                   Arguments... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream);
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Fails for host memory that is not registered, where the kernel would fault and spoil the context.
cudaError_t make_item(const TsUpdate& update, Item& item) {
  void* tensors[5];
  for (int i = 0; i < 5; ++i) {
    tensors[i] = update.tensors[i];
    if (update.on_host >> i & 1) {
      if (const cudaError_t error = cudaHostGetDevicePointer(&tensors[i], update.tensors[i], 0)) return error;
    }
  }
  const auto floats = [&](int i) { return static_cast<float*>(tensors[i]); };
  item = {tensors[0], floats(1),     floats(2),   floats(3),
          tensors[4], update.factor, update.size, make_adam_rule(update.options)};
  return cudaSuccess;
}

template <class Format>
cudaError_t adamw(void* stream, const TsUpdate* updates, int64_t count) {
  for (int64_t first = 0; first < count; first += kBatchItems) {
    Batch batch{};
    batch.count = std::min<int64_t>(count - first, kBatchItems);
    int64_t tiles = 0;
    for (int i = 0; i < batch.count; ++i) {
      if (const cudaError_t error = make_item(updates[first + i], batch.items[i])) return error;
      tiles += (batch.items[i].size + kAdamTile - 1) / kAdamTile;
    }
    const int64_t blocks = std::clamp<int64_t>(tiles, 1, kAdamBlocks);
    if (const cudaError_t error = launch(adamw_kernel<Format>, blocks, kAdamThreads, stream, batch))
      return error;
  }
  return cudaSuccess;
}

template <class Format>
cudaError_t squared_norm(void* stream, const void* values, int64_t size, double* workspace, double* total) {
  const int64_t blocks = std::clamp<int64_t>(size / kNormElementsPerBlock, 1, kNormBlocks);
  const auto* stored = static_cast<const typename Format::Stored*>(values);
  const cudaError_t error = launch(squares_kernel<Format>, blocks, kNormThreads, stream, stored, size,
                                   blocks == 1 ? total : workspace);
  if (error || blocks == 1) return error;
  return launch(total_kernel, 1, kNormThreads, stream, workspace, unsigned(blocks), total);
}

}  // namespace
}  // namespace ts::cuda

using namespace ts::cuda;

int ts_probe(int device) {
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, total_kernel);
}

const char* ts_describe_error(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }

int ts_adamw(int device, void* stream, TsDtype dtype, const TsUpdate* updates, int64_t count) {
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  return with_format(dtype, [&](auto format) { return adamw<decltype(format)>(stream, updates, count); });
}

int ts_squared_norm(int device, void* stream, TsDtype dtype, const void* values, int64_t size,
                    double* workspace, double* total) {
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  return with_format(dtype, [&](auto format) {
    return squared_norm<decltype(format)>(stream, values, size, workspace, total);
  });
}

int ts_norm_workspace() { return kNormBlocks; }
