// The verbs device on a network that the test makes and breaks: two soft-RoCE devices on a veth
// pair. Control connections use loopback, so only the data path suffers.
#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <nlohmann/json.hpp>

#include "open.h"
#include "tests/support/bare.h"
#include "tests/support/load.h"
#include "tests/support/process.h"

namespace fenceline::test {
namespace {

std::string Shell(const std::string& script) {
  const Process::Ended run = Process({"sh", "-ec", script}).Wait();
  EXPECT_EQ(run.status, 0) << script << "\n" << run.err;
  return run.out;
}

// `setting` is run first, in a mount namespace of its own.
std::map<std::string, nlohmann::json> DevicesAfter(const std::string& setting,
                                                   const std::string& prefix = {}) {
  const std::string script = setting + "; exec " + prefix + " tools/fenceline devices --json";
  const Process::Ended run = Process({"unshare", "--mount", "sh", "-ec", script}).Wait();
  std::map<std::string, nlohmann::json> by_name;
  const nlohmann::json result = nlohmann::json::parse(run.out);
  for (const nlohmann::json& device : result.at("devices")) by_name[device.at("name")] = device;
  return by_name;
}

std::string ReasonOf(const nlohmann::json& device) { return device.at("reason"); }

class Rxe : public ::testing::Test {
 protected:
  void SetUp() override {
    if (secure_getenv("FENCELINE_RXE_VM") == nullptr) {
      GTEST_SKIP() << "it changes the machine's network, so it runs only under `ci/test --rxe`";
    }
    // Both ends are in one namespace, the only one that rxe works in. It sends by its own
    // interface, so packets do cross the pair.
    Shell(R"(ip link add near mtu 9000 type veth peer name far mtu 9000
             for end in all near far; do
               echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local
               echo 0 >/proc/sys/net/ipv4/conf/$end/rp_filter
             done
             ip address add 198.51.100.1/24 dev near; ip link set near up
             ip address add 198.51.100.2/24 dev far; ip link set far up
             rdma link add near type rxe netdev near; rdma link add far type rxe netdev far)");
    made_ = true;
    AwaitPorts();
  }

  void TearDown() override {
    load.reset();
    server.reset();
    engine = {};
    if (made_) Shell("rdma link delete near; rdma link delete far; ip link delete near");
  }

  static void AwaitPorts() {
    Shell(R"sh(for nic in near far; do for try in $(seq 600); do
                 grep -qs :ffff: /sys/class/infiniband/$nic/ports/1/gids/[0-3] && break; sleep 0.1
               done; done)sh");
  }

  void StartServer() {
    server.emplace(std::vector<std::string>{"tests/peer", "serve", "verbs:far", address});
    address = server->FirstLine();
  }

  void StartLoad(Duration timeout = kPatience) {
    StartServer();
    engine = Open("verbs:near", {.log_level = LogLevel::kOff}).value();
    load.emplace(engine, address, timeout);
    ASSERT_TRUE(load->BecomesReady());
    ASSERT_TRUE(load->Progresses());
  }

  ::testing::AssertionResult Exceeds(const char* counter, uint64_t value) {
    return ::testing::AssertionResult(
               engine.RunUntil([&] { return engine.counters().at(counter) > value; }, kPatience))
           << ::testing::PrintToString(engine.counters());
  }

  std::string address = "127.0.0.1:0";
  std::optional<Process> server;
  Engine engine;
  std::optional<Load> load;

 private:
  bool made_ = false;
};

TEST_F(Rxe, CallsSurviveLossAndDelay) {
  Shell("for end in near far; do tc qdisc add dev $end root netem loss 1% delay 2ms; done");
  StartLoad();
  ASSERT_TRUE(engine.RunUntil([&] { return load->bytes > 8'000'000; }, kPatience));
  for (const char* end : {"near", "far"}) {
    const nlohmann::json queue =
        nlohmann::json::parse(Shell(std::string("tc -json -s qdisc show dev ") + end)).at(0);
    EXPECT_GT(queue.at("bytes"), 5'000'000) << "the data went round the pair";
    EXPECT_GT(queue.at("drops"), 0);
  }
}

TEST_F(Rxe, CallsResumeAfterTheLinkWentDown) {
  StartLoad(2s);
  Shell("ip link set far down");
  ASSERT_TRUE(Exceeds("lanes_broken", 1));
  EXPECT_TRUE(engine.RunUntil([&] { return load->failed > 0; }, kPatience));
  Shell("ip link set far up");
  EXPECT_TRUE(load->Progresses());
}

TEST_F(Rxe, CallsResumeAfterTheServerWasKilled) {
  StartLoad();
  server.reset();
  StartServer();
  EXPECT_TRUE(load->Progresses());
  EXPECT_EQ(engine.counters().at("peers_back"), 1U);
}

TEST_F(Rxe, UnequalMtusAgreeOnTheSmaller) {
  Shell("ip link set far mtu 1500");
  auto devices = DevicesAfter("true");
  EXPECT_EQ(devices["verbs:near"].at("mtu"), "4096");
  EXPECT_EQ(devices["verbs:far"].at("mtu"), "1024");
  StartServer();
  engine = Open("verbs:near").value();
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {address}}).value();
  for (const size_t size : {8, 1025, 4000, 1 << 20}) {
    const std::string request = Pattern(size, size);
    EXPECT_TRUE(client.Invoke({.request = request, .timeout = kPatience}).text() == request)
        << size;
  }
  EXPECT_EQ(engine.counters().at("lanes_broken"), 0U);
}

TEST_F(Rxe, AGidThatReturnsAtAnotherIndexIsFoundAgain) {
  Shell("echo 1 >/proc/sys/net/ipv6/conf/near/disable_ipv6");
  const std::string before = DevicesAfter("true")["verbs:near"].at("gid_index");
  StartLoad(2s);
  Shell("ip address delete 198.51.100.1/24 dev near");
  ASSERT_TRUE(Exceeds("lanes_broken", 1));
  Shell(R"(ip address add 169.254.0.1/16 dev near; ip address add 169.254.0.2/16 dev near
           ip address add 198.51.100.1/24 dev near)");
  EXPECT_TRUE(load->Progresses());
  EXPECT_NE(DevicesAfter("true")["verbs:near"].at("gid_index"), before);
}

TEST_F(Rxe, APortIsUsedAgainWhetherItsEventIsLastOfAHundredOrLost) {
  for (const bool lost : {false, true}) {
    Side side;
    side.device = internal::OpenDevice({{{"verbs", "near"}}}).value();
    const auto& device = side.device;
    const auto now = [] { return std::chrono::steady_clock::now(); };
    internal::Waits waits;
    while (device->Arm(now(), waits) == 0s) device->Poll(now(), true);
    Shell("ip link set near down");
    device->Poll(now(), true);
    EXPECT_THAT(side.Open({}).status().message(), HasSubstr("port 1 is down"));
    Shell(R"(for i in $(seq 50); do echo link set near up; echo link set near down; done | ip -b -
             ip link set near up)");
    AwaitPorts();
    ASSERT_GT(poll(waits.data(), waits.size(), 0), 0);
    std::array<char, 16> event{};
    while (lost && read(waits.back().fd, event.data(), event.size()) > 0) {
    }
    device->Poll(now(), true);
    // A straggler may come at any time, but not fifty.
    size_t left = 0;
    while (read(waits.back().fd, event.data(), event.size()) > 0) ++left;
    EXPECT_LT(left, 10U);
    EXPECT_EQ(side.Open({}).status().message(), "");
  }
}

TEST_F(Rxe, DevicesDescribesANicWithNoPciPathOrNumaNode) {
  const nlohmann::json nic = DevicesAfter("true")["verbs:near"];
  EXPECT_EQ(nic.at("usable"), true);
  for (const auto& [key, value] : std::map<std::string, std::string>{{"state", "active"},
                                                                     {"link_layer", "Ethernet"},
                                                                     {"rate", "Gb/s"},
                                                                     {"numa_node", "none"},
                                                                     {"gid", "198.51.100.1"},
                                                                     {"gid_reason", "routable"}}) {
    EXPECT_THAT(nic.at(key).get<std::string>(), HasSubstr(value));
  }
  EXPECT_THAT(Open("auto")->device(), ::testing::StartsWith("verbs:"));
}

TEST_F(Rxe, InAContainerWithOneDeviceNodeItRunsOnThatNicAndNamesTheOthers) {
  const std::string only_near = R"sh(
      node=$(basename $(dirname $(grep -lx near /sys/class/infiniband_verbs/*/ibdev)))
      cp -a /dev/infiniband/$node /dev/shm/node; mount -t tmpfs none /dev/infiniband
      mv /dev/shm/node /dev/infiniband/$node)sh";
  auto devices = DevicesAfter(only_near);
  EXPECT_EQ(ReasonOf(devices["verbs"]), "uses verbs:near");
  for (const char* skipped : {"verbs:far", "verbs:rxe0"}) {
    EXPECT_THAT(ReasonOf(devices[skipped]), HasSubstr("--device /dev/infiniband/uverbs"));
  }
  const std::string bench = "; tools/fenceline bench rpc --device verbs --size 100k --verify";
  const Process::Ended run = Process({"unshare", "--mount", "sh", "-ec", only_near + bench}).Wait();
  EXPECT_EQ(run.status, 0) << run.err;
}

TEST_F(Rxe, DevicesGivesTheRemedyForADownPortAndAMissingProvider) {
  EXPECT_THAT(ReasonOf(DevicesAfter("ip link set far down")["verbs:far"]),
              HasSubstr("port 1 is down; check its cable"));
  EXPECT_THAT(ReasonOf(DevicesAfter("mount -t tmpfs none /etc/libibverbs.d")["verbs:rxe0"]),
              HasSubstr("ibverbs-providers"));
  EXPECT_THAT(Open("verbs:nearby").status().message(), HasSubstr("no NIC 'nearby'"));
}

TEST_F(Rxe, ALowMemlockLimitIsNamedWithTheNeedAndTheRemedyAndNothingLeaks) {
  const std::string unprivileged = "setpriv --bounding-set=-ipc_lock";
  auto devices = DevicesAfter("ulimit -l 64", unprivileged);
  EXPECT_EQ(devices["verbs:near"].at("usable"), false);
  EXPECT_THAT(ReasonOf(devices["verbs:near"]),
              HasSubstr("needs 1 MiB more of locked memory, and the limit is 64 KiB; raise it"));
  EXPECT_THAT(ReasonOf(DevicesAfter("ulimit -l 8192", unprivileged)["verbs:near"]),
              HasSubstr("only 8 MiB of memory may be locked"));

  StartServer();
  const Process client({"sh", "-c",
                        "ulimit -l 8192; exec env FENCELINE_LOG=debug " + unprivileged +
                            " tests/peer idle verbs:near " + address});
  engine = Open("sim").value();
  const auto refusals = [&] { return std::ranges::count(client.err(), '\n'); };
  for (int turn = 0; turn < 600 && refusals() < 30; ++turn) engine.RunFor(100ms);
  EXPECT_THAT(client.err(), HasSubstr("the limit is 8 MiB"));
  EXPECT_LE(StatusField(client.pid(), "VmPin"), 1100U) << "KiB: only the receive buffers";
}

TEST_F(Rxe, TheCheckPassesAcrossThePair) {
  const std::string report = Shell(R"(
      tools/fenceline check --device verbs:far --listen 127.0.0.1:7000 >/dev/null & listener=$!
      tools/fenceline check --device verbs:near --connect 127.0.0.1:7000; wait $listener)");
  for (const char* line : {"pass  packets", "pass  write-fence", " 0 failed"}) {
    EXPECT_THAT(report, HasSubstr(line));
  }
}

TEST_F(Rxe, TheBenchFindsEveryCallRight) {
  EXPECT_THAT(Shell("tools/fenceline bench rpc --device verbs --verify --seconds 1 --deadline 30s"),
              HasSubstr(" 0 wrong"));
}

TEST_F(Rxe, TheOtherWorkloadsAreRightUnderFaultsAndOnTwoRails) {
  const std::string flags =
      " --verify --seconds 3 --deadline 30s --faults 'completion-error every=150'";
  for (const char* workload :
       {"transfer --size 20k --batch 9 --depth 2 --device verbs:near,verbs:rxe0",
        "transfer --size 20k --batch 9 --depth 2 --op read --device verbs",
        "messages --size 1000 --depth 256 --device verbs"}) {
    EXPECT_THAT(Shell("tools/fenceline bench " + std::string(workload) + flags),
                HasSubstr(" 0 wrong"));
  }
}

TEST_F(Rxe, ACheckpointResumesUnderFaultsAfterItsSenderWasKilled) {
  EXPECT_THAT(
      Shell(R"sh(
      run="$PWD/tools/fenceline"; cd "$(mktemp -d)"; head -c 30M /dev/urandom >weights
      "$run" receive to --listen 127.0.0.1:7000 --device verbs:far --faults 'corrupt every=20' &
      send="send weights --to 127.0.0.1:7000 --device verbs:near --faults"
      "$run" $send 'delay every=4 for=100ms' & sender=$!
      until [ "$(du -sk to 2>/dev/null | cut -f1)" -gt 12000 ] 2>/dev/null; do sleep 0.1; done
      kill -KILL $sender
      "$run" $send 'completion-error every=25'
      wait; cmp weights to/weights; rm -r weights to)sh"),
      ::testing::ContainsRegex("sent 1 file, 31457280 bytes, of which (1?[0-9]{7}|2[0-9]{7}|0) "));
}

TEST_F(Rxe, MemoryThatIsLargerThanTheNicsLimitIsSplit) {
  StartServer();
  engine = Open("verbs:near:max-region=1m").value();
  std::string bytes = Pattern(7 << 19, 1);
  const Memory memory = engine.Register(bytes.data(), bytes.size()).value();
  rpc::Client client = rpc::Client::Connect(engine, {.shards = {address},
                                                     .slots_per_lane = 1,
                                                     .request_bytes = 300'000,
                                                     .response_bytes = 300'000})
                           .value();
  for (size_t end = bytes.size(); end >= 300'000; end -= 200'001) {
    const Bytes part(&bytes[end - 300'000], 300'000);
    const rpc::Call call{.request = part, .timeout = kPatience, .memory = &memory};
    EXPECT_TRUE(client.Invoke(call).text() == part.text()) << end;
  }
}

TEST_F(Rxe, MemoryThatCannotBeRegisteredSaysWhy) {
  engine = Open("verbs:near").value();
  void* page = mmap(nullptr, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT_THAT(engine.Register(page, 4096).status().message(), HasSubstr("set read_only"));
  EXPECT_EQ(engine.Register(page, 4096, {.read_only = true}).status().message(), "");
  EXPECT_THAT(engine.Register(page, 4096, {.dmabuf = 0}).status().message(),
              HasSubstr("cannot use dma-buf"));
  munmap(page, 4096);
}

}  // namespace
}  // namespace fenceline::test
