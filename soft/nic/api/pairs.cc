// Queue pairs, shared receive queues and the classic posting calls.
#include <algorithm>
#include <bit>
#include <cstring>

#include "soft/nic/api/common.h"
#include "soft/nic/opcodes.h"

namespace fenceline::nic {
namespace {

constexpr uint64_t kMlx5WindowBytes = uint64_t{1} << 31;

int ServiceOf(ibv_context* context, ibv_qp_type type, Service& service) {
  if (type != IBV_QPT_UD && Context::Of(context).machine->profile().is_efa()) {
    return Refuse(EOPNOTSUPP, "EFA has UD, and SRD through efadv_create_qp_ex; it has no RC or UC");
  }
  switch (type) {
    case IBV_QPT_RC: service = Service::kRc; return 0;
    case IBV_QPT_UC: service = Service::kUc; return 0;
    case IBV_QPT_UD: service = Service::kUd; return 0;
    case IBV_QPT_RAW_PACKET: return Unsupported("a raw packet queue pair");
    case IBV_QPT_XRC_SEND:
    case IBV_QPT_XRC_RECV: return Unsupported("XRC");
    default: return Refuse(EINVAL, "qp_type must be RC, UC or UD");
  }
}

uint64_t BuildersOf(Service service, Rdma rdma) {
  constexpr uint64_t kSends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  constexpr uint64_t kWrites = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
  constexpr uint64_t kWindows =
      IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND_WITH_INV;
  switch (service) {
    case Service::kUd: return kSends;
    case Service::kUc: return kSends | kWrites | kWindows;
    case Service::kSrd:
      return kSends | (rdma >= Rdma::kWrite ? kWrites : 0) |
             (rdma >= Rdma::kRead ? IBV_QP_EX_WITH_RDMA_READ : 0);
    default:
      return kSends | kWrites | kWindows | IBV_QP_EX_WITH_RDMA_READ |
             (service == Service::kRc ? IBV_QP_EX_WITH_ATOMIC_WRITE : 0) |
             IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  }
}

ibv_qp* CreatePairEx(ibv_context* context, ibv_qp_init_attr_ex* attributes) {
  VendorAttributes vendor;
  if (const int error = ServiceOf(context, attributes->qp_type, vendor.service))
    return Refused{error};
  return CreatePair(context, *attributes, vendor);
}

int Translate(const QueuePair& pair, const ibv_send_wr& from, Request& to) {
  to.Clear();
  Request::Work& work = to.work;
  work.id = from.wr_id;
  std::memcpy(&work.opcode, &from.opcode, sizeof work.opcode);  // It may be no enumerator.
  work.flags = from.send_flags;
  work.immediate = from.imm_data;
  if (pair.service() == Service::kDcInitiator || pair.service() == Service::kDcTarget) {
    return Refuse(Bug::kRequest, EINVAL,
                  "ibv_post_send has no DC path; use the ibv_wr_ calls on an initiator");
  }
  if (!pair.is_connected()) {
    if (!IsSend(work.opcode)) {
      return Refuse(Bug::kRequest, EINVAL,
                    "ibv_post_send on a datagram queue pair can only send, not {}",
                    OpcodeName(work.opcode));
    }
    SetTarget(work, from.wr.ud.ah, from.wr.ud.remote_qpn, from.wr.ud.remote_qkey);
  } else if (IsAtomic(work.opcode)) {
    work.address = from.wr.atomic.remote_addr;
    work.key = from.wr.atomic.rkey;
    work.operand = from.wr.atomic.compare_add;
    work.swap = from.wr.atomic.swap;
  } else if (work.opcode == IBV_WR_BIND_MW) {
    work.binding = BindingOf(*from.bind_mw.mw, from.bind_mw.rkey, from.bind_mw.bind_info);
  } else {
    work.address = from.wr.rdma.remote_addr;
    work.key = from.wr.rdma.rkey;
  }
  if (IsLocal(work.opcode)) return 0;
  for (const ibv_sge& entry : std::span(from.sg_list, std::max(from.num_sge, 0))) {
    if ((work.flags & IBV_SEND_INLINE) == 0 || Fetches(work.opcode)) {
      to.list.push_back(entry);
    } else {
      AppendInline(to, reinterpret_cast<void*>(entry.addr), entry.length);  // NOLINT(*-int-to-ptr)
    }
  }
  return 0;
}

int PostSend(ibv_qp* pair, ibv_send_wr* list, ibv_send_wr** refused) {
  QueuePair& own = QueuePair::Of(pair);
  const Entered machine(pair->context);
  // A post makes no system call, so nothing tells it that the NIC has gone.
  if (machine.is_gone()) return 0;
  int error = 0;
  for (; list != nullptr; list = list->next) {
    error = Translate(own, *list, own.scratch);
    if (error == 0) error = own.sender().Check(own.scratch, 0);
    if (error != 0) break;
    own.sender().Take(own.scratch);
  }
  if (error != 0) *refused = list;
  machine->WorkAfterPost();
  return error;
}

int BindWindow(ibv_qp* pair, ibv_mw* window, ibv_mw_bind* bind) {
  if (bind->bind_info.length > kMlx5WindowBytes &&
      ProcessSettings()->profile.family == Family::kMlx5) {
    return Refuse(EOPNOTSUPP, "mlx5 binds a window to at most 2 GiB");
  }
  if ((bind->bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED) != 0) {
    return Refuse(Bug::kRequest, EINVAL, "ibv_bind_mw: a type 1 window cannot be zero-based");
  }
  ibv_send_wr request{};
  request.wr_id = bind->wr_id;
  request.opcode = IBV_WR_BIND_MW;
  request.send_flags = bind->send_flags;
  request.bind_mw = {
      .mw = window, .rkey = ibv_inc_rkey(window->rkey), .bind_info = bind->bind_info};
  ibv_send_wr* refused = nullptr;
  const int error = PostSend(pair, &request, &refused);
  if (error == 0) window->rkey = request.bind_mw.rkey;
  return error;
}

template <typename Post>
int PostReceives(ibv_context* context, ibv_recv_wr* list, ibv_recv_wr** refused, const Post& post) {
  const Entered machine(context);
  if (machine.is_gone()) return 0;
  for (; list != nullptr; list = list->next) {
    if (const int error = machine->abandoned() ? Machine::RefuseInChild() : post(*list)) {
      *refused = list;
      return error;
    }
  }
  return 0;
}

int PostReceive(ibv_qp* pair, ibv_recv_wr* list, ibv_recv_wr** refused) {
  return PostReceives(pair->context, list, refused, [&](const ibv_recv_wr& request) {
    return QueuePair::Of(pair).PostReceive(request);
  });
}

int PostSharedReceive(ibv_srq* queue, ibv_recv_wr* list, ibv_recv_wr** refused) {
  return PostReceives(queue->context, list, refused, [&](const ibv_recv_wr& request) {
    return static_cast<SharedReceiveQueue*>(queue)->queue.Post(queue->pd, request);
  });
}

}  // namespace

void InstallPairFunctions(Context& context) {
  context.context.ops.post_send = PostSend;
  context.context.ops.post_recv = PostReceive;
  context.context.ops.post_srq_recv = PostSharedReceive;
  context.context.ops.bind_mw = BindWindow;
  context.create_qp_ex = CreatePairEx;
  context.get_srq_num = [](ibv_srq* queue, uint32_t* number) {
    *number = queue->handle;
    return 0;
  };
}

void SetTarget(Request::Work& work, ibv_ah* handle, uint32_t target, uint64_t secret) {
  if (handle == nullptr) return;
  work.has_target = true;
  work.path = static_cast<AddressHandle*>(handle)->path;
  work.handle_domain = handle->pd;
  work.target = target & 0xffffff;
  work.secret = secret;
}

// What is beyond any NIC's limit is not copied, and still refused for its size.
void AppendInline(Request& request, const void* data, size_t bytes) {
  const auto* first = static_cast<const std::byte*>(data);
  request.inline_bytes.insert(request.inline_bytes.end(), first,
                              first + std::min<size_t>(bytes, 1 << 16));
}

ibv_qp* CreatePair(ibv_context* context, ibv_qp_init_attr_ex& attributes,
                   const VendorAttributes& vendor) {
  const auto given = [&](uint32_t bit) { return (attributes.comp_mask & bit) != 0; };
  constexpr uint32_t kKnown =
      IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS | IBV_QP_INIT_ATTR_CREATE_FLAGS;
  if (given(~kKnown) || (given(IBV_QP_INIT_ATTR_CREATE_FLAGS) && attributes.create_flags != 0)) {
    return Unsupported("a queue pair with create_flags, TSO, RSS or XRC");
  }
  if (!given(IBV_QP_INIT_ATTR_PD) || attributes.pd == nullptr) {
    return Refuse(EINVAL, "a queue pair needs IBV_QP_INIT_ATTR_PD");
  }
  const uint64_t builders = given(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) ? attributes.send_ops_flags : 0;
  const Rdma rdma = Context::Of(context).machine->profile().rdma;
  if (const uint64_t extra = builders & ~BuildersOf(vendor.service, rdma); extra != 0) {
    return Unsupported(fmt::format("send_ops_flags {:#x} on this type of queue pair", extra));
  }
  const Command machine(context);
  if (const int error = machine.RefuseIfGone()) return Refused{error};
  if (const int error = CheckHugePages(machine->profile(), "MLX_QP_ALLOC_TYPE"))
    return Refused{error};
  QueuePair* pair = QueuePair::Create(*machine, attributes, vendor);
  if (pair == nullptr) return nullptr;
  pair->is_extended = given(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
  pair->builders = builders;
  InstallBuilders(*pair);
  return &pair->qp_base;
}

ibv_qp* CreatePair(ibv_pd* domain, ibv_qp_init_attr& attributes, const VendorAttributes& vendor) {
  ibv_qp_init_attr_ex extended{};
  std::memcpy(&extended, &attributes, offsetof(ibv_qp_init_attr_ex, comp_mask));
  extended.comp_mask = IBV_QP_INIT_ATTR_PD;
  extended.pd = domain;
  ibv_qp* pair = CreatePair(domain->context, extended, vendor);
  attributes.cap = extended.cap;
  return pair;
}

extern "C" {

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* attributes) {
  VendorAttributes vendor;
  if (const int error = ServiceOf(domain->context, attributes->qp_type, vendor.service)) {
    return Refused{error};
  }
  return CreatePair(domain, *attributes, vendor);
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* pair) {
  if (QueuePair::Of(pair).is_extended) return &QueuePair::Of(pair);
  return Refuse(EINVAL, "the queue pair was made without IBV_QP_INIT_ATTR_SEND_OPS_FLAGS");
}

int ibv_modify_qp(ibv_qp* pair, ibv_qp_attr* attributes, int mask) {
  const Command machine(pair->context);
  if (const int error = machine.RefuseIfGone()) return error;
  // It does so when a reply comes after the program has given up.
  if (QueuePair::Of(pair).state() == IBV_QPS_ERR && attributes->qp_state == IBV_QPS_INIT &&
      IsRdmacm(__builtin_return_address(0))) {
    return Refuse(EINVAL, "queue pair {:#x} cannot be connected, as it is in ERR", pair->qp_num);
  }
  const int error = QueuePair::Of(pair).Modify(*attributes, mask);
  if (error == 0) machine->Work();
  return error;
}

int ibv_query_qp(ibv_qp* pair, ibv_qp_attr* attributes, int mask, ibv_qp_init_attr* initial) {
  const Command machine(pair->context);
  if (const int error = machine.RefuseIfGone()) return error;
  QueuePair& own = QueuePair::Of(pair);
  *attributes = own.attributes;
  attributes->cur_qp_state = own.state();
  attributes->sq_draining = own.state() == IBV_QPS_SQD && !own.sender().drained() ? 1 : 0;
  if (own.is_connected() && own.record().number != 0) attributes->rq_psn = own.record().psn();
  if ((mask & IBV_QP_STATE) != 0) pair->state = own.state();
  *initial = {.qp_context = pair->qp_context,
              .send_cq = pair->send_cq,
              .recv_cq = pair->recv_cq,
              .srq = pair->srq,
              .cap = own.attributes.cap,
              .qp_type = pair->qp_type,
              .sq_sig_all = own.signals_all ? 1 : 0};
  return 0;
}

// A copy places its bytes in any order.
int ibv_query_qp_data_in_order(ibv_qp* /*pair*/, ibv_wr_opcode /*opcode*/, uint32_t /*flags*/) {
  return 0;
}

int ibv_destroy_qp(ibv_qp* pair) {
  Command machine(pair->context);
  if (const int error = machine.RefuseDestruction(pair)) return error;
  QueuePair& own = QueuePair::Of(pair);
  if (const int error = CheckHandle("ibv_destroy_qp", pair->handle, own.number())) return error;
  if (!machine.is_gone() && !machine->abandoned() &&
      machine->multicast().IsAttached(own.number())) {
    return Refuse(EBUSY, "ibv_destroy_qp: it is in a multicast group; detach it first");
  }
  if (machine->FindPair(own.number()) == &own) own.Retire();
  machine->DropEvents(pair->context, pair);
  machine.AwaitAcknowledgements("ibv_destroy_qp", own.events_given, pair->events_completed);
  delete &own;
  return 0;
}

ibv_srq* ibv_create_srq(ibv_pd* domain, ibv_srq_init_attr* initial) {
  AdoptAfterFork(domain->context);
  const Command machine(domain->context);
  if (const int error = machine.RefuseIfGone()) return Refused{error};
  if (!machine->profile().has_shared_receives) {
    return Refuse(EOPNOTSUPP, "this NIC has no shared receive queues");
  }
  ibv_srq_attr& sizes = initial->attr;
  if (const int error = CheckHugePages(machine->profile(), "MLX_SRQ_ALLOC_TYPE"))
    return Refused{error};
  if (machine->profile().family == Family::kMlx5) sizes.max_wr = std::max(sizes.max_wr, 1U);
  if (sizes.max_wr < 1 || sizes.max_wr > kMaxReceiveRequests ||
      sizes.max_sge > machine->profile().max_segments) {
    return Refuse(EINVAL, "a shared receive queue has 1 to {} requests, of up to {} segments",
                  kMaxReceiveRequests, machine->profile().max_segments);
  }
  if (const int error = machine->RefuseCreation(internal::Fault::kResourceError); error != 0) {
    return Refused{error};
  }
  auto* shared = new SharedReceiveQueue{};
  shared->context = domain->context;
  shared->srq_context = initial->srq_context;
  shared->pd = domain;
  shared->handle = machine->NextSerial() & 0xffffff;
  shared->queue.max_requests = sizes.max_wr = std::bit_ceil(sizes.max_wr);
  shared->queue.max_segments = sizes.max_sge = std::max(sizes.max_sge, 1U);
  ++static_cast<Domain*>(domain)->users;
  return shared;
}

int ibv_modify_srq(ibv_srq* queue, ibv_srq_attr* changes, int mask) {
  const Command machine(queue->context);
  if (const int error = machine.RefuseIfGone()) return error;
  auto& own = *static_cast<SharedReceiveQueue*>(queue);
  const uint32_t size = (mask & IBV_SRQ_MAX_WR) != 0 ? changes->max_wr : own.queue.max_requests;
  const uint32_t limit = (mask & IBV_SRQ_LIMIT) != 0 ? changes->srq_limit : own.limit;
  if (size < std::max<size_t>({1, own.queue.posted.size(), limit}) || size > kMaxReceiveRequests) {
    return Refuse(EINVAL,
                  "ibv_modify_srq: max_wr must cover the limit and what is posted, up to {}",
                  kMaxReceiveRequests);
  }
  own.queue.max_requests = size;
  own.limit = limit;
  return 0;
}

int ibv_query_srq(ibv_srq* queue, ibv_srq_attr* attributes) {
  const Command machine(queue->context);
  if (const int error = machine.RefuseIfGone()) return error;
  const auto& own = *static_cast<SharedReceiveQueue*>(queue);
  *attributes = {
      .max_wr = own.queue.max_requests, .max_sge = own.queue.max_segments, .srq_limit = own.limit};
  return 0;
}

int ibv_destroy_srq(ibv_srq* queue) {
  Command machine(queue->context);
  if (const int error = machine.RefuseDestruction(queue)) return error;
  auto* own = static_cast<SharedReceiveQueue*>(queue);
  if (own->users > 0)
    return Refuse(EBUSY, "ibv_destroy_srq: a queue pair still uses it; destroy that first");
  machine->DropEvents(queue->context, queue);
  machine.AwaitAcknowledgements("ibv_destroy_srq", own->events_given, own->events_completed);
  --static_cast<Domain*>(own->pd)->users;
  delete own;
  return 0;
}

}  // extern "C"
}  // namespace fenceline::nic
