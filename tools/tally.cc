#include "tools/tally.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace fenceline::tools {

void Tally::Begin(Clock::duration length) {
  begin_ = last_success_ = Clock::now();
  end_ = begin_ + length;
}

void Tally::End() { end_ = std::min(end_, Clock::now()); }

void Tally::Succeeded(Clock::time_point from, Clock::time_point to, size_t payload_bytes,
                      uint64_t count) {
  succeeded += count;
  bytes += payload_bytes * count;
  longest_gap_ = std::max(longest_gap_, to - last_success_);
  last_success_ = to;
  latencies_.Add(to - from, count);
  if (failing_since_) recoveries_.Add(std::max(to - *failing_since_, {}), 1);
  failing_since_.reset();
}

void Histogram::Add(std::chrono::nanoseconds time, uint64_t count) {
  count_ += count;
  const auto nanoseconds = static_cast<uint64_t>(time.count());
  const int shift = std::max(0, static_cast<int>(std::bit_width(nanoseconds)) - kFineBits - 1);
  buckets_[(static_cast<uint64_t>(shift) << kFineBits) + (nanoseconds >> shift)] += count;
}

void Tally::Failed(const Status& status, uint64_t count) {
  if (failed == 0) first_failure = status.message();
  failed += count;
  if (!failing_since_) failing_since_ = Clock::now();
}

void Tally::Wrong(std::string_view what) {
  if (wrong++ == 0) first_wrong = what;
}

double Histogram::PercentileMicroseconds(double fraction) const {
  const double rank = std::ceil(fraction * static_cast<double>(count_));
  uint64_t seen = 0;
  for (size_t bucket = 0; bucket < buckets_.size() && count_ > 0; ++bucket) {
    seen += buckets_[bucket];
    if (static_cast<double>(seen) < rank) continue;
    const size_t shift = std::max<size_t>(bucket >> kFineBits, 1) - 1;
    const uint64_t low = (bucket - (shift << kFineBits)) << shift;
    const uint64_t middle = low + ((uint64_t{1} << shift) >> 1);
    return static_cast<double>(middle) / 1e3;
  }
  return 0;
}

Tally::Clock::duration Tally::LongestGap() const {
  return std::max(longest_gap_, end_ - last_success_);
}

double Tally::Seconds() const {
  return std::chrono::duration<double>(std::max(end_, last_success_) - begin_).count();
}

}  // namespace fenceline::tools
