#include "simulation/driver.h"

#include <algorithm>
#include <utility>

#include "soft/sim/nic.h"
#include "soft/sim/sim_control.h"
#include "soft/sim/sim_device.h"

namespace fenceline::internal {
namespace {

// What a round of a loop costs, so that an engine that is never idle still lets time pass.
constexpr Duration kRoundTime = std::chrono::nanoseconds(200);

}  // namespace

class SimCluster::NodeHost final : public Host {
 public:
  NodeHost(std::shared_ptr<SimCluster> cluster, Node& node)
      : cluster_(std::move(cluster)), node_(node) {}

  TimePoint Now() override { return Later(cluster_->world_->now(), node_.clock_ahead); }
  uint64_t Random() override { return cluster_->world_->random().Next(); }
  bool has_virtual_time() const override { return true; }
  void Sleep(Duration timeout, const Waits& /*descriptors*/) override {
    cluster_->Sleep(node_, timeout);
  }
  void Wake() override { node_.process.wake(); }
  Result<int> Watch(const Waits& /*descriptors*/) override {
    return Status(Code::kUnsupported,
                  "an engine of a simulated cluster has no descriptor; run the cluster");
  }

  const SimCluster* cluster() const { return cluster_.get(); }
  Node& node() const { return node_; }

 private:
  const std::shared_ptr<SimCluster> cluster_;
  Node& node_;
};

SimCluster::Node::Node(SimCluster& cluster, Process& process)
    : process(process), turn(cluster.turns_, [this, &cluster] { cluster.TakeTurn(*this); }) {}

SimCluster::SimCluster(uint64_t seed, const SimProfile& profile)
    : world_(std::make_shared<World>(seed, World::Time::kVirtual)), profile_(profile) {}

uint32_t SimCluster::Machine(std::string_view name) {
  return machines_.try_emplace(std::string(name), machines_.size() + 1).first->second;
}

Result<Engine> SimCluster::Start(std::string_view machine, const EngineOptions& options,
                                 const SimHardware& hardware, const Wrap& wrap) {
  Process& process = world_->NewProcess(Machine(machine));
  Node& node = nodes_.emplace_back(*this, process);
  process.wake = [this, &node] { Schedule(node, world_->now() + kRoundTime); };
  Parts parts{.device_name = "sim:" + std::string(profile_.name),
              .host = std::make_unique<NodeHost>(shared_from_this(), node),
              .device = MakeSimDevice(world_, process, profile_, hardware),
              .control = std::make_unique<SimControl>(world_, process, std::string(machine),
                                                      options.secret, hardware.latency * 10)};
  if (wrap) wrap(parts, process);
  Result<Engine> engine = Assemble(std::move(parts), options);
  if (engine.ok()) node.loop = Access::loop(*engine);
  process.wake();
  return engine;
}

bool SimCluster::Owns(Engine& engine) const {
  const std::shared_ptr<Loop>& loop = Access::loop(engine);
  const auto* host = loop != nullptr ? dynamic_cast<const NodeHost*>(&loop->host()) : nullptr;
  return host != nullptr && host->cluster() == this;
}

SimCluster::Node& SimCluster::NodeOf(Engine& engine) {
  FL_CHECK(Owns(engine));
  return static_cast<NodeHost&>(Access::loop(engine)->host()).node();
}

void SimCluster::Resume(Engine& engine) {
  Process& process = NodeOf(engine).process;
  process.paused = false;
  process.wake();
}

void SimCluster::ResumeAll() {
  for (const Node& node : nodes_) {
    if (std::exchange(node.process.paused, false)) node.process.wake();
  }
}

void SimCluster::Crash(Engine& engine) {
  Process& process = NodeOf(engine).process;
  process.dead = true;
  for (Nic* nic : process.nics) nic->DestroyAll();
  if (process.control != nullptr) process.control->CloseAll();
}

void SimCluster::ShowWrites(std::span<const std::byte> bytes) {
  for (const auto& entry : world_->queue_pairs) entry.second->ShowWritesTo(bytes);
}

void SimCluster::Schedule(Node& node, TimePoint when) {
  if (!node.turn.pending() || when < node.turn.when()) node.turn.Set(when);
}

void SimCluster::TakeTurn(Node& node) {
  ++node.turns;
  const std::shared_ptr<Loop> loop = node.loop.lock();
  if (loop == nullptr || node.process.paused || node.process.dead || &node == innermost_) return;
  // Further up the stack its callbacks may be running. Then this moves only its network.
  const Loop::QuietLock lock(*loop);
  loop->Poll();
  // This also drops the wakes that the round itself caused.
  node.turn.Set(Later(world_->now(), std::max(loop->Arm(), kRoundTime)));
}

bool SimCluster::Step(TimePoint limit) {
  const TimePoint turn = turns_.next();
  const TimePoint next = std::min(turn, world_->next_event());
  if (next == kNever && limit == kNever) return false;
  const bool is_turn = turn < world_->next_event() && turn <= limit;
  world_->Advance(std::min(turn, limit));
  if (is_turn) turns_.ExpireOne();
  return next <= limit;
}

bool SimCluster::RunUntil(const std::function<bool()>& done, Duration timeout) {
  const TimePoint limit = Later(world_->now(), timeout);
  while (!done()) {
    if (!Step(limit)) return done();
  }
  return true;
}

void SimCluster::RunFor(Duration duration) {
  const TimePoint limit = Later(world_->now(), duration);
  while (Step(limit)) {
  }
}

void SimCluster::Sleep(Node& node, Duration timeout) {
  if (node.process.dead) {
    node.clock_ahead += std::min<Duration>(timeout, std::chrono::hours(1));
    return;
  }
  node.process.paused = false;
  Node* outer = std::exchange(innermost_, &node);
  const uint64_t turns = node.turns;
  const TimePoint limit = Later(world_->now(), timeout);
  while (node.turns == turns && Step(limit)) {
  }
  innermost_ = outer;
}

}  // namespace fenceline::internal
