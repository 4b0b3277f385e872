// The host side of copies in flight. Raw pointers (NumPy, native code) bypass the access logs, so the bytes
// themselves bear witness: a download's target is poisoned until somebody waits for it, and an upload's
// source is hashed at both ends.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "access_log.h"
#include "reports.h"

namespace simulator {

// NaN in every floating-point type, and -1 in the signed integers.
constexpr char kPoison = static_cast<char>(0xFF);

class Transfers {
 public:
  explicit Transfers(Reports& reports) : reports_(reports) {}

  void begin_upload(Footprint source, Stamp stamp) {
    in_flight_.push_back({source, stamp, Mode::kRead, hash(source), {}});
  }

  // Takes back the bytes that the copy has already put in `target`.
  void begin_download(Footprint target, Stamp stamp) {
    in_flight_.push_back({target, stamp, Mode::kWrite, 0, std::string(contents(target))});
    std::memset(reinterpret_cast<void*>(target.begin), kPoison, target.size());
  }

  void land_known_to(const Clock& clock) {
    land_if([&](const Transfer& transfer) { return clock.knows(transfer.stamp); });
  }

  // Makes way for device work that comes next on these bytes. The access log judges whether it may.
  void land_before(Footprint bytes, Mode mode) {
    land_if([&](const Transfer& transfer) {
      return (mode == Mode::kWrite || transfer.mode == Mode::kWrite) && transfer.bytes.overlaps(bytes);
    });
  }

 private:
  struct Transfer {
    Footprint bytes;
    Stamp stamp;
    Mode mode;
    size_t source_hash;
    std::string payload;
  };

  static std::string_view contents(Footprint bytes) {
    return {reinterpret_cast<const char*>(bytes.begin), bytes.size()};
  }

  static size_t hash(Footprint bytes) { return std::hash<std::string_view>{}(contents(bytes)); }

  static bool poisoned(std::string_view bytes) {
    return bytes.front() == kPoison && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0;
  }

  template <class Predicate>
  void land_if(Predicate due) {
    std::erase_if(in_flight_, [&](const Transfer& transfer) {
      if (!due(transfer)) return false;
      land(transfer);
      return true;
    });
  }

  void land(const Transfer& transfer) {
    if (transfer.mode == Mode::kRead) {
      if (hash(transfer.bytes) != transfer.source_hash) {
        reports_.add("pinned memory changed while an upload was reading it");
      }
      return;
    }
    if (!poisoned(contents(transfer.bytes))) {
      reports_.add("pinned memory changed while a download was writing it");
    }
    std::memcpy(reinterpret_cast<void*>(transfer.bytes.begin), transfer.payload.data(),
                transfer.bytes.size());
  }

  Reports& reports_;
  std::vector<Transfer> in_flight_;
};

}  // namespace simulator
