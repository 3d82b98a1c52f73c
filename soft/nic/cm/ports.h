// The connection manager's ports. They are the fabric's, and have nothing to do with TCP's. Each is
// the name of a datagram socket while it is bound, and also of a listening socket while it listens.
#pragma once

#include <string>
#include <vector>

#include "soft/nic/cm/address.h"
#include "soft/nic/sockets.h"

namespace fenceline::nic {

// A real id takes no descriptor. So ours stay out of the program's way, and may lift its soft
// limit.
Descriptor OutOfTheWay(Descriptor descriptor);

class Port {
 public:
  Port(const Settings& settings, uint16_t space) : settings_(settings), space_(space) {}

  // These return an error number. Bind() fills in a port that is zero.
  int Bind(Address& address);
  int Listen(const Address& address);
  // ECONNREFUSED if nobody listens, and EAGAIN if the listener is behind.
  int Dial(const Address& address, Descriptor& connection) const;
  void Close();

  const std::vector<Descriptor>& listeners() const { return listeners_; }

  // Others may bind it too, until one listens.
  bool is_shared = false;
  // IPv6's wildcard leaves IPv4 alone.
  bool is_of_one_family = false;

 private:
  SocketName NameOf(const std::string& host, uint16_t port) const;
  std::vector<std::string> HostsOf(const Address& address) const;
  bool HasRival(const Address& address) const;
  int Claim(const Address& address);

  const Settings& settings_;
  const uint16_t space_;
  std::vector<Descriptor> claims_;
  std::vector<Descriptor> listeners_;
};

}  // namespace fenceline::nic
