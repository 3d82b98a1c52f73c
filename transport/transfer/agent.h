// An agent's state. All of it is guarded by the loop's lock.
#pragma once

#include <fenceline/transfer.h>

#include <deque>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "transport/core/loop.h"
#include "transport/transfer/destination.h"
#include "transport/transfer/target.h"

namespace fenceline::internal {

Status AgentClosed();

// For token access, which builds on this transport.
struct TransferAccess {
  // As Agent::Lend(), of one page that is `part`.
  static Result<transfer::Exposure> LendPart(transfer::Agent& agent, const Memory& memory,
                                             std::span<std::byte> part, transfer::Access access);
};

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

class TransferAgent final : public Tenant, public std::enable_shared_from_this<TransferAgent> {
 public:
  using OnNotification = std::shared_ptr<const decltype(transfer::AgentOptions::on_notification)>;

  TransferAgent(std::shared_ptr<Loop> loop, transfer::AgentOptions options);
  Status Start(OnNotification& on_notification);
  void Shutdown() override;
  // Shuts down, and waits for all memory and callbacks.
  void End();

  Loop& loop() const { return *loop_; }
  Core& core() const { return loop_->core(); }
  const transfer::AgentOptions& options() const { return options_; }
  bool closed() const { return closed_ || loop_->inherited(); }
  TaskGroup& tasks() { return tasks_; }
  Target& target() { return target_; }
  LinkBudget& links() { return links_; }
  const OnNotification& on_notification() const { return on_notification_; }
  size_t slice_bytes() const { return slice_bytes_; }
  Duration stall_timeout() const;
  // Never zero, and never seen before, here or in another process.
  uint64_t NewName() const { return core().random().Next() | 1; }

  Result<std::shared_ptr<SegmentState>> Open(std::string_view address, std::string_view name);
  Status WaitUntilReady(const std::shared_ptr<SegmentState>& segment, Duration timeout);
  Status Plan(const transfer::Batch& batch, BatchPlan& plan) const;
  // Give the record its callbacks, or set `blocking`, and then Launch() it.
  Result<BatchRecord*> Accept(const transfer::Batch& batch);
  Result<BatchRecord*> Accept(const std::shared_ptr<const BatchPlan>& plan);
  void Launch(const BatchRecord& batch) const;
  // Null unless it is still under way.
  BatchRecord* Find(Id<BatchRecord> id);

  // For batches and destinations.
  Slice& NewSlice() {
    return free_slice_ != nullptr ? *std::exchange(free_slice_, free_slice_->next_free)
                                  : AddSlice();
  }
  void FreeSlice(Slice& slice) { slice.next_free = std::exchange(free_slice_, &slice); }
  void FreeRecord(BatchRecord& record) { free_records_.push_back(&record); }
  void OnBatchDone() { --active_batches_; }
  // Frees the destination soon, if nothing uses it by then.
  void Tidy(const Destination& destination);

 private:
  Slice& AddSlice();
  BatchRecord& NextRecord();
  Result<BatchRecord*> Begin(const BatchPlan& plan);

  const std::shared_ptr<Loop> loop_;
  const transfer::AgentOptions options_;
  const size_t slice_bytes_;
  OnNotification on_notification_;
  bool closed_ = false;
  TaskGroup tasks_;
  Target target_;
  LinkBudget links_;
  std::map<std::string, Destination, std::less<>> destinations_;
  std::set<std::string> untidy_;
  Timer tidy_timer_;
  std::deque<BatchRecord> records_;
  std::vector<BatchRecord*> free_records_;
  size_t active_batches_ = 0;
  std::deque<Slice> slices_;
  Slice* free_slice_ = nullptr;
};

}  // namespace fenceline::internal
