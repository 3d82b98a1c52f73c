#pragma once

#include <fenceline/engine.h>

#include <memory>

namespace fenceline {

// A thread that drives an engine's loop, and so runs its callbacks, until the runner is destroyed
// or the engine closes. It spins for up to EngineOptions::spin, then sleeps. It blocks all signals
// that can be sent to a process, so yours stay on your threads.
//
// An engine of a sim::Cluster needs no runner: the cluster drives it. With one, its callbacks also
// go on during a registration that takes time.
class Runner {
 public:
  explicit Runner(Engine& engine);
  Runner(Runner&& other) noexcept;
  Runner& operator=(Runner&& other) noexcept;
  ~Runner();

 private:
  class Thread;
  std::unique_ptr<Thread> thread_;
};

}  // namespace fenceline
