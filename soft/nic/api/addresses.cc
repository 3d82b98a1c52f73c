// Address handles.
#include "soft/nic/api/common.h"

namespace fenceline::nic {

namespace {

// Only EFA's firmware keeps address handles.
Entered EnterForHandle(ibv_context* context) {
  if (Context::Of(context).machine->profile().is_efa()) Command::Wait(context);
  return Entered(context);
}

}  // namespace

extern "C" {

ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* attributes) {
  const Entered machine = EnterForHandle(domain->context);
  if (const int error = machine.RefuseIfGone()) return Refused{error};
  Path path;
  int error = ResolvePath(machine->profile(), machine->gids(Context::Of(domain->context).nic),
                          *attributes, path);
  if (error == 0) error = machine->RefuseCreation(internal::Fault::kResourceError);
  if (error != 0) return Refused{error};
  auto& own = *static_cast<Domain*>(domain);
  if (path.nic != kNowhere) {
    ++own.handles[path.nic];
    machine->tables().known_nics[own.handle] |= uint64_t{1} << path.nic;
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
  if (own->path.nic != kNowhere && --domain.handles[own->path.nic] == 0) {
    domain.handles.erase(own->path.nic);
    machine->tables().known_nics[domain.handle] &= ~(uint64_t{1} << own->path.nic);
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

}  // extern "C"
}  // namespace fenceline::nic
