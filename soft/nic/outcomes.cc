// From the responder's word, or its silence, to a request's completion.
#include <algorithm>

#include "soft/nic/log.h"
#include "soft/nic/machine.h"
#include "soft/nic/opcodes.h"
#include "soft/nic/queue_pair.h"

namespace fenceline::nic {
namespace {

constexpr uint8_t kRetryForEver = 7;
constexpr uint8_t kSrdReceiverTimer = 8;

// 0.01 ms, 0.02, 0.03, 0.04, 0.06, 0.08, 0.12 and so on. Zero is the longest.
Duration ReceiverPause(unsigned code) {
  if (code == 0) code = 32;
  const int64_t steps = code == 1 ? 1 : int64_t{code % 2 == 0 ? 2 : 3} << (code / 2 - 1);
  return std::chrono::microseconds(10 * steps);
}

ibv_wc_status StatusOf(Verdict verdict) {
  switch (verdict) {
    case Verdict::kBadAccess: return IBV_WC_REM_ACCESS_ERR;
    case Verdict::kInvalid:
    case Verdict::kTooLong: return IBV_WC_REM_INV_REQ_ERR;
    default: return IBV_WC_REM_OP_ERR;
  }
}

ibv_wc_opcode CompletionOpcode(unsigned opcode, bool is_efa) {
  switch (opcode) {
    case IBV_WR_RDMA_WRITE:
    case IBV_WR_RDMA_WRITE_WITH_IMM: return IBV_WC_RDMA_WRITE;
    case IBV_WR_RDMA_READ: return is_efa ? IBV_WC_SEND : IBV_WC_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP: return IBV_WC_COMP_SWAP;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return IBV_WC_FETCH_ADD;
    case IBV_WR_ATOMIC_WRITE: return IBV_WC_ATOMIC_WRITE;
    case IBV_WR_LOCAL_INV: return IBV_WC_LOCAL_INV;
    case IBV_WR_BIND_MW: return IBV_WC_BIND_MW;
    default: return IBV_WC_SEND;
  }
}

}  // namespace

void Sender::OnResponse(const Packet& response, std::span<const std::byte> payload, TimePoint now) {
  const auto answered = [&](const Request& each) { return each.state.serial == response.serial; };
  auto request = std::ranges::find_if(flying_, answered);
  if (request == flying_.end()) {
    request = std::ranges::find_if(waiting_, answered);
    if (request == waiting_.end()) return;
  }
  if (request->state.attempt != response.attempt || request->state.spent) return;
  if (response.verdict == Verdict::kDone) return OnData(request, response, payload, now);
  const std::string_view reason(reinterpret_cast<const char*>(payload.data()), payload.size());
  Rewind(request, response.offset);
  if (response.verdict == Verdict::kSilent) return OnSilence(request, reason, now, response.bug);
  if (response.verdict == Verdict::kNotReady) {
    return OnNotReady(request, response.operand, reason, now);
  }
  Fail(request,
       {StatusOf(response.verdict), "at the responder, " + std::string(reason), response.bug});
}

void Sender::OnData(Entry request, const Packet& response, std::span<const std::byte> payload,
                    TimePoint now) {
  if (IsAtomic(response.opcode)) payload = std::as_bytes(std::span(&response.operand, 1));
  if (!payload.empty()) {
    machine_.buffers().CompareAll();
    const Judgement memory = ResolveLocal(*request, response.offset, payload.size());
    if (!memory.ok()) return Fail(request, {IBV_WC_LOC_PROT_ERR, memory.reason, memory.bug});
    machine_.keys().Scatter(payload.data());
  }
  if (response.is_last()) Succeed(request, now);
}

// The responder has dropped all that followed on an ordered transport.
void Sender::Rewind(Entry request, uint32_t offset) {
  if (pair_.service() != Service::kSrd) {
    if (!waiting_.empty()) waiting_.front().state.sent = waiting_.front().state.attempt = 0;
    for (Request& later : flying_) {
      later.state.sent = later.state.attempt = 0;
      later.state.flying = false;
    }
    waiting_.splice(waiting_.begin(), flying_);
  } else if (std::exchange(request->state.flying, false)) {
    waiting_.splice(waiting_.end(), flying_, request);
  }
  request->state.sent = offset;
  request->state.attempt = 0;
  request->state.deadline = kNever;
}

void Sender::OnNotReady(Entry request, uint8_t timer, std::string_view reason, TimePoint now) {
  const uint8_t allowed = pair_.attributes.rnr_retry;
  Request::State& state = request->state;
  if (allowed != kRetryForEver && state.receiver_retries >= allowed) {
    // libfabric takes it for back pressure on EFA.
    const Bug bug = machine_.profile().is_efa() ? Bug::kNone : Bug::kOverrun;
    return Fail(
        request,
        {IBV_WC_RNR_RETRY_EXC_ERR,
         fmt::format("{}; post receives ahead of the sends, or raise rnr_retry", reason), bug});
  }
  if (allowed == kRetryForEver && state.receiver_retries == 0) {
    Explain("queue pair {:#x} waits, because {}", pair_.number(), reason);
  }
  state.receiver_retries = std::min<uint8_t>(state.receiver_retries + 1, kRetryForEver);
  state.not_before =
      now + ReceiverPause(pair_.service() == Service::kSrd ? kSrdReceiverTimer : timer);
}

void Sender::OnSilence(Entry request, std::string_view reason, TimePoint now, Bug bug) {
  Request::State& state = request->state;
  if (!pair_.is_reliable()) {
    Explain("a message of queue pair {:#x} is lost: {}", pair_.number(), reason);
    return Succeed(request, now);
  }
  if (machine_.profile().flaw == Flaw::kSilentPeer) {
    state.not_before = state.deadline = kNever;
    return;
  }
  if (pair_.service() == Service::kSrd) {
    // A NIC that is there answers for a queue pair that is not.
    const bool nic_answers = request->work.path.nic != kNowhere && !machine_.IsDown(pair_.nic());
    return Fail(request, {nic_answers ? IBV_WC_REM_INV_RD_REQ_ERR : IBV_WC_RESP_TIMEOUT_ERR,
                          std::string(reason)});
  }
  const ibv_qp_attr& attributes = pair_.attributes;
  if (attributes.timeout == 0) {
    Explain("queue pair {:#x} waits for ever, as its timeout is 0: {}", pair_.number(), reason);
    state.not_before = kNever;
    return;
  }
  state.attempt = 0;
  state.not_before = now + Duration(int64_t{4096} << attributes.timeout);
  if (state.retries++ < attributes.retry_cnt) return;
  state.doom = {IBV_WC_RETRY_EXC_ERR, std::string(reason), bug};
  state.spent = true;
}

void Sender::OnWireLost(uint32_t slot, TimePoint now) {
  const auto is_lost = [&](const Request& request) {
    return request.state.attempt != 0 && request.state.slot == slot && !request.state.spent;
  };
  for (std::list<Request>* list : {&flying_, &waiting_}) {
    for (auto request = std::ranges::find_if(*list, is_lost); request != list->end();
         request = std::ranges::find_if(*list, is_lost)) {
      Rewind(request, 0);
      OnSilence(request, "the peer's process has ended", now);
    }
  }
}

void Sender::Succeed(Entry request, TimePoint now) {
  Request::State& state = request->state;
  if (IsToGroup(request->work) && state.slot != 0) {
    state.sent = 0;
    state.slot = machine_.multicast().NextSlot(state.slot, now);
    if (state.slot != 0) return;
  }
  if (state.corrupt && state.total > 0) {
    ResolveLocal(*request, machine_.faults().random().Below(state.total), 1);
    for (const iovec& part : machine_.keys().parts()) *static_cast<uint8_t*>(part.iov_base) ^= 1;
  }
  if (!state.doom) return Complete(request, IBV_WC_SUCCESS);
  if (state.flying) Rewind(request, 0);
  state.spent = true;
  state.deadline = kNever;
  state.not_before = internal::Later(now, state.linger);
}

void Sender::ReportOn(const Request::Work& work, Bug bug, std::string_view outcome,
                      std::string_view reason) const {
  Report(bug, "{} with wr_id {} on queue pair {:#x} {}: {}", OpcodeName(work.opcode), work.id,
         pair_.number(), outcome, reason);
}

void Sender::Fail(Entry request, const Mishap& mishap) {
  ReportOn(request->work, mishap.bug,
           fmt::format("failed with \"{}\"", ibv_wc_status_str(mishap.status)), mishap.reason);
  Straggle(*request, Flaw::kLateFailure, IBV_WR_RDMA_READ);
  Complete(request, mishap.status);
  pair_.OnSendError();
}

void Sender::Complete(Entry request, ibv_wc_status status) {
  const Request::Work& work = request->work;
  const bool is_efa = machine_.profile().is_efa();
  ++unreported_;
  if (status != IBV_WC_SUCCESS || pair_.signals_all || (work.flags & IBV_SEND_SIGNALED) != 0) {
    Completion completion{
        .pair = &pair_, .slots = std::exchange(unreported_, 0), .serial = request->state.serial};
    ibv_wc& entry = completion.entry;
    entry.wr_id = work.id;
    entry.status = status;
    entry.qp_num = pair_.number();
    entry.vendor_err = machine_.VendorCode(status);
    if (status == IBV_WC_SUCCESS || is_efa) entry.opcode = CompletionOpcode(work.opcode, is_efa);
    if (status == IBV_WC_SUCCESS && !is_efa) entry.byte_len = request->state.total;
    pair_.send_queue().Push(completion);
  }
  spare_.splice(spare_.begin(), ListOf(request), request);
}

void Sender::Flush() {
  machine_.buffers().Forget(pair_);
  StraggleFirst();
  while (!flying_.empty()) Complete(flying_.begin(), IBV_WC_WR_FLUSH_ERR);
  while (!waiting_.empty()) Complete(waiting_.begin(), IBV_WC_WR_FLUSH_ERR);
}

void Sender::Reset() {
  machine_.buffers().Forget(pair_);
  StraggleFirst();
  waiting_.clear();
  flying_.clear();
  slots_used_ = unreported_ = 0;
  refuses_until = {};
  path_removed = false;
}

}  // namespace fenceline::nic
