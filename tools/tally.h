#pragma once

#include <fenceline/status.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace fenceline::tools {

class Histogram {
 public:
  void Add(std::chrono::nanoseconds time, uint64_t count);
  // Within 1% of the true value.
  double PercentileMicroseconds(double fraction) const;

 private:
  // Each power of two of nanoseconds has this many equal buckets.
  static constexpr int kFineBits = 7;

  std::array<uint64_t, 64 << kFineBits> buckets_{};
  uint64_t count_ = 0;
};

// What a bench run has seen. Recording allocates nothing.
class Tally {
 public:
  using Clock = std::chrono::steady_clock;

  void Begin(Clock::duration length);
  void End();
  bool running(Clock::time_point now) const { return now < end_; }
  Clock::duration elapsed() const { return std::min(Clock::now(), end_) - begin_; }

  void Succeeded(Clock::time_point from, Clock::time_point to, size_t payload_bytes,
                 uint64_t count = 1);
  void SucceededUntimed(size_t payload_bytes) {
    ++succeeded;
    bytes += payload_bytes;
  }
  void Failed(const Status& status, uint64_t count = 1);
  void Wrong(std::string_view what);

  double PercentileMicroseconds(double fraction) const {
    return latencies_.PercentileMicroseconds(fraction);
  }
  // From the first failure after a success to the next success. Zero if there was none.
  double MedianRecoveryMicroseconds() const { return recoveries_.PercentileMicroseconds(0.5); }
  Clock::duration LongestGap() const;
  // Operations that began in time may finish after the end, and the rates count that time too.
  double Seconds() const;

  uint64_t started = 0;
  uint64_t succeeded = 0;
  uint64_t failed = 0;
  uint64_t wrong = 0;
  uint64_t bytes = 0;
  std::string first_failure;
  std::string first_wrong;

 private:
  Histogram latencies_;
  Histogram recoveries_;
  std::optional<Clock::time_point> failing_since_;
  Clock::time_point begin_;
  Clock::time_point end_;
  Clock::time_point last_success_;
  Clock::duration longest_gap_{};
};

}  // namespace fenceline::tools
