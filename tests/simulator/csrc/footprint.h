// The bytes that an access touches.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>

namespace simulator {

using Address = uintptr_t;

// All of [begin, end), or only a stripe of `width` bytes in every `period`. Stripes keep the columns of a
// matrix apart, although their ranges interleave.
struct Footprint {
  Address begin = 0;
  Address end = 0;
  size_t period = 0;
  size_t width = 0;

  bool operator==(const Footprint&) const = default;

  size_t size() const { return end - begin; }

  bool empty() const { return begin == end; }

  bool dense() const { return period == 0; }

  bool covers(const Footprint& other) const {
    return dense() ? begin <= other.begin && other.end <= end : *this == other;
  }

  // May answer yes for stripes of unrelated periods that never meet, but never a wrong no.
  bool overlaps(const Footprint& other) const {
    if (end <= other.begin || other.end <= begin) return false;
    if (dense() && other.dense()) return true;
    // Fold both onto a circle whose length divides each period; each is then a single arc.
    const size_t circle = std::gcd(period, other.period);
    const size_t gap = (other.begin % circle + circle - begin % circle) % circle;
    return gap < run() || circle - gap < other.run();
  }

 private:
  size_t run() const { return dense() ? size() : width; }
};

}  // namespace simulator
