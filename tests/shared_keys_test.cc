// Devices on which the grants of a pool share a key: the part of the contract about kKeyExpiring.
#include <array>

#include "tests/support/bare.h"

namespace fenceline::test {
namespace {

// The pool is read-only, as only then does dc share a key to host memory.
class SharedKeys : public BareDevices {
 protected:
  void SetUp() override {
    BareDevices::SetUp();
    owner = &NewSide();
    ASSERT_TRUE(owner->device->limits().rotates_keys);
    if (EmulatesWrites()) GTEST_SKIP() << "there a fence replaces the endpoint too";
    peer = &NewSide();
    pool = owner->Allocate("pool");
    pool.region = owner
                      ->Register({.bytes = {pool.data, pool.bytes},
                                  .read_only = true,
                                  .is_pool = true,
                                  .keys_ahead = true})
                      .value();
    healthy = Connect(*peer, *owner);
  }

  Granted Grant(const Link& link) { return owner->Grant(link.acceptor, pool, Rights::kRead); }

  // Over a link of its own, which a refusal may break.
  bool Admits(RemoteKey key) {
    const Segment copy = peer->Allocate(pool.bytes);
    const Link used = Connect(*peer, *owner);
    const bool has_read = Await(*peer, Read(*peer, used.dialler, copy, key)) == WorkError::kNone;
    EXPECT_EQ(Text(copy) == "pool", has_read);
    return has_read;
  }

  void RevokeQuietly(GrantId grant) {
    owner->device->Revoke(grant, Quiet::kYes);
    ASSERT_TRUE(RunUntil([&] { return owner->revoked.contains(grant); }));
  }

  Side* owner = nullptr;
  Side* peer = nullptr;
  Segment pool;
  Link healthy;
};

TEST_P(SharedKeys, AFenceWaitsUntilTheOthersHaveTheNextKey) {
  const Granted kept = Grant(healthy);
  const Granted lost = Grant(Connect(NewSide(), *owner));
  EXPECT_EQ(static_cast<uint32_t>(kept.key.key), static_cast<uint32_t>(lost.key.key));
  EXPECT_NE(kept.key.key, lost.key.key);

  owner->device->Revoke(lost.id, Quiet::kNo);
  Linger();
  EXPECT_THAT(owner->expiring_keys, ::testing::ElementsAre(kept.id));
  EXPECT_FALSE(owner->revoked.contains(lost.id));
  const Granted next = Grant(healthy);
  EXPECT_TRUE(Admits(kept.key));
  EXPECT_TRUE(Admits(next.key));

  RevokeQuietly(kept.id);
  ASSERT_TRUE(RunUntil([&] { return owner->revoked.contains(lost.id); }));
  EXPECT_FALSE(Admits(lost.key));
  EXPECT_TRUE(Admits(next.key));
  EXPECT_TRUE(owner->expiring.empty());
  EXPECT_FALSE(owner->down.contains(healthy.acceptor));
}

TEST_P(SharedKeys, PeersThatAreLostTogetherShareOneRotation) {
  const Granted kept = Grant(healthy);
  const std::array lost{Grant(Connect(NewSide(), *owner)), Grant(Connect(NewSide(), *owner))};
  owner->device->Revoke(lost[0].id, Quiet::kNo);
  const Granted next = Grant(healthy);
  owner->device->Revoke(lost[1].id, Quiet::kNo);
  RevokeQuietly(kept.id);
  ASSERT_TRUE(RunUntil([&] { return owner->revoked.size() == 3; }));
  EXPECT_FALSE(owner->expiring_keys.contains(next.id));
}

// The grant of the third key must not wait for the first to go, as that waits for the grant.
TEST_P(SharedKeys, TheSpareMayExpireBeforeEverybodyHasIt) {
  const Granted kept = Grant(healthy);
  std::vector<GrantId> lost;
  for (int round = 0; round < 2; ++round) {
    lost.push_back(Grant(Connect(NewSide(), *owner)).id);
    owner->device->Revoke(lost.back(), Quiet::kNo);
  }
  const Granted next = Grant(healthy);
  RevokeQuietly(kept.id);
  ASSERT_TRUE(RunUntil([&] { return owner->revoked.size() == 3; }));
  EXPECT_TRUE(Admits(next.key));
}

// The NIC gives the number of a withdrawn key to the next registration.
TEST_P(SharedKeys, NoFencedKeyComesBack) {
  for (const bool is_pool : {true, false}) {
    if (!is_pool) pool.region = owner->Register({.bytes = {pool.data, pool.bytes}}).value();
    std::vector<RemoteKey> fenced;
    for (int round = 0; round < 4; ++round) {
      const Granted grant = Grant(Connect(*peer, *owner));
      for (const RemoteKey& key : fenced) EXPECT_FALSE(Admits(key)) << is_pool << ' ' << round;
      Fence(*owner, grant.id);
      fenced.push_back(grant.key);
    }
  }
}

TEST_P(SharedKeys, TheyAllEndWithThePool) {
  const Granted grant = Grant(healthy);
  RevokeQuietly(grant.id);
  owner->Deregister(pool.region);
  EXPECT_FALSE(Admits(grant.key));
}

std::vector<std::string> Variants() {
  std::vector<std::string> devices;
  for (const std::string& device : DevicesThatRotateKeys()) {
    devices.push_back(device + std::string(kDecorated));
    if (device.starts_with("sim:")) devices.push_back(device + std::string(kSlow));
  }
  return devices;
}

INSTANTIATE_TEST_SUITE_P(Device, SharedKeys, ::testing::ValuesIn(Variants()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(SharedKeys);

}  // namespace
}  // namespace fenceline::test
