// Decides whether a loop that has found no work looks again at once.
//
// Where processors are short, a spin holds up the very thread that it waits for. So it offers its
// processor now and then, and at every look once somebody has taken that. If work still comes only
// soon after the spin has given up, twice as many of the next waits go without one, and each spin
// that finds its work halves that again.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "transport/base/clock.h"

namespace fenceline::internal {

class Spinner {
 public:
  enum class Step : uint8_t { kSpin, kYield, kSleep };

  // `limit` is EngineOptions::spin.
  explicit Spinner(Duration limit) : limit_(limit) {}

  bool polls_for_long() const { return limit_ > kLongestSpin; }

  // Starts a wait, and forgets one that was left.
  void Begin(TimePoint now) {
    idle_since_ = now;
    next_offer_ = is_crowded_ ? now : now + kOfferInterval;
    phase_ = Phase::kFresh;
  }
  void OnWork(TimePoint now) {
    if (phase_ == Phase::kSpinning) {
      penalty_ /= 2;
    } else if (phase_ == Phase::kGivenUp && now - idle_since_ < kSoon) {
      skips_ = penalty_ = std::min(2 * penalty_ + 1, kMostSkips);
    }
    Begin(now);
  }
  Step OnNoWork(TimePoint now) {
    if (phase_ == Phase::kFresh) {
      phase_ = skips_ > 0 ? Phase::kSkipped : Phase::kSpinning;
      skips_ -= skips_ > 0 ? 1 : 0;
    }
    const Duration idle = now - idle_since_;
    if (phase_ == Phase::kSpinning) {
      if (idle < std::min(limit_, kLongestSpin)) {
        return now >= next_offer_ && now >= no_offer_until_ ? Step::kYield : Step::kSpin;
      }
      phase_ = Phase::kGivenUp;
    }
    return polls_for_long() && idle < limit_ ? Step::kYield : Step::kSleep;
  }
  void OnYielded(TimePoint from, TimePoint to) {
    // A thread that keeps the processor gives it back sooner to one that has slept.
    if (to - from > kSoon) no_offer_until_ = to + kPauseInOffers;
    is_crowded_ = to - from > kLongestEmptyYield;
    next_offer_ = is_crowded_ ? to : to + kOfferInterval;
  }

 private:
  enum class Phase : uint8_t { kFresh, kSpinning, kGivenUp, kSkipped };

  // A loop that is to poll for longer offers its processor to others between looks.
  static constexpr Duration kLongestSpin = std::chrono::microseconds(50);
  static constexpr Duration kSoon = std::chrono::milliseconds(1);
  // Longer than a round trip over loopback, which is then not delayed.
  static constexpr Duration kOfferInterval = std::chrono::microseconds(15);
  static constexpr Duration kLongestEmptyYield = std::chrono::microseconds(2);
  static constexpr Duration kPauseInOffers = std::chrono::milliseconds(250);
  // So that spins in vain stay out of the 99th percentile.
  static constexpr uint32_t kMostSkips = 255;

  const Duration limit_;
  TimePoint idle_since_;
  TimePoint next_offer_;
  TimePoint no_offer_until_;
  bool is_crowded_ = false;
  Phase phase_ = Phase::kFresh;
  uint32_t penalty_ = 0;
  uint32_t skips_ = 0;
};

}  // namespace fenceline::internal
