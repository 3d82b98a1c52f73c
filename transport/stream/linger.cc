#include "transport/stream/linger.h"

#include <algorithm>

namespace fenceline::internal {

void StreamEnd::OnShutdown() {
  StartLingering();
  GiveUpOpenStreams();
  began_ = last_reachable_ = core().now();
  core().settings().linger > Duration::zero() ? Look() : OnLingerTimeout();
}

void StreamEnd::Look() {
  const Settings& settings = core().settings();
  Duration limit{};
  switch (owed()) {
    case Owed::kNothing: break;
    case Owed::kFailure: limit = settings.drain_timeout; break;
    case Owed::kToAbsentPeer: limit = settings.peer_timeout; break;
    case Owed::kSuccess:
      limit = settings.linger;
      last_reachable_ = core().now();
      break;
  }
  if (core().now() - last_reachable_ >= limit) return OnLingerTimeout();
  timer_.Set(core().After(std::clamp<Duration>(core().now() - began_, settings.drain_timeout / 100,
                                               settings.drain_timeout / 4)));
}

void StreamEnd::OnLingerTimeout() {
  timer_.Cancel();
  StopLingering();
  OnStopped();
}

}  // namespace fenceline::internal
