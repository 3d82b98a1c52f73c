#include "transport/control/address.h"

#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr size_t kMaxHostBytes = 255;

Status BadAddress(std::string_view text, std::string_view cause) {
  return Failure(Code::kInvalidArgument, "'{}' is not an address: {}; write host:port or [v6]:port",
                 Printable(text, 300), cause);
}

}  // namespace

Result<HostPort> ParseAddress(std::string_view text) {
  const std::string_view trimmed = Trim(text);
  const size_t colon = trimmed.rfind(':');
  if (colon == std::string_view::npos || trimmed.ends_with(']')) {
    return BadAddress(text, "it has no port");
  }
  std::string_view host = trimmed.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    return BadAddress(text, "it has more than one colon outside brackets");
  }
  const auto plain = [](unsigned char c) {
    return c > ' ' && c < 0x7f && c != '[' && c != ']' && c != '/';
  };
  if (host.empty()) return BadAddress(text, "it has no host");
  if (host.size() > kMaxHostBytes || !std::ranges::all_of(host, plain)) {
    return BadAddress(text, "the host is neither a name nor a number");
  }
  const Result<uint64_t> port = ParseCount(trimmed.substr(colon + 1));
  if (!port.ok() || *port > UINT16_MAX) return BadAddress(text, "the port is not from 0 to 65535");
  return HostPort{.host = std::string(host), .port = static_cast<uint16_t>(*port)};
}

std::string SocketAddress::Host() const {
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(get(), size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  std::string_view text = host.data();
  constexpr std::string_view kMapped = "::ffff:";
  if (text.starts_with(kMapped) && text.find('.') != std::string_view::npos) {
    text.remove_prefix(kMapped.size());
  }
  return std::string(text);
}

std::string SocketAddress::ToString() const {
  // The port has the same place in both families.
  const uint16_t port = ntohs(reinterpret_cast<const sockaddr_in*>(&storage)->sin_port);
  const std::string host = Host();
  if (host.find(':') == std::string::npos) return fmt::format("{}:{}", host, port);
  return fmt::format("[{}]:{}", host, port);
}

bool SocketAddress::IsLoopback() const {
  const std::string host = Host();
  return host == "::1" || host.starts_with("127.");
}

Result<std::vector<SocketAddress>> Resolve(const HostPort& address, Lookup lookup) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV | (lookup == Lookup::kNumericOnly ? AI_NUMERICHOST : 0);
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  if (error != 0) {
    return Failure(Code::kUnavailable, "cannot resolve '{}': {}; check the host name", address.host,
                   gai_strerror(error));
  }
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    SocketAddress& next = addresses.emplace_back();
    next.size = entry->ai_addrlen;
    std::memcpy(&next.storage, entry->ai_addr, next.size);
  }
  freeaddrinfo(found);
  return addresses;
}

}  // namespace fenceline::internal
