// The abstract sockets by which the processes of a fabric find each other. The kernel frees a name
// and ends the connections when a process ends, so there is no daemon and nothing to clean up.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include <optional>
#include <string_view>

#include "soft/nic/setup/settings.h"
#include "transport/base/descriptor.h"

namespace fenceline::nic {

using internal::Descriptor;

// It has the user and the fabric in it. Each type of socket has names of its own.
class SocketName {
 public:
  // `leaf` has up to 56 bytes.
  SocketName(const Settings& settings, std::string_view leaf);

  // False, with errno set, if they fail.
  bool Bind(const Descriptor& socket) const { return bind(socket.get(), address(), size_) == 0; }
  bool Dial(const Descriptor& socket) const { return connect(socket.get(), address(), size_) == 0; }

 private:
  const sockaddr* address() const { return reinterpret_cast<const sockaddr*>(&name_); }

  sockaddr_un name_{};
  socklen_t size_ = 0;
};

// It never blocks.
Descriptor NewSocket(int type = SOCK_SEQPACKET);
// The process at the other end, if it is this user's. Abstract names have no permissions, so both
// ends must ask.
std::optional<pid_t> PeerOfThisUser(const Descriptor& socket);

}  // namespace fenceline::nic
