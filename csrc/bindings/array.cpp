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

}  // namespace

const char* dtype_name(Dtype dtype) {
  return dtype == Dtype::kFloat32 ? "float32" : dtype == Dtype::kBFloat16 ? "bfloat16" : "float16";
}

// The capsule is kept rather than consumed, so its own destructor releases the tensor.
Array Array::from_dlpack(nb::capsule capsule) {
  const auto* tensor =
      static_cast<const nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (tensor == nullptr) throw nb::python_error();
  int64_t size = 1;
  for (int32_t axis = 0; axis < tensor->ndim; ++axis) size *= tensor->shape[axis];
  if (tensor->data == nullptr && size > 0) {
    throw std::invalid_argument("The tensor has a shape but no memory. Pass one whose storage is allocated.");
  }
  return {std::move(capsule), static_cast<char*>(tensor->data) + tensor->byte_offset, size,
          dtype_of(tensor->dtype)};
}

Array Array::slice(int64_t start, int64_t stop) const {
  if (start < 0 || start > stop || stop > size) {
    throw std::out_of_range("Cannot take elements " + std::to_string(start) + " to " + std::to_string(stop) +
                            " of an array of " + std::to_string(size) + ". Keep 0 <= start <= stop <= len.");
  }
  return {owner, data + start * element_bytes(), stop - start, dtype};
}

}  // namespace ts
