#include "tests/support/bare.h"

#include <algorithm>
#include <cstring>
#include <thread>

#include "fault/checker.h"
#include "fault/faulty_device.h"
#include "open.h"
#include "soft/sim/sim_device.h"
#include "transport/control/tcp_control.h"

namespace fenceline::test {

namespace {

TimePoint NowIn(const std::shared_ptr<World>& world) {
  return world != nullptr ? world->now() : std::chrono::steady_clock::now();
}

class SocketsToDevice final : public ControlPlane::Sink {
 public:
  explicit SocketsToDevice(Device& device) : device_(device) {}

  bool OnLinkSocket(Descriptor& socket, std::string_view token) override {
    return device_.AdoptSocket(socket, token);
  }
  void OnDialling(ChannelId /*channel*/, DialStep /*step*/, std::string_view /*subject*/) override {
  }
  void OnDialled(ChannelId /*channel*/, const ControlPlane::Ends& /*ends*/) override {}
  void OnAccepted(ChannelId /*channel*/, const ControlPlane::Ends& /*ends*/) override {}
  void OnFrame(ChannelId /*channel*/, std::string_view /*frame*/) override {}
  void OnBusy(ChannelId /*channel*/) override {}
  void OnClosed(ChannelId /*channel*/, const Status& /*reason*/) override {}
  void OnStranger(std::string_view /*remote*/, const Status& /*reason*/) override {}

 private:
  Device& device_;
};

}  // namespace

Segment Side::Allocate(size_t bytes) {
  const std::span<std::byte> pages =
      memory.emplace_back(Pages::Allocate(bytes + 1).value()).bytes();
  return {.data = pages.data(), .bytes = bytes, .region = Register({.bytes = pages}).value()};
}

Segment Side::Allocate(std::string_view contents) {
  const Segment segment = Allocate(contents.size());
  std::memcpy(segment.data, contents.data(), contents.size());
  return segment;
}

Result<RegionId> Side::Register(const MemoryRange& range) {
  const RegionId id = device->Register(range);
  PollUntil([&] { return registered.contains(id); });
  const Status& status = registered.at(id).status;
  return status.ok() ? Result<RegionId>(id) : status;
}

void Side::Deregister(RegionId region) {
  device->Deregister(region);
  PollUntil([&] { return deregistered.contains(region); });
}

Granted Side::Grant(LinkId link, const Segment& segment, Rights rights) {
  const GrantId id = device->Grant(link, segment.region, {segment.data, segment.bytes}, rights);
  PollUntil([&] { return granted.contains(id); });
  const CommandResult& result = granted.at(id);
  if (!result.status.ok()) throw Error(result.status);
  return {.id = id, .key = result.key};
}

Result<OpenedLink> Side::Open(const LinkOptions& options) {
  const LinkId id = device->OpenLink(options);
  PollUntil([&] { return opened.contains(id); });
  const CommandResult& result = opened.at(id);
  if (!result.status.ok()) return result.status;
  return OpenedLink{.id = id, .address = result.address, .comes_up_alone = result.comes_up_alone};
}

void Side::PollUntil(const std::function<bool()>& done) {
  const TimePoint limit = NowIn(world) + kPatience;
  for (Poll(); !done(); Poll()) {
    ASSERT_LT(NowIn(world), limit) << "a command did not end";
    world != nullptr ? world->Advance(world->now() + 10us) : std::this_thread::yield();
  }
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

void Side::Poll() {
  using Kind = DeviceEvent::Kind;
  SocketsToDevice sink(*device);
  if (listener != nullptr) listener->Poll(NowIn(world), sink);
  for (const DeviceEvent& event : device->Poll(NowIn(world), true)) {
    switch (event.kind) {
      case Kind::kCompleted:
        EXPECT_EQ(outstanding.erase(event.id), 1U) << "an operation completed twice";
        completed[event.id] = event.error;
        break;
      case Kind::kReceived: messages.emplace_back(Bytes(event.message).text()); break;
      case Kind::kWritten: immediates.push_back(event.immediate); break;
      case Kind::kRegistered:
        EXPECT_TRUE(registered.emplace(event.region, *event.result).second);
        break;
      case Kind::kDeregistered: EXPECT_TRUE(deregistered.insert(event.region).second); break;
      case Kind::kGranted: EXPECT_TRUE(granted.emplace(event.grant, *event.result).second); break;
      case Kind::kLinkOpened: EXPECT_TRUE(opened.emplace(event.link, *event.result).second); break;
      case Kind::kLinkUp: EXPECT_TRUE(up.insert(event.link).second); break;
      case Kind::kLinkDown: EXPECT_TRUE(down.insert(event.link).second); break;
      case Kind::kLinkExpiring:
        expiring.insert(event.link);
        if (closes_expiring_links) Close(event.link);
        break;
      case Kind::kLinkClosed:
        EXPECT_TRUE(closed.insert(event.link).second);
        for (const auto& [id, link] : outstanding) {
          EXPECT_NE(link, event.link) << "a completion is owed";
        }
        break;
      case Kind::kRevoked: EXPECT_TRUE(revoked.insert(event.grant).second); break;
      case Kind::kKeyExpiring: EXPECT_TRUE(expiring_keys.insert(event.grant).second); break;
      case Kind::kMoved: break;
    }
  }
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

Side& BareDevices::NewSide(std::string_view settings, SimHardware hardware) {
  Side& side = sides_.emplace_back();
  const std::string name = GetParam().substr(0, GetParam().find('+'));
  side.world = world_;
  if (GetParam().find(kSlow) != std::string::npos && hardware.command_time == 0s) {
    hardware.command_time = 30us;
  }
  if (simulated()) {
    Process& process = world_->NewProcess(static_cast<uint32_t>(sides_.size()));
    process.wake = [] {};
    side.device = MakeSimDevice(world_, process, FindSimProfile(name.substr(4)).value(), hardware);
  } else {
    side.device = OpenDevice(ParseDeviceName(name + std::string(settings)).value()).value();
  }
  if (name == "tcp") {
    side.listener = MakeTcpControl({.allow_unauthenticated = true}).value();
    side.address = side.listener->Listen("127.0.0.1:0").value().value();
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
  const OpenedLink near = dialler.OpenTo(acceptor).value();
  const OpenedLink far = acceptor.Open({.dials = false, .local_host = "127.0.0.1"}).value();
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

TimePoint BareDevices::Now() const { return NowIn(world_); }

bool BareDevices::RunUntil(const std::function<bool()>& done, Duration timeout) {
  for (const TimePoint limit = Now() + timeout; !done();) {
    if (Now() > limit) return false;
    for (Side& side : sides_) {
      if (side.polls && side.device != nullptr) side.Poll();
    }
    if (simulated()) world_->Advance(Now() + 1ms);
  }
  return true;
}

void BareDevices::Linger() {
  EXPECT_FALSE(RunUntil([] { return false; }, 150ms));
}

}  // namespace fenceline::test
