#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "transport/device.h"

namespace fenceline::internal {

// Holds device events back, without breaking the two orders that the contract promises: a link's
// completions come before its closing, and no immediate data comes after a revoke.
class EventDelay {
 public:
  // A message is copied if it has to wait. A command's result is not, so give it no `due`.
  void Push(const DeviceEvent& event, TimePoint due = {});
  // Holds the completions and arrivals that are pushed from now on. A fence is never held up.
  void StallUntil(TimePoint until);

  // What is due, in the order that it was pushed. Valid until the next call.
  std::span<const DeviceEvent> Release(TimePoint now);
  bool empty() const { return held_.empty(); }
  TimePoint next() const;

 private:
  struct Held {
    DeviceEvent event;
    TimePoint due;
    std::vector<std::byte> message;
  };

  std::vector<Held> held_;
  std::vector<std::vector<std::byte>> released_;  // The messages of `events_` that were copied.
  std::vector<DeviceEvent> events_;
  TimePoint stalled_until_;
};

}  // namespace fenceline::internal
