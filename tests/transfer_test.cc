// Batch transfer as its users see it, on every device.
#include <algorithm>

#include "tests/support/transfer_pair.h"

namespace fenceline::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using transfer::Fate;
using transfer::Op;

constexpr size_t kPoolBytes = 3 << 20;

class Transfer : public ::testing::TestWithParam<std::string> {
 protected:
  transfer::Report Run(const std::vector<transfer::Block>& blocks,
                       const transfer::Batch& batch = {}) {
    return Finish(rig, Move(from, pool, blocks, batch));
  }

  void TakeBack(transfer::Exposure& exposure) {
    int safe = 0;
    ASSERT_EQ(exposure.TakeBack([&] { ++safe; }).message(), "");
    EXPECT_EQ(safe, 0) << "it runs from the loop";
    ASSERT_TRUE(rig.RunUntil([&] { return safe > 0; }));
  }

  Rig rig{GetParam()};
  PoolAgent to{rig.Start("target"), std::string(kPoolBytes, '.')};
  PoolAgent from{rig.Start("initiator"), Pattern(kPoolBytes, 1)};
  transfer::Segment pool = from.agent.Open(to.address, "pool").value();
};

// The target is checked at once, and the source changes at once.
TEST_P(Transfer, BlocksOfEverySizeAreThereWhenTheBatchIsDone) {
  EXPECT_EQ(to.engine.counters().at("peers_connected"), 0U) << "connecting is lazy";
  std::vector<transfer::Block> blocks;
  std::string expected = to.bytes;
  uint64_t at = 0;
  for (const uint64_t size : {0, 1, 220, 221, 4096, 0, 70'001, (2 << 20) + 1}) {
    blocks.push_back({.local = kPoolBytes - at - size, .remote = at, .bytes = size});
    expected.replace(at, size, from.bytes, blocks.back().local, size);
    at += size + 7;
  }
  const transfer::Report written = Run(blocks);
  EXPECT_EQ(written.status.message(), "");
  EXPECT_THAT(written.blocks, Each(Fate::kDone));
  EXPECT_TRUE(to.bytes == expected);
  EXPECT_EQ(pool.size(), kPoolBytes);

  std::ranges::fill(from.bytes, '.');
  for (transfer::Block& block : blocks) block.local = block.remote;
  EXPECT_EQ(Run(blocks, {.op = Op::kRead}).status.message(), "");
  EXPECT_TRUE(from.bytes == expected);
  EXPECT_TRUE(to.bytes == expected);
}

TEST_P(Transfer, ANotificationFollowsAllBytes) {
  std::vector<transfer::Block> blocks;
  for (uint64_t at = 0; at < kPoolBytes; at += 8192) blocks.push_back({at, at, 8192});
  to.on_notification = [&] { EXPECT_TRUE(to.bytes == from.bytes); };
  const std::string longest = Pattern(transfer::kMaxNotificationBytes, 2);
  EXPECT_EQ(Run(blocks, {.notify = longest}).notification, Fate::kDone);
  EXPECT_EQ(Run({}, {.notify = ""}).notification, Fate::kDone);
  EXPECT_EQ(Run({}).notification, Fate::kNotStarted);
  EXPECT_TRUE(to.notifications == std::vector<std::string>({longest, ""}));
}

TEST_P(Transfer, LentPagesAreOneSegmentAndAPreparedBatchRunsAgain) {
  const std::vector<uint32_t> pages{9, 2, 3, 700};
  transfer::Exposure loan = to.agent.Lend(to.memory, 4096, pages).value();
  const transfer::Segment lent = from.agent.Open(to.address, loan.name()).value();
  EXPECT_EQ(lent.size(), 4U * 4096);
  std::vector<transfer::Block> blocks =
      transfer::Pages(4096, std::vector<uint32_t>{5}, std::vector<uint32_t>{3}).value();
  blocks.push_back({.local = 0, .remote = 4000, .bytes = 200});
  const transfer::Prepared prepared =
      from.agent
          .Prepare(
              {.memory = &from.memory, .segment = &lent, .blocks = blocks, .timeout = kPatience})
          .value();
  int done = 0;
  for (int round = 1; round <= 3; ++round) {
    std::ranges::copy(Pattern(6 * 4096, round), from.bytes.begin());
    from.agent.Submit(prepared, [&](const auto& report) { done += report.status.ok(); }).value();
    ASSERT_TRUE(rig.RunUntil([&] { return done == round; }));
    std::string expected(kPoolBytes, '.');
    expected.replace(700 * 4096, 4096, from.bytes, 5 * 4096, 4096);
    expected.replace(9 * 4096 + 4000, 96, from.bytes, 0, 96);
    expected.replace(2 * 4096, 104, from.bytes, 96, 104);
    EXPECT_TRUE(to.bytes == expected);
  }
}

TEST_P(Transfer, ASenderThatAnswersGivesPagesBackWithNoLaneBroken) {
  transfer::Exposure loan = to.agent.Lend(to.memory, 4096, std::vector<uint32_t>{1}).value();
  const transfer::Segment lent = from.agent.Open(to.address, loan.name()).value();
  ASSERT_EQ(Finish(rig, Move(from, lent, {{0, 0, 4096}})).status.message(), "");
  const uint64_t registered = to.engine.counters().at("registered_bytes");
  TakeBack(loan);
  // A real machine may be too slow to answer in time, and then the fence is right.
  if (rig.cluster() != nullptr) {
    EXPECT_EQ(to.engine.counters().at("lanes_broken"), 0U);
    EXPECT_EQ(to.engine.counters().at("registered_bytes"), registered);
  }
  const transfer::Segment again = from.agent.Open(to.address, loan.name()).value();
  const transfer::Report late = Finish(rig, Move(from, again, {{0, 0, 4096}}));
  EXPECT_EQ(late.status.code(), Code::kStale);
  EXPECT_THAT(late.blocks, ElementsAre(Fate::kNotStarted));
  EXPECT_EQ(loan.TakeBack([] {}).code(), Code::kInvalidArgument);
}

TEST_P(Transfer, PagesAreTakenBackFromAStalledSenderAndOtherPeersGoOn) {
  PoolAgent other(rig.Start("other"), Pattern(4096, 3));
  const transfer::Segment others = other.agent.Open(to.address, "pool").value();
  transfer::Exposure loan = to.agent.Lend(to.memory, 1 << 20, std::vector<uint32_t>{1, 2}).value();
  const transfer::Segment lent = from.agent.Open(to.address, loan.name()).value();
  ASSERT_EQ(Finish(rig, Move(from, lent, {{0, 0, 1}})).status.message(), "");
  ASSERT_EQ(Finish(rig, Move(other, others, {{0, 0, 1}})).status.message(), "");

  if (rig.cluster() != nullptr) rig.cluster()->Cut("initiator", "target");
  const auto stalled = Move(from, lent, {{0, 0, 2 << 20}});
  rig.Pause(from.engine);
  const auto bystander = Move(other, others, {{0, 0, 4096}});
  TakeBack(loan);
  EXPECT_GT(to.engine.counters().at("fences_by_device"), 0U);
  std::fill(to.bytes.begin() + (1 << 20), to.bytes.end(), 'x');
  if (rig.cluster() != nullptr) rig.cluster()->Mend("initiator", "target");
  rig.Resume(from.engine);
  Finish(rig, stalled);
  EXPECT_EQ(Finish(rig, bystander).status.message(), "");
  rig.RunFor(100ms);
  EXPECT_EQ(to.bytes.find_first_not_of('x', 1 << 20), std::string::npos);
}

TEST_P(Transfer, AHandleFromBeforeARestartFailsAndTheNewProcessIsUntouched) {
  ASSERT_EQ(Run({{0, 0, 64}}).status.message(), "");
  const std::vector<transfer::Block> blocks{{0, 0, 64}};
  const transfer::Prepared prepared =
      from.agent
          .Prepare(
              {.memory = &from.memory, .segment = &pool, .blocks = blocks, .timeout = kPatience})
          .value();
  to.engine.Close();
  const PoolAgent next(rig.Start("target"), std::string(kPoolBytes, '.'), {}, to.address);
  std::optional<Status> result;
  from.agent.Submit(prepared, [&](const auto& report) { result = report.status; }).value();
  ASSERT_TRUE(rig.RunUntil([&] { return result.has_value(); }));
  EXPECT_EQ(result->code(), Code::kStale);
  EXPECT_THAT(result->message(), HasSubstr("restarted"));
  EXPECT_EQ(from.agent.Submit(prepared, [](const auto&) {}).status().code(), Code::kStale);
  EXPECT_EQ(next.bytes.find_first_not_of('.'), std::string::npos);
  pool = from.agent.Open(to.address, "pool").value();
  EXPECT_EQ(Run(blocks).status.message(), "");
}

TEST_P(Transfer, AWrongBatchMovesNothingAndSaysWhy) {
  const transfer::Report unknown_size = Run({{0, 0, 64}, {0, kPoolBytes - 1, 2}});
  EXPECT_THAT(unknown_size.status.message(), HasSubstr("block 1 ends at byte 3145729"));
  EXPECT_THAT(unknown_size.blocks, Each(Fate::kNotStarted));
  const auto refusal = [&](const transfer::Segment& segment, transfer::Block block) {
    return from.agent.Run({.memory = &from.memory, .segment = &segment, .blocks = {&block, 1}})
        .status.message();
  };
  EXPECT_THAT(refusal(pool, {0, kPoolBytes, 1}), HasSubstr("correct its remote offset"));
  EXPECT_THAT(refusal(pool, {kPoolBytes, 0, 1}), HasSubstr("the memory has 3145728"));
  EXPECT_THAT(refusal(pool, {0, UINT64_MAX, 2}), HasSubstr("block 0"));
  EXPECT_THAT(refusal({}, {}), HasSubstr("a segment that this agent opened"));

  const transfer::Exposure weights =
      to.agent.Expose("weights", to.memory, transfer::Access::kRead).value();
  const transfer::Segment read_only = from.agent.Open(to.address, "weights").value();
  EXPECT_THAT(Finish(rig, Move(from, read_only, {{0, 0, 1}})).status.message(),
              HasSubstr("does not allow writing"));
  const transfer::Exposure loan =
      to.agent.Lend(to.memory, 64, std::vector<uint32_t>{12, 34}).value();
  const transfer::Segment cut =
      from.agent.Open(to.address, loan.name().substr(0, loan.name().size() - 1)).value();
  EXPECT_THAT(Finish(rig, Move(from, cut, {{0, 0, 128}})).status.message(), HasSubstr("damaged"));
  EXPECT_THAT(from.agent.Open(to.address, "flt1:zz").status().message(), HasSubstr("damaged"));
  EXPECT_THAT(to.agent.Lend(to.memory, 1 << 20, std::vector<uint32_t>{3}).status().message(),
              HasSubstr("no page 3"));
  EXPECT_THAT(to.agent.Expose("pool", to.memory).status().message(), HasSubstr("exposed already"));
  EXPECT_EQ(to.bytes.find_first_not_of('.'), std::string::npos);
}

TEST_P(Transfer, ANameIsWaitedForAndAPartHasItsOwnOffsets) {
  transfer::Segment late = from.agent.Open(to.address, "late").value();
  const auto batch = Move(from, late, {{0, 0, 10}});
  ASSERT_TRUE(rig.RunUntil([&] {
    return rig.cluster() != nullptr
               ? from.engine.now() > 1s
               : late.WaitUntilReady(0s).message().find("not exposed") != std::string::npos;
  }));
  EXPECT_THAT(Finish(rig, Move(from, late, {}, {.timeout = 1ms})).status.message(),
              HasSubstr("has not exposed 'late'"));
  const transfer::Exposure part =
      to.agent.Expose("late", to.memory, transfer::Access::kWrite, Bytes(&to.bytes[100], 10))
          .value();
  EXPECT_EQ(Finish(rig, batch).status.message(), "");
  EXPECT_EQ(to.bytes.substr(99, 12), "." + from.bytes.substr(0, 10) + ".");
}

TEST_P(Transfer, ASilentPeerFailsItsBatchByTheDeadlineAndSlowsNoOther) {
  PoolAgent healthy(rig.Start("healthy"), std::string(64, '.'));
  const transfer::Segment healthy_pool = from.agent.Open(healthy.address, "pool").value();
  ASSERT_EQ(Run({{0, 0, 1}}).status.message(), "");
  rig.Pause(to.engine);
  const auto stuck = Move(from, pool, {{0, 0, kPoolBytes}}, {.timeout = 200ms, .notify = "never"});
  bool checked = false;
  from.engine.After(200ms, [&] { checked = stuck->failures == 1; });
  EXPECT_EQ(Finish(rig, Move(from, healthy_pool, {{0, 0, 64}})).status.message(), "");
  EXPECT_EQ(Finish(rig, stuck).status.code(), Code::kTimeout);
  EXPECT_TRUE(rig.RunUntil([&] { return checked; }));
  std::ranges::fill(from.bytes, '!');
  rig.Resume(to.engine);
  rig.RunFor(100ms);
  EXPECT_EQ(to.bytes.find("!!!!!!!!"), std::string::npos) << "the source was read after its return";
}

TEST_P(Transfer, CancellingOrDestroyingAnythingAnswersOnce) {
  ASSERT_EQ(Run({{0, 0, 1}}).status.message(), "");
  rig.Pause(to.engine);
  const auto start = [&] { return Move(from, pool, {{0, 0, 64}}, {.notify = "stuck"}); };
  const auto cancelled = start();
  EXPECT_TRUE(from.agent.Cancel(cancelled->id));
  EXPECT_FALSE(from.agent.Cancel(cancelled->id));
  EXPECT_EQ(cancelled->failures, 0) << "it runs from the loop";
  const auto of_segment = start();
  pool = from.agent.Open(to.address, "pool").value();
  const auto of_memory = start();
  from.memory = {};
  from.memory = from.engine.Register(from.bytes.data(), 64).value();
  const auto of_agent = start();
  from.agent = {};
  for (const auto& batch : {cancelled, of_segment, of_memory, of_agent}) {
    EXPECT_EQ(batch->answers, 1);
    EXPECT_EQ(batch->report.status.code(), Code::kCancelled);
  }
  EXPECT_EQ(pool.WaitUntilReady(0s).code(), Code::kClosed);
}

TEST_P(Transfer, ClosingTheEngineOrDestroyingTheAgentInOnFailureStillAnswers) {
  ASSERT_EQ(Run({{0, 0, 1}}).status.message(), "");
  PoolAgent other(rig.Start("other"), Pattern(64, 2));
  const transfer::Segment nowhere = other.agent.Open(to.address, "nowhere").value();
  int done = 0;
  int done_at_destruction = -1;
  const auto destroy = [&](const Status& /*status*/) {
    other.agent = {};
    done_at_destruction = done;
  };
  const transfer::Batch doomed{.memory = &other.memory, .segment = &nowhere, .timeout = 1ms};
  other.agent.Submit(doomed, [&](const auto& /*report*/) { ++done; }, destroy).value();
  ASSERT_TRUE(rig.RunUntil([&] { return done_at_destruction >= 0; }));
  EXPECT_EQ(done_at_destruction, 1);

  const auto in_flight = Move(from, pool, {{0, 0, kPoolBytes}});
  from.engine.Close();
  EXPECT_EQ(in_flight->answers, 1);
}

TEST_P(Transfer, ABatchOf100000Blocks) {
  const uint64_t count =
      rig.cluster() == nullptr && GetParam().starts_with("verbs") ? 5000 : 100'000;
  std::vector<transfer::Block> blocks;
  std::string expected = to.bytes;
  for (uint64_t i = 0; i < count; ++i) {
    blocks.push_back({.local = i * 16, .remote = i * 31, .bytes = 16});
    expected.replace(i * 31, 16, from.bytes, i * 16, 16);
  }
  EXPECT_EQ(Run(blocks).status.message(), "");
  EXPECT_TRUE(to.bytes == expected);
}

TEST_P(Transfer, ATargetThatNeverPollsServesThroughItsRunner) {
  if (rig.cluster() != nullptr) GTEST_SKIP() << "a simulated cluster takes no runner";
  const Runner runner(to.engine);
  ASSERT_EQ(pool.WaitUntilReady(kPatience).message(), "");
  const std::vector<transfer::Block> blocks{{0, 0, kPoolBytes}};
  const transfer::Report report = from.agent.Run({.op = Op::kRead,
                                                  .memory = &from.memory,
                                                  .segment = &pool,
                                                  .blocks = blocks,
                                                  .timeout = kPatience});
  EXPECT_EQ(report.status.message(), "");
  EXPECT_TRUE(from.bytes == to.bytes);
}

std::vector<std::string> WithTwoRails() {
  std::vector<std::string> devices = AllDevices();
  if (!RealDevices().empty()) devices.push_back(RealDevices().front() + "," + RealDevices().back());
  return devices;
}

INSTANTIATE_TEST_SUITE_P(Device, Transfer, ::testing::ValuesIn(WithTwoRails()), ParameterName);

}  // namespace
}  // namespace fenceline::test
