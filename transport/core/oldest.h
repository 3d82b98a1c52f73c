#pragma once

#include <fenceline/state.h>

#include <optional>
#include <string>
#include <string_view>

#include "transport/base/clock.h"

namespace fenceline::internal {

// Finds the oldest unfinished operation among those that it is shown.
class Oldest {
 public:
  explicit Oldest(TimePoint now) : now_(now) {}

  // `waiting_for` returns its text, and is asked only if it is the oldest so far.
  template <typename WaitingFor>
  void Consider(TimePoint since, std::string_view kind, std::string_view peer,
                const WaitingFor& waiting_for) {
    const Duration age = Until(since, now_);
    if (found_ && age <= found_->age) return;
    found_ = {std::string(kind), std::string(peer), age, std::string(waiting_for())};
  }

  TimePoint now() const { return now_; }
  const std::optional<EngineState::Operation>& found() const { return found_; }

 private:
  const TimePoint now_;
  std::optional<EngineState::Operation> found_;
};

// For work that has no lane.
inline std::string ALane(const Status& outage) {
  return "a lane: " + (outage.ok() ? "one is being opened" : outage.message());
}

}  // namespace fenceline::internal
