// The manual and its examples, as readers rely on them.
#include <filesystem>
#include <sstream>

#include "tests/support/command.h"

namespace fenceline::test {
namespace {

Words BlocksOf(const std::string& language) {
  std::string manual = Contents("README.md");
  for (const auto& page : std::filesystem::directory_iterator("docs"))
    manual += Contents(page.path());
  const std::string opening = "```" + language + "\n";
  Words blocks;
  for (size_t at = 0; (at = manual.find(opening, at)) != std::string::npos;) {
    at += opening.size();
    blocks.push_back(manual.substr(at, manual.find("```", at) - at));
  }
  EXPECT_FALSE(blocks.empty()) << language;
  return blocks;
}

TEST(Documents, PlansAndScenariosRun) {
  for (const std::string& plan : BlocksOf("plan")) {
    Succeeded(Fenceline(
        {"bench", "rpc", "--device", "sim", "--seconds", "0.2", "--verify", "--faults", plan}));
  }
  for (const std::string& scenario : BlocksOf("scenario")) {
    Succeeded(Fenceline({"replay", TemporaryFile("scenario", scenario)}));
  }
  for (const std::string& plan : BlocksOf("cluster-plan")) {
    EXPECT_EQ(sim::Cluster::Create({.faults = plan}).status().message(), "");
  }
  for (const std::string& run : BlocksOf("run")) {
    EXPECT_THAT(Fenceline({"replay", TemporaryFile("run", run)}).err,
                HasSubstr("a run of your own test"));
  }
}

TEST(Documents, CommandsHaveTheFlagsThatAreShown) {
  for (const std::string& block : BlocksOf("sh")) {
    std::istringstream lines(block);
    for (std::string line; std::getline(lines, line);) {
      std::istringstream words(line);
      std::string word;
      if (!(words >> word) || word != "./run") continue;
      Words command;
      do {
        words >> command.emplace_back();
      } while (command.back() == "bench");
      const std::string help = Succeeded(Fenceline(command + Words{"--help"}));
      while (words >> word && word != "--" && word != "#") {
        EXPECT_TRUE(!word.starts_with("--") || help.find(word) != std::string::npos) << line;
      }
    }
  }
}

TEST(Documents, TheReadmeShowsTheExampleThatRuns) {
  EXPECT_THAT(Contents("README.md"), HasSubstr("```cpp\n" + Contents("examples/hello.cc") + "```"));
  const Process::Ended run = Process({"examples/hello"}).Wait();
  EXPECT_EQ(run.out, "hello, world\n");
  EXPECT_EQ(run.err, "");
}

// ci/check_manual.py checks that the pages show these, and ci/packages runs those in Python.
TEST(Documents, TheProgramsThatOpenTheTransportsPagesRun) {
  const std::string folder = std::filesystem::path(TemporaryFile("hello.txt", "")).parent_path();
  for (const std::string transport :
       {"transfer", "layers", "messaging", "stream", "checkpoint", "token"}) {
    const std::string program = std::filesystem::absolute("examples/hello_" + transport);
    const Process::Ended run = Process({"/usr/bin/env", "-C", folder, program}).Wait();
    EXPECT_EQ(run.status, 0) << transport;
    EXPECT_EQ(run.out, "hello, world\n") << transport;
    EXPECT_EQ(run.err, "") << transport;
  }
}

TEST(Documents, TheKvCacheExampleReusesThePagesOfAnAbortedRequest) {
  const Process::Ended run = Process({"examples/kv_cache"}).Wait();
  EXPECT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.out, HasSubstr("request B has 512 pages, and 0 are A's"));
}

TEST(Documents, TheReadoutExampleLosesNothingForItsRecorder) {
  const Process::Ended run = Process({"examples/readout"}).Wait();
  EXPECT_EQ(run.status, 0) << run.err;
  for (const char* words : {"recorder: 200000 fragments, 0 dropped", "monitor: ", "display: "}) {
    EXPECT_THAT(run.out, HasSubstr(words));
  }
}

TEST(Documents, TheFailoverExampleGoesOnToItsBackup) {
  const Process::Ended run = Process({"examples/failover"}).Wait();
  EXPECT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.out, HasSubstr("nothing listens there"));
  EXPECT_THAT(run.out, HasSubstr("the backup has answered"));
}

TEST(Documents, EveryCounterIsExplained) {
  const std::string page = Contents("docs/metrics.md");
  const Metrics metrics = Metrics::Of(Open("sim").value());
  for (const Metrics::Values& values : {metrics.counters, metrics.gauges}) {
    for (const auto& [name, value] : values) EXPECT_THAT(page, HasSubstr("`" + name + "`"));
  }
}

}  // namespace
}  // namespace fenceline::test
