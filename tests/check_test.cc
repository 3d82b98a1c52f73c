// `fenceline check`: on devices that are sound, on NICs that are not, and with peers that go wrong.
#include <fmt/core.h>

#include <csignal>
#include <set>
#include <thread>

#include "tests/support/command.h"
#include "transport/base/wire.h"
#include "transport/control/tcp_control.h"

namespace fenceline::test {
namespace {

using namespace internal;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::IsSupersetOf;
using ::testing::Not;

constexpr const char* kGpu = "FENCELINE_LIBCUDA=tests/gpu/libcuda.so.1";
constexpr const char* kDirect = "efa:fabric=efa-direct";
constexpr const char* kNoGpu = "FENCELINE_LIBCUDA=/nonexistent";

struct Machine {
  std::string device;
  std::string nic = {};  // Virtual, if any.
  int nics = 1;
  bool is_slow = false;
  // If it has a flaw: the check that fails, and a part of its remedy.
  std::string check = {};
  std::string remedy = {};
};

void PrintTo(const Machine& machine, std::ostream* out) {
  *out << machine.nic << ' ' << machine.device;
}

std::string NameOf(const ::testing::TestParamInfo<Machine>& info) {
  const Machine& machine = info.param;
  std::string name = fmt::format("{}_{}_{}", machine.nic, machine.nics,
                                 machine.nics > 1 ? "rails" : machine.device);
  std::ranges::replace_if(name, [](char letter) { return std::isalnum(letter) == 0; }, '_');
  return name;
}

Words CheckOn(const Machine& machine, const Words& flags = {"--json"}) {
  Words check = Command(Words{"check", "--device", machine.device} + flags);
  if (machine.nic.empty()) return check;
  return Command({"exec", "--fabric", fmt::format("check test {}", getpid()), "--nic", machine.nic,
                  "--nics", std::to_string(machine.nics), "--"}) +
         check;
}

std::string Rails(std::string_view prefix, int count) {
  std::string rails;
  for (int rail = 0; rail < count; ++rail) {
    rails += fmt::format("{}{}{}", rail == 0 ? "" : ",", prefix, rail);
  }
  return rails;
}

std::set<std::string> NamesWith(const Json& report, std::string_view result) {
  std::set<std::string> names;
  for (const Json& row : report.at("checks")) {
    if (row.at("result") == result) names.insert(row.at("name").get<std::string>());
  }
  return names;
}

std::vector<Json> RowsOf(const Json& report, std::string_view name) {
  std::vector<Json> rows;
  std::ranges::copy_if(report.at("checks"), std::back_inserter(rows),
                       [&](const Json& row) { return row.at("name") == name; });
  return rows;
}

bool IsLarge() { return secure_getenv("FENCELINE_TEST_LARGE") != nullptr; }

bool MayTraceSiblings() {
  const std::string scope = Contents("/proc/sys/kernel/yama/ptrace_scope");
  return scope.empty() || scope[0] == '0' || (geteuid() == 0 && scope[0] != '3');
}

class OnMachine : public ::testing::TestWithParam<Machine> {
 protected:
  void SetUp() override {
    if (GetParam().is_slow && !IsLarge()) GTEST_SKIP() << "it is slow; set FENCELINE_TEST_LARGE";
    if (GetParam().nic.starts_with("efa") && secure_getenv("FENCELINE_LIBFABRIC") == nullptr) {
      GTEST_SKIP() << "it needs libfabric 2; name that in FENCELINE_LIBFABRIC";
    }
  }
};

using Sound = OnMachine;

TEST_P(Sound, Passes) {
  const Machine& machine = GetParam();
  const Process::Ended run = Process(CheckOn(machine), {kNoGpu}).Wait();
  ASSERT_EQ(run.status, 0) << run.out << run.err;
  const Json report = Json::parse(run.out);
  EXPECT_THAT(NamesWith(report, "fail"), IsEmpty());
  std::vector<std::string> proved{"connect", "access", "packets", "speed", "write-fence"};
  // Many virtual rails leave a small machine no time to try again.
  if (machine.nics < 32) proved.insert(proved.end(), {"read-fence", "close-fence"});
  if (machine.device == "dc" || machine.nic == "efa") proved.emplace_back("old-keys");
  if (machine.nic.starts_with("efa")) {
    proved.insert(proved.end(), {"failed-read", "dead-peer"});
  }
  EXPECT_THAT(NamesWith(report, "pass"), IsSupersetOf(proved)) << run.out;
  EXPECT_EQ(RowsOf(report, "speed").size(), 2U * machine.nics);
  for (const Json& row : RowsOf(report, "speed")) {
    EXPECT_TRUE(row.contains("bytes_per_s") && row.contains("p50_us")) << row;
  }
  for (const Json& row : RowsOf(report, "dead-peer")) EXPECT_TRUE(row.contains("error_after_ms"));
  EXPECT_EQ(RowsOf(report, "gpu").at(0).at("detail"), "there is no CUDA driver");
  EXPECT_EQ(NamesWith(report, "skip").contains("cuobject"), machine.device == "dc");
}

INSTANTIATE_TEST_SUITE_P(Device, Sound,
                         ::testing::ValuesIn(std::vector<Machine>{
                             {"shm"},
                             {Rails("verbs:vroce", 3), "roce", 3},
                             {"verbs", "ib"},
                             {"verbs", "mlx5"},
                             {"dc", "mlx5"},
                             {"efa", "efa"},
                             {kDirect, "efa"},
                             {"efa", "efa:rdma=read", 1, true},
                             {"efa", "efa:rdma=none", 1, true},
                             {Rails("verbs:vroce", 32), "roce", 32, true}}),
                         NameOf);

using Flawed = OnMachine;

TEST_P(Flawed, FailsExactlyItsCheckAndGivesTheRemedy) {
  const Machine& machine = GetParam();
  if (machine.nic.find("late-") != std::string::npos && !MayTraceSiblings()) {
    GTEST_SKIP() << "this flaw needs ptrace";
  }
  const Process::Ended run = Process(CheckOn(machine), {kNoGpu}).Wait();
  ASSERT_EQ(run.status, 1) << run.out << run.err;
  const Json report = Json::parse(run.out);
  EXPECT_THAT(NamesWith(report, "fail"), ElementsAre(machine.check)) << run.out;
  for (const Json& row : RowsOf(report, machine.check)) {
    if (row.at("result") != "fail") continue;
    EXPECT_THAT(row.value("remedy", ""), HasSubstr(machine.remedy)) << row;
    EXPECT_EQ(row.at("rail"), machine.nics - 1);
  }
}

constexpr const char* kUnsafe = "not safe on this NIC";

INSTANTIATE_TEST_SUITE_P(
    Device, Flawed,
    ::testing::ValuesIn(std::vector<Machine>{
        {Rails("verbs:vroce", 2), "roce:flaw=dead-rail", 2, false, "connect", "check cables"},
        {"dc", "mlx5:flaw=no-windows", 1, false, "access", "use --device verbs"},
        {"verbs", "roce:flaw=small-mtu", 1, false, "packets", "--device verbs:mtu=1024"},
        {"verbs", "ib:flaw=late-write", 1, false, "write-fence", kUnsafe},
        {"dc", "mlx5:flaw=late-write", 1, false, "write-fence", kUnsafe},
        {"dc", "mlx5:flaw=late-read", 1, false, "read-fence", kUnsafe},
        {"dc", "mlx5:flaw=late-send", 1, false, "close-fence", kUnsafe},
        {"verbs", "roce:flaw=late-landing", 1, false, "close-fence", kUnsafe},
        {"dc", "mlx5:flaw=old-keys", 1, false, "old-keys", kUnsafe},
        {kDirect, "efa:flaw=late-write", 1, false, "write-fence", kUnsafe},
        {kDirect, "efa:flaw=late-failure", 1, false, "failed-read", kUnsafe},
        {kDirect, "efa:flaw=old-keys", 1, false, "old-keys", kUnsafe},
        {kDirect, "efa:flaw=silent-peer", 1, true, "dead-peer", "displace the lanes"},
        {"verbs", "roce:flaw=late-read", 1, true, "read-fence", kUnsafe},
        {"verbs", "roce:flaw=late-send", 1, true, "close-fence", kUnsafe},
        {"efa", "efa:flaw=late-write", 1, true, "write-fence", kUnsafe},
        {"efa", "efa:flaw=late-read", 1, true, "read-fence", kUnsafe}}),
    NameOf);

TEST(Check, TheRemedyForSmallPacketsWorks) {
  EXPECT_THAT(Succeeded(Process(CheckOn({"dc:mtu=1024", "mlx5:flaw=small-mtu"}, {})).Wait()),
              HasSubstr("pass  packets"));
}

TEST(Check, BothEndsGiveTheSameReportAndAStrangerGetsNothing) {
  const Words secret{"--secret-file", TemporaryFile("secret", "sixteen bytes or more")};
  const std::string address = "127.0.0.1:" + FreePort();
  // It may come first.
  Process wrong(CheckOn({"tcp,tcp"}, {"--connect", address, "--secret-file",
                                      TemporaryFile("other", "another sixteen bytes")}));
  EXPECT_THAT(wrong.FirstLine(true), HasSubstr("waiting for the listener"));
  Process listener(CheckOn({"tcp,tcp"}, Words{"--listen", address} + secret), {kGpu});
  const Process::Ended refused = wrong.Wait();
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, HasSubstr("the secret differs"));

  const Process::Ended one =
      Process(CheckOn({"tcp,tcp"}, Words{"--connect", address} + secret), {kNoGpu}).Wait();
  const Process::Ended other = listener.Wait();
  Succeeded(one);
  Succeeded(other);
  EXPECT_EQ(one.out, other.out);
  for (const char* line : {"pass  write-fence  ", "pass  speed        rail 1 to the connector: ",
                           "pass  gpu          to the listener: GPU memory is staged",
                           "skip  gpu          to the connector: there is no CUDA driver"}) {
    EXPECT_THAT(one.out, HasSubstr(line));
  }
}

TEST(Check, ARailThatOpensAtOneEndOnlyFailsAtBothWithItsReasonAsText) {
  Process listener(CheckOn({"verbs,verbs:no\x1b[2J\xff", "roce"}, {"--listen", "127.0.0.1:0"}));
  const Process::Ended run =
      Process(CheckOn({"verbs,verbs", "roce"}, {"--connect", ListeningAddress(listener), "--json"}))
          .Wait();
  const Process::Ended other = listener.Wait();
  EXPECT_EQ(run.status, 1);
  EXPECT_EQ(other.status, 1);
  EXPECT_THAT(other.out, Not(HasSubstr("\x1b")));
  EXPECT_THAT(other.out, HasSubstr("remedy: mend what this names"));
  const std::vector<Json> rows = RowsOf(Json::parse(run.out), "connect");
  EXPECT_EQ(rows.at(0).at("result"), "pass");
  EXPECT_THAT(rows.at(1).value("detail", ""), HasSubstr("at the listener, "));
  EXPECT_THAT(rows.at(1).value("detail", ""), HasSubstr("no\\x1b[2J"));
}

TEST(Check, AGpuPassesOnlyIfTheNicReachesItAndItsFlushWorks) {
  for (const auto& [driver, result] : {std::pair("", "pass"), {"old", "skip"}, {"stale", "fail"}}) {
    const Process::Ended run =
        Process(CheckOn({"verbs", "mlx5"}), {kGpu, std::string("FENCELINE_TEST_CUDA=") + driver})
            .Wait();
    const Json report = Json::parse(run.out);
    const Json row = RowsOf(report, "gpu").at(0);
    const bool fails = result == std::string_view("fail");
    EXPECT_EQ(row.at("result"), result) << row;
    EXPECT_EQ(row.contains("remedy"), fails);
    EXPECT_EQ(report.at("failed"), fails ? 1 : 0);
    EXPECT_EQ(run.status, fails ? 1 : 0);
  }
}

void ExpectError(const Process::Ended& run, int status, const std::string& words) {
  EXPECT_EQ(run.status, status) << run.err;
  EXPECT_THAT(run.err, HasSubstr(words));
  EXPECT_EQ(run.out, "");
}

TEST(Check, BadUsageIsNamed) {
  for (const auto& [flags, words] : std::vector<std::pair<Words, std::string>>{
           {{"--listen", "0.0.0.0:0"}, "Set a secret"},
           {{"--listen", "127.0.0.1:0", "--connect", "127.0.0.1:1"}, "excludes"},
           {{"--connect", "127.0.0.1:0"}, "give the port"},
           {{"--connect", ""}, "error: "},
           {{"--device", "sim"}, "no hardware to check"},
           {{"--device", "verb"}, "did you mean 'verbs'"},
           {{"--deadline", "0"}, "--deadline"},
           {{"--secret-file", TemporaryFile("short", "short")}, "needs at least"}}) {
    ExpectError(Fenceline(Words{"check"} + flags), 2, words);
  }
}

TEST(Check, APeerThatNeverComesIsAnError) {
  ExpectError(Fenceline({"check", "--listen", "127.0.0.1:0", "--deadline", "100ms"}), 1,
              "has not come within 100ms");
  ExpectError(Fenceline({"check", "--connect", "127.0.0.1:" + FreePort(), "--deadline", "300ms"}),
              1, "run `fenceline check --listen ADDR` there");
}

TEST(Check, APeerWithOtherRailsIsAnErrorAtBothEnds) {
  for (const char* device : {"shm", "tcp,tcp"}) {
    Process listener(CheckOn({"tcp"}, {"--listen", "127.0.0.1:0"}));
    ExpectError(Process(CheckOn({device}, {"--connect", ListeningAddress(listener)})).Wait(), 1,
                "the other end has the rails 'tcp'");
    ExpectError(listener.Wait(), 1, fmt::format("the other end has the rails '{}'", device));
  }
}

TEST(Check, APeerThatRunsAnotherCommandIsAnError) {
  const Process bench(Command({"bench", "rpc", "--listen", "127.0.0.1:0"}));
  ExpectError(Fenceline({"check", "--connect", ListeningAddress(bench)}), 1,
              "does not answer as `fenceline check` does");
}

TEST(Check, AStrayClientLeavesTheListenerWaiting) {
  Process listener(CheckOn({"tcp"}, {"--listen", "127.0.0.1:0"}));
  const std::string address = ListeningAddress(listener);
  Process stray(Command({"bench", "rpc", "--connect", address}));
  while (listener.err().find("it is not `fenceline check`") == std::string::npos) {
    std::this_thread::sleep_for(1ms);
  }
  Succeeded(Process(CheckOn({"tcp"}, {"--connect", address})).Wait());
  Succeeded(listener.Wait());
  EXPECT_THAT(stray.err(), Not(HasSubstr("protocol version")));
}

TEST(Check, AKnownCauseIsNamedInPlaceOfTheCables) {
  Process listener(CheckOn({"dc:mtu=1024", "mlx5"}, {"--listen", "127.0.0.1:0"}));
  const Process::Ended run =
      Process(CheckOn({"dc", "mlx5"}, {"--connect", ListeningAddress(listener)})).Wait();
  EXPECT_THAT(run.out, HasSubstr("1024 here and 4096 there"));
  EXPECT_THAT(run.out, Not(HasSubstr("cables")));
  EXPECT_EQ(listener.Wait().status, 1);
}

TEST(Check, EfaNamesItsNicsAndWhatAnEndpointLacks) {
  if (secure_getenv("FENCELINE_LIBFABRIC") == nullptr) GTEST_SKIP() << "it needs libfabric 2";
  EXPECT_THAT(Process(CheckOn({"efa", "efa:pages=1000"})).Wait().out,
              HasSubstr("28 MiB of packets"));
  EXPECT_THAT(Process(CheckOn({"efa:efa_7", "efa", 2})).Wait().err,
              HasSubstr("no EFA NIC 'efa_7'; this machine has efa_0, efa_1"));
  EXPECT_THAT(Fenceline(Words{"exec", "--nic", "efa", "--nics", "2"} + Command({"devices"})).out,
              HasSubstr("efa:all takes efa_0, efa_1"));
}

// It stands for another build: it dials, says these frames, and stays until it is closed.
class Speaker final : ControlPlane::Sink {
 public:
  Speaker(const std::string& address, Words frames) : frames_(std::move(frames)) {
    control_->Dial(address);
    for (; !is_closed_; std::this_thread::sleep_for(1ms)) {
      control_->Poll(std::chrono::steady_clock::now(), *this);
    }
  }

 private:
  void OnDialled(ChannelId channel, const ControlPlane::Ends& /*ends*/) override {
    for (const std::string& frame : frames_) control_->Send(channel, frame);
  }
  void OnClosed(ChannelId /*channel*/, const Status& /*reason*/) override { is_closed_ = true; }
  void OnDialling(ChannelId /*channel*/, DialStep /*step*/, std::string_view /*what*/) override {}
  void OnAccepted(ChannelId /*channel*/, const ControlPlane::Ends& /*ends*/) override {}
  void OnFrame(ChannelId /*channel*/, std::string_view /*frame*/) override {}
  void OnBusy(ChannelId /*channel*/) override {}
  void OnStranger(std::string_view /*remote*/, const Status& /*reason*/) override {}
  bool OnLinkSocket(Descriptor& /*socket*/, std::string_view /*token*/) override { return false; }

  const Words frames_;
  const std::unique_ptr<ControlPlane> control_ = MakeTcpControl({}).value();
  bool is_closed_ = false;
};

TEST(Check, APeerOfAnotherVersionOrWithBadFramesIsAnError) {
  const auto greeting = [](std::string_view version) {
    return Encode(std::string_view("fenceline check"), version, std::string_view("tcp"));
  };
  const std::string ours = greeting(FENCELINE_VERSION);
  for (const auto& [frames, words] : std::vector<std::pair<Words, std::string>>{
           {{greeting("0.0\n")}, "the other end is fenceline 0.0\\x0a, and this is"},
           {{ours, Encode(uint32_t{1}, uint8_t{0}, std::string_view())}, "malformed frame"},
           {{ours, Encode(uint32_t{0}, uint8_t{2}, std::string_view("x"))}, "out of step"}}) {
    Process listener(CheckOn({"tcp"}, {"--listen", "127.0.0.1:0"}));
    const Speaker speaker(ListeningAddress(listener), frames);
    ExpectError(listener.Wait(), 1, words);
  }
}

void ExpectLossAfter(int signal) {
  Process listener(CheckOn({"tcp"}, {"--listen", "127.0.0.1:0"}));
  Process connector(CheckOn({"tcp"}, {"--connect", ListeningAddress(listener), "--json"}));
  ASSERT_EQ(listener.FirstLine(), "rail 0 is tcp");
  listener.Signal(signal);
  EXPECT_THAT(listener.out(), HasSubstr("pass  connect"));
  const Process::Ended run = connector.Wait();
  EXPECT_EQ(run.status, 1);
  EXPECT_THAT(run.err, HasSubstr("the other end was lost"));
  const Json report = Json::parse(run.out);
  EXPECT_EQ(report.at("complete"), false);
  EXPECT_TRUE(NamesWith(report, "pass").contains("connect"));
}

TEST(Check, APeerThatDiesIsAnError) { ExpectLossAfter(SIGKILL); }

TEST(Check, APeerThatStopsIsAnError) {
  if (!IsLarge()) GTEST_SKIP() << "it is slow; set FENCELINE_TEST_LARGE";
  ExpectLossAfter(SIGSTOP);
}

}  // namespace
}  // namespace fenceline::test
