// What version 1 stored must keep its meaning. The files in tests/v1 are as commit d05b8a9 wrote
// them: never change one. A new version gets a new folder.
#include <fmt/core.h>

#include <sstream>

#include "chaos/harness.h"
#include "fault/injector.h"
#include "tests/support/etcd.h"

namespace fenceline::test {
namespace {

using internal::Fault;
using internal::Line;
using internal::Scenario;
using internal::Strike;
using internal::WorkError;
using Moment = Strike::Moment;

Words LinesOf(const std::string& text) {
  Words lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) {
    if (!line.empty()) lines.push_back(line);
  }
  return lines;
}

struct Meaning {
  // Of eight occasions, at 1 ms to 8 ms, those that the rule strikes.
  std::string occasions;
  Strike strike;
};

std::vector<Meaning> MeaningsOfThePlan() {
  const auto error = [](WorkError status, Moment moment, internal::LinkPlace place = {}) {
    return Strike{.status = status, .moment = moment, .place = place};
  };
  const auto lasting = [](Fault fault, Duration duration = {}, internal::LinkPlace place = {}) {
    return Strike{.fault = fault, .duration = duration, .place = place};
  };
  return {{"1", error(WorkError::kRetryExceeded, Moment::kAny)},
          {"2", error(WorkError::kFlushed, Moment::kAny)},
          {"3", error(WorkError::kRetryExceeded, Moment::kBefore)},
          {"4", error(WorkError::kReceiverNotReady, Moment::kDuring)},
          {"5", error(WorkError::kRemoteAccess, Moment::kAfter)},
          {"6", error(WorkError::kLocalProtection, Moment::kFlush)},
          {"2468", error(WorkError::kLength, Moment::kAny, {.peer = 2})},
          {"58", error(WorkError::kUnreachable, Moment::kAny, {.rail = 3})},
          {"5", error(WorkError::kOther, Moment::kAny)},
          {"1", lasting(Fault::kLostAck, 1ms)},
          {"1", lasting(Fault::kDelay, 1ms)},
          {"1", lasting(Fault::kReorder, 100us)},
          {"1", lasting(Fault::kDuplicate, 10us)},
          {"1", lasting(Fault::kPartialPost)},
          {"1", lasting(Fault::kTryAgain, Duration::max())},
          {"1", lasting(Fault::kCorrupt)},
          {"1", lasting(Fault::kAvRemove, 1ms)},
          {"1", lasting(Fault::kPeerRebuild)},
          {"1", lasting(Fault::kLinkDown)},
          {"1", lasting(Fault::kPortDown, 10ms)},
          {"1", lasting(Fault::kRegistrationError)},
          {"1", lasting(Fault::kResourceError)},
          {"1", lasting(Fault::kControlDrop)},
          {"1", lasting(Fault::kControlDelay, 10ms)},
          {"1", lasting(Fault::kControlDuplicate, 10ms)},
          {"1", lasting(Fault::kControlReorder, 10ms)},
          {"57", lasting(Fault::kLostAck, 1500ms, {.peer = 1, .rail = 2})},
          {"12345678", lasting(Fault::kDelay, 250ns)},
          {"", lasting(Fault::kReorder, 3us)},
          {"78", lasting(Fault::kDuplicate, 2min)},
          {"7", lasting(Fault::kTryAgain, 30ms)},
          {"2", lasting(Fault::kAvRemove, 4ms, {.peer = 3})},
          {"3", lasting(Fault::kPortDown, 1h, {.rail = 1})},
          {"48", lasting(Fault::kControlDelay, 2ms)},
          {"8", lasting(Fault::kControlDuplicate, 3ms)},
          {"8", lasting(Fault::kControlReorder, 4ms)},
          // The seed decides these.
          {"26", lasting(Fault::kCorrupt)}};
}

void ExpectMeaning(uint64_t seed, const Line& rule, const Meaning& meaning) {
  SCOPED_TRACE(rule.ToString());
  internal::TimePoint now;
  internal::Injector injector(seed, [&] { return now; });
  injector.Add(rule);
  const auto parts = [](const Strike& strike) {
    return std::tuple(strike.fault, strike.status, strike.moment, strike.duration.count(),
                      strike.place.peer, strike.place.rail);
  };
  std::string occasions;
  for (char occasion = '1'; occasion <= '8'; ++occasion) {
    now += 1ms;
    std::vector<Strike> strikes;
    injector.Draw(meaning.strike.fault, meaning.strike.fault, meaning.strike.place, strikes);
    for (const Strike& strike : strikes) {
      occasions += occasion;
      EXPECT_EQ(parts(strike), parts(meaning.strike));
    }
  }
  EXPECT_EQ(occasions, meaning.occasions);
}

TEST(Version1, EveryRuleOfAPlanStrikesAsItDid) {
  const std::string path = "tests/v1/every-rule.plan";
  const internal::Plan plan = internal::LoadPlan(path).value();
  const std::vector<Meaning> meanings = MeaningsOfThePlan();
  EXPECT_EQ(plan.seed, 7U);
  ASSERT_EQ(plan.rules.size(), meanings.size());
  for (size_t i = 0; i < meanings.size(); ++i) ExpectMeaning(plan.seed, plan.rules[i], meanings[i]);
  EXPECT_EQ(Open("sim", {.faults = path}).status().message(), "");
}

Scenario StoredScenario(const std::string& transport) {
  return internal::ParseScenario(Contents("tests/v1/" + transport + ".scenario")).value();
}

// Between them they have every step. Their `expect` lines say what must come of it.
TEST(Version1, AScenarioOfEachTransportOpensWholeAndRuns) {
  for (const std::string transport : {"rpc", "transfer", "messaging", "stream", "token"}) {
    SCOPED_TRACE(transport);
    const Scenario scenario = StoredScenario(transport);
    const Words stored = LinesOf(Contents("tests/v1/" + transport + ".scenario"));
    const Words opened = LinesOf(scenario.ToString());
    // All but the version.
    EXPECT_EQ(Words(opened.begin() + 1, opened.end()), Words(stored.begin() + 1, stored.end()));
    EXPECT_THAT(internal::RunScenario(scenario).violations, ::testing::IsEmpty());
  }
}

TEST(Version1, AScenariosHardwareIsWhatItSays) {
  const internal::SimHardware nic = StoredScenario("rpc").Hardware();
  EXPECT_EQ(nic.latency, 3us);
  EXPECT_EQ(nic.retry_time, 4ms);
  EXPECT_THAT((std::vector<uint64_t>{nic.mtu_bytes, nic.queue_depth, nic.completion_entries,
                                     nic.receive_buffers, nic.max_endpoints, nic.max_transfer_bytes,
                                     nic.max_region_bytes, nic.max_pinned_bytes, nic.rails}),
              ::testing::ElementsAre(2048, 32, 128, 24, 1000, 1 << 20, 1 << 30, 1U << 31, 2));
  EXPECT_FALSE(nic.can_read);
}

// A stored scenario leaves these keys out, so they are part of what it means.
TEST(Version1, AScenariosDefaultsStay) {
  const Scenario bare = internal::ParseScenario("scenario version=1").value();
  EXPECT_EQ(
      fmt::format("{} {} {} {}", bare.seed, bare.transport->name, bare.profile.name, bare.nodes),
      "0 rpc rc 3");
  for (const char* text :
       {"cluster transport=rpc; hardware latency=2us retry=2ms mtu=1024 queue-depth=16 "
        "completions=64 receives=16 endpoints=65536 transfer=1g rails=1 reads=yes; wait for=200us; "
        "cut node=1 to=1; epoch node=1 value=2; rpc shards=1 lanes=1 slots=2 slot-size=2048; "
        "call node=1 to=1 size=16 reply=16 timeout=3ms lend=no handler=now; cancel by=id",
        "cluster transport=transfer; transfer page-size=1200 slice=0 retries=8 links=1024; "
        "batch op=write pages=1 notify=no timeout=3ms; abort by=id; take-back by=call",
        "cluster transport=messaging; messaging buffers=2 buffer-size=4608 shared=no; "
        "message size=16 mode=copied; hang-up by=close",
        "cluster transport=stream; stream chunks=4 chunk-size=512 room=2 lanes=2; "
        "write size=512 ahead=no; close by=close",
        "cluster transport=token; token size=2400; object method=get timeout=3ms; revoke by=call; "
        "late-object which=0"}) {
    const Scenario spelled =
        internal::ParseScenario(std::string("scenario version=1;") + text).value();
    std::vector<Line> lines = spelled.steps;
    lines.insert(lines.end(), {spelled.hardware, spelled.setup});
    for (const Line& line : lines) {
      for (const internal::KeySpec& key : line.kind().keys) {
        EXPECT_EQ(line.Get(key.name), key.fallback) << line.ToString() << ": " << key.name;
      }
    }
  }
}

// Two members in epoch 3, of which "ledger" was then replaced. Neither left in good order.
TEST(Version1, KeysInEtcdGiveTheMembersTheEpochAndWhomToFence) {
  const EtcdServer server;
  const Words stored = LinesOf(Contents("tests/v1/etcd-keys.txt"));
  for (size_t i = 0; i < stored.size(); i += 2) server.Control({"put", stored[i], stored[i + 1]});
  const auto open = [] { return Open("sim", {.deployment = "team/a 100%"}).value(); };
  const auto join = [&](Engine& engine, const std::string& name) {
    return Directory::Join(engine, {.etcd = {.endpoints = {server.url}},
                                    .name = name,
                                    .address = "192.0.2.9:7000",
                                    .timeout = kPatience})
        .value();
  };
  Engine first = open();
  const Directory newcomer = join(first, "newcomer");
  EXPECT_EQ(newcomer.epoch(), 4U);
  EXPECT_EQ(newcomer.members(),
            (std::map<std::string, std::string>{{"ledger", "192.0.2.2:7000"},
                                                {"newcomer", "192.0.2.9:7000"},
                                                {"shard/é 1", "[2001:db8::1]:7001"}}));
  Engine second = open();
  const Directory successor = join(second, "shard/é 1");
  EXPECT_EQ(successor.epoch(), 5U) << "the stored holder must be fenced";
  EXPECT_EQ(successor.members().at("shard/é 1"), "192.0.2.9:7000");
}

}  // namespace
}  // namespace fenceline::test
