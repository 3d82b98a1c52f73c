#include "soft/nic/cm/address.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <ifaddrs.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace fenceline::nic {
namespace {

constexpr size_t kIpv4At = 12;

Address OfIpv4(uint32_t host) {
  const sockaddr_in ipv4{
      .sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(host)}, .sin_zero = {}};
  Address address;
  std::memcpy(&address.raw, &ipv4, sizeof ipv4);
  return address;
}

}  // namespace

Address Address::Loopback(sa_family_t family) {
  if (family == AF_INET) return OfIpv4(INADDR_LOOPBACK);
  Address address;
  address.raw.sin6_family = AF_INET6;
  address.raw.sin6_addr = in6addr_loopback;
  return address;
}

Address Address::WithPort(uint16_t port) const {
  Address address = *this;
  address.raw.sin6_port = htons(port);
  return address;
}

GidBytes Address::bytes() const {
  if (family() != AF_INET) return std::bit_cast<GidBytes>(raw.sin6_addr);
  GidBytes mapped = AddressOf(0, AddressKind::kIpv4);
  std::memcpy(&mapped[kIpv4At],
              reinterpret_cast<const char*>(&raw) + offsetof(sockaddr_in, sin_addr), 4);
  return mapped;
}

bool Address::is_wildcard() const {
  const GidBytes all = bytes();
  return std::all_of(all.begin() + (is_ipv4() ? kIpv4At : 0), all.end(), std::logical_not());
}

std::string Address::Host() const {
  const GidBytes all = bytes();
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(is_ipv4() ? AF_INET : AF_INET6, &all[is_ipv4() ? kIpv4At : 0], text.data(),
                   text.size());
}

std::string Address::ToString() const {
  return is_ipv4() ? fmt::format("{}:{}", Host(), port()) : fmt::format("[{}]:{}", Host(), port());
}

int Address::Nic(int nics) const {
  const GidBytes own = bytes();
  const int nic = own.back() - 1;
  if (nic >= 0 && nic < nics && own == AddressOf(nic, AddressKind::kIpv4)) return nic;
  if (is_ipv4() && own[kIpv4At] == IN_LOOPBACKNET) return 0;
  const auto is_own = [&](const Address& local) { return local.bytes() == own; };
  return std::ranges::any_of(LocalAddresses(), is_own) ? 0 : kNowhere;
}

std::vector<Address> LocalAddresses() {
  std::vector<Address> all{Address::Loopback(AF_INET6)};
  for (int nic = 0; nic < kMaxNics; ++nic) all.push_back(OfIpv4(INADDR_LOOPBACK + nic));
  ifaddrs* interfaces = nullptr;
  if (getifaddrs(&interfaces) != 0) return all;
  for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
    const int family = each->ifa_addr != nullptr ? each->ifa_addr->sa_family : AF_UNSPEC;
    if (family != AF_INET && family != AF_INET6) continue;
    std::memcpy(&all.emplace_back().raw, each->ifa_addr,
                family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  }
  freeifaddrs(interfaces);
  return all;
}

}  // namespace fenceline::nic
