// A batch as it was asked for: checked, and copied.
#pragma once

#include <fenceline/transfer.h>

#include <string>
#include <vector>

#include "transport/core/region.h"

namespace fenceline::internal {

struct SegmentState;

struct BatchPlan {
  // The blocks between one pair of regions. Runs may share them.
  struct Run {
    std::byte* local = nullptr;
    RegionId local_region;
    RailSet near_rails = 0;
    uint32_t remote_region = 0;
    uint32_t first_block = 0;
    uint32_t end_block = 0;
    uint32_t first_fate = 0;  // In the report.
    uint64_t reach = 0;       // The furthest end of a block in the remote region.
  };

  // Checks our own side. `first` is the batch's memory.
  Status Fill(const transfer::Batch& batch, Region& first, SegmentState& to);
  // Whether the peer allows it, as far as that is known.
  Status CheckRemote() const;

  transfer::Op op = transfer::Op::kWrite;
  Shared<Region> memory;
  Shared<SegmentState> segment;
  std::vector<transfer::Block> blocks;
  std::vector<Run> runs;
  std::vector<const Region*> on_gpus;  // Of those that the runs use.
  size_t fates = 0;
  bool pairs_all_regions = false;
  Duration timeout{};
  bool more = false;
  bool notifies = false;
  std::string payload;
};

// How many fates its report has. It may be over the limit.
size_t CountBlocks(const transfer::Batch& batch);

}  // namespace fenceline::internal
