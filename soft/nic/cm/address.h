// The IP addresses by which the connection manager's users know the NICs.
#pragma once

#include <netinet/in.h>

#include <string>
#include <vector>

#include "soft/nic/setup/profile.h"

namespace fenceline::nic {

struct Address {
  static Address Loopback(sa_family_t family);

  sa_family_t family() const { return raw.sin6_family; }
  bool is_ip() const { return family() == AF_INET || family() == AF_INET6; }
  uint16_t port() const { return ntohs(raw.sin6_port); }
  Address WithPort(uint16_t port) const;
  // An IPv4 address is mapped.
  GidBytes bytes() const;
  bool is_ipv4() const { return IsIpv4(bytes()); }
  bool is_wildcard() const;
  // Without the port.
  std::string Host() const;
  std::string ToString() const;

  // 127.0.0.N is of the Nth NIC, and every other address of this machine is of the first.
  // kNowhere for any other.
  int Nic(int nics) const;

  sockaddr_in6 raw{};  // Or a sockaddr_in.
};

// Those of the interfaces, and of all the NICs that a fabric may have.
std::vector<Address> LocalAddresses();

}  // namespace fenceline::nic
