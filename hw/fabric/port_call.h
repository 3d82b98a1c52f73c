// Ties the system calls that a provider makes to the port that it makes them for.
#pragma once

#include <rdma/fi_eq.h>

#include <utility>

#include "hw/fabric/sockets.h"
#include "hw/fabric/spares.h"
#include "hw/own_call.h"

namespace fenceline::internal {

// Around a port's calls into libfabric.
class PortCall {
 public:
  explicit PortCall(Spares& spares, PeerSockets* sockets = nullptr)
      : spares_(spares), sockets_(sockets), outer_(std::exchange(current_, this)) {}
  PortCall(const PortCall&) = delete;
  PortCall& operator=(const PortCall&) = delete;
  ~PortCall() { current_ = outer_; }

  // Once, after Supervise().
  static void Redirect(ImportTable& imports);

  // These two need one under way.

  // The socket of a connected endpoint, or -1.
  static int SocketOf(fid& endpoint);
  // As fi_cq_sread(), but it is interrupted where it would wait.
  static ssize_t ReadAsIfWaiting(fid_cq& queue, void* entries, size_t count);

 private:
  static void RedirectOpening(ImportTable& imports);
  static void RedirectWatching(ImportTable& imports);

  [[gnu::visibility("hidden")]] static inline thread_local PortCall* current_ = nullptr;

  const OwnCall own_;
  Spares& spares_;
  PeerSockets* const sockets_;
  PortCall* const outer_;
  int last_named_ = -1;
  fid_cq* to_interrupt_ = nullptr;
};

}  // namespace fenceline::internal
