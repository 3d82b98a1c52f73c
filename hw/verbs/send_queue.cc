#include "hw/verbs/send_queue.h"

#include <endian.h>

#include <algorithm>

namespace fenceline::internal {
namespace {

// So that a long chain shows progress, and frees its buffers as it goes.
constexpr size_t kSignalEveryBytes = size_t{256} << 10;

WorkError Classify(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_SUCCESS: return WorkError::kNone;
    case IBV_WC_WR_FLUSH_ERR: return WorkError::kFlushed;
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RESP_TIMEOUT_ERR: return WorkError::kRetryExceeded;
    case IBV_WC_RNR_RETRY_EXC_ERR: return WorkError::kReceiverNotReady;
    case IBV_WC_REM_ACCESS_ERR: return WorkError::kRemoteAccess;
    case IBV_WC_LOC_PROT_ERR: return WorkError::kLocalProtection;
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_REM_INV_REQ_ERR: return WorkError::kLength;
    default: return WorkError::kOther;
  }
}

}  // namespace

SendQueue::SendQueue(Adapter& adapter, Card& card, CardUser& user, bool receives)
    : adapter_(adapter),
      card_(card),
      receives_(receives),
      number_(card.Join(adapter, user, receives)),
      ring_(card.shape().send_depth) {}

SendQueue::~SendQueue() {
  card_.Leave(number_, receives_);
  card_.Refund(in_flight());
}

void SendQueue::Fill(ibv_send_wr& request, const Work& work, ibv_sge* segments,
                     size_t& unsignalled_bytes) {
  request = {};
  request.sg_list = segments;
  size_t bytes = 0;
  for (const Segment& segment : work.local) bytes += segment.bytes;
  const auto is_host = [&](const Segment& segment) {
    return card_.regions().IsHostMemory(segment.region);
  };
  const bool is_inline = bytes <= card_.shape().inline_bytes && work.opcode != Opcode::kRead &&
                         std::ranges::all_of(work.local, is_host);
  if (is_inline) request.send_flags |= IBV_SEND_INLINE;
  for (const Segment& segment : work.local) {
    // Some NICs take a length of zero for 2 GiB.
    if (segment.bytes > 0)
      segments[request.num_sge++] = card_.regions().Describe(segment, is_inline);
  }
  request.opcode = work.opcode == Opcode::kSend   ? IBV_WR_SEND
                   : work.opcode == Opcode::kRead ? IBV_WR_RDMA_READ
                   : work.has_immediate           ? IBV_WR_RDMA_WRITE_WITH_IMM
                                                  : IBV_WR_RDMA_WRITE;
  request.imm_data = htobe32(work.immediate);
  request.wr.rdma = {.remote_addr = work.remote.address,
                     .rkey = static_cast<uint32_t>(work.remote.key)};
  unsignalled_bytes += bytes;
  if (unsignalled_bytes < kSignalEveryBytes) return;
  unsignalled_bytes = 0;
  request.send_flags |= IBV_SEND_SIGNALED;
}

// One chain, and so one doorbell. Operations complete in order, so the last one's entry speaks for
// those before it.
std::span<ibv_send_wr> SendQueue::Chain(std::span<const Work> batch, std::span<const OpId> ops) {
  const size_t count = std::min(batch.size(), card_.Allowance(posted_ - completed_));
  if (count == 0) return {};
  std::vector<ibv_send_wr>& requests = card_.requests;
  const size_t width = card_.shape().max_segments;
  requests.resize(std::max(requests.size(), count));
  card_.segments.resize(requests.size() * width);
  size_t unsignalled_bytes = 0;
  for (size_t i = 0; i < count; ++i) {
    FL_CHECK(batch[i].local.size() <= width);
    Fill(requests[i], batch[i], &card_.segments[i * width], unsignalled_bytes);
    const uint32_t serial = posted_ + i;
    requests[i].wr_id = uint64_t{number_} << 32 | serial;
    requests[i].next = i + 1 < count ? &requests[i + 1] : nullptr;
    ring_[serial & (ring_.size() - 1)] = ops[i];
  }
  requests[count - 1].send_flags |= IBV_SEND_SIGNALED;
  posted_ += count;
  card_.Spend(count);
  return std::span(requests).first(count);
}

WorkError SendQueue::OnCompletion(const ibv_wc& entry) {
  const uint32_t count = static_cast<uint32_t>(entry.wr_id) - completed_ + 1;
  if (count == 0 || count > posted_ - completed_) return WorkError::kNone;
  const size_t mask = ring_.size() - 1;
  const WorkError error = Classify(entry.status);
  const int code = static_cast<int>(entry.status);
  // A NIC may flush unsignalled work without a word, so only a success vouches for it. The cause is
  // reported first.
  if (error != WorkError::kNone) adapter_.Complete(ring_[entry.wr_id & mask], error, code);
  for (uint32_t i = 0; i < count; ++i) {
    adapter_.Complete(ring_[completed_++ & mask],
                      error == WorkError::kNone ? WorkError::kNone : WorkError::kFlushed);
  }
  card_.Refund(count);
  return error;
}

}  // namespace fenceline::internal
