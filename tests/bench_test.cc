// `fenceline bench` for the transports beyond RPC, with real processes and signals.
#include <csignal>
#include <thread>

#include "tests/support/command.h"

namespace fenceline::test {
namespace {

constexpr const char* kFaults =
    "completion-error every=300; av-remove after=20 every=500; peer-rebuild after=20 rate=0.002";

Json Checked(const Process::Ended& run) {
  EXPECT_EQ(run.status, 0) << run.err;
  Json result = Json::parse(run.out);
  EXPECT_EQ(result.at("wrong"), 0) << run.err;
  EXPECT_EQ(result.at("started"),
            result.at("succeeded").get<int>() + result.at("failed").get<int>());
  return result;
}

class Bench : public ::testing::TestWithParam<std::string> {
 protected:
  static Words With(Words words, const Words& more) {
    words.insert(words.begin(), "bench");
    words.insert(words.end(), {"--device", GetParam()});
    words.insert(words.end(), more.begin(), more.end());
    return Command(words);
  }

  static Json Verified(const Words& workload, Words flags) {
    flags.insert(flags.end(), {"--verify", "--json", "--deadline", "30s"});
    return Checked(Process(With(workload, flags)).Wait());
  }

  static std::vector<Words> Workloads() {
    return {{"transfer", "--op", "write", "--size", "20k", "--batch", "9", "--depth", "4"},
            {"transfer", "--op", "read", "--size", "20k", "--batch", "9", "--depth", "4"},
            {"messages", "--size", "100", "--depth", "4096"},
            {"messages", "--size", "20k", "--mode", "zero-copy", "--depth", "8"}};
  }

  // Until the process has done that much more work, however slow the machine is.
  static void LetWork(const Process& process) {
    const auto ticks = [&] {
      std::istringstream stat(Contents("/proc/" + std::to_string(process.pid()) + "/schedstat"));
      uint64_t nanoseconds = 0;
      stat >> nanoseconds;
      return nanoseconds;
    };
    const auto give_up = std::chrono::steady_clock::now() + kPatience;
    for (const uint64_t target = ticks() + 150'000'000; ticks() < target;
         std::this_thread::sleep_for(10ms)) {
      ASSERT_LT(std::chrono::steady_clock::now(), give_up) << "no work reaches it";
    }
  }
};

TEST_P(Bench, EveryWorkloadIsRightWithAndWithoutFaults) {
  for (const Words& workload : Workloads()) {
    SCOPED_TRACE(::testing::PrintToString(workload));
    const Json sound = Verified(workload, {"--seconds", "0.2"});
    EXPECT_EQ(sound.at("failed"), 0);
    EXPECT_GT(sound.at("bytes_per_s"), 0);
    const std::string faults = std::string("link-down after=15; ") + kFaults;
    EXPECT_GT(Verified(workload, {"--seconds", "1", "--faults", faults}).at("faults_injected"), 0);
  }
}

TEST_P(Bench, EitherSideMayBeStoppedKilledOrRestarted) {
  for (const Words& workload : Workloads()) {
    SCOPED_TRACE(::testing::PrintToString(workload));
    std::optional<Process> server(std::in_place, With({workload[0]}, {"--listen", "127.0.0.1:0"}));
    const std::string address = ListeningAddress(*server);
    const Words drive = With(workload, {"--connect", address, "--seconds", "3600", "--deadline",
                                        "300ms", "--verify", "--json"});
    std::optional<Process> victim(std::in_place, drive);
    LetWork(*server);
    Process driver(drive);
    victim.reset();
    for (const Process* stopped : {&*server, &driver}) {
      LetWork(*server);
      stopped->Signal(SIGSTOP);
      std::this_thread::sleep_for(500ms);
      stopped->Signal(SIGCONT);
    }
    LetWork(*server);
    server.emplace(With({workload[0]}, {"--listen", address}));
    ListeningAddress(*server);
    LetWork(*server);
    driver.Signal(SIGINT);
    const Json result = Checked(driver.Wait());
    EXPECT_GT(result.at("rebuilds").get<int>() + result.at("failed").get<int>(), 0);
  }
}

std::vector<std::string> AlsoOnTwoRails() {
  std::vector<std::string> devices = RealDevices();
  if (!devices.empty()) devices.push_back(devices.front() + "," + devices.front());
  return devices;
}

INSTANTIATE_TEST_SUITE_P(Device, Bench, ::testing::ValuesIn(AlsoOnTwoRails()), ParameterName);

TEST(BenchFlags, AWrongOneIsNamed) {
  for (const auto& [flags, words] : std::map<Words, std::string>{
           {{"--op", "copy"}, "--op"},
           {{"--batch", "0"}, "--batch"},
           {{"--batch", "8", "--size", "4k", "--pool", "32k"}, "need 64 KiB"},
           {{"--pool", "100g"}, "limit is 64 GiB"},
           {{"--device", "tcp,"}, "no device ''"},
           {{"--device", "efa:fabric=direct"}, "give one of efa, efa-direct"}}) {
    Words command{"bench", "transfer"};
    command.insert(command.end(), flags.begin(), flags.end());
    const Process::Ended run = Fenceline(command);
    EXPECT_EQ(run.status, 2) << flags[0];
    EXPECT_THAT(run.err, HasSubstr(words));
  }
}

}  // namespace
}  // namespace fenceline::test
