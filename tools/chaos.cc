#include "tools/chaos.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <filesystem>

#include "chaos/harness.h"
#include "simulation/saved_run.h"
#include "tools/command.h"
#include "tools/seed_workers.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using internal::Scenario;
using internal::TransportSpec;

constexpr uint64_t kDefaultSeeds = 1000;

std::vector<const TransportSpec*> ChooseTransports(const std::string& typed) {
  const std::string name = internal::Lowercase(internal::Trim(typed));
  std::vector<const TransportSpec*> chosen;
  std::string names;
  for (const TransportSpec* transport : internal::Transports()) {
    if (name.empty() || name == "all" || name == transport->name) chosen.push_back(transport);
    names += fmt::format("{}{}", names.empty() ? "" : ", ", transport->name);
  }
  if (!chosen.empty()) return chosen;
  UsageError(fmt::format("--transport: this release has no transport '{}'; it has {}",
                         internal::Printable(typed, 64), names));
}

std::string AsArgument(const std::string& path) {
  return internal::ShellQuoted(path.starts_with('-') ? "./" + path : path);
}

// A failed internal check ends the process, so the scenario cannot be shrunk. Its seed must not be
// lost.
class CrashNote {
 public:
  CrashNote() {
    struct sigaction action{};
    action.sa_flags = SA_RESETHAND;
    action.sa_handler = [](int signal) {
      [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text_.data(), size_);
      raise(signal);
    };
    for (const int signal : {SIGABRT, SIGSEGV, SIGBUS}) sigaction(signal, &action, nullptr);
  }

  static void Set(const Scenario& scenario) {
    size_ = fmt::format(
                "a scenario crashed; repeat it with: fenceline chaos --transport {} "
                "--profile {} --first-seed {} --seeds 1\n",
                scenario.transport->name, scenario.profile.name, scenario.seed)
                .copy(text_.data(), text_.size());
  }

 private:
  static inline std::array<char, 256> text_{};
  static inline size_t size_ = 0;
};

// Returns the file's path, or nothing if it could not be written.
std::string ShrinkAndSave(const Scenario& found, const std::string& wanted_path) {
  const Scenario shrunk = internal::ShrinkScenario(found);
  const internal::RunResult told = internal::RunScenario(shrunk, {.keep_text = true});
  const std::string& violation = told.violations.front();
  const std::string text =
      fmt::format("# {}\n{}", internal::Printable(violation), shrunk.ToString());
  fmt::print(stderr, "seed {} breaks a promise. Shrunk from {} steps to {}:\n\n{}\n{}\n",
             found.seed, found.steps.size(), shrunk.steps.size(), text, told.trace.Story());
  std::string path = wanted_path;
  std::error_code error;
  // An earlier file may have been edited by hand, so a name of our choosing never replaces one.
  for (int copy = 1; wanted_path.empty() && (path.empty() || std::filesystem::exists(path, error));
       ++copy) {
    path = fmt::format("chaos-{}-{}{}.scenario", found.transport->name, found.seed,
                       copy == 1 ? "" : fmt::format("-{}", copy));
  }
  if (const Status saved = internal::WriteFile(path, text); !saved.ok()) {
    fmt::print(stderr, "error: {}; copy the scenario from above\n", saved.message());
    return {};
  }
  fmt::print(stderr, "Saved. To see its timeline:\n  fenceline replay {}\n", AsArgument(path));
  return path;
}

struct Totals {
  void Add(const SeedBlock& block) {
    for (const uint64_t next : block.hashes)
      hash = scenarios++ == 0 ? next : internal::Mix(hash, {next});
    for (const auto& [name, count] : block.counters) counters[name] += count;
  }

  uint64_t scenarios = 0;
  uint64_t violations = 0;
  uint64_t hash = 0;
  double seconds = 0;
  Counts counters;
  std::string saved;
};

void ReportTotals(Totals totals, bool json) {
  internal::Counters().ForEach(
      [&](const char* name, uint64_t /*zero*/) { totals.counters.try_emplace(name); });
  // What a gauge reads at the end of a process says nothing.
  for (const char* gauge :
       {"peers_connected", "lanes_open", "registered_bytes", "quarantined_bytes"})
    totals.counters.erase(gauge);
  for (size_t fault = 0; fault < internal::kFaultKinds; ++fault) {
    totals.counters.try_emplace(CounterName(static_cast<internal::Fault>(fault)));
  }
  const double rate =
      std::round(static_cast<double>(totals.scenarios) / std::max(totals.seconds, 1e-9) * 10) / 10;
  const std::string hash = fmt::format("{:016x}", totals.hash);
  if (json) {
    Fields fields{{"scenarios", totals.scenarios},
                  {"violations", totals.violations},
                  {"scenarios_per_s", rate},
                  {"trace_hash", hash},
                  {"counters", totals.counters}};
    if (!totals.saved.empty()) fields.emplace_back("saved", totals.saved);
    PrintJson(fields);
    return;
  }
  for (const auto& [name, count] : totals.counters) fmt::print("  {:<26}{:>12}\n", name, count);
  fmt::print("{} scenarios, {} violations, {:.0f} a second, trace hash {}\n", totals.scenarios,
             totals.violations, rate, hash);
}

}  // namespace

int RunChaos(const ChaosFlags& flags) {
  const std::vector<const TransportSpec*> transports = ChooseTransports(flags.transport);
  std::optional<internal::SimProfile> profile;
  if (!flags.profile.empty()) profile = Flag("--profile", internal::FindSimProfile(flags.profile));
  const uint64_t first_seed = Flag("--first-seed", internal::ParseCount(flags.first_seed));
  const Duration length = flags.seconds.empty() ? kForever : ParseSeconds(flags.seconds);
  uint64_t seeds = flags.seconds.empty() ? kDefaultSeeds : UINT64_MAX;
  if (!flags.seeds.empty()) seeds = Flag("--seeds", internal::ParseCount(flags.seeds));
  if (seeds == 0) UsageError("--seeds: give at least 1");

  const size_t jobs = ParseJobs(flags.jobs);

  const auto scenario_at = [&](uint64_t index) {
    const uint64_t seed = first_seed + index;
    return DrawScenario(seed, *transports[seed % transports.size()], profile ? &*profile : nullptr);
  };
  const auto run_block = [&](uint64_t number) {
    const uint64_t first = number * SeedBlock::kSeeds;
    SeedBlock block;
    while (block.hashes.size() < std::min(SeedBlock::kSeeds, seeds - first) && !block.has_failed) {
      const Scenario scenario = scenario_at(first + block.hashes.size());
      CrashNote::Set(scenario);
      const internal::RunResult result = RunScenario(scenario);
      block.hashes.push_back(result.trace.hash());
      for (const auto& [name, count] : result.counters) block.counters[name] += count;
      block.has_failed = !result.violations.empty();
    }
    return block;
  };
  const InterruptScope interrupts;
  const CrashNote crash_note;
  Totals totals;
  std::optional<Scenario> failing;
  const auto start = std::chrono::steady_clock::now();
  std::optional<SeedWorkers> workers(std::in_place, jobs, (seeds - 1) / SeedBlock::kSeeds + 1,
                                     run_block);
  for (Duration elapsed{};
       totals.scenarios < seeds && elapsed < length && !failing && !Interrupted();) {
    const uint64_t number = totals.scenarios / SeedBlock::kSeeds;
    const std::optional<SeedBlock> taken = workers->Take(number);
    const SeedBlock block = taken ? *taken : run_block(number);
    totals.Add(block);
    if (block.has_failed) failing = scenario_at(totals.scenarios - 1);
    elapsed = std::chrono::steady_clock::now() - start;
    totals.seconds = std::chrono::duration<double>(elapsed).count();
    if (totals.scenarios % 256 == 0) {
      ShowProgress(fmt::format("{} scenarios in {:.0f} s", totals.scenarios, totals.seconds));
    }
  }
  workers.reset();
  ShowProgress({});
  if (failing) {
    totals.violations = 1;
    totals.saved = ShrinkAndSave(*failing, flags.save);
  }
  ReportTotals(totals, flags.json);
  return failing ? kExitFailed : kExitFine;
}

int RunReplay(const ReplayFlags& flags) {
  const std::string text = Flag("replay", internal::ReadFile(flags.file, internal::kMaxTextBytes));
  if (internal::SavedRun::Parse(text).ok()) {
    UsageError(fmt::format("that is a run of your own test; start the test with {}={}",
                           internal::kReplayVariable, internal::ShellQuoted(flags.file)));
  }
  const Scenario scenario = Flag(internal::Printable(flags.file), internal::ParseScenario(text));
  std::error_code error;
  if (std::filesystem::equivalent(flags.file, flags.trace, error)) {
    UsageError("--trace: that is the scenario itself; name another file");
  }
  const internal::RunResult result = RunScenario(scenario, {.keep_text = true});
  if (!flags.trace.empty()) {
    if (const Status saved = internal::WriteFile(flags.trace, result.trace.Json()); !saved.ok()) {
      UsageError("--trace: " + saved.message());
    }
  }
  const std::string hash = fmt::format("{:016x}", result.trace.hash());
  if (flags.json) {
    PrintJson({{"violations", uint64_t{result.violations.size()}}, {"trace_hash", hash}});
    for (const std::string& violation : result.violations) {
      fmt::print(stderr, "violation: {}\n", violation);
    }
  } else {
    fmt::print("{} on {} nodes, profile {}, seed {}\n\n{}\n{} violations, trace hash {}\n",
               scenario.transport->name, scenario.nodes, scenario.profile.name, scenario.seed,
               result.trace.Timeline(), result.violations.size(), hash);
    if (!flags.trace.empty()) {
      fmt::print("The trace is in {}. Open it in Perfetto.\n", AsArgument(flags.trace));
    }
  }
  return result.violations.empty() ? kExitFine : kExitFailed;
}

}  // namespace fenceline::tools
