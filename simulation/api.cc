// <fenceline/sim.h>: checks what the user gives, and passes on to Stage.
#include <fenceline/sim.h>

#include "simulation/shrink.h"
#include "simulation/stage.h"
#include "transport/base/errors.h"

namespace fenceline::sim {
namespace {

Status NotOurs() {
  return {Code::kInvalidArgument, "the engine is closed, or not of this cluster; use Start()"};
}

std::string ProblemOf(const ClusterOptions& options, const Test& test) {
  Cluster cluster = Cluster::Create(options).value();
  std::string problem;
  try {
    problem = test(cluster);
  } catch (const std::exception& error) {
    problem = std::string("the test threw: ") + error.what();
  } catch (...) {
    problem = "the test threw";
  }
  return cluster.violations().empty() ? problem : cluster.violations().front();
}

}  // namespace

Result<Cluster> Cluster::Create(const ClusterOptions& options) {
  const Result<internal::SimProfile> profile = internal::FindSimProfile(options.profile);
  if (!profile.ok()) return profile.status();
  if (Status status = internal::LoadPlan(options.faults).status(); !status.ok()) return status;
  if (Status status = internal::CheckHardware(options.hardware); !status.ok()) return status;
  Cluster cluster;
  cluster.stage_ = std::make_shared<internal::Stage>(options.seed, *profile);
  cluster.hardware_ = options.hardware;
  cluster.faults_ = options.faults;
  return cluster;
}

Result<Engine> Cluster::Start(std::string_view machine, EngineOptions options,
                              const std::optional<Hardware>& hardware) {
  if (Status status = internal::CheckHardware(hardware.value_or(hardware_)); !status.ok()) {
    return status;
  }
  // Each engine draws its own numbers, so that a rate does not strike them all in step.
  internal::Plan plan{.seed = stage_->cluster()->world().random().Next(), .rules = {}};
  for (const std::string& text : {faults_, options.faults.value_or("")}) {
    const Result<internal::Plan> part = internal::LoadPlan(text);
    if (!part.ok()) return part.status();
    plan.seed ^= part->seed;
    plan.rules.insert(plan.rules.end(), part->rules.begin(), part->rules.end());
  }
  options.log_level =
      options.log_level.value_or(options.on_log ? LogLevel::kWarning : LogLevel::kOff);
  return stage_->Start(machine, options, hardware.value_or(hardware_), plan);
}

Status Cluster::Inject(Engine& engine, std::string_view plan) {
  if (stage_->Find(engine) == nullptr) return NotOurs();
  const Result<internal::Plan> parsed = internal::LoadPlan(std::string(plan));
  if (!parsed.ok()) return parsed.status();
  for (const internal::Line& rule : parsed->rules) stage_->Inject(engine, rule);
  return {};
}

Status Cluster::Pause(Engine& engine) {
  if (stage_->Find(engine) == nullptr) return NotOurs();
  stage_->SetPaused(engine, true);
  return {};
}

Status Cluster::Resume(Engine& engine) {
  if (stage_->Find(engine) == nullptr) return NotOurs();
  stage_->SetPaused(engine, false);
  return {};
}

Status Cluster::Crash(Engine& engine) {
  if (stage_->Find(engine) == nullptr) return NotOurs();
  stage_->Crash(engine);
  return {};
}

Result<size_t> Cluster::LiveResources(Engine& engine) {
  const internal::Decorators* decorators = stage_->Find(engine);
  if (decorators == nullptr) return NotOurs();
  return decorators->checker->live_resources();
}

void Cluster::Cut(std::string_view from, std::string_view to) { stage_->SetCut(from, to, true); }
void Cluster::Mend(std::string_view from, std::string_view to) { stage_->SetCut(from, to, false); }

void Cluster::Heal() {
  faults_.clear();
  stage_->EndFaults();
  stage_->cluster()->world().MendAll();
}

bool Cluster::RunUntil(const std::function<bool()>& done, Duration timeout) {
  if (!done)
    stage_->oracle().Report(internal::EmptyCallback("the condition of RunUntil()").message());
  return done && stage_->RunUntil(done, timeout);
}
void Cluster::RunFor(Duration duration) { stage_->RunFor(duration); }
Duration Cluster::now() const { return stage_->now().time_since_epoch(); }

void Cluster::Forbid(Bytes bytes) { stage_->oracle().Forbid(bytes); }
void Cluster::Allow(Bytes bytes) { stage_->oracle().Allow(bytes); }
const std::vector<std::string>& Cluster::violations() const {
  return stage_->oracle().violations();
}

std::string Failure::ToString() const {
  return fmt::format("{}\non profile {} with seed {}, and this fault plan:\n{}", problem,
                     options.profile, options.seed,
                     options.faults.empty() ? "(none)\n" : options.faults);
}

Result<std::optional<Failure>> Search(const SearchOptions& search, const Test& test) {
  if (!test) return internal::EmptyCallback("the test");
  if (search.profiles.empty() || search.seeds == 0 ||
      search.fault_time < std::chrono::microseconds(1) ||
      search.fault_time > std::chrono::hours(1) || search.max_rules > internal::kMaxRules) {
    return Status(Code::kInvalidArgument,
                  "a search needs a profile, a seed, a fault_time from 1us to 1h, and at "
                  "most 10000 rules");
  }
  for (const std::string& profile : search.profiles) {
    const Result<Cluster> valid =
        Cluster::Create({.profile = profile, .hardware = search.hardware});
    if (!valid.ok()) return valid.status();
  }
  for (uint64_t seed = search.first_seed; seed - search.first_seed < search.seeds; ++seed) {
    internal::Random random(seed);
    ClusterOptions options{.seed = seed,
                           .profile = search.profiles[seed % search.profiles.size()],
                           .hardware = search.hardware};
    std::vector<internal::Line> rules;
    for (uint64_t left = std::min<uint64_t>(1 + random.Below(search.max_rules), search.max_rules);
         left > 0; --left) {
      rules.push_back(RandomRule(random, internal::Dialect::kPlan, search.fault_time));
    }
    const auto problem_with = [&](const std::vector<internal::Line>& tried) {
      options.faults = internal::ToString(tried);
      return ProblemOf(options, test);
    };
    if (problem_with(rules).empty()) continue;
    rules = Shrink(rules, [&](const auto& tried) { return !problem_with(tried).empty(); });
    std::string problem = problem_with(rules);
    if (problem.empty()) {
      problem = "the test failed, then passed on the same cluster: it is not deterministic";
    }
    return std::optional(Failure{.options = options, .problem = problem});
  }
  return std::optional<Failure>();
}

}  // namespace fenceline::sim
