#pragma once

#include <fenceline/status.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "transport/base/clock.h"
#include "transport/base/waits.h"

namespace fenceline::internal {

// The machine under an engine: real, or a node of a simulated cluster.
class Host {
 public:
  virtual ~Host() = default;

  virtual TimePoint Now() = 0;
  virtual uint64_t Random() = 0;
  // -1 if that is not known.
  virtual int NumaNodeOf(void* /*address*/) { return -1; }
  // Virtual time passes only in Sleep(), so spinning would never end.
  virtual bool has_virtual_time() const = 0;

  // Returns when a descriptor is readable, after Wake(), after `timeout`, or early.
  virtual void Sleep(Duration timeout, const Waits& descriptors) = 0;
  // From any thread or a signal handler. A wake that comes before the sleep ends that sleep.
  virtual void Wake() = 0;

  // An exception has left a callback, and has been logged. The loop's lock is held.
  virtual void OnException(std::string_view /*what*/) {}

  // A call is refused because the engine or its object has closed. A simulated host may throw.
  virtual void OnRefusal() {}

  // For users' own loops: forgets earlier wakes, and returns one descriptor that is readable when
  // Sleep() would return. It is the same descriptor each time.
  virtual Result<int> Watch(const Waits& descriptors) = 0;
};

}  // namespace fenceline::internal
