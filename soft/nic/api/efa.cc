// libefa's direct verbs: SRD. The structures are spelled out, as older headers lack their fields.
#include <algorithm>
#include <cstring>

#include "soft/nic/api/common.h"

namespace fenceline::nic {
namespace {

struct EfaDevice {
  enum : uint8_t { kRead = 1, kRnrRetry = 2, kSourceGids = 4, kWrite = 8, kUnsolicitedWrites = 16 };
  uint64_t comp_mask = 0;
  uint32_t max_sq_wr = 0;
  uint32_t max_rq_wr = 0;
  uint16_t max_sq_sge = 0;
  uint16_t max_rq_sge = 0;
  uint16_t inline_buf_size = 0;
  uint16_t inline_buf_size_ex = 0;
  uint32_t device_caps = 0;
  uint32_t max_rdma_size = 0;
};

struct EfaPairAttributes {
  static constexpr uint16_t kUnsolicitedWrites = 1;
  uint64_t comp_mask = 0;
  uint32_t driver_qp_type = 0;  // Zero is SRD.
  uint16_t flags = 0;
  uint8_t sl = 0;
  uint8_t reserved = 0;
  uint64_t wr_flags = 0;
};

struct EfaQueueAttributes {
  uint64_t comp_mask = 0;
  uint64_t wc_flags = 0;  // 1 asks for source GIDs, and 2 for whether a write took no receive.
  uint64_t flags = 0;
};

// Both efadv_ah_attr and efadv_mr_attr begin so.
struct EfaNumber {
  uint64_t comp_mask = 0;
  uint16_t value = 0;
  std::array<uint16_t, 3> rest{};
};

using EfaCqView = decltype(CompletionQueue::efa);

const Profile* EfaProfileOf(ibv_context* context, std::string_view call) {
  const Profile& profile = Context::Of(context).machine->profile();
  if (profile.is_efa()) return &profile;
  return Refuse(EOPNOTSUPP, "{} needs an EFA NIC; use `--nic efa`", call);
}

uint32_t CapabilitiesOf(Rdma rdma) {
  uint32_t capabilities = EfaDevice::kRnrRetry | EfaDevice::kSourceGids;
  if (rdma >= Rdma::kRead) capabilities |= EfaDevice::kRead;
  if (rdma >= Rdma::kWrite) capabilities |= EfaDevice::kWrite | EfaDevice::kUnsolicitedWrites;
  return capabilities;
}

template <typename Attributes>
Attributes TakeIn(const void* from, uint32_t bytes) {
  Attributes attributes;
  std::memcpy(static_cast<void*>(&attributes), from, std::min<size_t>(bytes, sizeof attributes));
  return attributes;
}

template <typename Attributes>
int GiveOut(const Attributes& attributes, void* to, uint32_t bytes) {
  if (bytes < sizeof(EfaNumber)) return Refuse(EINVAL, "inlen {} is too small", bytes);
  std::memset(to, 0, bytes);
  std::memcpy(to, &attributes, std::min<size_t>(bytes, sizeof attributes));
  return 0;
}

Refused RefuseUnsolicitedWrites() {
  return Refuse(EOPNOTSUPP, "this EFA NIC has no RDMA write, and so none that takes no receive");
}

int CheckSrd(ibv_qp_type type, const EfaPairAttributes& efa) {
  if (type != IBV_QPT_DRIVER || efa.comp_mask != 0 || efa.reserved != 0) {
    return Refuse(EINVAL, "SRD needs IBV_QPT_DRIVER, and zeroes in comp_mask and reserved");
  }
  if (efa.driver_qp_type != 0 || (efa.flags & ~EfaPairAttributes::kUnsolicitedWrites) != 0 ||
      efa.wr_flags != 0) {
    return Unsupported("an EFA queue pair of this type or with these flags");
  }
  return 0;
}

// The NIC gives the GID only where it has no address handle to name the sender by.
int ReadSourceGid(EfaCqFunctions* view, ibv_gid* gid) {
  const CompletionQueue& queue = *static_cast<EfaCqView*>(view)->owner;
  if (queue.current.entry.slid != 0xffff) return -ENOENT;
  *gid = GidOf(ProcessSettings()
                   ->profile.GidsOf(queue.current.source_nic, AddressKind::kLinkLocal)
                   .front()
                   .bytes);
  return 0;
}

}  // namespace

extern "C" {

int efadv_query_device(ibv_context* context, void* attributes, uint32_t bytes) {
  const Profile* profile = EfaProfileOf(context, "efadv_query_device");
  if (profile == nullptr) return EOPNOTSUPP;
  const auto segments = static_cast<uint16_t>(profile->max_segments);
  const auto inline_bytes = static_cast<uint16_t>(profile->max_inline_bytes);
  return GiveOut(EfaDevice{.max_sq_wr = profile->max_send_requests,
                           .max_rq_wr = kMaxReceiveRequests,
                           .max_sq_sge = segments,
                           .max_rq_sge = segments,
                           .inline_buf_size = inline_bytes,
                           .inline_buf_size_ex = inline_bytes,
                           .device_caps = CapabilitiesOf(profile->rdma),
                           .max_rdma_size = profile->rdma == Rdma::kNone ? 0 : kMaxRdmaBytes},
                 attributes, bytes);
}

int efadv_query_ah(ibv_ah* handle, void* attributes, uint32_t bytes) {
  if (EfaProfileOf(handle->context, "efadv_query_ah") == nullptr) return EOPNOTSUPP;
  const int nic = static_cast<AddressHandle*>(handle)->path.nic;
  return GiveOut(EfaNumber{.value = static_cast<uint16_t>(nic)}, attributes, bytes);
}

// No interconnect is named as valid.
int efadv_query_mr(ibv_mr* region, void* attributes, uint32_t bytes) {
  if (EfaProfileOf(region->context, "efadv_query_mr") == nullptr) return EOPNOTSUPP;
  return GiveOut(EfaNumber{}, attributes, bytes);
}

// libfabric asks at every start, and uses the ordinary calls if it is refused.
int efadv_query_cq(ibv_cq* /*queue*/, void* /*attributes*/, uint32_t /*bytes*/) {
  return Refuse(EOPNOTSUPP, "efadv_query_cq is not supported: the queues have no hardware layout");
}

ibv_qp* efadv_create_driver_qp(ibv_pd* domain, ibv_qp_init_attr* attributes, uint32_t type) {
  if (EfaProfileOf(domain->context, "efadv_create_driver_qp") == nullptr) return nullptr;
  if (const int error = CheckSrd(attributes->qp_type, {.driver_qp_type = type}))
    return Refused{error};
  return CreatePair(domain, *attributes, {.service = Service::kSrd});
}

ibv_qp* efadv_create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* attributes,
                           const void* direct, uint32_t bytes) {
  const Profile* profile = EfaProfileOf(context, "efadv_create_qp_ex");
  if (profile == nullptr) return nullptr;
  const auto efa = TakeIn<EfaPairAttributes>(direct, bytes);
  if (const int error = CheckSrd(attributes->qp_type, efa)) return Refused{error};
  if (efa.flags != 0 && profile->rdma != Rdma::kWrite) return RefuseUnsolicitedWrites();
  return CreatePair(context, *attributes,
                    {.service = Service::kSrd, .writes_take_no_receive = efa.flags != 0});
}

ibv_cq_ex* efadv_create_cq(ibv_context* context, ibv_cq_init_attr_ex* attributes,
                           const void* direct, uint32_t bytes) {
  const Profile* profile = EfaProfileOf(context, "efadv_create_cq");
  if (profile == nullptr) return nullptr;
  const auto efa = TakeIn<EfaQueueAttributes>(direct, bytes);
  if (efa.comp_mask != 0) return Refuse(EINVAL, "efadv_create_cq: comp_mask must be zero");
  if (efa.wc_flags > 3 || efa.flags != 0)
    return Unsupported("an EFA completion queue with these flags");
  if ((efa.wc_flags & 2) != 0 && profile->rdma != Rdma::kWrite) return RefuseUnsolicitedWrites();
  ibv_cq_ex* queue = CreateCompletionQueue(context, attributes);
  if (queue == nullptr) return nullptr;
  EfaCqView& view = CompletionQueue::Of(queue).efa;
  view.owner = &CompletionQueue::Of(queue);
  view.read_sgid = ReadSourceGid;
  view.is_unsolicited = [](EfaCqFunctions* own) {
    return static_cast<EfaCqView*>(own)->owner->current.took_no_receive;
  };
  return queue;
}

EfaCqFunctions* efadv_cq_from_ibv_cq_ex(ibv_cq_ex* queue) {
  return &CompletionQueue::Of(queue).efa;
}

}  // extern "C"
}  // namespace fenceline::nic
