// Starts one declared process, ends it, and starts it again.
#pragma once

#include <fenceline/sim.h>

#include <functional>
#include <list>
#include <memory>
#include <string>

#include "simulation/driver.h"

namespace fenceline::internal {

class Simulation;
struct SimMachine;

class Supervisor {
 public:
  using Start = std::function<std::shared_ptr<void>(sim::Process&)>;

  Supervisor(Simulation& simulation, SimMachine& machine, Start start, EngineOptions options,
             const SimHardware& hardware);

  // It must be down. It fails only if the options are wrong.
  Status Begin();
  // The same, and that fails the run.
  void Restart();
  // These do nothing to one that is down, except to call off its start. kForever is for good.
  void Crash(Duration downtime);
  void Stop();
  // A crash for good, which is no part of the story.
  void Retire();
  // If it is waiting to start, it does so in the next step. Returns whether it is.
  bool Hurry();
  // Destroys the dead whose code has stopped running.
  void Reap();

  bool is_running() const { return living_ != nullptr; }
  bool is_living(const sim::Process& process) const {
    return is_running() && &living_->process == &process;
  }
  bool is_retired() const { return start_ == nullptr; }
  // Null unless its start has returned.
  void* object() const { return is_running() ? living_->object.get() : nullptr; }
  // The same, and it is not destroyed meanwhile. It must have one.
  std::shared_ptr<void> Pin() const;
  Status WhyDown() const;
  sim::Storage& storage() const { return *storage_; }
  const SimMachine& machine() const { return machine_; }

  // For sim::Process.
  void Note(std::string_view text);
  void Exit(const Status& why);

 private:
  struct Life {
    explicit Life(Supervisor& supervisor) : process(supervisor) {}

    sim::Process process;
    ClusterDriver::Node* node = nullptr;
    std::shared_ptr<void> object;
  };

  void Kill();
  void AllowItsMemory(const Life& life);
  void AwaitStart(Duration downtime);

  Simulation& simulation_;
  SimMachine& machine_;
  std::shared_ptr<Start> start_;  // Until it is retired, as it may hold the cluster.
  const EngineOptions options_;
  const SimHardware hardware_;
  std::shared_ptr<sim::Storage> storage_ = std::make_shared<sim::Storage>();
  Timer restart_;
  Duration pause_after_exit_;
  std::string last_exit_;
  std::list<Life> lives_;
  Life* living_ = nullptr;
};

}  // namespace fenceline::internal
