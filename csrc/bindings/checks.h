// What the kernels assume about their arguments. Each check throws std::invalid_argument.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "adam_rule.h"
#include "bindings/array.h"

namespace ts {

void check_adam_options(const AdamOptions& options);

// The arrays of one job, checked as they are added. Keeps their memory alive, so it needs the GIL.
class Operands {
 public:
  enum class Access { kRead, kWrite };

  // Errors about the arrays added from here on name this item.
  void begin_item(int64_t index) { item_ = index; }
  void* add(const char* role, const Array& array, Access access, Dtype dtype, int64_t size);
  // Chunks run in any order, so memory that one array writes may appear in no other, in any item.
  void check_no_overlap();
  [[noreturn]] void refuse(const char* role, const std::string& problem) const;

 private:
  struct Operand {
    uintptr_t begin, end;
    Access access;
    const char* role;
    int64_t item;
  };

  static constexpr int64_t kNoItem = -1;
  static std::string describe(const char* role, int64_t item);

  std::vector<Operand> operands_;
  std::vector<nanobind::object> owners_;
  int64_t item_ = kNoItem;
};

}  // namespace ts
