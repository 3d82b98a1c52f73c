#pragma once

#include <string>
#include <vector>

#include "transport/base/clock.h"
#include "transport/control/address.h"

namespace fenceline::internal {

// Connects to the first of a host's addresses that answers. As in RFC 8305 the families take turns,
// and an address that is silent holds the next up only for a moment.
class Connector {
 public:
  // Its sockets join `epoll` under `key`.
  Connector(std::vector<SocketAddress> addresses, int epoll, uint64_t key);

  // Call it after an event for `key`, and at next_try(). The socket is empty until one is
  // connected.
  Result<Descriptor> Advance(TimePoint now);
  TimePoint next_try() const { return untried_.empty() ? kNever : next_try_; }
  // The address that it has tried last, or is connected to.
  const std::string& address() const { return address_; }

 private:
  struct Attempt {
    Descriptor socket;
    std::string address;
  };

  void TryNext(TimePoint now);
  void NoteFailure(const std::string& address, int error);

  std::vector<SocketAddress> untried_;  // Last first.
  const int epoll_;
  const uint64_t key_;
  std::vector<Attempt> attempts_;
  TimePoint next_try_;
  std::string address_;
  Status failure_;
};

}  // namespace fenceline::internal
