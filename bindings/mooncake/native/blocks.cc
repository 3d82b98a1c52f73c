#include "bindings/mooncake/native/blocks.h"

#include <algorithm>
#include <map>
#include <utility>

namespace fenceline::mooncake {
namespace {

// Most blocks lie in the range of the one before, which spares the search.
struct Cursor {
  bool holds(uint64_t address) const { return address >= range.base && address < range.end; }
  bool MoveTo(uint64_t address) {
    if (holds(address)) return true;
    index = FindRange(ranges, address);
    if (index == ranges.size()) return false;
    range = ranges[index];
    return true;
  }

  Ranges ranges;
  size_t index = 0;
  Range range = {};
};

// Takes the blocks from `first` on for as long as each lies whole in both ranges, as nearly all do,
// and returns the index after them.
size_t TakeRun(const Request request, size_t first, const Range here, const Range there,
               std::vector<transfer::Block>& blocks) {
  const auto holds = [](Range range, uint64_t address, uint64_t bytes) {
    return address - range.base < range.bytes() && bytes <= range.end - address;
  };
  size_t end = first;
  while (end < request.lengths.size() && holds(here, request.local[end], request.lengths[end]) &&
         holds(there, request.remote[end], request.lengths[end])) {
    ++end;
  }
  blocks.resize(blocks.size() + (end - first));
  transfer::Block* next = blocks.data() + blocks.size() - (end - first);
  for (size_t block = first; block < end; ++block) {
    *next++ = {.local = request.local[block] - here.base,
               .remote = request.remote[block] - there.base,
               .bytes = request.lengths[block]};
  }
  return end;
}

}  // namespace

size_t FindRange(Ranges ranges, uint64_t address) {
  const auto found = std::ranges::upper_bound(ranges, address, {}, &Range::end);
  return found != ranges.end() && found->base <= address ? found - ranges.begin() : ranges.size();
}

std::optional<size_t> FindStray(Ranges ranges, std::span<const uint64_t> addresses,
                                std::span<const uint64_t> lengths) {
  Cursor cursor{.ranges = ranges};
  for (size_t block = 0; block < lengths.size(); ++block) {
    for (uint64_t done = 0; done < lengths[block]; done = cursor.range.end - addresses[block]) {
      if (!cursor.MoveTo(addresses[block] + done)) return block;
    }
  }
  return std::nullopt;
}

std::optional<std::vector<Part>> Split(const Request& request, Ranges local, Ranges remote) {
  std::vector<Part> parts;
  std::map<std::pair<size_t, size_t>, size_t> part_of_pair;
  Cursor here{.ranges = local};
  Cursor there{.ranges = remote};
  Part* part = nullptr;
  for (size_t block = 0; block < request.lengths.size();) {
    uint64_t ours = request.local[block];
    uint64_t theirs = request.remote[block];
    for (uint64_t left = request.lengths[block]; left > 0;) {
      if (part == nullptr || !here.holds(ours) || !there.holds(theirs)) {
        if (!here.MoveTo(ours) || !there.MoveTo(theirs)) return std::nullopt;
        const auto [entry, is_new] =
            part_of_pair.try_emplace({here.index, there.index}, parts.size());
        if (is_new) parts.push_back({.local = here.index, .remote = there.index, .blocks = {}});
        part = &parts[entry->second];
      }
      const uint64_t bytes = std::min({left, here.range.end - ours, there.range.end - theirs});
      part->blocks.push_back(
          {.local = ours - here.range.base, .remote = theirs - there.range.base, .bytes = bytes});
      ours += bytes;
      theirs += bytes;
      left -= bytes;
    }
    ++block;
    if (part != nullptr) block = TakeRun(request, block, here.range, there.range, part->blocks);
  }
  return parts;
}

}  // namespace fenceline::mooncake
