// Batch transfer between memories of many regions, and series of batches with one notification.
#include <sys/mman.h>

#include <algorithm>

#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

using transfer::RegionPair;

constexpr size_t kLayers = 64;
constexpr size_t kCachePage = 1000;
constexpr size_t kCachePages = 8;

// A KV cache, each layer allocated by itself.
struct Cache {
  Cache(Engine& engine, const std::vector<size_t>& sizes, uint64_t seed) {
    std::vector<MemoryRegion> regions;
    for (const size_t size : sizes) {
      layers.push_back(Pattern(size, 1000 * seed + layers.size()));
      regions.push_back({layers.back().data(), size});
    }
    memory = engine.Register(regions).value();
  }
  Cache(Engine& engine, uint64_t seed)
      : Cache(engine, std::vector(kLayers, kCachePages * kCachePage), seed) {}

  std::string Page(size_t layer, size_t page) const {
    return layers[layer].substr(page * kCachePage, kCachePage);
  }

  std::deque<std::string> layers;
  Memory memory;
};

class ManyRegions : public ::testing::TestWithParam<std::string> {
 protected:
  explicit ManyRegions(const internal::SimHardware& hardware = {})
      : to{rig.Start("decode", {}, hardware), "unused"},
        from{rig.Start("prefill", {}, hardware), "unused"} {}

  transfer::Report Run(const transfer::Segment& into, const std::vector<transfer::Block>& list,
                       transfer::Batch batch = {}) {
    if (batch.memory == nullptr) batch.memory = &ours.memory;
    return Finish(rig, Move(from, into, list, batch));
  }

  std::string Refusal(transfer::Batch batch) {
    if (batch.memory == nullptr) batch.memory = &ours.memory;
    if (batch.segment == nullptr) batch.segment = &segment;
    const Status status = from.agent.Submit(batch, [](const auto&) { ADD_FAILURE(); }).status();
    EXPECT_EQ(status.code(), Code::kInvalidArgument);
    return status.message();
  }

  size_t LayersThatHaveLanded() const {
    size_t count = 0;
    for (size_t layer = 0; layer < kLayers; ++layer) {
      count += static_cast<size_t>(theirs.Page(layer, 5) == ours.Page(layer, 7) &&
                                   theirs.Page(layer, 2) == ours.Page(layer, 0));
    }
    return count;
  }

  std::shared_ptr<Moved> SendLayer(uint32_t layer) {
    const std::array<RegionPair, 1> only{{{layer, layer}}};
    return Move(from, segment, blocks, {.memory = &ours.memory, .regions = only, .more = true});
  }

  void ExpectOneNotificationAfterAllLayers() {
    size_t landed = 0;
    to.on_notification = [&] { landed = LayersThatHaveLanded(); };
    for (uint32_t layer = 0; layer < kLayers; ++layer) {
      SendLayer(layer);
      if (layer == kLayers / 2) rig.RunFor(5ms);
    }
    EXPECT_EQ(Run(segment, {}, {.notify = "all"}).status.message(), "");
    EXPECT_EQ(to.notifications.size(), 1U);
    EXPECT_EQ(landed, kLayers);
  }

  Rig rig{GetParam()};
  PoolAgent to;
  PoolAgent from;
  Cache theirs{to.engine, 1};
  Cache ours{from.engine, 2};
  transfer::Exposure loan = to.agent
                                .Lend(theirs.memory, kCachePage, std::vector<uint32_t>{5, 2},
                                      transfer::Access::kReadWrite)
                                .value();
  transfer::Segment segment = from.agent.Open(to.address, loan.name()).value();
  std::vector<transfer::Block> blocks =
      transfer::Pages(kCachePage, std::vector<uint32_t>{7, 0}, std::vector<uint32_t>{0, 1}).value();
};

TEST_P(ManyRegions, OneTicketOneBatchAndOneTakeBackCoverEveryLayer) {
  EXPECT_EQ(segment.regions(), kLayers);
  EXPECT_EQ(segment.size(kLayers - 1), 2 * kCachePage);
  std::deque<std::string> expected = theirs.layers;
  for (size_t layer = 0; layer < kLayers; ++layer) {
    expected[layer].replace(5 * kCachePage, kCachePage, ours.Page(layer, 7));
    expected[layer].replace(2 * kCachePage, kCachePage, ours.Page(layer, 0));
  }
  to.on_notification = [&] { EXPECT_TRUE(theirs.layers == expected); };
  const transfer::Report report = Run(segment, blocks, {.notify = "all"});
  EXPECT_EQ(report.status.message(), "");
  EXPECT_EQ(report.blocks, std::vector(2 * kLayers, transfer::Fate::kDone));
  EXPECT_EQ(to.notifications.size(), 1U);

  for (std::string& layer : ours.layers) std::ranges::fill(layer, '.');
  EXPECT_EQ(Run(segment, blocks, {.op = transfer::Op::kRead}).status.message(), "");
  EXPECT_EQ(LayersThatHaveLanded(), kLayers);

  bool safe = false;
  ASSERT_TRUE(loan.TakeBack([&] { safe = true; }).ok());
  ASSERT_TRUE(rig.RunUntil([&] { return safe; }));
  const transfer::Segment again = from.agent.Open(to.address, loan.name()).value();
  EXPECT_EQ(Run(again, {{kCachePage, 0, kCachePage}}).status.code(), Code::kStale);
  EXPECT_TRUE(theirs.layers == expected);
}

TEST_P(ManyRegions, PairsOfUnequalRegionsHaveBlocksOfTheirOwn) {
  const Cache odd(to.engine, {10, 70'000, 300}, 3);
  const transfer::Exposure named = to.agent.Expose("odd", odd.memory).value();
  const transfer::Segment all = from.agent.Open(to.address, "odd").value();
  std::deque<std::string> expected = odd.layers;
  const std::vector<transfer::Block> own = {{0, 0, 0}, {100, 62'100, 7900}, {3, 0, 1}};
  const std::vector<transfer::Block> none;
  const std::vector<RegionPair> pairs = {{9, 2}, {1, 0, none}, {63, 1, own}, {9, 0}};
  expected[2].replace(4, 6, ours.layers[9], 1, 6);
  expected[1].replace(62'100, 7900, ours.layers[63], 100, 7900);
  expected[1][0] = ours.layers[63][3];
  expected[0].replace(4, 6, ours.layers[9], 1, 6);
  const transfer::Report report = Run(all, {{1, 4, 6}}, {.notify = "", .regions = pairs});
  EXPECT_EQ(report.status.message(), "");
  EXPECT_EQ(report.blocks.size(), 5U);
  EXPECT_TRUE(odd.layers == expected);
  EXPECT_EQ(all.size(1), 70'000U);
  EXPECT_EQ(all.size(3), std::nullopt);

  const transfer::Exposure part =
      to.agent.Expose("part", odd.memory, transfer::Access::kRead, odd.memory.bytes(2).subspan(100))
          .value();
  const transfer::Segment one = from.agent.Open(to.address, "part").value();
  const std::vector<RegionPair> last = {{63, 0}};
  EXPECT_TRUE(Run(one, {{0, 0, 200}}, {.op = transfer::Op::kRead, .regions = last}).status.ok());
  EXPECT_EQ(ours.layers[63].substr(0, 200), odd.layers[2].substr(100));
}

TEST_P(ManyRegions, LayersThatAreSentOneByOneShareANotification) {
  ExpectOneNotificationAfterAllLayers();
}

TEST_P(ManyRegions, NoNotificationFollowsALayerThatFailed) {
  SendLayer(0);
  const transfer::BatchId doomed = SendLayer(1)->id;
  const std::shared_ptr<Moved> last = Move(from, segment, {}, {.notify = "early"});
  ASSERT_TRUE(from.agent.Cancel(doomed));
  const transfer::Report report = Finish(rig, last);
  EXPECT_EQ(report.status.code(), Code::kCancelled);
  EXPECT_THAT(report.status.message(), HasSubstr("an earlier batch with `more` has failed"));
  EXPECT_EQ(report.notification, transfer::Fate::kNotStarted);
  EXPECT_THAT(from.agent.Run({.memory = &ours.memory, .segment = &segment, .notify = "retry"})
                  .status.message(),
              HasSubstr("open the segment again"));
  EXPECT_TRUE(to.notifications.empty());

  segment = from.agent.Open(to.address, loan.name()).value();
  ExpectOneNotificationAfterAllLayers();
}

TEST_P(ManyRegions, NoNotificationFollowsALayerThatWasRefused) {
  SendLayer(0);
  const std::vector<transfer::Block> beyond = {{0, 0, kCachePages * kCachePage + 1}};
  EXPECT_THAT(Refusal({.blocks = beyond, .more = true}), HasSubstr("correct it"));
  EXPECT_THAT(Refusal({.notify = "all"}), HasSubstr("an earlier batch with `more` has failed"));
}

TEST_P(ManyRegions, NorOneThatHadNoCallbackOrWasNeverMade) {
  EXPECT_FALSE(
      from.agent.Submit({.memory = &ours.memory, .segment = &segment, .more = true}, {}).ok());
  EXPECT_THAT(Refusal({.notify = "all"}), HasSubstr("has failed (on_done is empty"));

  segment = from.agent.Open(to.address, loan.name()).value();
  segment.FailSeries({Code::kInvalidArgument, "no such layer"});
  EXPECT_THAT(Refusal({.notify = "all"}), HasSubstr("has failed (no such layer)"));
}

TEST_P(ManyRegions, ANotificationIsNotHeldUpByWhatFollowsIt) {
  SendLayer(0);
  const std::shared_ptr<Moved> first = Move(from, segment, {}, {.notify = "first"});
  ASSERT_TRUE(from.agent.Cancel(SendLayer(1)->id));
  EXPECT_EQ(Finish(rig, first).status.message(), "");
  EXPECT_THAT(to.notifications, ::testing::ElementsAre("first"));
}

TEST_P(ManyRegions, DestroyingTheMemoryEndsItsWorkInEveryRegion) {
  const uint64_t registered = from.engine.counters().at("registered_bytes");
  const std::shared_ptr<Moved> batch = Move(from, segment, blocks, {.memory = &ours.memory});
  rig.Pause(to.engine);
  ours.memory = {};
  rig.Resume(to.engine);
  EXPECT_EQ(Finish(rig, batch).blocks, std::vector(2 * kLayers, transfer::Fate::kNotStarted));
  EXPECT_LE(from.engine.counters().at("registered_bytes"),
            registered - kLayers * kCachePages * kCachePage + 65536);
}

TEST_P(ManyRegions, MistakesAreNamedBeforeAnyByteMoves) {
  const std::deque<std::string> before = theirs.layers;
  const Cache fewer(from.engine, std::vector(3, kCachePages * kCachePage), 3);
  const Cache unequal(from.engine, {8000, 8000, 9000}, 4);
  EXPECT_THAT(Refusal({.memory = &fewer.memory, .blocks = blocks}),
              HasSubstr("the memory has 3 regions and the segment has 64"));
  EXPECT_THAT(Refusal({.memory = &unequal.memory, .blocks = blocks}),
              HasSubstr("region 2 has 9000 bytes and region 0 has 8000"));
  EXPECT_THAT(from.agent.Lend(unequal.memory, 1000, std::vector<uint32_t>{0}).status().message(),
              HasSubstr("region 2 has 9000 bytes"));
  EXPECT_THAT(from.agent.Lend(ours.memory, 1000, std::vector<uint32_t>{1, 0, 1}).status().message(),
              HasSubstr("page 1 is listed twice"));
  EXPECT_THAT(Refusal({.blocks = blocks, .regions = std::span<const RegionPair>()}),
              HasSubstr("`regions` is empty"));
  const auto with = [&](const RegionPair& bad) {
    return Refusal({.blocks = blocks, .regions = std::vector<RegionPair>{{0, 0}, bad}});
  };
  EXPECT_THAT(with({64, 0}), HasSubstr("the memory has no region 64; give 0 to 63"));
  EXPECT_THAT(with({0, 64}), HasSubstr("the segment has no region 64"));
  EXPECT_THAT(with({5, 0, std::vector<transfer::Block>{{7999, 0, 2}}}),
              HasSubstr("region 5 of the memory has 8000"));
  EXPECT_THAT(with({0, 6, std::vector<transfer::Block>{{0, 1999, 2}}}),
              HasSubstr("region 6 of the segment has 2000"));
  EXPECT_THAT(Refusal({.blocks = std::vector<transfer::Block>(transfer::kMaxBlocks / kLayers + 1)}),
              HasSubstr("the limits are"));

  EXPECT_THAT(Refusal({.notify = "", .more = true}), HasSubstr("cannot notify"));

  const std::string cut = loan.name().substr(0, loan.name().rfind(':'));
  EXPECT_THAT(Run(from.agent.Open(to.address, cut).value(), {{0, 0, 1}}, {.memory = &from.memory})
                  .status.message(),
              HasSubstr("the ticket is damaged"));
  const Cache odd(to.engine, {8000, 8000, 9000}, 5);
  const transfer::Exposure named = to.agent.Expose("odd", odd.memory).value();
  const transfer::Report report =
      Run(from.agent.Open(to.address, "odd").value(), blocks, {.memory = &fewer.memory});
  EXPECT_THAT(report.status.message(), HasSubstr("region 2 of the segment has 9000"));
  EXPECT_EQ(report.status.outcome(), Status::Outcome::kNotStarted);
  EXPECT_TRUE(theirs.layers == before);
}

TEST_P(ManyRegions, RegisteringIsForAllOrNone) {
  const uint64_t registered = from.engine.counters().at("registered_bytes");
  std::string bytes(100, '.');
  const auto refusal = [&](const std::vector<MemoryRegion>& regions) {
    return from.engine.Register(regions).status().message();
  };
  EXPECT_THAT(refusal({}), HasSubstr("give 1 to 16384"));
  EXPECT_THAT(refusal({{&bytes[50], 50}, {bytes.data(), 10}, {&bytes[20], 31}}),
              HasSubstr("regions 2 and 0 overlap"));
  EXPECT_THAT(refusal({{bytes.data(), 10}, {&bytes[50], 0}}),
              HasSubstr("region 1: there is nothing to register"));
  auto* pages = static_cast<char*>(
      mmap(nullptr, 3 << 16, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  munmap(pages + (1 << 16), 1 << 16);
  EXPECT_THAT(refusal({{bytes.data(), 10}, {pages, 3 << 16}}), HasSubstr("were not freed"));
  munmap(pages, 1 << 16);
  munmap(pages + (2 << 16), 1 << 16);
  // Only the device finds that there is no such descriptor.
  EXPECT_THAT(refusal({{bytes.data(), 10}, {&bytes[10], 10, {.dmabuf = 1 << 30}}}),
              HasSubstr("region 1: "));
  EXPECT_EQ(from.engine.counters().at("registered_bytes"), registered);

  token::Agent tokens = token::Agent::Start(from.engine).value();
  EXPECT_THAT(tokens.Issue(ours.memory, token::Access::kRead).status().message(),
              HasSubstr("only batch transfer takes memory of several regions"));
}

INSTANTIATE_TEST_SUITE_P(Device, ManyRegions, ::testing::ValuesIn(AllDevices()), ParameterName);

class RegionsOnRails : public ManyRegions {
 protected:
  RegionsOnRails() : ManyRegions({.rails = 4}) {}
};

TEST_P(RegionsOnRails, TheNotificationWaitsForEveryRail) { ExpectOneNotificationAfterAllLayers(); }

class RegionsOnAWeakNic : public ManyRegions {
 protected:
  RegionsOnAWeakNic() : ManyRegions({.max_region_bytes = 3000, .can_read = false}) {}
};

TEST_P(RegionsOnAWeakNic, EachRegionHasSeveralKeysAndThePeerWritesBack) {
  EXPECT_EQ(Run(segment, blocks, {.op = transfer::Op::kRead}).status.message(), "");
  EXPECT_EQ(LayersThatHaveLanded(), kLayers);
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(RegionsOnRails);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(RegionsOnAWeakNic);
INSTANTIATE_TEST_SUITE_P(Sim, RegionsOnRails, ::testing::ValuesIn(SimDevices()), ParameterName);
INSTANTIATE_TEST_SUITE_P(Sim, RegionsOnAWeakNic, ::testing::ValuesIn(SimDevices()), ParameterName);

}  // namespace
}  // namespace fenceline::test
