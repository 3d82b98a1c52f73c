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
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/list.h"
#include "transport/base/pages.h"
#include "transport/base/random.h"
#include "transport/core/control_plane.h"
#include "transport/core/counters.h"
#include "transport/core/lane.h"
#include "transport/core/peer.h"
#include "transport/core/reporter.h"
#include "transport/core/settings.h"
#include "transport/core/statistics.h"
#include "transport/core/task.h"
#include "transport/core/timers.h"
#include "transport/device.h"

namespace fenceline::internal {

// The accepting side of a transport.
class Service {
 public:
  // The user of a lane that a peer wants to open. Its Open() may still refuse.
  virtual std::shared_ptr<LaneUser> NewLaneUser() = 0;
  // Another wants its name. If it agrees, it is removed.
  virtual bool GiveWay() { return false; }

 protected:
  ~Service() = default;
};

// It holds small sends back while more callbacks are about to run, so that they can share a
// message.
class Corked : public ListNode<Corked> {
 public:
  // It leaves the list.
  virtual void Uncork() = 0;

 protected:
  ~Corked() = default;
};

// Uses public links, which have no handshake and no peer, and so no lane. It calls the device
// itself, and must outlive its links and grants.
class PublicUser {
 public:
  virtual void OnEvent(const DeviceEvent& event) = 0;

 protected:
  ~PublicUser() = default;
};

inline constexpr size_t kMaxServiceNameBytes = 255;
Status CheckServiceName(std::string_view name);

class Core final : private ControlPlane::Sink {
 public:
  Core(const EngineOptions& options, Settings settings, std::unique_ptr<Device> device,
       std::unique_ptr<ControlPlane> control, uint64_t seed, TimePoint now);
  ~Core();

  // Handles what has happened, and returns how much that was. `sweep` also reads the slow sources:
  // the control plane and connection events.
  size_t Pump(TimePoint now, bool sweep);
  // As Device::Arm(), for everything.
  Duration Arm(Waits& descriptors);
  void SetTime(TimePoint now) { now_ = now; }

  Status AdvanceEpoch(Epoch epoch);
  // Shutting down: close every lane, pump until their memory is fenced() and, if there is time,
  // until peers know it and the core is idle(). Then Release().
  void CloseLanes();
  bool fenced() const {
    return links_.empty() && grants_.empty() && public_links_.empty() && public_grants_.empty();
  }
  bool idle() const { return lanes_.empty(); }
  void Release();

  // For transports.
  Status AddService(const std::string& name, Service& service);
  void RemoveService(const std::string& name) { services_.erase(name); }
  Result<RegionId> Register(const MemoryRange& memory);
  // No lane may have a grant on it.
  void Deregister(RegionId region);
  // Revokes the grants on a region that nothing uses any more, and breaks no lane for it.
  void Ungrant(RegionId region);
  // Ungrants it, and when no lane has a grant left deregisters and frees it.
  void Dispose(RegionId region, Pages pages);
  bool granted(RegionId region) const { return !regions_.at(region).grants.empty(); }

  // While it is corking, the list is emptied before the next pump or sleep.
  bool corking() const { return corking_; }
  List<Corked>& corked() { return corked_; }
  // For the loop.
  void set_corking(bool corking) { corking_ = corking; }
  void Uncork() {
    corking_ = false;
    while (!corked_.empty()) corked_.front()->Uncork();
  }

  // These only add that the events go to `user`.
  Result<OpenedLink> OpenPublicLink(const LinkOptions& options, PublicUser& user);
  Result<Granted> GrantPublicly(LinkId link, const Segment& range, Rights rights);
  // No lane's work has it.
  uint64_t NewPublicWorkId() { return --last_public_work_; }

  TimePoint now() const { return now_; }
  // The loop has not run for so long that peers may have dropped our lanes without our knowing.
  bool neglected() const { return now_ - last_pump_ > settings_.peer_timeout / 2; }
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
  size_t operations_in_flight() const { return posted_.size(); }
  TimerQueue& timers() { return timers_; }
  TaskQueue& tasks() { return tasks_; }
  Reporter& reporter() { return reporter_; }
  Random& random() { return random_; }

 private:
  friend class Lane;
  friend class LaneKeeper;
  friend class Peer;

  struct Posted {
    Lane* lane = nullptr;
    LaneOp* op = nullptr;
  };
  using PostedId = Id<Posted>;
  struct Region {
    std::span<std::byte> bytes;
    std::set<GrantId> grants;
    Pages disposed;
  };
  struct GrantOwner {
    Lane* lane = nullptr;
    RegionId region;
  };

  void OnDialled(ChannelId channel, const ControlPlane::Ends& ends) override;
  void OnAccepted(ChannelId channel, const ControlPlane::Ends& ends) override;
  void OnFrame(ChannelId channel, std::string_view frame) override;
  void OnClosed(ChannelId channel, const Status& reason) override;
  void OnStranger(std::string_view remote, const Status& reason) override;

  void Complete(const DeviceEvent& event);
  void Route(const DeviceEvent& event);
  bool RoutePublic(const DeviceEvent& event);
  void OnRevoked(GrantId grant);
  Lane* OpenLaneAt(uint32_t index);
  // The lane that a data header names, or null, counted, if the header is stale.
  Lane* Admit(const std::byte* header);
  size_t RetryBlockedLanes();
  void Bury();

  Peer& DialledPeer(const std::string& address);
  Result<Lane*> NewLane(Peer& peer, std::shared_ptr<LaneUser> user);

  const Settings settings_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<ControlPlane> control_;
  const Limits limits_;
  Random random_;
  const Incarnation incarnation_;
  Epoch epoch_;
  TimePoint now_;
  TimePoint last_pump_;
  bool closing_ = false;

  Counters counters_;
  Statistics statistics_;
  TimerQueue timers_;
  TaskQueue tasks_;
  TaskGroup reports_;
  Reporter reporter_;

  std::map<std::string, Service*, std::less<>> services_;
  SlotMap<PeerId, std::unique_ptr<Peer>> peers_;
  std::map<std::string, Peer*> dialled_;
  std::map<ChannelId, Peer*> channels_;
  // Peers that dialled us and were lost, newest last, so that their return can be told.
  std::deque<Incarnation> lost_;
  std::string last_refusal_;  // A refused peer keeps trying; the log need not repeat itself.

  SlotMap<LaneId, std::unique_ptr<Lane>> lanes_;
  uint64_t last_generation_ = 0;
  uint32_t keepers_made_ = 0;
  std::map<LinkId, Lane*> links_;
  std::map<RegionId, Region> regions_;
  std::map<GrantId, GrantOwner> grants_;
  std::map<LinkId, PublicUser*> public_links_;
  std::map<GrantId, PublicUser*> public_grants_;
  uint64_t last_public_work_ = 0;
  SlotMap<PostedId, Posted> posted_;
  List<Lane> blocked_;  // The device did not take all of their work.

  // Finished objects are freed at the end of a pump, when nothing on the stack refers to them.
  std::vector<LaneId> dead_lanes_;
  std::vector<PeerId> dead_peers_;

  std::array<Work, 64> batch_;
  List<Corked> corked_;
  bool corking_ = false;
  std::string frame_;
  size_t control_events_ = 0;
};

}  // namespace fenceline::internal
