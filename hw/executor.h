// Where the slow steps of a device's commands run, so that the loop does not wait for them.
#pragma once

#include <fenceline/callback.h>
#include <fenceline/status.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include "transport/base/clock.h"
#include "transport/base/waits.h"

namespace fenceline::internal {

// What a job waits for. One of one kind never holds up one of another.
struct JobCost {
  enum class Kind : uint8_t {
    kCommand,  // The kernel and the NIC's firmware.
    kFence,    // The same, while memory is in quarantine.
    kLookUp,   // A peer, for seconds if it is gone.
  };

  Kind kind = Kind::kCommand;
  size_t pinned_bytes = 0;  // Or unpinned.
};

inline constexpr JobCost kCommandJob{};
inline constexpr JobCost kFenceJob{.kind = JobCost::Kind::kFence};
inline constexpr JobCost kLookUpJob{.kind = JobCost::Kind::kLookUp};
constexpr JobCost PinningJob(size_t bytes) { return {.pinned_bytes = bytes}; }

struct Job {
  JobCost cost;
  // May run on another thread, beside the loop and other jobs.
  Callback<void()> work;
  // Follows on the loop, where both are then destroyed. It may start jobs.
  Callback<void()> then;
};

// Only the thread that calls the device calls it. Jobs end in any order.
class Executor {
 public:
  virtual ~Executor() = default;

  // A job that takes no time may end in this call.
  virtual void Start(Job job) = 0;
  // Ends the jobs whose work is done.
  virtual void Poll(TimePoint now) = 0;
  // As Device::Arm().
  virtual Duration Arm(TimePoint now, Waits& descriptors) = 0;
  // Ends every job, however long that takes. Call it before destroying the executor.
  virtual void Finish() = 0;
};

// For a real NIC. It has threads only while there are jobs.
Result<std::unique_ptr<Executor>> MakeThreadedExecutor();

}  // namespace fenceline::internal
