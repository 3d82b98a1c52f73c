#include <fenceline/metrics.h>

#include <algorithm>

#include "transport/runtime/entry.h"

namespace fenceline {
namespace {

// The last bound is about 69 s.
constexpr size_t kBoundedBuckets = 27;

Histogram Accumulated(const internal::Latencies& latencies) {
  Histogram histogram{.buckets = {}, .total_seconds = latencies.total_ns / 1e9};
  uint64_t count = 0;
  for (size_t i = 0; i < latencies.buckets.size(); ++i) {
    count += latencies.buckets[i];
    if (i >= kBoundedBuckets) continue;
    histogram.buckets.push_back(
        {Duration(int64_t{1} << (i + internal::Latencies::kFinestBits)), count});
  }
  histogram.buckets.push_back({kForever, count});
  return histogram;
}

template <typename Counts>
Metrics::Values ByClass(const Counts& errors) {
  Metrics::Values values;
  for (size_t i = 1; i < errors.counts.size(); ++i) {
    std::string name(ToString(static_cast<typename Counts::Class>(i)));
    std::ranges::replace(name, ' ', '-');
    values[name] = errors.counts[i];
  }
  return values;
}

}  // namespace

Metrics Metrics::Of(const Engine& engine) {
  internal::Loop* loop = internal::Access::loop(engine).get();
  if (loop == nullptr) return {};
  Metrics metrics;
  internal::Statistics statistics;
  {
    const internal::Loop::QuietLock lock(*loop);
    metrics.counters = loop->AllCounters();
    metrics.gauges["operations_in_flight"] = loop->core().operations_in_flight();
    metrics.gauges["epoch"] = Number(loop->core().epoch());
    statistics = loop->core().statistics();
    if (!loop->inherited()) loop->core().AddTo(metrics);
  }
#define FL_MOVE(name) metrics.gauges.insert(metrics.counters.extract(#name));
  FL_GAUGES(FL_MOVE)
#undef FL_MOVE
  const Histogram& calls = metrics.latencies["rpc_call"] = Accumulated(statistics.rpc_calls);
  const Histogram& batches = metrics.latencies["transfer_batch"] =
      Accumulated(statistics.transfer_batches);
  metrics.gauges["rpc_calls_in_flight"] =
      metrics.counters["rpc_calls_started"] - calls.buckets.back().count;
  metrics.gauges["transfer_batches_in_flight"] =
      metrics.counters["transfer_batches_started"] - batches.buckets.back().count;
  metrics.errors = {{"operation", ByClass(statistics.operation_errors)},
                    {"rpc_call", ByClass(statistics.rpc_errors)},
                    {"transfer_batch", ByClass(statistics.transfer_errors)}};
  return metrics;
}

}  // namespace fenceline
