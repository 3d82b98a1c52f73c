// One engine's protocol: its peers and lanes, and the routing of events to them.
//
// It is a state machine that is handed the time. It takes no lock, reads no clock, calls no user
// code and iterates in no hash or pointer order, so the simulator can replay it from a seed.
#pragma once

#include <fenceline/engine.h>

#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "transport/base/random.h"
#include "transport/core/control_plane.h"
#include "transport/core/counters.h"
#include "transport/core/lane.h"
#include "transport/core/peer.h"
#include "transport/core/reporter.h"
#include "transport/core/settings.h"
#include "transport/core/statistics.h"

namespace fenceline::internal {

// The accepting side of a transport.
class Service {
 public:
  // For a lane that a peer wants to open. Its Open() may still refuse.
  virtual Session& NewSession() = 0;
  // Another wants its name. If it agrees, it is removed.
  virtual bool GiveWay(Service& /*successor*/) { return false; }

 protected:
  ~Service() = default;
};

// It holds small sends back while more are about to come, so that they can share a message.
class Corked : public ListNode<Corked> {
 public:
  // It leaves the list.
  virtual void Uncork() = 0;

 protected:
  ~Corked() = default;
};

inline constexpr size_t kMaxServiceNameBytes = 255;
Status CheckServiceName(std::string_view name);

class Core final : private ControlPlane::Sink {
 public:
  // `reports` gets the reporter's log lines and events.
  Core(Settings settings, Consumer& reports, std::unique_ptr<Device> device,
       std::unique_ptr<ControlPlane> control, uint64_t seed, TimePoint now);
  ~Core();

  // For the runtime.

  // Handles what has happened, and returns how much that was. `sweep` also reads the slow sources:
  // the control plane and connection events. That must be done far more often than peers time out.
  size_t Pump(TimePoint now, bool sweep);
  // Ends each call into a machine: delivers the news that the call has caused.
  void Settle() { timers_.RunDeferred(); }
  // As Device::Arm(), for everything.
  Duration Arm(Waits& descriptors);
  void SetTime(TimePoint now) { now_ = now; }

  Status AdvanceEpoch(Epoch epoch);
  PeerStatus StatusOf(std::string_view address) const;
  // In inspection.cc. The first adds the peers and the rails.
  void AddTo(Metrics& metrics) const;
  EngineState Describe(TimePoint now) const;
  // For a test that stands in for a stopped process, until its next heartbeats.
  void StopKeepingAlive();
  // Shutting down: end the machines, and pump while any is lingering(). Close the lanes, and pump
  // until their memory is fenced() and, if there is time, until peers know it and the core is
  // idle(). Then Release().
  void ShutDownMachines();
  bool lingering() const { return lingering_ > 0; }
  void CloseLanes();
  // Whether the device is still registering memory, opening a link or making a key.
  bool acquiring() const;
  size_t unfenced() const { return links_.size() + grants_.size(); }
  bool fenced() const { return unfenced() == 0; }
  // Whether any memory of the user's is lent.
  bool has_leases() const { return leases_ > 0; }
  bool idle() const { return lanes_.empty(); }
  void Release();

  // For transports.

  Status AddService(const std::string& name, Service& service);
  // Unless another has the name by now.
  void RemoveService(const std::string& name, const Service& service);
  Region& RegionOf(const Segment& part) const { return *regions_.at(part.region); }
  // See Lane::OpenPublicly().
  Status OpenPublicLane(Session& session, uint64_t public_key, std::string_view target);

  // The runtime uncorks before the next pump or sleep.
  bool corking() const { return corking_; }
  List<Corked>& corked() { return corked_; }
  void set_corking(bool corking) { corking_ = corking; }
  void Uncork() {
    corking_ = false;
    while (!corked_.empty()) corked_.front()->Uncork();
  }

  TimePoint now() const { return now_; }
  TimePoint After(Duration delay) const { return Later(now_, delay); }
  // It was not pumped for so long that peers may have dropped our lanes without our knowing.
  bool loop_stalled() const { return now_ > pump_due_; }
  // When that last ended.
  TimePoint last_stall() const { return last_stall_; }
  // The last time at which that process or this one was too busy to open a lane, or waited for the
  // other's epoch. No limit on being without a lane should count that. Nothing if not connected.
  std::optional<TimePoint> LastHeldUp(Incarnation peer) const;
  std::vector<Incarnation> ConnectedPeers() const;
  const Settings& settings() const { return settings_; }
  Incarnation incarnation() const { return incarnation_; }
  Epoch epoch() const { return epoch_; }
  const Limits& limits() const { return limits_; }
  Device& device() { return *device_; }
  ControlPlane& control() { return *control_; }
  Counters& counters() { return counters_; }
  const Counters& counters() const { return counters_; }
  Statistics& statistics() { return statistics_; }
  size_t known_peers() const { return peers_.size(); }
  size_t keepers() const { return keepers_; }
  size_t keepers_without_lane() const;
  size_t operations_in_flight() const { return posted_.size(); }
  TimerQueue& timers() { return timers_; }
  Reporter& reporter() { return reporter_; }
  Random& random() { return random_; }

 private:
  friend class Counted;
  friend class Lane;
  friend class LaneKeeper;
  friend class Lease;
  friend class Machine;
  friend class Peer;
  friend class Region;
  friend struct Hold;

  using PostedId = Id<LaneOp>;

  void OnDialling(ChannelId channel, DialStep step, std::string_view subject) override;
  void OnBusy(ChannelId channel) override;
  void OnDialled(ChannelId channel, const ControlPlane::Ends& ends) override;
  void OnAccepted(ChannelId channel, const ControlPlane::Ends& ends) override;
  void OnFrame(ChannelId channel, std::string_view frame) override;
  void OnClosed(ChannelId channel, const Status& reason) override;
  void OnStranger(std::string_view remote, const Status& reason) override;
  bool OnLinkSocket(Descriptor& socket, std::string_view token) override;

  size_t Sweep();
  void Route(const DeviceEvent& event);
  Lane* OpenLaneAt(uint32_t index);
  // The lane that a data header names, or null, counted, if the header is stale.
  Lane* Admit(const std::byte* header);
  size_t RetryBlockedLanes();
  size_t ExpireTimers();
  void HurryExpiringLanes();
  void FreeClosed();

  Peer& DialledPeer(const std::string& address);
  Result<Lane*> NewLane(Peer* peer, Session& session);

  const Settings settings_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<ControlPlane> control_;
  const Limits limits_;
  Random random_;
  const Incarnation incarnation_;
  Epoch epoch_;
  TimePoint now_;
  TimePoint pump_due_;
  TimePoint last_stall_;
  bool closing_ = false;

  Counters counters_;
  Statistics statistics_;
  Ledger ledger_;
  TimerQueue timers_;
  Reporter reporter_;

  // Finished objects are freed when nothing on the stack refers to them.
  std::vector<LaneId> closed_lanes_;
  std::vector<PeerId> closed_peers_;
  std::vector<Counted*> unreferenced_;
  Timer free_timer_;

  List<Machine> machines_;  // Until they are shut down.
  size_t lingering_ = 0;
  size_t leases_ = 0;
  Pool<Hold> holds_;

  std::map<std::string, Service*, std::less<>> services_;
  SlotMap<PeerId, std::unique_ptr<Peer>> peers_;
  std::map<std::string, Peer*, std::less<>> dialled_;
  std::map<ChannelId, Peer*> channels_;
  // Peers that dialled us and were lost, newest last, so that their return can be told.
  std::deque<Incarnation> lost_;
  std::string last_refusal_;  // A refused peer keeps trying; the log need not repeat itself.

  SlotMap<LaneId, std::unique_ptr<Lane>> lanes_;
  uint64_t last_generation_ = 0;
  uint32_t keepers_made_ = 0;
  size_t keepers_ = 0;
  std::map<LinkId, Lane*> links_;
  std::map<RegionId, Shared<Region>> regions_;
  std::map<GrantId, Grant*> grants_;
  SlotMap<PostedId, LaneOp*> posted_;
  List<Lane> blocked_;        // The device did not take all of their work.
  size_t urgent_fences_ = 0;  // Lanes that hold memory which its owner is waiting for.
  Timer hurry_timer_;

  std::array<Work, 64> batch_;
  List<Corked> corked_;
  bool corking_ = false;
  std::string frame_;
  size_t control_events_ = 0;
  // Sent and received in this pump. They are no reason for the loop to spin.
  size_t heartbeats_ = 0;
};

// What every operation passes through. It is inline, so that it compiles into its few callers.

// The control plane comes first and timers last. After this process was paused, that reads the
// heartbeats which came meanwhile before it judges their senders silent.
[[gnu::always_inline]] inline size_t Core::Pump(TimePoint now, bool sweep) {
  now_ = now;
  size_t work = sweep ? Sweep() : 0;
  const std::span<const DeviceEvent> events = device_->Poll(now, sweep);
  for (const DeviceEvent& event : events) {
    if (event.kind == DeviceEvent::Kind::kCompleted) {
      LaneOp& op = *posted_.Take(PostedId::Unpack(event.id));
      op.lane->OnCompleted(op, event);
    } else if (event.kind != DeviceEvent::Kind::kReceived) {
      Route(event);
    } else if (event.message.size() < DataHeader::kBytes) {
      ++counters_.messages_bad;
    } else if (Lane* lane = Admit(event.message.data())) {
      lane->OnMessage(event.message.subspan(DataHeader::kBytes));
    }
    Settle();
  }
  work += events.size();
  if (!blocked_.empty()) [[unlikely]]
    work += RetryBlockedLanes();
  if (timers_.MayBeDue(now)) [[unlikely]]
    work += ExpireTimers();
  return work;
}

inline Lane* Core::OpenLaneAt(uint32_t index) {
  const std::unique_ptr<Lane>* lane = lanes_.Find(lanes_.KeyAt(index));
  return lane != nullptr && (*lane)->takes_arrivals() ? lane->get() : nullptr;
}

[[gnu::always_inline]] inline Lane* Core::Admit(const std::byte* header) {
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

[[gnu::always_inline]] inline void Lane::Submit(LaneOp& op) {
  if (!posts_at_once()) [[unlikely]]
    return SubmitBehindOthers(op);
  op.posted = true;
  op.lane = this;
  op.work.link = link_;
  op.work.id = core_.posted_.Insert(&op).Pack();
  if (core_.device().Post({&op.work, 1}) == 0) [[unlikely]]
    return PutBack({&op.work, 1});
  ++posted_;
  ++core_.counters().operations_posted;
}

}  // namespace fenceline::internal
