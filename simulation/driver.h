// Engines in virtual time, all on the calling thread. Time passes only while the cluster runs,
// which it also does whenever one of its engines blocks.
#pragma once

#include <fenceline/engine.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "soft/sim/profile.h"
#include "soft/sim/world.h"
#include "transport/core/loop.h"
#include "transport/core/timers.h"

namespace fenceline::internal {

// Its engines keep it alive.
class SimCluster : public std::enable_shared_from_this<SimCluster> {
 public:
  // Changes an engine's parts before it is assembled, to put decorators in.
  using Wrap = std::function<void(Parts&, const Process&)>;

  SimCluster(uint64_t seed, const SimProfile& profile);

  // Starts a process on a machine, which is made on first mention.
  Result<Engine> Start(std::string_view machine, const EngineOptions& options,
                       const SimHardware& hardware = {}, const Wrap& wrap = {});

  // Its loop stops; its card goes on. A blocking call on it resumes it.
  void Pause(Engine& engine) { NodeOf(engine).process.paused = true; }
  void Resume(Engine& engine);
  void ResumeAll();
  // For a test that looks at another machine's memory: ends Hardware::write_delay for these bytes.
  void ShowWrites(std::span<const std::byte> bytes);
  // Its endpoints and connections vanish, with no goodbye. Its objects still have to be destroyed,
  // which takes none of the cluster's time.
  void Crash(Engine& engine);
  bool Owns(Engine& engine) const;

  // One direction only.
  void Cut(std::string_view from, std::string_view to) { world_->Cut(Machine(from), Machine(to)); }
  void Mend(std::string_view from, std::string_view to) {
    world_->Mend(Machine(from), Machine(to));
  }

  bool RunUntil(const std::function<bool()>& done, Duration timeout);
  void RunFor(Duration duration);

  World& world() { return *world_; }

 private:
  class NodeHost;

  struct Node {
    Node(SimCluster& cluster, Process& process);

    Process& process;
    std::weak_ptr<Loop> loop;
    Timer turn;
    uint64_t turns = 0;
    Duration clock_ahead{};  // After a crash.
  };

  uint32_t Machine(std::string_view name);
  Node& NodeOf(Engine& engine);
  void Schedule(Node& node, TimePoint when);
  void TakeTurn(Node& node);
  // Does the next thing. Returns false if there is none before `limit`.
  bool Step(TimePoint limit);
  void Sleep(Node& node, Duration timeout);

  const std::shared_ptr<World> world_;
  const SimProfile profile_;
  std::map<std::string, uint32_t, std::less<>> machines_;
  TimerQueue turns_;
  std::deque<Node> nodes_;
  Node* innermost_ = nullptr;  // In Sleep(). It takes its own turn when that returns.
};

}  // namespace fenceline::internal
