// A lane: one link to a peer, one generation, and the memory granted over it.
//
// This is the only place that connects, detects failure, drains and fences. A Lane is one
// generation; LaneKeeper opens the next. docs/formats.md has the handshakes. A public lane has a
// public link, and so no peer and no handshake.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/engine.h>
#include <fenceline/state.h>
#include <fenceline/status.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/pool.h"
#include "transport/core/frames.h"
#include "transport/core/ledger.h"
#include "transport/core/region.h"
#include "transport/core/session.h"

namespace fenceline::internal {

class LaneKeeper;
class Peer;
struct Pieces;

// Owned by the transport. It and its segment list are the lane's from Submit() until OnCompleted(),
// a successful Withdraw() or OnFenced().
struct LaneOp : ListNode<LaneOp> {
  Work work;         // Without `link` and `id`, which are the lane's.
  uint32_t tag = 0;  // The transport's.
  // The device took it, or a part. If not when the lane ends, it had no effect and never will.
  bool posted = false;
  Lane* lane = nullptr;
  Hold* hold = nullptr;
  Pieces* pieces = nullptr;
};

// An operation that is too large for the device. It carries the first piece itself.
struct Pieces {
  LaneOp* whole = nullptr;
  std::vector<Segment> segments;
  std::vector<LaneOp> rest;
  size_t unfinished = 0;
};

// A key that a lane has given out, or is about to.
struct Grant {
  enum class State : uint8_t { kWanted, kGranting, kGranted, kRevoking };

  Lane& lane;
  Shared<Region> region;
  std::span<std::byte> bytes;
  Rights rights = Rights::kRead;
  State state = State::kWanted;
  GrantId id = {};
  RemoteKey key = {};
  bool unwanted = false;
  // See lane_keys.cc. A second grant has the new key until the peer is told that, and then the old.
  bool is_second = false;
  Grant* renews = nullptr;  // Until then.
  uint64_t awaits_change = 0;
  bool expires = false;
  bool was_renewed = false;
  // See Lane::GrantAlone().
  Hold* hold = nullptr;
  std::optional<Result<RemoteKey>>* result = nullptr;
  std::list<Grant>::iterator position = {};
};

class Lane : public ListNode<Lane> {
 public:
  Lane(Core& core, LaneId id, Generation generation, Peer* peer, Session& session);

  // For its session: memory.

  // For Open(). The lane is offered to the peer only when these have succeeded.
  // Memory for this generation alone. It is deregistered after the fence.
  Result<Region*> Allocate(size_t bytes);
  void Await(Region& region);
  void GrantAccess(Region& region, std::span<std::byte> bytes, Rights rights);

  // The key to `part`, if a grant covers it. If not, the lane asks for as much of the region as one
  // key can cover, and OnKeys() or OnBroken() follows. A grant lasts until the fence or the
  // region's end, so hold a lease for as long as the peer may use the key.
  std::optional<RemoteKey> KeyTo(Region& region, std::span<std::byte> part, Rights rights);
  // A key for `lease` alone, which the lane holds until the lease fences it. `key` must last as
  // long as that hold, and is set if the device is asked. A failure spares the lane.
  void GrantAlone(Lease& lease, std::span<std::byte> bytes, Rights rights,
                  std::optional<Result<RemoteKey>>& key);
  // What a key that the peer has sent stands for, if it was granted over this lane.
  std::optional<Segment> Resolve(RemoteKey key, size_t bytes, Rights rights) const;

  // These two are from the peer, and return false if that is nonsense.
  bool ChangeKey(const KeyChange& change);
  bool OnPeerChangedKeys(uint64_t count);

  // For its session: work. It is posted in order, when the lane and the device are ready.

  // An operation on the lane's own memory, within the device's limits. It was never given a lease.
  void Submit(LaneOp& op);
  // The same in two steps, so that many operations share a doorbell.
  void Enqueue(LaneOp& op) {
    op.posted = false;
    op.hold = nullptr;
    op.pieces = nullptr;
    if (live()) queue_.PushBack(op);
  }
  void Push() {
    if (!linked()) Flush();
  }
  // A read or write of any size, which is split if need be. It holds `lease` until it has ended.
  void Enqueue(LaneOp& op, Lease* lease);
  bool NeedsSplitting(std::span<const Segment> local) const;
  // Takes them all. The lane must be live, and each must be within the limits, and have its hold.
  void Enqueue(List<LaneOp>& ops) { queue_.Append(ops); }
  // Takes back what the device has not taken. If that is not all that was left, OnCompleted() still
  // follows.
  bool Withdraw(LaneOp& op);

  // The header that must start every message and every write with immediate data.
  void StoreHeader(std::byte* at) const { std::memcpy(at, header_.data(), header_.size()); }
  uint32_t Immediate(uint32_t tag) const { return remote_index_ << kImmediateTagBits | tag; }
  bool Admits(const std::byte* header);
  // Whether what is submitted now goes straight to the device.
  bool posts_at_once() const { return may_post_ && queue_.empty(); }
  size_t max_send_bytes() const { return max_send_bytes_; }

  // For its session: the end.

  bool live() const { return state_ <= State::kReady; }
  // Asks for a new generation, and lets this one finish its work.
  void Retire() { Retire(kNever); }
  // An orderly end. The peer's OnBroken() finds `close_reason` in peers_close_reason(), unless its
  // end has broken first. Neither does anything to a lane that has ended.
  void Close(std::string_view close_reason = {});
  void Break(const Status& reason) { End(reason, Ending::kBroken); }
  // The same for a lane that has nothing wrong with it, whose work the next generation takes over.
  void Displace(const Status& reason) { End(reason, Ending::kDisplaced); }
  // When a lane on which nothing has completed since `last_progress` counts as stalled. That needs
  // `limit` in which no byte moved although the peer's loop was driven, so ask again at that time,
  // until it has come. Then call OnStall(), and the next generation is given longer.
  TimePoint StallsAt(TimePoint last_progress, Duration limit);
  void OnStall(std::string_view what, Duration limit);
  // If it has stalled, how many generations in a row have. Else zero.
  uint32_t stalls() const { return has_stalled_ ? route_.stalls + 1 : 0; }
  // For OnBroken().
  std::string_view peers_close_reason() const { return peers_close_reason_; }
  bool was_closed_by_peer() const { return closed_by_peer_; }
  bool was_displaced() const { return ending_ == Ending::kDisplaced; }
  WorkError error() const { return error_; }

  Generation generation() const { return generation_; }
  // The dialler's generation, which both ends know.
  Generation name() const { return name_; }
  Incarnation peer_incarnation() const { return peer_incarnation_; }
  const std::string& peer_name() const { return peer_name_; }
  const std::string& link_address() const { return link_address_; }

  // For the core, peers, keepers, regions and leases.

  struct Route {
    uint32_t rail = 0;
    uint8_t peers_rail = 0;
    uint32_t stalls = 0;  // Of its predecessors.
  };
  void Dial(LaneKeeper& keeper, std::string_view service, const Route& route);
  // On failure the lane closes itself.
  Status Accept(const Frame& open);
  // With a `target` it dials that. Without, it is one, and only gives out keys.
  void OpenPublicly(uint64_t public_key, std::string_view target);
  void OnFrame(const Frame& frame);
  void OnPeerLost(const Status& reason, Ending ending);
  void ForgetKeeper() { keeper_ = nullptr; }

  void OnMessage(Bytes message) {
    if (!carried_traffic_) OnFirstArrival();
    if (live()) session_->OnMessage(message);
  }
  void OnWritten(uint32_t tag) { session_->OnWritten(tag); }
  void OnCompleted(LaneOp& op, const DeviceEvent& event) {
    ++completed_;
    if (event.error != WorkError::kNone || !may_post_) return OnUnusualCompletion(op, event);
    if (LaneOp* whole = Finish(op)) session_->OnCompleted(*whole);
  }
  void OnLinkEvent(const DeviceEvent& event);
  void OnGranted(Grant& grant, const CommandResult& result);
  void OnRevoked(Grant& grant);
  void OnKeyExpiring(Grant& grant);
  // Starts the device commands that can start, and draws the consequences of those that have ended.
  void AdvanceCommands();
  // Fences whatever gives the lane this hold.
  void Evict(const Hold& hold);
  // Once it has ended: the device fences it if it has not drained by then.
  void DrainWithin(Duration limit);
  // Memory is waiting for the fence of an endpoint or a key, which may be this lane's.
  void HurryIfExpiring();
  void RetryPosting();

  bool ready() const { return state_ == State::kReady; }
  bool opening() const { return state_ <= State::kOpening; }
  bool opens_link() const { return link_state_ == LinkState::kOpening; }
  bool takes_arrivals() const { return state_ == State::kConnecting || state_ == State::kReady; }
  Duration blocked_for() const;

  // inspection.cc
  void AddTo(Metrics& metrics) const;
  EngineState::Lane Describe(TimePoint now) const;
  // What an operation waits for: if its lease is held here, and if its next step is the peer's.
  std::string WhyItHolds() const;
  std::string WhatPeerOwes(std::string_view what) const;

 private:
  friend class Lease;
  friend struct Hold;

  enum class State : uint8_t {
    kPreparing,   // Waiting for the device: the link, memory and grants.
    kOpening,     // The peer's end is not known yet.
    kConnecting,  // Waiting for the link, and on the accepting side for the dialler to be ready.
    kReady,
    kDraining,  // Broken or closed. Waiting for both ends to fall quiet.
    kFencing,   // Waiting for the device.
    kFenced,    // Waiting for the peer to acknowledge our close frame.
  };
  enum class LinkState : uint8_t { kNone, kOpening, kOpen, kClosing };

  // Few lanes ever need one.
  struct Rotation {
    explicit Rotation(Lane& lane);

    // Of our keys.
    size_t expiring = 0;
    std::vector<KeyChange> untold;
    uint64_t changes_asked = 0;
    std::map<uint64_t, Grant*> awaited;  // By the count that answers it.
    Timer timer;
    // Of the peer's.
    std::map<uint64_t, KeyChange> peers_keys;  // By the first.
    uint64_t changes_made = 0;
    uint64_t changes_told = 0;
    bool holds_back_work = false;
  };

  // lane.cc: opening.
  Status OpenSession(std::string_view peer_terms, LinkOptions options);
  void OnLinkOpened(const CommandResult& result);
  void OnPrepared();
  void NotePeersEnd(const Frame& frame);
  void Connect();
  void OnAcceptFrame(const Frame& frame);
  void MaybeReady();
  void OnFirstArrival();
  void Send(Frame frame);
  // Sends what the state calls for, and sets the timer to repeat it.
  void SendHandshake();
  void RestartHandshake();
  void OnTimer();
  Duration Stretched(Duration limit) const;

  // lane_posting.cc
  size_t outstanding() const { return posted_ - completed_; }
  void Split(LaneOp& op);
  // Returns the operation if that was its last piece.
  LaneOp* Finish(LaneOp& piece) {
    LaneOp* op = piece.pieces == nullptr ? &piece : FinishPiece(*piece.pieces);
    if (op != nullptr && op->hold != nullptr) op->hold->Release();
    return op;
  }
  LaneOp* FinishPiece(Pieces& pieces);
  void Flush();
  void SubmitBehindOthers(LaneOp& op);
  void PutBack(std::span<const Work> refused);
  void UpdateMayPost();
  void OnUnusualCompletion(LaneOp& op, const DeviceEvent& event);

  // lane_memory.cc
  bool prepared() const;
  Grant& AddGrant(Region& region, std::span<std::byte> bytes, Rights rights);
  void Advance(Grant& grant);
  void Forget(Grant& grant);

  // lane_keys.cc
  Rotation& rotation();
  void AskPeer(Grant& second, const KeyChange& change);
  void Renew(Grant& second);
  void OnGrantGone(const Grant& grant);
  void AwaitKeyChange();
  void OnKeyChangeOverdue();
  void TellKeyChanges();
  void UsePresentKeys(std::span<Work> batch) const;

  // lane_closing.cc: retiring, draining and fencing.
  void Retire(TimePoint deadline);
  void End(const Status& reason, Ending ending);
  void OnDeviceError(const Status& reason, WorkError error);
  void OnCloseFrame(const Frame& frame);
  void OnCauseOverdue();
  void StopAwaitingCause();
  void OnClosingDeadline();
  bool IsMoving();
  Duration patience() const;
  void AdvanceClosing();
  void Fence(Quiet quiet);
  void AdvanceFence();
  void TellSession();
  void MaybeFinish();
  void LeaveKeeper(const Status& reason);
  void Report(Event::Kind kind, std::string_view detail);
  // Adds it to the accounts of its peer and its rail.
  void Settle(const TrafficMetrics& traffic);
  TrafficMetrics Unsettled(TimePoint now) const;

  Core& core_;
  const LaneId id_;
  const Generation generation_;
  Peer* peer_;  // Null once it is lost.
  const bool is_public_;
  std::string peer_name_;
  Incarnation peer_incarnation_{};
  Ledger::Hold account_;
  bool dials_ = false;
  LaneKeeper* keeper_ = nullptr;
  Shared<Session> session_;  // Null if it failed to open.

  State state_ = State::kPreparing;
  Generation name_{};  // The dialler's generation, by which frames name the lane.
  std::array<std::byte, DataHeader::kBytes> header_{};
  uint32_t remote_index_ = 0;
  size_t max_send_bytes_;
  size_t max_transfer_bytes_;
  LinkId link_;
  LinkState link_state_ = LinkState::kNone;
  Route route_;
  TimePoint opened_at_;
  TimePoint connecting_since_;
  std::string service_;
  std::string link_address_;
  std::string remote_address_;
  std::string terms_;
  bool link_up_ = false;
  bool accepts_once_up_ = false;
  bool peer_ready_ = false;
  bool was_ready_ = false;
  bool carried_traffic_ = false;
  bool retiring_ = false;
  bool expiring_ = false;   // Its endpoint is to be closed.
  bool makes_way_ = false;  // Its endpoint, or the peer's, or the peer's service.

  Shared<Region> own_memory_;
  std::vector<Shared<Region>> awaited_;  // Nothing is posted until they are registered.
  std::list<Grant> grants_;
  // Those that KeyTo() and Resolve() may use, so that neither is slower with many regions.
  std::multimap<RegionId, Grant*> grants_by_region_;
  std::multimap<uint64_t, Grant*> grants_by_key_;
  size_t granted_bytes_ = 0;
  List<Hold, Lane> holds_;
  std::unique_ptr<Rotation> rotation_;

  bool may_post_ = false;
  List<LaneOp> queue_;
  Pool<Pieces> pieces_;
  uint64_t posted_ = 0;
  uint64_t completed_ = 0;
  uint64_t progress_at_refusal_ = 0;  // The sum of those two.
  size_t max_outstanding_ = SIZE_MAX;
  TimePoint blocked_since_ = kNever;
  TimePoint last_refusal_;
  TimePoint next_stall_check_;

  Status reason_;
  std::string close_reason_;
  std::string peers_close_reason_;
  Ending ending_ = Ending::kClosed;
  Status peers_failure_;  // Why the peer has broken its end.
  bool awaits_cause_ = false;
  TimePoint erred_at_;
  TimePoint quarantined_at_ = kNever;  // Until the fence, unless it has ended in good order.
  bool has_stalled_ = false;
  bool has_tried_the_path_ = false;
  bool found_no_service_ = false;
  bool is_urgent_ = false;   // It is one of Core::urgent_fences_.
  bool is_hurried_ = false;  // Its deadline stands, although bytes move.
  bool is_out_of_time_ = false;
  uint64_t completed_at_last_look_ = 0;
  bool closed_by_peer_ = false;
  WorkError error_ = WorkError::kNone;
  bool failed_ = false;  // An operation or the link failed, so bytes may land late.
  Drain mine_ = Drain::kPending;
  Drain theirs_ = Drain::kPending;
  Quiet fence_ = Quiet::kYes;
  bool acknowledged_ = false;  // The peer has our close frame, or needs none.
  bool told_retiring_ = false;
  bool told_broken_ = false;
  bool told_cause_ = false;
  bool told_fenced_ = false;
  bool finished_ = false;

  Timer news_;  // For its session.
  Timer timer_;
  Timer cause_timer_;
  TimePoint deadline_ = kNever;  // Of the present state.
  Duration resend_after_{};
};

inline bool Session::live() const { return lane_ != nullptr && lane_->live(); }

}  // namespace fenceline::internal
