#include "transport/core/core.h"

#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/lane_keeper.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

// A device gives no sign when it can take work again, so a blocked lane naps, longer as time
// passes.
constexpr Duration kShortestNap = 20us;
constexpr Duration kLongestNap = 5ms;

template <typename Map, typename Key>
typename Map::mapped_type Lookup(const Map& map, const Key& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : found->second;
}

}  // namespace

Status CheckServiceName(std::string_view name) {
  if (!name.empty() && name.size() <= kMaxServiceNameBytes) return {};
  return Failure(Code::kInvalidArgument, "the service name has {} bytes; give it 1 to {}",
                 name.size(), kMaxServiceNameBytes);
}

void Counted::FreeSoon() {
  if (std::exchange(awaits_freeing_, true)) return;
  core_.unreferenced_.push_back(this);
  core_.free_timer_.Defer();
}

Core::Core(Settings settings, Consumer& reports, std::unique_ptr<Device> device,
           std::unique_ptr<ControlPlane> control, uint64_t seed, TimePoint now)
    : settings_(std::move(settings)),
      device_(std::move(device)),
      control_(std::move(control)),
      limits_(device_->limits()),
      random_(seed),
      incarnation_{random_.Next() | 1},  // Zero means "not known yet".
      epoch_(settings_.first_epoch),
      now_(now),
      pump_due_(After(settings_.peer_timeout / 2)),
      ledger_(settings_.max_peer_metrics, limits_.rails()),
      reporter_(*this, reports),
      free_timer_(timers_, [this] { FreeClosed(); }),
      hurry_timer_(timers_, [this] { HurryExpiringLanes(); }) {}

Core::~Core() { FreeClosed(); }

size_t Core::Sweep() {
  if (loop_stalled()) last_stall_ = now_;
  pump_due_ = After(settings_.peer_timeout / 2);
  control_->Poll(now_, *this);
  Settle();
  return std::exchange(control_events_, 0) - std::exchange(heartbeats_, 0);
}

Duration Core::Arm(Waits& descriptors) {
  if (!corked_.empty()) return {};
  Duration sleep = std::min({Until(now_, timers_.next()), control_->Arm(now_, descriptors),
                             device_->Arm(now_, descriptors)});
  for (const Lane& lane : blocked_) {
    sleep = std::min({sleep, std::max(lane.blocked_for() / 2, kShortestNap),
                      settings_.drain_timeout / 4, kLongestNap});
  }
  return sleep;
}

[[gnu::noinline]] void Core::Route(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  switch (event.kind) {
    case Kind::kWritten:
      if (Lane* lane = OpenLaneAt(event.immediate >> kImmediateTagBits)) {
        lane->OnWritten(event.immediate & ((1U << kImmediateTagBits) - 1));
      } else {
        ++counters_.stale_generation;
      }
      return;
    case Kind::kMoved: return;
    case Kind::kRegistered: regions_.at(event.region)->OnRegistered(*event.result); return;
    case Kind::kDeregistered: regions_.at(event.region)->OnDeregistered(); return;
    case Kind::kKeyExpiring: {
      Grant& grant = *grants_.at(event.grant);
      return grant.lane.OnKeyExpiring(grant);
    }
    case Kind::kGranted:
    case Kind::kRevoked: {
      Grant& grant = *grants_.at(event.grant);
      event.kind == Kind::kGranted ? grant.lane.OnGranted(grant, *event.result)
                                   : grant.lane.OnRevoked(grant);
      return;
    }
    default:
      if (Lane* lane = Lookup(links_, event.link)) lane->OnLinkEvent(event);
  }
}

// After the timers that withdraw work which is past its deadline, and before those that start new
// work. A lane that has had some of the device's room goes behind those that have had none.
[[gnu::noinline]] size_t Core::RetryBlockedLanes() {
  const size_t expired = timers_.ExpireTimed(now_);
  const uint64_t before = counters_.operations_posted;
  List<Lane> served;
  for (size_t left = blocked_.size(); left > 0 && !blocked_.empty(); --left) {
    const uint64_t posted = counters_.operations_posted;
    Lane& lane = *blocked_.PopFront();
    lane.RetryPosting();
    if (!lane.linked() || counters_.operations_posted == posted) continue;
    blocked_.Remove(lane);
    served.PushBack(lane);
  }
  blocked_.Append(served);
  Settle();
  return expired - std::exchange(heartbeats_, 0) + counters_.operations_posted - before;
}

[[gnu::noinline]] size_t Core::ExpireTimers() {
  const size_t expired = timers_.Expire(now_);
  return expired - std::exchange(heartbeats_, 0);
}

void Core::HurryExpiringLanes() {
  for (const LaneId id : lanes_.Keys()) lanes_[id]->HurryIfExpiring();
}

void Core::FreeClosed() {
  for (const LaneId id : std::exchange(closed_lanes_, {})) lanes_.Take(id);
  for (const PeerId id : std::exchange(closed_peers_, {})) peers_.Take(id);
  counters_.lanes_open = lanes_.size();
  while (!unreferenced_.empty()) {
    Counted* object = unreferenced_.back();
    unreferenced_.pop_back();
    object->awaits_freeing_ = false;
    if (object->references_ == 0) delete object;
  }
}

void Core::OnDialling(ChannelId channel, DialStep step, std::string_view subject) {
  ++control_events_;
  if (Peer* peer = Lookup(channels_, channel)) peer->OnDialling(step, subject);
}

void Core::OnBusy(ChannelId channel) {
  if (Peer* peer = Lookup(channels_, channel)) peer->OnBusy();
}

void Core::OnDialled(ChannelId channel, const ControlPlane::Ends& ends) {
  ++control_events_;
  if (Peer* peer = Lookup(channels_, channel)) peer->OnDialled(ends);
}

void Core::OnAccepted(ChannelId channel, const ControlPlane::Ends& ends) {
  ++control_events_;
  if (closing_) {
    control_->Close(channel);
    return;
  }
  const PeerId id = peers_.Insert(nullptr);
  peers_[id] = std::make_unique<Peer>(*this, id, channel, ends);
}

void Core::OnFrame(ChannelId channel, std::string_view frame) {
  ++control_events_;
  if (Peer* peer = Lookup(channels_, channel)) peer->OnFrame(frame);
  Settle();
}

void Core::OnClosed(ChannelId channel, const Status& reason) {
  ++control_events_;
  if (Peer* peer = Lookup(channels_, channel)) peer->OnClosed(reason);
}

void Core::OnStranger(std::string_view remote, const Status& reason) {
  if (reason.code() != Code::kRefused) {
    ++counters_.control_frames_bad;
    reporter_.Log(LogLevel::kInfo, "{}: turned away: {}", remote, reason.message());
    return;
  }
  ++counters_.handshakes_refused;
  if (std::exchange(last_refusal_, reason.message()) != reason.message()) {
    reporter_.Report(LogLevel::kWarning, Event::Kind::kRefused, remote, 0, 0, reason.message());
  }
}

bool Core::OnLinkSocket(Descriptor& socket, std::string_view token) {
  ++control_events_;
  return device_->AdoptSocket(socket, token);
}

Peer& Core::DialledPeer(const std::string& address) {
  Peer*& peer = dialled_[address];
  if (peer == nullptr) {
    const PeerId id = peers_.Insert(nullptr);
    peers_[id] = std::make_unique<Peer>(*this, id, address);
    peer = peers_[id].get();
  }
  return *peer;
}

Result<Lane*> Core::NewLane(Peer* peer, Session& session) {
  if (closing_) return Status(Code::kUnavailable, "the engine is closing");
  if (lanes_.size() >= kMaxLanes) {
    return Failure(Code::kUnavailable, "the engine has {} lanes, its limit; use more engines",
                   kMaxLanes);
  }
  const LaneId id = lanes_.Insert(nullptr);
  lanes_[id] = std::make_unique<Lane>(*this, id, Generation{++last_generation_}, peer, session);
  counters_.lanes_open = lanes_.size();
  return lanes_[id].get();
}

Status Core::AddService(const std::string& name, Service& service) {
  if (Status status = CheckServiceName(name); !status.ok()) return status;
  Service*& holder = services_[name];
  if (holder == nullptr || holder->GiveWay(service)) {
    holder = &service;
    return {};
  }
  return Failure(Code::kInvalidArgument,
                 "this engine already serves '{}'; give each server its own service name",
                 Printable(name));
}

void Core::RemoveService(const std::string& name, const Service& service) {
  if (Lookup(services_, name) == &service) services_.erase(name);
}

Status Core::OpenPublicLane(Session& session, uint64_t public_key, std::string_view target) {
  const Result<Lane*> lane = NewLane(nullptr, session);
  if (lane.ok()) (*lane)->OpenPublicly(public_key, target);
  return lane.status();
}

Status Core::AdvanceEpoch(Epoch epoch) {
  if (epoch < epoch_) {
    return Failure(Code::kInvalidArgument,
                   "epoch {} is older than the current epoch {}; epochs only rise", Number(epoch),
                   Number(epoch_));
  }
  if (epoch == epoch_) return {};
  epoch_ = epoch;
  for (const PeerId id : peers_.Keys()) peers_[id]->OnNewEpoch();
  return {};
}

PeerStatus Core::StatusOf(std::string_view address) const {
  const Peer* peer = Lookup(dialled_, address);
  return peer != nullptr ? peer->status() : PeerStatus();
}

std::optional<TimePoint> Core::LastHeldUp(Incarnation peer) const {
  std::optional<TimePoint> last;
  for (const auto& [channel, other] : channels_) {
    if (!other->connected() || other->incarnation() != peer) continue;
    last = std::max({last.value_or(last_stall_), other->last_held_up()});
  }
  return last;
}

std::vector<Incarnation> Core::ConnectedPeers() const {
  std::vector<Incarnation> connected;
  for (const auto& [channel, peer] : channels_) {
    if (peer->connected()) connected.push_back(peer->incarnation());
  }
  return connected;
}

size_t Core::keepers_without_lane() const {
  size_t count = 0;
  for (const auto& [address, peer] : dialled_) {
    for (const LaneKeeper& keeper : peer->keepers()) count += keeper.has_ready_lane() ? 0 : 1;
  }
  return count;
}

void Core::StopKeepingAlive() {
  for (const auto& [channel, peer] : channels_) peer->StopKeepingAlive();
}

void Core::ShutDownMachines() {
  while (!machines_.empty()) machines_.front()->Shutdown();
}

void Core::CloseLanes() {
  closing_ = true;
  for (const LaneId id : lanes_.Keys()) {
    lanes_[id]->Close();
    lanes_[id]->DrainWithin(settings_.drain_timeout);
  }
}

bool Core::acquiring() const {
  using std::ranges::any_of;
  return any_of(regions_, [](const auto& entry) { return entry.second->registering(); }) ||
         any_of(links_, [](const auto& entry) { return entry.second->opens_link(); }) ||
         any_of(grants_,
                [](auto& entry) { return entry.second->state == Grant::State::kGranting; });
}

void Core::Release() {
  for (const PeerId id : peers_.Keys()) peers_[id]->Leave();
  Settle();
  control_.reset();
  if (!fenced()) {
    // Freeing memory that a peer can still reach would break the second promise, so it stays.
    reporter_.Log(LogLevel::kError,
                  "closing with {} lanes that the device could not fence, because a peer is "
                  "stopped inside it. Their slots are leaked",
                  lanes_.size());
    // NOLINTBEGIN(bugprone-unused-return-value)
    static_cast<void>(device_.release());
    for (const LaneId id : lanes_.Keys()) static_cast<void>(lanes_[id].release());
    // NOLINTEND(bugprone-unused-return-value)
    for (const auto& entry : regions_) entry.second->Ref();
  }
  device_.reset();
  while (!regions_.empty()) regions_.begin()->second->OnDeregistered();
}

}  // namespace fenceline::internal
