#include "fault/event_delay.h"

namespace fenceline::internal {

namespace {

bool IsStalled(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  return event.kind == Kind::kCompleted || event.kind == Kind::kReceived ||
         event.kind == Kind::kWritten;
}

}  // namespace

void EventDelay::Push(const DeviceEvent& event, TimePoint due) {
  using Kind = DeviceEvent::Kind;
  if (event.kind == Kind::kLinkClosed || event.kind == Kind::kRevoked) {
    for (Held& held : held_) {
      const bool must_precede = event.kind == Kind::kRevoked ? held.event.kind == Kind::kWritten
                                                             : held.event.link == event.link;
      if (must_precede) held.due = std::min(held.due, due);
    }
  }
  held_.push_back({.event = event,
                   .due = IsStalled(event) ? std::max(due, stalled_until_) : due,
                   .message = {}});
}

void EventDelay::StallUntil(TimePoint until) { stalled_until_ = std::max(stalled_until_, until); }

std::span<const DeviceEvent> EventDelay::Release(TimePoint now) {
  released_.clear();
  events_.clear();
  std::erase_if(held_, [&](Held& held) {
    if (now >= held.due) {
      events_.push_back(held.event);
      if (!held.message.empty()) released_.push_back(std::move(held.message));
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
  for (const Held& held : held_) next = std::min(next, held.due);
  return next;
}

}  // namespace fenceline::internal
