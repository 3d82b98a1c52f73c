#include "soft/nic/cm/ports.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/select.h>

#include <algorithm>

#include "soft/nic/log.h"
#include "transport/base/random.h"

namespace fenceline::nic {
namespace {

// Linux's default range.
constexpr uint16_t kFirstEphemeralPort = 32768;
constexpr uint16_t kEphemeralPorts = 28232;

std::string WildcardFor(const Address& address) { return address.is_ipv4() ? "0.0.0.0" : "::"; }

}  // namespace

Descriptor OutOfTheWay(Descriptor descriptor) {
  constexpr int kHarmless = FD_SETSIZE / 4;
  rlimit limit{};
  if (descriptor.get() < kHarmless || getrlimit(RLIMIT_NOFILE, &limit) != 0) return descriptor;
  if (std::exchange(limit.rlim_cur, limit.rlim_max) < limit.rlim_max)
    setrlimit(RLIMIT_NOFILE, &limit);
  Descriptor moved(fcntl(descriptor.get(), F_DUPFD_CLOEXEC, FD_SETSIZE));
  return moved ? std::move(moved) : std::move(descriptor);
}

SocketName Port::NameOf(const std::string& host, uint16_t port) const {
  return {settings_, fmt::format("cm{:x}/{}/{}", space_, port, host)};
}

std::vector<std::string> Port::HostsOf(const Address& address) const {
  if (address.Host() == "::" && !is_of_one_family) return {"::", "0.0.0.0"};
  return {address.Host()};
}

// A wildcard and an address have different names, so each must look for the other.
bool Port::HasRival(const Address& address) const {
  const Descriptor probe = NewSocket(SOCK_DGRAM);
  const auto is_claimed = [&](const std::string& host) {
    return NameOf(host, address.port()).Dial(probe);
  };
  const std::vector<std::string> hosts = HostsOf(address);
  if (claims_.empty() && std::ranges::any_of(hosts, is_claimed)) return true;
  if (!address.is_wildcard()) return is_claimed(WildcardFor(address));
  return std::ranges::any_of(LocalAddresses(), [&](const Address& local) {
    return std::ranges::count(hosts, WildcardFor(local)) > 0 && is_claimed(local.Host());
  });
}

// Of two that race, at least one sees the other, because each claims before it looks.
int Port::Claim(const Address& address) {
  int error = 0;
  for (const std::string& host : HostsOf(address)) {
    const Descriptor& claim = claims_.emplace_back(OutOfTheWay(NewSocket(SOCK_DGRAM)));
    if (!claim || !NameOf(host, address.port()).Bind(claim)) error = errno;
  }
  if (error == 0 && HasRival(address)) error = EADDRINUSE;
  if (error != 0) claims_.clear();
  return error;
}

int Port::Bind(Address& address) {
  if (address.port() != 0) return !is_shared ? Claim(address) : HasRival(address) ? EADDRINUSE : 0;
  const uint64_t first = internal::SystemRandom() % kEphemeralPorts;
  for (uint64_t i = 0; i < kEphemeralPorts; ++i) {
    const Address tried = address.WithPort(kFirstEphemeralPort + (first + i) % kEphemeralPorts);
    const int error = Claim(tried);
    if (error == 0) address = tried;
    if (error != EADDRINUSE) return error;
  }
  return EADDRNOTAVAIL;
}

int Port::Listen(const Address& address) {
  if (const int error = claims_.empty() ? Claim(address) : 0) return error;
  for (const std::string& host : HostsOf(address)) {
    const Descriptor& listener = listeners_.emplace_back(OutOfTheWay(NewSocket()));
    if (listener && NameOf(host, address.port()).Bind(listener) &&
        listen(listener.get(), SOMAXCONN) == 0) {
      continue;
    }
    const int error = errno;
    listeners_.clear();
    return error;
  }
  return 0;
}

int Port::Dial(const Address& address, Descriptor& connection) const {
  for (const std::string& host : {address.Host(), WildcardFor(address)}) {
    Descriptor socket = OutOfTheWay(NewSocket());
    if (!socket) return errno;
    if (!NameOf(host, address.port()).Dial(socket)) {
      if (errno != ECONNREFUSED) return errno;
    } else if (PeerOfThisUser(socket)) {
      connection = std::move(socket);
      return 0;
    }
  }
  return ECONNREFUSED;
}

// The listeners go first, or the port's next owner could find their names taken.
void Port::Close() {
  listeners_.clear();
  claims_.clear();
}

}  // namespace fenceline::nic
