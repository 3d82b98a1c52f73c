// What a send queue refuses at once. The rest of a request's faults come out as completions.
#include "soft/nic/log.h"
#include "soft/nic/machine.h"
#include "soft/nic/opcodes.h"
#include "soft/nic/queue_pair.h"
#include "soft/nic/transitions.h"

namespace fenceline::nic {
namespace {

bool Offers(Service service, unsigned opcode) {
  const bool plain_send = opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM;
  if (opcode == IBV_WR_ATOMIC_WRITE) return service == Service::kRc;
  switch (service) {
    case Service::kRc: return opcode <= IBV_WR_SEND_WITH_INV;
    case Service::kUc: return IsSend(opcode) || IsWrite(opcode) || IsLocal(opcode);
    case Service::kUd: return plain_send;
    case Service::kDcInitiator: return opcode <= IBV_WR_SEND_WITH_INV;
    case Service::kSrd: return plain_send || IsWrite(opcode) || opcode == IBV_WR_RDMA_READ;
    default: return false;
  }
}

}  // namespace

int Sender::CheckOpcode(const Request::Work& work) const {
  if (!Offers(pair_.service(), work.opcode)) {
    return Refuse(EINVAL, "queue pair {:#x} is {}, which cannot do {}", pair_.number(),
                  ServiceName(pair_.service()), OpcodeName(work.opcode));
  }
  if (!pair_.is_connected() && !IsLocal(work.opcode) && !work.has_target) {
    return Refuse(EINVAL, "a request on queue pair {:#x} has no address", pair_.number());
  }
  if (!machine_.profile().is_efa()) return 0;
  if ((work.flags & IBV_SEND_SIGNALED) == 0 && !pair_.signals_all) {
    return Refuse(EINVAL, "EFA takes only signalled requests");
  }
  if ((work.flags & ~(IBV_SEND_SIGNALED | IBV_SEND_INLINE)) != 0) {
    return Refuse(EINVAL, "EFA takes no flags but IBV_SEND_SIGNALED and IBV_SEND_INLINE");
  }
  return 0;
}

int Sender::CheckData(const Request& request) const {
  const unsigned opcode = request.work.opcode;
  const ibv_qp_cap& sizes = pair_.attributes.cap;
  const bool is_efa = machine_.profile().is_efa();
  const uint32_t segments =
      is_efa && !IsSend(opcode) ? machine_.profile().max_rdma_segments : sizes.max_send_sge;
  if (request.list.size() > segments) {
    return Refuse(EINVAL, "a request has {} segments, and queue pair {:#x} takes {}",
                  request.list.size(), pair_.number(), segments);
  }
  if (request.inline_bytes.size() > sizes.max_inline_data) {
    return Refuse(EINVAL, "a request has {} bytes inline, and max_inline_data is {}",
                  request.inline_bytes.size(), sizes.max_inline_data);
  }
  if (!request.inline_bytes.empty() && (Fetches(opcode) || (is_efa && !IsSend(opcode)))) {
    return Refuse(EINVAL, "{} cannot have inline data", OpcodeName(opcode));
  }
  return 0;
}

int Sender::Check(Request& request, size_t ahead) {
  if (machine_.abandoned()) return machine_.RefuseInChild();
  const ibv_qp_state state = pair_.state();
  const bool can_send = state == IBV_QPS_RTS || state == IBV_QPS_SQD;
  if (state == IBV_QPS_RESET || (machine_.profile().is_efa() && !can_send)) {
    return Refuse(EINVAL, "queue pair {:#x} takes no send in {}", pair_.number(), StateName(state));
  }
  if (state == IBV_QPS_INIT || state == IBV_QPS_RTR) {
    Explain("queue pair {:#x} is in {}. The request waits for RTS; other NICs would lose it",
            pair_.number(), StateName(state));
  }
  if (const int error = CheckOpcode(request.work); error != 0) return error;
  if (const int error = CheckData(request); error != 0) return error;
  if (slots_used_ + ahead >= pair_.attributes.cap.max_send_wr) {
    return Refuse(ENOMEM,
                  "the send queue of queue pair {:#x} is full with its {} requests. A slot is "
                  "freed only when its completion, or a later one, is polled",
                  pair_.number(), pair_.attributes.cap.max_send_wr);
  }
  return machine_.faults().OnPost(pair_, request);
}

void Sender::Take(Request& request) {
  if (spare_.empty()) spare_.emplace_back();
  waiting_.splice(waiting_.end(), spare_, spare_.begin());
  Request& taken = waiting_.back();
  std::swap(taken, request);
  ++slots_used_;
  taken.state.serial = machine_.NextSerial();
  taken.state.total = taken.inline_bytes.size();
  for (const ibv_sge& entry : taken.list) taken.state.total += entry.length;
  if (pair_.state() == IBV_QPS_ERR || pair_.state() == IBV_QPS_SQE) return Flush();
  // SRD promises no order, and programs should find that out here.
  if (pair_.service() == Service::kSrd && machine_.random().Below(8) == 0) {
    const Duration detour = std::chrono::microseconds(1 + machine_.random().Below(20));
    taken.state.not_before = std::max(taken.state.not_before, Machine::Now() + detour);
  }
  machine_.Activate(pair_);
}

}  // namespace fenceline::nic
