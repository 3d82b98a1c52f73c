#pragma once

#include <functional>

#include "transport/runtime/loop.h"

namespace fenceline::internal {

// The last moments of a source or a receiver, which keeps its lanes while results are under way. An
// engine that closes waits for that.
class Linger {
 public:
  enum class Owed : uint8_t {
    kNothing,
    kFailure,       // Only its reason would be lost.
    kToAbsentPeer,  // A success, with no lane to carry it. One may be on its way.
    kSuccess,
  };

  Linger(Loop& loop, std::function<Owed()> owed, std::function<void()> stop);

  // Calls `stop` when nothing is owed, or it has waited for long enough. That may be at once.
  void Start();
  bool started() const { return started_; }
  bool stopped() const { return stopped_; }

 private:
  void Look();

  Loop& loop_;
  const std::function<Owed()> owed_;
  const std::function<void()> stop_;
  bool started_ = false;
  bool stopped_ = false;
  TimePoint began_;
  TimePoint last_reachable_;  // When a success was last owed to a peer that had a lane.
  Timer timer_;
};

}  // namespace fenceline::internal
