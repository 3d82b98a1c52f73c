// The ibv_wr_ calls. They fill a draft, which ibv_wr_complete() posts whole or not at all.
#include "soft/nic/api/common.h"
#include "soft/nic/opcodes.h"

namespace fenceline::nic {
namespace {

// mlx5 finishes a DC request only at its second setter, so both are needed even for no bytes.
void FinishRequest(QueuePair& pair) {
  Draft& draft = pair.draft;
  if (draft.count == 0 || draft.has_data || draft.error != 0) return;
  const unsigned opcode = draft.requests[draft.count - 1].work.opcode;
  if (IsLocal(opcode)) return;
  draft.error =
      Refuse(Bug::kRequest, EINVAL, "{} was built with no ibv_wr_set_sge or ibv_wr_set_inline_data",
             OpcodeName(opcode));
}

Request::Work& Build(ibv_qp_ex* extended, ibv_wr_opcode opcode, uint64_t flag) {
  QueuePair& pair = QueuePair::Of(extended);
  Draft& draft = pair.draft;
  FinishRequest(pair);
  if ((pair.builders & flag) == 0 && draft.error == 0) {
    draft.error = Refuse(Bug::kRequest, EINVAL, "{} is not among the queue pair's send_ops_flags",
                         OpcodeName(opcode));
  }
  if (draft.count == draft.requests.size()) draft.requests.emplace_back();
  Request& request = draft.requests[draft.count++];
  request.Clear();
  draft.has_data = false;
  request.work.id = pair.wr_id;
  request.work.flags = pair.wr_flags;
  request.work.opcode = opcode;
  return request.work;
}

Request::Work& BuildRemote(ibv_qp_ex* pair, ibv_wr_opcode opcode, uint64_t flag, uint32_t key,
                           uint64_t address) {
  Request::Work& work = Build(pair, opcode, flag);
  work.key = key;
  work.address = address;
  return work;
}

// Null if no builder came first.
Request* LastBuilt(QueuePair& pair) {
  if (pair.draft.count > 0) return &pair.draft.requests[pair.draft.count - 1];
  pair.draft.error =
      Refuse(Bug::kRequest, EINVAL, "a setter was called before any builder, such as ibv_wr_send");
  return nullptr;
}

void SetSegments(ibv_qp_ex* pair, size_t count, const ibv_sge* list) {
  QueuePair::Of(pair).draft.has_data = true;
  if (Request* request = LastBuilt(QueuePair::Of(pair))) request->list.assign(list, list + count);
}

void SetInline(ibv_qp_ex* pair, size_t count, const ibv_data_buf* list) {
  QueuePair::Of(pair).draft.has_data = true;
  Request* request = LastBuilt(QueuePair::Of(pair));
  if (request == nullptr) return;
  for (const ibv_data_buf& part : std::span(list, count))
    AppendInline(*request, part.addr, part.length);
}

void StartDraft(ibv_qp_ex* pair) {
  Draft& draft = QueuePair::Of(pair).draft;
  draft.lock.lock();
  draft.count = 0;
  draft.error = 0;
}

int PostDraft(ibv_qp_ex* extended) {
  QueuePair& pair = QueuePair::Of(extended);
  Draft& draft = pair.draft;
  const std::lock_guard started(draft.lock, std::adopt_lock);
  FinishRequest(pair);
  const Entered machine(pair.qp_base.context);
  if (machine.is_gone()) return draft.error;
  for (size_t i = 0; i < draft.count && draft.error == 0; ++i) {
    draft.error = pair.sender().Check(draft.requests[i], i);
  }
  for (size_t i = 0; i < draft.count && draft.error == 0; ++i)
    pair.sender().Take(draft.requests[i]);
  machine->WorkAfterPost();
  return draft.error;
}

void InstallOneSidedBuilders(QueuePair& functions) {
  functions.wr_rdma_read = [](ibv_qp_ex* pair, uint32_t key, uint64_t address) {
    BuildRemote(pair, IBV_WR_RDMA_READ, IBV_QP_EX_WITH_RDMA_READ, key, address);
  };
  functions.wr_rdma_write = [](ibv_qp_ex* pair, uint32_t key, uint64_t address) {
    BuildRemote(pair, IBV_WR_RDMA_WRITE, IBV_QP_EX_WITH_RDMA_WRITE, key, address);
  };
  functions.wr_rdma_write_imm = [](ibv_qp_ex* pair, uint32_t key, uint64_t address, __be32 data) {
    BuildRemote(pair, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, key, address)
        .immediate = data;
  };
  functions.wr_atomic_fetch_add = [](ibv_qp_ex* pair, uint32_t key, uint64_t address,
                                     uint64_t add) {
    BuildRemote(pair, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, key,
                address)
        .operand = add;
  };
  functions.wr_atomic_cmp_swp = [](ibv_qp_ex* pair, uint32_t key, uint64_t address,
                                   uint64_t compare, uint64_t swap) {
    Request::Work& work = BuildRemote(pair, IBV_WR_ATOMIC_CMP_AND_SWP,
                                      IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP, key, address);
    work.operand = compare;
    work.swap = swap;
  };
  functions.wr_atomic_write = [](ibv_qp_ex* pair, uint32_t key, uint64_t address,
                                 const void* word) {
    BuildRemote(pair, IBV_WR_ATOMIC_WRITE, IBV_QP_EX_WITH_ATOMIC_WRITE, key, address);
    const ibv_data_buf data{.addr = const_cast<void*>(word), .length = sizeof(uint64_t)};
    SetInline(pair, 1, &data);
  };
  functions.wr_bind_mw = [](ibv_qp_ex* pair, ibv_mw* window, uint32_t key,
                            const ibv_mw_bind_info* range) {
    Build(pair, IBV_WR_BIND_MW, IBV_QP_EX_WITH_BIND_MW).binding = BindingOf(*window, key, *range);
  };
  functions.wr_local_inv = [](ibv_qp_ex* pair, uint32_t key) {
    Build(pair, IBV_WR_LOCAL_INV, IBV_QP_EX_WITH_LOCAL_INV).immediate = key;
  };
}

}  // namespace

void SetDraftTarget(QueuePair& pair, ibv_ah* handle, uint32_t target, uint64_t secret) {
  if (Request* request = LastBuilt(pair)) SetTarget(request->work, handle, target, secret);
}

void InstallBuilders(QueuePair& functions) {
  functions.wr_start = StartDraft;
  functions.wr_complete = PostDraft;
  functions.wr_abort = [](ibv_qp_ex* pair) { QueuePair::Of(pair).draft.lock.unlock(); };
  InstallOneSidedBuilders(functions);
  functions.wr_send = [](ibv_qp_ex* pair) { Build(pair, IBV_WR_SEND, IBV_QP_EX_WITH_SEND); };
  functions.wr_send_imm = [](ibv_qp_ex* pair, __be32 data) {
    Build(pair, IBV_WR_SEND_WITH_IMM, IBV_QP_EX_WITH_SEND_WITH_IMM).immediate = data;
  };
  functions.wr_send_inv = [](ibv_qp_ex* pair, uint32_t key) {
    Build(pair, IBV_WR_SEND_WITH_INV, IBV_QP_EX_WITH_SEND_WITH_INV).immediate = key;
  };
  functions.wr_set_ud_addr = [](ibv_qp_ex* pair, ibv_ah* handle, uint32_t target, uint32_t qkey) {
    QueuePair& own = QueuePair::Of(pair);
    if (own.service() != Service::kDcInitiator) SetDraftTarget(own, handle, target, qkey);
  };
  functions.wr_set_sge_list = SetSegments;
  functions.wr_set_sge = [](ibv_qp_ex* pair, uint32_t key, uint64_t address, uint32_t bytes) {
    const ibv_sge entry{.addr = address, .length = bytes, .lkey = key};
    SetSegments(pair, 1, &entry);
  };
  functions.wr_set_inline_data_list = SetInline;
  functions.wr_set_inline_data = [](ibv_qp_ex* pair, void* data, size_t bytes) {
    const ibv_data_buf part{.addr = data, .length = bytes};
    SetInline(pair, 1, &part);
  };
}

}  // namespace fenceline::nic
