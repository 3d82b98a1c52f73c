// `fenceline exec`, with other people's programs as Debian ships them, and with ours.
#include <fmt/core.h>

#include <csignal>
#include <filesystem>

#include "tests/nic/programs.h"

namespace fenceline::test {
namespace {

using ::testing::Not;

TEST_P(Programs, TheNicsAreListed) {
  EXPECT_THAT(Succeeded(Process(On({"--nics", "3"}, {"ibv_devices"})).Wait()), HasSubstr("vroce2"));
  EXPECT_THAT(Succeeded(Process(On({}, {"ibv_devinfo", "-v"})).Wait()),
              ::testing::ContainsRegex("GID\\[  1\\]:\\s*::ffff:127.0.0.1, RoCE v2"));
  EXPECT_THAT(Succeeded(Process(On({"--nic", "IB"}, {"ibv_devinfo"})).Wait()),
              ::testing::ContainsRegex("port_lid:\\s*1"));
}

TEST_P(Programs, ThePingPongsRun) {
  for (const Words& more : {Words{}, Words{"-e"}, Words{"-N"}}) {
    EXPECT_THAT(Pair({}, Words{"ibv_rc_pingpong", "-g", "1", "-c", "-n", "200"} + more),
                ::testing::AllOf(HasSubstr("200 iters"), Not(HasSubstr("invalid data"))));
  }
  for (const char* program :
       {"ibv_rc_pingpong", "ibv_uc_pingpong", "ibv_ud_pingpong", "ibv_srq_pingpong"}) {
    EXPECT_THAT(Pair({"--nic", "ib"}, {program, "-e"}), HasSubstr("1000 iters"));
  }
}

TEST_P(Programs, PerftestRuns) {
  for (const char* program : {"ib_write_bw", "ib_write_lat", "ib_read_lat", "ib_send_bw"}) {
    EXPECT_THAT(Pair({}, {program, "-F", "-n", "200"}), HasSubstr(" 200 "));
  }
  EXPECT_THAT(Pair({"--no-ptrace"}, {"ib_write_bw", "-F", "-n", "200"}), HasSubstr(" 200 "));
  EXPECT_THAT(Pair({"--nic", "mlx5"}, {"ib_read_bw", "-F", "-n", "200", "-c", "DC"}),
              HasSubstr(" 200 "));
  EXPECT_THAT(Pair({"--nic", "efa"},
                   {"ib_send_bw", "-F", "-n", "200", "-c", "SRD", "-x", "0", "-s", "4096"}),
              HasSubstr(" 200 "));
}

TEST_P(Programs, PerftestReportsAnInjectedStatus) {
  const Words faults{"--faults", "Completion_Error after=10 status=remote-access"};
  const Process::Ended run =
      RunPair(On({}, {"ib_write_bw", "-F"}), On(faults, {"ib_write_bw", "-F"}));
  EXPECT_NE(run.status, 0);
  EXPECT_THAT(run.err, HasSubstr("Failed status 10"));
}

TEST_P(Programs, AnotherFabricOrUserIsOutOfReachAndTheLogSaysSo) {
  const Words program{"ibv_rc_pingpong", "-g", "1"};
  const Words server =
      GetParam() == "self" ? On({"--fabric", "another"}, program) : Exec({}, program);
  const Process::Ended run = RunPair(server, On({}, Words{"env", "FENCELINE_LOG=info"} + program));
  EXPECT_NE(run.status, 0);
  EXPECT_THAT(run.err, HasSubstr("failed with \"transport retry counter exceeded\": "));
}

TEST_P(Programs, RdmaCoresOwnTestsPass) {
  if (!fs::exists(kPythonTests))
    GTEST_SKIP() << "this system leaves out /usr/share/doc, where they are";
  const Words general{
      "test_pd", "test_addr", "test_cq",     "test_cq_events",        "test_cqex", "test_mr",
      "test_qp", "test_qpex", "test_atomic", "test_relaxed_ordering", "test_fork"};
  EXPECT_THAT(PythonTests("roce", {"test_rdmacm"}), HasSubstr("\nOK\n"));
  const std::string report = PythonTests("roce", general);
  // On soft-RoCE the same 30 skip.
  if (report.find("Ran 104 tests") != std::string::npos) {
    EXPECT_THAT(report, HasSubstr("OK (skipped=30)"));
  }
  EXPECT_THAT(PythonTests("mlx5", general), HasSubstr("\nOK"));
  EXPECT_THAT(PythonTests("mlx5", {"test_mlx5_dc", "-k", "*test_dc_rdma_write", "-k",
                                   "*test_dc_send", "-k", "*mapping"}),
              HasSubstr("\nOK\n"));
  EXPECT_THAT(PythonTests("efa", {"test_efa_srd", "test_efadv"}), HasSubstr("\nOK\n"));
}

INSTANTIATE_TEST_SUITE_P(User, Programs, ::testing::Values("self", "nobody"), ParameterName);

TEST(Exec, EveryNicKeepsTheRules) {
  const std::vector<std::pair<Words, std::string>> runs{
      {{"--nic", "roce"}, "Rules.*:Processes.*:Likeness.*:Connections.*:Files.*"},
      {{"--nic", "ib", "--no-ptrace"}, "Rules.*:Processes.*:Likeness.*:Connections.*"},
      {{"--nic", "mlx5"}, "Rules.*:Mlx5.*:Likeness.*:Connections.*"},
      {{"--nic", "efa"}, "Efa.*"}};
  for (const auto& [flags, filter] : runs) {
    const Process::Ended run =
        Process(Exec(flags + Words{"--nics", "2"}, Rules(filter)), {"FENCELINE_LOG=info"}).Wait();
    EXPECT_THAT(Succeeded(run), HasSubstr("[       OK ]"));
    if (!filter.starts_with("Rules")) continue;
    for (const char* reason :
         {"RC from RESET to INIT needs IBV_QP_ACCESS_FLAGS", "lacks IBV_ACCESS_REMOTE_WRITE",
          "are out of bounds", "has no receive posted", "expects PSN 0x0, and got 0x5",
          "ibv_import_pd is not supported"}) {
      EXPECT_THAT(run.err, HasSubstr(reason));
    }
  }
}

TEST(Exec, ItPassesOnArgumentsAndStatusAndExplainsBadInput) {
  const Process::Ended run = Fenceline({"exec", "--", "sh", "-c", R"(printf '%s|' "$@"; exit 7)",
                                        "-", "[a,b]", "--nic", "demo", ""});
  EXPECT_EQ(run.status, 7);
  EXPECT_EQ(run.out, "[a,b]|--nic|demo||");
  EXPECT_EQ(Fenceline({"exec", "--nics=2", "no-such-program"}).status, 127);
  const std::vector<std::pair<Words, std::string>> cases{
      {{"--nic", "iwarp", "--", "true"}, "use roce, ib, mlx5 or efa"},
      {{"--nics", "0", "--", "true"}, "give 1 to 64"},
      {{"--fabric", std::string(65, 'x'), "--", "true"}, "1 to 64"},
      {{"--faults", "link-dwn at=1s", "--", "true"}, "did you mean 'link-down'"},
      {{"--"}, "needs a program"}};
  for (const auto& [words, message] : cases) {
    const Process::Ended refused = Fenceline(Words{"exec"} + words);
    EXPECT_EQ(refused.status, 2);
    EXPECT_THAT(refused.err, HasSubstr(message));
  }
}

TEST(Exec, OnlyAMellanoxNicIsRefusedWithoutItsLocks) {
  const Words list = Words{"env", "MLX5_SINGLE_THREADED=1"} + Command({"devices", "--json"});
  const auto refusal = HasSubstr("unset MLX5_SINGLE_THREADED");
  EXPECT_THAT(Succeeded(Process(Exec({"--nic", "mlx5"}, list)).Wait()), refusal);
  EXPECT_THAT(Succeeded(Process(Exec({"--nic", "roce"}, list)).Wait()), Not(refusal));
}

TEST(Exec, AutoNamesEachNicThatItPassesOver) {
  const Words bench = Command(
      {"bench", "rpc", "--device", "auto", "--seconds", "0.05", "--deadline", "1min", "--json"});
  const Words failing{"--faults", "registration-error every=1"};
  const Process::Ended healthy = Process(Exec({}, bench)).Wait();
  EXPECT_EQ(Json::parse(healthy.out).at("device"), "verbs:vroce0");
  EXPECT_EQ(healthy.err,
            "note: auto uses verbs:vroce0: it is the best usable InfiniBand or RoCE port\n");
  const std::vector<std::pair<Words, std::string>> cases{
      {Exec(failing, bench), "auto uses tcp, and passes over the RDMA NIC vroce0: cannot register"},
      {Exec(failing, Command({"demo", "--device", "auto"})), "NIC vroce0: cannot register"},
      {Exec({}, Words{"env", "FENCELINE_LIBIBVERBS=/nonexistent"} + bench),
       "NIC vroce0: cannot load libibverbs"},
      {Exec({"--nic", "efa"}, Words{"env", "FI_PROVIDER=tcp"} + bench), "libfabric"},
      {Exec(failing, Words{"env", "FENCELINE_LIBFABRIC=/nonexistent"} + bench),
       "NIC vroce0: cannot register"}};
  for (const auto& [command, words] : cases) {
    EXPECT_THAT(Process(command).Wait().err,
                ::testing::AllOf(HasSubstr("passes over the RDMA NIC"), HasSubstr(words)));
  }
}

TEST(Exec, OurTransfersAreRightUnderEveryFaultOfTheNic) {
  const char* plan =
      "completion-error after=100 every=400; lost-ack after=100 every=900; delay every=700 "
      "for=200us;"
      "reorder every=50; av-remove after=100 every=1100; link-down after=150; peer-rebuild "
      "at=300ms;"
      "port-down at=500ms; partial-post after=100 every=1300; resource-error after=30 every=50";
  for (const auto& [nic, device] :
       {std::pair("ib", "verbs"), {"roce", "verbs:vroce0,verbs:vroce1"}, {"mlx5", "dc"}}) {
    const Process::Ended run =
        Process(Exec({"--strict", "--nic", nic, "--nics", "2", "--faults", plan},
                     Command({"bench", "transfer", "--device", device, "--size", "20k", "--batch",
                              "9", "--depth", "4", "--seconds", "2", "--deadline", "30s",
                              "--verify", "--json"})))
            .Wait();
    ASSERT_EQ(run.status, 0) << run.err;
    EXPECT_EQ(Json::parse(run.out).at("wrong"), 0);
    EXPECT_GT(Json::parse(run.out).at("rebuilds"), 0);
  }
}

TEST(Exec, TheObjectStoreUsesTokensAndFallsBackToHttp) {
  const Words mlx5{"--nic", "mlx5"};
  for (const auto& [server_device, client_device] :
       {std::pair<std::string, std::string>("dc", "dc"), {"tcp", "tcp"}, {"verbs", "dc"}}) {
    const Process server(Exec(mlx5, {"examples/object_store", "serve", "0", server_device}));
    const std::string port = server.FirstLine();
    const char* way = server_device == client_device ? " bytes by RDMA" : " bytes by HTTP";
    for (const std::string& object : {Pattern(1'000'000, 1), std::string()}) {
      const std::string file = TemporaryFile("object", object);
      EXPECT_THAT(Succeeded(Process(Exec(mlx5, {"sh", "-c",
                                                R"(examples/object_store put "$0" a/b "$1" <"$2")",
                                                port, client_device, file}))
                                .Wait()),
                  HasSubstr(way));
      const Process::Ended got =
          Process(Exec(mlx5, {"examples/object_store", "get", port, "a/b", client_device})).Wait();
      EXPECT_THAT(got.err, HasSubstr(way));
      EXPECT_TRUE(got.out == object);
    }
  }
}

class Libfabric : public ::testing::TestWithParam<std::string> {};

TEST_P(Libfabric, ItsOwnPingPongRuns) {
  const char* library = secure_getenv("FENCELINE_LIBFABRIC");
  if (library == nullptr) GTEST_SKIP() << "it needs libfabric 2; run `ci/test --nic efa efa`";
  const std::string path = "LD_LIBRARY_PATH=" + fs::path(library).parent_path().string();
  for (const char* size : {"64", "4096", "8192"}) {
    const Words both = Exec({"--nic", GetParam()}, {"env", path, "fi_pingpong", "-p", "efa", "-e",
                                                    "rdm", "-c", "-I", "20", "-S", size});
    const std::string port = FreePort();
    Process server(both + Words{"-B", port});
    AwaitListener(port);
    EXPECT_THAT(Succeeded(Process(both + Words{"-P", port, "127.0.0.1"}).Wait()), HasSubstr("=20"));
    Succeeded(server.Wait());
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Libfabric, ::testing::Values("efa"), ParameterName);

}  // namespace
}  // namespace fenceline::test
