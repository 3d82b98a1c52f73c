// The side of batch transfer that posts: one peer, its rails, and the batches that go to it.
#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "transport/core/channel.h"
#include "transport/core/lane_keeper.h"
#include "transport/transfer/batch.h"
#include "transport/transfer/keys.h"
#include "transport/transfer/protocol.h"

namespace fenceline::internal {

// The peer's permission to use one segment on one lane generation.
struct Binding {
  bool ready() const { return !keys.empty(); }

  uint64_t id = 0;
  Shared<SegmentState> segment;
  RemoteKeys keys;
  size_t in_flight = 0;
  bool answered = false;
};

// Bytes that an initiator has moved, for its target's metrics.
struct MovedBytes {
  bool operator==(const MovedBytes&) const = default;

  uint64_t written = 0;
  uint64_t read = 0;
};

// One lane generation to the peer, on one rail.
class OutboundSession final : public Channel, public ListNode<OutboundSession> {
 public:
  OutboundSession(TransferAgent& agent, Destination& destination, uint32_t rail);

  uint32_t rail() const { return rail_; }
  uint64_t token() const { return token_; }
  uint64_t peer_agent() const { return peer_agent_; }
  bool has_answered() const { return has_answered_; }
  size_t bytes_in_flight() const { return bytes_in_flight_; }
  bool has_room() const;

  // Asks for the segment's binding if it has none. Null until that is ready.
  Binding* Bind(SegmentState& segment);
  // Gives up the bindings of a segment that has ended, as they fall quiet.
  void Unbind(const SegmentState& segment);
  // One slice, and more while it has room and they are below `quota` bytes. Push() posts them.
  void Launch(BatchRecord& batch, Binding& binding, size_t quota);
  void Push() { lane().Push(); }
  void AskForFence(uint64_t token);
  void Flush(BatchRecord& batch);
  void Notify(BatchRecord& batch, uint64_t binding, uint64_t floor);

  // Takes back those of a batch's slices that the device has not taken.
  void WithdrawSlices(const BatchRecord& batch);
  // Closes the lane, and says what it has moved.
  void Leave();
  // What the batch waits for on this lane, or nothing.
  std::string WhatHolds(const BatchRecord& batch) const;

 private:
  Status Open(std::string_view peer_terms) override;
  std::string Terms() override;
  Status OnAccepted(std::string_view peer_terms) override;
  void OnChannelReady() override;
  void OnRetiring() override;
  bool was_useful() const override { return has_notified_ || bytes_launched_ > bytes_in_flight_; }
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnDone(LaneOp& op) override;
  void OnEnded(const Status& reason) override;
  void OnFenced() override;

  bool OnBound(std::string_view body);
  bool OnNotBound(std::string_view body);
  void AskForFlush(Id<BatchRecord> batch);
  void OnFlushed(bool succeeded);
  void OnNotified(uint64_t serial, Seen seen);
  void Finish(Slice& slice);
  void MaybeRelease(Binding& binding);
  void StopTakingSlices();
  bool busy() const {
    return !slices_.empty() || !flushes_.empty() || !fences_asked_.empty() || unanswered_binds_ > 0;
  }
  // Before work is added.
  void ExpectProgress();
  void OnStallTimer();
  // For the target's metrics. It goes with the next record, or else after a while.
  void TellMoved();
  MovedBytes moved() const {
    return {inherited_.written + sent_bytes, inherited_.read + received_bytes};
  }

  const Shared<TransferAgent> agent_;
  Destination& destination_;
  const uint32_t rail_;
  const uint64_t token_;
  Incarnation peer_{};
  uint64_t peer_agent_ = 0;
  bool has_answered_ = false;
  std::set<uint64_t> fences_asked_;
  std::map<uint64_t, Binding> bindings_;
  uint64_t last_binding_ = 0;
  size_t unanswered_binds_ = 0;
  List<Slice> slices_;
  size_t bytes_in_flight_ = 0;
  uint64_t bytes_launched_ = 0;
  bool has_notified_ = false;
  std::deque<Id<BatchRecord>> flushes_;
  // By serial. The peer's application may take any time over them, so they do not count as busy().
  std::map<uint64_t, Id<BatchRecord>> notifications_;
  bool retiring_ = false;
  Status reason_;
  TimePoint last_progress_;
  Timer stall_timer_;
  MovedBytes inherited_;  // What its predecessor broke too soon to tell.
  MovedBytes told_;
  Timer moved_timer_;
};

struct IdleTag;
struct WaitingTag;

class Destination final : public ListNode<IdleTag>, public ListNode<WaitingTag>, private Corked {
 public:
  Destination(TransferAgent& agent, std::string address);
  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  ~Destination();

  const std::string& address() const { return address_; }
  uint64_t sender() const { return sender_; }
  Status Describe(Code code, std::string_view what) const;
  std::string WhyWaiting(const SegmentState& segment) const;
  // The same at more length, for a snapshot.
  std::string WhatHolds(const BatchRecord& batch) const;
  bool unused() const { return segments_ + users_ + sessions_.size() == 0 && !rails_[0].keeper; }

  // For segments.
  void AddSegment() { ++segments_; }
  // Fails its batches, and takes it off this destination.
  void End(SegmentState& segment, const Status& reason);
  // Connects, and keeps the peer from being idle until the matching Leave().
  void Enter();
  void Leave();
  // Binds on every rail. kTimeout means not yet.
  Status Readiness(SegmentState& segment, bool is_last_look);
  // For a batch whose deadline has passed.
  Code CodeAtDeadline() const {
    return AnySession() == nullptr ? outage_.code_at_deadline() : Code::kTimeout;
  }

  // For batches.
  void Add(BatchRecord& batch);
  void Queue(BatchRecord& batch);
  void Remove(BatchRecord& batch);
  // The steps that end a failed one.
  void Withdraw(BatchRecord& batch);
  void Abandon(const BatchRecord* batch);  // Null means all.

  // Starts all that can start.
  void Pump();
  // The same, but batches that the callbacks of one round submit are posted together.
  void PumpOrCork();
  void PumpSoon() {
    if (!pump_timer_.linked()) [[unlikely]]
      pump_timer_.Soon();
  }

  // For the agent.
  void Disconnect();
  void RetryOpening();

  // For sessions.
  void OnOpened(OutboundSession& session) { sessions_.PushBack(session); }
  bool TakesSlices(const OutboundSession& session) const {
    return rails_[session.rail()].session == &session;
  }
  void OnReady(OutboundSession& session);
  void OnUnready(const OutboundSession& session);
  void OnEnded();
  void OnFenced(OutboundSession& session);
  // A failed write may land until the peer has fenced the lane with this token.
  void Doubt(uint64_t token, uint64_t peer, Slice& slice, const Status& reason);
  void OnPeerFenced(uint64_t token);
  // From one session of a rail to the next, if that has the same peer.
  void KeepUntold(const OutboundSession& session, const MovedBytes& untold);
  MovedBytes TakeUntold(const OutboundSession& session);

 private:
  struct Rail final : LaneKeeper::Owner {
    Rail(Destination& destination, uint32_t index) : destination(destination), index(index) {}
    Session& NewSession() override;
    void OnNoLane(const Outage& outage) override;
    bool MayOpen() override;
    bool HasAnotherRail() override;

    Destination& destination;
    const uint32_t index;
    std::optional<LaneKeeper> keeper;
    OutboundSession* session = nullptr;  // It takes slices.
    bool has_failed = false;
    uint64_t untold_peer = 0;  // Its agent.
    MovedBytes untold;
  };

  struct Doubts {
    uint64_t peer = 0;  // Its agent.
    Status reason;
    List<Slice> slices;
  };

  void Uncork() override;
  OutboundSession* AnySession() const;
  std::pair<OutboundSession*, Binding*> Choose(const BatchRecord& batch);
  // Returns whether the batch has started all that it can.
  bool Advance(BatchRecord& batch);
  OutboundSession* LiveSession(uint64_t token) const;
  // Returns false if it has to wait for the peer's fence of a lane.
  bool StartNotifying(BatchRecord& batch, OutboundSession& session, const Binding& binding);
  void AskAboutDoubts();
  bool fails_batches() const { return outage_.fails_work && AnySession() == nullptr; }

  TransferAgent& agent_;
  const std::string address_;
  const uint64_t sender_;
  std::deque<Rail> rails_;
  List<OutboundSession> sessions_;  // Until they are fenced.
  List<BatchRecord> queue_;
  std::map<uint64_t, Doubts> doubts_;
  std::set<uint64_t> unanswered_notifications_;
  uint64_t last_notification_ = 0;
  size_t segments_ = 0;
  size_t users_ = 0;
  Outage outage_;
  Timer pump_timer_;
  Timer idle_timer_;
};

}  // namespace fenceline::internal
