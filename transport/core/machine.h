#pragma once

#include <cstddef>

#include "transport/core/counted.h"
#include "transport/core/output.h"
#include "transport/core/timers.h"

namespace fenceline::internal {

class Oldest;
class Region;

// One end of a transport: a client, a server, an agent, a connection.
//
// Calls, lane events and timers go in, with the time in Core::now(). Work goes to its lanes, and
// news to its consumer. It takes no lock, reads no clock and calls no user code. Nor is it
// re-entered: a lane that it breaks says so after it has returned. Only Lease::OnReturned() may
// come from within its own call, and that only takes note.
class Machine : public Counted, public ListNode<Machine> {
 public:
  // Ends its work. The engine does this to every machine when it closes.
  void Shutdown();
  bool closed() const { return closed_; }
  bool lingering() const { return lingering_; }
  // Whether it holds any memory of the user's.
  bool has_leases() const { return leases_ > 0; }
  Consumer* consumer() const { return consumer_; }

  // A region that it has asked about is registered, or has failed.
  virtual void OnRegistered(const Region& /*region*/) {}
  // Shows it the operations that are not yet answered.
  virtual void ShowUnfinished(Oldest& /*oldest*/) const {}

 protected:
  Machine(Core& core, Consumer* consumer);
  ~Machine() override;

  virtual void OnShutdown() = 0;

  // It goes on delivering what it had accepted, although its handle may be gone, and an engine that
  // closes waits for that. After EngineOptions::linger it must stop.
  void StartLingering();
  void StopLingering();
  virtual void OnLingerTimeout() {}

 private:
  friend class Lease;

  Consumer* const consumer_;
  size_t leases_ = 0;
  bool closed_ = false;
  bool lingering_ = false;
  Timer linger_timer_;
};

}  // namespace fenceline::internal
