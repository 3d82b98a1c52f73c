// What an id says about its path, and the attributes that it gives a queue pair.
#pragma once

#include "soft/nic/cm/id.h"
#include "soft/nic/machine.h"

namespace fenceline::nic {

// The kind of GID that an id on this NIC sends from.
AddressKind KindFor(const Machine& machine, int nic, const Address& address);
bool HasKind(const Machine& machine, int nic, AddressKind kind);

rdma_ucm_query_route_resp RouteOf(const Machine& machine, const Id& id);
ib_uverbs_ah_attr AddressOfPeer(const Machine& machine, const Id& id);
ib_uverbs_ah_attr AddressOfGroup(const Machine& machine, const Id& id, const Address& group);
// Returns an error number.
int PairAttributesOf(const Machine& machine, const Id& id, uint32_t state, ib_uverbs_qp_attr& to);

}  // namespace fenceline::nic
