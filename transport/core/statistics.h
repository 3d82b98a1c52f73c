// What the data path records beyond its counters, in a few instructions each.
#pragma once

#include <fenceline/status.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "transport/base/clock.h"
#include "transport/device.h"

namespace fenceline::internal {

// Bucket N has the times under 2^(N + kFinestBits) ns that no earlier one has.
struct Latencies {
  static constexpr int kFinestBits = 10;

  void Add(Duration time) {
    const auto nanoseconds = static_cast<uint64_t>(std::max(time, Duration::zero()).count());
    ++buckets[std::bit_width(nanoseconds >> kFinestBits)];
    total_ns += static_cast<double>(static_cast<int64_t>(nanoseconds));
  }

  std::array<uint64_t, 64 - kFinestBits> buckets{};
  double total_ns = 0;
};

// Each value from the first failure to `kLast`.
template <auto kLast>
struct ErrorCounts {
  using Class = decltype(kLast);

  void Add(Class error) { ++counts[static_cast<size_t>(std::min(error, kLast))]; }

  std::array<uint64_t, static_cast<size_t>(kLast) + 1> counts{};
};

struct Statistics {
  Latencies rpc_calls;
  Latencies transfer_batches;
  ErrorCounts<WorkError::kOther> operation_errors;
  ErrorCounts<Code::kStale> rpc_errors;
  ErrorCounts<Code::kStale> transfer_errors;
};

}  // namespace fenceline::internal
