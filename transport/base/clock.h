#pragma once

#include <chrono>

namespace fenceline::internal {

using Duration = std::chrono::nanoseconds;
// Real or virtual. Protocol code is handed it and never reads a clock.
using TimePoint = std::chrono::time_point<std::chrono::steady_clock, Duration>;

inline constexpr TimePoint kNever = TimePoint::max();

// Saturates, so that Duration::max() means "never".
constexpr TimePoint Later(TimePoint now, Duration delay) {
  if (delay <= Duration::zero()) return now;
  return delay >= kNever - now ? kNever : now + delay;
}

constexpr Duration Until(TimePoint now, TimePoint then) {
  if (then == kNever) return Duration::max();
  return then <= now ? Duration::zero() : then - now;
}

}  // namespace fenceline::internal
