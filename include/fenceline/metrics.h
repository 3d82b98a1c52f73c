// What an engine has done, as a snapshot and as text for Prometheus. docs/metrics.md has the
// names.
#pragma once

#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

namespace fenceline {

struct Histogram {
  struct Bucket {
    Duration up_to{};    // The last one's is kForever.
    uint64_t count = 0;  // With those of the buckets before it.
  };
  std::vector<Bucket> buckets;
  double total_seconds = 0;
};

// Of the lanes to one peer, or on one rail.
struct TrafficMetrics {
  // Payload, whichever side has posted the work. What is sent again may count again.
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
  uint64_t errors = 0;    // Lanes that failed, or did not open.
  uint64_t rebuilds = 0;  // On the side that dials.
  Duration quarantine{};  // Summed over lanes, with those that are in it now.
  uint64_t lanes_ready = 0;
  bool is_down = false;  // A peer that we dial is kDown or kRefused.
};

struct Metrics {
  // Of one moment. It holds the engine's lock for a time that grows with its lanes.
  static Metrics Of(const Engine& engine);

  using Values = std::map<std::string, uint64_t>;
  Values counters;
  Values gauges;
  // By what failed, and then by the class of the error.
  std::map<std::string, Values> errors;
  std::map<std::string, Histogram> latencies;
  // Yours to set, in UTF-8. They go on every line, and tell several engines apart.
  std::map<std::string, std::string> labels;
  // By address. Beyond EngineOptions::max_peer_metrics, the one that has been gone for longest is
  // forgotten, and if none is gone the rest share "other".
  std::map<std::string, TrafficMetrics> peers;
  std::vector<TrafficMetrics> rails;  // In the order of Engine::device().
};

// In the text format, version 0.0.4. It fails for a label's name that Prometheus would not take, or
// that is used here ("le", "of" and "class"), and for two engines with the same labels.
Result<std::string> ToPrometheus(std::span<const Metrics> engines);
inline Result<std::string> ToPrometheus(const Metrics& engine) {
  return ToPrometheus({&engine, 1});
}

}  // namespace fenceline
