// From the addresses of a call to the batches that carry it. Nothing here touches memory.
#pragma once

#include <fenceline/transfer.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace fenceline::mooncake {

struct Range {
  uint64_t bytes() const { return end - base; }

  uint64_t base = 0;
  uint64_t end = 0;
};

// In ascending order, and no two overlap.
using Ranges = std::span<const Range>;

// The lists are equally long.
struct Request {
  transfer::Op op = transfer::Op::kWrite;
  std::span<const uint64_t> local;
  std::span<const uint64_t> remote;
  std::span<const uint64_t> lengths;
};

// All that a request moves between two ranges, which are given by their index.
struct Part {
  size_t local = 0;
  size_t remote = 0;
  std::vector<transfer::Block> blocks;
};

// The index of the range that holds `address`, or else the number of ranges.
size_t FindRange(Ranges ranges, uint64_t address);

// The index of the first block with a byte outside the ranges. A block may run across ranges that
// touch, and an empty one may lie anywhere.
std::optional<size_t> FindStray(Ranges ranges, std::span<const uint64_t> addresses,
                                std::span<const uint64_t> lengths);

// One part for each pair of ranges, or nothing if a block strays on either side.
std::optional<std::vector<Part>> Split(const Request& request, Ranges local, Ranges remote);

}  // namespace fenceline::mooncake
