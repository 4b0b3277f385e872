// AdamW on moments and masters in mapped host memory, for a batch of tensors of one dtype.
#pragma once

#include <stdint.h>

#include "adam_rule.h"
#include "cuda/formats.cuh"

namespace ts::cuda {

constexpr int kAdamThreads = 256;
constexpr int kAdamTile = kAdamThreads * kLanes;
constexpr int kBatchItems = 32;

struct Item {
  void* weight;
  float* master;  // null for float32, whose master is the weight
  float* exp_avg;
  float* exp_avg_sq;
  const void* grad;
  const double* factor;  // multiplies the gradient, unless null
  int64_t size;
  AdamRule rule;
};

// Travels as the kernel's argument, so that nothing has to be uploaded or kept alive.
struct Batch {
  Item items[kBatchItems];
  int count;
};
static_assert(sizeof(Batch) <= 4096);

template <class Format>
struct ScalarMath {
  static __device__ float round(float value) { return Format::widen(Format::narrow(value)); }
  static __device__ float square_root(float value) { return sqrtf(value); }
};

template <class Format>
__device__ void update_pack(const Item& item, const AdamRule& rule, int64_t start) {
  using Stored = typename Format::Stored;
  constexpr bool kHasMaster = sizeof(Stored) < sizeof(float);
  const int64_t count = item.size - start;
  Stored* const weights = static_cast<Stored*>(item.weight) + start;
  // Every load is issued before any is used, so that their trips over the link overlap.
  Pack<float> exp_avg = load(item.exp_avg + start, count), exp_avg_sq = load(item.exp_avg_sq + start, count);
  Pack<float> master = kHasMaster ? load(item.master + start, count) : Pack<float>{};
  const Pack<Stored> grad = load(static_cast<const Stored*>(item.grad) + start, count);
  Pack<Stored> weight = load(weights, count);
  for (int i = 0; i < kLanes; ++i) {
    // A weight that is no longer its master rounded has been edited, and wins.
    const bool is_kept = kHasMaster && Format::narrow(master.lanes[i]) == weight.lanes[i];
    const AdamState<float> old{is_kept ? master.lanes[i] : Format::widen(weight.lanes[i]), exp_avg.lanes[i],
                               exp_avg_sq.lanes[i]};
    const AdamState<float> next = adam_update<ScalarMath<Format>>(rule, old, Format::widen(grad.lanes[i]));
    master.lanes[i] = Float32::narrow(next.master);
    exp_avg.lanes[i] = Float32::narrow(next.exp_avg);
    exp_avg_sq.lanes[i] = Float32::narrow(next.exp_avg_sq);
    weight.lanes[i] = Format::narrow(next.master);
  }
  store(item.exp_avg + start, count, exp_avg);
  store(item.exp_avg_sq + start, count, exp_avg_sq);
  if (kHasMaster) store(item.master + start, count, master);
  store(weights, count, weight);
}

// The items' tiles are laid end to end and dealt out to the blocks in turn.
template <class Format>
__global__ void __launch_bounds__(kAdamThreads) adamw_kernel(const __grid_constant__ Batch batch) {
  int64_t tile = blockIdx.x;
  for (int index = 0; index < batch.count; ++index) {
    const Item& item = batch.items[index];
    const int64_t tiles = (item.size + kAdamTile - 1) / kAdamTile;
    AdamRule rule = item.rule;
    if (item.factor != nullptr && tile < tiles) {
      rule.grad_scale *= *item.factor;
      rule.scales_grad = true;
    }
    for (; tile < tiles; tile += gridDim.x) {
      const int64_t start = tile * kAdamTile + threadIdx.x * kLanes;
      if (start < item.size) update_pack<Format>(item, rule, start);
    }
    tile -= tiles;
  }
}

}  // namespace ts::cuda
