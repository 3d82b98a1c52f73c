// From a new id to one that listens, has a route or is in a group.
#include <sys/epoll.h>

#include <cstring>

#include "soft/nic/cm/manager.h"
#include "soft/nic/cm/routes.h"
#include "soft/nic/reports.h"

namespace fenceline::nic {
namespace {

constexpr uint32_t kMaxBacklog = 1024;

template <typename Value>
std::optional<Value> OptionValue(const rdma_ucm_set_option& command) {
  if (command.optlen != sizeof(Value)) return std::nullopt;
  Value value{};
  // NOLINTNEXTLINE(*-int-to-ptr)
  std::memcpy(&value, reinterpret_cast<const void*>(command.optval), sizeof value);
  return value;
}

}  // namespace

int ConnectionManager::SetOption(Id& id, const rdma_ucm_set_option& command) {
  // A path from ibacm says nothing that the address did not.
  if (command.level == RDMA_OPTION_IB && command.optname == RDMA_OPTION_IB_PATH)
    return ResolveRoute(id);
  if (command.level != RDMA_OPTION_ID || command.optname > RDMA_OPTION_ID_ACK_TIMEOUT) {
    return Refuse(ENOSYS, "rdma_set_option: level {} has no option {}", command.level,
                  command.optname);
  }
  const std::optional<uint8_t> byte = OptionValue<uint8_t>(command);
  const std::optional<int> flag = OptionValue<int>(command);
  if (command.optname == RDMA_OPTION_ID_TOS && byte) {
    id.traffic_class = *byte;
  } else if (command.optname == RDMA_OPTION_ID_ACK_TIMEOUT && byte && id.pair_type == IBV_QPT_RC) {
    id.ack_timeout = byte;
  } else if (command.optname == RDMA_OPTION_ID_REUSEADDR && flag &&
             (id.state == Id::kIdle || (*flag != 0 && id.state != Id::kListening))) {
    id.port.is_shared = *flag != 0;
  } else if (command.optname == RDMA_OPTION_ID_AFONLY && flag && id.state <= Id::kBound) {
    id.port.is_of_one_family = *flag != 0;
  } else {
    return Refuse(EINVAL,
                  "rdma_set_option: option {} does not take {} bytes, or not on this id now",
                  command.optname, command.optlen);
  }
  return 0;
}

int ConnectionManager::Attach(Id& id, const Address& address) {
  if (machine_.profile().is_efa()) return Refuse(ENODEV, "EFA has no connection manager");
  const int nic = address.Nic(machine_.settings().nics);
  if (nic == kNowhere) {
    return Refuse(EADDRNOTAVAIL, "{} is no address of this machine; use 127.0.0.1", address.Host());
  }
  if (machine_.HasRemoved(nic))
    return Refuse(ENODEV, "{} was removed", machine_.profile().NicName(nic));
  id.nic = nic;
  id.kind = KindFor(machine_, nic, address);
  return 0;
}

int ConnectionManager::Bind(Id& id, Address address) {
  if (!address.is_ip()) return Refuse(EAFNOSUPPORT, "only IPv4 and IPv6 addresses can be bound");
  if (id.state != Id::kIdle)
    return Refuse(Bug::kState, EINVAL, "rdma_bind_addr: the id is bound already");
  if (address.port() != 0 && address.port() < IPPORT_RESERVED && geteuid() != 0) {
    return Refuse(EACCES, "only root may bind port {}; use one from 1024 on", address.port());
  }
  if (const int error = address.is_wildcard() ? 0 : Attach(id, address)) return error;
  if (const int error = id.port.Bind(address)) {
    id.nic = kNowhere;
    return Refuse(error, "cannot bind {}: {}", address.ToString(),
                  std::system_category().message(error));
  }
  id.source = address;
  id.state = Id::kBound;
  return 0;
}

int ConnectionManager::Resolve(Id& id, const Address& source, const Address& destination) {
  if (!destination.is_ip())
    return Refuse(EAFNOSUPPORT, "only IPv4 and IPv6 addresses can be resolved");
  const Address target = destination.is_wildcard()
                             ? Address::Loopback(destination.family()).WithPort(destination.port())
                             : destination;
  const bool is_group = IsMulticast(target.bytes());
  const int peer_nic = is_group ? 0 : target.Nic(machine_.settings().nics);
  // As Linux does for a local address, it sends from that address.
  const Address nearest = is_group ? Address::Loopback(target.family()) : target;
  if (id.state == Id::kIdle) {
    const bool is_chosen = source.is_ip() && !source.is_wildcard();
    const bool has_nic =
        !machine_.profile().is_efa() && peer_nic != kNowhere && !machine_.HasRemoved(peer_nic);
    Address wildcard;
    wildcard.raw.sin6_family = target.family();
    const Address own = is_chosen ? source : (has_nic ? nearest : wildcard).WithPort(source.port());
    if (const int error = Bind(id, own)) return error;
  }
  if (id.state != Id::kBound || id.source.family() != target.family()) {
    return Refuse(
        Bug::kState, EINVAL,
        "rdma_resolve_addr: the id is in use, or is bound to an address of another family");
  }
  int error = 0;
  if (peer_nic == kNowhere) {
    error = Refuse(EHOSTUNREACH, "{} is no address of this machine; use 127.0.0.1", target.Host());
  } else if (id.nic == kNowhere) {
    error = Attach(id, nearest);
  }
  if (error != 0) {
    Raise(id, EventType::kAddressError, -error);
    return 0;
  }
  if (id.source.is_wildcard()) id.source = nearest.WithPort(id.source.port());
  id.destination = target;
  id.peer_nic = peer_nic;
  id.state = Id::kResolved;
  Raise(id, EventType::kAddressResolved);
  return 0;
}

int ConnectionManager::ResolveRoute(Id& id) {
  if (id.state != Id::kResolved) {
    return Refuse(Bug::kState, EINVAL, "rdma_resolve_route comes once, after rdma_resolve_addr");
  }
  id.state = Id::kRouted;
  id.has_route = true;
  Raise(id, EventType::kRouteResolved);
  return 0;
}

int ConnectionManager::Listen(Id& id, uint32_t backlog) {
  Address wildcard;
  wildcard.raw.sin6_family = AF_INET;
  if (const int error = id.state == Id::kIdle ? Bind(id, wildcard) : 0) return error;
  if (id.state != Id::kBound)
    return Refuse(EINVAL, "rdma_listen: the id listens or connects already");
  if (const int error = id.port.Listen(id.source)) {
    return Refuse(error, "cannot listen on {}: {}", id.source.ToString(),
                  std::system_category().message(error));
  }
  id.state = Id::kListening;
  id.backlog = backlog > 0 && backlog < kMaxBacklog ? backlog : kMaxBacklog;
  for (const Descriptor& socket : id.port.listeners())
    Watch(EPOLL_CTL_ADD, socket, kListener, id.number);
  return 0;
}

int ConnectionManager::Join(Id& id, const Address& group, uint64_t user, uint32_t& membership) {
  if (id.nic == kNowhere || !id.is_datagram() ||
      (id.state != Id::kBound && id.state != Id::kResolved)) {
    return Refuse(
        Bug::kState, EINVAL,
        "rdma_join_multicast needs an id of RDMA_PS_UDP that is bound to a NIC's address, "
        "or has just resolved one");
  }
  if (!group.is_ip() || (group.is_wildcard() && machine_.profile().is_ethernet())) {
    return Refuse(EINVAL, "rdma_join_multicast needs a group's IP address");
  }
  Address chosen = group;
  // InfiniBand makes up a new group then.
  if (group.is_wildcard()) {
    chosen.raw.sin6_family = AF_INET6;
    const uint64_t unique = internal::SystemRandom();
    std::memcpy(&chosen.raw.sin6_addr.s6_addr[8], &unique, sizeof unique);
  }
  membership = ++last_membership_;
  memberships_[membership] = {.id = &id};
  Event event{.owner = &id, .membership = membership};
  event.answer.uid = user;
  event.answer.id = id.number;
  event.answer.event = static_cast<uint32_t>(EventType::kMulticastJoin);
  event.answer.param.ud.qp_num = kMulticastPair;
  event.answer.param.ud.qkey = kDatagramQkey;
  event.answer.param.ud.ah_attr = AddressOfGroup(machine_, id, chosen);
  Push(*id.channel, event);
  return 0;
}

}  // namespace fenceline::nic
