// The C interface that ts_integrations/runtime/cuda_kernels.py calls, after it has checked the tensors.
// Each function returns a cudaError_t, and none waits for the device.
#pragma once

#include <stdint.h>

#include "adam_rule.h"

enum TsDtype : int { kTsFloat32, kTsBFloat16, kTsFloat16 };

// `weight`, `master`, `exp_avg`, `exp_avg_sq` and `grad`, each on the device or in registered host memory.
struct TsUpdate {
  void* tensors[5];
  uint32_t on_host;      // a bit for each of `tensors`
  const double* factor;  // on the device, or null
  int64_t size;
  ts::AdamOptions options;
};

#pragma GCC visibility push(default)
extern "C" {
// Whether the kernels can run on this device.
int ts_probe(int device);
const char* ts_describe_error(int error);
int ts_adamw(int device, void* stream, TsDtype dtype, const TsUpdate* updates, int64_t count);
// `workspace` has room for ts_norm_workspace() doubles.
int ts_squared_norm(int device, void* stream, TsDtype dtype, const void* values, int64_t size,
                    double* workspace, double* total);
int ts_norm_workspace();
}
#pragma GCC visibility pop
