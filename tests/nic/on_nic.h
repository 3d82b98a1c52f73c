// A virtual NIC's settings and plan are its process's, so a case that needs its own has a process.
#pragma once

#include <fmt/core.h>

#include <filesystem>

#include "tests/support/command.h"

namespace fenceline::test {

// On a fabric that no other test has.
inline Words Exec(const Words& flags, const Words& program,
                  const std::string& command = "tools/fenceline") {
  return Words{command, "exec", "--fabric", fmt::format("exec test {}", getpid())} + flags +
         Words{"--"} + program;
}

inline Words OutOfBazelsBooks(const Words& program) {
  Words words{"env"};
  for (const char* name : {"XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE", "GTEST_TOTAL_SHARDS",
                           "GTEST_SHARD_INDEX", "GTEST_OUTPUT"}) {
    words = words + Words{"-u", name};
  }
  return words + program;
}

// Those cases of our plain verbs program.
inline Words Rules(const std::string& filter) {
  return OutOfBazelsBooks({"tests/nic/rules", "--gtest_filter=" + filter});
}

// With the NIC's log on.
inline Words OnNic(const std::string& nic, const std::string& plan, const Words& program,
                   int nics = 1) {
  return Exec({"--nic", nic, "--nics", std::to_string(nics), "--faults", plan},
              OutOfBazelsBooks(Words{"FENCELINE_LOG=info"} + program));
}

// Expects that the one case of a googletest program passes, and returns its log.
inline std::string RunCase(const std::string& nic, const std::string& plan, const Words& program,
                           const std::string& name, int nics = 1) {
  SCOPED_TRACE(name + " on " + nic);
  const Process::Ended run =
      Process(OnNic(nic, plan, program + Words{"--gtest_filter=" + name}, nics)).Wait();
  EXPECT_THAT(Succeeded(run), HasSubstr("[  PASSED  ] 1 test"));
  return run.err;
}

// Runs the present test again in a process on that NIC, and returns true only there.
inline bool IsOnNic(const std::string& nic, const std::string& plan = "", int nics = 1) {
  if (secure_getenv("FENCELINE_TEST_ON_NIC") != nullptr) return true;
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const std::string log = RunCase(
      nic, plan, {"FENCELINE_TEST_ON_NIC=1", std::filesystem::read_symlink("/proc/self/exe")},
      fmt::format("{}.{}", test.test_suite_name(), test.name()), nics);
  EXPECT_THAT(log, ::testing::Not(HasSubstr("has overrun")));
  return false;
}

}  // namespace fenceline::test
