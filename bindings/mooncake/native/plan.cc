#include "bindings/mooncake/native/plan.h"

#include <algorithm>
#include <utility>

#include "bindings/mooncake/native/errors.h"

namespace fenceline::mooncake {
namespace {

std::vector<Region::Hold> HoldRegions(const std::vector<Part>& parts, const LocalTable& local) {
  std::vector<Region*> used(local.regions.size());
  for (const Part& part : parts) used[part.local] = local.regions[part.local].get();
  std::erase(used, nullptr);
  Region::LookForFreed(used);
  std::vector<Region::Hold> holds;
  holds.reserve(used.size());
  for (Region* region : used) holds.push_back(region->Use());
  return holds;
}

}  // namespace

std::optional<Plan> Plan::Make(transfer::Agent& agent, const Request& request,
                               std::shared_ptr<const LocalTable> local, const Peer& peer,
                               Peer::Table remote, bool on_nic) {
  std::optional<std::vector<Part>> parts = Split(request, local->ranges, remote->ranges);
  if (!parts) return std::nullopt;
  Plan plan;
  plan.op_ = request.op;
  plan.notifies_ = on_nic && request.op == transfer::Op::kWrite;
  plan.local_ = std::move(local);
  plan.remote_ = std::move(remote);
  plan.parts_ = std::move(*parts);
  plan.holds_ = HoldRegions(plan.parts_, *plan.local_);
  plan.segments_.reserve(plan.parts_.size());
  for (const Part& part : plan.parts_) {
    if (part.blocks.size() > transfer::kMaxBlocks) {
      Refuse("more than " + std::to_string(transfer::kMaxBlocks) +
             " blocks go between one pair of regions; make several calls");
    }
    plan.segments_.push_back(&plan.remote_->regions[part.remote]->Open(agent, peer.address()));
  }
  return plan;
}

transfer::Batch Plan::batch(size_t index, Clock::time_point deadline) const {
  return {.op = op_,
          .memory = &local_->regions[parts_[index].local]->memory(),
          .segment = segments_[index],
          .blocks = parts_[index].blocks,
          .timeout = std::max<Duration>(deadline - Clock::now(), std::chrono::milliseconds(1)),
          .notify = notifies_ ? std::optional(Bytes()) : std::nullopt};
}

bool Plan::IsBound() const {
  return std::ranges::all_of(segments_, [](transfer::Segment* segment) {
    return segment->WaitUntilReady(Duration::zero()).ok();
  });
}

}  // namespace fenceline::mooncake
