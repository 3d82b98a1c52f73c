// sim::Search: one run after another, and the report of one that fails.
#include <fenceline/sim.h>

#include <algorithm>
#include <cstdlib>
#include <ostream>
#include <set>

#include "simulation/draw_plan.h"
#include "simulation/saved_run.h"
#include "simulation/shrink.h"
#include "simulation/simulation.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// The first runs are made twice, and from then on one in so many.
constexpr uint64_t kFirstRunsRepeated = 4;
constexpr uint64_t kRunsPerRepeat = 32;
constexpr int kTriesToShowDifference = 8;
constexpr uint64_t kRunsThatMustStrike = 20;
constexpr size_t kBusyTimes = 512;
constexpr size_t kLongestInlineReplay = 2000;

struct Verdict {
  bool Repeats(const Verdict& other) const {
    return trace.hash() == other.trace.hash() && problem.empty() == other.problem.empty();
  }

  std::string problem;
  Trace trace;
  Duration length{};  // Until it healed.
};

class Searcher {
 public:
  Searcher(const sim::SearchOptions& options, const sim::Test& test, std::string name)
      : options_(options), test_(test), folder_(name), name_(std::move(name)) {}

  Result<std::optional<sim::Failure>> Explore(const PlanDrawer& drawer,
                                              std::span<const SimProfile> profiles) {
    SavedRun run{.test = name_, .seed = options_.first_seed, .profile = {}, .rules = {}};
    run.profile = profiles[run.seed % profiles.size()];
    if (const Verdict calm = Survey(run); !calm.problem.empty()) return {Explain(run, calm)};
    if (Status status = drawer.Check(terrain_); !status.ok()) return status;
    for (uint64_t count = 0; count < options_.seeds; ++count, ++run.seed) {
      run.profile = profiles[run.seed % profiles.size()];
      run.rules = drawer.Draw(run.seed, terrain_);
      const Verdict verdict = Run(run);
      if (!verdict.problem.empty()) return {Explain(run, verdict)};
      const bool is_checked = count < kFirstRunsRepeated || count % kRunsPerRepeat == 0;
      if (is_checked && !Run(run).Repeats(verdict)) return {NotDeterministic(run)};
    }
    if (Status status = CheckCuts(); !status.ok()) return status;
    return Unreached();
  }

  std::optional<sim::Failure> Replay(SavedRun run) {
    run.test = name_;
    fmt::print(stderr, "fenceline: replaying {}", run.ToString());
    const Verdict verdict = Run(run, {.text = Trace::Text::kPrinted});
    for (const Line& rule : run.rules) {
      for (const std::string_view name : {rule.Name("node"), rule.Name("to")}) {
        if (name.empty() || terrain_.machines.contains(std::string(name))) continue;
        fmt::print(stderr, "fenceline warning: no machine was called {}, so '{}' struck nothing\n",
                   name, rule.ToString());
      }
    }
    if (!verdict.problem.empty()) return Report(run, verdict);
    fmt::print(stderr, "fenceline: this run passes\n");
    return std::nullopt;
  }

 private:
  Verdict Run(const SavedRun& run, Simulation::Options settings = {}) {
    folder_.NoteRunning(run);
    settings.is_drawn = true;
    settings.seed = run.seed;
    settings.profile = run.profile;
    settings.hardware = options_.hardware;
    settings.plan.rules = run.rules;
    sim::Cluster cluster = Simulation::NewCluster(std::move(settings));
    // The test may assign to its cluster.
    const std::shared_ptr<Simulation> simulation = Simulation::Of(cluster).shared_from_this();
    try {
      if (const std::string problem = test_(cluster); !problem.empty()) simulation->Fail(problem);
    } catch (const ProcessHasCrashed&) {
      simulation->Fail("the test kept retrying a call on a node that had crashed; ask up() first");
    } catch (...) {
      simulation->Fail("the test " + DescribeException(std::current_exception()));
    }
    simulation->End();
    Learn(*simulation);
    World& world = simulation->driver().world();
    simulation->Note(0, Trace::Sort::kDetail, 0,
                     {world.events(), world.random().Next(), simulation->random().Next()},
                     [&] { return fmt::format("ends, after {} events", world.events()); });
    return {
        .problem = simulation->failed() ? simulation->driver().oracle().violations().front() : "",
        .trace = std::move(simulation->trace()),
        .length = simulation->healed_at().value_or(simulation->elapsed())};
  }

  Verdict Tell(const SavedRun& run) { return Run(run, {.text = Trace::Text::kKept}); }

  void Learn(Simulation& simulation) {
    for (const SimMachine& machine : simulation.machines()) {
      if (machine.supervisor != nullptr || !machine.nodes.empty()) started_.insert(machine.name);
      if (machine.was_cut_by_test) cut_.insert(machine.name);
      if (machine.name_in_plans.empty()) continue;
      terrain_.machines[machine.name_in_plans] |= machine.supervisor != nullptr;
    }
    has_struck_ = has_struck_ || simulation.has_had_trouble();
    has_nodes_ = has_nodes_ || simulation.has_declared_any();
    for (const auto& [name, is_reached] : simulation.marks()) reached_[name] |= is_reached;
  }

  // With no faults.
  Verdict Survey(const SavedRun& run) {
    Random random(run.seed);
    std::vector<Duration>& times = terrain_.busy_times;
    uint64_t steps = 0;
    const auto sample = [&](Duration now) {
      const uint64_t place = ++steps <= kBusyTimes ? times.size() : random.Below(steps);
      if (place < kBusyTimes) (place == times.size() ? times.emplace_back() : times[place]) = now;
    };
    Verdict verdict = Run(run, {.on_step = sample});
    terrain_.length = verdict.length > Duration::zero() ? verdict.length : options_.fault_time;
    std::erase_if(times, [&](Duration time) { return time >= terrain_.length; });
    return verdict;
  }

  sim::Failure Explain(SavedRun run, const Verdict& found) {
    if (!Run(run).Repeats(found)) return NotDeterministic(run, found.problem);
    SavedRun tried = run;
    run.rules = Shrink(run.rules, [&](const std::vector<Line>& rules) {
      tried.rules = rules;
      return !Run(tried).problem.empty();
    });
    const Verdict told = Tell(run);
    if (told.problem.empty() || !Run(run).Repeats(told))
      return NotDeterministic(run, found.problem);
    sim::Failure failure = Report(run, told);
    failure.saved_path = folder_.Save(
        run.seed, ".run", fmt::format("# {}\n{}", Printable(told.problem), run.ToString()));
    return failure;
  }

  sim::ClusterOptions OptionsOf(const SavedRun& run) const {
    return {.seed = run.seed,
            .profile = std::string(run.profile.name),
            .faults = ToString(run.rules),
            .hardware = options_.hardware};
  }

  sim::Failure Report(const SavedRun& run, const Verdict& told) {
    const std::string text = run.ToString();
    std::string replay;
    for (const std::string_view line : Split(Trim(text), '\n')) {
      replay += fmt::format("{}{}", replay.empty() ? "" : "; ", line);
    }
    return {.options = OptionsOf(run),
            .problem = told.problem,
            .story = told.trace.Story(),
            .replay = replay,
            .trace_path = folder_.Save(run.seed, ".json", told.trace.Json())};
  }

  sim::Failure NotDeterministic(const SavedRun& run, std::string_view problem = {}) {
    sim::Failure failure{
        .options = OptionsOf(run),
        .problem =
            "the test is not deterministic: two runs with one seed and one plan differ. Take "
            "time and randomness from the cluster, keep nothing from one run to the next, "
            "and let no thread, address or hash order decide anything"};
    if (!problem.empty()) failure.problem += fmt::format(". One run failed with: {}", problem);
    const Verdict first = Tell(run);
    for (int tries = 0; tries < kTriesToShowDifference && failure.story.empty(); ++tries) {
      failure.story = first.trace.Difference(Tell(run).trace).value_or("");
    }
    return failure;
  }

  // A path may be cut before its machine starts, so only the whole search can tell a wrong name.
  Status CheckCuts() const {
    if (!has_nodes_) return {};
    const std::vector<std::string_view> started(started_.begin(), started_.end());
    for (const std::string& name : cut_) {
      if (started_.contains(name)) continue;
      return {Code::kInvalidArgument,
              fmt::format("the test cuts a path of '{}', but no run started a machine of "
                          "that name; did you mean '{}'?",
                          Printable(name), Printable(Nearest(name, started)))};
    }
    return {};
  }

  std::optional<sim::Failure> Unreached() const {
    if (has_nodes_ && !has_struck_ && options_.max_rules > 0 &&
        options_.seeds >= kRunsThatMustStrike) {
      return sim::Failure{
          .options = {.seed = options_.first_seed, .hardware = options_.hardware},
          .problem = fmt::format("no fault struck in any of {} runs; let the cluster run before it "
                                 "heals, as Eventually() ends the faults for good",
                                 options_.seeds)};
    }
    std::string names;
    for (const auto& [name, is_reached] : reached_) {
      if (!is_reached) names += fmt::format("{}'{}'", names.empty() ? "" : ", nor ", name);
    }
    if (names.empty()) return std::nullopt;
    return sim::Failure{.options = {.seed = options_.first_seed, .hardware = options_.hardware},
                        .problem = fmt::format(
                            "none of {} runs reached {}, so the test shows less than it is meant "
                            "to; give it more time, seeds or kinds of fault",
                            options_.seeds, names)};
  }

  const sim::SearchOptions& options_;
  const sim::Test& test_;
  FailureFolder folder_;
  const std::string name_;
  Terrain terrain_;
  std::map<std::string, bool> reached_;
  std::set<std::string> started_;  // These two are of machines, in any run.
  std::set<std::string> cut_;
  bool has_struck_ = false;
  bool has_nodes_ = false;
};

}  // namespace
}  // namespace fenceline::internal

namespace fenceline::sim {

std::string Failure::ToString() const {
  std::string text = problem + "\n";
  if (!story.empty()) text += fmt::format("\n{}\n", story);
  if (replay.empty() && story.empty()) return text;
  text += fmt::format("on profile {} with seed {}, and this fault plan:\n{}", options.profile,
                      options.seed, options.faults.empty() ? "(none)\n" : options.faults);
  if (replay.empty()) return text;
  const bool is_inline = saved_path.empty() || replay.size() <= internal::kLongestInlineReplay;
  text += fmt::format("\nTo repeat it, run the test with\n  {}={}\n", internal::kReplayVariable,
                      internal::ShellQuoted(is_inline ? replay : saved_path));
  if (!saved_path.empty()) text += fmt::format("Saved as {}\n", internal::Printable(saved_path));
  if (!trace_path.empty())
    text += fmt::format("For Perfetto: {}\n", internal::Printable(trace_path));
  return text;
}

std::ostream& operator<<(std::ostream& out, const Failure& failure) {
  return out << failure.ToString();
}

Result<std::optional<Failure>> Search(const SearchOptions& options, const Test& test) {
  if (!test) return internal::EmptyCallback("the test");
  if (options.profiles.empty() || options.seeds == 0 ||
      options.fault_time < std::chrono::microseconds(1) ||
      options.fault_time > std::chrono::hours(1) || options.max_rules > internal::kMaxRules) {
    return Status(Code::kInvalidArgument,
                  "a search needs a profile, a seed, a fault_time from 1us to 1h, and at "
                  "most 10000 rules");
  }
  if (Status status = internal::CheckHardware(options.hardware); !status.ok()) return status;
  std::vector<internal::SimProfile> profiles;
  for (const std::string& name : options.profiles) {
    const Result<internal::SimProfile> profile = internal::FindSimProfile(name);
    if (!profile.ok()) return profile.status();
    profiles.push_back(*profile);
  }
  const Result<internal::PlanDrawer> drawer = internal::PlanDrawer::For(options);
  if (!drawer.ok()) return drawer.status();

  const std::string name = internal::NameOfSearch(options);
  internal::Searcher searcher(options, test, name);
  const char* replay = secure_getenv(internal::kReplayVariable);
  if (replay != nullptr && *replay != '\0') {
    const Result<internal::SavedRun> run = internal::SavedRun::Load(replay);
    if (!run.ok()) return run.status();
    if (run->test.empty() || run->test == name) return searcher.Replay(*run);
    fmt::print(stderr, "fenceline: {} is for the test {}, so {} searches as usual\n",
               internal::kReplayVariable, run->test, name);
  }
  return searcher.Explore(*drawer, profiles);
}

}  // namespace fenceline::sim
