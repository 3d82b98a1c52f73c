// The virtual NIC's settings and its own faults, as a plain verbs program sees them.
#include <sys/resource.h>
#include <sys/utsname.h>

#include <cstring>

#include "tests/nic/on_nic.h"

namespace fenceline::test {
namespace {

std::string RunRule(const std::string& nic, const std::string& name, const std::string& plan = "") {
  return RunCase(nic, plan, {"tests/nic/rules"}, name);
}

TEST(NicSettings, EachChangesTheNic) {
  RunRule("efa:rdma=read", "Settings.EfaWithReadAlone");
  RunRule("EFA: rdma = None", "Settings.EfaWithNoRdma");
  RunRule("efa:pages=100", "Settings.EachRegistrationCountsAgainstAHundredPages");
  RunRule("roce:pin-ms=1000000", "Settings.TrafficGoesOnDuringARegistration");
  RunRule("ib:command_us=20000", "Settings.ACommandTakesTwentyMilliseconds");
  RunRule("roce:srq=no", "Settings.NoSharedReceiveQueue");
  RunRule("mlx5:mtu=512", "Settings.PacketsBeyondAnMtuOf512AreLost");
  RunRule("mlx5:link=ib", "Settings.ThePortIsInfiniBand");
}

TEST(NicSettings, LockedMemoryIsLimitedButForTheKernelsDefault) {
  rlimit limit{};
  utsname system{};
  ASSERT_EQ(getrlimit(RLIMIT_MEMLOCK, &limit) + uname(&system), 0);
  if (limit.rlim_max < 8 << 20 || strverscmp(system.release, "5.16") < 0) {
    GTEST_SKIP() << "it needs Linux 5.16, and a `ulimit -Hl` of 8 MiB or more";
  }
  RunRule("roce", "Settings.EachRegistrationButADmaBufIsLockedMemory");
  RunRule("roce:memlock=no", "Settings.ALowLimitIsLifted");
  RunRule("roce:memlock=yes", "Settings.TheKernelsLimitHolds");
  const std::string log = RunRule("roce", "Settings.TheKernelsLimitIsLifted");
  EXPECT_THAT(log, HasSubstr("memlock=yes"));
  EXPECT_EQ(log.find("memlock=yes"), log.rfind("memlock=yes"));
}

TEST(NicSettings, EceIsNegotiated) { RunRule("mlx5", "Changes.BothEndsNeedTheSameEceOptions"); }

TEST(NicFaults, GidsChangeAndTheNicIsRemoved) {
  RunRule("roce", "Changes.AnAddedGidDisturbsNothing", "gid-add after=0");
  RunRule("roce", "Changes.AGidThatMovesTakesItsPathsWithIt", "gid-move after=0");
  // The budget has room for two ends, so the removal must unpin the first two.
  RunRule("mlx5:pages=40", "Changes.ARemovedNicFailsEveryCallAndComesBack",
          "device-fatal after=0 for=1s");
  RunRule("roce", "Changes.AProgramMayAskThatDestroyingSucceeds", "device-fatal after=0");
  EXPECT_THAT(Open("sim", {.faults = "gid-add at=1s"}).status().message(),
              HasSubstr("only a virtual NIC has gid-add"));
}

TEST(NicFaults, TheyReachTheConnectionManagerAndTheFiles) {
  RunRule("roce", "ConnectionFaults.TheFirstIsRejectedAndTheSecondLost",
          "connect-reject after=0; connect-lost after=1 for=5ms");
  RunRule("roce", "ConnectionFaults.BothEndsHearOfADisconnect", "disconnect after=0");
  RunRule("ib", "ConnectionFaults.BothEndsHearOfADisconnect", "disconnect at=0s");
  RunRule("mlx5", "ConnectionFaults.ARemovedNicTakesItsIdsAndComesBackAsANewDevice",
          "device-fatal after=0 for=20ms");
  RunRule("roce", "FileFaults.APortThatIsDownSaysSo", "port-down after=0 for=1min");
}

TEST(NicSettings, BadOnesAreExplained) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"efa:rdma=all", "give one of none, read, write"},
      {"efa:page=1", "did you mean 'pages=VALUE'"},
      {"efa:read", "write KEY=VALUE"},
      {"roce:pages=0", "set it from 1 to"},
      {"roce:rdma=read", "rdma is only for efa"},
      {"mlx5:srq=no", "srq is only for roce and ib"}};
  for (const auto& [nic, message] : cases) {
    const Process::Ended refused = Fenceline({"exec", "--nic", nic, "--", "true"});
    EXPECT_EQ(refused.status, 2);
    EXPECT_THAT(refused.err, HasSubstr(message));
  }
}

}  // namespace
}  // namespace fenceline::test
