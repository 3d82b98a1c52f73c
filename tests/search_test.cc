// sim::Search, and the declared processes and properties that it works on.
#include <fenceline/sim.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>

#include "tests/support/process.h"
#include "tests/support/rig.h"

namespace fenceline::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Not;

sim::Cluster ClusterWith(const std::string& faults) {
  return sim::Cluster::Create({.faults = faults}).value();
}

// It counts its starts in its storage, and its ticks in memory.
struct Ticker {
  explicit Ticker(sim::Process& process)
      : process(process), echo(process.engine(), process.name() + ":1") {
    process.storage()["starts"] += "x";
    Tick();
  }
  ~Ticker() { process.storage()["destroyed"] = "yes"; }

  void Tick() {
    ++ticks;
    process.engine().After(1ms, [this] { Tick(); });
  }

  sim::Process& process;
  EchoServer echo;
  int ticks = 0;
};

sim::Node<Ticker> SpawnTicker(sim::Cluster& cluster, const char* name) {
  return cluster.Spawn(name, [](sim::Process& process) { return Ticker(process); }).value();
}

Status CallFrom(Engine& engine, const std::string& machine, Duration timeout = 2ms) {
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {machine + ":1"}}).value();
  return client.Invoke({.timeout = timeout}).status;
}

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
struct WithVariable {
  WithVariable(const char* name, const std::string& value) : name(name) {
    setenv(name, value.c_str(), 1);
  }
  ~WithVariable() { unsetenv(name); }

  const char* name;
};
// NOLINTEND(concurrency-mt-unsafe)

TEST(Nodes, ACrashLosesMemoryAndKeepsStorage) {
  sim::Cluster cluster = ClusterWith("crash node=A_1 at=5500us for=3ms");
  sim::Node<Ticker> node = SpawnTicker(cluster, "a-1");
  cluster.RunFor(6ms);
  EXPECT_FALSE(node.up());
  EXPECT_THROW((void)node->ticks, Error);
  cluster.RunFor(4ms);
  EXPECT_EQ(node->ticks, 2);
  EXPECT_EQ(node.storage(), (sim::Storage{{"starts", "xx"}}));

  node.Stop();
  cluster.Heal();
  cluster.RunFor(1s);
  EXPECT_FALSE(node.up());
  EXPECT_EQ(node.storage().count("destroyed"), 1U);
  node.Restart();
  EXPECT_EQ(node.storage().at("starts"), "xxx");
  EXPECT_THAT(cluster.violations(), IsEmpty());
}

TEST(Nodes, HealingStartsWhatThePlanHasCrashedAndEndsItsRules) {
  sim::Cluster cluster = ClusterWith(
      "crash node=a at=1ms for=1h; pause node=b for=1h; crash node=b at=20ms; crash node=c for=1h");
  const sim::Node<Ticker> a = SpawnTicker(cluster, "a");
  const sim::Node<Ticker> b = SpawnTicker(cluster, "b");
  sim::Node<Ticker> c = SpawnTicker(cluster, "c");
  cluster.RunFor(10ms);
  EXPECT_EQ(b->ticks, 1);
  c.Crash();
  EXPECT_TRUE(cluster.Eventually("both tick", 1s, [&] { return a->ticks > 5 && b->ticks > 50; }));
  EXPECT_FALSE(c.up());
}

TEST(Nodes, ACrashInABlockingCallEndsThatCallAndAllItsEffects) {
  struct Blocker {
    Blocker(sim::Process& process, std::vector<std::string>& log) : log(log) {
      process.engine().After({}, [this, &process] {
        const Status status = CallFrom(process.engine(), "nobody", 1h);
        process.storage()["late"] = "yes";
        this->log.emplace_back(ToString(status.code()));
        throw std::runtime_error("nobody hears this");
      });
    }
    ~Blocker() { log.emplace_back("destroyed"); }
    std::vector<std::string>& log;
  };
  std::vector<std::string> log;
  sim::Cluster cluster = ClusterWith("crash node=a at=1ms for=1h");
  const auto node =
      cluster.Spawn("a", [&](sim::Process& process) { return Blocker(process, log); }).value();
  cluster.RunFor(2ms);
  EXPECT_THAT(log, ElementsAre(ToString(Code::kCancelled), "destroyed"));
  EXPECT_THAT(node.storage(), IsEmpty());
  EXPECT_THAT(cluster.violations(), IsEmpty());
  EXPECT_LE(cluster.now(), 2ms);
}

TEST(Nodes, ACrashEndsALoopThatRetriesForEver) {
  sim::Cluster cluster = ClusterWith("crash node=a at=12ms for=1h");
  const auto start = [&](sim::Process& process) {
    rpc::Client client = rpc::Client::Connect(process.engine(), {.shards = {"nobody:1"}}).value();
    while (!client.WaitUntilReady(5ms).ok()) {
      if (process.crashed()) cluster.Fail("nobody hears this");
    }
    return client;
  };
  EXPECT_FALSE(cluster.Spawn("a", start).value().up());
  EXPECT_EQ(cluster.now(), 12ms);
  EXPECT_THAT(cluster.violations(), IsEmpty());
}

TEST(Nodes, AnObjectOutlivesTheTestsCallOfIt) {
  struct Waiter {
    ~Waiter() { is_destroyed = true; }
    bool Survives(sim::Cluster& cluster) const {
      const bool& flag = is_destroyed;
      cluster.RunFor(2ms);
      return !flag;
    }
    bool& is_destroyed;
  };
  bool is_destroyed = false;
  sim::Cluster cluster = ClusterWith("crash node=a at=1ms for=1h");
  const auto node = cluster.Spawn("a", [&](sim::Process&) { return Waiter{is_destroyed}; }).value();
  EXPECT_TRUE(node->Survives(cluster));
  cluster.RunFor(1ms);
  EXPECT_TRUE(is_destroyed);
}

TEST(Nodes, ThePlanUndoesNoneOfTheTestsOwnFaults) {
  sim::Cluster cluster = ClusterWith("partition node=a for=1ms; pause node=b for=1ms");
  const sim::Node<Ticker> a = SpawnTicker(cluster, "a");
  const sim::Node<Ticker> b = SpawnTicker(cluster, "b");
  Engine client = cluster.Start("client").value();
  cluster.Cut("client", "a");
  ASSERT_TRUE(cluster.Pause(b->process.engine()).ok());
  EXPECT_FALSE(CallFrom(client, "a", 10ms).ok());
  EXPECT_EQ(b->ticks, 1);
}

TEST(Nodes, HealingBringsEveryEngineToTheRaisedEpoch) {
  sim::Cluster cluster = ClusterWith("epoch node=a for=1h");
  const sim::Node<Ticker> a = SpawnTicker(cluster, "a");
  std::array engines{cluster.Start("client").value(), cluster.Start("client").value()};
  cluster.RunFor(1ms);
  cluster.Heal();
  for (Engine& engine : engines) EXPECT_TRUE(CallFrom(engine, "a").ok());
}

TEST(Nodes, APauseHoldsABlockingCall) {
  sim::Cluster cluster = ClusterWith("pause node=client at=10us for=7ms");
  const sim::Node<Ticker> server = SpawnTicker(cluster, "server");
  Engine client = cluster.Start("client").value();
  EXPECT_TRUE(CallFrom(client, "server", 1s).ok());
  EXPECT_GT(cluster.now(), 7ms);
}

TEST(Nodes, APathIsMendedWhenTheLastRuleThatCutItEnds) {
  sim::Cluster cluster =
      ClusterWith("partition node=a for=10ms; cut node=client to=a at=5ms for=20ms");
  const sim::Node<Ticker> a = SpawnTicker(cluster, "a");
  const sim::Node<Ticker> b = SpawnTicker(cluster, "b");
  Engine client = cluster.Start("client").value();
  EXPECT_TRUE(CallFrom(client, "b").ok());
  EXPECT_TRUE(CallFrom(client, "a", 1s).ok());
  EXPECT_GT(cluster.now(), 25ms);
}

TEST(Nodes, ARuleThatNamesANodeStrikesOnlyItAndOnce) {
  sim::Cluster cluster = ClusterWith("completion-error node=a at=2ms; crash node=a at=4ms for=1ms");
  const sim::Node<Ticker> a = SpawnTicker(cluster, "a");
  const sim::Node<Ticker> b = SpawnTicker(cluster, "b");
  const auto strikes_after_a_call = [&](const sim::Node<Ticker>& node, const char* peer) {
    (void)CallFrom(node->process.engine(), peer, 500us);
    return node->process.engine().counters().at("faults_injected");
  };
  EXPECT_EQ(strikes_after_a_call(a, "b"), 0U);
  cluster.RunFor(2ms);
  EXPECT_EQ(strikes_after_a_call(a, "b"), 1U);
  cluster.RunFor(10ms);
  EXPECT_EQ(strikes_after_a_call(a, "b"), 0U);
  EXPECT_EQ(strikes_after_a_call(b, "a"), 0U);
}

TEST(Nodes, ARaisedEpochReachesItsMembersAndLeavesTheFencedBehind) {
  sim::Cluster cluster = ClusterWith("epoch node=a at=1ms for=3ms; crash node=b at=2ms for=5ms");
  const EngineOptions current{.epoch = 5};
  const auto start = [](sim::Process& process) { return Ticker(process); };
  const sim::Node<Ticker> a = cluster.Spawn("a", start, current).value();
  const sim::Node<Ticker> b = cluster.Spawn("b", start, current).value();
  Engine member = cluster.Start("member", current).value();
  Engine fenced = cluster.Start("fenced").value();
  cluster.RunFor(1500us);
  EXPECT_EQ(CallFrom(member, "a", 1ms).code(), Code::kRefused);
  cluster.RunFor(10ms);
  Engine newcomer = cluster.Start("newcomer", current).value();
  for (const char* server : {"a", "b"}) {
    EXPECT_TRUE(CallFrom(member, server).ok());
    EXPECT_TRUE(CallFrom(newcomer, server).ok());
    EXPECT_EQ(CallFrom(fenced, server).code(), Code::kRefused);
  }
  EXPECT_EQ(cluster.NewEpoch(), 7U);
}

TEST(Nodes, AStartThatAFaultHasFailedIsTriedAgain) {
  std::string pool(64, ' ');
  const auto start = [&](sim::Process& process) {
    return process.engine().Register(pool.data(), pool.size()).value();
  };
  sim::Cluster cluster = ClusterWith("registration-error node=a after=0");
  const sim::Node<Memory> node = cluster.Spawn("a", start).value();
  EXPECT_FALSE(node.up());
  EXPECT_TRUE(cluster.RunUntil([&] { return node.up(); }, 1s));
  EXPECT_THAT(cluster.violations(), IsEmpty());

  sim::Cluster small = sim::Cluster::Create({.hardware = {.max_pinned_bytes = 8}}).value();
  EXPECT_FALSE(small.Spawn("a", start).value().up());
  EXPECT_THAT(small.violations(), ElementsAre(HasSubstr("no fault explains it: cannot pin")));
}

TEST(Nodes, WhatADeadProcessHadForbiddenIsFreeForItsSuccessor) {
  std::string page(64, ' ');
  struct Lender {
    Memory memory;
    transfer::Agent agent;
    transfer::Exposure exposure;
  };
  sim::Cluster cluster = ClusterWith("");
  const auto start = [&](sim::Process& process) {
    process.engine().Listen("a:1").value();
    Lender lender{.memory = process.engine().Register(page.data(), page.size()).value(),
                  .agent = transfer::Agent::Start(process.engine()).value()};
    lender.exposure = lender.agent.Expose("page", lender.memory).value();
    return lender;
  };
  sim::Node<Lender> node = cluster.Spawn("a", start).value();
  cluster.Forbid(page);
  node.Restart();
  Engine engine = cluster.Start("b").value();
  std::string source(64, 's');
  const Memory memory = engine.Register(source.data(), source.size()).value();
  transfer::Agent agent = transfer::Agent::Start(engine).value();
  const transfer::Segment segment = agent.Open("a:1", "page").value();
  const std::array blocks{transfer::Block{.bytes = 64}};
  EXPECT_TRUE(agent.Run({.memory = &memory, .segment = &segment, .blocks = blocks}).status.ok());
  EXPECT_EQ(page, source);
}

TEST(Nodes, MisuseIsNamed) {
  sim::Cluster cluster = ClusterWith("pause node=primry at=1ms");
  const sim::Node<Ticker> node = SpawnTicker(cluster, "primary");
  const auto start = [](sim::Process& /*process*/) { return 0; };
  EXPECT_THAT(cluster.Spawn("Primary", start).status().message(), HasSubstr("already"));
  EXPECT_THAT(cluster.Spawn("a b", start).status().message(), HasSubstr("is not a name"));
  EXPECT_THAT(cluster.Start("primary").status().message(), HasSubstr("belongs to a Node"));
  cluster.Heal();
  EXPECT_THAT(cluster.violations(), ElementsAre(HasSubstr("did you mean 'primary'?")));
  for (const auto& [plan, words] :
       std::map<std::string, std::string>{{"crash at=1ms", "needs node=NAME"},
                                          {"cut node=a", "and to=NAME"},
                                          {"partition node=a to=A", "the same"},
                                          {"crash node=a every=2", "not a key of crash"}}) {
    EXPECT_THAT(sim::Cluster::Create({.faults = plan}).status().message(), HasSubstr(words));
  }
  EXPECT_THAT(Open("sim", {.faults = "crash node=a"}).status().message(),
              HasSubstr("simulated cluster"));
}

TEST(Properties, AnInvariantSeesEveryStepButNoDestructor) {
  sim::Cluster cluster = ClusterWith("");
  Engine server = cluster.Start("server").value();
  const EchoServer echo(server, "server:1");
  Engine engine = cluster.Start("client").value();
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {"server:1"}}).value();
  size_t asked = 0;
  cluster.Always("at most one", [&] { return ++asked > 0 && echo.served <= 1; });
  ASSERT_TRUE(client.Invoke({}).status.ok());
  EXPECT_THAT(cluster.violations(), IsEmpty());

  const auto before = std::pair(asked, cluster.now());
  engine.Close();
  EXPECT_EQ(asked, before.first);
  EXPECT_GT(cluster.now(), before.second);

  Engine other = cluster.Start("other").value();
  ASSERT_TRUE(CallFrom(other, "server").ok());
  EXPECT_THAT(cluster.violations(), ElementsAre("the invariant 'at most one' is broken"));
}

TEST(Properties, AnExceptionInANodesCallbackFailsTheRun) {
  sim::Cluster cluster = ClusterWith("");
  const sim::Node<Ticker> node = SpawnTicker(cluster, "a");
  node->process.engine().After(1ms, [] { throw std::logic_error("no quorum"); });
  cluster.RunFor(2ms);
  EXPECT_THAT(cluster.violations(), ElementsAre("on a, a callback threw: no quorum"));
}

// It fails once `b` has started three times.
void ThreeLives(sim::Cluster& cluster) {
  const sim::Node<Ticker> a = SpawnTicker(cluster, "a");
  const sim::Node<Ticker> b = SpawnTicker(cluster, "b");
  cluster.Note("a \"note\"\n");
  cluster.Always("few lives", [&] { return b.storage()["starts"].size() < 3; });
  for (int step = 0; step < 200; ++step) {
    cluster.RunFor(100us);
    cluster.Note("step " + std::to_string(step));
  }
}

sim::Failure FailureOf(const sim::SearchOptions& options, void (*test)(sim::Cluster&)) {
  return sim::Search(options, test).value().value();
}

TEST(Search, ShrinksSavesTellsAndTraces) {
  const sim::Failure failure = FailureOf({.name = "three/../Lives"}, ThreeLives);
  EXPECT_THAT(failure.options.faults, ::testing::MatchesRegex("(crash node=b[^\n]*\n){2}"));
  sim::Cluster again = sim::Cluster::Create(failure.options).value();
  ThreeLives(again);
  EXPECT_THAT(again.violations(), ElementsAre(failure.problem));

  EXPECT_LT(std::ranges::count(failure.story, '\n'), 25);
  for (const char* words : {"b        crashes", "starts again", R"(a "note"\x0a)", "VIOLATION"}) {
    EXPECT_THAT(failure.story, HasSubstr(words));
  }
  EXPECT_THAT(failure.ToString(), HasSubstr("FENCELINE_REPLAY='" + failure.replay + "'"));
  EXPECT_THAT(std::filesystem::path(failure.saved_path).filename().string(),
              ::testing::StartsWith("three-lives-"));
  std::multiset<std::string> names;
  const auto trace = nlohmann::json::parse(Contents(failure.trace_path));
  for (const auto& event : trace.at("traceEvents")) names.insert(event.at("name"));
  EXPECT_EQ(names.count("crashes"), 4U);  // Each begins and ends.
  EXPECT_EQ(names.count("step 199"), 1U);
}

TEST(Search, OneSettingReplaysOneRunOfOneTest) {
  const sim::Failure failure = FailureOf({.name = "lives"}, ThreeLives);
  int runs = 0;
  const auto counted = [&](sim::Cluster& cluster) {
    ++runs;
    ThreeLives(cluster);
  };
  const std::string windows = TemporaryFile("run", "\xef\xbb\xbf" + failure.replay + "\r\n");
  for (const std::string& value : {failure.replay, failure.saved_path, windows}) {
    const WithVariable replay("FENCELINE_REPLAY", value);
    EXPECT_EQ(sim::Search({.name = "lives"}, counted).value().value().story, failure.story);
    EXPECT_EQ(std::exchange(runs, 0), 1);
    EXPECT_EQ(sim::Search({.seeds = 3, .max_rules = 0}, counted).value(), std::nullopt);
    EXPECT_GT(std::exchange(runs, 0), 3);
  }
  for (const auto& [value, words] : std::map<std::string, std::string>{
           {"crash node=a", "starts with the line 'run version=1'"},
           {"run version=2; word-from-the-future", "use a newer release"},
           {"run version=1; crahs node=a", "did you mean 'crash'?"},
           {"no/such.run", "cannot read"}}) {
    const WithVariable replay("FENCELINE_REPLAY", value);
    EXPECT_THAT(sim::Search({}, counted).status().message(), HasSubstr(words));
  }
}

TEST(Search, ARunThatEndsTheProcessIsLeftInAFile) {
  const std::string folder = TemporaryFile("failures", "") + ".d";
  const WithVariable where("FENCELINE_FAILURES", folder);
  const auto test = [](sim::Cluster& cluster) {
    ThreeLives(cluster);
    if (!cluster.violations().empty()) raise(SIGKILL);
  };
  EXPECT_EQ(sim::Search({.seeds = 2, .max_rules = 0}, test).value(), std::nullopt);
  EXPECT_FALSE(std::filesystem::exists(folder));
  EXPECT_EXIT((void)sim::Search({}, test), ::testing::KilledBySignal(SIGKILL), "");
  const WithVariable replay("FENCELINE_REPLAY",
                            std::filesystem::directory_iterator(folder)->path());
  EXPECT_EQ(sim::Search({}, ThreeLives).value().value().problem,
            "the invariant 'few lives' is broken");
}

TEST(Search, StrikesWithTheChosenKindsAndSparesTheChosenNodes) {
  const auto seen_with = [](sim::SearchOptions options) {
    std::set<std::string> seen;
    const auto test = [&](sim::Cluster& cluster) {
      const std::array nodes{SpawnTicker(cluster, "a"), SpawnTicker(cluster, "b")};
      Engine client = cluster.Start("client").value();
      while (cluster.now() < 10ms) {
        for (const std::string name : {"a", "b"}) {
          if (!CallFrom(client, name).ok()) seen.insert(name + " fails");
        }
        cluster.RunFor(1ms);
      }
      for (const auto& node : nodes) {
        if (!node.up()) continue;
        const std::string& name = node->process.name();
        if (node.storage()["starts"].size() > 1) seen.insert(name + " restarts");
        if (node->process.engine().counters()["faults_injected"] > 0)
          seen.insert(name + " has faults");
      }
      if (cluster.NewEpoch() > 2) seen.insert("the epoch rises");
    };
    options.seeds = 60;
    EXPECT_EQ(sim::Search(options, test).value(), std::nullopt);
    return seen;
  };
  EXPECT_THAT(
      seen_with({.spare = {"b", "client"}}),
      ::testing::IsSupersetOf({"a fails", "a has faults", "a restarts", "the epoch rises"}));
  EXPECT_THAT(seen_with({.kinds = {"crash", "pause", "partition", "cut", "device"},
                         .spare = {"B", "client"}}),
              ElementsAre("a fails", "a has faults", "a restarts"));
  for (const char* kind : {"pause", "busy", "partition", "cut"}) {
    EXPECT_THAT(seen_with({.kinds = {kind}}), ElementsAre("a fails", "b fails")) << kind;
  }
}

TEST(Search, SplitsAClusterIntoGroups) {
  const sim::Failure failure =
      FailureOf({.max_rules = 1, .kinds = {"partition"}}, [](sim::Cluster& cluster) {
        const std::array nodes{SpawnTicker(cluster, "a"), SpawnTicker(cluster, "b"),
                               SpawnTicker(cluster, "c"), SpawnTicker(cluster, "d")};
        const auto reaches = [&](size_t from, const char* to) {
          return CallFrom(nodes.at(from)->process.engine(), to, 300us).ok();
        };
        while (cluster.now() < 10ms) {
          if (!reaches(0, "c") && !reaches(1, "d") && reaches(0, "b") && reaches(2, "d")) {
            cluster.Fail("two against two");
          }
        }
      });
  EXPECT_EQ(std::ranges::count(failure.options.faults, '\n'), 2) << failure;
}

TEST(Search, FailsIfNoRunReachesAMarkedState) {
  const auto test = [](sim::Cluster& cluster) {
    const sim::Node<Ticker> node = SpawnTicker(cluster, "a");
    cluster.Sometimes("it is down", [&] { return !node.up(); });
    cluster.RunFor(5ms);
  };
  EXPECT_EQ(sim::Search({.seeds = 50}, test).value(), std::nullopt);
  const sim::Failure failure = sim::Search({.seeds = 50, .kinds = {"pause"}}, test).value().value();
  EXPECT_THAT(failure.problem, HasSubstr("none of 50 runs reached 'it is down'"));
  EXPECT_EQ(failure.replay, "");

  const sim::Failure early = FailureOf({.seeds = 50}, [](sim::Cluster& cluster) {
    const sim::Node<Ticker> node = SpawnTicker(cluster, "a");
    cluster.Eventually("it is up", 1s, [&] { return node.up(); });
    cluster.RunFor(5ms);
  });
  EXPECT_THAT(early.problem, HasSubstr("no fault struck"));
}

TEST(Search, TellsATestThatIsNotDeterministic) {
  static int runs = 0;
  const sim::Failure passing = FailureOf({}, [](sim::Cluster& cluster) {
    cluster.Note("the same");
    cluster.RunFor(1ms * ++runs);
    cluster.Note("later");
  });
  EXPECT_THAT(passing.problem, HasSubstr("not deterministic"));
  EXPECT_THAT(passing.story, ::testing::ContainsRegex("one run: .* later\nanother: .* later"));

  runs = 0;
  const sim::Failure flaky = FailureOf({}, [](sim::Cluster& cluster) {
    if (++runs == 20) cluster.Fail("once");
  });
  EXPECT_THAT(flaky.problem, ::testing::ContainsRegex("not deterministic.*failed with: once"));
  EXPECT_THAT(flaky.ToString(), Not(HasSubstr("FENCELINE_REPLAY")));
}

TEST(Search, TheClustersNumbersFollowFromTheSeedAlone) {
  const auto draw = [](uint64_t seed, const char* faults) {
    sim::Cluster cluster = sim::Cluster::Create({.seed = seed, .faults = faults}).value();
    const sim::Node<Ticker> node = SpawnTicker(cluster, "a");
    cluster.RunFor(5ms);
    EXPECT_LT(cluster.Random(3), 3U);
    return cluster.Random();
  };
  EXPECT_EQ(draw(1, ""), draw(1, "crash node=a for=1ms"));
  EXPECT_NE(draw(1, ""), draw(2, ""));
}

TEST(Search, RefusesOptionsThatDoNotFitTheTest) {
  const auto refusal = [](const sim::SearchOptions& options) {
    return sim::Search(options, ThreeLives).status().message();
  };
  EXPECT_THAT(refusal({.kinds = {"partion"}}), HasSubstr("did you mean 'partition'?"));
  EXPECT_THAT(refusal({.spare = {"bb"}}), HasSubstr("did you mean 'b'?"));
  EXPECT_THAT(refusal({.spare = {"a", "b"}}), HasSubstr("no fault could strike"));
  const auto undeclared = [](sim::Cluster& cluster) { (void)cluster.Start("a"); };
  EXPECT_THAT(sim::Search({.kinds = {"crash"}}, undeclared).status().message(),
              HasSubstr("Spawn()"));
}

TEST(Search, RefusesACutOfAMachineThatNeverStarts) {
  const auto search_cutting = [](const char* machine) {
    return sim::Search({.seeds = 3}, [&](sim::Cluster& cluster) {
      EXPECT_FALSE(cluster.Start("refused", {.faults = "no-such-fault"}).ok());
      cluster.Cut("primary", machine);
      const std::array nodes{SpawnTicker(cluster, "primary"), SpawnTicker(cluster, "backup")};
      cluster.RunFor(1ms);
    });
  };
  EXPECT_EQ(search_cutting("backup").value(), std::nullopt);
  EXPECT_THAT(search_cutting("bakup").status().message(), HasSubstr("did you mean 'backup'?"));
}

}  // namespace
}  // namespace fenceline::test
