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
  Duration::rep sum = 0;
  if (__builtin_add_overflow(now.time_since_epoch().count(), delay.count(), &sum)) return kNever;
  return TimePoint(Duration(sum));
}

constexpr Duration Until(TimePoint now, TimePoint then) {
  if (then == kNever) return Duration::max();
  return then <= now ? Duration::zero() : then - now;
}

}  // namespace fenceline::internal
