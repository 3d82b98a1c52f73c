// What the verbs and dc devices ask of their NICs.
#include <sys/mman.h>

#include "tests/nic/on_nic.h"
#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

// The NIC has room for the pool's three registrations and the engines' buffers, and no fourth.
void ExpectPeersToRegisterNothing(bool is_dmabuf) {
  constexpr size_t kBytes = size_t{256} << 20;
  if (!IsOnNic("mlx5:pages=240000")) return;
  const internal::Descriptor file(memfd_create("pool", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(file.get(), kBytes), 0);
  void* data = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  const std::string expected = Pattern(4096, 1);
  expected.copy(static_cast<char*>(data) + kBytes - 4096, 4096);

  Rig rig("dc");
  Engine& owner = rig.Start("owner");
  const std::string address = owner.Listen("127.0.0.1:0").value();
  const Memory memory =
      owner.Register(data, kBytes, {.read_only = !is_dmabuf, .dmabuf = is_dmabuf ? file.get() : -1})
          .value();
  transfer::Agent agent = transfer::Agent::Start(owner).value();
  const transfer::Exposure pool = agent.Expose("large", memory, transfer::Access::kRead).value();
  std::deque<PoolAgent> peers;
  std::deque<transfer::Segment> segments;
  for (int i = 0; i < 6; ++i) {
    PoolAgent& peer = peers.emplace_back(rig.Start("peer"), std::string(4096, '.'));
    segments.push_back(peer.agent.Open(address, "large").value());
    const auto batch = Move(peer, segments.back(), {{0, kBytes - 4096, 4096}},
                            {.op = transfer::Op::kRead, .timeout = 20s});
    ASSERT_EQ(Finish(rig, batch).status.message(), "") << i;
    EXPECT_TRUE(peer.bytes == expected);
  }
  EXPECT_EQ(owner.counters()["lanes_open"], peers.size());
}

TEST(DcPools, MorePeersRegisterNoDmabufAgain) { ExpectPeersToRegisterNothing(true); }
TEST(DcPools, MorePeersRegisterNoReadOnlyMemoryAgain) { ExpectPeersToRegisterNothing(false); }

TEST(AllNics, HaveOneNameAndAutoTakesThem) {
  if (!IsOnNic("mlx5", "", 2)) return;
  EXPECT_EQ(Open("auto")->device(), "verbs:mlx5_0,verbs:mlx5_1");
  EXPECT_EQ(Open("verbs:ALL")->device(), "verbs:mlx5_0,verbs:mlx5_1");
  EXPECT_EQ(Open("dc:all:sl=1")->device(), "dc:mlx5_0:sl=1,dc:mlx5_1:sl=1");
  EXPECT_THAT(Open("verbs:all:port=1").status().message(), HasSubstr("leave port= out"));
}

TEST(AllNics, AFamilyThatHasNoneSaysWhy) {
  if (!IsOnNic("roce")) return;
  EXPECT_THAT(Open("dc:all").status().message(), HasSubstr("only mlx5 NICs have DC"));
}

TEST(AllNics, TooManyAreRefused) {
  if (!IsOnNic("roce", "", 33)) return;
  EXPECT_THAT(Open("verbs:all,verbs:all").status().message(), HasSubstr("66 rails are named"));
}

}  // namespace
}  // namespace fenceline::test
