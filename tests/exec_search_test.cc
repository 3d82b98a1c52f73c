// `fenceline exec --search`, on real commands.
#include <csignal>
#include <sstream>
#include <thread>

#include "tests/support/command.h"

namespace fenceline::test {
namespace {

class ExecSearch : public ::testing::Test {
 protected:
  void SetUp() override {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    GTEST_SKIP() << "a NIC with a sanitizer cannot serve a program without";
#endif
  }

  static Words Searching(const Words& flags, const std::string& script) {
    return Words{"exec", "--fabric", "search " + std::to_string(getpid()), "--search"} + flags +
           Words{"--", "sh", "-c", script};
  }
  static Json Finding(const Words& flags, const std::string& script) {
    const Process::Ended run = Fenceline(Searching(flags + Words{"--json"}, script));
    EXPECT_EQ(run.status, 1) << run.err;
    return Json::parse(run.out);
  }
  static int StatusOf(const Json& finding) {
    return Process({"/bin/sh", "-c", finding.at("command")}).Wait().status;
  }
};

// It gives up on a call whose outcome is unknown.
TEST_F(ExecSearch, ShrinksWhatFailsAFencelineProgram) {
  const Json found = Finding({"200", "--kinds", "completion_error, Link-Down"},
                             "examples/hello || exit $(echo '7')");
  EXPECT_EQ(found.at("ending"), "exits with 7");
  EXPECT_THAT(found.at("command").get<std::string>(), ::testing::StartsWith("FENCELINE_FAULTS="));
  EXPECT_EQ(found.at("repeats"), 10);
  EXPECT_GT(found.at("repeated"), 0);
  int tries = 0;
  while (tries < 100 && StatusOf(found) != 7) ++tries;
  EXPECT_LT(tries, 100);
}

TEST_F(ExecSearch, ShrinksWhatFailsAVerbsProgram) {
  const std::string pingpong = "ibv_rc_pingpong -g 0 -e -n 20 -p " + FreePort();
  const std::string script =
      pingpong + " & sleep 0.05; while kill -0 $!; do out=$(" + pingpong +
      " 127.0.0.1 2>&1) && exit; case $out in *'Failed status'*) exit 3;; esac;"
      "done; exit 3";
  const Json found = Finding({"50", "--kinds", "completion-error"}, script);
  EXPECT_EQ(found.at("plan"), "completion-error after=0");
  EXPECT_EQ(found.at("repeated"), 10);
  EXPECT_THAT(found.at("command").get<std::string>(),
              HasSubstr("--faults 'completion-error after=0' --"));
}

TEST_F(ExecSearch, TakesAHangForAFailureAndLeavesNoProcess) {
  const std::string pids = TemporaryFile("pids", "");
  const Process::Ended run = Fenceline(
      Searching({"1", "--timeout", "2s", "--kinds", "delay", "--first-seed", "2"},
                "examples/hello 2>&1 | grep -q 'after=[0-9]\\{1,3\\}\\b' || exit 0; echo stuck; "
                "setsid sleep 600 & echo $! >>" +
                    pids + "; wait"));
  EXPECT_EQ(run.status, 1) << run.err;
  for (const char* words : {"It hangs for 2", "  stuck\n", "repeated it in 3 of 3 runs"}) {
    EXPECT_THAT(run.out, HasSubstr(words));
  }
  std::istringstream left(Contents(pids));
  for (pid_t pid = 0; left >> pid;) EXPECT_NE(kill(pid, 0), 0);
}

TEST_F(ExecSearch, PassesAProgramThatRecovers) {
  const Process::Ended run = Fenceline(Searching(
      {"8", "--json"}, "tools/fenceline bench rpc --device verbs --seconds 0.05 >/dev/null; true"));
  EXPECT_EQ(run.status, 0) << run.err;
  const Json result = Json::parse(run.out);
  EXPECT_EQ(result.at("runs"), 8);
  EXPECT_GT(result.at("struck"), 0);
}

TEST_F(ExecSearch, SaysThatACommandIsFlakyByItself) {
  const std::string mark = TemporaryFile("mark", "");
  const Process::Ended run =
      Fenceline(Searching({"5"}, "examples/hello; test ! -s " + mark + " && echo x >" + mark));
  EXPECT_EQ(run.status, 1);
  EXPECT_THAT(run.out, HasSubstr("with no faults too"));
}

TEST_F(ExecSearch, RefusesWhatCouldShowNothing) {
  const auto refusal = [](const Words& flags, const char* script, int status,
                          const Words& environment = {}) {
    const Process::Ended run = Fenceline(Searching(flags, script), environment);
    EXPECT_EQ(run.status, status) << script;
    return run.err;
  };
  EXPECT_THAT(refusal({"5"}, "echo oops; kill -SEGV $$", 1),
              ::testing::ContainsRegex("SIGSEGV\\) with no faults.*\n  oops"));
  EXPECT_THAT(refusal({"5"}, "true", 2), HasSubstr("no fault could strike"));
  EXPECT_THAT(refusal({"5", "--kinds", "gid-move"}, "examples/hello", 2),
              HasSubstr("choose others"));
  EXPECT_THAT(refusal({"5", "--kinds", "link-dwn"}, "true", 2),
              HasSubstr("did you mean 'link-down'?"));
  EXPECT_THAT(refusal({"0"}, "true", 2), HasSubstr("at least 1"));
  EXPECT_THAT(refusal({"5", "--faults", "delay at=0"}, "true", 2), HasSubstr("excludes"));
  EXPECT_THAT(refusal({"5"}, "true", 2, {"FENCELINE_FAULTS=delay at=0"}), HasSubstr("unset it"));
}

TEST_F(ExecSearch, AnInterruptEndsItsCommandAndIsNoSuccess) {
  for (const int signal : {SIGINT, SIGHUP}) {
    const std::string pid = TemporaryFile("pid", "");
    Process search(Words{"/usr/bin/env", "--default-signal"} +
                   Command(Searching({"5"}, "sleep 600 & echo $! >" + pid + "; wait")));
    while (Contents(pid).empty()) std::this_thread::sleep_for(5ms);
    search.Signal(signal);
    EXPECT_EQ(search.Wait().status, 1);
    EXPECT_NE(kill(std::stoi(Contents(pid)), 0), 0);
  }
}

}  // namespace
}  // namespace fenceline::test
