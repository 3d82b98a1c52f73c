// The contract of transport/device.h. Every device runs all of it. Where a provider is known to
// deviate, the test is skipped with the reason.
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "hw/fabric/fabric_device.h"
#include "tests/support/bare.h"

namespace fenceline::test {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

constexpr const char* kNoReads =
    "the device offers no reads, as fabric:tcp does not on libfabric 1.17";

class Conformance : public BareDevices {
 protected:
  void SetUp() override {
    BareDevices::SetUp();
    a = &NewSide();
    b = &NewSide();
    link = Connect(*a, *b);
  }

  const Limits& limits() const { return a->device->limits(); }
  // Fabric efa promises no passive target, because it may have to emulate writes.
  bool may_land_unpolled() const {
    return limits().passive_target || limits().provider == "efa rdm";
  }

  bool spares_other_links() const {
    return limits().fences_alone || (limits().rotates_keys && !EmulatesWrites());
  }

  // Runs until the first byte of `target` has landed, unless the device would move all of it in
  // that same poll. fabric:shm's one copy cannot be interrupted, so there the fence comes just
  // before it.
  bool RunIntoTheMiddleOf(const Segment& target) {
    if (limits().provider.starts_with("shm rdm")) return false;
    EXPECT_TRUE(RunUntil([&] { return target.data[0] != std::byte{0}; }));
    return true;
  }

  Side* a = nullptr;
  Side* b = nullptr;
  Link link;
};

TEST_P(Conformance, MessagesOfEverySizeArriveWholeInBothDirections) {
  for (const size_t size : {size_t{1}, size_t{64}, size_t{200}, limits().max_send_bytes}) {
    const std::string text = Pattern(size, size);
    EXPECT_EQ(Await(*a, Send(*a, link.dialler, text)), WorkError::kNone);
    EXPECT_EQ(Await(*b, Send(*b, link.acceptor, text)), WorkError::kNone);
    ASSERT_TRUE(RunUntil([&] { return !a->messages.empty() && !b->messages.empty(); }));
    EXPECT_THAT(std::exchange(a->messages, {}), ::testing::ElementsAre(text));
    EXPECT_THAT(std::exchange(b->messages, {}), ::testing::ElementsAre(text));
  }
}

TEST_P(Conformance, MoreMessagesThanReceiveBuffersAllArriveOnce) {
  b->polls = false;
  std::multiset<std::string> sent;
  for (int i = 0; i < 3000; ++i) {
    const Segment segment = a->Allocate(*sent.insert(std::to_string(i)));
    const Work work{.link = link.dialler, .local = {&segment, 1}};
    if (a->TryPost(work) != 0) continue;
    b->polls = true;
    Post(*a, work);
  }
  b->polls = true;
  ASSERT_TRUE(
      RunUntil([&] { return b->messages.size() >= sent.size() && a->outstanding.empty(); }));
  EXPECT_EQ(std::multiset(b->messages.begin(), b->messages.end()), sent);
}

// Providers count remote addresses from zero or from the target's pointer.
TEST_P(Conformance, AddressesAreRelativeToTheGrant) {
  const Segment whole = b->Allocate(8192);
  const Granted grant = b->Grant(link.acceptor, {whole.data + 1000, 5000, whole.region});
  const RemoteKey at{.address = grant.key.address + 24, .key = grant.key.key};
  EXPECT_EQ(Await(*a, Write(*a, link.dialler, a->Allocate("placed"), at)), WorkError::kNone);
  EXPECT_EQ(Text(whole), std::string(1024, '\0') + "placed" + std::string(8192 - 1030, '\0'));
}

TEST_P(Conformance, GatheredWritesAndScatteredReadsKeepTheirOrder) {
  std::vector<Segment> pieces;
  std::vector<Segment> copies;
  std::string joined;
  for (size_t i = 0; i < limits().max_segments; ++i) {
    pieces.push_back(a->Allocate(Pattern(70'001 + i, i)));
    copies.push_back(a->Allocate(pieces.back().bytes));
    joined += Text(pieces.back());
  }
  const Segment target = b->Allocate(joined.size());
  Work work{.opcode = Opcode::kWrite,
            .link = link.dialler,
            .local = pieces,
            .remote = b->Grant(link.acceptor, target).key};
  EXPECT_EQ(Await(*a, Post(*a, work)), WorkError::kNone);
  EXPECT_TRUE(Text(target) == joined);
  if (!limits().can_read) GTEST_SKIP() << kNoReads;
  work.opcode = Opcode::kRead;
  work.local = copies;
  EXPECT_EQ(Await(*a, Post(*a, work)), WorkError::kNone);
  for (size_t i = 0; i < pieces.size(); ++i) EXPECT_TRUE(Text(copies[i]) == Text(pieces[i]));
}

TEST_P(Conformance, ImmediateDataHasAll32BitsAndFollowsItsBytes) {
  for (const size_t size : {size_t{8}, 4 * kMiB}) {
    const Segment source = a->Allocate(Pattern(size, 3));
    const Segment target = b->Allocate(size);
    Post(*a, {.opcode = Opcode::kWrite,
              .has_immediate = true,
              .immediate = 0xfedcba98,
              .link = link.dialler,
              .local = {&source, 1},
              .remote = b->Grant(link.acceptor, target).key});
    ASSERT_TRUE(RunUntil([&] { return !b->immediates.empty(); }));
    EXPECT_THAT(std::exchange(b->immediates, {}), ::testing::ElementsAre(0xfedcba98));
    EXPECT_TRUE(Text(target) == Text(source));
  }
}

// Left to their defaults, libfabric's tcp and shm report success for a write that the target has
// not seen.
TEST_P(Conformance, AWriteSucceedsOnlyOnceItIsPlaced) {
  for (const size_t size : {size_t{8}, size_t{100'000}}) {
    const Segment source = a->Allocate(Pattern(size, 4));
    const Segment target = b->Allocate(size);
    b->polls = false;
    const uint64_t id = Write(*a, link.dialler, source, b->Grant(link.acceptor, target).key);
    if (limits().passive_target) {
      Await(*a, id);
    } else {
      Linger();
      EXPECT_TRUE(!a->completed.contains(id) || Text(target) == Text(source));
      EXPECT_TRUE(IsZero(Text(target)) || may_land_unpolled()) << "the target did not poll";
      b->polls = true;
    }
    EXPECT_EQ(Await(*a, id), WorkError::kNone);
    EXPECT_TRUE(Text(target) == Text(source));
  }
}

// A device may join neighbouring writes, and have only the last acknowledged.
TEST_P(Conformance, NoWriteOfABatchSucceedsBeforeItIsPlaced) {
  const Segment source = a->Allocate(Pattern(4000, 5));
  const Segment target = b->Allocate(source.bytes);
  const RemoteKey key = b->Grant(link.acceptor, target).key;
  std::vector<Segment> pieces;
  for (size_t at = 0; at < source.bytes; at += 100)
    pieces.push_back({source.data + at, 100, source.region});
  std::vector<Work> batch;
  for (const Segment& piece : pieces) {
    batch.push_back({.opcode = Opcode::kWrite,
                     .link = link.dialler,
                     .id = ++a->last_id,
                     .local = {&piece, 1},
                     .remote = {key.address + (piece.data - source.data), key.key}});
    a->outstanding[a->last_id] = link.dialler;
  }
  b->polls = limits().passive_target;
  std::span<const Work> rest = batch;
  // A device may take only some while its target does not poll.
  rest = rest.subspan(a->device->Post(rest));
  Linger();
  EXPECT_TRUE(b->polls || may_land_unpolled() || a->outstanding.size() == batch.size());
  b->polls = true;
  ASSERT_TRUE(RunUntil([&] {
    if (!rest.empty()) rest = rest.subspan(a->device->Post(rest));
    return rest.empty();
  }));
  for (const Work& work : batch) EXPECT_EQ(Await(*a, work.id), WorkError::kNone);
  EXPECT_TRUE(Text(target) == Text(source));
}

// Neither end's way out has room, and each owes the other answers.
TEST_P(Conformance, ReadsAndWritesMixInBothDirectionsUnderBackPressure) {
  if (!limits().can_read) GTEST_SKIP() << kNoReads;
  constexpr size_t kBytes = 400'000;
  const int rounds = simulated() ? 2 : 24;
  struct End {
    Side& side;
    LinkId link;
    Segment source = side.Allocate(Pattern(kBytes, side.memory.size()));
    Segment target = side.Allocate(kBytes);
    Segment read = side.Allocate(100);
    RemoteKey source_key = side.Grant(link, source).key;
    RemoteKey target_key = side.Grant(link, target).key;
  };
  End near{*a, link.dialler};
  End far{*b, link.acceptor};
  for (int round = 0; round < rounds; ++round) {
    for (const auto& [from, to] : {std::pair(&near, &far), {&far, &near}}) {
      Write(from->side, from->link, from->source, to->target_key);
      Read(from->side, from->link, from->read, to->source_key);
    }
  }
  ASSERT_TRUE(RunUntil([&] { return a->outstanding.empty() && b->outstanding.empty(); }));
  EXPECT_TRUE(a->down.empty() && b->down.empty());
  for (const auto& [from, to] : {std::pair(&near, &far), {&far, &near}}) {
    EXPECT_TRUE(Text(to->target) == Text(from->source));
    EXPECT_TRUE(Text(to->source).starts_with(Text(from->read)));
  }
}

class Forbidden : public Conformance {
 protected:
  void SetUp() override {
    if (EmulatesWrites())
      GTEST_SKIP() << "libfabric may crash on an emulated write that it refuses";
    Conformance::SetUp();
  }

  // fabric:shm on 1.17 never completes such a write, so it has until the link closes.
  void ExpectWriteIsRefused(const Segment& target, RemoteKey key, size_t bytes) {
    const uint64_t id = Write(*a, link.dialler, Filled(*a, bytes, 1), key);
    Linger();
    CloseAndWait(*a, link.dialler);
    EXPECT_TRUE(IsZero(Text(target)));
    if (limits().provider.starts_with("shm rdm 2") && a->completed.at(id) == WorkError::kNone) {
      GTEST_SKIP() << "no byte landed, but libfabric 2's shm reports success for a refused write";
    }
    EXPECT_NE(a->completed.at(id), WorkError::kNone);
  }
};

TEST_P(Forbidden, AWriteWithAWrongKey) {
  const Segment target = b->Allocate(8192);
  RemoteKey key = b->Grant(link.acceptor, target).key;
  key.key ^= 0x55;
  ExpectWriteIsRefused(target, key, 64);
}

TEST_P(Forbidden, AWritePastTheEndOfTheGrant) {
  const Segment target = b->Allocate(16384);
  ExpectWriteIsRefused(target, b->Grant(link.acceptor, {target.data, 8192, target.region}).key,
                       8193);
}

TEST_P(Forbidden, AWriteToAGrantForReading) {
  if (limits().provider.starts_with("efa") && strverscmp(LibfabricVersion()->c_str(), "2.5") < 0) {
    GTEST_SKIP() << "before libfabric 2.5, efa gives every key the right to write";
  }
  const Segment target = b->Allocate(8192);
  ExpectWriteIsRefused(target, b->Grant(link.acceptor, target, Rights::kRead).key, 8192);
}

// Provider shm has a path on which the initiator writes straight into the target, and checks no
// key.
TEST_P(Forbidden, AWriteAfterAQuietRevoke) {
  const Segment target = b->Allocate(8192);
  const Granted grant = b->Grant(link.acceptor, target);
  b->device->Revoke(grant.id, Quiet::kYes);
  ASSERT_TRUE(RunUntil([&] { return b->revoked.contains(grant.id); }));
  EXPECT_TRUE(b->down.empty());
  ExpectWriteIsRefused(target, grant.key, 8192);
}

// Closing the region alone lets all the rest land, and the write succeed.
TEST_P(Conformance, NoByteChangesAfterARevokeInTheMiddleOfA64MiBWrite) {
  const Segment target = b->Allocate(64 * kMiB);
  const Granted grant = b->Grant(link.acceptor, target);
  const uint64_t id = Write(*a, link.dialler, Filled(*a, target.bytes, 1), grant.key);
  const bool in_the_middle = RunIntoTheMiddleOf(target);
  Fence(*b, grant.id);
  if (in_the_middle && target.data[target.bytes - 1] != std::byte{0}) {
    ASSERT_TRUE(may_land_unpolled() && !simulated()) << "the write went on during the fence";
    GTEST_SKIP() << "the NIC finished the write before the fence, so this proves nothing";
  }
  std::memset(target.data, 0, target.bytes);
  Linger();
  CloseAndWait(*a, link.dialler);
  Linger();
  EXPECT_TRUE(IsZero(Text(target)));
  EXPECT_NE(a->completed.at(id), WorkError::kNone);
}

TEST_P(Conformance, NoByteIsReadAfterARevokeInTheMiddleOfARead) {
  if (!limits().can_read) GTEST_SKIP() << kNoReads;

  const Segment source = Filled(*b, 64 * kMiB, 1);
  const Segment target = a->Allocate(source.bytes);
  const Granted grant = b->Grant(link.acceptor, source);
  Read(*a, link.dialler, target, grant.key);
  RunIntoTheMiddleOf(target);
  Fence(*b, grant.id);
  std::memset(source.data, 2, source.bytes);
  Linger();
  CloseAndWait(*a, link.dialler);
  EXPECT_EQ(Text(target).find('\2'), std::string_view::npos);
}

// No action of the initiator recalls a write. Only the owner's fence does.
TEST_P(Conformance, AWriteThatOutlivesItsInitiatorIsStoppedByTheOwner) {
  const Segment source = Filled(*a, 200'000, 1);
  const Segment target = b->Allocate(source.bytes);
  const Granted grant = b->Grant(link.acceptor, target);
  b->polls = false;
  Post(*a, {.opcode = Opcode::kWrite,
            .has_immediate = true,
            .link = link.dialler,
            .local = {&source, 1},
            .remote = grant.key});
  CloseAndWait(*a, link.dialler);
  b->polls = true;
  Fence(*b, grant.id);
  std::memset(target.data, 0, target.bytes);
  b->immediates.clear();
  Linger();
  EXPECT_TRUE(IsZero(Text(target)));
  EXPECT_TRUE(b->immediates.empty());
}

// With cross-memory attach, fabric:shm's target reads the source when it gets round to it.
TEST_P(Conformance, ASourceIsNotReadAfterItsLinkClosed) {
  const Segment source = Filled(*a, 8 * kMiB, 1);
  const Segment target = b->Allocate(source.bytes);
  b->polls = false;
  Write(*a, link.dialler, source, b->Grant(link.acceptor, target).key);
  CloseAndWait(*a, link.dialler);
  std::memset(source.data, 2, source.bytes);
  b->polls = true;
  Linger();
  EXPECT_EQ(Text(target).find('\2'), std::string_view::npos);
}

TEST_P(Conformance, AReadDoesNotLandAfterItsLinkClosed) {
  if (!limits().can_read) GTEST_SKIP() << kNoReads;

  const Segment target = a->Allocate(8 * kMiB);
  b->polls = false;
  Read(*a, link.dialler, target, b->Grant(link.acceptor, Filled(*b, target.bytes, 1)).key);
  CloseAndWait(*a, link.dialler);
  std::memset(target.data, 0, target.bytes);
  b->polls = true;
  Linger();
  EXPECT_TRUE(IsZero(Text(target)));
}

// A dead peer gives no error, or "try again" for ever; in one process, provider shm crashes.
TEST_P(Conformance, WorkForAPeerThatIsGoneCompletesByTheClose) {
  const RemoteKey key = b->Grant(link.acceptor, b->Allocate(kMiB)).key;
  const Segment source = Filled(*a, kMiB, 1);
  const Work write{
      .opcode = Opcode::kWrite, .link = link.dialler, .local = {&source, 1}, .remote = key};
  a->completed.clear();
  // A passive target would take it at once.
  if (!may_land_unpolled()) Post(*a, write);
  b->device.reset();
  int tries = 0;
  EXPECT_TRUE(RunUntil([&] { return a->TryPost(write), ++tries == 50; }));
  CloseAndWait(*a, link.dialler);
  EXPECT_TRUE(a->outstanding.empty());
  EXPECT_FALSE(a->completed.empty());
  for (const auto& [id, error] : a->completed) EXPECT_NE(error, WorkError::kNone);
}

// An address vector gives a removed entry's number to the next peer, with the old work still going.
TEST_P(Conformance, TheNextPeerGetsNothingThatWasMeantForTheLast) {
  for (const Quiet quiet : {Quiet::kYes, Quiet::kNo}) {
    Side& old_peer = NewSide();
    const Link old_link = Connect(*a, old_peer);
    if (quiet == Quiet::kNo) {
      const RemoteKey key = old_peer.Grant(old_link.acceptor, old_peer.Allocate(kMiB)).key;
      old_peer.polls = false;
      Send(*a, old_link.dialler, "for the old peer");
      Write(*a, old_link.dialler, Filled(*a, kMiB, 1), key);
    }
    CloseAndWait(*a, old_link.dialler, quiet);
    old_peer.polls = true;

    Side& next = NewSide();
    const Link next_link = Connect(*a, next);
    EXPECT_NE(next_link.dialler, old_link.dialler);
    Send(*a, next_link.dialler, "for the next peer");
    Linger();
    EXPECT_THAT(next.messages, ::testing::ElementsAre("for the next peer"));
    EXPECT_THAT(old_peer.messages, ::testing::Not(::testing::Contains("for the next peer")));
  }
}

TEST_P(Conformance, AQuietCloseLeavesOtherLinksToTheSamePeerAlone) {
  const Link second = Connect(*a, *b);
  CloseAndWait(*a, link.dialler, Quiet::kYes);
  CloseAndWait(*b, link.acceptor, Quiet::kYes);
  EXPECT_EQ(Await(*a, Send(*a, second.dialler, "still here")), WorkError::kNone);
  EXPECT_TRUE(RunUntil([&] { return !b->messages.empty(); }));
  EXPECT_TRUE(a->expiring.empty() && b->expiring.empty());
}

TEST_P(Conformance, AFenceLetsOtherLinksFinishAndNewOnesOpen) {
  Side& c = NewSide();
  const Link other = Connect(c, *b);
  b->closes_expiring_links = false;
  const Granted grant = b->Grant(link.acceptor, b->Allocate(4096));
  b->device->Revoke(grant.id, Quiet::kNo);
  Linger();
  EXPECT_EQ(b->revoked.contains(grant.id), spares_other_links());
  EXPECT_EQ(b->expiring.contains(other.acceptor), !spares_other_links());
  const Link fresh = Connect(c, *b);
  const auto works = [&](const Link& used) {
    const RemoteKey key = b->Grant(used.acceptor, b->Allocate(64)).key;
    return Await(c, Write(c, used.dialler, c.Allocate("data"), key)) == WorkError::kNone;
  };
  EXPECT_TRUE(works(other));

  CloseAndWait(*b, other.acceptor, Quiet::kYes);
  EXPECT_TRUE(RunUntil([&] { return b->revoked.contains(grant.id); }));
  EXPECT_TRUE(works(fresh));
}

// A closed endpoint's completions may vanish or not, so it takes several rounds.
TEST_P(Conformance, AFenceFailsNoWorkOfAnotherEndpoint) {
  if (!spares_other_links()) GTEST_SKIP() << "its fence closes an endpoint that links share";
  const Segment source = Filled(*a, kMiB, 1);
  const Segment target = b->Allocate(kMiB);
  const RemoteKey key = b->Grant(link.acceptor, target).key;
  for (int round = 0; round < (simulated() ? 8 : 1); ++round) {
    Side& c = NewSide();
    const Link doomed = Connect(*a, c);
    const RemoteKey other = c.Grant(doomed.acceptor, c.Allocate(kMiB)).key;
    const uint64_t healthy = Write(*a, link.dialler, source, key);
    Write(*a, doomed.dialler, source, other);
    CloseAndWait(*a, doomed.dialler);
    EXPECT_EQ(Await(*a, healthy), WorkError::kNone);
  }
}

TEST_P(Conformance, AMalformedAddressIsAnError) {
  const LinkId id = a->Open({.dials = true, .local_host = "127.0.0.1"}).value().id;
  for (const char* address : {"", "x", "../../etc/passwd-and-more"}) {
    EXPECT_FALSE(a->device->Connect(id, address).ok()) << address;
  }
  CloseAndWait(*a, id, Quiet::kYes);
  EXPECT_EQ(Await(*a, Send(*a, link.dialler, "unharmed")), WorkError::kNone);
}

TEST_P(Conformance, ASleeperIsWokenByAnArrival) {
  if (simulated()) GTEST_SKIP() << "the simulator wakes its engine directly, and has no descriptor";
  Waits descriptors;
  Duration sleep{};
  ASSERT_TRUE(RunUntil([&] {
    descriptors.clear();
    return (sleep = b->device->Arm(Now(), descriptors)) > 0s;
  }));
  // A provider that cannot wake us naps. The device may still have a descriptor for its commands.
  if (descriptors.empty() || sleep <= 1ms) {
    EXPECT_LE(sleep, 10ms);
    return;
  }
  b->polls = false;
  Send(*a, link.dialler, "wake up");
  EXPECT_TRUE(RunUntil([&] { return poll(descriptors.data(), descriptors.size(), 0) > 0; }));
}

// Side::Poll() fails the test for an event that comes twice.
TEST_P(Conformance, EachOfManyCommandsEndsInOneEvent) {
  constexpr size_t kCount = 12;
  const std::span<std::byte> pages = b->memory.emplace_back(Pages::Allocate(8192).value()).bytes();
  std::vector<RegionId> regions;
  std::vector<LinkId> links;
  std::vector<GrantId> grants;
  const auto await = [&](const auto& ended, const auto& ids) {
    return RunUntil(
        [&] { return std::ranges::all_of(ids, [&](auto id) { return ended.contains(id); }); });
  };
  for (size_t i = 0; i < kCount; ++i) {
    regions.push_back(b->device->Register({.bytes = pages, .is_pool = i < 2}));
    // The options' text is gone before the link opens.
    links.push_back(b->device->OpenLink({.local_host = std::string("127.0.0.1")}));
  }
  ASSERT_TRUE(await(b->registered, regions) && await(b->opened, links));
  for (size_t i = 0; i < kCount; ++i) {
    ASSERT_EQ(b->registered[regions[i]].status.message() + b->opened[links[i]].status.message(),
              "");
  }
  // Several at once for each region, since those of a pool may share a key.
  for (size_t i = 0; i < kCount; ++i) {
    grants.push_back(b->device->Grant(links[i], regions[i % 4], pages, Rights::kReadWrite));
  }
  ASSERT_TRUE(await(b->granted, grants));
  for (size_t i = 0; i < kCount; ++i) {
    ASSERT_EQ(b->granted[grants[i]].status.message(), "");
    b->device->Revoke(grants[i], i % 2 == 0 ? Quiet::kYes : Quiet::kNo);
    b->Close(links[i], i % 2 == 0 ? Quiet::kYes : Quiet::kNo);
  }
  ASSERT_TRUE(await(b->revoked, grants) && await(b->closed, links));
  for (const RegionId region : regions) b->device->Deregister(region);
  EXPECT_TRUE(await(b->deregistered, regions));
  Linger();
}

// Whoever blocks on a command sleeps as Arm() says, and must not oversleep.
TEST_P(Conformance, ASleeperIsWokenByTheEndOfACommand) {
  const std::span<std::byte> pages = b->memory.emplace_back(Pages::Allocate(kMiB).value()).bytes();
  const RegionId region = b->device->Register({.bytes = pages});
  while (!b->registered.contains(region)) {
    Waits descriptors;
    const Duration sleep = b->device->Arm(Now(), descriptors);
    if (simulated()) {
      ASSERT_LT(sleep, kPatience);
      b->world->Advance(Now() + sleep);
    } else if (sleep > kPatience) {
      ASSERT_GT(poll(descriptors.data(), descriptors.size(), kPatience / 1ms), 0);
    }
    b->Poll();
  }
}

TEST_P(Conformance, ACommandThatFailsSaysSoInItsEvent) {
  // No NIC can pin it, and no other device takes a GPU's memory.
  void* nothing = mmap(nullptr, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const MemoryRange unusable{.bytes = {static_cast<std::byte*>(nothing), 4096},
                             .gpu = limits().reaches_gpu_memory ? -1 : 0};
  EXPECT_FALSE(b->Register(unusable).ok());
  munmap(nothing, 4096);

  const Segment target = b->Allocate(4096);
  Fence(*b, b->Grant(link.acceptor, target).id);
  EXPECT_THROW(b->Grant(link.acceptor, target), Error) << "the link is down";
  // The failed grant needs no revoke.
  b->Deregister(target.region);
}

TEST_P(Conformance, ALinkClosesUnderAPendingGrant) {
  for (const bool is_pool : {false, true}) {
    for (const Quiet quiet : {Quiet::kYes, Quiet::kNo}) {
      const LinkId doomed = Connect(*a, *b).acceptor;
      const std::span<std::byte> pages =
          b->memory.emplace_back(Pages::Allocate(4 * kMiB).value()).bytes();
      const RegionId region = b->Register({.bytes = pages, .is_pool = is_pool}).value();
      const std::array grants{b->device->Grant(doomed, region, pages, Rights::kReadWrite),
                              b->device->Grant(doomed, region, pages, Rights::kReadWrite)};
      CloseAndWait(*b, doomed, quiet);
      for (const GrantId grant : grants) {
        ASSERT_TRUE(RunUntil([&] { return b->granted.contains(grant); }));
        if (b->granted[grant].status.ok()) Fence(*b, grant);
      }
      b->Deregister(region);
    }
  }
}

TEST_P(Conformance, TrafficAndFencesGoOnDuringALongRegistration) {
  Side& owner = NewSide({}, {.pin_time_per_gigabyte = 10s});
  const Link used = Connect(*a, owner);
  const Segment target = owner.Allocate(4);
  const Granted grant = owner.Grant(used.acceptor, target);
  const TimePoint start = Now();
  const RegionId region = owner.device->Register(
      {.bytes = owner.memory.emplace_back(Pages::Allocate(160 * kMiB).value()).bytes()});
  EXPECT_EQ(Await(*a, Write(*a, used.dialler, a->Allocate("data"), grant.key)), WorkError::kNone);
  EXPECT_EQ(Await(owner, Send(owner, used.acceptor, "still here")), WorkError::kNone);
  Fence(owner, grant.id);
  EXPECT_EQ(Text(target), "data");
  EXPECT_FALSE(simulated() && owner.registered.contains(region));
  ASSERT_TRUE(RunUntil([&] { return owner.registered.contains(region); }));
  EXPECT_TRUE(!simulated() || Now() - start > 1600ms);
}

TEST_P(Conformance, ADeviceIsDestroyedWithEveryKindOfCommandPending) {
  const Link second = Connect(*a, *b);
  const Segment target = b->Allocate(kMiB);
  const Segment unused = b->Allocate(kMiB);
  const Granted grant = b->Grant(link.acceptor, target);
  const Granted revoked = b->Grant(second.acceptor, target);
  b->device->Register({.bytes = b->memory.emplace_back(Pages::Allocate(kMiB).value()).bytes()});
  b->device->Deregister(unused.region);
  b->device->OpenLink({.local_host = "127.0.0.1"});
  b->device->Grant(link.acceptor, target.region, {target.data, target.bytes}, Rights::kRead);
  b->device->Revoke(revoked.id, Quiet::kNo);
  b->Close(second.acceptor);
  b->Poll();
  b->device->OpenLink({.local_host = "127.0.0.1"});
  b->device.reset();

  const Segment source = Filled(*a, 64, 1);
  a->TryPost(
      {.opcode = Opcode::kWrite, .link = link.dialler, .local = {&source, 1}, .remote = grant.key});
  Linger();
  EXPECT_TRUE(IsZero(Text(target)));
}

TEST_P(Conformance, ASocketWithAnUnknownTokenIsNotTaken) {
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  // The token of a link that is up has been used.
  for (const std::string& token : {Pattern(kLinkTokenBytes, 1), b->opened[link.acceptor].address}) {
    EXPECT_FALSE(b->device->AdoptSocket(socket, token));
    EXPECT_TRUE(socket);
  }
}

// Installed before any provider has loaded.
void OwnHandler(int /*signal*/) {}
const bool kHandlerInstalled = std::signal(SIGINT, OwnHandler) != SIG_ERR;

TEST_P(Conformance, TheApplicationKeepsItsSignalHandlers) {
  struct sigaction action{};
  ASSERT_TRUE(kHandlerInstalled);
  sigaction(SIGINT, nullptr, &action);
  EXPECT_EQ(action.sa_handler, &OwnHandler);
}

std::vector<std::string> BareAndDecorated() {
  std::vector<std::string> devices = AllDevices();
  for (const std::string& device : AllDevices()) {
    if (device == "sim:srd" || device == "tcp" || device == "shm" || device == "verbs")
      devices.push_back(device + std::string(kDecorated));
    if (device.starts_with("sim:")) devices.push_back(device + std::string(kSlow));
  }
  return devices;
}

INSTANTIATE_TEST_SUITE_P(Device, Conformance, ::testing::ValuesIn(BareAndDecorated()),
                         ParameterName);
INSTANTIATE_TEST_SUITE_P(Device, Forbidden, ::testing::ValuesIn(BareAndDecorated()), ParameterName);

}  // namespace
}  // namespace fenceline::test
