#include "transport/control/address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <clocale>
#include <cstring>
#include <optional>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr size_t kMaxHostBytes = 255;

Status BadAddress(std::string_view text, std::string_view cause) {
  return Failure(Code::kInvalidArgument, "'{}' is not an address: {}; write host:port or [v6]:port",
                 Printable(text, 300), cause);
}

// In a URL the per cent sign of a zone is itself escaped.
std::string WithPlainZone(std::string_view host) {
  std::string plain(host);
  const size_t zone = plain.find("%25");
  if (zone != std::string::npos && zone + 3 < plain.size()) plain.erase(zone + 1, 2);
  return plain;
}

// A number, or a name from /etc/services.
std::optional<uint16_t> ParsePort(std::string_view text) {
  if (const Result<uint64_t> port = ParseCount(text); port.ok()) {
    return *port <= UINT16_MAX ? std::optional<uint16_t>(*port) : std::nullopt;
  }
  servent entry{};
  servent* found = nullptr;
  std::array<char, 1024> room{};
  getservbyname_r(std::string(text).c_str(), "tcp", &entry, room.data(), room.size(), &found);
  if (found == nullptr || text.find('\0') != std::string_view::npos) return std::nullopt;
  return ntohs(static_cast<uint16_t>(found->s_port));
}

// RFC 6761: these are loopback, whatever a resolver would say.
bool IsLocalhost(std::string_view host) {
  std::string name = "." + Lowercase(host);
  if (name.ends_with('.')) name.pop_back();
  return name.ends_with(".localhost");
}

// A name beyond ASCII is UTF-8 here, whatever the application's locale is.
int LookUp(const std::string& host, const std::string& port, addrinfo hints, addrinfo*& found) {
  if (std::ranges::all_of(host, [](unsigned char c) { return c < 0x80; })) {
    return getaddrinfo(host.c_str(), port.c_str(), &hints, &found);
  }
  hints.ai_flags |= AI_IDN;
  const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);  // NOLINT(*-misplaced-const)
  const locale_t before = uselocale(utf8);                             // NOLINT(*-misplaced-const)
  const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found);
  uselocale(before);
  if (utf8 != nullptr) freelocale(utf8);
  return error;
}

}  // namespace

Result<HostPort> ParseAddress(std::string_view text) {
  const std::string_view trimmed = Trim(text);
  if (trimmed.find("://") != std::string_view::npos) return BadAddress(text, "it is a URL");
  if (trimmed.starts_with('[') && trimmed.find(']') == std::string_view::npos) {
    return BadAddress(text, "its bracket is not closed");
  }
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
    return c > ' ' && c != 0x7f && c != '[' && c != ']' && c != '/';
  };
  if (host.empty()) return BadAddress(text, "it has no host");
  if (host.size() > kMaxHostBytes || !std::ranges::all_of(host, plain)) {
    return BadAddress(text, "the host is neither a name nor a number");
  }
  const std::optional<uint16_t> port = ParsePort(trimmed.substr(colon + 1));
  if (!port) return BadAddress(text, "the port is not from 0 to 65535, nor a service's name");
  return HostPort{.host = WithPlainZone(host), .port = *port};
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

Addresses Resolve(const HostPort& address, Lookup lookup) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV | (lookup == Lookup::kNumericOnly ? AI_NUMERICHOST : 0);
  std::vector<std::string> hosts{address.host};
  if (IsLocalhost(address.host)) hosts = {"127.0.0.1", "::1"};
  std::vector<SocketAddress> addresses;
  for (const std::string& host : hosts) {
    addrinfo* found = nullptr;
    if (const int error = LookUp(host, std::to_string(address.port), hints, found); error != 0) {
      const std::string what = fmt::format("cannot look up '{}'", Printable(host));
      if (error == EAI_SYSTEM) return SystemFailure(what, errno);
      return Failure(Code::kUnavailable, "{}: {}; check the {}", what, gai_strerror(error),
                     error == EAI_AGAIN ? "resolver" : "host name");
    }
    for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
      SocketAddress& next = addresses.emplace_back();
      next.size = entry->ai_addrlen;
      std::memcpy(&next.storage, entry->ai_addr, next.size);
    }
    freeaddrinfo(found);
  }
  return addresses;
}

Descriptor NewSocket(const SocketAddress& address) {
  const int family = address.storage.ss_family;
  Descriptor fd = Descriptor::Uninherited(
      [&] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!fd) return fd;
  // Accepted sockets inherit these. Reuse lets a restarted server bind its old address at once.
  const int on = 1;
  const int off = 0;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  // On a link that our own data fills, a few lost heartbeats must not add up to the peer timeout.
  setsockopt(fd.get(), IPPROTO_TCP, TCP_THIN_LINEAR_TIMEOUTS, &on, sizeof on);
  if (family == AF_INET6) setsockopt(fd.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  return fd;
}

}  // namespace fenceline::internal
