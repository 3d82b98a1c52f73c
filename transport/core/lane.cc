// A lane's opening and its data path. lane_grants.cc has its memory, and lane_closing.cc its end.
#include "transport/core/lane.h"

#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"
#include "transport/core/lane_keeper.h"

namespace fenceline::internal {
namespace {

// Refusals further apart than this have nothing to do with each other.
constexpr Duration kRefusalGap = std::chrono::milliseconds(100);

}  // namespace

Lane::Lane(Core& core, LaneId id, Generation generation, Peer& peer, std::shared_ptr<LaneUser> user)
    : core_(core),
      id_(id),
      generation_(generation),
      peer_(&peer),
      peer_name_(peer.name()),
      peer_incarnation_(peer.incarnation()),
      dials_(peer.dialled()),
      user_(std::move(user)),
      // So that what fits a message never needs splitting, whichever way it goes.
      max_send_bytes_(std::min(core.limits().max_send_bytes, core.limits().max_transfer_bytes)),
      timer_(core.timers(), [this] { OnTimer(); }) {}

Status Lane::Dial(LaneKeeper& keeper, std::string_view service, uint32_t rail) {
  name_ = generation_;
  rail_ = rail;
  service_ = service;
  Status status = OpenLocalEnd({});
  if (!status.ok()) {
    OnPeerLost(status);
    return status;
  }
  keeper_ = &keeper;
  peer_->AddLane(name_, *this);
  SpeakAfresh();
  return status;
}

Status Lane::Accept(const Frame& open) {
  name_ = open.lane;
  rail_ = open.rail % core_.limits().rails();
  Status status = OpenLocalEnd(open.terms);
  if (status.ok()) status = ConnectTo(open);
  if (!status.ok()) {
    OnPeerLost(status);
    return status;
  }
  peer_->AddLane(name_, *this);
  SpeakAfresh();
  return status;
}

Status Lane::OpenLocalEnd(std::string_view peer_terms) {
  Result<OpenedLink> link = core_.device().OpenLink({.dials = dials_,
                                                     .local_host = peer_->local_host(),
                                                     .peer = peer_->identity(),
                                                     .rail = rail_});
  if (!link.ok()) return link.status();
  link_ = link->id;
  accepts_once_up_ = link->comes_up_alone && !dials_;
  link_address_ = std::move(link->address);
  core_.links_[link_] = this;

  Result<std::string> terms = user_->Open(*this, peer_terms);
  if (terms.ok()) terms_ = std::move(*terms);
  return terms.status();
}

Status Lane::ConnectTo(const Frame& frame) {
  remote_ = {.incarnation = peer_incarnation_, .epoch = core_.epoch(), .lane = frame.sender};
  max_send_bytes_ = std::min<size_t>(max_send_bytes_, frame.max_send_bytes);
  Status status = core_.device().Connect(link_, frame.link_address);
  if (status.ok()) state_ = State::kConnecting;
  return status;
}

void Lane::OnFrame(const Frame& frame) {
  switch (frame.type) {
    case FrameType::kLaneAccept: OnAcceptFrame(frame); return;
    case FrameType::kLaneRefuse:
      if (state_ != State::kOpening) return;
      // Still tell the peer: a repeat of the same request may have been accepted.
      End({frame.code == Code::kRefused ? Code::kRefused : Code::kUnavailable,
           Printable(frame.reason)},
          false);
      return;
    case FrameType::kLaneReady:
      peer_ready_ = true;
      MaybeReady();
      return;
    case FrameType::kLaneRetire: Retire(kNever); return;
    case FrameType::kLaneClose: OnCloseFrame(frame); return;
    case FrameType::kLaneCloseAck:
      acknowledged_ = acknowledged_ || (mine_ != Drain::kPending && frame.drain == mine_);
      MaybeFinish();
      return;
    default: return;  // A repeated kLaneOpen: the timer repeats our answer.
  }
}

void Lane::OnAcceptFrame(const Frame& frame) {
  if (state_ == State::kReady) Send({.type = FrameType::kLaneReady});
  if (state_ != State::kOpening) return;
  Status status = user_->OnAccepted(frame.terms);
  if (status.ok()) status = ConnectTo(frame);
  if (!status.ok()) {
    Break(status);
    return;
  }
  peer_ready_ = true;
  deadline_ = Later(core_.now(), core_.settings().patience);
  timer_.Set(deadline_);
  MaybeReady();
}

// The accepting side waits for the dialler's word, or it could send to a link that is not up.
void Lane::MaybeReady() {
  if (state_ != State::kConnecting || !link_up_ || !peer_ready_) return;
  state_ = State::kReady;
  was_ready_ = true;
  deadline_ = kNever;
  timer_.Cancel();
  if (dials_) Send({.type = FrameType::kLaneReady});
  if (retiring_) SpeakAfresh();
  if (keeper_ != nullptr && keeper_->OnLaneReady()) {
    ++core_.counters().lanes_rebuilt;
    Report(Event::Kind::kLaneRebuilt, {});
  }
  Flush();
  user_->OnReady();
}

void Lane::OnLinkEvent(const DeviceEvent& event) {
  if (event.kind == DeviceEvent::Kind::kLinkUp) {
    link_up_ = true;
    if (accepts_once_up_ && state_ == State::kConnecting) SpeakAfresh();
    MaybeReady();
  } else if (event.kind == DeviceEvent::Kind::kLinkExpiring) {
    Retire(Later(core_.now(), core_.settings().patience));
  } else {
    failed_ = true;
    Break({Code::kInterrupted, fmt::format("the link went down ({})", ToString(event.error)),
           event.vendor_code});
    AdvanceClosing();
  }
}

// Only a dialler that is ready posts, so its data is as good as its word.
void Lane::OnArrival() {
  if (carried_traffic_) return;
  carried_traffic_ = peer_ready_ = true;
  MaybeReady();
}

void Lane::OnMessage(Bytes message) {
  OnArrival();
  if (takes_arrivals()) user_->OnMessage(message);
}

void Lane::OnWritten(uint32_t tag) { user_->OnWritten(tag); }

bool Lane::Admits(const std::byte* header) {
  if (core_.Admit(header) != this) return false;
  OnArrival();
  return takes_arrivals();
}

void Lane::Submit(std::span<LaneOp> ops) {
  for (LaneOp& op : ops) Enqueue(op);
  Push();
}

void Lane::Withdraw(LaneOp& op) {
  FL_CHECK(!op.posted);
  if (op.linked()) queue_.Remove(op);
}

void Lane::Flush() {
  auto& room = core_.batch_;
  while (state_ == State::kReady && !queue_.empty()) {
    const std::span<Work> batch(room.data(), std::min(room.size(), queue_.size()));
    for (Work& work : batch) {
      LaneOp& op = *queue_.PopFront();
      op.posted = true;
      work = op.work;
      work.link = link_;
      work.id = core_.posted_.Insert({.lane = this, .op = &op}).Pack();
    }
    const size_t accepted = core_.device().Post(batch);
    outstanding_ += accepted;
    core_.counters().operations_posted += accepted;
    if (accepted > 0) blocked_since_ = kNever;
    if (accepted < batch.size()) {
      for (size_t i = batch.size(); i-- > accepted;) {
        LaneOp& refused = *core_.posted_.Take(Core::PostedId::Unpack(batch[i].id)).op;
        refused.posted = false;
        queue_.PushFront(refused);
      }
      // The streak outlasts withdrawn work, or short deadlines would hide a device that is stuck.
      const bool streak = core_.now() - std::exchange(last_refusal_, core_.now()) < kRefusalGap;
      blocked_since_ = streak ? std::min(blocked_since_, core_.now()) : core_.now();
      core_.blocked_.PushBack(*this);
      return;
    }
  }
}

Duration Lane::blocked_for() const { return Until(blocked_since_, core_.now()); }

void Lane::RetryPosting() {
  Flush();
  // With work in flight a full queue is ordinary back-pressure. With none, the device may go on
  // saying "try again" for ever, as it does for a dead peer.
  if (linked() && outstanding_ == 0 && blocked_for() >= core_.settings().patience) {
    Break(Failure(Code::kInterrupted, "the device accepted no work for {}",
                  FormatDuration(core_.settings().patience)));
  }
}

void Lane::OnFutile(const DeviceEvent& event) {
  if (event.error != WorkError::kNone) {
    failed_ = true;
    ++core_.counters().operations_failed;
    core_.statistics().operation_errors.Add(event.error);
    if (state_ == State::kReady) {
      Break({Code::kInterrupted, fmt::format("an operation failed ({})", ToString(event.error)),
             event.vendor_code});
    }
  }
  AdvanceClosing();
}

void Lane::Send(Frame frame) {
  frame.lane = name_;
  if (peer_ != nullptr) peer_->Send(frame);
}

void Lane::SpeakAfresh() {
  resend_after_ = kFirstResend;
  Speak();
}

void Lane::Speak() {
  bool repeat = peer_ != nullptr;
  if (state_ == State::kOpening ||
      (state_ == State::kConnecting && !dials_ && (link_up_ || !accepts_once_up_))) {
    Send({.type = dials_ ? FrameType::kLaneOpen : FrameType::kLaneAccept,
          .floor = dials_ && peer_ != nullptr ? peer_->OldestOpeningLane() : Generation{},
          .service = service_,
          .rail = static_cast<uint8_t>(rail_),
          .sender = {.index = id_.index, .generation = generation_},
          .max_send_bytes = static_cast<uint32_t>(max_send_bytes_),
          .link_address = link_address_,
          .terms = terms_});
  } else if (state_ == State::kReady && retiring_ && !dials_) {
    Send({.type = FrameType::kLaneRetire});
  } else if (state_ >= State::kDraining && !acknowledged_) {
    Send({.type = FrameType::kLaneClose,
          .code = orderly_ ? Code::kClosed : Code::kInterrupted,
          .reason = orderly_ ? last_word_ : reason_.message(),
          .drain = mine_});
  } else {
    repeat = false;
  }
  timer_.Set(std::min(deadline_, repeat ? Later(core_.now(), resend_after_) : kNever));
  resend_after_ = std::min(resend_after_ * 2, core_.settings().max_backoff);
}

void Lane::OnTimer() {
  if (core_.now() < deadline_) {
    Speak();
  } else if (state_ == State::kDraining) {
    AdvanceClosing();
  } else {
    Break(Failure(Code::kInterrupted, "{} within {}",
                  state_ == State::kReady
                      ? "its endpoint had to be fenced, and its work did not end"
                      : "the link did not come up",
                  FormatDuration(core_.settings().patience)));
  }
}

}  // namespace fenceline::internal
