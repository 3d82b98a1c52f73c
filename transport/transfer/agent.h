// Both sides of batch transfer: destination.h posts batches, and target.h is reached by them.
#pragma once

#include <fenceline/transfer.h>

#include <map>
#include <set>
#include <string>

#include "transport/transfer/destination.h"
#include "transport/transfer/target.h"

namespace fenceline::internal {

Status AgentClosed();

// Holds an agent to max_links. A link counts from its opening until its fence, so a peer that never
// answers holds none.
class LinkBudget {
 public:
  LinkBudget(Core& core, size_t limit)
      : core_(core), limit_(limit), timer_(core.timers(), [this] { Rebalance(); }) {}

  // If not, the destination is asked to try again when there is room.
  bool MayOpen(Destination& destination);
  void OnOpened() { ++open_; }
  void OnEnded() { ++ending_; }
  void OnFenced();
  void OnIdle(Destination& destination);
  void OnBusy(Destination& destination);
  void Forget(Destination& destination);

 private:
  void RebalanceSoon();
  void Rebalance();

  Core& core_;
  const size_t limit_;
  size_t open_ = 0;
  size_t ending_ = 0;
  List<Destination, IdleTag> idle_;  // Longest first.
  List<Destination, WaitingTag> waiting_;
  Timer timer_;
};

class TransferAgent : public Machine {
 public:
  // Its outputs.
  enum : uint8_t { kBatch, kExposureReturned, kNotification };

  TransferAgent(Core& core, Consumer* consumer, transfer::AgentOptions options);
  Status Start();

  const transfer::AgentOptions& options() const { return options_; }
  Target& target() { return target_; }
  LinkBudget& links() { return links_; }
  size_t slice_bytes() const { return slice_bytes_; }
  Duration stall_timeout() const;
  // Never zero, and never seen before, here or in another process.
  uint64_t NewName() const { return core().random().Next() | 1; }

  Result<SegmentState*> Open(std::string_view address, std::string_view name);
  // Checks and copies. `segment` stands for the batch's.
  Status Plan(const transfer::Batch& batch, SegmentState* segment, BatchPlan& plan) const;
  bool has_room() const { return batches_.size() < options_.max_batches; }
  Status Submit(BatchRecord& batch, const BatchPlan& plan, TimePoint deadline);
  // Null unless it is still under way.
  BatchRecord* Find(Id<BatchRecord> id);
  bool idle() const { return batches_.empty(); }

  // For batches and destinations.
  Pool<Slice>& slices() { return slices_; }
  void Forget(const BatchRecord& batch) { batches_.Take(batch.id); }
  // Frees the destination soon, if nothing uses it by then.
  void Tidy(const Destination& destination);

 private:
  void OnShutdown() override;
  void ShowUnfinished(Oldest& oldest) const override;

  const transfer::AgentOptions options_;
  const size_t slice_bytes_;
  Target target_;
  LinkBudget links_;
  std::map<std::string, Destination, std::less<>> destinations_;
  std::set<std::string> untidy_;
  Timer tidy_timer_;
  SlotMap<Id<BatchRecord>, BatchRecord*> batches_;
  Pool<Slice> slices_;
};

}  // namespace fenceline::internal
