// GPU memory as its users see it, on every device. Without FENCELINE_LIBCUDA it runs on a real GPU.
#include <algorithm>

#include "tests/gpu/memory.h"
#include "tests/support/command.h"
#include "tests/support/transfer_pair.h"
#include "transport/base/random.h"

namespace fenceline::test {
namespace {

using transfer::Op;

class OnGpu : public ::testing::TestWithParam<std::string> {
 protected:
  explicit OnGpu(const std::string& faults = "")
      : to{rig.Start("target", {.faults = faults}), std::string(100, '.')},
        from{rig.Start("initiator", {.faults = faults}), Pattern(100, 1)} {}

  static Memory Register(PoolAgent& side, Tensor& tensor) {
    return side.engine.Register(std::array{tensor.region()}).value();
  }

  void ExpectHostWorkSucceeds() {
    const transfer::Segment pool = from.agent.Open(to.address, "pool").value();
    EXPECT_EQ(Finish(rig, Move(from, pool, {{0, 0, 100}}, {.notify = ""})).status.message(), "");
    EXPECT_EQ(to.bytes, from.bytes);
  }

  Rig rig{GetParam()};
  PoolAgent to;
  PoolAgent from;
};

TEST_P(OnGpu, RegisterTellsItsKindAndRefusesWhatIsNotThere) {
  Tensor host(Where::kHost, Pattern(100, 1));
  Tensor first(Where::kGpu, Pattern(5000, 2));
  Tensor last(Where::kLastGpu, Pattern(5000, 3));
  const Memory memory =
      from.engine.Register(std::array{first.region(), host.region(), last.region()}).value();
  EXPECT_EQ(memory.gpu(0), 0);
  EXPECT_EQ(memory.gpu(1), -1);
  EXPECT_EQ(memory.gpu(2), LastGpu());

  const auto refusal = [&](void* data, size_t bytes, const MemoryOptions& options = {}) {
    return from.engine.Register(data, bytes, options).status().message();
  };
  Tensor expandable(Where::kExpandable, Pattern(2 * Tensor::kChunk, 4));
  EXPECT_THAT(refusal(expandable.data(), 2 * Tensor::kChunk + 1),
              HasSubstr("only 4194304 of the 4194305 bytes"));
  EXPECT_THAT(refusal(first.data(), 10, {.gpu = 7}), HasSubstr("lies on GPU 0, and not on 7"));
  Tensor freed(Where::kGpu, Pattern(2 * Tensor::kChunk, 5));
  freed.Free();
  EXPECT_THAT(refusal(freed.data(), 100), HasSubstr("were not freed"));

  const internal::CudaContext context(0);
  void* managed = nullptr;
  CallDriver("cuMemAllocManaged", &managed, size_t{4096}, 1U);
  EXPECT_THAT(refusal(managed, 4096), HasSubstr("managed memory"));
  CallDriver("cuMemFree_v2", managed);

  const Memory alone = Register(from, first);
  rpc::Client client = rpc::Client::Connect(from.engine, {.shards = {to.address}}).value();
  EXPECT_THAT(
      client.Start({.request = alone.bytes(), .memory = &alone}, [](auto&) {}).status().message(),
      HasSubstr("give host memory here"));
}

// Each region of ours meets each of theirs, and starts in the middle of a page.
TEST_P(OnGpu, BytesOfEverySizeMoveBetweenEveryKindAndAreThereWhenItIsSaid) {
  constexpr size_t kShare = (1 << 20) + 80'000;
  constexpr size_t kSkipped = 77;
  constexpr std::array kKinds = {Where::kHost, Where::kGpu, Where::kLastGpu, Where::kExpandable};
  std::deque<Tensor> ours;
  std::deque<Tensor> theirs;
  std::array<std::vector<MemoryRegion>, 2> regions;
  std::vector<std::string> expected;
  for (const Where where : kKinds) {
    ours.emplace_back(where, Pattern(kSkipped + 4 * kShare, ours.size()));
    theirs.emplace_back(where, expected.emplace_back(kSkipped + 4 * kShare, '.'));
    regions[0].push_back({ours.back().data() + kSkipped, 4 * kShare});
    regions[1].push_back({theirs.back().data() + kSkipped, 4 * kShare});
  }
  const Memory local = from.engine.Register(regions[0]).value();
  const Memory remote = to.engine.Register(regions[1]).value();
  const transfer::Exposure exposure = to.agent.Expose("all", remote).value();
  const transfer::Segment segment = from.agent.Open(to.address, "all").value();

  std::deque<std::vector<transfer::Block>> lists;
  std::vector<transfer::RegionPair> pairs;
  std::vector<std::string> read_back(4, expected[0]);
  for (uint32_t i = 0; i < 16; ++i) {
    std::vector<transfer::Block>& blocks = lists.emplace_back();
    uint64_t at = 0;
    for (const uint64_t size : {1, 0, 255, 4096, 70'001, (1 << 20) + 1}) {
      blocks.push_back({i % 4 * kShare + at, i / 4 * kShare + at, size});
      const std::string bytes = ours[i / 4].Get(kSkipped + blocks.back().local, size);
      expected[i % 4].replace(kSkipped + blocks.back().remote, size, bytes);
      read_back[i / 4].replace(kSkipped + blocks.back().local, size, bytes);
      at += size + size % 3;
    }
    pairs.push_back({i / 4, i % 4, blocks});
  }
  to.on_notification = [&] {
    for (size_t i = 0; i < 4; ++i) EXPECT_TRUE(theirs[i].Get() == expected[i]) << "region " << i;
  };
  EXPECT_EQ(Finish(rig, Move(from, segment, {}, {.memory = &local, .notify = "", .regions = pairs}))
                .status.message(),
            "");
  EXPECT_EQ(to.notifications.size(), 1U);

  for (Tensor& tensor : ours) tensor.Set(0, std::string(kSkipped + 4 * kShare, '.'));
  bool is_done = false;
  const auto on_done = [&](const transfer::Report& report) {
    EXPECT_EQ(report.status.message(), "");
    for (size_t i = 0; i < 4; ++i) EXPECT_TRUE(ours[i].Get() == read_back[i]) << "region " << i;
    is_done = true;
  };
  const transfer::Batch read{.op = Op::kRead,
                             .memory = &local,
                             .segment = &segment,
                             .timeout = kPatience,
                             .regions = pairs};
  ASSERT_TRUE(from.agent.Submit(read, on_done).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return is_done; }));
}

TEST_P(OnGpu, ATokenReachesIt) {
  Tensor object(Where::kGpu, std::string(9000, '.'));
  Tensor source(Where::kGpu, Pattern(9000, 1));
  const Memory remote = Register(to, object);
  const Memory local = Register(from, source);
  token::Agent client = token::Agent::Start(to.engine).value();
  token::Agent server = token::Agent::Start(from.engine).value();
  token::Token token = client.Issue(remote, token::Access::kWrite).value();
  std::optional<Status> status;
  const token::Request request{.op = Op::kWrite,
                               .token = token.text(),
                               .memory = &local,
                               .bytes = 9000,
                               .timeout = kPatience};
  ASSERT_TRUE(server.Submit(request, [&](const Status& done) { status = done; }).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return status.has_value(); }));
  EXPECT_EQ(status.value_or(Status()).message(), "");
  bool safe = false;
  ASSERT_TRUE(token.Revoke([&] { safe = true; }).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return safe; }));
  EXPECT_TRUE(object.Get() == source.Get());
}

TEST_P(OnGpu, MemoryThatIsFreedTooEarlyIsRefusedAndCrashesNothing) {
  if (IsNic(GetParam()) && !HasStandIn()) GTEST_SKIP() << "a NIC keeps what it has pinned";
  const Lacking dma_buf("old");
  Tensor tensor(Where::kGpu, Pattern(2 * Tensor::kChunk, 2));
  const Memory local = Register(from, tensor);
  const Memory remote = Register(to, tensor);
  const transfer::Exposure exposure = to.agent.Expose("gpu", remote).value();
  const transfer::Segment segment = from.agent.Open(to.address, "gpu").value();
  const std::vector<transfer::Block> blocks = {{0, 0, 10}, {50, 50, 10}};
  EXPECT_TRUE(Finish(rig, Move(from, segment, blocks)).status.ok());
  tensor.Free();
  EXPECT_THAT(
      from.agent.Run({.memory = &local, .segment = &segment, .blocks = blocks}).status.message(),
      HasSubstr("was freed while it was registered"));
  EXPECT_THAT(to.agent.Expose("again", remote).status().message(), HasSubstr("was freed"));
  EXPECT_THAT(Finish(rig, Move(from, segment, blocks)).status.message(),
              HasSubstr("at the peer, the GPU"));
  ExpectHostWorkSucceeds();
}

// A freed tensor's first and last chunks stay mapped if its neighbours have a part of them.
TEST_P(OnGpu, AnExpandableSegmentThatLosesAChunkIsRefusedAndCrashesNothing) {
  if (IsNic(GetParam()) && !HasStandIn()) GTEST_SKIP() << "a NIC keeps what it has pinned";
  constexpr size_t kChunks = 5;
  const Lacking dma_buf("old");
  PoolAgent hasty(rig.Start("hasty"), from.bytes, {.retries = 0});
  for (const size_t lost : {0, 1, 2, 4}) {
    SCOPED_TRACE(lost);
    Tensor tensor(Where::kExpandable, std::string(kChunks * Tensor::kChunk, 'x'));
    const Memory local = Register(hasty, tensor);
    const Memory remote = Register(to, tensor);
    const transfer::Exposure exposure = to.agent.Expose(std::to_string(lost), remote).value();
    // The second block starts in the chunk before.
    const uint64_t start = lost * Tensor::kChunk - (lost > 0 ? 5 : 0);
    const auto write_to_it = [&](PoolAgent& side) {
      const transfer::Segment segment = side.agent.Open(to.address, exposure.name()).value();
      return Finish(rig, Move(side, segment, {{0, 100, 10}, {50, start, 10}})).status;
    };
    const auto expect_refused = [&] {
      EXPECT_FALSE(write_to_it(hasty).ok());
      const transfer::Segment pool = hasty.agent.Open(to.address, "pool").value();
      const std::vector<transfer::Block> blocks = {{100, 0, 10}, {start, 50, 10}};
      // Only the copy finds a hole that is not at the start, the middle or the end.
      if (lost == 1) {
        EXPECT_FALSE(Finish(rig, Move(hasty, pool, blocks, {.memory = &local})).status.ok());
        return;
      }
      EXPECT_THAT(
          hasty.agent.Run({.memory = &local, .segment = &pool, .blocks = blocks}).status.message(),
          HasSubstr("was freed while it was registered"));
    };
    EXPECT_EQ(write_to_it(from).message(), "");
    tensor.Unmap(lost);
    expect_refused();
    tensor.Map(lost);
    tensor.Set(lost * Tensor::kChunk, "another's");
    expect_refused();
    EXPECT_EQ(tensor.Get(lost * Tensor::kChunk, 9), "another's");
  }
  ExpectHostWorkSucceeds();
}

TEST_P(OnGpu, TheFaultLayerDoesNotTouchIt) {
  PoolAgent reader(rig.Start("reader", {.faults = "corrupt every=1"}), "unused");
  Tensor tensor(Where::kGpu, std::string(100, 'x'));
  const Memory local = Register(reader, tensor);
  const transfer::Segment pool = reader.agent.Open(to.address, "pool").value();
  EXPECT_TRUE(Finish(rig, Move(reader, pool, {{0, 0, 100}}, {.op = Op::kRead, .memory = &local}))
                  .status.ok());
  EXPECT_EQ(tensor.Get(), to.bytes);
}

TEST_P(OnGpu, TheBenchmarkChecksAndCompares) {
  const Json result = Json::parse(Fenceline({"bench", "transfer", "--memory", "gpu", "--device",
                                             GetParam(), "--batch=4", "--seconds=0.2", "--json"})
                                      .out);
  EXPECT_EQ(result["wrong"], 0);
  EXPECT_EQ(result["failed"], 0);
  EXPECT_GT(result["checked"], 0);
  EXPECT_GT(result["cuda_memcpy_bytes_per_s"], 0);
  EXPECT_GT(result["host_bytes_per_s"], 0);
}

class LateCopies : public OnGpu {
 protected:
  void SetUp() override {
    if (!HasStandIn()) GTEST_SKIP() << "only the stand-in driver can hold copies back";
  }

  // So that a NIC has to stage too.
  Lacking dma_buf{"old"};
  Tensor pages{Where::kGpu, std::string(200, '.')};
};

TEST_P(LateCopies, ATakeBackWaitsForThem) {
  const Memory cache = Register(to, pages);
  transfer::Exposure loan = to.agent.Lend(cache, 100, std::vector<uint32_t>{1}).value();
  const transfer::Segment segment = from.agent.Open(to.address, loan.name()).value();
  std::optional<HeldCopies> held(std::in_place);
  const std::shared_ptr<Moved> batch = Move(from, segment, {{0, 0, 100}});
  ASSERT_TRUE(rig.RunUntil(HeldCopies::AreWaiting));
  ExpectHostWorkSucceeds();
  EXPECT_EQ(batch->answers, 0);

  rig.Pause(from.engine);
  std::optional<std::string> when_safe;
  ASSERT_TRUE(loan.TakeBack([&] { when_safe = pages.Get(); }).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return to.engine.counters().at("fences_by_device") > 0; }));
  rig.RunFor(50ms);
  EXPECT_FALSE(when_safe);
  held.reset();
  ASSERT_TRUE(rig.RunUntil([&] { return when_safe.has_value(); }));
  EXPECT_EQ(when_safe, std::string(100, '.') + from.bytes);

  pages.Set(0, std::string(200, 'x'));
  rig.Resume(from.engine);
  EXPECT_FALSE(Finish(rig, batch).status.ok());
  EXPECT_EQ(pages.Get(), std::string(200, 'x'));
}

TEST_P(LateCopies, ABatchThatFailsIsAnsweredAtOnceAndReleasedAfterThem) {
  const Memory local = Register(from, pages);
  const transfer::Segment pool = from.agent.Open(to.address, "pool").value();
  for (const Op op : {Op::kRead, Op::kWrite}) {
    const uint64_t fences = from.engine.counters().at("fences_by_device");
    std::optional<HeldCopies> held(std::in_place);
    const auto batch = Move(from, pool, {{0, 0, 100}}, {.op = op, .memory = &local});
    ASSERT_TRUE(rig.RunUntil(HeldCopies::AreWaiting));
    ASSERT_TRUE(from.agent.Cancel(batch->id));
    ASSERT_TRUE(
        rig.RunUntil([&] { return from.engine.counters().at("fences_by_device") > fences; }));
    rig.RunFor(50ms);
    EXPECT_EQ(batch->failures, 1);
    EXPECT_EQ(batch->answers, 0);
    held.reset();
    EXPECT_EQ(Finish(rig, batch).status.code(), Code::kCancelled);
  }
}

TEST_P(LateCopies, PeersThatComeAndGoUnpinNothingAndShareTheirSlots) {
  const auto unpinnings = FromDriver<int()>("StandInUnpinnings");
  const auto resources = FromDriver<int()>("StandInResources");
  const int before = unpinnings();
  const Memory remote = Register(to, pages);
  const transfer::Exposure exposure = to.agent.Expose("gpu", remote).value();
  constexpr int kPeers = 12;
  for (int peer = 0; peer < kPeers; ++peer) {
    PoolAgent visitor(rig.Start("visitor"), Pattern(200, peer + 1));
    {
      const transfer::Segment segment = visitor.agent.Open(to.address, "gpu").value();
      EXPECT_TRUE(Finish(rig, Move(visitor, segment, {{0, 0, 200}})).status.ok());
    }
    EXPECT_EQ(pages.Get(0, 200), visitor.bytes);
    visitor.agent = {};
    ASSERT_TRUE(rig.RunUntil([&] { return to.engine.counters().at("lanes_open") == 0; }));
  }
  EXPECT_EQ(unpinnings(), before);
  EXPECT_LT(resources(), kPeers);
}

TEST_P(LateCopies, NothingOfTheDriversIsLeftWhenTheEnginesHaveClosed) {
  Tensor other(Where::kLastGpu, Pattern(200, 1));
  const auto resources = FromDriver<int()>("StandInResources");
  {
    const Memory remote = Register(to, pages);
    const Memory local = Register(from, other);
    const transfer::Exposure exposure = to.agent.Expose("gpu", remote).value();
    const transfer::Segment segment = from.agent.Open(to.address, "gpu").value();
    EXPECT_TRUE(Finish(rig, Move(from, segment, {{0, 0, 200}}, {.memory = &local})).status.ok());
    Move(from, segment, {{0, 0, 200}}, {.memory = &local});
    EXPECT_GT(resources(), 2);
    from.engine.Close();
    to.engine.Close();
  }
  pages.Free();
  other.Free();
  EXPECT_EQ(resources(), 0);
}

class GpuMemoryUnderFaults : public OnGpu {
 protected:
  GpuMemoryUnderFaults()
      : OnGpu("seed " + std::to_string(Seed()) +
              "; completion-error rate=0.004; lost-ack rate=0.002; link-down rate=0.002; "
              "partial-post rate=0.02; duplicate rate=0.02; reorder rate=0.02") {}
};

// Pages are lent, written and taken back at random moments, and then are another's at once.
TEST_P(GpuMemoryUnderFaults, PagesThatWereTakenBackStayAsTheyAre) {
  constexpr size_t kPage = 40'000;
  constexpr uint32_t kPages = 6;
  for (const char* lacking : {"", "old"}) {
    const Lacking driver(lacking);
    Tensor pool(Where::kGpu, std::string(kPages * kPage, '.'));
    Tensor source(Where::kGpu, Pattern(kPages * kPage, 1));
    const Memory remote = Register(to, pool);
    const Memory local = Register(from, source);
    internal::Random random(Seed());
    std::string expected = pool.Get();
    size_t notified = 0;
    for (uint32_t round = 0; round < 30; ++round) {
      const std::vector<uint32_t> lent = {round % kPages, (round + 1 + round / kPages) % kPages};
      transfer::Exposure loan = to.agent.Lend(remote, kPage, lent).value();
      const transfer::Segment segment = from.agent.Open(to.address, loan.name()).value();
      std::vector<transfer::Block> blocks;
      for (size_t at = 0; at < 2 * kPage; at += kPage / 8) blocks.push_back({at, at, kPage / 8});
      to.on_notification = [&] {
        ++notified;
        EXPECT_TRUE(pool.Get(lent[0] * kPage, kPage) + pool.Get(lent[1] * kPage, kPage) ==
                    source.Get(0, 2 * kPage));
      };
      const auto batch = Move(from, segment, blocks, {.memory = &local, .notify = ""});
      (void)rig.RunUntil([&] { return batch->answers > 0; },
                         round % 3 == 0 ? kPatience : 1us * static_cast<int>(random.Below(800)));
      bool safe = false;
      const auto reuse = [&] {
        for (const uint32_t page : lent) {
          expected.replace(page * kPage, kPage, Pattern(kPage, 100 + round));
          pool.Set(page * kPage, Pattern(kPage, 100 + round));
        }
        safe = true;
      };
      ASSERT_TRUE(loan.TakeBack(reuse).ok());
      ASSERT_TRUE(rig.RunUntil([&] { return safe && batch->answers > 0; }));
      ASSERT_TRUE(pool.Get() == expected) << "round " << round;
    }
    EXPECT_GT(notified, 0U);
  }
  EXPECT_GT(from.engine.counters().at("faults_injected"), 0U);
  EXPECT_EQ(from.engine.counters().at("contract_violations"), 0U);
  EXPECT_EQ(to.engine.counters().at("contract_violations"), 0U);
}

std::vector<std::string> DevicesInRealTime() {
  std::vector<std::string> devices = RealDevices();
  if (secure_getenv("FENCELINE_TEST_DEVICES") == nullptr) devices.emplace_back("sim");
  return devices;
}

INSTANTIATE_TEST_SUITE_P(Device, OnGpu, ::testing::ValuesIn(DevicesInRealTime()), ParameterName);
INSTANTIATE_TEST_SUITE_P(Device, LateCopies, ::testing::ValuesIn(DevicesInRealTime()),
                         ParameterName);
INSTANTIATE_TEST_SUITE_P(Device, GpuMemoryUnderFaults, ::testing::ValuesIn(DevicesInRealTime()),
                         ParameterName);

TEST(GpuMemoryInACluster, IsRefusedAndNotTouched) {
  Rig rig("sim:rc");
  Tensor tensor(Where::kGpu, "bytes");
  EXPECT_THAT(rig.Start("node").Register(std::array{tensor.region()}).status().message(),
              HasSubstr("a simulated cluster cannot use GPU"));
}

}  // namespace
}  // namespace fenceline::test
