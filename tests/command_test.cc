// The fenceline command, as scripts rely on it.
#include <csignal>

#include "tests/support/command.h"

namespace fenceline::test {
namespace {

class OnDevice : public ::testing::TestWithParam<std::string> {};

TEST_P(OnDevice, BenchPrintsOneObjectWithEveryKey) {
  for (const char* size : {"0", "64", "300k"}) {
    const Process::Ended run =
        Fenceline({"bench", "rpc", "--device", GetParam(), "--size", size, "--depth", "5",
                   "--seconds", "0.2", "--deadline", "1min", "--verify", "--json"});
    ASSERT_EQ(run.status, 0) << run.err;
    const Json result = Json::parse(run.out);
    EXPECT_EQ(result.at("device"), GetParam());
    EXPECT_EQ(result.at("started"), result.at("succeeded"));
    for (const char* key : {"failed", "wrong", "rebuilds", "faults_injected"}) {
      EXPECT_EQ(result.at(key), 0) << key;
    }
    for (const char* key : {"succeeded", "ops_per_s", "p50_us", "p99_us", "longest_gap_ms"}) {
      EXPECT_GT(result.at(key), 0) << key;
    }
    EXPECT_EQ(result.at("bytes_per_s") == 0, size == std::string("0"));
  }
}

TEST_P(OnDevice, NothingIsWrongUnderFaults) {
  const char* plan =
      "completion-error every=50; av-remove after=20 every=70; peer-rebuild after=20 rate=0.01";
  for (const char* size : {"64", "100k"}) {
    const Process::Ended run =
        Fenceline({"bench", "rpc", "--device", GetParam(), "--size", size, "--depth", "8",
                   "--seconds", "1", "--verify", "--json", "--faults", plan});
    ASSERT_EQ(run.status, 0) << run.err;
    const Json result = Json::parse(run.out);
    EXPECT_EQ(result.at("wrong"), 0);
    EXPECT_EQ(result.at("started"),
              result.at("succeeded").get<int>() + result.at("failed").get<int>());
    for (const char* key : {"faults_injected", "rebuilds"}) EXPECT_GT(result.at(key), 0) << key;
  }
}

TEST_P(OnDevice, TheDemoTellsItsStory) {
  const Process::Ended run = Fenceline({"demo", "--device", GetParam()});
  EXPECT_EQ(run.status, 0) << run.err;
  for (const char* line : {"lost", "is back as a new process", "lane rebuilt", " 0 wrong"}) {
    EXPECT_THAT(run.out, HasSubstr(line));
  }
  if (GetParam() != "sim") {
    EXPECT_THAT(run.out, HasSubstr("is fenced"));
  }
}

INSTANTIATE_TEST_SUITE_P(Device, OnDevice,
                         ::testing::Values("sim", "tcp", "shm", "fabric:tcp", "tcp-rdm",
                                           "fabric:shm"),
                         ParameterName);

TEST(Command, ListenServesManyClientsAndRefusesTheWrongOnes) {
  const std::string secret = TemporaryFile("secret", "a secret of some length\n");
  Process server(Command(
      {"bench", "rpc", "--listen", "127.0.0.1:0", "--epoch", "2", "--secret-file", secret}));
  const auto client = [&, address = ListeningAddress(server)](const char* epoch, const char* size) {
    return Command({"bench", "rpc", "--connect", address, "--epoch", epoch, "--secret-file", secret,
                    "--size", size, "--seconds", "0.2", "--deadline", "1min", "--verify",
                    "--json"});
  };
  Process first(client("2", "64"));
  Process second(client("2", "2 MB"));
  EXPECT_EQ(first.Wait().status, 0);
  EXPECT_EQ(second.Wait().status, 0);
  const Process::Ended older = Process(client("1", "64")).Wait();
  EXPECT_EQ(older.status, 1);
  EXPECT_THAT(older.err, HasSubstr("epoch 1 is older"));
  EXPECT_EQ(Json::parse(older.out).at("succeeded"), 0);
  server.Signal(SIGINT);
  EXPECT_EQ(server.Wait().status, 0);
}

// As editors and shells on Windows save it. It has only ASCII.
Words SavedOnWindows(const std::string& text) {
  std::string crlf;
  for (const char letter : text) crlf += letter == '\n' ? "\r\n" : std::string(1, letter);
  std::string little = "\xff\xfe";
  std::string big = "\xfe\xff";
  for (const char letter : crlf) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  return {crlf, "\xef\xbb\xbf" + crlf, little, big};
}

TEST(Command, ASecretIsTheSameHoweverItWasSaved) {
  const std::string secret = "a secret of some length,\nwrapped as base64 does\n";
  const Process server(Command({"bench", "rpc", "--listen", "127.0.0.1:0", "--secret-file",
                                TemporaryFile("secret", secret)}));
  const auto client = [address = ListeningAddress(server)](const std::string& text) {
    return Fenceline({"bench", "rpc", "--connect", address, "--secret-file",
                      TemporaryFile("copy", text), "--seconds", "0.05", "--deadline", "1min"});
  };
  for (const std::string& copy : SavedOnWindows(secret)) Succeeded(client(copy));
  EXPECT_THAT(client(secret + "!").err, HasSubstr("the secret differs"));
  EXPECT_THAT(client("\xef\xbb\xbf\r\n").err, HasSubstr("the file is empty"));
}

TEST(Command, AScenarioIsTheSameHoweverItWasSaved) {
  const auto replay = [](const std::string& text) {
    return Fenceline({"replay", TemporaryFile("scenario", text), "--json"}).out;
  };
  const std::string text =
      "scenario version=1\n# A comment.\nlost-ack node=2 after=0\ncall node=2\nwait\n";
  const Json expected = Json::parse(replay(text)).at("trace_hash");
  for (const std::string& copy : SavedOnWindows(text)) {
    EXPECT_EQ(Json::parse(replay(copy)).at("trace_hash"), expected);
  }
}

TEST(Command, FaultsFromTheEnvironmentAreAnnounced) {
  const Process::Ended run = Fenceline({"bench", "rpc", "--seconds", "0.2", "--json"},
                                       {"FENCELINE_FAULTS=delay after=0", "FENCELINE_LOG=off"});
  EXPECT_EQ(run.err, "fenceline warning: injecting faults from FENCELINE_FAULTS: delay after=0\n");
  EXPECT_EQ(Json::parse(run.out).at("faults_injected"), 1);
}

TEST(Command, ASeedGivesTheSameTraceInEveryProcess) {
  const auto chaos = [](const char* first_seed, const Words& environment) {
    const Process::Ended run =
        Fenceline({"chaos", "--seeds", "200", "--first-seed", first_seed, "--json"}, environment);
    EXPECT_EQ(run.status, 0) << run.err;
    Json result = Json::parse(run.out);
    EXPECT_EQ(result.at("scenarios"), 200);
    EXPECT_EQ(result.at("violations"), 0);
    EXPECT_EQ(result.erase("scenarios_per_s"), 1U);
    return result;
  };
  const Json first = chaos("1", {});
  EXPECT_GT(first.at("counters").at("faults_injected"), 0);
  // With other addresses from the heap, and other bytes in fresh memory.
  EXPECT_EQ(chaos("1", {"MALLOC_PERTURB_=77", "MALLOC_MMAP_THRESHOLD_=2048"}), first);
  EXPECT_NE(chaos("2", {}).at("trace_hash"), first.at("trace_hash"));
}

TEST(Command, ChaosFindsTheSameWithAnyNumberOfJobs) {
  const Words chaos{"chaos", "--seeds", "210", "--transport", "rpc", "--json", "--jobs"};
  const auto findings = [](const Process::Ended& run) {
    EXPECT_EQ(run.status, 0) << run.err;
    Json result = Json::parse(run.out);
    result.erase("scenarios_per_s");
    return result;
  };
  const Json alone = findings(Fenceline(chaos + Words{"1"}));
  EXPECT_EQ(findings(Fenceline(chaos + Words{"all"})), alone);

  // Also if one of them dies.
  Process three(Command(chaos + Words{"3"}));
  const std::string pid = std::to_string(three.pid());
  const std::string children = "/proc/" + pid + "/task/" + pid + "/children";
  std::string workers;
  while (workers.empty() && three.out().empty()) workers = Contents(children);
  if (!workers.empty()) kill(std::stoi(workers), SIGKILL);
  EXPECT_EQ(findings(three.Wait()), alone);
  EXPECT_THAT(Fenceline(chaos + Words{"0"}).err, HasSubstr("give 1 to 1024, or all"));
}

TEST(Command, ReplayTellsTheStoryAndWritesATrace) {
  const std::string scenario = "property_tests/scenarios/lost-acknowledgement.scenario";
  const std::string trace = TemporaryFile("trace.json", "");
  const Process::Ended run = Fenceline({"replay", scenario, "--trace", trace});
  EXPECT_EQ(run.status, 0);
  for (const char* words :
       {"fault: lost-ack", "call 2 fails (outcome unknown)", "lane fenced", "0 violations"}) {
    EXPECT_THAT(run.out, HasSubstr(words));
  }
  std::map<std::string, int> phases;
  const Json events = Json::parse(Contents(trace)).at("traceEvents");
  for (const Json& event : events) ++phases[event.at("ph")];
  EXPECT_GT(phases["b"], 0);
  EXPECT_EQ(phases["b"], phases["e"]);
  EXPECT_THAT(run.out, HasSubstr(Json::parse(Fenceline({"replay", scenario, "--json"}).out)
                                     .at("trace_hash")
                                     .get<std::string>()));
}

TEST(Command, ReplayExitsWithOneForAViolationAndTwoForABadFile) {
  const auto replay = [](const std::string& text) {
    return Fenceline({"replay", TemporaryFile("scenario", text), "--json"});
  };
  const Process::Ended unmet = replay("scenario version=1; expect counter=lanes-broken min=1");
  EXPECT_EQ(unmet.status, 1);
  EXPECT_EQ(Json::parse(unmet.out).at("violations"), 1);
  for (const auto& [text, words] : std::map<std::string, std::string>{
           {"", "starts with the line 'scenario version=1'"},
           {"scenario version=2\nword-from-the-future", "use a newer release"},
           {"scenario version=1\ncrahs node=1",
            "line 2: 'crahs' is not a kind of line; did you mean 'crash'?"},
           {"run version=1 seed=3\ncrash node=a", "start the test with FENCELINE_REPLAY="},
           {"scenario version=1\ncall node=4", "give 1 to 3"},
           {"scenario version=1\ncall to=2", "serves no shard"}}) {
    const Process::Ended run = replay(text);
    EXPECT_EQ(run.status, 2);
    EXPECT_THAT(run.err, HasSubstr(words));
  }
}

TEST(Command, BenchFindsWrongBytes) {
  Engine engine = Open("tcp").value();
  const EchoServer echo(engine);  // Bench expects another pattern than the request's.
  const Runner runner(engine);
  const Process::Ended run = Fenceline(
      {"bench", "rpc", "--connect", echo.address, "--seconds", "0.1", "--verify", "--json"});
  EXPECT_EQ(run.status, 1);
  EXPECT_GT(Json::parse(run.out).at("wrong"), 0);
}

TEST(Command, CtrlCEndsARunWithItsFigures) {
  Engine engine = Open("tcp").value();
  const EchoServer echo(engine);
  Process bench(
      Command({"bench", "rpc", "--connect", echo.address, "--seconds", "3600", "--json"}));
  ASSERT_TRUE(engine.RunUntil([&] { return echo.served > 10; }, kPatience));
  const Runner runner(engine);
  bench.Signal(SIGINT);
  const Process::Ended run = bench.Wait();
  EXPECT_EQ(run.status, 0);
  const Json result = Json::parse(run.out);
  EXPECT_EQ(result.at("started"),
            result.at("succeeded").get<int>() + result.at("failed").get<int>());
}

TEST(Command, WrongUsageNamesTheFlagAndExitsWithTwo) {
  for (const auto& [flags, words] :
       std::map<Words, std::string>{{{"--size", "4x"}, "--size"},
                                    {{"--size", "2g"}, "limit is 1 GiB"},
                                    {{"--depth", "0"}, "--depth"},
                                    {{"--depth", "-3"}, "--depth"},
                                    {{"--seconds", "nan"}, "--seconds"},
                                    {{"--deadline", "200"}, "such as"},
                                    {{"--cpus", "0,9999"}, "processor 9999"},
                                    {{"--device", "smh"}, "did you mean"},
                                    {{"--connect", "nowhere"}, "host:port"},
                                    {{"--listen", "0.0.0.0:0"}, "--secret-file"},
                                    {{"--secret-file", "/nonexistent"}, "cannot read"},
                                    {{"--secret-file", "/dev/zero"}, "larger than"},
                                    {{"--listen", "a:1", "--connect", "b:1"}, "excludes"},
                                    {{"--faults", "dealy at=1s"}, "line 1"},
                                    {{"--no-such-flag"}, "--no-such-flag"}}) {
    Words command{"bench", "rpc", "--json"};
    command.insert(command.end(), flags.begin(), flags.end());
    const Process::Ended run = Fenceline(command);
    EXPECT_EQ(run.status, 2) << flags[0];
    EXPECT_THAT(run.err, HasSubstr(words));
    EXPECT_EQ(run.out, "");
  }
  EXPECT_EQ(Fenceline({}).status, 2);
  EXPECT_THAT(Fenceline({"bench", "rpc"}, {"FENCELINE_LOG=loud", "FENCELINE_DEVICE=sim"}).err,
              HasSubstr("FENCELINE_LOG"));
}

TEST(Command, DevicesSaysWhatIsUsableAndWhyTheRestIsNot) {
  const auto devices = [](const Words& environment) {
    const Process::Ended run = Fenceline({"devices", "--json"}, environment);
    EXPECT_EQ(run.status, 0);
    std::map<std::string, Json> by_name;
    const Json result = Json::parse(run.out);
    for (const Json& device : result.at("devices")) by_name[device.at("name")] = device;
    return by_name;
  };
  auto here = devices({});
  for (const char* name : {"auto", "sim", "tcp", "shm", "fabric:tcp", "tcp-rdm", "fabric:shm"}) {
    EXPECT_EQ(here[name].at("usable"), true) << name;
  }
  if (here["efa"].at("usable") == false) {
    EXPECT_THAT(here["efa"].at("reason").get<std::string>(), HasSubstr("such"));
  }
  auto bare = devices({"FENCELINE_LIBFABRIC=/nonexistent"});
  for (const char* name : {"auto", "sim", "tcp", "shm"}) {
    EXPECT_EQ(bare[name].at("usable"), true) << name;
  }
  EXPECT_EQ(bare["fabric:tcp"].at("usable"), false);
  EXPECT_THAT(bare["fabric:tcp"].at("reason").get<std::string>(), HasSubstr("install it"));
  EXPECT_THAT(bare["auto"].at("reason").get<std::string>(), HasSubstr("auto uses "));
}

TEST(Command, AutoSaysWhatItChoseAndWhy) {
  const Process::Ended run = Fenceline(
      {"bench", "rpc", "--device", "auto", "--seconds", "0.05", "--deadline", "1min", "--json"},
      {"SYSFS_PATH=/nonexistent", "FENCELINE_LIBIBVERBS=/nonexistent"});
  EXPECT_EQ(run.status, 0);
  EXPECT_EQ(
      run.err,
      "note: auto uses tcp: this machine has no RDMA NIC. Within one machine, shm is faster\n");
}

TEST(Command, OurOwnDevicesNeverLoadLibfabric) {
  for (const std::string device : {"sim", "tcp", "shm", "auto"}) {
    const Process::Ended run =
        Fenceline({"bench", "rpc", "--seconds", "0.1"},
                  {"FENCELINE_DEVICE=" + device, "LD_DEBUG=files", "SYSFS_PATH=/nonexistent"});
    EXPECT_EQ(run.status, 0);
    EXPECT_THAT(run.err, HasSubstr("libc.so"));
    EXPECT_EQ(run.err.find("libfabric.so"), std::string::npos) << device;
  }
}

}  // namespace
}  // namespace fenceline::test
