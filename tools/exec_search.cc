#include "tools/exec_search.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "simulation/shrink.h"
#include "soft/nic/setup/sysfs.h"
#include "tools/command.h"
#include "tools/command_plans.h"
#include "tools/exec.h"
#include "tools/trial.h"
#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using namespace std::chrono_literals;
using internal::JournalSummary;
using internal::Layer;
using internal::Line;
using internal::ShellQuoted;

constexpr const char* kEnginesPlan = "FENCELINE_FAULTS";
// Occasions are counted only where there is a plan.
constexpr const char* kHarmlessPlan = "delay after=1000000000000000000";
constexpr size_t kMaxJournalBytes = 256 << 20;

constexpr Duration kLongestCalmRun = 10min;
// A hang is this much, and so many times the run with no faults. Fenceline's timeouts are 10 s.
constexpr Duration kLeastHang = 15s;
constexpr int kCalmRunsPerHang = 10;

// How often a plan is run to tell how well it repeats. Hangs are slow.
constexpr uint64_t kRepeats = 10;
constexpr uint64_t kRepeatsOfHang = 3;
constexpr uint64_t kMostTriesOfSmaller = 5;

struct FailingPlan {
  CommandPlan plan;
  Trial trial;
  uint64_t failures = 0;
  uint64_t repeats = 0;
};

class CommandSearch {
 public:
  CommandSearch(const nic::Choices& choices, bool is_strict,
                const std::vector<std::string>& program)
      : choices_(choices), is_strict_(is_strict), program_(program) {
    journal_ = internal::Descriptor(mkostemp(journal_path_.data(), O_CLOEXEC));
    if (!journal_) throw Error(internal::SystemFailure("cannot make " + journal_path_, errno));
  }
  CommandSearch(const CommandSearch&) = delete;
  CommandSearch& operator=(const CommandSearch&) = delete;
  ~CommandSearch() { unlink(journal_path_.c_str()); }

  void set_timeout(Duration timeout) { timeout_ = timeout; }
  Trial RunCalm() { return Run(kHarmlessPlan, kHarmlessPlan); }
  Trial Run(const CommandPlan& plan) {
    return plan.layer == Layer::kNic ? Run(plan.ToString(), "") : Run("", plan.ToString());
  }
  // Of the last run.
  JournalSummary Journal() const {
    return JournalSummary::Of(internal::ReadFile(journal_path_, kMaxJournalBytes).value());
  }

  // A smaller plan counts only if the command ends in the same way.
  FailingPlan Shrink(FailingPlan found) {
    Repeat(found, kRepeatsOfHang);
    const uint64_t tries = found.failures == found.repeats ? 1 : kMostTriesOfSmaller;
    FailingPlan shrunk = found;
    internal::Shrink(found.plan.rules, [&](const std::vector<Line>& rules) {
      const CommandPlan plan{.layer = found.plan.layer, .rules = rules};
      ShowProgress(
          fmt::format("shrinking: trying {} of {} rules", rules.size(), found.plan.rules.size()));
      for (uint64_t left = tries; left > 0 && !Interrupted(); --left) {
        const Trial trial = Run(plan);
        if (Interrupted() || !trial.EndsAs(found.trial)) continue;
        shrunk = {.plan = plan, .trial = trial};
        return true;
      }
      return false;
    });
    Repeat(shrunk, found.trial.has_hung ? kRepeatsOfHang : kRepeats);
    return shrunk.failures == 0 && shrunk.repeats > 0 && found.failures > 0 ? found : shrunk;
  }

  std::string CommandFor(const CommandPlan& plan) const {
    const std::string rules = ShellQuoted(plan.ToString());
    std::string command = ShellQuoted(program_invocation_name) + " exec";
    const nic::Choices usual;
    using Choices = nic::Choices;
    for (const auto& [flag, choice] : {std::pair("nic", &Choices::nic),
                                       {"nics", &Choices::nics},
                                       {"fabric", &Choices::fabric},
                                       {"ignore", &Choices::ignore}}) {
      if (choices_.*choice == usual.*choice) continue;
      command += fmt::format(" --{} {}", flag, ShellQuoted(choices_.*choice));
    }
    if (choices_.no_ptrace) command += " --no-ptrace";
    if (is_strict_) command += " --strict";
    if (!plan.rules.empty()) {
      command = plan.layer == Layer::kNic ? fmt::format("{} --faults {}", command, rules)
                                          : fmt::format("{}={} {}", kEnginesPlan, rules, command);
    }
    command += " --";
    for (const std::string& word : program_) command += " " + ShellQuoted(word);
    return command;
  }

 private:
  Trial Run(const std::string& nics_plan, const std::string& engines_plan) {
    if (ftruncate(journal_.get(), 0) != 0) {
      throw Error(internal::SystemFailure("cannot empty " + journal_path_, errno));
    }
    const auto body = [&] {
      nic::Choices choices = choices_;
      choices.faults = nics_plan;
      // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
      setenv(internal::kJournalVariable, journal_path_.c_str(), 1);
      if (!engines_plan.empty()) setenv(kEnginesPlan, engines_plan.c_str(), 1);
      // NOLINTEND(concurrency-mt-unsafe)
      return RunExec(choices, is_strict_, program_);
    };
    return Trial::Of(body, timeout_);
  }

  void Repeat(FailingPlan& finding, uint64_t times) {
    while (finding.repeats < times && !Interrupted()) {
      ShowProgress(fmt::format("repeating: {} of {}", finding.repeats + 1, times));
      const Trial trial = Run(finding.plan);
      if (Interrupted()) return;
      ++finding.repeats;
      if (trial.EndsAs(finding.trial)) ++finding.failures;
    }
  }

  const nic::Choices& choices_;
  const bool is_strict_;
  const std::vector<std::string>& program_;
  Duration timeout_{};
  std::string journal_path_ = nic::PrivateFolder().value() / "journal-XXXXXX";
  internal::Descriptor journal_;
};

std::string WithOutput(const Trial& trial) {
  return trial.last_output.empty() ? "" : "Its last output:\n" + trial.last_output;
}

void Tell(const FailingPlan& finding, const std::string& command) {
  if (finding.plan.rules.empty()) {
    fmt::print("\nIt {} with no faults too, so the command itself is flaky.\n",
               finding.trial.Ending());
  } else {
    fmt::print("\nIt {} under this plan:\n", finding.trial.Ending());
    for (const Line& rule : finding.plan.rules) fmt::print("  {}\n", rule.ToString());
  }
  fmt::print("{}\nThis repeated it in {} of {} runs:\n  {}\n", WithOutput(finding.trial),
             finding.failures, finding.repeats, command);
}

// The command has a session of its own, so no terminal's signal would end it.
void InterruptOnHangUp() {
  struct sigaction interrupt{};
  sigaction(SIGTERM, nullptr, &interrupt);
  for (const int number : {SIGHUP, SIGQUIT}) {
    struct sigaction before{};
    sigaction(number, nullptr, &before);
    if (before.sa_handler != SIG_IGN) sigaction(number, &interrupt, nullptr);
  }
}

std::optional<Duration> ParseTimeout(const std::string& typed) {
  if (typed.empty()) return std::nullopt;
  const Duration timeout = Flag("--timeout", internal::ParseDuration(typed));
  if (timeout == Duration::zero()) UsageError("--timeout: give more than 0, such as 30s");
  return timeout;
}

// Runs the command with no faults, to learn how long it takes and what they could strike.
CommandPlans Survey(CommandSearch& search, const SearchFlags& flags) {
  const std::set<internal::Fault> kinds = ParseKinds(flags.kinds);
  const std::optional<Duration> timeout = ParseTimeout(flags.timeout);
  search.set_timeout(timeout.value_or(kLongestCalmRun));
  const Trial calm = search.RunCalm();
  if (Interrupted()) throw Error({Code::kCancelled, "interrupted before the first fault"});
  if (calm.failed()) {
    throw Error(internal::Failure(
        Code::kUnavailable, "the command {} with no faults; it must pass without them{}{}",
        calm.Ending(), calm.last_output.empty() ? "" : ". ", internal::Trim(WithOutput(calm))));
  }
  search.set_timeout(timeout.value_or(kLeastHang + calm.time * kCalmRunsPerHang));
  CommandPlans plans(search.Journal(), kinds);
  if (plans.empty()) {
    UsageError(
        flags.kinds.empty()
            ? "no fault could strike: the command used neither a virtual NIC nor a Fenceline "
              "engine. Let it pass its environment on to the processes that do"
            : "--kinds: the command does nothing that these could strike; choose others");
  }
  return plans;
}

}  // namespace

int RunExecSearch(const SearchFlags& flags, const nic::Choices& choices, bool is_strict,
                  const std::vector<std::string>& program) {
  CheckExec(choices, program);
  const uint64_t wanted = Flag("--search", internal::ParseCount(flags.runs));
  if (wanted == 0) UsageError("--search: give at least 1");
  const uint64_t first_seed = Flag("--first-seed", internal::ParseCount(flags.first_seed));
  if (const char* plan = secure_getenv(kEnginesPlan); plan != nullptr && *plan != '\0') {
    UsageError(fmt::format("--search sets {} itself; unset it", kEnginesPlan));
  }
  const InterruptScope interrupts;
  InterruptOnHangUp();
  CommandSearch search(choices, is_strict, program);
  const CommandPlans plans = Survey(search, flags);

  uint64_t runs = 0;
  uint64_t struck = 0;
  std::optional<FailingPlan> finding;
  while (runs < wanted && !finding) {
    ShowProgress(fmt::format("run {} of {}", runs + 1, wanted));
    const CommandPlan plan = plans.Draw(first_seed + runs);
    const Trial trial = search.Run(plan);
    if (Interrupted()) break;
    if (!search.Journal().strikes.empty()) ++struck;
    if (trial.failed()) {
      ShowProgress({});
      fmt::print(stderr, "With seed {} the command {}. Shrinking: {}\n", first_seed + runs,
                 trial.Ending(), plan.ToString());
      finding = search.Shrink({.plan = plan, .trial = trial});
    }
    ++runs;
  }
  ShowProgress({});
  if (flags.json) {
    Fields fields{{"runs", runs}, {"struck", struck}, {"failures", uint64_t{finding ? 1U : 0U}}};
    if (finding) {
      fields.insert(fields.end(), {{"ending", finding->trial.Ending()},
                                   {"plan", finding->plan.ToString()},
                                   {"command", search.CommandFor(finding->plan)},
                                   {"repeats", finding->repeats},
                                   {"repeated", finding->failures}});
    }
    PrintJson(fields);
  } else if (finding) {
    Tell(*finding, search.CommandFor(finding->plan));
  } else {
    fmt::print("{} runs passed. Faults struck in {} of them.\n", runs, struck);
  }
  if (!finding && runs < wanted) throw Error({Code::kCancelled, "the search was interrupted"});
  return finding ? kExitFailed : kExitFine;
}

}  // namespace fenceline::tools
