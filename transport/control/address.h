#pragma once

#include <fenceline/status.h>
#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/descriptor.h"

namespace fenceline::internal {

struct HostPort {
  std::string host;
  uint16_t port = 0;
};

// "host:port" or "[v6]:port". docs/deploying.md lists the forms of each part.
Result<HostPort> ParseAddress(std::string_view text);

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  // Numeric. An IPv4 address that is mapped into IPv6 is given as IPv4.
  std::string Host() const;
  std::string ToString() const;
  bool IsLoopback() const;
};

enum class Lookup : bool { kNumericOnly, kMayBlock };

using Addresses = Result<std::vector<SocketAddress>>;
Addresses Resolve(const HostPort& address, Lookup lookup);

// For a control connection of that address's family. If it is empty, errno says why.
Descriptor NewSocket(const SocketAddress& address);

}  // namespace fenceline::internal
