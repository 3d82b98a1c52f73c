// The sockets of a provider that runs over TCP, which libfabric itself does not show.
#pragma once

#include <sys/socket.h>

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "transport/base/clock.h"

namespace fenceline::internal {

// Which sockets of a shared endpoint lead to which peer. A peer's name is the sockaddr that it
// listens on.
class PeerSockets {
 public:
  void OnDialled(int socket, const sockaddr& peer);
  void OnAccepted(int socket);
  void OnReceived(int socket, std::span<const std::byte> bytes) {
    if (!greetings_.empty()) ReadGreeting(socket, bytes);
  }
  void OnClosed(int socket);

  // Whether a peer has got a socket since the last call.
  bool TakeNews() { return std::exchange(has_news_, false); }
  bool Reaches(std::string_view name) const;
  Duration IdleTime(std::string_view name) const;

 private:
  void ReadGreeting(int socket, std::span<const std::byte> bytes);

  std::map<int, std::string> peers_;
  std::map<int, std::string> greetings_;  // The first bytes of those whose peer is not known yet.
  bool has_news_ = false;
};

}  // namespace fenceline::internal
