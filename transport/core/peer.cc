// A control connection and its greeting. peer_liveness.cc has its heartbeats.
#include "transport/core/peer.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/core.h"
#include "transport/core/lane_keeper.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

constexpr size_t kRememberedLosses = 4096;
constexpr int kTimeoutsOfTrouble = 20;
// Members move to a new epoch one by one. One that has not followed after this long never will.
constexpr int kTimeoutsToFollow = 10;
constexpr int kTimeoutsToRestart = 100;
constexpr Duration kPausePerPeer = 1ms;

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
      account_(core.ledger_.Open(name_)),
      state_(State::kResting),
      timer_(core.timers(), [this] { OnTimer(); }),
      heartbeat_(core.settings().heartbeat) {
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
      last_heard_(core.now()),
      heartbeat_(core.settings().heartbeat) {
  core.channels_[channel] = this;
  core.control().KeepAlive(channel, heartbeat_);
  timer_.Set(core.After(heartbeat_));
}

void Peer::OnTimer() {
  if (unused()) return Leave();
  if (state_ == State::kResting) Dial();
  const TimePoint give_up = SilentAt();
  if (core_.now() >= give_up) return OnSilence();
  TimePoint next = kNever;
  if (state_ == State::kGreeting && dialled_) {
    next = RepeatHello();
  } else if (state_ != State::kDialling) {
    next = SendHeartbeat();
  }
  timer_.Set(std::min(next, give_up));
}

void Peer::Dial() {
  state_ = State::kDialling;
  step_ = DialStep::kConnection;
  subject_ = name_;
  their_epoch_ = {};
  last_heard_ = core_.now();
  channel_ = core_.control().Dial(name_);
  core_.channels_[channel_] = this;
}

// Each step has the whole timeout. What an earlier dial has seen says more than this one's start.
void Peer::OnDialling(DialStep step, std::string_view subject) {
  step_ = step;
  subject_ = subject;
  last_heard_ = core_.now();
  timer_.Set(SilentAt());
  if (!has_failed_ || (step == DialStep::kProof && health_ == Health::kDown)) {
    SetOutage(Health::kConnecting, {Code::kUnavailable, DescribeStep()});
  }
}

void Peer::OnDialled(const ControlPlane::Ends& ends) {
  state_ = State::kGreeting;
  local_host_ = ends.local_host;
  reached_ = ends.reached;
  last_heard_ = core_.now();
  if (!has_failed_) SetOutage(Health::kConnecting, {Code::kUnavailable, DescribeStep()});
  resend_after_ = kFirstResend;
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
  if (was_up_ && frame.to == Incarnation{} && frame.type != FrameType::kHello)
    frame.to = incarnation_;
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
  // Frames may be late, so one that names an older epoch than we have seen says nothing.
  if (was_up_ && !foreign && frame->from == incarnation_) {
    if (frame->epoch < their_epoch_) return void(++core_.counters().control_frames_stale);
    their_epoch_ = frame->epoch;
    if (up() && their_epoch_ > core_.epoch()) {
      GreetAgain(Failure(Code::kInterrupted, "the peer moved to epoch {}", Number(their_epoch_)));
    }
  }
  const bool is_ours = was_up_ && frame->from == incarnation_ && frame->to == core_.incarnation();
  // A sign of life needs no common epoch, and may be the last before the peer's loop gets busy.
  if (is_ours || (dialled_ && !up() && !foreign && frame->type == FrameType::kHeartbeat)) Heard();
  if (!dialled_ && (foreign || frame->type == FrameType::kHello)) {
    OnHello(*frame);
  } else if (is_ours && frame->type == FrameType::kGoodbye) {
    Disconnect({Code::kUnavailable, "it left"}, LogLevel::kInfo);
  } else if (state_ == State::kGreeting) {
    if (dialled_) OnGreetingAnswered(*frame);
  } else if (!is_ours || frame->epoch != core_.epoch()) {
    ++core_.counters().control_frames_stale;
  } else {
    if (frame->type == FrameType::kHeartbeat) OnHeartbeat(*frame);
    if (frame->type >= FrameType::kLaneOpen) OnLaneFrame(*frame);
  }
}

// The connection stays, so nobody is lost, and the other side's loop need not be driven to keep it.
void Peer::GreetAgain(const Status& reason) {
  state_ = State::kGreeting;
  awaits_epoch_until_ = core_.After(core_.settings().peer_timeout * kTimeoutsToFollow);
  --core_.counters().peers_connected;
  EndLanes(reason, Ending::kDisplaced);
  SetOutage(Health::kConnecting, {Code::kUnavailable, reason.message()});
  resend_after_ = kFirstResend;
  timer_.Set(core_.now());
}

// The other side hears of it before the fences can fail its work. What was refused may be welcome
// now, so nothing waits for its next try.
void Peer::OnNewEpoch() {
  backoff_ = {};
  if (state_ == State::kGone || state_ == State::kDialling) return;
  if (state_ != State::kResting) Send({.type = FrameType::kHeartbeat});
  const Status reason =
      Failure(Code::kInterrupted, "this side moved to epoch {}", Number(core_.epoch()));
  if (up()) return GreetAgain(reason);
  if (health_ == Health::kRefused) {
    SetOutage(Health::kConnecting, {Code::kUnavailable, reason.message()});
  }
  resend_after_ = kFirstResend;
  timer_.Set(core_.now());
}

// After a refusal the dialler hangs up. If we did, the refusal could be lost on the way.
void Peer::OnHello(const Frame& hello) {
  const Frame welcome = Greeting(FrameType::kWelcome);
  if (!up()) {
    const Status verdict = CheckGreeting(hello, welcome);
    if (!verdict.ok()) {
      Behind behind = Behind::kNeither;
      if (hello.deployment == welcome.deployment && hello.epoch != welcome.epoch) {
        behind = hello.epoch < welcome.epoch ? Behind::kDialler : Behind::kListener;
        Heard();
      }
      NoteRefusal(verdict, behind == Behind::kListener);
      Send({.type = FrameType::kRefuse,
            .to = hello.from,
            .behind = behind,
            .reason = verdict.message()});
      return;
    }
    ComeUp(hello);
  }
  Send(welcome);
}

void Peer::OnGreetingAnswered(const Frame& answer) {
  const bool foreign = answer.version != kProtocolVersion;
  if (!foreign && answer.type == FrameType::kHeartbeat) {
    // The listener may have caught up.
    const bool is_news = answer.epoch == core_.epoch() && health_ == Health::kRefused;
    if (is_news) timer_.Set(core_.now());
    return;
  }
  // A listener that could not read our greeting does not know who we are.
  const bool anonymous = answer.type == FrameType::kRefuse && answer.to == Incarnation{};
  const bool differs = answer.epoch != core_.epoch();
  const bool is_outdated =
      answer.type == FrameType::kWelcome ? differs : answer.behind != Behind::kNeither && !differs;
  if (!foreign && ((!anonymous && answer.to != core_.incarnation()) || is_outdated)) {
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
  if (verdict.ok()) return ComeUp(answer);
  NoteRefusal(verdict, answer.behind == Behind::kDialler);
  if (answer.behind == Behind::kNeither) {
    return Disconnect(verdict, LogLevel::kWarning, Health::kRefused);
  }
  Heard();
  if (health_ != Health::kRefused) refused_since_ = core_.now();
  SetOutage(Health::kRefused, verdict);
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
  state_ = State::kUp;
  up_since_ = core_.now();
  awaits_epoch_until_ = std::min(awaits_epoch_until_, core_.now());
  their_epoch_ = greeting.epoch;
  has_failed_ = false;
  outage_ = {};
  last_refusal_.clear();
  Heard();
  // Often enough for the peer too, whose timeout may be shorter than ours.
  const Duration ours = core_.settings().heartbeat;
  heartbeat_ = std::clamp<Duration>(Duration(greeting.timeout_ns / kHeartbeatsPerTimeout),
                                    ours / 1024, ours);
  core_.control().KeepAlive(channel_, heartbeat_);
  timer_.Set(core_.After(heartbeat_));

  ++core_.counters().peers_connected;
  if (!std::exchange(was_up_, true)) {
    if (!dialled_) account_ = core_.ledger_.Open(name_, incarnation_);
    const bool back =
        dialled_ ? before != Incarnation{} : std::erase(core_.lost_, incarnation_) > 0;
    if (back) ++core_.counters().peers_back;
    const bool restarted = dialled_ && back && before != incarnation_;
    core_.reporter().Report(LogLevel::kInfo,
                            back ? Event::Kind::kPeerBack : Event::Kind::kPeerConnected, name_,
                            Number(incarnation_), 0, restarted ? "as a new process" : "");
  }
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
    Send({.type = FrameType::kLaneClose, .lane = frame.lane, .drain = Drain::kQuiet});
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
    return Failure(Code::kClosed, "the peer does not serve '{}'; check the service name",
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

// A connection that was up and has ended says little: the next dial tells whether the peer lives.
void Peer::OnClosed(const Status& reason) {
  const int error = reason.vendor_code();
  const bool is_our_lack = error == EMFILE || error == ENFILE || error == ENOMEM || error == EAGAIN;
  Health health = was_up_ || health_ == Health::kRefused ? Health::kConnecting : health_;
  if (state_ == State::kDialling && step_ < DialStep::kProof && !is_our_lack)
    health = Health::kDown;
  if (reason.code() == Code::kRefused) {
    NoteRefusal(reason, false);
    health = Health::kRefused;
  }
  Disconnect(reason, LogLevel::kWarning, health);
}

void Peer::Disconnect(const Status& reason, LogLevel level, Health health) {
  if (state_ == State::kResting || state_ == State::kGone) return;
  core_.control().Close(channel_);
  core_.channels_.erase(channel_);
  if (up()) --core_.counters().peers_connected;
  const bool was_up = std::exchange(was_up_, false);
  state_ = dialled_ ? State::kResting : State::kGone;
  is_busy_ = false;
  if (!std::exchange(has_failed_, true)) failed_at_ = core_.now();
  if (was_up) {
    if (!unused() && !core_.closing_) {
      ++core_.counters().peers_lost;
      core_.reporter().Report(level, Event::Kind::kPeerLost, name_, Number(incarnation_), 0,
                              reason.message());
    }
    if (health == Health::kDown) NoteTrouble();
    EndLanes(Failure(Code::kInterrupted, "the peer was lost: {}", reason.message()),
             Ending::kBroken);
    if (core_.now() - up_since_ >= core_.settings().max_backoff) backoff_ = {};
  }
  if (dialled_) {
    const Duration longest = LongestPause(reason);
    backoff_ = std::min(backoff_, longest);
    timer_.Set(core_.After(NextPause(backoff_, longest, core_.random())));
    return SetOutage(health, reason);
  }
  if (was_up) core_.lost_.push_back(incarnation_);
  if (core_.lost_.size() > kRememberedLosses) core_.lost_.pop_front();
  FreeSoon();
}

// A machine that refuses is up, so its server is likely to be back soon, and asking costs it next
// to nothing. The more peers we have, the less often each is asked.
Duration Peer::LongestPause(const Status& reason) const {
  const Settings& settings = core_.settings();
  const bool may_restart = reason.vendor_code() == ECONNREFUSED &&
                           core_.now() - failed_at_ < settings.peer_timeout * kTimeoutsToRestart;
  if (!may_restart) return settings.max_backoff;
  return std::clamp<Duration>(kPausePerPeer * core_.dialled_.size(), settings.max_backoff / 12,
                              settings.max_backoff);
}

void Peer::EndLanes(const Status& reason, Ending ending) {
  for (const auto& [name, lane] : std::exchange(lanes_, {})) lane->OnPeerLost(reason, ending);
  core_.Settle();  // So that keepers hear the cause last.
}

void Peer::SetOutage(Health health, const Status& reason) {
  const bool is_absent = health == Health::kDown || health == Health::kRefused;
  const bool is_for_good =
      health == Health::kRefused &&
      (state_ == State::kResting ||
       core_.now() - refused_since_ >= core_.settings().peer_timeout * kTimeoutsToFollow);
  health_ = health;
  outage_ = {.reason = reason,
             .fails_work = is_for_good || (is_absent && core_.settings().fail_fast),
             .ends_handover = !was_up_};
  for (LaneKeeper& keeper : keepers_) keeper.OnPeerDown();
}

PeerStatus Peer::status() const {
  const Health health = up() ? Health::kUp : health_;
  const bool is_busy = is_busy_ && health != Health::kRefused;
  return {.state = is_busy ? Health::kBusy : health,
          .incarnation = Number(incarnation_),
          .detail = (is_busy ? PeerIsBusy() : outage_.reason).message(),
          .vendor_code = is_busy ? 0 : outage_.reason.vendor_code()};
}

TimePoint Peer::last_held_up() const {
  return std::max(last_busy(), std::min(awaits_epoch_until_, core_.now()));
}

void Peer::NoteTrouble() {
  troubled_until_ = core_.After(core_.settings().peer_timeout * kTimeoutsOfTrouble);
}

Duration Peer::patience() const {
  const bool is_recent = core_.now() - patience_grew_at_ < patience_ * kLimitsUntilTrusted;
  return is_recent ? patience_ : core_.settings().stall_timeout;
}

void Peer::OnOutOfPatience() {
  const Duration least = core_.settings().stall_timeout;
  // Its lanes run out together.
  if (patience() > least && core_.now() - patience_grew_at_ < patience_) return;
  patience_ = std::min(patience() * 2, least * (1 << kMostStallDoublings));
  patience_grew_at_ = core_.now();
}

void Peer::Leave() {
  if (state_ == State::kGone) return;
  if (was_up_) Send({.type = FrameType::kGoodbye});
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
          .remote_address = reached_,
          // It outlasts a connection: the address that we dial, or the process that dials us.
          .peer = dialled_ ? id_.Pack() : Number(incarnation_),
          .troubled = core_.now() < troubled_until_,
          .longest_close = core_.settings().peer_timeout};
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
