// The accesses to one allocation that a later access could still race with.
#pragma once

#include <string>
#include <vector>

#include "footprint.h"
#include "timeline.h"

namespace simulator {

enum class Mode { kRead, kWrite };

struct Access {
  Footprint bytes;
  Mode mode;
  Operation operation;

  std::string describe() const {
    static constexpr const char* kPlaces[] = {" on stream ", " on thread ", " started by thread "};
    return std::string(mode == Mode::kWrite ? "a write by " : "a read by ") + operation.name +
           kPlaces[operation.place] + std::to_string(operation.id);
  }
};

class AccessLog {
 public:
  const std::vector<Access>& entries() const { return entries_; }

  // An earlier access that conflicts with `access` and that `clock` is not ordered after.
  const Access* find_race(const Access& access, const Clock& clock) const {
    for (const Access& earlier : entries_) {
      const bool conflict = access.mode == Mode::kWrite || earlier.mode == Mode::kWrite;
      if (conflict && !clock.knows(earlier.operation.stamp) && earlier.bytes.overlaps(access.bytes)) {
        return &earlier;
      }
    }
    return nullptr;
  }

  // An entry goes only once a newer one stands for it. That some thread has waited for it is not enough:
  // another thread may not have.
  void add(const Access& access, const Clock& clock) {
    for (Access& earlier : entries_) {
      const bool as_strong = access.mode == Mode::kWrite || earlier.mode == Mode::kRead;
      if (as_strong && clock.knows(earlier.operation.stamp)) subtract(earlier.bytes, access.bytes);
    }
    std::erase_if(entries_, [](const Access& earlier) { return earlier.bytes.empty(); });
    entries_.push_back(access);
  }

  void clear() { entries_.clear(); }

 private:
  // Trimming the ends stops a ring buffer's log from growing with every lap.
  static void subtract(Footprint& from, const Footprint& bytes) {
    if (bytes.covers(from)) {
      from = {};
    } else if (from.dense() && bytes.dense() && from.overlaps(bytes)) {
      if (bytes.begin <= from.begin) {
        from.begin = bytes.end;
      } else if (from.end <= bytes.end) {
        from.end = bytes.begin;
      }
    }
  }

  std::vector<Access> entries_;
};

}  // namespace simulator
