// Fault plans as people type them, the contract checker, and the public simulator.
#include <fenceline/sim.h>

#include "fault/checker.h"
#include "fault/injector.h"
#include "tests/support/process.h"
#include "tests/support/rig.h"

namespace fenceline::test {
namespace {

using internal::ParsePlan;

TEST(Plan, CaseSpacingAndLineEndsChangeNothing) {
  const std::string plain =
      "seed 7\ncompletion-error every=500 status=retry-exceeded\ndelay after=100 for=50ms\n";
  EXPECT_EQ(ParsePlan(plain)->ToString(), plain);
  for (const char* typed :
       {"seed 7;completion-error every=500 status=retry-exceeded;delay after=100 for=50ms;",
        "\xef\xbb\xbfSEED = 7\r\n\r\n\tCompletion_Error  Status = RETRY_EXCEEDED every= 500 # a; "
        "b\r\n"
        "delay for =50 MS\xc2\xa0 after=100"}) {
    EXPECT_EQ(ParsePlan(typed).value().ToString(), plain);
  }
  EXPECT_EQ(internal::LoadPlan(TemporaryFile("a plan", plain))->ToString(), plain);
  EXPECT_TRUE(ParsePlan(" # nothing\n")->rules.empty());
}

TEST(Plan, AnErrorGivesTheLineTheCauseAndTheNearestWord) {
  for (const auto& [text, message] : std::map<std::string, std::string>{
           {"seed 1\n\ncompletion-eror every=2",
            "line 3: 'completion-eror' is not a kind of line; did you mean 'completion-error'?"},
           {"delay evry=2", "line 1: 'evry' is not a key of delay; did you mean 'every'?"},
           {"completion-error at=1s status=retry",
            "line 1: status: 'retry' is not one of its words; did you mean"},
           {"delay for=5ms", "line 1: delay has no trigger"},
           {"delay every=0", "give at least 1"},
           {"delay rate=1.5", "give 0 to 1"},
           {"delay rate=nan", "give 0 to 1"},
           {"delay at=20", "such as 50us"},
           {"delay every=2 every=3", "every is given twice"},
           {"delay every=2 rate=0.1", "keep one"},
           {"delay every=", "every has no value"},
           {"delay every 2", "'every' is not key=value"},
           {"seed 1; seed 2", "the seed is given twice"}}) {
    EXPECT_THAT(ParsePlan(text).status().message(), HasSubstr(message)) << text;
  }
  EXPECT_THAT(internal::LoadPlan("plans/missing.txt").status().message(), HasSubstr("cannot read"));
  EXPECT_THAT(Open("sim", {.faults = "dealy at=1s"}).status().message(),
              HasSubstr("did you mean 'delay'"));
}

TEST(Plan, TriggersFireWhenTheySay) {
  // An operation to peer 1 each millisecond, numbered from 1.
  const auto strikes = [](const std::string& trigger) {
    internal::TimePoint now;
    internal::Injector injector(1, [&] { return now; });
    injector.Add(ParsePlan("delay " + trigger)->rules.front());
    std::vector<int> struck;
    for (int operation = 1; operation <= 10; ++operation) {
      std::vector<internal::Strike> drawn;
      now += 1ms;
      injector.Draw(internal::Fault::kDelay, internal::Fault::kDelay, {.peer = 1}, drawn);
      if (!drawn.empty()) struck.push_back(operation);
    }
    return struck;
  };
  using Operations = std::vector<int>;
  EXPECT_EQ(strikes("after=3"), Operations{4});
  EXPECT_EQ(strikes("at=4500us"), Operations{5});
  EXPECT_EQ(strikes("every=4"), (Operations{4, 8}));
  EXPECT_EQ(strikes("after=5 every=2 peer=1"), (Operations{7, 9}));
  EXPECT_EQ(strikes("every=1 peer=2"), Operations{});
  EXPECT_EQ(strikes("rate=0"), Operations{});
  EXPECT_EQ(strikes("rate=100%").size(), 10U);
}

TEST(Plan, WithoutOneNothingIsInThePath) {
  EXPECT_FALSE(Open("sim")->counters().contains("faults_injected"));
  EXPECT_FALSE(Open("sim", {.faults = "seed 3"})->counters().contains("faults_injected"));
  EXPECT_TRUE(Open("sim", {.faults = "delay every=9"})->counters().contains("faults_injected"));
}

// Accepts everything, and reports whatever the test tells it to.
class ScriptedDevice final : public internal::Device {
 public:
  const internal::Limits& limits() const override { return limits_; }
  internal::RegionId Register(const internal::MemoryRange& /*memory*/) override { return {1, 1}; }
  void Deregister(internal::RegionId /*region*/) override {}
  internal::GrantId Grant(internal::LinkId /*link*/, internal::RegionId /*region*/,
                          std::span<std::byte> /*bytes*/, internal::Rights /*rights*/) override {
    return {1, 1};
  }
  void Revoke(internal::GrantId /*grant*/, internal::Quiet /*quiet*/) override {}
  internal::LinkId OpenLink(const internal::LinkOptions& /*options*/) override { return {1, 1}; }
  Status Connect(internal::LinkId /*link*/, std::string_view /*address*/) override { return {}; }
  bool AdoptSocket(internal::Descriptor& /*socket*/, std::string_view /*token*/) override {
    return false;
  }
  void CloseLink(internal::LinkId /*link*/, internal::Quiet /*quiet*/) override {}
  bool IsPinning() const override { return false; }
  void HurryClose(internal::LinkId /*link*/, Duration /*limit*/) override {}
  size_t Post(std::span<const internal::Work> batch) override { return batch.size(); }
  Duration IdleTime(internal::LinkId /*link*/) override { return Duration::max(); }
  std::span<const internal::DeviceEvent> Poll(internal::TimePoint /*now*/,
                                              bool /*sweep*/) override {
    return {&next, 1};
  }
  Duration Arm(internal::TimePoint /*now*/, internal::Waits& /*descriptors*/) override {
    return {};
  }

  internal::DeviceEvent next;

 private:
  internal::Limits limits_{.max_send_bytes = 16, .max_segments = 1};
};

class Checker : public ::testing::Test {
 protected:
  using Kind = internal::DeviceEvent::Kind;

  // Each returns the violation, if there is one.
  std::string Post(uint64_t id, size_t offset, size_t size) {
    const internal::Segment segment{bytes.data() + offset, size, region};
    const internal::Work work{.link = link, .id = id, .local = {&segment, 1}};
    checker.Post({&work, 1});
    return Violation();
  }
  std::string Report(Kind kind, uint64_t id = 0) {
    device->next = {
        .kind = kind, .link = link, .grant = {1, 1}, .id = id, .region = region, .result = &result};
    checker.Poll({}, true);
    return Violation();
  }
  std::string Grant() {
    checker.Grant(link, region, bytes, internal::Rights::kRead);
    return Violation();
  }
  std::string Violation() { return std::exchange(last, {}); }

  ScriptedDevice* device = new ScriptedDevice;
  std::string last;
  internal::Checker checker{std::unique_ptr<ScriptedDevice>(device),
                            [this](const std::string& violation) { last = violation; }};
  std::array<std::byte, 32> bytes{};
  internal::CommandResult result;
  const internal::RegionId region = checker.Register({.bytes = bytes});
  const internal::LinkId link = checker.OpenLink({});
};

TEST_F(Checker, CatchesAnIdThatIsUsedOutsideItsCommands) {
  EXPECT_THAT(Grant(), HasSubstr("used a link before it had opened"));
  EXPECT_THAT(Report(Kind::kLinkUp), HasSubstr("spoke of a link before it had opened"));
  EXPECT_EQ(Report(Kind::kLinkOpened), "");
  EXPECT_THAT(Report(Kind::kLinkOpened), HasSubstr("ended a command twice"));
  EXPECT_THAT(Grant(), HasSubstr("not registered yet"));
  checker.Deregister(region);
  EXPECT_THAT(Violation(), HasSubstr("one that was not registered"));
  EXPECT_EQ(Report(Kind::kRegistered), "");
  EXPECT_THAT(Report(Kind::kDeregistered), HasSubstr("unasked"));

  EXPECT_EQ(Grant(), "");
  checker.Revoke({1, 1}, internal::Quiet::kYes);
  EXPECT_THAT(Violation(), HasSubstr("one that was not granted"));
  result.status = {Code::kUnavailable, "no"};
  EXPECT_EQ(Report(Kind::kGranted), "");
  checker.Revoke({1, 1}, internal::Quiet::kYes);
  EXPECT_THAT(Violation(), HasSubstr("one that was not granted"));

  checker.Deregister(region);
  EXPECT_THAT(Grant(), HasSubstr("or no longer"));
  EXPECT_EQ(checker.live_resources(), 2U);
  EXPECT_EQ(Report(Kind::kDeregistered), "");
  EXPECT_EQ(checker.live_resources(), 1U);
}

TEST_F(Checker, CatchesTheTransportAndTheDevice) {
  EXPECT_EQ(Report(Kind::kRegistered) + Report(Kind::kLinkOpened), "");
  EXPECT_EQ(Post(1, 0, 8), "the transport posted before the link was up");
  EXPECT_EQ(Report(Kind::kLinkUp), "");
  EXPECT_THAT(Post(1, 0, 17), HasSubstr("more than the device's limits"));
  EXPECT_THAT(Post(1, 30, 8), HasSubstr("outside its registered region"));
  EXPECT_EQ(Post(1, 0, 8), "");
  EXPECT_EQ(Post(2, 0, 8), "");
  EXPECT_EQ(Report(Kind::kCompleted, 2), "");
  EXPECT_THAT(Post(1, 0, 8), HasSubstr("the id of an operation in flight"));
  EXPECT_THAT(Report(Kind::kCompleted, 2), HasSubstr("the device completed an operation twice"));
  EXPECT_THAT(Report(Kind::kRevoked), HasSubstr("not asked for"));
  EXPECT_THAT(Report(Kind::kLinkClosed), HasSubstr("unasked"));
  checker.CloseLink(link, internal::Quiet::kYes);
  EXPECT_THAT(last, HasSubstr("quiet while its work could still land"));
  EXPECT_THAT(Report(Kind::kLinkClosed), HasSubstr("owed a completion"));
  checker.Deregister(region);
  EXPECT_THAT(last, HasSubstr("still lent"));
}

struct Simulated {
  explicit Simulated(const sim::ClusterOptions& options)
      : cluster(sim::Cluster::Create(options).value()) {}

  sim::Cluster cluster;
  Engine server_engine = cluster.Start("server").value();
  EchoServer echo{server_engine};
  Engine engine = cluster.Start("client").value();
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {echo.address}}).value();
};

TEST(Cluster, TheOracleCatchesAnApplicationThatTakesItsBufferBackEarly) {
  Simulated pair({});
  ASSERT_TRUE(pair.client.WaitUntilReady(1s).ok());
  std::string request(1 << 20, 'x');
  const Memory memory = pair.engine.Register(request.data(), request.size()).value();
  const auto call = Track(pair.client, {.request = request, .timeout = 5us, .memory = &memory});
  ASSERT_TRUE(pair.cluster.RunUntil([&] { return call->answers > 0; }, 1s));
  EXPECT_THAT(pair.cluster.violations(), ::testing::IsEmpty());
  pair.cluster.Forbid(request);
  ASSERT_TRUE(pair.cluster.RunUntil([&] { return call->releases > 0; }, 1s));
  EXPECT_THAT(pair.cluster.violations().at(0),
              HasSubstr("bytes on client, which the application had been given back"));
}

TEST(Cluster, TheOracleCatchesABufferThatIsTakenBackWhileItCouldBeRetransmitted) {
  Simulated pair({.hardware = {.latency = 100us}});
  ASSERT_TRUE(pair.client.WaitUntilReady(1s).ok());
  std::string request(16 << 10, 'x');
  const Memory memory = pair.engine.Register(request.data(), request.size()).value();
  // By this deadline every packet has left, and none is acknowledged.
  const auto call = Track(pair.client, {.request = request, .timeout = 50us, .memory = &memory});
  ASSERT_TRUE(pair.cluster.RunUntil([&] { return call->answers > 0; }, 1s));
  pair.cluster.Forbid(request);
  ASSERT_TRUE(pair.cluster.RunUntil([&] { return call->releases > 0; }, 1s));
  EXPECT_THAT(pair.cluster.violations(),
              ::testing::Contains(HasSubstr("which the application had been given back")));
}

TEST(Cluster, TimeFollowsLatencyAndBandwidth) {
  Simulated pair({.hardware = {.latency = 100us, .bytes_per_second = 1e9}});
  ASSERT_TRUE(pair.client.WaitUntilReady(1s).ok());
  for (const auto& [size, least] : {std::pair<size_t, Duration>(8, 200us), {1'000'000, 2200us}}) {
    const Duration start = pair.cluster.now();
    ASSERT_TRUE(pair.client.Invoke({.request = Pattern(size, 1)}).status.ok());
    EXPECT_GE(pair.cluster.now() - start, least);
    EXPECT_LE(pair.cluster.now() - start, least + 110us);
  }
}

TEST(Cluster, LimitsAreEnforcedAndNothingLeaks) {
  for (const auto& [hardware, words] :
       {std::pair<sim::Hardware, const char*>({.max_region_bytes = 1 << 20}, "limit of 1 MiB"),
        {{.max_pinned_bytes = 20 << 20}, "of the limit of 20 MiB are in use"},
        {{.max_endpoints = 1}, "endpoints in use"}}) {
    Simulated pair({.hardware = hardware});
    EXPECT_THAT(pair.client.WaitUntilReady(1s).message(), HasSubstr(words));
    pair.client = {};
    pair.cluster.RunFor(1s);
    EXPECT_EQ(pair.cluster.LiveResources(pair.engine).value() +
                  pair.cluster.LiveResources(pair.server_engine).value(),
              0U);
  }
}

TEST(Cluster, UnequalMtusAgreeOnTheSmaller) {
  Simulated pair({});
  Engine narrow = pair.cluster.Start("narrow", {}, sim::Hardware{.mtu_bytes = 1024}).value();
  rpc::Client client = rpc::Client::Connect(narrow, {.shards = {pair.echo.address}}).value();
  for (const size_t size : {1, 1025, 1 << 20}) {
    EXPECT_TRUE(client.Invoke({.request = Pattern(size, 1)}).text() == Pattern(size, 1));
  }
}

TEST(Cluster, MisuseIsAnError) {
  Simulated pair({});
  Engine foreign = Open("sim").value();
  EXPECT_EQ(pair.cluster.Crash(foreign).code(), Code::kInvalidArgument);
  EXPECT_THAT(pair.cluster.Inject(pair.engine, "link-dwn at=0").message(),
              HasSubstr("did you mean 'link-down'"));
  EXPECT_THAT(sim::Cluster::Create({.hardware = {.mtu_bytes = 0}}).status().message(),
              HasSubstr("mtu_bytes"));
  EXPECT_FALSE(sim::Search({.profiles = {"warp"}}, [](sim::Cluster&) { return ""; }).ok());
}

}  // namespace
}  // namespace fenceline::test
