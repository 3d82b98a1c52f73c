// What only the simulator can show of a device's commands, because it has limits to set and a clock
// to hold still.
#include <array>

#include "tests/support/bare.h"

namespace fenceline::test {
namespace {

class SimulatedCommands : public BareDevices {};

TEST_P(SimulatedCommands, WithNoDurationEachEndsInTheNextPoll) {
  Side& side = NewSide({}, {.rails = 2});
  const auto poll_once = [&] {
    Waits descriptors;
    EXPECT_EQ(side.device->Arm(Now(), descriptors), 0s);
    side.Poll();
  };
  std::array<std::byte, 64> bytes{};
  const RegionId region = side.device->Register({.bytes = bytes});
  const LinkId link = side.device->OpenLink({.rail = 1});
  poll_once();
  ASSERT_TRUE(side.registered.contains(region) && side.opened.contains(link));
  const GrantId grant = side.device->Grant(link, region, bytes, Rights::kRead);
  poll_once();
  ASSERT_TRUE(side.granted.contains(grant));
  side.device->Revoke(grant, Quiet::kNo);
  side.Close(link);
  poll_once();
  ASSERT_TRUE(side.revoked.contains(grant) && side.closed.contains(link));
  side.device->Deregister(region);
  poll_once();
  EXPECT_TRUE(side.deregistered.contains(region));
}

TEST_P(SimulatedCommands, TheyEndOnTheCallersClockAlone) {
  Side& side = NewSide({}, {.command_time = 1s});
  side.device->OpenLink({});
  EXPECT_TRUE(side.device->Poll(Now(), true).empty());
  EXPECT_TRUE(side.device->Poll(Now() + 999ms, true).empty());
  EXPECT_EQ(side.device->Poll(Now() + 1500ms, true).size(), 1U);
}

TEST_P(SimulatedCommands, MemoryIsUnusableUntilItIsRegistered) {
  Side& near = NewSide({}, {.command_time = 1ms});
  const Link link = Connect(near, NewSide());
  std::array<std::byte, 8> bytes{};
  const Segment early{bytes.data(), bytes.size(), near.device->Register({.bytes = bytes})};
  EXPECT_EQ(Await(near, Post(near, {.link = link.dialler, .local = {&early, 1}})),
            WorkError::kLocalProtection);
}

TEST_P(SimulatedCommands, AFenceTakesEffectOnlyAtItsEnd) {
  Side& writer = NewSide();
  Side& owner = NewSide({}, {.command_time = 100ms});
  const Link link = Connect(writer, owner);
  const Segment target = owner.Allocate(4);
  const Granted grant = owner.Grant(link.acceptor, target);
  owner.device->Revoke(grant.id, Quiet::kNo);
  EXPECT_EQ(Await(writer, Write(writer, link.dialler, writer.Allocate("late"), grant.key)),
            WorkError::kNone);
  EXPECT_TRUE(owner.revoked.empty());
  EXPECT_TRUE(RunUntil([&] { return owner.revoked.contains(grant.id); }));
  EXPECT_EQ(Text(target), "late");
}

TEST_P(SimulatedCommands, ALimitFailsThemByEvent) {
  Side& side = NewSide({}, {.max_endpoints = 0, .max_pinned_bytes = 8, .command_time = 1ms});
  std::array<std::byte, 9> bytes{};
  EXPECT_THAT(side.Register({.bytes = bytes}).status().message(), HasSubstr("cannot pin"));
  EXPECT_THAT(side.Open({}).status().message(), HasSubstr("endpoints in use"));
}

TEST_P(SimulatedCommands, RailsRegisterAtOnce) {
  Side& side = NewSide({}, {.rails = 8, .command_time = 1ms});
  const TimePoint start = Now();
  side.Allocate(64);
  EXPECT_LT(Now() - start, 2ms);
}

TEST_P(SimulatedCommands, MemoryIsPinnedOnlyOnItsRailAndNotAtAllAfterAFailure) {
  Side& side = NewSide({}, {.max_pinned_bytes = 64, .rails = 2, .command_time = 1ms});
  std::array<std::byte, 64> bytes{};
  const RegionId second = side.Register({.bytes = bytes, .rail = 1}).value();
  EXPECT_FALSE(side.Register({.bytes = bytes}).ok());
  const RegionId first = side.Register({.bytes = bytes, .rail = 0}).value();
  side.Deregister(first);
  side.Deregister(second);
  EXPECT_TRUE(side.Register({.bytes = bytes}).ok());
}

INSTANTIATE_TEST_SUITE_P(Simulator, SimulatedCommands, ::testing::Values("sim:rc", "sim:srd"),
                         ParameterName);

}  // namespace
}  // namespace fenceline::test
