#include "transport/stream/linger.h"

#include <algorithm>

namespace fenceline::internal {

Linger::Linger(Loop& loop, std::function<Owed()> owed, std::function<void()> stop)
    : loop_(loop),
      owed_(std::move(owed)),
      stop_(std::move(stop)),
      timer_(loop.core().timers(), [this] { Look(); }) {}

void Linger::Start() {
  started_ = true;
  began_ = last_reachable_ = loop_.Tick();
  ++loop_.lingering();
  Look();
}

void Linger::Look() {
  const Settings& settings = loop_.core().settings();
  const TimePoint now = loop_.core().now();
  Duration limit{};
  switch (owed_()) {
    case Owed::kNothing: break;
    case Owed::kFailure: limit = settings.drain_timeout; break;
    case Owed::kToAbsentPeer: limit = settings.peer_timeout; break;
    case Owed::kSuccess:
      limit = settings.linger;
      last_reachable_ = now;
      break;
  }
  if (const Duration waited = now - began_;
      waited < settings.linger && now - last_reachable_ < limit) {
    timer_.Set(Later(now, std::clamp<Duration>(waited, settings.drain_timeout / 100,
                                               settings.drain_timeout / 4)));
    return;
  }
  stopped_ = true;
  --loop_.lingering();
  stop_();
}

}  // namespace fenceline::internal
