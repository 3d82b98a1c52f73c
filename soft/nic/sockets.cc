#include "soft/nic/sockets.h"

#include <fmt/core.h>

#include "soft/nic/channel.h"

namespace fenceline::nic {

SocketName::SocketName(const Settings& settings, std::string_view leaf) {
  const Profile& profile = settings.profile;
  const std::string text = fmt::format("fenceline-nic{}/{}/{}{}/{:x}/{}", kWireVersion, geteuid(),
                                       profile.name, profile.is_infiniband ? "+ib" : "",
                                       std::hash<std::string>()(settings.fabric), leaf);
  name_.sun_family = AF_UNIX;
  size_ = offsetof(sockaddr_un, sun_path) + 1 +
          text.copy(name_.sun_path + 1, sizeof name_.sun_path - 1);
}

Descriptor NewSocket(int type) {
  return Descriptor(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

std::optional<pid_t> PeerOfThisUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
      peer.uid != geteuid()) {
    return std::nullopt;
  }
  return peer.pid;
}

}  // namespace fenceline::nic
