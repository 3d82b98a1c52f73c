#include "transport/transfer/plan.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/transfer/batch.h"

namespace fenceline::internal {
namespace {

using BlockList = std::span<const transfer::Block>;

// Where the last of some blocks ends, on each side. An end that wraps counts as UINT64_MAX.
struct Reach {
  uint64_t local = 0;
  uint64_t remote = 0;
};

uint64_t EndOf(uint64_t offset, uint64_t bytes) {
  return offset + bytes < bytes ? UINT64_MAX : offset + bytes;
}

Reach ReachOf(BlockList blocks) {
  Reach reach;
  for (const transfer::Block& block : blocks) {
    reach.local = std::max(reach.local, EndOf(block.local, block.bytes));
    reach.remote = std::max(reach.remote, EndOf(block.remote, block.bytes));
  }
  return reach;
}

std::string Naming(std::string_view whole, size_t region, size_t regions) {
  return regions == 1 ? std::string(whole) : fmt::format("region {} of {}", region, whole);
}

[[gnu::cold]] Status OutsideLocal(BlockList blocks, Region& first, size_t region) {
  const size_t size = first[region].bytes().size();
  const auto bad = std::ranges::find_if(blocks, [&](const transfer::Block& block) {
    return EndOf(block.local, block.bytes) > size || EndOf(block.remote, block.bytes) == UINT64_MAX;
  });
  return Failure(Code::kInvalidArgument,
                 "block {} has {} bytes from local offset {} and remote offset {}, and {} has {}; "
                 "correct it",
                 bad - blocks.begin(), bad->bytes, bad->local, bad->remote,
                 Naming("the memory", region, first.count()), size);
}

[[gnu::cold]] Status NoSuchRegion(std::string_view whole, size_t region, size_t regions) {
  return Failure(Code::kInvalidArgument, "{} has no region {}; give 0 to {}", whole, region,
                 regions - 1);
}

Status CheckLayersMatch(size_t ours, std::span<const uint64_t> theirs) {
  if (ours != theirs.size()) {
    return Failure(Code::kInvalidArgument,
                   "the memory has {} regions and the segment has {}; give both sides the same "
                   "layers and the whole ticket, or say in `regions` which go together",
                   ours, theirs.size());
  }
  const auto odd = std::ranges::find_if(theirs, [&](uint64_t size) { return size != theirs[0]; });
  if (odd == theirs.end()) return {};
  return Failure(Code::kInvalidArgument,
                 "region {} of the segment has {} bytes and region 0 has {}, so one list of blocks "
                 "cannot serve both; say in `regions` what moves in each",
                 odd - theirs.begin(), *odd, theirs[0]);
}

}  // namespace

size_t CountBlocks(const transfer::Batch& batch) {
  if (!batch.regions) {
    return batch.blocks.size() * std::max<size_t>(batch.memory ? batch.memory->regions() : 0, 1);
  }
  size_t count = 0;
  for (const auto& pair : *batch.regions) count += pair.blocks.value_or(batch.blocks).size();
  return count;
}

Status BatchPlan::Fill(const transfer::Batch& batch, Region& first, SegmentState& to) {
  const Bytes text = batch.notify.value_or(Bytes());
  const size_t pairs = batch.regions ? batch.regions->size() : first.count();
  const size_t count = batch.regions ? CountBlocks(batch) : pairs * batch.blocks.size();
  if (std::max({count, pairs, batch.blocks.size()}) > transfer::kMaxBlocks ||
      text.size() > transfer::kMaxNotificationBytes) {
    return Failure(
        Code::kInvalidArgument,
        "the batch has {} blocks and a notification of {} bytes; the limits are {} and {}",
        std::max({count, pairs, batch.blocks.size()}), text.size(), transfer::kMaxBlocks,
        transfer::kMaxNotificationBytes);
  }
  if (batch.more && batch.notify) {
    return {Code::kInvalidArgument,
            "a batch with `more` cannot notify; leave `more` out of the one that does"};
  }
  if (pairs == 0 && !batch.blocks.empty()) {
    return {Code::kInvalidArgument,
            "`regions` is empty, so no block would move; leave it out for all of them"};
  }
  // With no blocks it only notifies, and any memory will do.
  pairs_all_regions = !batch.regions && count > 0;
  if (pairs_all_regions && pairs > 1) {
    if (Status status = first.CheckEqualSizes(); !status.ok()) return status;
  }

  blocks.assign(batch.blocks.begin(), batch.blocks.end());
  const Reach shared = ReachOf(batch.blocks);
  runs.clear();
  on_gpus.clear();
  fates = 0;
  for (uint32_t index = 0; index < (batch.regions || count > 0 ? pairs : 0); ++index) {
    const transfer::RegionPair* given = batch.regions ? &(*batch.regions)[index] : nullptr;
    const uint32_t local = given != nullptr ? given->local : index;
    const BlockList* own = given != nullptr && given->blocks ? &*given->blocks : nullptr;
    if (local >= first.count()) return NoSuchRegion("the memory", local, first.count());
    const Region& region = first[local];
    if (batch.op == transfer::Op::kRead && region.range().read_only) {
      return {Code::kInvalidArgument, "the memory is read_only, so nothing can be read into it"};
    }
    const BlockList listed = own != nullptr ? *own : batch.blocks;
    const Reach reach = own != nullptr ? ReachOf(listed) : shared;
    if (reach.local > region.bytes().size() || reach.remote == UINT64_MAX) {
      return OutsideLocal(listed, first, local);
    }
    const size_t start = own != nullptr ? blocks.size() : 0;
    if (own != nullptr) blocks.insert(blocks.end(), listed.begin(), listed.end());
    if (region.range().gpu >= 0 && (on_gpus.empty() || on_gpus.back() != &region)) {
      on_gpus.push_back(&region);
    }
    const Segment whole = region.Part(region.bytes());
    runs.push_back({.local = whole.data,
                    .local_region = whole.region,
                    .near_rails = region.near_rails,
                    .remote_region = given != nullptr ? given->remote : index,
                    .first_block = static_cast<uint32_t>(start),
                    .end_block = static_cast<uint32_t>(start + listed.size()),
                    .first_fate = static_cast<uint32_t>(fates),
                    .reach = reach.remote});
    fates += listed.size();
  }
  op = batch.op;
  memory = first;
  segment = to;
  timeout = batch.timeout;
  more = batch.more;
  notifies = batch.notify.has_value();
  payload = text.text();
  return {};
}

Status BatchPlan::CheckRemote() const {
  const bool reads = op == transfer::Op::kRead;
  if (segment->rights && !Allows(*segment->rights, reads ? Rights::kRead : Rights::kWrite)) {
    return Failure(Code::kInvalidArgument, "the peer does not allow {0} there; expose it for {0}",
                   reads ? "reading" : "writing");
  }
  const std::vector<uint64_t>& sizes = segment->sizes;
  if (sizes.empty()) return {};
  if (pairs_all_regions && runs.size() + sizes.size() > 2) {
    if (Status status = CheckLayersMatch(runs.size(), sizes); !status.ok()) return status;
  }
  for (const Run& run : runs) {
    if (run.remote_region >= sizes.size()) {
      return NoSuchRegion("the segment", run.remote_region, sizes.size());
    }
    if (run.reach <= sizes[run.remote_region]) continue;
    const BlockList rest = std::span(blocks).subspan(run.first_block);
    const auto last =
        std::ranges::find(rest, run.reach, [](auto& block) { return block.remote + block.bytes; });
    return Failure(Code::kInvalidArgument,
                   "block {} ends at byte {}, and {} has {}; correct its remote offset{}",
                   last - rest.begin(), run.reach,
                   Naming("the segment", run.remote_region, sizes.size()), sizes[run.remote_region],
                   segment->ticket.pages.empty()
                       ? ""
                       : ". A loan's pages count from 0, and its ticket must be whole");
  }
  return {};
}

}  // namespace fenceline::internal
