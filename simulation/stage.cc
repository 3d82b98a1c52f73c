#include "simulation/stage.h"

#include <algorithm>
#include <thread>

namespace fenceline::internal {

Stage::Stage(uint64_t seed, const SimProfile& profile)
    : cluster_(std::make_shared<SimCluster>(seed, profile)) {
  cluster_->world().set_observer(
      [oracle = oracle_](const MemoryAccess& access) { return oracle->Permits(access); });
}

Result<Engine> Stage::Start(std::string_view machine, const EngineOptions& options,
                            const SimHardware& hardware, const Plan& plan, const Wrap& wrap) {
  Decorators decorators;
  const auto decorate = [&](Parts& parts) {
    decorators = Decorate(parts, plan,
                          [oracle = oracle_, name = std::string(machine)](const std::string& text) {
                            oracle->Report("on " + name + ", " + text);
                          });
    if (wrap) wrap(parts, decorators);
  };
  Result<Engine> engine = Status();
  if (cluster_ != nullptr) {
    engine = cluster_->Start(machine, options, hardware, [&](Parts& parts, const Process& process) {
      decorate(parts);
      oracle_->Watch(process, *decorators.checker, std::string(machine));
    });
  } else {
    Result<Parts> parts = open_real_(options);
    if (!parts.ok()) return parts.status();
    decorate(*parts);
    engine = Assemble(std::move(*parts), options);
  }
  if (engine.ok()) actors_.push_back({.loop = Access::loop(*engine), .decorators = decorators});
  return engine;
}

Stage::Actor* Stage::ActorOf(Engine& engine) {
  const std::shared_ptr<Loop>& loop = Access::loop(engine);
  const auto found = std::find_if(actors_.rbegin(), actors_.rend(),
                                  [&](const Actor& actor) { return actor.loop.lock() == loop; });
  return loop == nullptr || found == actors_.rend() || loop->closed() ? nullptr : &*found;
}

const Decorators* Stage::Find(Engine& engine) {
  const Actor* actor = ActorOf(engine);
  return actor != nullptr ? &actor->decorators : nullptr;
}

void Stage::Inject(Engine& engine, const Line& rule) {
  Find(engine)->injector->Add(rule);
  engine.Wake();
}

void Stage::SetPaused(Engine& engine, bool paused) {
  ActorOf(engine)->paused = paused;
  if (cluster_ != nullptr) paused ? cluster_->Pause(engine) : cluster_->Resume(engine);
}

void Stage::Crash(Engine& engine) {
  cluster_ != nullptr ? cluster_->Crash(engine) : engine.Close();
}

void Stage::SetCut(std::string_view from, std::string_view to, bool cut) {
  if (cluster_ != nullptr) cut ? cluster_->Cut(from, to) : cluster_->Mend(from, to);
}

void Stage::EndFaults() {
  for (Actor& actor : actors_) {
    actor.decorators.injector->Clear();
    actor.paused = false;
  }
  if (cluster_ != nullptr) cluster_->ResumeAll();
}

bool Stage::RunUntil(const std::function<bool()>& done, Duration timeout) {
  if (cluster_ != nullptr) return cluster_->RunUntil(done, timeout);
  for (const TimePoint limit = Later(now(), timeout); !done();) {
    if (now() >= limit) return false;
    size_t work = 0;
    for (const Actor& actor : actors_) {
      const std::shared_ptr<Loop> loop = actor.loop.lock();
      if (loop == nullptr || actor.paused) continue;
      const Loop::Lock lock(*loop);
      work += loop->Poll();
    }
    if (work == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  return true;
}

void Stage::RunFor(Duration duration) {
  if (cluster_ != nullptr) {
    cluster_->RunFor(duration);
  } else {
    RunUntil([] { return false; }, duration);
  }
}

TimePoint Stage::now() const {
  return cluster_ != nullptr ? cluster_->world().now() : std::chrono::steady_clock::now();
}

}  // namespace fenceline::internal
