#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "host/kernels.h"

namespace ts {

const char* dtype_name(Dtype dtype);

// A run of elements in host memory, and the Python object that keeps it alive. Copy and destroy it only
// while holding the GIL.
struct Array {
  nanobind::object owner;
  char* data;
  int64_t size;
  Dtype dtype;

  // The caller vouches that the tensor is contiguous and in host memory. DLPack's device type is no guide:
  // pinned memory is reported under several.
  static Array from_dlpack(nanobind::capsule capsule);

  Array slice(int64_t start, int64_t stop) const;
  int64_t element_bytes() const { return dtype == Dtype::kFloat32 ? 4 : 2; }
  int64_t nbytes() const { return size * element_bytes(); }
  uintptr_t address() const { return reinterpret_cast<uintptr_t>(data); }
};

}  // namespace ts
