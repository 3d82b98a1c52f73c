#pragma once

#include <cstdint>

namespace fenceline::internal {

// docs/metrics.md explains each; a test keeps the two lists equal.
#define FL_COUNTERS(X)               \
  X(peers_lost)                      \
  X(peers_back)                      \
  X(handshakes_refused)              \
  X(control_frames_bad)              \
  X(control_frames_stale)            \
  X(lanes_broken)                    \
  X(lanes_displaced)                 \
  X(lanes_given_up)                  \
  X(lanes_retired)                   \
  X(lanes_rebuilt)                   \
  X(lane_opens_stale)                \
  X(keys_rotated)                    \
  X(fences_by_drain)                 \
  X(fences_by_device)                \
  X(stale_incarnation)               \
  X(stale_epoch)                     \
  X(stale_generation)                \
  X(messages_bad)                    \
  X(messages_repeated)               \
  X(operations_posted)               \
  X(operations_failed)               \
  X(notices_dropped)                 \
  X(rpc_calls_started)               \
  X(rpc_calls_ran)                   \
  X(rpc_calls_not_run)               \
  X(rpc_calls_unknown)               \
  X(rpc_calls_busy)                  \
  X(rpc_calls_handed_over)           \
  X(rpc_sent_bytes)                  \
  X(rpc_received_bytes)              \
  X(rpc_responses_late)              \
  X(rpc_requests_served)             \
  X(rpc_requests_dropped)            \
  X(rpc_responses_refused)           \
  X(rpc_stale_sequence)              \
  X(transfer_batches_started)        \
  X(transfer_batches_failed)         \
  X(transfer_written_bytes)          \
  X(transfer_read_bytes)             \
  X(transfer_target_written_bytes)   \
  X(transfer_target_read_bytes)      \
  X(transfer_target_bindings)        \
  X(transfer_target_notifications)   \
  X(transfer_slices_retried)         \
  X(transfer_stale_refused)          \
  X(transfer_take_backs_fenced)      \
  X(transfer_notifications_repeated) \
  X(transfer_peers_evicted)          \
  X(messaging_sent_bytes)            \
  X(messaging_received_bytes)        \
  X(messaging_gaps)                  \
  X(messaging_dropped)               \
  X(stream_sent_bytes)               \
  X(stream_received_bytes)           \
  X(stream_chunks_pulled)            \
  X(stream_chunks_bad)               \
  X(stream_chunks_repeated)          \
  FL_GAUGES(X)

#define FL_GAUGES(X)   \
  X(peers_connected)   \
  X(lanes_open)        \
  X(registered_bytes)  \
  X(quarantined_bytes) \
  X(transfer_exposures)

struct Counters {
#define FL_DECLARE(name) uint64_t name = 0;
  FL_COUNTERS(FL_DECLARE)
#undef FL_DECLARE

  Counters& operator+=(const Counters& other) {
#define FL_ADD(name) name += other.name;
    FL_COUNTERS(FL_ADD)
#undef FL_ADD
    return *this;
  }

  template <typename Visit>
  void ForEach(Visit visit) const {
#define FL_VISIT(name) visit(#name, name);
    FL_COUNTERS(FL_VISIT)
#undef FL_VISIT
  }
};

}  // namespace fenceline::internal
