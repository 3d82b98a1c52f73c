// A real device keeps its peers apart: one that is slow, busy or troubled from one that is healthy.
#include <thread>

#include "tests/support/bare.h"

namespace fenceline::test {
namespace {

class DeviceNeighbours : public BareDevices {
 protected:
  Link Join(Side& client, Side& server, bool troubled) {
    const OpenedLink near = client.OpenTo(server).value();
    const OpenedLink far = server.Open({.local_host = "127.0.0.1", .troubled = troubled}).value();
    EXPECT_EQ(server.device->Connect(far.id, near.address).message(), "");
    EXPECT_TRUE(RunUntil([&] { return !far.comes_up_alone || server.up.contains(far.id); }));
    EXPECT_EQ(client.device->Connect(near.id, far.address).message(), "");
    EXPECT_TRUE(
        RunUntil([&] { return client.up.contains(near.id) && server.up.contains(far.id); }));
    return {.dialler = near.id, .acceptor = far.id};
  }

  // While `count` writes wait for a peer that does not poll, another peer's is served, or its link
  // is displaced so that the work can move to a new one.
  void ExpectNoHoldUpBehind(size_t count) {
    Side& server = NewSide();
    Side& busy = NewSide();
    Side& healthy = NewSide();
    const Link to_busy = Connect(busy, server);
    const Link to_healthy = Connect(healthy, server);
    const Segment from = Filled(server, 64 << 10, 7);
    const RemoteKey busy_key = busy.Grant(to_busy.dialler, busy.Allocate(from.bytes)).key;
    const RemoteKey key = healthy.Grant(to_healthy.dialler, healthy.Allocate(from.bytes)).key;
    Work work{.opcode = Opcode::kWrite,
              .link = to_busy.acceptor,
              .local = {&from, 1},
              .remote = busy_key};
    busy.polls = false;
    for (size_t i = 0; i < count; ++i) server.TryPost(work);
    Linger();
    Linger();
    EXPECT_TRUE(server.down.empty()) << "nobody was held up yet";

    work.link = to_healthy.acceptor;
    work.remote = key;
    uint64_t id = 0;
    EXPECT_TRUE(RunUntil([&] {
      if (server.down.contains(work.link)) return true;
      if (id == 0) id = server.TryPost(work);
      return server.completed.contains(id);
    }));
  }
};

TEST_P(DeviceNeighbours, ABusyPeerDoesNotHoldUpAnothersCompletions) { ExpectNoHoldUpBehind(1); }

TEST_P(DeviceNeighbours, ABusyPeerDoesNotKeepAllRoomForWork) { ExpectNoHoldUpBehind(10'000); }

TEST_P(DeviceNeighbours, FencingATroubledPeerLeavesTheOthersAlone) {
  Side& server = NewSide();
  Side& healthy = NewSide();
  Side& troubled = NewSide();
  const Link steady = Connect(healthy, server);
  const Segment memory = server.Allocate(4096);
  const Segment from = Filled(troubled, memory.bytes, 7);
  for (int round = 0; round < 20; ++round) {
    const Link link = Join(troubled, server, true);
    const Granted granted = server.Grant(link.acceptor, memory);
    EXPECT_EQ(Await(troubled, Write(troubled, link.dialler, from, granted.key)), WorkError::kNone);
    server.Close(link.acceptor);
    Fence(server, granted.id);
    CloseAndWait(troubled, link.dialler);
    EXPECT_EQ(Await(healthy, Send(healthy, steady.dialler, "still here")), WorkError::kNone);
  }
  EXPECT_FALSE(server.expiring.contains(steady.acceptor) || server.down.contains(steady.acceptor));
  EXPECT_TRUE(RunUntil([&] { return server.messages.size() == 20; }));
}

TEST_P(DeviceNeighbours, EachLinkHasItsOwnIdleTimeAtBothEnds) {
  Side& server = NewSide();
  Side& first = NewSide();
  Side& second = NewSide();
  const Link moving = Join(first, server, false);
  const Link resting = Connect(second, server);
  if (GetParam().find("tcp") == std::string::npos && GetParam() != "shm") {
    EXPECT_EQ(server.device->IdleTime(resting.acceptor), Duration::max());
    return;
  }
  // More than the sockets hold, and the server never posts on this link.
  const Segment from = first.Allocate(size_t{256} << 20);
  const Granted to = server.Grant(moving.acceptor, server.Allocate(from.bytes));
  const uint64_t id = Write(first, moving.dialler, from, to.key);
  server.polls = false;
  EXPECT_TRUE(RunUntil([&] { return first.device->IdleTime(moving.dialler) > 1500ms; }));

  const TimePoint resumed = Now();
  server.Poll();
  std::this_thread::sleep_for(20ms);
  first.Poll();
  server.Poll();
  ASSERT_FALSE(first.completed.contains(id));
  const Duration sender = first.device->IdleTime(moving.dialler);
  const Duration receiver = server.device->IdleTime(moving.acceptor);
  // The kernel counts in ticks.
  EXPECT_LE(std::max(sender, receiver), Now() - resumed + 20ms);
  for (const Duration idle :
       {second.device->IdleTime(resting.dialler), server.device->IdleTime(resting.acceptor)}) {
    EXPECT_GT(idle, 1s);
    EXPECT_LT(idle, Duration::max());
  }
}

INSTANTIATE_TEST_SUITE_P(Device, DeviceNeighbours, ::testing::ValuesIn(RealDevices()),
                         ParameterName);

}  // namespace
}  // namespace fenceline::test
