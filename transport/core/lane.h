// A lane: one link to a peer, one generation, and the memory granted over it.
//
// This is the only place that connects, detects failure, drains and fences. A Lane is one
// generation; LaneKeeper opens the next. docs/formats.md has the handshakes.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/list.h"
#include "transport/core/frames.h"
#include "transport/core/timers.h"
#include "transport/device.h"

namespace fenceline::internal {

class Core;
class Lane;
class LaneKeeper;
class Peer;

using LaneId = Id<Lane>;

// Owned by the transport. It, its segment list and their bytes are lent to the lane from Submit()
// until OnCompleted(), a successful Withdraw() or OnFenced().
struct LaneOp : ListNode<LaneOp> {
  Work work;         // Without `link` and `id`, which are the lane's.
  uint32_t tag = 0;  // The transport's.
  // The device took it. If this is false when the lane breaks, it had no effect and never will.
  bool posted = false;
};

// A transport's state for one lane. The lane keeps it alive until OnFenced(). Every method may call
// the lane.
class LaneUser {
 public:
  virtual ~LaneUser() = default;

  // Sets up memory and grants, and returns this side's terms. `peer_terms` is empty on the side
  // that dials. Fail with kRefused if trying again cannot help.
  virtual Result<std::string> Open(Lane& lane, std::string_view peer_terms) = 0;
  // The side that dials: the other side's terms.
  virtual Status OnAccepted(std::string_view /*peer_terms*/) { return {}; }
  virtual void OnReady() {}

  // What follows the data header. Valid during the call. It may precede OnReady().
  virtual void OnMessage(Bytes message) = 0;
  // A write with a notice was placed. Check its header with Lane::Admits().
  virtual void OnWritten(uint32_t tag) = 0;
  // Successes only. A failure breaks the lane.
  virtual void OnCompleted(LaneOp& op) = 0;

  // The side that dials: start nothing new, and call Close() when the rest has finished.
  virtual void OnRetiring() {}
  // Answer everything now, but keep all memory: the network may still touch it.
  virtual void OnBroken(const Status& reason) = 0;
  // Follows OnBroken(). All memory is back, and the lane is gone.
  virtual void OnFenced() = 0;
};

class Lane : public ListNode<Lane> {
 public:
  Lane(Core& core, LaneId id, Generation generation, Peer& peer, std::shared_ptr<LaneUser> user);

  // For the lane's user.

  // Lends `bytes` to the peer until OnFenced().
  Result<RemoteKey> Grant(RegionId region, std::span<std::byte> bytes, Rights rights);
  // The key to `part`, from a grant that the lane has, or else from a new one for as much of its
  // region as one key can cover. That lasts until OnFenced() or Core::Ungrant().
  Result<RemoteKey> KeyTo(const Segment& part, Rights rights);
  // What a key that the peer has sent stands for, if it was granted over this lane.
  std::optional<Segment> Resolve(RemoteKey key, size_t bytes, Rights rights) const;

  // Posts in order, now or when the lane and the device are ready.
  void Submit(std::span<LaneOp> ops);
  // The same in two steps, so that many operations share a doorbell.
  void Enqueue(LaneOp& op) {
    FL_CHECK(state_ <= State::kReady);
    op.posted = false;
    queue_.PushBack(op);
  }
  // Takes them all. None may be marked as posted.
  void Enqueue(List<LaneOp>& ops) {
    FL_CHECK(state_ <= State::kReady);
    queue_.Append(ops);
  }
  void Push() {
    if (!linked()) Flush();
  }
  // Takes back an operation that was not posted yet.
  void Withdraw(LaneOp& op);

  // The header that must start every message and every write with a notice.
  void StoreHeader(std::byte* at) const { remote_.StoreAt(at); }
  uint32_t Notice(uint32_t tag) const { return remote_.lane.index << kNoticeTagBits | tag; }
  bool Admits(const std::byte* header);
  // Whether what is submitted now goes straight to the device.
  bool clear() const { return state_ == State::kReady && !linked(); }
  size_t max_send_bytes() const { return max_send_bytes_; }

  // Asks for a new generation, and lets this one finish its work.
  void Retire() { Retire(kNever); }
  // An orderly end. Both do nothing on a lane that has already ended. The peer's OnBroken() finds
  // `last_word` in peers_last_word(), unless its end has broken first.
  void Close(std::string_view last_word = {});
  std::string_view peers_last_word() const { return peers_last_word_; }
  // For OnBroken().
  bool was_closed_by_peer() const { return closed_by_peer_; }
  void Break(const Status& reason);

  Generation generation() const { return generation_; }
  Incarnation peer_incarnation() const { return peer_incarnation_; }
  const std::string& peer_name() const { return peer_name_; }

  // For the core, peers and keepers.

  // On failure the lane closes itself.
  Status Dial(LaneKeeper& keeper, std::string_view service, uint32_t rail);
  Status Accept(const Frame& open);
  void OnFrame(const Frame& frame);
  void OnPeerLost(const Status& reason);
  void ForgetKeeper() { keeper_ = nullptr; }

  void OnMessage(Bytes message);
  void OnWritten(uint32_t tag);
  void OnCompleted(LaneOp& op, const DeviceEvent& event, TimePoint now) {
    --outstanding_;
    if (event.error != WorkError::kNone || state_ != State::kReady) return OnFutile(event);
    if (blocked_since_ != kNever) blocked_since_ = now;
    user_->OnCompleted(op);
  }
  void OnLinkEvent(const DeviceEvent& event);
  void OnFenceEvent();
  void Ungrant(GrantId id);
  void OnRevoked(GrantId id);
  void RetryPosting();

  bool opening() const { return state_ == State::kOpening; }
  bool takes_arrivals() const { return state_ == State::kConnecting || state_ == State::kReady; }
  Duration blocked_for() const;

 private:
  enum class State : uint8_t {
    kOpening,     // The peer's end is not known yet.
    kConnecting,  // Waiting for the link, and on the accepting side for the dialler's word.
    kReady,
    kDraining,  // Broken or closed. Waiting for both ends to fall quiet.
    kFencing,   // Waiting for the device.
    kFenced,    // Waiting for the peer to acknowledge our last word.
  };

  struct GrantRecord {
    GrantId id;
    Segment range;
    Rights rights = Rights::kRead;
    RemoteKey key;
    bool revoking = false;
  };

  // lane.cc: opening and carrying.
  Status OpenLocalEnd(std::string_view peer_terms);
  Status ConnectTo(const Frame& frame);
  void OnAcceptFrame(const Frame& frame);
  void MaybeReady();
  void OnArrival();
  // An operation has failed, or has completed on a lane that has ended.
  void OnFutile(const DeviceEvent& event);
  void Flush();
  void Send(Frame frame);
  // Sends what the state calls for, and sets the timer to repeat it.
  void Speak();
  void SpeakAfresh();
  void OnTimer();

  // lane_closing.cc: retiring, draining and fencing.
  void Retire(TimePoint deadline);
  void End(const Status& reason, bool orderly);
  void OnCloseFrame(const Frame& frame);
  void AdvanceClosing();
  void Fence(Quiet quiet);
  void MaybeFinish();
  void LeaveKeeper(const Status& reason);
  void Report(Event::Kind kind, std::string_view detail);

  Core& core_;
  const LaneId id_;
  const Generation generation_;
  Peer* peer_;  // Null once it is lost.
  const std::string peer_name_;
  const Incarnation peer_incarnation_;
  const bool dials_;
  LaneKeeper* keeper_ = nullptr;
  std::shared_ptr<LaneUser> user_;

  State state_ = State::kOpening;
  Generation name_{};  // The dialler's generation, by which frames name the lane.
  DataHeader remote_;
  size_t max_send_bytes_;
  LinkId link_;
  uint32_t rail_ = 0;
  std::vector<GrantRecord> grants_;  // Until they are revoked.
  size_t granted_bytes_ = 0;
  std::string service_;
  std::string link_address_;
  std::string terms_;
  bool link_up_ = false;
  bool accepts_once_up_ = false;
  bool peer_ready_ = false;
  bool was_ready_ = false;
  bool carried_traffic_ = false;
  bool retiring_ = false;

  List<LaneOp> queue_;
  size_t outstanding_ = 0;
  TimePoint blocked_since_ = kNever;
  TimePoint last_refusal_;

  Status reason_;
  std::string last_word_;
  std::string peers_last_word_;
  bool orderly_ = false;
  bool closed_by_peer_ = false;
  bool failed_ = false;  // An operation or the link failed, so bytes may land late.
  Drain mine_ = Drain::kPending;
  Drain theirs_ = Drain::kPending;
  bool acknowledged_ = false;  // The peer has our last word, or needs none.
  size_t fence_events_left_ = 0;
  bool finished_ = false;

  Timer timer_;
  TimePoint deadline_ = kNever;  // Of the present state.
  Duration resend_after_{};
};

}  // namespace fenceline::internal
