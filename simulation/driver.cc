#include "simulation/driver.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "hw/gpu/locate.h"
#include "soft/sim/nic.h"
#include "soft/sim/sim_control.h"
#include "soft/sim/sim_device.h"

namespace fenceline::internal {
namespace {

// What a round of a loop costs, so that an engine that is never idle still lets time pass.
constexpr Duration kRoundTime = std::chrono::nanoseconds(200);

// Far more than a process that gives up would make.
constexpr uint64_t kRefusalsBeforeUnwinding = 10'000;

// Nothing wakes a crashed engine but its own timers. One that has not closed after this many has
// lost a completion, and a search that stops with its seed is better than one that hangs.
constexpr uint64_t kMostSleepsWhileDead = 4'000'000;

// On a real device. Before the first nap, an answer is likely to be on its way.
constexpr int kIdleRoundsBeforeNap = 50;
constexpr Duration kIdleNap = std::chrono::microseconds(20);

}  // namespace

class ClusterDriver::NodeHost final : public Host {
 public:
  NodeHost(std::shared_ptr<ClusterDriver> cluster, Node& node)
      : cluster_(std::move(cluster)), node_(node) {}

  TimePoint Now() override { return Later(cluster_->world_->now(), node_.clock_ahead); }
  uint64_t Random() override { return cluster_->world_->random().Next(); }
  bool has_virtual_time() const override { return true; }
  void Sleep(Duration timeout, const Waits& /*descriptors*/) override {
    cluster_->Sleep(node_, timeout);
  }
  void Wake() override { node_.process.wake(); }
  void OnException(std::string_view what) override {
    if (node_.on_exception) node_.on_exception(what);
  }
  void OnRefusal() override {
    if (!node_.unwinds_when_dead || !node_.process.dead || node_.running == 0) return;
    if (++node_.refusals % kRefusalsBeforeUnwinding == 0) throw ProcessHasCrashed();
  }
  Result<int> Watch(const Waits& /*descriptors*/) override {
    return Status(Code::kUnsupported,
                  "an engine of a simulated cluster has no descriptor; run the cluster");
  }

 private:
  const std::shared_ptr<ClusterDriver> cluster_;
  Node& node_;
};

ClusterDriver::Node::Node(ClusterDriver& cluster, Process& process)
    : process(process),
      turn(cluster.turns_, [this, &cluster] { cluster.TakeTurn(*this); }),
      resumption(cluster.turns_, [this] {
        this->process.paused = is_held;
        this->process.wake();
      }) {}

ClusterDriver::ClusterDriver(uint64_t seed, const SimProfile& profile)
    : world_(std::make_shared<World>(seed, World::Time::kVirtual)), profile_(profile) {
  world_->set_observer([oracle = oracle_](const MemoryAccess& access) {
    return !oracle->Watches(access.owner) || oracle->Permits(access);
  });
}

ClusterDriver::ClusterDriver(OpenReal open)
    : world_(std::make_shared<World>(1, World::Time::kReal)), open_real_(std::move(open)) {}

uint32_t ClusterDriver::Machine(std::string_view name) {
  return machines_.try_emplace(std::string(name), machines_.size() + 1).first->second;
}

ClusterDriver::Node& ClusterDriver::AddNode(std::string_view machine) {
  Node& node = nodes_.emplace_back(*this, world_->NewProcess(Machine(machine)));
  node.process.wake = [this, &node] {
    if (simulated()) Schedule(node, world_->now() + kRoundTime);
  };
  return node;
}

Parts ClusterDriver::SimulatedParts(Node& node, std::string_view machine,
                                    const EngineOptions& options, const SimHardware& hardware) {
  return {.device_name = "sim:" + std::string(profile_->name),
          .host = std::make_unique<NodeHost>(shared_from_this(), node),
          .device = MakeSimDevice(world_, node.process, *profile_, hardware),
          .control = std::make_unique<SimControl>(world_, node.process, std::string(machine),
                                                  options, hardware.latency * 10),
          .locate = LocateMemory};
}

Result<Engine> ClusterDriver::Start(std::string_view machine, const EngineOptions& options,
                                    const SimHardware& hardware, const std::optional<Plan>& plan,
                                    const Wrap& wrap) {
  Node& node = AddNode(machine);
  Result<Parts> parts =
      simulated() ? SimulatedParts(node, machine, options, hardware) : open_real_(options);
  if (!parts.ok()) return parts.status();
  if (plan) {
    const std::string name(machine);
    node.decorators = Decorate(*parts, *plan, [oracle = oracle_, name](const std::string& breach) {
      oracle->Report("on " + name + ", " + breach);
    });
    oracle_->Watch(node.process, *node.decorators.checker, name);
  }
  if (wrap) wrap(*parts, node.decorators);
  Result<Engine> engine = Assemble(std::move(*parts), options);
  if (engine.ok()) node.loop = Access::loop(*engine);
  node.process.wake();
  return engine;
}

void ClusterDriver::Add(std::string_view machine, Engine& engine) {
  FL_CHECK(!simulated());
  AddNode(machine).loop = Access::loop(engine);
}

ClusterDriver::Node* ClusterDriver::Find(Engine& engine) {
  const std::shared_ptr<Loop>& loop = Access::loop(engine);
  const auto found = std::find_if(nodes_.rbegin(), nodes_.rend(),
                                  [&](const Node& node) { return node.loop.lock() == loop; });
  return loop == nullptr || found == nodes_.rend() ? nullptr : &*found;
}

bool ClusterDriver::Drives(Engine& engine) {
  return Find(engine) != nullptr && !Access::loop(engine)->closed();
}

ClusterDriver::Node& ClusterDriver::NodeOf(Engine& engine) {
  Node* node = Find(engine);
  FL_CHECK(node != nullptr);
  return *node;
}

void ClusterDriver::Inject(Engine& engine, const Line& rule) {
  NodeOf(engine).decorators.injector->Add(rule);
  engine.Wake();
}

void ClusterDriver::Pause(Engine& engine) {
  Node& node = NodeOf(engine);
  node.is_held = node.process.paused = true;
  if (!simulated()) Enter(engine, [](Loop& loop) { loop.core().StopKeepingAlive(); });
}

void ClusterDriver::PauseFor(Node& node, Duration duration) {
  node.process.paused = true;
  const TimePoint until = Later(now(), duration);
  if (!node.resumption.pending() || until > node.resumption.when()) node.resumption.Set(until);
}

void ClusterDriver::KeepBusy(Engine& engine, Duration duration) {
  NodeOf(engine).process.busy_until = Later(now(), duration);
}

void ClusterDriver::Resume(Node& node) {
  node.resumption.Cancel();
  node.is_held = false;
  Process& process = node.process;
  process.paused = false;
  process.busy_until = {};
  process.wake();
}

void ClusterDriver::EndFaults() {
  for (Node& node : nodes_) {
    node.resumption.Cancel();
    node.is_held = false;
    if (node.decorators.injector != nullptr) node.decorators.injector->Clear();
    Process& process = node.process;
    process.lookup_time = process.pinning_time = {};
    const bool was_busy = std::exchange(process.busy_until, {}) > now();
    if (std::exchange(process.paused, false) || was_busy) process.wake();
  }
}

void ClusterDriver::Crash(Node& node) {
  Process& process = node.process;
  process.dead = true;
  if (!simulated()) return Close(node);
  for (Nic* nic : process.nics) nic->DestroyAll();
  if (process.control != nullptr) process.control->CloseAll();
}

void ClusterDriver::Close(Node& node) {
  if (const std::shared_ptr<Loop> loop = node.loop.lock(); loop != nullptr && !loop->inherited()) {
    const Entry entry(*loop);
    loop->Close();
  }
}

void ClusterDriver::ShowWrites(std::span<const std::byte> bytes) {
  for (const auto& entry : world_->queue_pairs) entry.second->ShowWritesTo(bytes);
}

void ClusterDriver::Schedule(Node& node, TimePoint when) {
  if (!node.turn.pending() || when < node.turn.when()) node.turn.Set(when);
}

void ClusterDriver::TakeTurn(Node& node) {
  ++node.turns;
  const std::shared_ptr<Loop> loop = node.loop.lock();
  if (loop == nullptr || node.process.paused || node.process.dead || &node == innermost_) return;
  if (node.process.busy_until > world_->now()) return node.turn.Set(node.process.busy_until);
  // Further up the stack its callbacks may be running. Then this moves only its network.
  {
    const RunningAs running(*this, node);
    loop->Poll();
  }
  const Loop::QuietLock lock(*loop);
  // This also drops the wakes that the round itself caused.
  node.turn.Set(Later(world_->now(), std::max(loop->Arm(), kRoundTime)));
}

bool ClusterDriver::Step(TimePoint limit) {
  const TimePoint turn = turns_.next();
  const TimePoint next = std::min(turn, world_->next_event());
  if (next == kNever && limit == kNever) return false;
  const bool is_turn = turn < world_->next_event() && turn <= limit;
  Node* outer = std::exchange(current_, nullptr);
  ++steps_running_;
  world_->Advance(std::min(turn, limit));
  if (is_turn) turns_.ExpireOne();
  --steps_running_;
  if (after_step_) after_step_(in_destructor_);
  current_ = outer;
  return next <= limit;
}

bool ClusterDriver::RunUntil(const std::function<bool()>& done, Duration timeout) {
  if (!simulated()) return PollUntil(done, timeout);
  const TimePoint limit = Later(world_->now(), timeout);
  while (!done()) {
    if (!Step(limit)) return done();
  }
  return true;
}

void ClusterDriver::RunFor(Duration duration) {
  RunUntil([] { return false; }, duration);
}

TimePoint ClusterDriver::now() const {
  return simulated() ? world_->now() : std::chrono::steady_clock::now();
}

bool ClusterDriver::PollUntil(const std::function<bool()>& done, Duration timeout) {
  const TimePoint limit = Later(now(), timeout);
  for (int idle_rounds = 0; !done();) {
    if (now() >= limit) return false;
    size_t work = 0;
    for (const Node& node : nodes_) {
      const std::shared_ptr<Loop> loop = node.loop.lock();
      if (loop == nullptr || loop->inherited() || node.process.paused) continue;
      if (node.process.busy_until != TimePoint() && node.process.busy_until > now()) continue;
      work += loop->Poll();
    }
    idle_rounds = work > 0 ? 0 : idle_rounds + 1;
    if (idle_rounds > kIdleRoundsBeforeNap) std::this_thread::sleep_for(kIdleNap);
  }
  return true;
}

void ClusterDriver::Sleep(Node& node, Duration timeout) {
  if (node.process.dead) {
    FL_CHECK(++node.sleeps_while_dead < kMostSleepsWhileDead);
    node.clock_ahead += std::min<Duration>(timeout, std::chrono::hours(1));
    return;
  }
  node.is_held = false;
  node.process.paused = node.resumption.pending();
  node.process.busy_until = {};
  const bool was_in_destructor = in_destructor_;
  if (steps_running_ == 0) {
    const std::shared_ptr<Loop> loop = node.loop.lock();
    in_destructor_ = loop->closed() || loop->closing_handles() > 0;
  }
  Node* outer = std::exchange(innermost_, &node);
  ++node.running;
  const uint64_t turns = node.turns;
  const TimePoint limit = Later(world_->now(), timeout);
  while (node.turns == turns && !node.process.dead && Step(limit)) {
  }
  while (node.resumption.pending() && !node.process.dead) Step(node.resumption.when());
  --node.running;
  innermost_ = outer;
  in_destructor_ = was_in_destructor;
}

}  // namespace fenceline::internal
