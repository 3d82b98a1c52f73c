// Devices with no engine above them, for the conformance suite.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <set>

#include "soft/sim/world.h"
#include "tests/support/rig.h"
#include "transport/base/pages.h"
#include "transport/device.h"

namespace fenceline::test {

using namespace internal;

// Ends the name of a device that is to have the contract checker and the fault decorator on top.
inline constexpr std::string_view kDecorated = "+faults";

// One device, and everything that it has reported.
struct Side {
  // Registered, zeroed memory. It outlives the device.
  Segment Allocate(size_t bytes);
  Segment Allocate(std::string_view contents);
  Granted Grant(LinkId link, const Segment& segment, Rights rights = Rights::kReadWrite) const;
  // Returns the work's id, or 0 if the device says to try again.
  uint64_t TryPost(Work work);
  void Close(LinkId link, Quiet quiet = Quiet::kNo);

  std::deque<Pages> memory;
  std::unique_ptr<Device> device;
  bool polls = true;
  // As the core does in the end. Otherwise a fence waits for them.
  bool closes_expiring_links = true;

  uint64_t last_id = 0;
  std::map<uint64_t, LinkId> outstanding;
  std::map<uint64_t, WorkError> completed;
  std::vector<std::string> messages;
  std::vector<uint32_t> notices;
  std::set<LinkId> up, down, expiring, closing, closed;
  std::set<GrantId> revoked;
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
  Side& NewSide(std::string_view settings = {}, const SimHardware& hardware = {});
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
  void Poll(Side& side) const;

  std::shared_ptr<World> world_;
  std::deque<Side> sides_;
};

}  // namespace fenceline::test
