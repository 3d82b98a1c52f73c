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

// For a fence, UCX reads with a key that only mlx5's DEVX would have made valid. A read of no bytes
// needs no key, and is as good a fence.
void MendFenceOfUcx(Request& request) {
  const Request::Work& work = request.work;
  if (work.opcode == IBV_WR_RDMA_READ && work.key == 0xff && work.address == 0 &&
      request.list.size() == 1 && request.list.front().length == 8) {
    request.list.clear();
  }
}

}  // namespace

int Sender::RefusePost(const Request::Work& work, Bug bug, int error,
                       std::string_view reason) const {
  ReportOn(work, bug, "is refused", reason);
  return Refused{error};
}

int Sender::CheckOpcode(const Request::Work& work) const {
  const auto refuse = [&](std::string_view reason) {
    return RefusePost(work, Bug::kRequest, EINVAL, reason);
  };
  if (!Offers(pair_.service(), work.opcode)) {
    return refuse(fmt::format("{} cannot do that", ServiceName(pair_.service())));
  }
  if (!pair_.is_connected() && !IsLocal(work.opcode) && !work.has_target)
    return refuse("it has no address");
  if (!machine_.profile().is_efa()) return 0;
  if ((work.flags & IBV_SEND_SIGNALED) == 0 && !pair_.signals_all) {
    return refuse("EFA takes only signalled requests");
  }
  if ((work.flags & ~(IBV_SEND_SIGNALED | IBV_SEND_INLINE)) != 0) {
    return refuse("EFA takes no flags but IBV_SEND_SIGNALED and IBV_SEND_INLINE");
  }
  return 0;
}

int Sender::CheckData(const Request& request) const {
  const auto refuse = [&](std::string_view reason) {
    return RefusePost(request.work, Bug::kRequest, EINVAL, reason);
  };
  const unsigned opcode = request.work.opcode;
  const ibv_qp_cap& sizes = pair_.attributes.cap;
  const bool is_efa = machine_.profile().is_efa();
  const uint32_t segments =
      is_efa && !IsSend(opcode) ? machine_.profile().max_rdma_segments : sizes.max_send_sge;
  if (request.list.size() > segments) {
    return refuse(fmt::format("it has {} segments, and the queue pair takes {}",
                              request.list.size(), segments));
  }
  if (request.inline_bytes.size() > sizes.max_inline_data) {
    return refuse(fmt::format("it has {} bytes inline, and max_inline_data is {}",
                              request.inline_bytes.size(), sizes.max_inline_data));
  }
  if (!request.inline_bytes.empty() && (Fetches(opcode) || (is_efa && !IsSend(opcode)))) {
    return refuse("it cannot have inline data");
  }
  return 0;
}

int Sender::Check(Request& request, size_t ahead) {
  if (machine_.abandoned()) return machine_.RefuseInChild();
  const ibv_qp_state state = pair_.state();
  const bool can_send = state == IBV_QPS_RTS || state == IBV_QPS_SQD;
  const auto describe_state = [&] {
    return fmt::format("the queue pair is in {}; move it to RTS first", StateName(state));
  };
  if (state == IBV_QPS_RESET || (machine_.profile().is_efa() && !can_send)) {
    return RefusePost(request.work, pair_.has_failed_unseen() ? Bug::kNone : Bug::kState, EINVAL,
                      describe_state());
  }
  if (state == IBV_QPS_INIT || state == IBV_QPS_RTR) {
    ReportOn(request.work, Bug::kState, "waits, where other NICs would lose it", describe_state());
  }
  if (state == IBV_QPS_RTS && pair_.service() == Service::kRc && Fetches(request.work.opcode) &&
      pair_.attributes.max_rd_atomic == 0) {
    ReportOn(request.work, Bug::kState, "would hang on some NICs",
             "max_rd_atomic, or initiator_depth, is 0");
  }
  if (const int error = CheckOpcode(request.work); error != 0) return error;
  if (const int error = CheckData(request); error != 0) return error;
  if (slots_used_ + ahead >= pair_.attributes.cap.max_send_wr) {
    return RefusePost(
        request.work, BugOfFullQueue(pair_.qp_base.pd), ENOMEM,
        fmt::format("the send queue is full with its {} requests. A slot is freed only when its "
                    "completion, or a later one, is polled",
                    pair_.attributes.cap.max_send_wr));
  }
  return machine_.faults().OnPost(pair_, request);
}

void Sender::Take(Request& request) {
  if (spare_.empty()) spare_.emplace_back();
  waiting_.splice(waiting_.end(), spare_, spare_.begin());
  Request& taken = waiting_.back();
  std::swap(taken, request);
  MendFenceOfUcx(taken);
  static_cast<Domain*>(pair_.qp_base.pd)->may_be_done.store(true, std::memory_order_relaxed);
  ++slots_used_;
  taken.state.serial = machine_.NextSerial();
  taken.state.total = taken.inline_bytes.size();
  for (const ibv_sge& entry : taken.list) taken.state.total += entry.length;
  if (pair_.state() == IBV_QPS_ERR || pair_.state() == IBV_QPS_SQE) return Flush();
  machine_.buffers().OnPost(pair_, taken);
  // SRD promises no order, and programs should find that out here.
  if (pair_.service() == Service::kSrd && machine_.random().Below(8) == 0) {
    const Duration detour = std::chrono::microseconds(1 + machine_.random().Below(20));
    taken.state.not_before = std::max(taken.state.not_before, Machine::Now() + detour);
  }
  machine_.Activate(pair_);
}

}  // namespace fenceline::nic
