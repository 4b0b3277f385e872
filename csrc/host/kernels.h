// The single-threaded loops, as a table that exists once per instruction set.
//
// A buffer may start at any byte, as weights mapped from a safetensors file do. So the loops reach memory
// only through memcpy, and never dereference these pointers.
#pragma once

#include <stdint.h>

#include "adam_rule.h"

namespace ts {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

// One tensor's update. No two of the buffers overlap.
struct AdamItem {
  float* master;
  float* exp_avg;
  float* exp_avg_sq;
  const void* grad;
  void* weight;  // null for float32, whose master is the weight
  Dtype dtype;   // of grad and weight
  int64_t size;
  AdamRule rule;
};

// Each works on elements [begin, end). The last two return the sum of squares over that range.
struct Kernels {
  void (*adamw)(const AdamItem& item, bool adopt, int64_t begin, int64_t end);
  double (*accumulate)(Dtype dtype, void* total, const void* addend, float scale, int64_t begin, int64_t end);
  double (*squared_norm)(Dtype dtype, const void* values, int64_t begin, int64_t end);
};

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;

}  // namespace ts
