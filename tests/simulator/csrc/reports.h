// The faults found so far.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace simulator {

class Reports {
 public:
  // A bug in a training loop repeats for every tensor and step, so keep only the first few distinct ones.
  void add(std::string line) {
    if (lines_.size() < kMost && std::ranges::find(lines_, line) == lines_.end()) {
      lines_.push_back(std::move(line));
    }
  }

  std::string drain() {
    std::string text;
    for (const std::string& line : lines_) text += line + "\n";
    lines_.clear();
    return text;
  }

 private:
  static constexpr size_t kMost = 50;
  std::vector<std::string> lines_;
};

}  // namespace simulator
