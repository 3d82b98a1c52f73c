#include "simulation/simulation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"

// For a debugger's breakpoint: a run has just failed, and none of it has been destroyed.
extern "C" [[gnu::noinline]] void fl_sim_failed(const char* problem) {  // NOLINT(readability-*)
  asm volatile("" : : "r"(problem) : "memory");
}

namespace fenceline::internal {
namespace {

// So that the user's numbers are not the network's.
constexpr uint64_t kUsersStream = 0x5851f42d4c957f2d;

std::string DescribeEvent(const Event& event) {
  std::string text = fmt::format("{}, {}", ToString(event.kind), event.peer);
  if (event.generation != 0) text += fmt::format(", generation {}", event.generation);
  return event.detail.empty() ? text : text + ": " + event.detail;
}

std::string DescribePost(const Work& work) {
  size_t bytes = 0;
  for (const Segment& segment : work.local) bytes += segment.bytes;
  const bool is_read = work.opcode == Opcode::kRead;
  return fmt::format("posts a {} of {} bytes",
                     work.opcode == Opcode::kSend ? "send" : (is_read ? "read" : "write"), bytes);
}

}  // namespace

sim::Cluster Simulation::NewCluster(Options options) {
  sim::Cluster cluster;
  cluster.simulation_ = std::make_shared<Simulation>(std::move(options));
  return cluster;
}

Simulation::Simulation(Options options)
    : options_(std::move(options)),
      driver_(options_.open_real
                  ? std::make_shared<ClusterDriver>(options_.open_real)
                  : std::make_shared<ClusterDriver>(options_.seed, options_.profile)),
      start_(driver_->now()),
      trace_(options_.text),
      random_(options_.seed ^ kUsersStream),
      node_faults_(*this, options_.plan.rules) {
  driver_->oracle().set_listener([this](const std::string& what) {
    Note(0, Trace::Sort::kViolation, 0, {}, [&] { return what.substr(0, what.find('\n')); });
    if (driver_->oracle().violations().size() == 1) fl_sim_failed(what.c_str());
  });
  if (options_.on_step) WatchSteps();
}

// Engines may outlive it, and keep the driver.
Simulation::~Simulation() {
  End();
  driver_->set_after_step({});
  driver_->oracle().set_listener({});
}

SimMachine& Simulation::MachineCalled(std::string_view name) {
  const uint32_t number = driver_->Machine(name);
  if (number <= machines_.size()) return machines_[number - 1];
  const Result<std::string> in_plans = ParseName(name);
  trace_.Name(number, name);
  return machines_.emplace_back(SimMachine{.number = number,
                                           .name = std::string(name),
                                           .name_in_plans = in_plans.ok() ? *in_plans : "",
                                           .supervisor = nullptr});
}

SimMachine* Simulation::MachineInPlans(std::string_view name) {
  const auto found = std::ranges::find(machines_, name, &SimMachine::name_in_plans);
  return found == machines_.end() ? nullptr : &*found;
}

// A rule that names its node counts time from the cluster's start, across the node's lives.
Plan Simulation::PlanFor(const SimMachine& machine) {
  // Each engine draws its own numbers, so that a rate does not strike them all in step.
  Plan plan{.seed = driver_->world().random().Next() ^ options_.plan.seed, .rules = {}};
  for (const Line& rule : options_.plan.rules) {
    if (healed_at_ || !FaultOf(rule)) continue;
    if (!rule.Has("node")) {
      plan.rules.push_back(rule);
    } else if (rule.Name("node") == machine.name_in_plans) {
      const bool is_past = !machine.nodes.empty() && rule.Time("at") < elapsed();
      if (is_past && !rule.Has("every") && !rule.Has("rate")) continue;
      plan.rules.push_back(Line(rule).Set("at", std::max(rule.Time("at") - elapsed(), {})));
    }
  }
  return plan;
}

Result<Engine> Simulation::StartEngine(SimMachine& machine, EngineOptions options,
                                       const SimHardware& hardware) {
  Plan plan = PlanFor(machine);
  if (options.faults) {
    const Result<Plan> own = LoadPlan(*options.faults);
    if (!own.ok()) return own.status();
    plan.seed ^= own->seed;
    plan.rules.insert(plan.rules.end(), own->rules.begin(), own->rules.end());
  }
  options.epoch = node_faults_.FirstEpochOf(machine, options.epoch);
  options.log_level =
      options.log_level.value_or(options.on_log ? LogLevel::kWarning : LogLevel::kOff);
  const uint32_t node = machine.number;
  const std::weak_ptr<Simulation> weak = weak_from_this();
  options.on_event = [weak, node, on_event = std::move(options.on_event)](const Event& event) {
    if (const std::shared_ptr<Simulation> self = weak.lock()) {
      if (self->driver_->runs_the_dead()) return;
      self->NoteEvent(node, event);
    }
    if (on_event) on_event(event);
  };
  const auto wrap = [&](Parts& parts, const Decorators& decorators) {
    decorators.injector->set_listener([weak, node](const Line& rule) {
      const std::shared_ptr<Simulation> self = weak.lock();
      if (self == nullptr || self->driver_->runs_the_dead()) return;
      self->has_had_trouble_ = true;
      self->Note(node, Trace::Sort::kFault, 0, {}, [&] { return DescribeStrike(rule); });
    });
    if (trace_.keeps_text()) {
      decorators.checker->set_post_listener([weak, node](const Work& work) {
        if (const std::shared_ptr<Simulation> self = weak.lock()) {
          self->trace_.Keep({.time = self->elapsed(),
                             .node = node,
                             .sort = Trace::Sort::kDetail,
                             .text = DescribePost(work)});
        }
      });
    }
    if (options_.wrap) options_.wrap(machine, parts, decorators);
  };
  Result<Engine> engine = driver_->Start(machine.name, options, hardware, plan, wrap);
  if (!engine.ok()) return engine;
  ClusterDriver::Node& started = *machine.nodes.emplace_back(&driver_->NodeOf(*engine));
  // A test that declares nothing has them only logged, as on any engine.
  started.on_exception = [weak, &machine, &started](std::string_view what) {
    const std::shared_ptr<Simulation> self = weak.lock();
    if (self != nullptr && !started.process.dead && self->has_declared_any()) {
      self->Fail(fmt::format("on {}, {}", machine.name, what));
    }
  };
  return engine;
}

bool Simulation::has_declared_any() const {
  return std::ranges::any_of(machines_,
                             [](const SimMachine& each) { return each.supervisor != nullptr; });
}

// The story has what peers do. Lanes come and go too often.
void Simulation::NoteEvent(uint32_t node, const Event& event) {
  const bool is_news =
      event.kind > Event::Kind::kPeerConnected && event.kind < Event::Kind::kLaneBroken;
  Note(node, is_news ? Trace::Sort::kEvent : Trace::Sort::kDetail, 0,
       {static_cast<uint64_t>(event.kind), event.incarnation, event.generation},
       [&] { return DescribeEvent(event); });
}

void Simulation::NoteText(uint32_t node, std::string_view text) {
  if (driver_->runs_the_dead()) return;
  Note(node, Trace::Sort::kWork, 0, {HashOf(text)}, [&] { return std::string(text); });
}

void Simulation::Fail(std::string problem) {
  if (!driver_->runs_the_dead()) driver_->oracle().Report(std::move(problem));
}

void Simulation::ReapLater() {
  has_graves_ = true;
  WatchSteps();
}

void Simulation::WatchSteps() {
  if (std::exchange(watches_steps_, true)) return;
  driver_->set_after_step([this](bool in_destructor) { AfterStep(in_destructor); });
}

// By index, as the user's code may add more.
// NOLINTBEGIN(modernize-loop-convert)
void Simulation::AfterStep(bool in_destructor) {
  if (options_.on_step) options_.on_step(elapsed());
  if (std::exchange(has_graves_, false)) {
    for (size_t i = 0; i < machines_.size(); ++i) {
      if (machines_[i].supervisor != nullptr) machines_[i].supervisor->Reap();
    }
  }
  if (in_destructor) return;
  for (size_t i = 0; i < conditions_.size(); ++i) Ask(conditions_[i]);
}
// NOLINTEND(modernize-loop-convert)

void Simulation::Ask(Condition& condition) {
  if (!condition.ask || failed() || driver_->runs_the_dead() || std::exchange(is_asking_, true))
    return;
  try {
    const bool answer = condition.ask();
    if (condition.is_invariant && !answer) {
      Fail(fmt::format("the invariant '{}' is broken", condition.name));
    } else if (!condition.is_invariant && answer) {
      marks_[condition.name] = true;
      condition.ask = nullptr;
    }
  } catch (...) {
    Fail(fmt::format("the condition '{}' {}", condition.name,
                     DescribeException(std::current_exception())));
  }
  is_asking_ = false;
}

void Simulation::Always(std::string_view name, std::function<bool()> holds) {
  WatchSteps();
  Ask(conditions_.emplace_back(Condition{Printable(name), std::move(holds), true}));
}

void Simulation::Sometimes(std::string_view name, std::function<bool()> reached) {
  WatchSteps();
  marks_.try_emplace(Printable(name));
  Ask(conditions_.emplace_back(Condition{Printable(name), std::move(reached), false}));
}

void Simulation::Heal() {
  Note(0, Trace::Sort::kStep, 0, {}, [] { return std::string("is healed"); });
  if (!healed_at_ && !options_.is_drawn) node_faults_.CheckNames(options_.plan.rules);
  if (!healed_at_) healed_at_ = elapsed();
  driver_->EndFaults();
  driver_->world().MendAll();
  node_faults_.End();
}

void Simulation::End() {
  conditions_.clear();
  for (const SimMachine& machine : machines_) {
    if (machine.supervisor != nullptr) machine.supervisor->Retire();
  }
}

}  // namespace fenceline::internal
