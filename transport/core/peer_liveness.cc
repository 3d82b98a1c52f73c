// Whether a peer lives, and whether its loop is driven. Its loop sends heartbeats. When that stops
// although the process runs, the control plane says so in its place.
#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"
#include "transport/core/lane_keeper.h"

namespace fenceline::internal {

Status PeerIsBusy() {
  return {Code::kUnavailable,
          "it is alive, but its application is not driving its loop, as a Runner would"};
}

void Peer::Heard() {
  last_heard_ = core_.now();
  was_given_grace_ = false;
  if (std::exchange(is_busy_, false)) last_busy_ = core_.now();
}

void Peer::OnBusy() {
  Heard();
  is_busy_ = true;
  if (up()) {
    for (LaneKeeper& keeper : keepers_) keeper.OnPeerBusy();
  } else if (health_ != Health::kRefused) {
    SetOutage(Health::kConnecting, PeerIsBusy());
  }
}

TimePoint Peer::last_busy() const { return is_busy_ ? core_.now() : last_busy_; }

void Peer::OnHeartbeat(const Frame& heartbeat) {
  ++core_.heartbeats_;
  if (heartbeat.wants_answer != 0) Send({.type = FrameType::kHeartbeat});
  if (asked_at_ != kNever) answered_ = {answered_[1], std::exchange(asked_at_, kNever)};
}

bool Peer::HasRunSince(TimePoint time) {
  if (answered_[0] >= time) return true;
  if (asked_at_ == kNever || core_.now() - asked_at_ >= core_.settings().max_backoff) {
    asked_at_ = core_.now();
    Send({.type = FrameType::kHeartbeat, .wants_answer = 1});
  }
  return false;
}

TimePoint Peer::SendHeartbeat() {
  ++core_.heartbeats_;
  // Heartbeats are few, so one that was lost is made up for at once.
  const bool is_overdue = core_.now() - last_heard_ > heartbeat_ * 5 / 4 && !is_busy_;
  Send({.type = FrameType::kHeartbeat, .wants_answer = static_cast<uint8_t>(is_overdue)});
  core_.control().KeepAlive(channel_, heartbeat_);
  // On the clock's multiples, so that all peers share one wake-up.
  const Duration interval = is_overdue ? heartbeat_ / 4 : heartbeat_;
  return core_.After(interval - core_.now().time_since_epoch() % interval);
}

TimePoint Peer::RepeatHello() {
  Send(Greeting(FrameType::kHello));
  core_.control().KeepAlive(channel_, heartbeat_);
  const Duration pause = is_busy_ ? heartbeat_ : std::min(resend_after_, heartbeat_);
  resend_after_ = std::min(resend_after_ * 2, core_.settings().max_backoff);
  return core_.After(pause);
}

void Peer::StopKeepingAlive() { core_.control().KeepAlive(channel_, Duration::max()); }

TimePoint Peer::SilentAt() {
  if (state_ == State::kDialling && step_ == DialStep::kAddresses) return kNever;
  const Settings& settings = core_.settings();
  // What has held us up may have held the peer too, as when a whole job is suspended.
  if (core_.now() - last_heard_ >= settings.peer_timeout &&
      core_.now() - core_.last_stall() < settings.max_backoff &&
      !std::exchange(was_given_grace_, true)) {
    last_heard_ = core_.now() - settings.peer_timeout + settings.max_backoff;
  }
  return Later(last_heard_, settings.peer_timeout);
}

void Peer::OnSilence() {
  const std::string time = RoundDuration(core_.settings().peer_timeout);
  if (was_up_ || !dialled_) {
    return Disconnect({Code::kUnavailable, "silent for " + time}, LogLevel::kWarning,
                      Health::kDown);
  }
  const std::string_view remedy = state_ == State::kDialling && step_ == DialStep::kConnection
                                      ? "check the address, the route and the firewalls"
                                      : "it is stopped, out of descriptors, or not Fenceline";
  Disconnect(Failure(Code::kUnavailable, "for {}, {}; {}", time, DescribeStep(), remedy),
             LogLevel::kWarning, Health::kDown);
}

std::string Peer::DescribeStep() const {
  if (state_ == State::kGreeting) return "it has taken the connection, and has not greeted";
  switch (step_) {
    case DialStep::kAddresses: return fmt::format("the look-up of '{}' has not ended", subject_);
    case DialStep::kConnection: return fmt::format("connecting to {} has had no answer", subject_);
    case DialStep::kOpening:
      return fmt::format("{} has taken the connection, and has said nothing", subject_);
    case DialStep::kProof: break;
  }
  return fmt::format("{} has begun the handshake, and has not finished it", subject_);
}

}  // namespace fenceline::internal
