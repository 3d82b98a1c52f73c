// Devices with no engine above them, for the conformance suite.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>

#include "soft/sim/world.h"
#include "tests/support/rig.h"
#include "transport/base/pages.h"
#include "transport/core/control_plane.h"
#include "transport/device.h"

namespace fenceline::test {

using namespace internal;

// Ends the name of a device that is to have the contract checker and the fault decorator on top.
inline constexpr std::string_view kDecorated = "+faults";

// Ends the name of a simulated device whose commands are to take time.
inline constexpr std::string_view kSlow = "+slow";

struct Granted {
  GrantId id;
  RemoteKey key;
};

struct OpenedLink {
  LinkId id;
  std::string address;
  bool comes_up_alone = false;
};

// One device, and everything that it has reported.
struct Side {
  // Registered, zeroed memory. It outlives the device.
  Segment Allocate(size_t bytes);
  Segment Allocate(std::string_view contents);
  // These wait for their command. Only this side polls meanwhile, if it `polls` or not.
  Result<RegionId> Register(const MemoryRange& range);
  void Deregister(RegionId region);
  Granted Grant(LinkId link, const Segment& segment, Rights rights = Rights::kReadWrite);
  Result<OpenedLink> Open(const LinkOptions& options);
  Result<OpenedLink> OpenTo(const Side& acceptor) {
    return Open({.dials = true, .local_host = "127.0.0.1", .remote_address = acceptor.address});
  }

  // Returns the work's id, or 0 if the device says to try again.
  uint64_t TryPost(Work work);
  void Close(LinkId link, Quiet quiet = Quiet::kNo);
  void Poll();
  void PollUntil(const std::function<bool()>& done);

  std::shared_ptr<World> world;  // Null for a real device.
  std::deque<Pages> memory;
  std::unique_ptr<Device> device;
  // For tcp, which has no port of its own.
  std::unique_ptr<ControlPlane> listener;
  std::string address;
  bool polls = true;
  // As the core does in the end. Otherwise a fence waits for them.
  bool closes_expiring_links = true;

  uint64_t last_id = 0;
  std::map<uint64_t, LinkId> outstanding;
  std::map<uint64_t, WorkError> completed;
  std::vector<std::string> messages;
  std::vector<uint32_t> immediates;
  std::set<LinkId> up, down, expiring, closing, closed;
  std::set<GrantId> revoked, expiring_keys;
  std::map<RegionId, CommandResult> registered;
  std::set<RegionId> deregistered;
  std::map<GrantId, CommandResult> granted;
  std::map<LinkId, CommandResult> opened;
};

std::string_view Text(const Segment& segment);
bool IsZero(std::string_view bytes);
Segment Filled(Side& side, size_t bytes, int value);

class BareDevices : public ::testing::TestWithParam<std::string> {
 protected:
  struct Link {
    LinkId dialler;
    LinkId acceptor;
  };

  void SetUp() override;
  // `settings` follow a real device's name, and `hardware` is a simulated one's.
  Side& NewSide(std::string_view settings = {}, SimHardware hardware = {});
  Link Connect(Side& dialler, Side& acceptor);
  // Tries until the device accepts.
  uint64_t Post(Side& side, const Work& work);
  uint64_t Send(Side& side, LinkId link, std::string_view text);
  uint64_t Write(Side& side, LinkId link, const Segment& from, RemoteKey to);
  uint64_t Read(Side& side, LinkId link, const Segment& to, RemoteKey from);
  WorkError Await(Side& side, uint64_t id);
  void Fence(Side& side, GrantId grant);
  void CloseAndWait(Side& side, LinkId id, Quiet quiet = Quiet::kNo);

  [[nodiscard]] bool RunUntil(const std::function<bool()>& done, Duration timeout = kPatience);
  // Long enough for anything that is going to happen late.
  void Linger();
  TimePoint Now() const;
  bool simulated() const { return world_ != nullptr; }

 private:
  std::shared_ptr<World> world_;
  std::deque<Side> sides_;
};

}  // namespace fenceline::test
