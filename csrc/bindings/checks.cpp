#include "bindings/checks.h"

#include <algorithm>
#include <stdexcept>

namespace ts {
namespace {

void require(bool holds, const char* name, double value, const char* expected) {
  if (holds) return;
  throw std::invalid_argument(std::string(name) + " is " + nanobind::repr(nanobind::float_(value)).c_str() +
                              ". It must be " + expected + ".");
}

}  // namespace

// Only what would make a bias correction zero or undefined. As in torch, a scheduler may set any rate.
void check_adam_options(const AdamOptions& options) {
  require(options.beta1 >= 0 && options.beta1 < 1, "beta1", options.beta1, "at least 0 and below 1");
  require(options.beta2 >= 0 && options.beta2 < 1, "beta2", options.beta2, "at least 0 and below 1");
  require(options.step >= 1, "step", options.step, "at least 1: it counts the step being taken");
}

void* Operands::add(const char* role, const Array& array, Access access, Dtype dtype, int64_t size) {
  if (array.dtype != dtype) {
    refuse(role, std::string("is ") + dtype_name(array.dtype) + ". It must be " + dtype_name(dtype) + ".");
  }
  if (array.size != size) {
    refuse(role,
           "has " + std::to_string(array.size) + " elements. It must have " + std::to_string(size) + ".");
  }
  if (size > 0) operands_.push_back({array.address(), array.address() + array.nbytes(), access, role, item_});
  owners_.push_back(array.owner);
  return array.data;
}

void Operands::check_no_overlap() {
  std::sort(operands_.begin(), operands_.end(),
            [](const Operand& a, const Operand& b) { return a.begin < b.begin; });
  // Among the operands seen so far, the one that ends last, and the same among the written ones.
  const Operand* furthest = nullptr;
  const Operand* furthest_written = nullptr;
  for (const Operand& operand : operands_) {
    const bool written = operand.access == Access::kWrite;
    const Operand* rival = written ? furthest : furthest_written;
    if (rival != nullptr && operand.begin < rival->end) {
      throw std::invalid_argument(describe(rival->role, rival->item) + " overlaps " +
                                  describe(operand.role, operand.item) + ". Give each its own memory.");
    }
    if (furthest == nullptr || operand.end > furthest->end) furthest = &operand;
    if (written) furthest_written = &operand;
  }
}

void Operands::refuse(const char* role, const std::string& problem) const {
  throw std::invalid_argument(describe(role, item_) + " " + problem);
}

std::string Operands::describe(const char* role, int64_t item) {
  return item == kNoItem ? role : std::string(role) + " of item " + std::to_string(item);
}

}  // namespace ts
