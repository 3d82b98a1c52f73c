#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "transport/device.h"

namespace fenceline::internal {

// A peer's keys to the regions of one exposure. A region that is too large for one has several.
class RemoteKeys {
 public:
  struct Piece {
    RemoteKey KeyAt(uint64_t offset) const { return {key.address + (offset - start), key.key}; }

    uint64_t start = 0;  // In its region.
    uint64_t end = 0;
    RemoteKey key;
  };

  // From a kBound record. Nothing if that is malformed.
  static std::optional<RemoteKeys> Parse(std::string_view text);

  bool empty() const { return pieces_.empty(); }
  size_t regions() const { return firsts_.size() - 1; }
  uint64_t SizeOf(size_t region) const { return pieces_[firsts_[region + 1] - 1].end; }
  const Piece& At(size_t region, uint64_t offset) const {
    const Piece* first = &pieces_[firsts_[region]];
    if (offset < first->end) return *first;
    return *std::ranges::upper_bound(first, pieces_.data() + firsts_[region + 1], offset, {},
                                     &Piece::end);
  }

 private:
  std::vector<Piece> pieces_;
  std::vector<uint32_t> firsts_;  // The first piece of each region, and then their number.
};

}  // namespace fenceline::internal
