#include "hw/socket_idle.h"

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>

namespace fenceline::internal {

Duration IdleTimeOfSocket(int socket) {
  constexpr uint8_t kEstablished = 1;
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
      info.tcpi_state != kEstablished) {
    return Duration::max();
  }
  // A peer that reads nothing still answers the probes of its closed window.
  const bool only_probes = info.tcpi_unacked == 0 && info.tcpi_notsent_bytes > 0;
  const uint32_t since_sent =
      std::max(info.tcpi_last_ack_recv, only_probes ? info.tcpi_last_data_sent : 0);
  return std::chrono::milliseconds(std::min(since_sent, info.tcpi_last_data_recv));
}

}  // namespace fenceline::internal
