// The public classes, which check what the user gives to the simulation.
#include <fenceline/sim.h>

#include "simulation/simulation.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::sim {
namespace {

using internal::SimMachine;
using internal::Simulation;

Status NotOurs() {
  return {Code::kInvalidArgument, "the engine is closed, or not of this cluster; use Start()"};
}

// Calls `action` with the engine's machine.
template <typename Action>
Status On(Simulation& simulation, Engine& engine, const Action& action) {
  if (!simulation.driver().Drives(engine)) return NotOurs();
  action(simulation.MachineOf(simulation.driver().NodeOf(engine)));
  return {};
}

void Tell(Simulation& simulation, const SimMachine& machine, const char* what) {
  simulation.NoteTrouble(machine, {}, [&] { return std::string(what); });
}

bool IsGiven(Simulation& simulation, const std::function<bool()>& condition, const char* name) {
  if (!condition) simulation.Fail(internal::EmptyCallback(name).message());
  return static_cast<bool>(condition);
}

}  // namespace

const std::string& Process::name() const { return supervisor_.machine().name; }

void Process::Note(std::string_view text) {
  if (!crashed_) supervisor_.Note(text);
}

void Process::Exit(const Status& why) {
  if (supervisor_.is_living(*this)) supervisor_.Exit(why);
}

AnyNode& AnyNode::operator=(AnyNode&& other) noexcept {
  AnyNode old(std::move(other));
  std::swap(supervisor_, old.supervisor_);
  return *this;
}

AnyNode::~AnyNode() {
  if (supervisor_ != nullptr) supervisor_->Retire();
}

internal::Supervisor& AnyNode::supervisor() const {
  if (supervisor_ == nullptr) throw Error({Code::kClosed, "this Node is empty; use Spawn()"});
  return *supervisor_;
}

bool AnyNode::up() const { return supervisor_ != nullptr && supervisor_->object() != nullptr; }
Storage& AnyNode::storage() const { return supervisor().storage(); }
void AnyNode::Crash() { supervisor().Crash(kForever); }
void AnyNode::Stop() { supervisor().Stop(); }

void AnyNode::Restart() {
  Crash();
  supervisor().Restart();
}

std::shared_ptr<void> AnyNode::Object() const {
  if (!up()) throw Error(supervisor().WhyDown());
  return supervisor_->Pin();
}

Result<Cluster> Cluster::Create(const ClusterOptions& options) {
  const Result<internal::SimProfile> profile = internal::FindSimProfile(options.profile);
  if (!profile.ok()) return profile.status();
  Result<internal::Plan> plan = internal::LoadPlan(options.faults, internal::Dialect::kCluster);
  if (!plan.ok()) return plan.status();
  if (Status status = internal::CheckHardware(options.hardware); !status.ok()) return status;
  return Simulation::NewCluster({.seed = options.seed,
                                 .profile = *profile,
                                 .hardware = options.hardware,
                                 .plan = std::move(*plan)});
}

Result<Engine> Cluster::Start(std::string_view machine, EngineOptions options,
                              const std::optional<Hardware>& hardware) {
  const Hardware chosen = hardware.value_or(simulation_->hardware());
  if (Status status = internal::CheckHardware(chosen); !status.ok()) return status;
  SimMachine& own = simulation_->MachineCalled(machine);
  if (own.supervisor == nullptr || own.supervisor->is_retired()) {
    return simulation_->StartEngine(own, std::move(options), chosen);
  }
  return internal::Failure(Code::kInvalidArgument,
                           "the machine '{}' belongs to a Node; choose another name", machine);
}

Status Cluster::Declare(AnyNode& node, std::string_view name,
                        std::function<std::shared_ptr<void>(Process&)> start, EngineOptions options,
                        const std::optional<Hardware>& hardware) {
  const Hardware chosen = hardware.value_or(simulation_->hardware());
  if (Status status = internal::CheckHardware(chosen); !status.ok()) return status;
  const Result<std::string> in_plans = internal::ParseName(name);
  if (!in_plans.ok()) return in_plans.status();
  if (const SimMachine* other = simulation_->MachineInPlans(*in_plans);
      other != nullptr && (!other->nodes.empty() || other->name != name)) {
    return internal::Failure(Code::kInvalidArgument,
                             "there is a machine '{}' already; give each Node its own name",
                             other->name);
  }
  SimMachine& machine = simulation_->MachineCalled(name);
  machine.supervisor = std::make_unique<internal::Supervisor>(
      *simulation_, machine, std::move(start), std::move(options), chosen);
  Status status = machine.supervisor->Begin();
  if (status.ok()) {
    node.supervisor_ = {simulation_, machine.supervisor.get()};
  } else {
    machine.supervisor = nullptr;
  }
  return status;
}

Status Cluster::Inject(Engine& engine, std::string_view plan) {
  if (!simulation_->driver().Drives(engine)) return NotOurs();
  const Result<internal::Plan> parsed = internal::LoadPlan(std::string(plan));
  if (!parsed.ok()) return parsed.status();
  for (const internal::Line& rule : parsed->rules) simulation_->driver().Inject(engine, rule);
  return {};
}

Status Cluster::Pause(Engine& engine) {
  return On(*simulation_, engine, [&](const SimMachine& machine) {
    Tell(*simulation_, machine, "is paused");
    simulation_->driver().Pause(engine);
  });
}

Status Cluster::KeepBusy(Engine& engine, Duration duration) {
  return On(*simulation_, engine, [&](const SimMachine& machine) {
    simulation_->NoteTrouble(machine, duration, [&] {
      return "does not drive its loop for " + internal::RoundDuration(duration);
    });
    simulation_->driver().KeepBusy(engine, duration);
  });
}

Status Cluster::Resume(Engine& engine) {
  return On(*simulation_, engine, [&](const SimMachine& machine) {
    Tell(*simulation_, machine, "goes on");
    simulation_->driver().Resume(engine);
  });
}

Status Cluster::Crash(Engine& engine) {
  return On(*simulation_, engine, [&](const SimMachine& machine) {
    if (machine.supervisor != nullptr && !machine.supervisor->is_retired()) {
      return machine.supervisor->Crash(kForever);
    }
    Tell(*simulation_, machine, "crashes");
    simulation_->driver().Crash(engine);
  });
}

Result<size_t> Cluster::LiveResources(Engine& engine) {
  if (!simulation_->driver().Drives(engine)) return NotOurs();
  return simulation_->driver().DecoratorsOf(engine).checker->live_resources();
}

void Cluster::Cut(std::string_view from, std::string_view to) {
  SimMachine& source = simulation_->MachineCalled(from);
  SimMachine& target = simulation_->MachineCalled(to);
  source.was_cut_by_test = target.was_cut_by_test = true;
  simulation_->NoteTrouble(source, {}, [&] { return "can no longer reach " + target.name; });
  simulation_->node_faults().SetCutByTest({source.number, target.number}, true);
}

void Cluster::Mend(std::string_view from, std::string_view to) {
  const SimMachine& source = simulation_->MachineCalled(from);
  const SimMachine& target = simulation_->MachineCalled(to);
  simulation_->NoteTrouble(source, {}, [&] { return "can reach " + target.name + " again"; });
  simulation_->node_faults().SetCutByTest({source.number, target.number}, false);
}

void Cluster::Heal() { simulation_->Heal(); }

bool Cluster::RunUntil(const std::function<bool()>& done, Duration timeout) {
  return IsGiven(*simulation_, done, "the condition of RunUntil()") &&
         simulation_->driver().RunUntil(done, timeout);
}
void Cluster::RunFor(Duration duration) { simulation_->driver().RunFor(duration); }
Duration Cluster::now() const { return simulation_->elapsed(); }

uint64_t Cluster::Random(uint64_t bound) {
  return bound == 0 ? simulation_->random().Next() : simulation_->random().Below(bound);
}
uint64_t Cluster::NewEpoch() { return simulation_->node_faults().NewEpoch(); }
void Cluster::Note(std::string_view text) { simulation_->NoteText(0, text); }

void Cluster::Always(std::string_view name, std::function<bool()> holds) {
  if (IsGiven(*simulation_, holds, "the condition of Always()")) {
    simulation_->Always(name, std::move(holds));
  }
}

void Cluster::Sometimes(std::string_view name, std::function<bool()> reached) {
  if (IsGiven(*simulation_, reached, "the condition of Sometimes()")) {
    simulation_->Sometimes(name, std::move(reached));
  }
}

bool Cluster::Eventually(std::string_view name, Duration within,
                         const std::function<bool()>& holds) {
  if (!IsGiven(*simulation_, holds, "the condition of Eventually()")) return false;
  Heal();
  if (!RunUntil([&] { return simulation_->failed() || holds(); }, within)) {
    Fail(fmt::format("'{}' did not come about within {} of healing", internal::Printable(name),
                     internal::RoundDuration(within)));
  }
  return !simulation_->failed();
}

void Cluster::Fail(std::string_view problem) {
  simulation_->Fail(problem.empty() ? "the test has failed" : std::string(problem));
}

void Cluster::Forbid(Bytes bytes) { simulation_->Forbid(bytes); }
void Cluster::Allow(Bytes bytes) { simulation_->driver().oracle().Allow(bytes); }
const std::vector<std::string>& Cluster::violations() const {
  return simulation_->driver().oracle().violations();
}

}  // namespace fenceline::sim
