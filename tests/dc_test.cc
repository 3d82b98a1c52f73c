// What only the dc device does. It runs where FENCELINE_TEST_DEVICES names it: `ci/test --nic mlx5
// dc`.
#include <sys/mman.h>

#include <algorithm>

#include "tests/support/bare.h"
#include "transport/base/descriptor.h"
#include "transport/public_target.h"

namespace fenceline::test {
namespace {

class Dc : public BareDevices {};

TEST_P(Dc, ManyPeersShareTwoInitiators) {
  Side& hub = NewSide(":initiators=2");
  const Segment source = Filled(hub, 100'000, 7);
  std::vector<std::tuple<LinkId, Segment, RemoteKey>> peers;
  for (int i = 0; i < 12; ++i) {
    Side& peer = NewSide();
    const Link link = Connect(hub, peer);
    const Segment target = peer.Allocate(source.bytes);
    peers.emplace_back(link.dialler, target, peer.Grant(link.acceptor, target).key);
  }
  // No link may starve, although each would post for ever.
  std::vector<int> posted(peers.size());
  ASSERT_TRUE(RunUntil([&] {
    for (size_t i = 0; i < peers.size(); ++i) {
      const auto& [link, target, key] = peers[i];
      posted[i] += hub.TryPost({.opcode = Opcode::kWrite,
                                .has_immediate = i % 2 == 0,
                                .link = link,
                                .local = {&source, 1},
                                .remote = key}) != 0;
    }
    std::set<LinkId> busy;
    for (const auto& entry : hub.outstanding) busy.insert(entry.second);
    EXPECT_LE(busy.size(), 2U);
    return std::ranges::min(posted) >= 20;
  }));
  ASSERT_TRUE(RunUntil([&] { return hub.outstanding.empty(); }));
  for (const auto& entry : hub.completed) EXPECT_EQ(entry.second, WorkError::kNone);
  for (const auto& peer : peers) EXPECT_TRUE(Text(std::get<1>(peer)) == Text(source));
}

TEST_P(Dc, AFailedInitiatorIsRecoveredAndFailsNoOtherPeersWork) {
  Side& hub = NewSide(":initiators=1");
  Side& healthy = NewSide();
  Side& other = NewSide();
  const Link good = Connect(hub, healthy);
  for (size_t round = 1; round <= 5; ++round) {
    const Link bad = Connect(hub, other);
    const uint64_t refused =
        Write(hub, bad.dialler, Filled(hub, 64, 1), {.address = 4096, .key = 0x7777});
    const Segment text = hub.Allocate("for the healthy peer");
    uint64_t sent = hub.TryPost({.link = good.dialler, .local = {&text, 1}});
    EXPECT_EQ(Await(hub, refused), WorkError::kRemoteAccess);
    CloseAndWait(hub, bad.dialler);
    if (sent == 0) sent = Post(hub, {.link = good.dialler, .local = {&text, 1}});
    EXPECT_EQ(Await(hub, sent), WorkError::kNone);
    EXPECT_TRUE(RunUntil([&] { return healthy.messages.size() == round; }));
  }
  EXPECT_FALSE(hub.down.contains(good.dialler));
  EXPECT_TRUE(other.down.empty()) << "a target outlives an initiator's mistake";
}

TEST_P(Dc, NoKeyComesBack) {
  Side& a = NewSide();
  Side& b = NewSide();
  const Link link = Connect(a, b);
  const Segment target = b.Allocate(64);
  std::set<uint64_t> keys;
  for (int i = 0; i < 1000; ++i) {
    const Granted grant = b.Grant(link.acceptor, target);
    ASSERT_TRUE(keys.insert(grant.key.key).second) << i;
    b.device->Revoke(grant.id, Quiet::kYes);
    ASSERT_TRUE(RunUntil([&] { return b.revoked.contains(grant.id); }));
  }
}

// No window covers a dma-buf, so each grant is a registration, and takes the last one's key.
TEST_P(Dc, AnOldKeyFindsNothingInAnotherPartOfAPool) {
  if (secure_getenv("FENCELINE_NIC") == nullptr) GTEST_SKIP() << "there is no real dma-buf at hand";
  constexpr size_t kGiB = size_t{1} << 30;
  Side& a = NewSide();
  const Segment late = a.Allocate("late");
  const Pages names = Pages::Allocate(17 * kGiB).value();
  const Descriptor file(memfd_create("dma-buf", 0));
  ASSERT_EQ(ftruncate(file.get(), 17 * kGiB), 0);
  const MemoryRange pool{.bytes = names.bytes(), .dmabuf = file.get()};
  for (const size_t distance : {size_t{0}, kGiB, 2 * kGiB, 8 * kGiB, 16 * kGiB}) {
    Side& b = NewSide();
    const auto piece = [&](size_t offset) {
      const MemoryRange part = pool.Part(pool.bytes.subspan(offset, 4096));
      return Segment{part.bytes.data(), 4096, b.Register(part).value()};
    };
    const Segment high = piece(distance);
    const Segment low = piece(0);
    const Link first = Connect(a, b);
    const Link second = Connect(a, b);
    // The first fence flushes, and that takes keys of its own.
    Fence(b, b.Grant(Connect(a, b).acceptor, low).id);
    const Granted old = b.Grant(first.acceptor, high);
    Fence(b, old.id);
    ASSERT_EQ(b.Grant(second.acceptor, low).key.key, old.key.key);
    EXPECT_EQ(Await(a, Write(a, second.dialler, late, old.key)), WorkError::kRemoteAccess);
    b.device = nullptr;
  }
  std::string found(4, 'x');
  EXPECT_EQ(pread(file.get(), found.data(), 4, 0), 4);
  EXPECT_TRUE(IsZero(found));
}

// As after a reset of the NIC or a restart: only the key and the address tell tokens apart.
TEST_P(Dc, NoTokenOfAnEarlierDeviceComesBack) {
  const Pages buffer = Pages::Allocate(4096).value();
  for (const bool read_only : {false, true}) {
    std::set<std::pair<uint64_t, uint64_t>> issued;
    for (int life = 0; life < 4; ++life) {
      Side& owner = NewSide();
      const LinkId door = owner.Open({.public_key = 0xffeeddcc}).value().id;
      const RegionId region =
          owner.Register({.bytes = buffer.bytes(), .read_only = read_only}).value();
      for (int i = 0; i < 100; ++i) {
        const Granted grant =
            owner.Grant(door, {buffer.bytes().data(), 4096, region}, Rights::kRead);
        ASSERT_TRUE(issued.emplace(grant.key.key, grant.key.address).second) << life << " " << i;
        owner.device->Revoke(grant.id, Quiet::kYes);
        ASSERT_TRUE(RunUntil([&] { return owner.revoked.contains(grant.id); }));
      }
      owner.device = nullptr;
    }
  }
}

TEST_P(Dc, APublicLinkNeedsItsKeyAndTakesNoMessages) {
  Side& owner = NewSide();
  Side& user = NewSide(":timeout=10:retries=1:rnr-retries=0");
  const OpenedLink door = owner.Open({.public_key = 0xffeeddcc}).value();
  EXPECT_NE(PublicTarget::FromAddress(door.address)->number, 0U);
  const Segment target = owner.Allocate(4);
  const RemoteKey key = owner.Grant(door.id, target).key;
  const auto dial = [&](uint64_t dc_key) {
    const LinkId id = user.Open({.dials = true, .public_key = dc_key}).value().id;
    EXPECT_EQ(user.device->Connect(id, door.address).message(), "");
    EXPECT_TRUE(RunUntil([&] { return user.up.contains(id); }));
    return id;
  };
  EXPECT_NE(Await(user, Write(user, dial(1), user.Allocate("evil"), key)), WorkError::kNone);
  EXPECT_NE(Await(user, Send(user, dial(0xffeeddcc), "a message")), WorkError::kNone);
  EXPECT_TRUE(IsZero(Text(target)) && owner.messages.empty());
  EXPECT_EQ(Await(user, Write(user, dial(0xffeeddcc), user.Allocate("good"), key)),
            WorkError::kNone);
  EXPECT_EQ(Text(target), "good");
}

// The virtual NIC takes any descriptor that can be mapped.
TEST_P(Dc, ADmaBufIsReachedThroughAKeyOfItsOwn) {
  if (secure_getenv("FENCELINE_NIC") == nullptr) GTEST_SKIP() << "there is no real dma-buf at hand";
  Side& a = NewSide();
  Side& b = NewSide();
  const Link link = Connect(a, b);
  const Descriptor file(memfd_create("dma-buf", 0));
  ASSERT_EQ(ftruncate(file.get(), 8192), 0);
  Segment names = b.Allocate(4096);
  names.region =
      b.Register({.bytes = {names.data, names.bytes}, .dmabuf = file.get(), .dmabuf_offset = 4096})
          .value();
  const RemoteKey key = b.Grant(link.acceptor, {names.data + 8, 4, names.region}).key;
  EXPECT_EQ(Await(a, Write(a, link.dialler, a.Allocate("data"), key)), WorkError::kNone);
  std::string found(4, '\0');
  EXPECT_EQ(pread(file.get(), found.data(), 4, 4096 + 8), 4);
  EXPECT_EQ(found, "data");
}

std::vector<std::string> DcDevices() {
  std::vector<std::string> devices = RealDevices();
  std::erase_if(devices, [](const std::string& name) { return !name.starts_with("dc"); });
  return devices;
}

INSTANTIATE_TEST_SUITE_P(Device, Dc, ::testing::ValuesIn(DcDevices()), ParameterName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Dc);

}  // namespace
}  // namespace fenceline::test
