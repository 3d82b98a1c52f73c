#include "transport/core/peer.h"

#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"
#include "transport/core/lane_keeper.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

constexpr size_t kRememberedLosses = 4096;

// Lane frames that only the side which dialled may send, and those that only the other may.
bool FromDialler(FrameType type) {
  return type == FrameType::kLaneOpen || type == FrameType::kLaneReady;
}
bool FromListener(FrameType type) {
  return type == FrameType::kLaneAccept || type == FrameType::kLaneRefuse ||
         type == FrameType::kLaneRetire;
}

}  // namespace

Duration NextPause(Duration& backoff, Duration limit, Random& random) {
  const Duration pause = backoff - Duration(random.Below(backoff.count() / 4));
  backoff = std::min(std::max<Duration>(backoff * 2, 1ms), limit);
  return pause;
}

Peer::Peer(Core& core, PeerId id, std::string address)
    : core_(core),
      id_(id),
      dialled_(true),
      name_(std::move(address)),
      state_(State::kResting),
      timer_(core.timers(), [this] { OnTimer(); }) {
  timer_.Set(core.now());
}

Peer::Peer(Core& core, PeerId id, ChannelId channel, const ControlPlane::Ends& ends)
    : core_(core),
      id_(id),
      dialled_(false),
      name_(ends.remote),
      local_host_(ends.local_host),
      state_(State::kGreeting),
      channel_(channel),
      timer_(core.timers(), [this] { OnTimer(); }),
      last_heard_(core.now()) {
  core.channels_[channel] = this;
  timer_.Set(core.After(core.settings().peer_timeout));
}

void Peer::OnTimer() {
  if (unused()) {
    Leave();
    return;
  }
  const Duration timeout = core_.settings().peer_timeout;
  if (state_ == State::kResting) {
    state_ = State::kDialling;
    last_heard_ = core_.now();
    channel_ = core_.control().Dial(name_);
    core_.channels_[channel_] = this;
  }
  const TimePoint give_up = Later(last_heard_, timeout);
  if (core_.now() >= give_up) {
    Disconnect(Failure(Code::kUnavailable, "silent for {}", FormatDuration(timeout)),
               LogLevel::kWarning);
    return;
  }
  TimePoint next = give_up;
  if (state_ == State::kUp) {
    Send({.type = FrameType::kHeartbeat});
    next = core_.After(interval_);
  } else if (state_ == State::kGreeting && dialled_) {
    Send(Greeting(FrameType::kHello));
    next = core_.After(interval_);
    interval_ = std::min(interval_ * 2, core_.settings().max_backoff);
  }
  timer_.Set(std::min(next, give_up));
}

void Peer::OnDialled(const ControlPlane::Ends& ends) {
  state_ = State::kGreeting;
  local_host_ = ends.local_host;
  last_heard_ = core_.now();
  interval_ = kFirstResend;
  timer_.Set(core_.now());
}

Frame Peer::Greeting(FrameType type) const {
  const Settings& settings = core_.settings();
  return {.type = type,
          .epoch = core_.epoch(),
          .deployment = settings.deployment,
          .provider = core_.limits().provider,
          .configuration = settings.configuration,
          .timeout_ns = static_cast<uint64_t>(settings.peer_timeout.count())};
}

void Peer::Send(Frame frame) {
  frame.from = core_.incarnation();
  frame.epoch = core_.epoch();
  if (up()) frame.to = incarnation_;
  EncodeFrame(frame, core_.frame_);
  core_.control().Send(channel_, core_.frame_);
}

void Peer::OnFrame(std::string_view bytes) {
  const std::optional<Frame> frame = DecodeFrame(bytes);
  const bool foreign = frame && frame->version != kProtocolVersion;
  if (!frame || (foreign && up()) ||
      (dialled_ ? FromDialler(frame->type) : FromListener(frame->type))) {
    ++core_.counters().control_frames_bad;
    Disconnect({Code::kUnavailable, "it sent a malformed control frame"}, LogLevel::kWarning);
    return;
  }
  if (!dialled_ && (foreign || frame->type == FrameType::kHello)) {
    OnHello(*frame);
  } else if (state_ == State::kGreeting) {
    if (dialled_) OnGreetingAnswered(*frame);
  } else if (frame->from != incarnation_ || frame->to != core_.incarnation() ||
             frame->epoch != core_.epoch()) {
    ++core_.counters().control_frames_stale;
  } else {
    last_heard_ = core_.now();
    if (frame->type == FrameType::kGoodbye) {
      Disconnect({Code::kUnavailable, "it left"}, LogLevel::kInfo);
    } else if (frame->type >= FrameType::kLaneOpen) {
      OnLaneFrame(*frame);
    }
  }
}

// After a refusal the dialler hangs up. If we did, the refusal could be lost on the way.
void Peer::OnHello(const Frame& hello) {
  const Frame welcome = Greeting(FrameType::kWelcome);
  if (!up()) {
    const Status verdict = CheckGreeting(hello, welcome);
    if (!verdict.ok()) {
      const bool same_deployment = hello.deployment == welcome.deployment;
      const bool theirs_is_old = same_deployment && hello.epoch < welcome.epoch;
      NoteRefusal(verdict, same_deployment && hello.epoch > welcome.epoch);
      Send({.type = FrameType::kRefuse,
            .to = hello.from,
            .superseded = static_cast<uint8_t>(theirs_is_old),
            .reason = verdict.message()});
      return;
    }
    ComeUp(hello);
  }
  Send(welcome);
}

void Peer::OnGreetingAnswered(const Frame& answer) {
  const bool foreign = answer.version != kProtocolVersion;
  // A listener that could not read our greeting does not know who we are.
  const bool anonymous = answer.type == FrameType::kRefuse && answer.to == Incarnation{};
  if (!foreign && !anonymous && answer.to != core_.incarnation()) {
    ++core_.counters().control_frames_stale;
    return;
  }
  Status verdict;
  if (answer.type == FrameType::kRefuse) {
    verdict = {Code::kRefused, Printable(answer.reason)};
  } else if (foreign || answer.type == FrameType::kWelcome) {
    verdict = CheckGreeting(Greeting(FrameType::kHello), answer);
  } else {
    return;  // It overtook the welcome.
  }
  if (verdict.ok()) {
    ComeUp(answer);
    return;
  }
  NoteRefusal(verdict, answer.superseded != 0);
  Disconnect(verdict, LogLevel::kWarning);
}

void Peer::NoteRefusal(const Status& reason, bool superseded) {
  ++core_.counters().handshakes_refused;
  std::string& last = dialled_ ? last_refusal_ : core_.last_refusal_;
  if (std::exchange(last, reason.message()) == reason.message()) return;
  core_.reporter().Report(superseded ? LogLevel::kError : LogLevel::kWarning,
                          superseded ? Event::Kind::kSuperseded : Event::Kind::kRefused, name_, 0,
                          0, reason.message());
}

void Peer::ComeUp(const Frame& greeting) {
  const Incarnation before = std::exchange(incarnation_, greeting.from);
  const bool back = dialled_ ? before != Incarnation{} : std::erase(core_.lost_, incarnation_) > 0;
  state_ = State::kUp;
  last_heard_ = core_.now();
  last_refusal_.clear();
  // Often enough for the peer too, whose timeout may be shorter than ours.
  const Duration heartbeat = core_.settings().heartbeat;
  interval_ = std::clamp<Duration>(Duration(greeting.timeout_ns / 12), heartbeat / 1024, heartbeat);
  timer_.Set(core_.After(interval_));

  ++core_.counters().peers_connected;
  if (back) ++core_.counters().peers_back;
  const bool restarted = dialled_ && back && before != incarnation_;
  core_.reporter().Report(LogLevel::kInfo,
                          back ? Event::Kind::kPeerBack : Event::Kind::kPeerConnected, name_,
                          Number(incarnation_), 0, restarted ? "as a new process" : "");
  for (LaneKeeper& keeper : keepers_) keeper.OnPeerUp();
}

void Peer::OnLaneFrame(const Frame& frame) {
  if (frame.type == FrameType::kLaneClose) {
    Send({.type = FrameType::kLaneCloseAck, .lane = frame.lane, .drain = frame.drain});
  }
  if (const auto found = lanes_.find(frame.lane); found != lanes_.end()) {
    found->second->OnFrame(frame);
  } else if (frame.type == FrameType::kLaneOpen) {
    OnLaneOpen(frame);
  } else if (frame.type == FrameType::kLaneAccept) {
    // A late request was accepted after we had given it up. We never learnt its keys.
    Send({.type = FrameType::kLaneClose,
          .code = Code::kClosed,
          .lane = frame.lane,
          .drain = Drain::kQuiet});
  }
}

void Peer::OnLaneOpen(const Frame& open) {
  accepted_.RaiseFloor(Number(open.floor));
  const Status status = AcceptLane(open);
  if (status.ok()) {
    accepted_.Add(Number(open.lane));
    return;
  }
  if (status.code() == Code::kRefused) NoteRefusal(status, false);
  Send({.type = FrameType::kLaneRefuse,
        .code = status.code(),
        .reason = status.message(),
        .lane = open.lane});
}

Status Peer::AcceptLane(const Frame& open) {
  if (!accepted_.IsNew(Number(open.lane))) {
    ++core_.counters().lane_opens_stale;
    return {Code::kUnavailable, "that generation has ended"};
  }
  const auto service = core_.services_.find(open.service);
  if (service == core_.services_.end()) {
    return Failure(Code::kUnavailable, "the peer does not serve '{}'; check the service name",
                   Printable(open.service, kMaxServiceNameBytes));
  }
  const Result<Lane*> lane = core_.NewLane(this, service->second->NewSession());
  return lane.ok() ? (*lane)->Accept(open) : lane.status();
}

Generation Peer::OldestOpeningLane() const {
  const auto oldest =
      std::ranges::find_if(lanes_, [](const auto& entry) { return entry.second->opening(); });
  return oldest == lanes_.end() ? Generation{} : oldest->first;
}

void Peer::OnClosed(const Status& reason) {
  if (reason.code() == Code::kRefused) NoteRefusal(reason, false);
  Disconnect(reason, LogLevel::kWarning);
}

void Peer::Disconnect(const Status& reason, LogLevel level) {
  if (state_ == State::kResting || state_ == State::kGone) return;
  core_.control().Close(channel_);
  core_.channels_.erase(channel_);
  const bool was_up = up();
  state_ = dialled_ ? State::kResting : State::kGone;
  if (was_up) {
    --core_.counters().peers_connected;
    if (!unused() && !core_.closing_) {
      ++core_.counters().peers_lost;
      core_.reporter().Report(level, Event::Kind::kPeerLost, name_, Number(incarnation_), 0,
                              reason.message());
    }
    const Status lost = Failure(Code::kInterrupted, "the peer was lost: {}", reason.message());
    for (const auto& [name, lane] : std::exchange(lanes_, {})) lane->OnPeerLost(lost);
    core_.Settle();  // So that keepers hear the cause last.
    backoff_ = {};
  }
  if (dialled_) {
    Rest(reason);
    return;
  }
  if (was_up) core_.lost_.push_back(incarnation_);
  if (core_.lost_.size() > kRememberedLosses) core_.lost_.pop_front();
  FreeSoon();
}

void Peer::Restart(const Status& reason) {
  backoff_ = {};
  if (state_ == State::kResting) {
    Rest(reason);
  } else {
    Disconnect(reason, LogLevel::kInfo);
  }
}

void Peer::Rest(const Status& reason) {
  timer_.Set(core_.After(NextPause(backoff_, core_.settings().max_backoff, core_.random())));
  for (LaneKeeper& keeper : keepers_) keeper.OnPeerDown(reason);
}

void Peer::Leave() {
  if (state_ == State::kGone) return;
  if (up()) Send({.type = FrameType::kGoodbye});
  Disconnect({Code::kClosed, "the engine closed"}, LogLevel::kDebug);
  if (!dialled_) return;
  FL_CHECK(keepers_.empty());
  state_ = State::kGone;
  core_.dialled_.erase(name_);
  FreeSoon();
}

void Peer::FreeSoon() {
  timer_.Cancel();
  core_.closed_peers_.push_back(id_);
  core_.free_timer_.Defer();
}

LinkOptions Peer::link_options() const {
  return {.dials = dialled_,
          .local_host = local_host_,
          .remote_address = dialled_ ? name_ : std::string_view(),
          // It outlasts a connection: the address that we dial, or the process that dials us.
          .peer = dialled_ ? id_.Pack() : Number(incarnation_)};
}

void Peer::AddKeeper(LaneKeeper& keeper) { keepers_.PushBack(keeper); }

void Peer::RemoveKeeper(LaneKeeper& keeper) {
  keepers_.Remove(keeper);
  if (unused()) timer_.Set(core_.now());
}

void Peer::RemoveLane(Generation name) {
  lanes_.erase(name);
  if (unused()) timer_.Set(core_.now());
}

}  // namespace fenceline::internal
