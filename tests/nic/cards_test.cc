// The verbs and dc devices on a NIC that is removed, and verbs on one with no shared receive queue.
#include <sys/mman.h>
#include <sys/syscall.h>

#include <atomic>
#include <thread>

#include "tests/nic/on_nic.h"
#include "tests/support/bare.h"
#include "tests/support/load.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

// NOLINTBEGIN(*-non-const-global-variables)
std::atomic<size_t> pins_on_loop = 0;
std::atomic<size_t> pins_aside = 0;
// NOLINTEND(*-non-const-global-variables)

struct Pools {
  static constexpr size_t kBytes = 1 << 20;

  explicit Pools(const std::string& device) : rig(device) {}

  // Whether new bytes got there.
  bool Write() {
    std::ranges::fill(from.bytes, static_cast<char>(++round));
    if (!Finish(rig, Move(from, pool, {{0, 0, kBytes}}, {.notify = ""})).status.ok()) return false;
    EXPECT_TRUE(to.bytes == from.bytes);
    return true;
  }

  [[nodiscard]] bool Settles() {
    return rig.RunUntil([&] {
      return from.engine.counters().at("quarantined_bytes") +
                 to.engine.counters().at("quarantined_bytes") ==
             0;
    });
  }

  uint64_t rebuilds() const { return from.engine.counters().at("lanes_rebuilt"); }

  Rig rig;
  PoolAgent to{rig.Start("target"), std::string(kBytes, '.')};
  PoolAgent from{rig.Start("initiator"), std::string(kBytes, '.')};
  transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  int round = 0;
};

using Removal = ::testing::TestWithParam<std::string>;

TEST_P(Removal, TransfersResumeWithNothingPinnedOnTheLoopAndNothingLost) {
  if (!IsOnNic("mlx5", "device-fatal after=100 for=200ms; device-fatal after=300 for=1ms")) return;
  Pools pools(GetParam());
  ASSERT_TRUE(pools.Write());
  const size_t descriptors = OpenDescriptors(getpid());
  pins_on_loop = pins_aside = 0;
  for (int written = 0; written < 300;) written += pools.Write() ? 1 : 0;
  EXPECT_GE(pools.rebuilds(), 2U);
  EXPECT_EQ(pins_on_loop, 0U);
  EXPECT_GT(pins_aside, 0U);
  EXPECT_TRUE(pools.Settles());
  EXPECT_EQ(OpenDescriptors(getpid()), descriptors);
}

TEST_P(Removal, EveryCallIsAnsweredAndCallsResume) {
  if (!IsOnNic("mlx5", "device-fatal after=300 for=200ms")) return;
  Rig rig(GetParam());
  const EchoServer server(rig.Start("server"));
  Engine& engine = rig.Start("client");
  const Load load(engine, server.address, kPatience);
  EXPECT_TRUE(rig.RunUntil([&] { return load.succeeded > 600; }));
  EXPECT_GT(engine.counters().at("lanes_rebuilt"), 0U);
}

TEST_P(Removal, MemoryComesBackWhileTheNicIsAbsent) {
  if (!IsOnNic("mlx5", "device-fatal after=50 for=1000s")) return;
  Pools pools(GetParam());
  const auto write = [&] {
    return Finish(pools.rig, Move(pools.from, pools.pool, {{0, 0, 4096}}, {.timeout = 1s})).status;
  };
  ASSERT_TRUE(pools.Write());
  while (pools.from.engine.counters().at("lanes_broken") == 0) static_cast<void>(write());
  EXPECT_FALSE(write().ok());
  bool is_safe = false;
  ASSERT_EQ(pools.to.exposure.TakeBack([&] { is_safe = true; }).message(), "");
  EXPECT_TRUE(pools.rig.RunUntil([&] { return is_safe; }));
  EXPECT_TRUE(pools.Settles());
  std::string more(64, '.');
  EXPECT_THAT(pools.to.engine.Register(more.data(), more.size()).status().message(),
              HasSubstr("the NIC has failed"));
}

TEST_P(Removal, AnotherRailCarriesOn) {
  if (!IsOnNic("mlx5", "device-fatal after=20 rail=1 for=1000s", 2)) return;
  Pools pools(fmt::format("{0}:mlx5_0,{0}:mlx5_1", GetParam()));
  for (int i = 0; i < 200; ++i) ASSERT_TRUE(pools.Write()) << i;
  EXPECT_GT(pools.from.engine.counters().at("lanes_broken"), 0U);
}

INSTANTIATE_TEST_SUITE_P(OnMlx5, Removal, ::testing::Values("verbs", "dc"), ParameterName);

using OwnReceives = BareDevices;

// The budget has room for the buffers of a few links, and the fence comes with their queues full.
TEST_P(OwnReceives, LinksComeAndGoWithoutALeak) {
  if (!IsOnNic("roce:srq=no:pages=400:command-us=0")) return;
  Side& a = NewSide();
  Side& b = NewSide();
  const Segment text = a.Allocate("x");
  for (int round = 0; round < 40; ++round) {
    const Link link = Connect(a, b);
    for (int i = 0; i < 100; ++i) Post(a, {.link = link.dialler, .local = {&text, 1}});
    CloseAndWait(b, link.acceptor);
    CloseAndWait(a, link.dialler);
    ASSERT_FALSE(HasFailure());
  }
  EXPECT_THAT(b.messages, ::testing::Each("x"));
}

// All of them are flushed at once, with the loop away.
TEST_P(OwnReceives, LinksOpenUntilTheCompletionQueueIsSpokenFor) {
  if (!IsOnNic("roce:srq=no:mtu=256:command-us=0:memlock=no")) return;
  Side& side = NewSide();
  std::vector<LinkId> links;
  Result<OpenedLink> opened = side.Open({});
  for (; opened.ok(); opened = side.Open({})) links.push_back(opened->id);
  EXPECT_GT(links.size(), 2000U);
  EXPECT_THAT(opened.status().message(), HasSubstr("no shared receive queue"));
  for (const LinkId link : links) side.Close(link);
  side.Poll();
  std::this_thread::sleep_for(200ms);
  ASSERT_TRUE(RunUntil([&] { return side.closed.size() == links.size(); }));
  Connect(NewSide(), side);
}

TEST_P(OwnReceives, NoMoreReadsAreInFlightThanManaHasRoomFor) {
  if (!IsOnNic("roce:srq=no")) return;
  Side& a = NewSide();
  Side& b = NewSide();
  const Link link = Connect(a, b);
  const Segment sink = a.Allocate(8);
  const Work read{.opcode = Opcode::kRead,
                  .link = link.dialler,
                  .local = {&sink, 1},
                  .remote = b.Grant(link.acceptor, b.Allocate(8)).key};
  while (a.TryPost(read) != 0) {
  }
  EXPECT_EQ(a.outstanding.size(), 128U);
}

TEST_P(OwnReceives, AMessageThatIsTooLongTakesDownBothEnds) {
  if (!IsOnNic("ib:srq=no")) return;
  Side& a = NewSide();
  Side& b = NewSide(":mtu=256");
  const Link link = Connect(a, b);
  EXPECT_EQ(Await(a, Send(a, link.dialler, std::string(257, 'x'))), WorkError::kLength);
  EXPECT_TRUE(RunUntil([&] { return b.down.contains(link.acceptor); }));
}

INSTANTIATE_TEST_SUITE_P(OnRoce, OwnReceives, ::testing::Values("verbs"), ParameterName);

}  // namespace
}  // namespace fenceline::test

// The virtual NIC pins by this call. The main thread is the loop of every engine here.
extern "C" int madvise(void* address, size_t bytes, int advice) noexcept {
  if (advice == MADV_POPULATE_WRITE || advice == MADV_POPULATE_READ) {
    ++(gettid() == getpid() ? fenceline::test::pins_on_loop : fenceline::test::pins_aside);
  }
  return static_cast<int>(syscall(SYS_madvise, address, bytes, advice));
}
