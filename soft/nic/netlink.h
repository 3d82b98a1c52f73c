// What the kernel says about the NICs on NETLINK_RDMA, which `rdma link`, UCX and librdmacm ask.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::nic {

// The datagrams that answer one request from the socket with this port. It tells of devices, ports
// and the system, and refuses the rest.
std::vector<std::string> AnswerNetlink(std::string_view request, uint32_t port);

}  // namespace fenceline::nic
