// The verbs and dc devices between two processes whose ports differ, or change.
#include <thread>

#include "tests/nic/on_nic.h"

namespace fenceline::test {
namespace {

using ::testing::AllOf;
using ::testing::Not;

struct Host {
  std::string nic = "mlx5";
  std::string plan;
  std::string settings;  // Of the device.
};

class Ports : public ::testing::TestWithParam<std::string> {
 protected:
  static Words Bench(const Host& host, const Words& more) {
    return OnNic(
        host.nic, host.plan,
        Command({"bench", "transfer", "--device", GetParam() + host.settings, "--pool", "1m"}) +
            more);
  }

  void Serve(const Host& host) {
    server.emplace(Bench(host, {"--listen", "127.0.0.1:0"}));
    AwaitLog(*server, "127.0.0.1");
    const std::string log = server->err();
    const size_t start = log.find("127.0.0.1");
    address = log.substr(start, log.find_first_of(" \n", start) - start);
  }

  Words Driver(const Host& host, const std::string& deadline) const {
    return Bench(host, {"--connect", address, "--size", "20k", "--seconds", "0.3", "--deadline",
                        deadline, "--verify", "--json"});
  }

  // Every transfer must succeed. Returns how many lanes were rebuilt.
  int Drive(const Host& host) {
    const Process::Ended run = Process(Driver(host, "30s")).Wait();
    drivers_log = run.err;
    EXPECT_EQ(run.status, 0) << run.err;
    if (run.status != 0) return -1;
    const Json result = Json::parse(run.out);
    EXPECT_GT(result.at("succeeded"), 0) << run.err;
    EXPECT_EQ(result.at("failed"), 0) << run.err;
    return result.at("rebuilds");
  }

  // The reason comes at the deadline, which on a busy machine may pass before the first try.
  void ExpectRefusal(const Host& host, const std::string& words) const {
    std::string log;
    for (int ms = 300; ms < 30'000 && log.find(words) == std::string::npos; ms *= 3) {
      log = Process(Driver(host, fmt::format("{}ms", ms))).Wait().err;
    }
    EXPECT_THAT(log, HasSubstr(words));
  }

  static void AwaitLog(const Process& process, const std::string& words) {
    const auto limit = std::chrono::steady_clock::now() + kPatience;
    while (process.err().find(words) == std::string::npos) {
      ASSERT_LT(std::chrono::steady_clock::now(), limit) << words << " is not in " << process.err();
      std::this_thread::sleep_for(5ms);
    }
  }

  // A port that has the kind of address which the device likes less, and may gain the other.
  static Host WithLesserAddress(const std::string& trigger = "") {
    const bool is_dc = GetParam() == "dc";
    Host host{.nic = is_dc ? "mlx5:address=ipv4" : "mlx5:address=ipv6"};
    if (!trigger.empty()) host.plan = "gid-add " + trigger + (is_dc ? "" : " address=ipv4");
    return host;
  }

  std::optional<Process> server;
  std::string address;
  std::string drivers_log;
};

TEST_P(Ports, ABetterGidBreaksNoLink) {
  Serve(WithLesserAddress());
  EXPECT_EQ(Drive(WithLesserAddress("after=3")), 0);
  EXPECT_THAT(drivers_log, HasSubstr("injected: gid-add"));
}

TEST_P(Ports, NewLinksPairWithAPeerThatLacksTheBetterGid) {
  Serve(WithLesserAddress());
  Host host = WithLesserAddress("after=3");
  host.plan += "; link-down after=6";
  EXPECT_GT(Drive(host), 0);
}

TEST_P(Ports, APeerThatStartsAfterTheBetterGidCamePairsWithAnOlderOne) {
  Serve(WithLesserAddress("after=0"));
  EXPECT_EQ(Drive(WithLesserAddress()), 0);
  AwaitLog(*server, "injected: gid-add");
  Drive(WithLesserAddress("at=0s"));
}

// The last driver takes nothing but IPv4, so the server cannot have stayed on its link-local GID.
TEST_P(Ports, AGidThatMovesIsFoundAgain) {
  Serve({.plan = "gid-move after=0 for=100ms"});
  Drive({});
  AwaitLog(*server, "injected: gid-move");
  Drive({.settings = ":gid=3"});
}

TEST_P(Ports, APeerWhoseNicWasRemovedIsReachedAgain) {
  Serve({.plan = "device-fatal after=0 for=100ms"});
  Drive({});
  AwaitLog(*server, "injected: device-fatal");
  Drive({});
}

TEST_P(Ports, UnequalMtusWorkOrNameTheRemedy) {
  Serve({.nic = "mlx5:mtu=1024"});
  EXPECT_EQ(Drive({.settings = ":mtu=1024"}), 0);
  if (GetParam() == "verbs") {
    EXPECT_EQ(Drive({}), 0);
  } else {
    ExpectRefusal({}, "MTUs differ");
  }
}

TEST_P(Ports, AnMtuAboveThePortsIsLowered) {
  Serve({.nic = "mlx5:mtu=256"});
  EXPECT_EQ(Drive({.nic = "mlx5:mtu=256", .settings = ":mtu=2048"}), 0);
}

TEST_P(Ports, RetriesThatRunOutNameTheSettings) {
  Serve({});
  Drive({.plan = "completion-error after=3 status=retry-exceeded when=before"});
  EXPECT_THAT(drivers_log, AllOf(HasSubstr("timeout=14 (0.47 s"), HasSubstr("mtu=4096")));
}

TEST_P(Ports, Mlx5WorksOnInfiniBand) {
  Serve({.nic = "mlx5:link=ib"});
  EXPECT_GT(Drive({.nic = "mlx5:link=ib", .plan = "link-down after=3"}), 0);
}

INSTANTIATE_TEST_SUITE_P(OnMlx5, Ports, ::testing::Values("verbs", "dc"), ParameterName);

using RcPorts = Ports;

// The NIC loses the packets of ends that disagree.
TEST_P(RcPorts, BothEndsUseTheEceOptionsThatBothHave) {
  Serve({.nic = "mlx5:ece=6"});
  EXPECT_EQ(Drive({.nic = "mlx5:ece=3"}), 0);
  EXPECT_THAT(drivers_log, HasSubstr("uses the ECE options 0x2"));
  EXPECT_THAT(server->err(), HasSubstr("uses the ECE options 0x2"));
}

TEST_P(RcPorts, NeitherEndUsesEceIfOneLacksItOrDeclines) {
  Serve({});
  EXPECT_EQ(Drive({.nic = "mlx5:ece=0"}), 0);
  EXPECT_EQ(Drive({.settings = ":ece=no"}), 0);
  EXPECT_THAT(server->err(), Not(HasSubstr("uses the ECE options")));
}

TEST_P(RcPorts, TheEndsFindTheKindOfGidThatBothHave) {
  Serve(WithLesserAddress("at=0s"));
  EXPECT_EQ(Drive(WithLesserAddress()), 0);
  EXPECT_EQ(Drive({.settings = ":gid=2"}), 0) << "RoCE v1";
}

TEST_P(RcPorts, ChosenGidsOfDifferentKindsAreNamed) {
  Serve({.settings = ":gid=3"});
  ExpectRefusal({.settings = ":gid=1"}, "GIDs are of different kinds");
}

INSTANTIATE_TEST_SUITE_P(OnMlx5, RcPorts, ::testing::Values("verbs"), ParameterName);

// `unprivileged` starts a program without CAP_IPC_LOCK, or with one that does not count.
void ExpectMemlockIsNamed(const Words& unprivileged) {
  for (const char* device : {"verbs", "dc"}) {
    const Process::Ended run =
        Process(
            Words{"prlimit", "--memlock=4194304"} + unprivileged +
            OnNic("mlx5", "", Command({"bench", "transfer", "--device", device, "--pool", "16m"})))
            .Wait();
    EXPECT_NE(run.status, 0);
    EXPECT_THAT(run.err, AllOf(HasSubstr("needs 16 MiB more of locked memory"),
                               HasSubstr("the limit is 4 MiB"), HasSubstr("ulimit -l unlimited")));
  }
}

TEST(LockedMemory, TheErrorNamesTheLimitTheNeedAndTheRemedy) {
  ExpectMemlockIsNamed(geteuid() == 0 ? Words{"setpriv", "--bounding-set=-ipc_lock"} : Words{});
}

TEST(LockedMemory, SoItDoesForTheRootOfARootlessContainer) {
  const Words container{"unshare", "--map-root-user"};
  if (Process(container + Words{"true"}).Wait().status != 0) {
    GTEST_SKIP() << "this user may not make a user namespace";
  }
  ExpectMemlockIsNamed(container);
}

}  // namespace
}  // namespace fenceline::test
