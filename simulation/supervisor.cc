#include "simulation/supervisor.h"

#include <algorithm>
#include <utility>

#include "simulation/simulation.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr Duration kFirstPauseAfterExit = std::chrono::milliseconds(1);
constexpr Duration kLongestPauseAfterExit = std::chrono::seconds(1);

bool MayPass(Code code) {
  return code != Code::kOk && code != Code::kInvalidArgument && code != Code::kUnsupported;
}

}  // namespace

Supervisor::Supervisor(Simulation& simulation, SimMachine& machine, Start start,
                       EngineOptions options, const SimHardware& hardware)
    : simulation_(simulation),
      machine_(machine),
      start_(std::make_shared<Start>(std::move(start))),
      options_(std::move(options)),
      hardware_(hardware),
      restart_(simulation.driver().timers(), [this] { Restart(); }),
      pause_after_exit_(kFirstPauseAfterExit) {}

Status Supervisor::Begin() {
  restart_.Cancel();
  if (is_retired() || is_running()) return {};
  const bool is_first = machine_.nodes.empty();
  Result<Engine> engine = simulation_.StartEngine(machine_, options_, hardware_);
  if (!engine.ok()) return engine.status();
  if (!is_first) {
    simulation_.Note(machine_.number, Trace::Sort::kStep, 0, {},
                     [] { return std::string("starts again, as a new process"); });
  }
  Life& life = lives_.emplace_back(*this);
  living_ = &life;
  last_exit_.clear();
  life.process.engine_ = std::move(*engine);
  life.process.storage_ = storage_;
  life.node = machine_.nodes.back();
  life.node->unwinds_when_dead = true;
  try {
    const ClusterDriver::RunningAs running(simulation_.driver(), *life.node);
    const std::shared_ptr<Start> start = start_;
    life.object = (*start)(life.process);
  } catch (const Error& error) {
    life.process.Exit({error.code(), error.what()});
  } catch (...) {
    if (!life.process.crashed_) {
      simulation_.Fail(fmt::format("the start of {} {}", machine_.name,
                                   DescribeException(std::current_exception())));
      Kill();
    }
  }
  Reap();
  return {};
}

std::shared_ptr<void> Supervisor::Pin() const {
  size_t& running = living_->node->running;
  ++running;
  return {object(), [&running](void* /*object*/) { --running; }};
}

void Supervisor::Restart() {
  if (const Status status = Begin(); !status.ok()) simulation_.Fail(status.message());
}

void Supervisor::Crash(Duration downtime) {
  // A second crash does not bring back one that the test has put down.
  if (is_running() || downtime == kForever) AwaitStart(downtime);
  if (!is_running()) return;
  simulation_.NoteTrouble(machine_, downtime == kForever ? Duration() : downtime,
                          [] { return std::string("crashes"); });
  Kill();
  Reap();
}

void Supervisor::Exit(const Status& why) {
  last_exit_ = Printable(why.message());
  if (MayPass(why.code()) && simulation_.has_had_trouble()) {
    simulation_.NoteTrouble(machine_, {}, [&] { return "exits: " + last_exit_; });
    AwaitStart(pause_after_exit_);
    pause_after_exit_ = std::min(pause_after_exit_ * 2, kLongestPauseAfterExit);
  } else {
    simulation_.Fail(
        fmt::format("{} exits, and no fault explains it: {}", machine_.name, last_exit_));
  }
  // Its own code is calling.
  Kill();
  simulation_.ReapLater();
}

void Supervisor::AwaitStart(Duration downtime) {
  restart_.Set(Later(simulation_.driver().now(), downtime));
}

void Supervisor::Stop() {
  restart_.Cancel();
  if (!is_running()) return;
  simulation_.NoteTrouble(machine_, {}, [] { return std::string("shuts down"); });
  Life& life = *living_;
  if (life.node->running > 0) {
    simulation_.Fail(fmt::format(
        "Stop() would destroy {} while its code is running; call it from the test", machine_.name));
    return;
  }
  living_ = nullptr;
  simulation_.node_faults().RememberEpoch(machine_);
  AllowItsMemory(life);
  simulation_.driver().Resume(*life.node);
  {
    const ClusterDriver::RunningAs running(simulation_.driver(), *life.node);
    life.object.reset();
    ClusterDriver::Close(*life.node);
  }
  Reap();
}

void Supervisor::Retire() {
  const std::shared_ptr<Start> last = std::move(start_);
  restart_.Cancel();
  if (is_running()) Kill();
  Reap();
}

bool Supervisor::Hurry() {
  pause_after_exit_ = kFirstPauseAfterExit;
  if (restart_.pending()) AwaitStart({});
  return restart_.pending();
}

// The engine closes first, so that its last callbacks find the object whole.
void Supervisor::Kill() {
  Life& life = *std::exchange(living_, nullptr);
  life.process.crashed_ = true;
  storage_ = std::make_shared<sim::Storage>(*storage_);
  simulation_.node_faults().RememberEpoch(machine_);
  AllowItsMemory(life);
  const ClusterDriver::RunningAs running(simulation_.driver(), *life.node);
  simulation_.driver().Crash(*life.node);
  ClusterDriver::Close(*life.node);
}

// Others will get those addresses.
void Supervisor::AllowItsMemory(const Life& life) {
  const std::shared_ptr<Loop> loop = life.node->loop.lock();
  if (loop != nullptr && !loop->closed()) {
    simulation_.driver().oracle().AllowRegistered(life.node->process);
  }
}

void Supervisor::Reap() {
  std::list<Life> dead;
  for (auto next = lives_.begin(); next != lives_.end();) {
    const auto life = next++;
    if (&*life == living_) continue;
    if (life->node->running > 0) {
      simulation_.ReapLater();
      continue;
    }
    dead.splice(dead.end(), lives_, life);
  }
  while (!dead.empty()) {
    // A destructor cannot be unwound.
    dead.front().node->unwinds_when_dead = false;
    const ClusterDriver::RunningAs running(simulation_.driver(), *dead.front().node);
    dead.pop_front();
  }
}

Status Supervisor::WhyDown() const {
  return Failure(Code::kUnavailable, "{} is down{}{}; ask up() first", machine_.name,
                 last_exit_.empty() ? "" : ", after this: ", last_exit_);
}

void Supervisor::Note(std::string_view text) { simulation_.NoteText(machine_.number, text); }

}  // namespace fenceline::internal
