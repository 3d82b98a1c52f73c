// Programs that need the connection manager or the files, unmodified. docs/nic.md has their table.
#include <set>

#include "tests/nic/programs.h"

namespace fenceline::test {
namespace {

using ::testing::AllOf;

Words Kind(const std::string& kind) { return {"--nic", kind}; }

TEST_P(Programs, RdmacmsOwnRun) {
  for (const char* kind : {"roce", "ib", "mlx5"}) {
    EXPECT_THAT(
        Serve(Kind(kind), "rping -s -p $PORT -V -C 9", "rping -c -a 127.0.0.1 -p $PORT -V -v -C 9"),
        HasSubstr("ping data: rdma-ping-8: "));
    EXPECT_THAT(
        Serve(Kind(kind), "ucmatose -p $PORT -c 5 -m", "ucmatose -s 127.0.0.1 -p $PORT -c 5"),
        HasSubstr("data transfers complete"));
    EXPECT_THAT(Serve(Kind(kind), "udaddy", "udaddy -s 127.0.0.1", false, "7174"),
                HasSubstr("data transfers complete"));
  }
  EXPECT_THAT(Serve({}, "rdma_server -p $PORT", "rdma_client -s 127.0.0.1 -p $PORT"),
              HasSubstr("rdma_client: end 0"));
  EXPECT_THAT(Serve({"--nics", "2"}, "rping -s -a :: -p $PORT -V -C 1",
                    "rping -c -a 127.0.0.2 -I 127.0.0.1 -p $PORT -q -V -v -C 1"),
              HasSubstr("ping data"));
}

TEST_P(Programs, PerftestConnectsThroughTheManager) {
  for (const std::string program : {"ib_write_bw", "ib_read_lat"}) {
    const std::string both = program + " -R -F -n 200 -p $PORT";
    EXPECT_THAT(Serve({"--no-ptrace"}, both, both + " 127.0.0.1"), HasSubstr(" 200 "));
  }
}

TEST_P(Programs, TheShellPythonAndTheToolsSeeTheFiles) {
  const std::string seen = Run({"--nic", "mlx5:link=ib", "--nics", "2"}, R"(
      ibstat mlx5_1; ibstatus; rdma link; ls -l /dev/infini*; find /dev/infiniband -type c
      cd /sys/class; cat infiniband/*/ports/1/link_layer; cd infiniband/mlx5_0/device; pwd -P
      python3 -c 'import glob, os, pathlib
print(sorted(glob.glob("/sys/class/infiniband/*")), os.listdir("net"),
      pathlib.Path("/dev/infiniband/rdma_cm").is_char_device())')");
  for (const char* part :
       {"Base lid: 2", "rate:\t\t 100 Gb/sec", "link mlx5_1/1 ", "crw-rw-rw-",
        "\n/dev/infiniband/uverbs1\n", "InfiniBand\nInfiniBand\n/sys/devices/pci",
        "'/sys/class/infiniband/mlx5_1'] ['lo'] True"}) {
    EXPECT_THAT(seen, HasSubstr(part));
  }
}

TEST_P(Programs, LibfabricsVerbsProviderRuns) {
  if (Run({}, "ip -o -4 address show scope global up").empty()) {
    GTEST_SKIP() << "the provider passes over loopback, and this machine has no other interface";
  }
  const std::string both = "fi_pingpong -p verbs -e msg -c -I 20 -S 65536 ";
  EXPECT_THAT(Serve({}, both + "-B $PORT", both + "-P $PORT 127.0.0.1"), HasSubstr("=20"));
}

TEST_P(Programs, UcxRunsOverRc) {
  const std::string both = "env UCX_TLS=rc ucx_perftest -p $PORT";
  EXPECT_THAT(Serve({}, both, both + " 127.0.0.1 -t tag_bw -s 100000 -n 100 -w 1"),
              HasSubstr("Final:"));
}

// They take minutes, or need large packages. `ci/nightly nic` runs them.
class MorePrograms : public Programs {
 protected:
  void SetUp() override {
    const char* given = secure_getenv("FENCELINE_TEST_CONDA");
    if (given == nullptr) GTEST_SKIP() << "it needs more programs; run `ci/nightly nic`";
    conda = given;
    Programs::SetUp();
  }

  void ExpectFourRanks(const std::string& kind, const std::string& compile,
                       const std::string& launch) const {
    fs::copy_file("tests/nic/guests/ranks.c", folder / "ranks.c", fs::copy_options::skip_existing);
    // Compilers dislike the folder's name.
    const std::string said = Run(
        Kind(kind), "export OMPI_CC=cc MPICH_CC=cc; " + compile + " ranks.c -o ranks; " + launch);
    for (int rank = 0; rank < 4; ++rank)
      EXPECT_THAT(said, HasSubstr(fmt::format("rank {} of 4: 0 wrong", rank)));
  }

  std::string conda;
};

TEST_P(MorePrograms, RdmaCoresWholeSuitePassesOnEveryKind) {
  const std::string on_soft_roce = Contents(conda + "/soft-roce.log");
  const auto passed = [](const std::string& report) {
    std::set<std::string> names;
    std::istringstream lines(report);
    std::string name;
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("test_")) name = line.substr(0, line.find(')'));
      if (line == "ok" || line.ends_with("... ok")) names.insert(name);
    }
    return names;
  };
  ASSERT_GT(passed(on_soft_roce).size(), 80U);
  const std::set<std::string> ours = passed(PythonTests("roce", {"-v"}));
  EXPECT_THAT(ours, ::testing::IsSupersetOf(passed(on_soft_roce)));
  EXPECT_EQ(std::ranges::count_if(
                ours, [](auto& name) { return name.find(".CMTestCase") != std::string::npos; }),
            10);
  for (const char* kind : {"ib", "mlx5", "efa"})
    EXPECT_THAT(PythonTests(kind, {}), HasSubstr("\nOK"));
}

TEST_P(MorePrograms, FioRuns) {
  const std::string both = "fio --name=job --ioengine=rdma --port=$PORT --size=16m --bs=256k ";
  for (const char* verb : {"write", "read", "send"}) {
    // The sender has no retries, so the receiver posts a receive for every block.
    EXPECT_THAT(Serve({}, both + "--rw=read --iodepth=128",
                      fmt::format("{}--rw=write --hostname=127.0.0.1 --verb={}", both, verb)),
                HasSubstr("io=16.0MiB"));
  }
}

TEST_P(MorePrograms, NewUcxRunsOverRcAndSrd) {
  for (const auto& [kind, transport] :
       {std::pair("roce", "rc"), {"ib", "rc"}, {"mlx5", "rc"}, {"roce", "ud"}, {"efa", "srd"}}) {
    const std::string both =
        fmt::format("env UCX_TLS={} {}/ucx/bin/ucx_perftest -p $PORT", transport, conda);
    for (const char* test : {"tag_bw -s 100000", "ucp_put_bw -s 4096", "ucp_get -s 65536"}) {
      EXPECT_THAT(Serve(Kind(kind), both, both + " 127.0.0.1 -n 200 -w 1 -t " + test),
                  AllOf(HasSubstr("Final:"), ::testing::Not(HasSubstr("ERROR"))));
    }
  }
  // It connects through librdmacm, and checks its data.
  const std::string demo = "env UCX_TLS=rc UCX_SOCKADDR_TLS_PRIORITY=rdmacm " + conda +
                           "/ucx/bin/io_demo -q -d 64:100000 ";
  EXPECT_THAT(Serve({}, demo + "-p $PORT", demo + "-i 200 -o read,write 127.0.0.1:$PORT", true),
              HasSubstr("total:200 "));
}

TEST_P(MorePrograms, MpiJobsOfFourRanksRun) {
  const std::string over_ucx =
      " --allow-run-as-root --oversubscribe -n 4 --mca pml ucx --mca pml_ucx_tls any --mca "
      "pml_ucx_devices any ./ranks";
  for (const char* kind : {"roce", "ib", "mlx5"}) {
    ExpectFourRanks(kind, "mpicc.openmpi", "UCX_TLS=rc,self mpirun.openmpi" + over_ucx);
  }
  const std::string open_mpi = conda + "/openmpi/bin/";
  ExpectFourRanks("roce", open_mpi + "mpicc", "UCX_TLS=rc,self " + open_mpi + "mpirun" + over_ucx);
  ExpectFourRanks("efa", open_mpi + "mpicc", "UCX_TLS=srd,self " + open_mpi + "mpirun" + over_ucx);
  const auto on_mpich = [&](const std::string& kind, const std::string& settings,
                            const std::string& more = "") {
    const std::string mpich = conda + "/mpich/bin/";
    ExpectFourRanks(
        kind, mpich + "mpicc -Wl,-rpath," + conda + "/mpich/lib",
        fmt::format("MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD={} {}mpiexec -n 4 ./ranks {}",
                    settings, mpich, more));
  };
  on_mpich("roce", "ucx UCX_TLS=rc,self");
  on_mpich("roce", "ofi FI_PROVIDER=verbs");
  on_mpich("efa:rdma=read", "ofi FI_PROVIDER=efa");
  // libfabric 2.6 does not count an injected write, so MPI_Put would never end.
  on_mpich("efa", "ofi FI_PROVIDER=efa", "two-sided");
}

TEST_P(MorePrograms, TheRestOfRdmacmsOwnRun) {
  for (const std::string program : {"rstream", "riostream"}) {
    const std::string both = program + " -T v -S 4096 -C 100 -p $PORT ";
    EXPECT_THAT(Serve({}, both, both + "-s 127.0.0.1"), HasSubstr("custom"));
  }
  EXPECT_THAT(Serve(Kind("ib"), "udpong -b 127.0.0.1 -p $PORT",
                    "udpong -s 127.0.0.1 -p $PORT -C 100 -S 100", true),
              HasSubstr("custom"));
  EXPECT_THAT(Serve({}, "cmtime -p $PORT", "cmtime -s 127.0.0.1 -p $PORT -c 1000", true),
              HasSubstr("disconnect "));
  Run({}, "head -c 3000000 /dev/urandom >original");
  Serve({}, "rcopy -p $PORT", "rcopy original 127.0.0.1:copy -p $PORT", true);
  Run({}, "cmp original copy");
  // The sender waits three seconds for the others to join.
  for (const char* kind : {"roce", "ib"}) {
    Run(Kind(kind),
        "m='mckey -m 239.1.1.1 -b 127.0.0.1'; $m & one=$!; $m & two=$!; $m -s; wait $one; wait "
        "$two");
  }
}

TEST_P(MorePrograms, QperfDaplAndQemuRun) {
  EXPECT_THAT(Serve({}, "qperf -lp $PORT",
                    "qperf 127.0.0.1 -lp $PORT -cm1 -t 1 rc_bw rc_lat rc_rdma_read_bw", true),
              HasSubstr("latency"));
  Run({}, R"(echo 'cma u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "lo 0" ""' >dat.conf)");
  const std::string dapl = "env DAT_OVERRIDE=dat.conf dtest -P cma";
  EXPECT_THAT(Serve({}, dapl, dapl + " -h 127.0.0.1", false, "15828"), HasSubstr("PASSED"));
  const std::string qemu = "qemu-system-x86_64 -m 64 -display none -nodefaults -S";
  EXPECT_THAT(Serve({}, qemu + " -incoming rdma:127.0.0.1:$PORT",
                    "sh -c 'printf \"migrate rdma:127.0.0.1:$PORT\\ninfo migrate\\nquit\\n\" | " +
                        qemu + " -monitor stdio'",
                    true),
              HasSubstr("Migration status: completed"));
}

TEST_P(MorePrograms, SanitizersAndDebuggersKeepWorking) {
  fs::copy_file("tests/nic/guests/careless.c", folder / "careless.c");
  for (const std::string tool : {"cc -fsanitize=address", "cc -fsanitize=thread",
                                 "cc -fsanitize=leak", "clang-19 -fsanitize=address", "cc"}) {
    Run({}, tool + " -g careless.c -o careless -libverbs -lrdmacm");
    for (const std::string& runner :
         tool == "cc" ? Words{"valgrind -q", "gdb -q -batch -return-child-result -ex run --args"}
                      : Words{"setarch -R"}) {
      EXPECT_THAT(Run({}, runner + " ./careless"), HasSubstr("4: ACTIVE"));
      if (runner.starts_with("valgrind")) continue;  // It takes free() for itself.
      const Process::Ended run = Process(Script({}, runner + " ./careless free")).Wait();
      EXPECT_EQ(run.status, 66);
      EXPECT_THAT(run.err, HasSubstr("bug (freed-memory)")) << tool;
    }
    if (!tool.ends_with("address")) continue;
    EXPECT_THAT(Process(Script({}, "setarch -R ./careless overflow")).Wait().err,
                HasSubstr("heap-buffer-overflow"));
  }
}

INSTANTIATE_TEST_SUITE_P(User, MorePrograms, ::testing::Values(geteuid() == 0 ? "nobody" : "self"),
                         ParameterName);

}  // namespace
}  // namespace fenceline::test
