#include "fault/event_delay.h"

namespace fenceline::internal {

void EventDelay::Push(const DeviceEvent& event, TimePoint due) {
  using Kind = DeviceEvent::Kind;
  if (event.kind == Kind::kLinkClosed || event.kind == Kind::kRevoked) {
    for (Held& held : held_) {
      const bool must_precede = event.kind == Kind::kRevoked ? held.event.kind == Kind::kWritten
                                                             : held.event.link == event.link;
      if (must_precede) held.due = std::min(held.due, due);
    }
  }
  held_.push_back({.event = event, .due = due, .message = {}});
}

std::span<const DeviceEvent> EventDelay::Release(TimePoint now) {
  released_.clear();
  events_.clear();
  std::erase_if(held_, [&](Held& held) {
    if (now >= std::max(held.due, stalled_until_)) {
      events_.push_back(held.event);
      released_.push_back(std::move(held));
      return true;
    }
    if (held.message.empty()) {
      held.message.assign(held.event.message.begin(), held.event.message.end());
      held.event.message = held.message;
    }
    return false;
  });
  return events_;
}

TimePoint EventDelay::next() const {
  TimePoint next = kNever;
  for (const Held& held : held_) next = std::min(next, std::max(held.due, stalled_until_));
  return next;
}

}  // namespace fenceline::internal
