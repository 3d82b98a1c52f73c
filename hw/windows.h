#pragma once

#include <algorithm>
#include <cstddef>

#include "transport/device.h"

namespace fenceline::internal {

// Covers a region that is larger than a device can register with windows that overlap by half. Any
// range of up to half a window then lies in one of them, so no operation needs two keys.
class Windows {
 public:
  // The longest range that always fits, for a device whose limit is `max_region_bytes`.
  static constexpr size_t Reach(size_t max_region_bytes) { return max_region_bytes / 2; }

  Windows() = default;
  Windows(const MemoryRange& memory, size_t max_region_bytes)
      : memory_(memory),
        step_(Reach(max_region_bytes)),
        count_(memory.bytes.size() <= max_region_bytes ? 1 : (memory.bytes.size() - 1) / step_) {}

  size_t count() const { return count_; }
  const MemoryRange& whole() const { return memory_; }

  size_t IndexOf(const std::byte* start) const {
    return count_ == 1 ? 0 : std::min<size_t>((start - memory_.bytes.data()) / step_, count_ - 1);
  }

  MemoryRange operator[](size_t index) const {
    const size_t offset = index * step_;
    return memory_.Part(memory_.bytes.subspan(
        offset, index + 1 == count_ ? memory_.bytes.size() - offset : 2 * step_));
  }

 private:
  MemoryRange memory_;
  size_t step_ = 0;
  size_t count_ = 0;
};

}  // namespace fenceline::internal
