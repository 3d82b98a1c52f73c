// sim::Cluster, which checks what the user gives to the driver.
#include <fenceline/sim.h>

#include "simulation/driver.h"
#include "transport/base/errors.h"

namespace fenceline::sim {
namespace {

Status NotOurs() {
  return {Code::kInvalidArgument, "the engine is closed, or not of this cluster; use Start()"};
}

}  // namespace

Result<Cluster> Cluster::Create(const ClusterOptions& options) {
  const Result<internal::SimProfile> profile = internal::FindSimProfile(options.profile);
  if (!profile.ok()) return profile.status();
  if (Status status = internal::LoadPlan(options.faults).status(); !status.ok()) return status;
  if (Status status = internal::CheckHardware(options.hardware); !status.ok()) return status;
  Cluster cluster;
  cluster.driver_ = std::make_shared<internal::ClusterDriver>(options.seed, *profile);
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
  internal::Plan plan{.seed = driver_->world().random().Next(), .rules = {}};
  for (const std::string& text : {faults_, options.faults.value_or("")}) {
    const Result<internal::Plan> part = internal::LoadPlan(text);
    if (!part.ok()) return part.status();
    plan.seed ^= part->seed;
    plan.rules.insert(plan.rules.end(), part->rules.begin(), part->rules.end());
  }
  options.log_level =
      options.log_level.value_or(options.on_log ? LogLevel::kWarning : LogLevel::kOff);
  return driver_->Start(machine, options, hardware.value_or(hardware_), plan);
}

Status Cluster::Inject(Engine& engine, std::string_view plan) {
  if (!driver_->Drives(engine)) return NotOurs();
  const Result<internal::Plan> parsed = internal::LoadPlan(std::string(plan));
  if (!parsed.ok()) return parsed.status();
  for (const internal::Line& rule : parsed->rules) driver_->Inject(engine, rule);
  return {};
}

Status Cluster::Pause(Engine& engine) {
  if (!driver_->Drives(engine)) return NotOurs();
  driver_->Pause(engine);
  return {};
}

Status Cluster::KeepBusy(Engine& engine, Duration duration) {
  if (!driver_->Drives(engine)) return NotOurs();
  driver_->KeepBusy(engine, duration);
  return {};
}

Status Cluster::Resume(Engine& engine) {
  if (!driver_->Drives(engine)) return NotOurs();
  driver_->Resume(engine);
  return {};
}

Status Cluster::Crash(Engine& engine) {
  if (!driver_->Drives(engine)) return NotOurs();
  driver_->Crash(engine);
  return {};
}

Result<size_t> Cluster::LiveResources(Engine& engine) {
  if (!driver_->Drives(engine)) return NotOurs();
  return driver_->DecoratorsOf(engine).checker->live_resources();
}

void Cluster::Cut(std::string_view from, std::string_view to) { driver_->Cut(from, to); }
void Cluster::Mend(std::string_view from, std::string_view to) { driver_->Mend(from, to); }

void Cluster::Heal() {
  faults_.clear();
  driver_->EndFaults();
  driver_->world().MendAll();
}

bool Cluster::RunUntil(const std::function<bool()>& done, Duration timeout) {
  if (!done)
    driver_->oracle().Report(internal::EmptyCallback("the condition of RunUntil()").message());
  return done && driver_->RunUntil(done, timeout);
}
void Cluster::RunFor(Duration duration) { driver_->RunFor(duration); }
Duration Cluster::now() const { return driver_->now().time_since_epoch(); }

void Cluster::Forbid(Bytes bytes) { driver_->oracle().Forbid(bytes); }
void Cluster::Allow(Bytes bytes) { driver_->oracle().Allow(bytes); }
const std::vector<std::string>& Cluster::violations() const {
  return driver_->oracle().violations();
}

}  // namespace fenceline::sim
