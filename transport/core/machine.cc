#include "transport/core/machine.h"

#include "transport/core/core.h"

namespace fenceline::internal {

Machine::Machine(Core& core, Consumer* consumer)
    : Counted(core),
      consumer_(consumer),
      linger_timer_(core.timers(), [this] { OnLingerTimeout(); }) {
  core.machines_.PushBack(*this);
}

Machine::~Machine() {
  if (!closed_) core().machines_.Remove(*this);
}

void Machine::Shutdown() {
  if (std::exchange(closed_, true)) return;
  core().machines_.Remove(*this);
  OnShutdown();
}

void Machine::StartLingering() {
  lingering_ = true;
  ++core().lingering_;
  Ref();
  linger_timer_.Set(core().After(core().settings().linger));
}

void Machine::StopLingering() {
  if (!std::exchange(lingering_, false)) return;
  linger_timer_.Cancel();
  --core().lingering_;
  Unref();
}

}  // namespace fenceline::internal
