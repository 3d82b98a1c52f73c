#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "fault/decorate.h"
#include "simulation/oracle.h"
#include "simulation/driver.h"

namespace fenceline::internal {

// Engines with a contract checker and a fault decorator each, all driven by the calling thread: in
// a simulated cluster under the oracle, or on a real device.
class Stage {
 public:
  using OpenReal = std::function<Result<Parts>(const EngineOptions&)>;
  // Adds more to an engine's parts, outside the decorators.
  using Wrap = std::function<void(Parts&, const Decorators&)>;

  Stage(uint64_t seed, const SimProfile& profile);
  explicit Stage(OpenReal open) : open_real_(std::move(open)) {}

  Result<Engine> Start(std::string_view machine, const EngineOptions& options,
                       const SimHardware& hardware, const Plan& plan, const Wrap& wrap = {});
  // Null for an engine that is closed or not ours. The rest take only engines for which it is not.
  const Decorators* Find(Engine& engine);

  void Inject(Engine& engine, const Line& rule);
  void SetPaused(Engine& engine, bool paused);
  // A real engine cannot vanish from inside its process, so it closes. Nor can real paths be cut.
  void Crash(Engine& engine);
  void SetCut(std::string_view from, std::string_view to, bool cut);
  // Resumes every engine and ends every rule. Paths are left as they are.
  void EndFaults();

  bool RunUntil(const std::function<bool()>& done, Duration timeout);
  void RunFor(Duration duration);
  TimePoint now() const;

  Oracle& oracle() const { return *oracle_; }
  // Null on a real device.
  SimCluster* cluster() const { return cluster_.get(); }

 private:
  struct Actor {
    std::weak_ptr<Loop> loop;
    Decorators decorators;
    bool paused = false;
  };

  Actor* ActorOf(Engine& engine);

  const std::shared_ptr<Oracle> oracle_ = std::make_shared<Oracle>();
  const std::shared_ptr<SimCluster> cluster_;
  const OpenReal open_real_;
  std::vector<Actor> actors_;
};

}  // namespace fenceline::internal
