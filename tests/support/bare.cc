#include "tests/support/bare.h"

#include <algorithm>
#include <cstring>

#include "fault/checker.h"
#include "fault/faulty_device.h"
#include "open.h"
#include "soft/sim/sim_device.h"

namespace fenceline::test {

Segment Side::Allocate(size_t bytes) {
  const std::span<std::byte> pages =
      memory.emplace_back(Pages::Allocate(bytes + 1).value()).bytes();
  return {
      .data = pages.data(), .bytes = bytes, .region = device->Register({.bytes = pages}).value()};
}

Segment Side::Allocate(std::string_view contents) {
  const Segment segment = Allocate(contents.size());
  std::memcpy(segment.data, contents.data(), contents.size());
  return segment;
}

Granted Side::Grant(LinkId link, const Segment& segment, Rights rights) const {
  return device->Grant(link, segment.region, {segment.data, segment.bytes}, rights).value();
}

uint64_t Side::TryPost(Work work) {
  work.id = ++last_id;
  if (device->Post({&work, 1}) == 0) return 0;
  outstanding[work.id] = work.link;
  return work.id;
}

void Side::Close(LinkId link, Quiet quiet) {
  if (closing.insert(link).second) device->CloseLink(link, quiet);
}

std::string_view Text(const Segment& segment) {
  return {reinterpret_cast<const char*>(segment.data), segment.bytes};
}

bool IsZero(std::string_view bytes) {
  static const std::string zeros(size_t{1} << 20, '\0');
  for (; !bytes.empty(); bytes.remove_prefix(std::min(zeros.size(), bytes.size()))) {
    if (!zeros.starts_with(bytes.substr(0, zeros.size()))) return false;
  }
  return true;
}

Segment Filled(Side& side, size_t bytes, int value) {
  const Segment segment = side.Allocate(bytes);
  std::memset(segment.data, value, bytes);
  return segment;
}

void BareDevices::SetUp() {
  if (GetParam().starts_with("sim:")) world_ = std::make_shared<World>(1, World::Time::kVirtual);
}

Side& BareDevices::NewSide(std::string_view settings, const SimHardware& hardware) {
  Side& side = sides_.emplace_back();
  const std::string name = GetParam().substr(0, GetParam().find(kDecorated));
  if (simulated()) {
    Process& process = world_->NewProcess(static_cast<uint32_t>(sides_.size()));
    process.wake = [] {};
    side.device = MakeSimDevice(world_, process, FindSimProfile(name.substr(4)).value(), hardware);
  } else {
    side.device = OpenDevice(ParseDeviceName(name + std::string(settings)).value()).value();
  }
  // With faults that break nothing, so that every test still holds.
  if (GetParam().ends_with(kDecorated)) {
    const auto injector = std::make_shared<Injector>(1, [this] { return Now(); });
    const Plan plan =
        ParsePlan("partial-post every=3; reorder every=5; delay every=7 for=100us").value();
    for (const Line& rule : plan.rules) injector->Add(rule);
    side.device =
        std::make_unique<Checker>(MakeFaultyDevice(std::move(side.device), injector),
                                  [](const std::string& violation) { ADD_FAILURE() << violation; });
  }
  return side;
}

BareDevices::Link BareDevices::Connect(Side& dialler, Side& acceptor) {
  const OpenedLink near =
      dialler.device->OpenLink({.dials = true, .local_host = "127.0.0.1"}).value();
  const OpenedLink far =
      acceptor.device->OpenLink({.dials = false, .local_host = "127.0.0.1"}).value();
  EXPECT_EQ(acceptor.device->Connect(far.id, near.address).message(), "");
  EXPECT_TRUE(RunUntil([&] { return !far.comes_up_alone || acceptor.up.contains(far.id); }));
  EXPECT_EQ(dialler.device->Connect(near.id, far.address).message(), "");
  EXPECT_TRUE(
      RunUntil([&] { return dialler.up.contains(near.id) && acceptor.up.contains(far.id); }));
  // Some providers connect on first use, and only while both ends poll.
  const size_t before = dialler.messages.size() + acceptor.messages.size();
  Await(dialler, Send(dialler, near.id, "hello"));
  Await(acceptor, Send(acceptor, far.id, "hello"));
  EXPECT_TRUE(
      RunUntil([&] { return dialler.messages.size() + acceptor.messages.size() == before + 2; }));
  dialler.messages.pop_back();
  acceptor.messages.pop_back();
  return {.dialler = near.id, .acceptor = far.id};
}

uint64_t BareDevices::Post(Side& side, const Work& work) {
  uint64_t id = 0;
  EXPECT_TRUE(RunUntil([&] { return id != 0 || (id = side.TryPost(work)) != 0; }));
  return id;
}

uint64_t BareDevices::Send(Side& side, LinkId link, std::string_view text) {
  const Segment segment = side.Allocate(text);
  return Post(side, {.link = link, .local = {&segment, 1}});
}

uint64_t BareDevices::Write(Side& side, LinkId link, const Segment& from, RemoteKey to) {
  return Post(side, {.opcode = Opcode::kWrite, .link = link, .local = {&from, 1}, .remote = to});
}

uint64_t BareDevices::Read(Side& side, LinkId link, const Segment& to, RemoteKey from) {
  return Post(side, {.opcode = Opcode::kRead, .link = link, .local = {&to, 1}, .remote = from});
}

WorkError BareDevices::Await(Side& side, uint64_t id) {
  EXPECT_TRUE(RunUntil([&] { return side.completed.contains(id); }));
  return side.completed.contains(id) ? side.completed[id] : WorkError::kOther;
}

void BareDevices::Fence(Side& side, GrantId grant) {
  side.device->Revoke(grant, Quiet::kNo);
  ASSERT_TRUE(RunUntil([&] { return side.revoked.contains(grant); }));
}

void BareDevices::CloseAndWait(Side& side, LinkId id, Quiet quiet) {
  side.Close(id, quiet);
  ASSERT_TRUE(RunUntil([&] { return side.closed.contains(id); }));
}

TimePoint BareDevices::Now() const {
  return simulated() ? world_->now() : std::chrono::steady_clock::now();
}

bool BareDevices::RunUntil(const std::function<bool()>& done, Duration timeout) {
  for (const TimePoint limit = Now() + timeout; !done();) {
    if (Now() > limit) return false;
    for (Side& side : sides_) {
      if (side.polls && side.device != nullptr) Poll(side);
    }
    if (simulated()) world_->Advance(Now() + 1ms);
  }
  return true;
}

void BareDevices::Linger() {
  EXPECT_FALSE(RunUntil([] { return false; }, 150ms));
}

void BareDevices::Poll(Side& side) const {
  using Kind = DeviceEvent::Kind;
  for (const DeviceEvent& event : side.device->Poll(Now(), true)) {
    switch (event.kind) {
      case Kind::kCompleted:
        EXPECT_EQ(side.outstanding.erase(event.id), 1U) << "an operation completed twice";
        side.completed[event.id] = event.error;
        break;
      case Kind::kReceived: side.messages.emplace_back(Bytes(event.message).text()); break;
      case Kind::kWritten: side.notices.push_back(event.notice); break;
      case Kind::kLinkUp: EXPECT_TRUE(side.up.insert(event.link).second); break;
      case Kind::kLinkDown: EXPECT_TRUE(side.down.insert(event.link).second); break;
      case Kind::kLinkExpiring:
        side.expiring.insert(event.link);
        if (side.closes_expiring_links) side.Close(event.link);
        break;
      case Kind::kLinkClosed:
        EXPECT_TRUE(side.closed.insert(event.link).second);
        for (const auto& [id, link] : side.outstanding) {
          EXPECT_NE(link, event.link) << "a completion is owed";
        }
        break;
      case Kind::kRevoked: EXPECT_TRUE(side.revoked.insert(event.grant).second); break;
    }
  }
}

}  // namespace fenceline::test
