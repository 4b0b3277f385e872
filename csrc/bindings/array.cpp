#include "bindings/array.h"

#include <nanobind/ndarray.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace nb = nanobind;

namespace ts {
namespace {

Dtype dtype_of(nb::dlpack::dtype dtype) {
  const auto is = [&](nb::dlpack::dtype_code code, uint8_t bits) {
    return dtype == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(nb::dlpack::dtype_code::Float, 32)) return Dtype::kFloat32;
  if (is(nb::dlpack::dtype_code::Bfloat, 16)) return Dtype::kBFloat16;
  if (is(nb::dlpack::dtype_code::Float, 16)) return Dtype::kFloat16;
  throw std::invalid_argument("The host kernels take float32, bfloat16 or float16. Cast the tensor to one.");
}

struct Memory {
  char* data;
  int64_t size;
  nb::dlpack::dtype dtype;
};

// The capsule is kept rather than consumed, so its own destructor releases the tensor.
Memory memory_of(const nb::capsule& capsule) {
  const auto* tensor =
      static_cast<const nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (tensor == nullptr) throw nb::python_error();
  // torch labels pinned memory as CUDA's, on the host.
  const int32_t device = tensor->device.device_type;
  if (device != nb::device::cpu::value && device != nb::device::cuda_host::value) {
    throw std::invalid_argument("The tensor is not in host memory. Move it to the CPU.");
  }
  int64_t size = 1;
  bool is_dense = true;
  for (int32_t axis = tensor->ndim; axis-- > 0; size *= tensor->shape[axis]) {
    is_dense &= tensor->strides == nullptr || tensor->shape[axis] == 1 || tensor->strides[axis] == size;
  }
  if (!is_dense && size > 0) {
    throw std::invalid_argument(
        "The tensor's elements are not stored one after another. Pass a contiguous copy.");
  }
  if (tensor->data == nullptr && size > 0) {
    throw std::invalid_argument("The tensor has a shape but no memory. Pass one whose storage is allocated.");
  }
  return {static_cast<char*>(tensor->data) + tensor->byte_offset, size, tensor->dtype};
}

}  // namespace

const char* dtype_name(Dtype dtype) {
  constexpr const char* kNames[] = {"float32", "bfloat16", "float16", "int8_blocks", "uint8_blocks"};
  return kNames[static_cast<int>(dtype)];
}

bool is_in_blocks(Dtype dtype) { return dtype == Dtype::kInt8Blocks || dtype == Dtype::kUInt8Blocks; }

int64_t bytes_of(Dtype dtype, int64_t size) {
  if (size < 0 || size > INT64_MAX / 4) {
    throw std::invalid_argument("There cannot be " + std::to_string(size) + " elements.");
  }
  if (is_in_blocks(dtype)) return (size + kBlock - 1) / kBlock * kInt8BlockBytes;
  return size * (dtype == Dtype::kFloat32 ? 4 : 2);
}

Array Array::from_dlpack(nb::capsule capsule) {
  const Memory memory = memory_of(capsule);
  return {std::move(capsule), memory.data, memory.size, dtype_of(memory.dtype)};
}

Array Array::from_bytes(nb::capsule capsule, Dtype dtype, int64_t size, int64_t position) {
  const Memory memory = memory_of(capsule);
  if (memory.dtype != nb::dtype<uint8_t>() || memory.size < bytes_of(dtype, size)) {
    throw std::invalid_argument(std::to_string(size) + " elements of " + dtype_name(dtype) +
                                " need a uint8 tensor of " + std::to_string(bytes_of(dtype, size)) +
                                " bytes.");
  }
  if (position < 0 || position > INT64_MAX / 4) {
    throw std::invalid_argument("No element is at position " + std::to_string(position) + ".");
  }
  return {std::move(capsule), memory.data, size, dtype, position};
}

Array Array::slice(int64_t start, int64_t stop) const {
  if (start < 0 || start > stop || stop > size) {
    throw std::out_of_range("Cannot take elements " + std::to_string(start) + " to " + std::to_string(stop) +
                            " of an array of " + std::to_string(size) + ". Keep 0 <= start <= stop <= len.");
  }
  if (is_in_blocks(dtype) && (start % kBlock != 0 || (stop % kBlock != 0 && stop != size))) {
    throw std::out_of_range("Cannot cut a block of int8. Slice at multiples of " + std::to_string(kBlock) +
                            ".");
  }
  return {owner, data + bytes_of(dtype, start), stop - start, dtype, position + start};
}

}  // namespace ts
