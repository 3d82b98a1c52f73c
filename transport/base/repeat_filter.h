#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <variant>

namespace fenceline::internal {

// Tells new numbers from repeats, when they come in any order. The sender bounds its memory: with
// each number it names a floor, below which it waits for none.
template <typename Note = std::monostate>
class RepeatFilter {
 public:
  void RaiseFloor(uint64_t floor) {
    floor_ = std::max(floor_, floor);
    seen_.erase(seen_.begin(), seen_.lower_bound(floor_));
  }
  // One below the floor may be a repeat that was forgotten.
  bool IsNew(uint64_t number) const { return number >= floor_ && !seen_.contains(number); }
  void Add(uint64_t number, Note note = {}) { seen_.emplace(number, std::move(note)); }
  const std::map<uint64_t, Note>& seen() const { return seen_; }

 private:
  uint64_t floor_ = 0;
  std::map<uint64_t, Note> seen_;
};

}  // namespace fenceline::internal
