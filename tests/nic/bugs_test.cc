// What the NIC says of programs' bugs by default, and what `--strict` makes of that.
#include <algorithm>
#include <csignal>

#include "tests/nic/on_nic.h"

namespace fenceline::test {
namespace {

using ::testing::ContainsRegex;

Process::Ended RunMistake(const std::string& name, const Words& flags = {},
                          const Words& before = {}) {
  return Process(Exec(flags, before + Rules(name))).Wait();
}

TEST(Bugs, EachGetsOneLineWithItsRequestAndCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"SendBufferIsReused", "buffer-reuse.: SEND with wr_id 1 on .* 4096 bytes .* changed before"},
      {"OneByteOfALargeUnsignalledWriteChanges", "buffer-reuse.: RDMA_WRITE with wr_id 1 on"},
      {"OneBufferIsRefilledAndNothingPolled", "buffer-reuse.: RDMA_WRITE with wr_id 1 on"},
      {"AKeyGoesBeforeItsCompletionIsPolled",
       "local-key.: RDMA_WRITE with wr_id 1 .* deregistered before"},
      {"ThePeerIsNotReady", "state.: RDMA_WRITE with wr_id 1 .* is still in INIT"},
      {"MemoryIsDeleted", "freed-memory.: memory was freed .* 100 bytes .* ibv_dereg_mr first"},
      {"AVectorGrowsAfterItsFirstUse", "freed-memory.: memory was freed"},
      {"ReallocMovesIt", "freed-memory.: memory was (moved by realloc|freed)"},
      {"ALocalKeyIsStale", "local-key.: RDMA_WRITE with wr_id 1 .* was deregistered"},
      {"AReceivesKeyIsStale", "local-key.: the receive with wr_id 1000 .* was deregistered"},
      {"ARemoteKeyIsStale", "remote-key.: RDMA_READ with wr_id 1 .* was deregistered"},
      {"TheSendQueueOverflows", "overrun.: RDMA_WRITE with wr_id 65 .* send queue is full"},
      {"TheCompletionQueueOverruns", "overrun.: the completion of wr_id 4 .* its 3 entries"},
      {"AMaskIsIncomplete", "state.: ibv_modify_qp .* needs IBV_QP_ACCESS_FLAGS"},
      {"ASendIsPostedTooEarly", "state.: SEND with wr_id 1 .* is in RESET"},
      {"AReceiveIsTooSmall", "request.: SEND with wr_id 1 .* needs 9 bytes"}};
  for (const Words& flags : {Words{}, Words{"--nic", "mlx5", "--no-ptrace"}}) {
    for (const auto& [name, line] : cases) {
      const Process::Ended run = RunMistake("Mistakes." + name, flags);
      EXPECT_THAT(Succeeded(run), HasSubstr("[  PASSED  ] 1 test"));
      EXPECT_THAT(run.err, ContainsRegex("^fenceline nic .[0-9]+.: bug ." + line));
      EXPECT_EQ(std::ranges::count(run.err, '\n'), 1) << run.err;
    }
    EXPECT_THAT(
        Succeeded(RunMistake("Mistakes.APageIsUnmapped*", flags)),
        ContainsRegex(
            "was unmapped while it is registered.*RDMA_WRITE with wr_id 2 .* its old pages"));
  }
}

TEST(Bugs, ACorrectProgramGetsNone) {
  for (const Words& flags :
       {Words{"--strict"}, Words{"--strict", "--nic", "mlx5", "--no-ptrace"}}) {
    const Process::Ended run = RunMistake("Correct.*", flags);
    EXPECT_THAT(Succeeded(run), HasSubstr("[       OK ]"));
    EXPECT_EQ(run.err, "");
  }
}

TEST(Bugs, StrictFailsForAnyDescendantAndShowsWhatWasHidden) {
  const std::string name = "Mistakes.AMaskIsIncomplete";
  for (const char* script :
       {R"("$0" "$@"; true)", R"("$0" "$@" 2>/dev/null; true)", R"(FENCELINE_LOG=off "$0" "$@")"}) {
    const Process::Ended run = RunMistake(name, {"--strict"}, {"sh", "-c", script});
    EXPECT_EQ(run.status, 66);
    EXPECT_THAT(run.err, ContainsRegex("^fenceline nic [^\n]*\nerror: [^\n]* found 1 bug\n$"));
  }
  EXPECT_EQ(RunMistake(name, {"--strict"}, {"sh", "-c", R"("$0" "$@"; exit 3)"}).status, 3);
  const Process::Ended ignored = RunMistake(name, {"--strict", "--ignore", " Remote_Key, STATE "});
  EXPECT_EQ(std::pair(ignored.status, ignored.err), std::pair(0, std::string()));
  const Process::Ended misspelt = RunMistake(name, {"--ignore", "states"});
  EXPECT_EQ(misspelt.status, 2);
  EXPECT_THAT(misspelt.err, HasSubstr("'states' is no kind of bug; use any of buffer-reuse, "));
}

TEST(Bugs, StrictPassesOnSignalsAndStatuses) {
  EXPECT_EQ(Process(Exec({"--strict"}, {"no-such-program"})).Wait().status, 127);
  EXPECT_EQ(Process(Exec({"--strict"}, {"sh", "-c", "kill -USR1 $$"})).Wait().status,
            128 + SIGUSR1);
  Process run(Exec({"--strict"},
                   {"sh", "-c", "trap 'exit 5' TERM; echo ready; while :; do sleep 0.01; done"}));
  run.FirstLine();
  run.Signal(SIGTERM);
  EXPECT_EQ(run.Wait().status, 5);
}

}  // namespace
}  // namespace fenceline::test
