// Address handles and multicast groups.
#include <thread>

#include "soft/nic/api/common.h"

namespace fenceline::nic {

namespace {

bool IsOneNic(int nic) { return nic != kNowhere && nic != kEveryNic; }

// Only EFA's firmware keeps address handles.
Entered EnterForHandle(ibv_context* context) {
  if (Context::Of(context).machine->profile().is_efa()) Command::Wait(context);
  return Entered(context);
}

}  // namespace

extern "C" {

ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* attributes) {
  AdoptAfterFork(domain->context);
  const Entered machine = EnterForHandle(domain->context);
  if (const int error = machine.RefuseIfGone()) return Refused{error};
  Path path;
  // UCX probes the GIDs so.
  int error = ResolvePath(machine->profile(), machine->gids(Context::Of(domain->context).nic),
                          *attributes, Bug::kNone, path);
  if (error == 0) error = machine->RefuseCreation(internal::Fault::kResourceError);
  if (error != 0) return Refused{error};
  auto& own = *static_cast<Domain*>(domain);
  if (IsOneNic(path.nic)) {
    ++own.handles[path.nic];
    machine->tables().known_nics[own.number] |= uint64_t{1} << path.nic;
  } else if (machine->profile().is_efa()) {
    return Refuse(EINVAL, "ibv_create_ah: no NIC has that GID");
  }
  ++own.users;
  return new AddressHandle{{.context = domain->context, .pd = domain, .handle = 0}, path};
}

int ibv_destroy_ah(ibv_ah* handle) {
  const Entered machine = EnterForHandle(handle->context);
  if (const int error = machine.RefuseDestruction(handle)) return error;
  auto* own = static_cast<AddressHandle*>(handle);
  auto& domain = *static_cast<Domain*>(own->pd);
  if (IsOneNic(own->path.nic) && --domain.handles[own->path.nic] == 0) {
    domain.handles.erase(own->path.nic);
    machine->tables().known_nics[domain.number] &= ~(uint64_t{1} << own->path.nic);
  }
  --domain.users;
  delete own;
  return 0;
}

int ibv_init_ah_from_wc(ibv_context* context, uint8_t port, ibv_wc* entry, ibv_grh* header,
                        ibv_ah_attr* attributes) {
  *attributes = {};
  attributes->dlid = entry->slid;
  attributes->sl = entry->sl;
  attributes->src_path_bits = entry->dlid_path_bits;
  attributes->port_num = port;
  if ((entry->wc_flags & IBV_WC_GRH) == 0) return 0;
  attributes->is_global = 1;
  const Entered machine(context);
  if (ReverseGrh(machine->gids(Context::Of(context).nic), *header, attributes->grh)) return 0;
  return Refuse(EINVAL, "the routing header is not addressed to this NIC").MinusOne();
}

ibv_ah* ibv_create_ah_from_wc(ibv_pd* domain, ibv_wc* entry, ibv_grh* header, uint8_t port) {
  ibv_ah_attr attributes{};
  if (ibv_init_ah_from_wc(domain->context, port, entry, header, &attributes) != 0) return nullptr;
  return ibv_create_ah(domain, &attributes);
}

int ibv_attach_mcast(ibv_qp* pair, const ibv_gid* group, uint16_t lid) {
  TimePoint known_at;
  {
    const Command machine(pair->context);
    if (const int error = machine.RefuseIfGone()) return error;
    if (machine->abandoned()) return Machine::RefuseInChild();
    if (machine->profile().is_efa()) return Refuse(EOPNOTSUPP, "EFA has no multicast");
    const QueuePair& own = QueuePair::Of(pair);
    if (own.service() != Service::kUd || !IsMulticast(BytesOf(*group)) ||
        (machine->profile().is_infiniband && lid < kFirstMulticastLid)) {
      return Refuse(Bug::kRequest, EINVAL,
                    "ibv_attach_mcast needs a UD queue pair and a multicast GID, and on InfiniBand "
                    "a multicast LID");
    }
    if (const int error = machine->multicast().Attach(own.number(), BytesOf(*group))) return error;
    known_at = machine->multicast().known_at();
  }
  std::this_thread::sleep_until(known_at);
  return 0;
}

int ibv_detach_mcast(ibv_qp* pair, const ibv_gid* group, uint16_t /*lid*/) {
  const Command machine(pair->context);
  if (const int error = machine.RefuseDestruction(pair)) return error;
  if (machine.is_gone()) return 0;
  return machine->multicast().Detach(QueuePair::Of(pair).number(), BytesOf(*group));
}

}  // extern "C"
}  // namespace fenceline::nic
