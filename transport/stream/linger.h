#pragma once

#include "transport/core/core.h"

namespace fenceline::internal {

// A source or a receiver. After Shutdown() it keeps its lanes while results are under way.
class StreamEnd : public Machine {
 public:
  enum class Owed : uint8_t {
    kNothing,
    kFailure,       // Only its reason would be lost.
    kToAbsentPeer,  // A success, with no lane to carry it. One may be on its way.
    kSuccess,
  };

  bool stopped() const { return closed() && !lingering(); }

 protected:
  StreamEnd(Core& core, Consumer* consumer)
      : Machine(core, consumer), timer_(core.timers(), [this] { Look(); }) {}

  virtual void GiveUpOpenStreams() = 0;
  virtual Owed owed() const = 0;
  // Nothing is owed, or it has waited for long enough.
  virtual void OnStopped() = 0;

 private:
  void OnShutdown() final;
  void OnLingerTimeout() final;
  void Look();

  TimePoint began_;
  TimePoint last_reachable_;  // When a success was last owed to a peer that had a lane.
  Timer timer_;
};

}  // namespace fenceline::internal
