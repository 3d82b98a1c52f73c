// How a lane opens. lane_posting.cc has its work, lane_memory.cc its grants, lane_keys.cc their
// rotation, and lane_closing.cc its end.
#include "transport/core/lane.h"

#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"
#include "transport/core/lane_keeper.h"

namespace fenceline::internal {
namespace {

// Public links share the device's initiators, so a large request must let others have a turn.
constexpr size_t kPublicPieceBytes = size_t{4} << 20;
constexpr size_t kPublicPiecesInFlight = 2;

}  // namespace

Lane::Lane(Core& core, LaneId id, Generation generation, Peer* peer, Session& session)
    : core_(core),
      id_(id),
      generation_(generation),
      peer_(peer),
      is_public_(peer == nullptr),
      session_(session),
      // So that what fits a message never needs splitting, whichever way it goes.
      max_send_bytes_(std::min(core.limits().max_send_bytes, core.limits().max_transfer_bytes)),
      max_transfer_bytes_(core.limits().max_transfer_bytes),
      opened_at_(core.now()),
      news_(core.timers(), [this] { TellSession(); }),
      timer_(core.timers(), [this] { OnTimer(); }),
      cause_timer_(core.timers(), [this] { OnCauseOverdue(); }) {
  account_ = peer != nullptr ? peer->account() : core.ledger_.Open("tokens");
  if (peer == nullptr) return;
  peer_name_ = peer->name();
  peer_incarnation_ = peer->incarnation();
  dials_ = peer->dialled();
}

void Lane::Dial(LaneKeeper& keeper, std::string_view service, const Route& route) {
  name_ = generation_;
  route_ = route;
  service_ = service;
  keeper_ = &keeper;
  if (OpenSession({}, peer_->link_options()).ok()) peer_->AddLane(name_, *this);
}

Status Lane::Accept(const Frame& open) {
  name_ = open.lane;
  service_ = open.service;
  route_.rail = open.rail % core_.limits().rails();
  NotePeersEnd(open);
  Status status = OpenSession(open.terms, peer_->link_options());
  if (status.ok()) peer_->AddLane(name_, *this);
  return status;
}

void Lane::OpenPublicly(uint64_t public_key, std::string_view target) {
  dials_ = !target.empty();
  remote_address_ = target;
  acknowledged_ = peer_ready_ = true;
  max_transfer_bytes_ = std::min(max_transfer_bytes_, kPublicPieceBytes);
  max_outstanding_ = kPublicPiecesInFlight;
  (void)OpenSession({}, {.dials = dials_,
                         .local_host = {},
                         .peer = std::hash<std::string_view>()(target),
                         .public_key = public_key});
}

Status Lane::OpenSession(std::string_view peer_terms, LinkOptions options) {
  session_->lane_ = this;
  Status status = session_->Open(peer_terms);
  if (!status.ok()) {
    std::exchange(session_, nullptr)->lane_ = nullptr;
    OnPeerLost(status, Ending::kBroken);
    return status;
  }
  options.rail = route_.rail;
  link_ = core_.device().OpenLink(options);
  link_state_ = LinkState::kOpening;
  core_.links_[link_] = this;
  return status;
}

void Lane::OnLinkOpened(const CommandResult& result) {
  if (result.status.ok()) {
    link_state_ = LinkState::kOpen;
    link_address_ = result.address;
    accepts_once_up_ = result.comes_up_alone && !dials_;
  } else {
    link_state_ = LinkState::kNone;
    core_.links_.erase(link_);
    Break(result.status);
  }
  AdvanceCommands();
}

void Lane::OnPrepared() {
  terms_ = session_->Terms();
  if (is_public_ && !dials_) {
    state_ = State::kConnecting;
    link_up_ = true;
    return MaybeReady();
  }
  dials_ && !is_public_ ? void(state_ = State::kOpening) : Connect();
  RestartHandshake();
}

void Lane::NotePeersEnd(const Frame& frame) {
  DataHeader{peer_incarnation_, core_.epoch(), frame.sender}.StoreAt(header_.data());
  remote_index_ = frame.sender.index;
  max_send_bytes_ = std::min<size_t>(max_send_bytes_, frame.max_send_bytes);
  remote_address_ = frame.link_address;
}

void Lane::Connect() {
  const Status status = core_.device().Connect(link_, remote_address_);
  status.ok() ? void(state_ = State::kConnecting) : Break(status);
}

void Lane::OnFrame(const Frame& frame) {
  switch (frame.type) {
    case FrameType::kLaneAccept: OnAcceptFrame(frame); return;
    case FrameType::kLaneRefuse:
      if (state_ != State::kOpening) return;
      // Still tell the peer: a repeat of the same request may have been accepted.
      Break(
          {frame.code == Code::kRefused ? Code::kRefused : Code::kUnavailable,
           (frame.code == Code::kInterrupted ? "the peer could not open its end of a lane: " : "") +
               Printable(frame.reason)});
      has_tried_the_path_ = frame.code == Code::kInterrupted;
      found_no_service_ = frame.code == Code::kClosed;
      return;
    case FrameType::kLaneReady:
      peer_ready_ = true;
      MaybeReady();
      return;
    case FrameType::kLaneRetire:
      makes_way_ = true;
      Retire(kNever);
      return;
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
  if (const Status status = session_->OnAccepted(frame.terms); !status.ok()) return Break(status);
  NotePeersEnd(frame);
  Connect();
  if (!live()) return;
  peer_ready_ = true;
  connecting_since_ = core_.now();
  deadline_ = core_.After(core_.settings().stall_timeout);
  timer_.Set(deadline_);
  MaybeReady();
}

// The accepting side waits until the dialler is ready, or it could send to a link that is not up.
void Lane::MaybeReady() {
  if (state_ != State::kConnecting || !link_up_ || !peer_ready_) return;
  state_ = State::kReady;
  was_ready_ = true;
  UpdateMayPost();
  deadline_ = kNever;
  timer_.Cancel();
  if (dials_) Send({.type = FrameType::kLaneReady});
  if (retiring_) RestartHandshake();
  if (keeper_ != nullptr && keeper_->OnLaneReady()) {
    ++core_.counters().lanes_rebuilt;
    Settle({.rebuilds = 1});
    Report(Event::Kind::kLaneRebuilt, {});
  }
  Flush();
  session_->OnReady();
}

void Lane::OnLinkEvent(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  if (event.kind == Kind::kLinkOpened) {
    OnLinkOpened(*event.result);
  } else if (event.kind == Kind::kLinkUp) {
    link_up_ = true;
    if (accepts_once_up_ && state_ == State::kConnecting) RestartHandshake();
    MaybeReady();
  } else if (event.kind == Kind::kLinkExpiring) {
    expiring_ = makes_way_ = true;
    completed_at_last_look_ = completed_;
    Retire(core_.After(patience()));
    if (core_.urgent_fences_ > 0) HurryIfExpiring();
  } else if (event.kind == Kind::kLinkClosed) {
    link_state_ = LinkState::kNone;
    core_.links_.erase(link_);
    AdvanceFence();
  } else {
    failed_ = true;
    if (event.displaced) {
      expiring_ = true;
      Displace({Code::kInterrupted, "what it shared with other links had to be replaced"});
      ending_ = awaits_cause_ ? Ending::kDisplaced : ending_;
    }
    OnDeviceError({Code::kInterrupted,
                   fmt::format("{} ({})",
                               link_up_ ? "the link went down"
                                        : "the peer has answered, but its data link failed",
                               ToString(event.error)),
                   event.vendor_code},
                  event.error);
    AdvanceClosing();
  }
}

// Only a dialler that is ready posts, so its data says as much as its kLaneReady.
[[gnu::noinline]] void Lane::OnFirstArrival() {
  carried_traffic_ = peer_ready_ = true;
  MaybeReady();
}

bool Lane::Admits(const std::byte* header) {
  if (core_.Admit(header) != this) return false;
  if (!carried_traffic_) OnFirstArrival();
  return live();
}

void Lane::Send(Frame frame) {
  frame.lane = name_;
  if (peer_ != nullptr) peer_->Send(frame);
}

void Lane::RestartHandshake() {
  resend_after_ = kFirstResend;
  SendHandshake();
}

void Lane::SendHandshake() {
  bool repeat = peer_ != nullptr;
  if (state_ == State::kOpening ||
      (state_ == State::kConnecting && !dials_ && (link_up_ || !accepts_once_up_))) {
    Send({.type = dials_ ? FrameType::kLaneOpen : FrameType::kLaneAccept,
          .floor = dials_ && peer_ != nullptr ? peer_->OldestOpeningLane() : Generation{},
          .service = service_,
          .rail = route_.peers_rail,
          .sender = {.index = id_.index, .generation = generation_},
          .max_send_bytes = static_cast<uint32_t>(max_send_bytes_),
          .link_address = link_address_,
          .terms = terms_});
  } else if (state_ == State::kReady && retiring_ && !dials_) {
    Send({.type = FrameType::kLaneRetire});
  } else if (!live() && !acknowledged_) {
    Send({.type = FrameType::kLaneClose,
          .ending = ending_,
          .reason = ending_ == Ending::kClosed ? close_reason_ : reason_.message(),
          .drain = mine_});
  } else {
    repeat = false;
  }
  // A busy peer finds the frame when it looks.
  if (repeat && peer_->last_busy() == core_.now()) resend_after_ = core_.settings().heartbeat;
  timer_.Set(std::min(deadline_, repeat ? core_.After(resend_after_) : kNever));
  resend_after_ = std::min(resend_after_ * 2, core_.settings().max_backoff);
}

void Lane::OnTimer() {
  if (core_.now() < deadline_) return SendHandshake();
  if (state_ != State::kConnecting) return OnClosingDeadline();
  const Duration limit = core_.settings().stall_timeout;
  deadline_ = StallsAt(connecting_since_, limit);
  if (core_.now() < deadline_) return timer_.Set(deadline_);
  OnStall(
      "the peer has answered, but its data link did not come up, as when a firewall lets only "
      "the control connection through. Nothing was heard",
      limit);
}

// Where the device cannot tell that bytes move, this is how a slow link gets its time in the end.
Duration Lane::Stretched(Duration limit) const {
  const Duration stretched = limit * (1 << route_.stalls);
  return core_.now() - opened_at_ < stretched * kLimitsUntilTrusted ? stretched : limit;
}

TimePoint Lane::StallsAt(TimePoint last_progress, Duration limit) {
  limit = Stretched(limit);
  if (peer_ == nullptr) return kNever;
  const TimePoint due =
      Later(std::max({last_progress, peer_->last_busy(), core_.last_stall()}), limit);
  if (core_.now() < due) return due;
  const Duration idle = link_up_ ? core_.device().IdleTime(link_) : Duration::max();
  if (idle < limit) return core_.After(limit - idle);
  return peer_->HasRunSince(due) ? core_.now() : core_.After(core_.settings().drain_timeout / 4);
}

void Lane::OnStall(std::string_view what, Duration limit) {
  has_stalled_ = true;
  Break(Failure(Code::kInterrupted, "{} for {}", what, RoundDuration(Stretched(limit))));
}

}  // namespace fenceline::internal
