#pragma once

#include <cstdint>
#include <iterator>
#include <map>

namespace fenceline::internal {

// Offsets, as ranges that exclude their end. Ranges that touch are joined, and none is empty.
class RangeSet {
 public:
  struct Range {
    uint64_t start = 0;
    uint64_t end = 0;
  };

  bool empty() const { return ends_.empty(); }
  Range front() const { return {.start = ends_.begin()->first, .end = ends_.begin()->second}; }

  bool Overlaps(Range range) const {
    const auto after = ends_.lower_bound(range.end);
    return after != ends_.begin() && std::prev(after)->second > range.start;
  }

  // It must not overlap. Returns the range that it has become part of.
  Range Add(Range range) {
    if (const auto after = ends_.extract(range.end)) range.end = after.mapped();
    const auto next = ends_.lower_bound(range.start);
    if (next != ends_.begin() && std::prev(next)->second == range.start)
      range.start = std::prev(next)->first;
    ends_[range.start] = range.end;
    return range;
  }

  // All of it must be there.
  void Remove(Range range) {
    const auto around = std::prev(ends_.upper_bound(range.start));
    if (range.end < around->second) ends_[range.end] = around->second;
    around->second = range.start;
    if (around->first == range.start) ends_.erase(around);
  }

 private:
  std::map<uint64_t, uint64_t> ends_;  // By start.
};

}  // namespace fenceline::internal
