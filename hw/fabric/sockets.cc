#include "hw/fabric/sockets.h"

#include <netinet/in.h>

#include <algorithm>
#include <cstring>

#include "hw/socket_idle.h"

namespace fenceline::internal {
namespace {

// Whoever dials a shared endpoint of provider tcp or net says first on which port it listens: after
// a header of 32 bytes, a version and flags.
constexpr size_t kPortOffset = 34;
constexpr size_t kPortBytes = sizeof(in_port_t);

// The port and the host, without the fields that differ between the two ends.
std::string PortAndHost(const sockaddr& address) {
  const auto bytes = [](const auto& field) {
    return std::string(reinterpret_cast<const char*>(&field), sizeof field);
  };
  if (address.sa_family == AF_INET6) {
    const auto& six = reinterpret_cast<const sockaddr_in6&>(address);
    return bytes(six.sin6_port) + bytes(six.sin6_addr);
  }
  const auto& four = reinterpret_cast<const sockaddr_in&>(address);
  return bytes(four.sin_port) + bytes(four.sin_addr);
}

std::string PortAndHost(std::string_view name) {
  sockaddr_storage address{};
  std::memcpy(&address, name.data(), std::min(name.size(), sizeof address));
  return PortAndHost(reinterpret_cast<const sockaddr&>(address));
}

}  // namespace

void PeerSockets::OnDialled(int socket, const sockaddr& peer) {
  if (peer.sa_family != AF_INET && peer.sa_family != AF_INET6) return;
  peers_[socket] = PortAndHost(peer);
  has_news_ = true;
}

void PeerSockets::OnAccepted(int socket) { greetings_[socket].clear(); }

void PeerSockets::ReadGreeting(int socket, std::span<const std::byte> bytes) {
  const auto found = greetings_.find(socket);
  if (found == greetings_.end()) return;
  std::string& greeting = found->second;
  greeting.append(reinterpret_cast<const char*>(bytes.data()),
                  std::min(bytes.size(), kPortOffset + kPortBytes));
  if (greeting.size() < kPortOffset + kPortBytes) return;
  sockaddr_storage storage{};
  auto& peer = reinterpret_cast<sockaddr&>(storage);
  socklen_t size = sizeof storage;
  if (getpeername(socket, &peer, &size) == 0) {
    peers_[socket] = PortAndHost(peer).replace(0, kPortBytes, greeting, kPortOffset, kPortBytes);
    has_news_ = true;
  }
  greetings_.erase(found);
}

void PeerSockets::OnClosed(int socket) {
  peers_.erase(socket);
  greetings_.erase(socket);
}

bool PeerSockets::Reaches(std::string_view name) const {
  const std::string wanted = PortAndHost(name);
  return std::ranges::any_of(peers_, [&](const auto& entry) { return entry.second == wanted; });
}

Duration PeerSockets::IdleTime(std::string_view name) const {
  const std::string wanted = PortAndHost(name);
  Duration idle = Duration::max();
  for (const auto& [socket, peer] : peers_) {
    if (peer == wanted) idle = std::min(idle, IdleTimeOfSocket(socket));
  }
  return idle;
}

}  // namespace fenceline::internal
