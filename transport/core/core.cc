#include "transport/core/core.h"

#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"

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

Core::Core(const EngineOptions& options, Settings settings, std::unique_ptr<Device> device,
           std::unique_ptr<ControlPlane> control, uint64_t seed, TimePoint now)
    : settings_(std::move(settings)),
      device_(std::move(device)),
      control_(std::move(control)),
      limits_(device_->limits()),
      random_(seed),
      incarnation_{random_.Next() | 1},  // Zero means "not known yet".
      epoch_(settings_.first_epoch),
      now_(now),
      last_pump_(now),
      reporter_(options, settings_.log_level, tasks_, reports_, counters_) {}

// Whatever still has a grant could not be fenced; see Release().
Core::~Core() {
  for (auto& entry : regions_) {
    if (!entry.second.grants.empty()) entry.second.disposed.Leak();
  }
}

// The control plane comes first and timers last. After this process was paused, that reads the
// heartbeats which came meanwhile before it judges their senders silent.
size_t Core::Pump(TimePoint now, bool sweep) {
  now_ = last_pump_ = now;
  Uncork();
  if (sweep) control_->Poll(now, *this);
  size_t work = std::exchange(control_events_, 0);
  const std::span<const DeviceEvent> events = device_->Poll(now, sweep);
  for (const DeviceEvent& event : events) {
    const bool completes = event.kind == DeviceEvent::Kind::kCompleted && public_links_.empty();
    completes ? Complete(event) : Route(event);
  }
  work += events.size();
  if (timers_.next() <= now) work += timers_.Expire(now);
  // After the timers, which withdraw the work that is past its deadline.
  if (!blocked_.empty()) work += RetryBlockedLanes();
  if (!dead_lanes_.empty() || !dead_peers_.empty()) Bury();
  return work;
}

Duration Core::Arm(Waits& descriptors) {
  if (!dead_lanes_.empty() || !dead_peers_.empty() || !corked_.empty()) return {};
  Duration sleep = std::min({Until(now_, timers_.next()), control_->Arm(now_, descriptors),
                             device_->Arm(now_, descriptors)});
  for (Lane* lane = blocked_.front(); lane != nullptr; lane = blocked_.Next(*lane)) {
    sleep = std::min(sleep, std::clamp(lane->blocked_for() / 2, kShortestNap, kLongestNap));
  }
  return sleep;
}

[[gnu::always_inline]] inline void Core::Complete(const DeviceEvent& event) {
  const Posted posted = posted_.Take(PostedId::Unpack(event.id));
  posted.lane->OnCompleted(*posted.op, event, now_);
}

void Core::Route(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  if ((!public_links_.empty() || !public_grants_.empty()) && RoutePublic(event)) return;
  switch (event.kind) {
    case Kind::kCompleted: Complete(event); return;
    case Kind::kReceived:
      if (event.message.size() < DataHeader::kBytes) {
        ++counters_.messages_bad;
      } else if (Lane* lane = Admit(event.message.data())) {
        lane->OnMessage(event.message.subspan(DataHeader::kBytes));
      }
      return;
    case Kind::kWritten:
      if (Lane* lane = OpenLaneAt(event.notice >> kNoticeTagBits)) {
        lane->OnWritten(event.notice & ((1U << kNoticeTagBits) - 1));
      } else {
        ++counters_.stale_generation;
      }
      return;
    case Kind::kRevoked: OnRevoked(event.grant); return;
    case Kind::kLinkClosed:
      if (auto entry = links_.extract(event.link)) entry.mapped()->OnFenceEvent();
      return;
    case Kind::kLinkUp:
    case Kind::kLinkDown:
    case Kind::kLinkExpiring:
      if (Lane* lane = Lookup(links_, event.link)) lane->OnLinkEvent(event);
      return;
  }
}

bool Core::RoutePublic(const DeviceEvent& event) {
  const bool is_revoked = event.kind == DeviceEvent::Kind::kRevoked;
  PublicUser* user =
      is_revoked ? Lookup(public_grants_, event.grant) : Lookup(public_links_, event.link);
  if (user == nullptr) return false;
  if (is_revoked) public_grants_.erase(event.grant);
  if (event.kind == DeviceEvent::Kind::kLinkClosed) public_links_.erase(event.link);
  user->OnEvent(event);
  return true;
}

Result<OpenedLink> Core::OpenPublicLink(const LinkOptions& options, PublicUser& user) {
  Result<OpenedLink> link = device_->OpenLink(options);
  if (link.ok()) public_links_[link->id] = &user;
  return link;
}

Result<Granted> Core::GrantPublicly(LinkId link, const Segment& range, Rights rights) {
  Result<Granted> granted = device_->Grant(link, range.region, {range.data, range.bytes}, rights);
  if (granted.ok()) public_grants_[granted->id] = public_links_.at(link);
  return granted;
}

void Core::OnRevoked(GrantId grant) {
  const auto entry = grants_.extract(grant);
  if (!entry) return;
  const auto region = regions_.find(entry.mapped().region);
  if (region != regions_.end()) {
    region->second.grants.erase(grant);
    if (region->second.grants.empty() && !region->second.disposed.bytes().empty())
      Deregister(region->first);
  }
  entry.mapped().lane->OnRevoked(grant);
}

Lane* Core::OpenLaneAt(uint32_t index) {
  const std::unique_ptr<Lane>* lane = lanes_.Find(lanes_.KeyAt(index));
  return lane != nullptr && (*lane)->takes_arrivals() ? lane->get() : nullptr;
}

Lane* Core::Admit(const std::byte* header) {
  const DataHeader names = DataHeader::LoadFrom(header);
  if (names.incarnation != incarnation_) {
    ++counters_.stale_incarnation;
    return nullptr;
  }
  if (names.epoch != epoch_) {
    ++counters_.stale_epoch;
    return nullptr;
  }
  Lane* lane = OpenLaneAt(names.lane.index);
  if (lane == nullptr || lane->generation() != names.lane.generation) {
    ++counters_.stale_generation;
    return nullptr;
  }
  return lane;
}

size_t Core::RetryBlockedLanes() {
  const uint64_t before = counters_.operations_posted;
  for (size_t left = blocked_.size(); left > 0 && !blocked_.empty(); --left) {
    blocked_.PopFront()->RetryPosting();
  }
  return counters_.operations_posted - before;
}

void Core::Bury() {
  for (const LaneId id : dead_lanes_) lanes_.Take(id);
  dead_lanes_.clear();
  for (const PeerId id : dead_peers_) peers_.Take(id);
  dead_peers_.clear();
  counters_.lanes_open = lanes_.size();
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

Peer& Core::DialledPeer(const std::string& address) {
  Peer*& peer = dialled_[address];
  if (peer == nullptr) {
    const PeerId id = peers_.Insert(nullptr);
    peers_[id] = std::make_unique<Peer>(*this, id, address);
    peer = peers_[id].get();
  }
  return *peer;
}

Result<Lane*> Core::NewLane(Peer& peer, std::shared_ptr<LaneUser> user) {
  if (closing_) return Status(Code::kUnavailable, "the engine is closing");
  if (lanes_.size() >= kMaxLanes) {
    return Failure(Code::kUnavailable, "the engine has {} lanes, its limit; use more engines",
                   kMaxLanes);
  }
  const LaneId id = lanes_.Insert(nullptr);
  lanes_[id] =
      std::make_unique<Lane>(*this, id, Generation{++last_generation_}, peer, std::move(user));
  counters_.lanes_open = lanes_.size();
  return lanes_[id].get();
}

Status Core::AddService(const std::string& name, Service& service) {
  if (Status status = CheckServiceName(name); !status.ok()) return status;
  Service*& holder = services_[name];
  if (holder == nullptr || holder->GiveWay()) {
    holder = &service;
    return {};
  }
  return Failure(Code::kInvalidArgument,
                 "this engine already serves '{}'; give each server its own service name",
                 Printable(name));
}

Result<RegionId> Core::Register(const MemoryRange& memory) {
  Result<RegionId> region = device_->Register(memory);
  if (!region.ok()) return region;
  counters_.registered_bytes += memory.bytes.size();
  regions_[*region].bytes = memory.bytes;
  return region;
}

void Core::Deregister(RegionId region) {
  const auto entry = regions_.extract(region);
  counters_.registered_bytes -= entry.mapped().bytes.size();
  if (device_ != nullptr) device_->Deregister(region);
}

void Core::Dispose(RegionId region, Pages pages) {
  regions_.at(region).disposed = std::move(pages);
  granted(region) ? Ungrant(region) : Deregister(region);
}

void Core::Ungrant(RegionId region) {
  for (const GrantId grant : regions_.at(region).grants) grants_.at(grant).lane->Ungrant(grant);
}

Status Core::AdvanceEpoch(Epoch epoch) {
  if (epoch < epoch_) {
    return Failure(Code::kInvalidArgument,
                   "epoch {} is older than the current epoch {}; epochs only rise", Number(epoch),
                   Number(epoch_));
  }
  if (epoch == epoch_) return {};
  const Status reason = Failure(Code::kInterrupted, "this side moved to epoch {}", Number(epoch));
  for (const PeerId id : peers_.Keys()) peers_[id]->Restart(reason);
  epoch_ = epoch;
  return {};
}

void Core::CloseLanes() {
  closing_ = true;
  for (const LaneId id : lanes_.Keys()) lanes_[id]->Close();
}

void Core::Release() {
  for (const PeerId id : peers_.Keys()) peers_[id]->Leave();
  Bury();
  control_.reset();
  if (fenced()) {
    device_.reset();
    return;
  }
  // Freeing memory that a peer can still reach would break the second promise, so it stays.
  reporter_.Log(LogLevel::kError,
                "closing with {} lanes that the device could not fence, because a peer is stopped "
                "inside it. Their slots are leaked",
                lanes_.size());
  // NOLINTBEGIN(bugprone-unused-return-value)
  static_cast<void>(device_.release());
  for (const LaneId id : lanes_.Keys()) static_cast<void>(lanes_[id].release());
  // NOLINTEND(bugprone-unused-return-value)
}

}  // namespace fenceline::internal
