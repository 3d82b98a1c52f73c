#include "hw/fabric/queues.h"

#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "hw/fabric/port_call.h"

namespace fenceline::internal {
namespace {

constexpr size_t kReceiveBuffers = 256;
// Off the page size, so that the buffers' first lines do not share one cache set.
constexpr size_t kBufferStride = kFabricSendBytes + kCacheLineBytes;
constexpr size_t kQueueEntries = 4096;
// Joining longer writes saves nothing, and delays the first one's completion.
constexpr size_t kLongestJoinedBytes = size_t{128} << 10;

bool IsPlainWrite(const Work& work) {
  return work.opcode == Opcode::kWrite && !work.has_immediate && work.local.size() == 1 &&
         work.local[0].bytes > 0 && work.local[0].bytes <= kLongestJoinedBytes;
}

}  // namespace

WorkError Classify(int fabric_error) {
  switch (fabric_error) {
    case FI_ECANCELED: return WorkError::kFlushed;
    case FI_ETIMEDOUT:
    case FI_ECONNABORTED: return WorkError::kRetryExceeded;
    case FI_ENORX: return WorkError::kReceiverNotReady;
    case FI_EACCES:
    case FI_EKEYREJECTED:
    case FI_ENOKEY:
    case FI_EINVAL: return WorkError::kRemoteAccess;
    case FI_EMSGSIZE:
    case FI_ETRUNC: return WorkError::kLength;
    case FI_ENOTCONN:
    case FI_ECONNREFUSED:
    case FI_ECONNRESET:
    case FI_ESHUTDOWN:
    case FI_EHOSTUNREACH: return WorkError::kUnreachable;
    default: return WorkError::kOther;
  }
}

Result<std::unique_ptr<Queues>> Queues::Open(Adapter& adapter, std::shared_ptr<Domain> domain,
                                             const FabricProfile& profile) {
  auto queues = std::make_unique<Queues>(adapter, std::move(domain));
  const fi_info& info = queues->domain_->info();
  const int result = queues->OpenQueue(profile);
  if (result != 0) return FabricFailure("cannot open a completion queue", result);
  if (profile.inject_is_final) queues->inject_bytes_ = info.tx_attr->inject_size;
  queues->acknowledges_runs_ = profile.acknowledges_runs;
  if (profile.joins_writes) {
    queues->max_joined_ =
        std::min({kMaxJoined, info.tx_attr->iov_limit, info.tx_attr->rma_iov_limit});
  }

  queues->receives_.resize(std::min(kReceiveBuffers, info.rx_attr->size));
  Result<Pages> buffers = Pages::Allocate(queues->receives_.size() * kBufferStride);
  if (!buffers.ok()) return buffers.status();
  queues->buffers_ = std::move(*buffers);
  if (queues->domain_->needs_descriptors()) {
    Result<Fid<fid_mr>> region =
        queues->domain_->RegisterLocal({.bytes = queues->buffers_.bytes()});
    if (!region.ok()) return region.status();
    queues->buffers_region_ = std::move(*region);
  }
  for (Context& context : queues->receives_) {
    context.buffer = queues->buffers_.bytes().data() + queues->spent_.size() * kBufferStride;
    queues->spent_.push_back(&context);
  }
  return queues;
}

int Queues::OpenQueue(const FabricProfile& profile) {
  fi_cq_attr attributes{};
  // EFA has no guard against an overrun. Each arrival takes a receive; see SetEfaOptions().
  const fi_info& info = domain_->info();
  attributes.size =
      profile.nic ? info.tx_attr->size + info.rx_attr->size + kQueueEntries : kQueueEntries;
  needs_blocking_read_ = profile.sleep == FabricProfile::Sleep::kAfterBlockingRead;
  is_on_nic_ = profile.nic.has_value();
  numbers_messages_ = is_on_nic_ && profile.nic->numbers_messages;
  attributes.format = FI_CQ_FORMAT_DATA;
  attributes.wait_obj = profile.make_gate ? FI_WAIT_NONE : FI_WAIT_FD;
  if (profile.sleep == FabricProfile::Sleep::kOnSockets) attributes.wait_obj = FI_WAIT_POLLFD;
  if (profile.sleep == FabricProfile::Sleep::kOnWaitSet) {
    fi_wait_attr wait{.wait_obj = FI_WAIT_FD, .flags = 0};
    if (const int result = fi_wait_open(domain_->fabric(), &wait, Out(wait_set_)); result != 0) {
      return result;
    }
    attributes.wait_obj = FI_WAIT_SET;
    attributes.wait_set = wait_set_.get();
  }
  int result = fi_cq_open(domain_->get(), &attributes, Out(queue_), nullptr);
  if (result == -FI_ENOSYS || result == -FI_EINVAL) {
    attributes.wait_obj = FI_WAIT_NONE;
    result = fi_cq_open(domain_->get(), &attributes, Out(queue_), nullptr);
  }
  has_sockets_ = attributes.wait_obj == FI_WAIT_POLLFD;
  if (result == 0 && attributes.wait_obj != FI_WAIT_NONE && !has_sockets_ &&
      fi_control(wait_set_ != nullptr ? &wait_set_->fid : &queue_->fid, FI_GETWAIT, &descriptor_) !=
          0) {
    descriptor_ = -1;
  }
  return result;
}

void Queues::Refill(fid_ep* receiver) {
  void* descriptor = buffers_region_ != nullptr ? fi_mr_desc(buffers_region_.get()) : nullptr;
  while (!spent_.empty() && fi_recv(receiver, spent_.back()->buffer, kFabricSendBytes, descriptor,
                                    FI_ADDR_UNSPEC, spent_.back()) == 0) {
    spent_.pop_back();
  }
  has_refused_refill_ = !spent_.empty();
}

bool Queues::Read(bool drain) {
  std::array<fi_cq_data_entry, 64> entries;  // NOLINT(*-member-init): the provider fills it.
  if (early_entry_) OnEntry(*std::exchange(early_entry_, std::nullopt));
  while (true) {
    errno = 0;  // See ConnectedPort::ReadEvent(); some providers connect from here.
    const ssize_t count = fi_cq_read(queue_.get(), entries.data(), entries.size());
    if (count == -FI_EAGAIN || count == 0) return true;
    if (count < 0) {
      if (count != -FI_EAVAIL || !ReadError()) return false;
      continue;
    }
    for (const fi_cq_data_entry& entry : std::span(entries).first(count)) OnEntry(entry);
    if (!drain && static_cast<size_t>(count) < entries.size()) return true;
  }
}

void Queues::OnEntry(const fi_cq_data_entry& entry) {
  auto* context = static_cast<Context*>(entry.op_context);
  if ((entry.flags & FI_REMOTE_WRITE) != 0) {
    if ((entry.flags & FI_REMOTE_CQ_DATA) != 0) adapter_.Written(static_cast<uint32_t>(entry.data));
    const fi_info& info = domain_->info();
    const bool took_a_receive = ((info.mode | info.rx_attr->mode) & FI_RX_CQ_DATA) != 0;
    if (took_a_receive && context != nullptr) spent_.push_back(context);
  } else if (context != nullptr && (entry.flags & FI_REMOTE_READ) == 0) {
    if (context->buffer != nullptr) adapter_.Received({context->buffer, entry.len});
    Finish(*context, WorkError::kNone, 0);
  }
}

bool Queues::ReadError() {
  Padded<fi_cq_err_entry> entry;
  const ssize_t count = fi_cq_readerr(queue_.get(), &entry, 0);
  if (count <= 0) return count == -FI_EAGAIN;
  auto* const context = static_cast<Context*>(entry.op_context);
  if (context != nullptr && is_on_nic_) {
    Finish(*context,
           entry.prov_errno == kEfaBadLocalKey ? WorkError::kLocalProtection : Classify(entry.err),
           entry.prov_errno,
           fi_cq_strerror(queue_.get(), entry.prov_errno, entry.err_data, nullptr, 0));
  } else if (context != nullptr) {
    Finish(*context, Classify(entry.err), entry.err);
  }
  return entry.err != FI_EOVERRUN;
}

void Queues::Finish(Context& context, WorkError error, int vendor_code, const char* words) {
  if (context.buffer != nullptr) {
    spent_.push_back(&context);
    return;
  }
  if (context.lent != nullptr) --*std::exchange(context.lent, nullptr);
  if (is_on_nic_ && error != WorkError::kNone && !context.ops.empty()) {
    if (numbers_messages_ && context.message_to != FI_ADDR_NOTAVAIL)
      lost_messages_.push_back(context.message_to);
    retired_.push_back(std::move(contexts_[context.ops.front().index]));
  }
  for (const OpId op : context.ops) {
    words != nullptr ? adapter_.CompleteWithText(op, error, vendor_code, words)
                     : adapter_.Complete(op, error, vendor_code);
  }
  context.ops.clear();
}

size_t Queues::Post(fid_ep* endpoint, fi_addr_t peer, std::span<const Work> batch,
                    std::span<const OpId> ops, size_t* lent) {
  size_t run = 0;  // Where the operations start that no posted one speaks for yet.
  for (size_t first = 0, end = 0; first < batch.size(); first = end) {
    end = first + Joinable(batch.subspan(first));
    const bool goes_on = acknowledges_runs_ && end < batch.size() && IsPlainWrite(batch[first]) &&
                         IsPlainWrite(batch[end]);
    const std::span<const OpId> due = ops.subspan(run, end - run);
    const ssize_t result = PostOne(endpoint, peer, batch.subspan(first, end - first), ops[first],
                                   goes_on ? std::span<const OpId>() : due, lent);
    if (result == -FI_EAGAIN && run == first) return first;
    if (result != 0) {
      const int error = static_cast<int>(-result);
      for (const OpId op : due) adapter_.Complete(op, Classify(error), error);
    }
    if (result != 0 || !goes_on) run = end;
  }
  return batch.size();
}

size_t Queues::Joinable(std::span<const Work> batch) const {
  size_t count = 0;
  while (count < std::min(max_joined_, batch.size()) && IsPlainWrite(batch[count])) ++count;
  return std::max<size_t>(count, 1);
}

ssize_t Queues::PostOne(fid_ep* endpoint, fi_addr_t peer, std::span<const Work> joined, OpId own,
                        std::span<const OpId> ops, size_t* lent) {
  const Work& work = joined.front();
  if (work.opcode == Opcode::kSend && work.local.size() == 1 &&
      work.local[0].bytes <= inject_bytes_ && inject_bytes_ > 0) {
    const ssize_t result = fi_inject(endpoint, work.local[0].data, work.local[0].bytes, peer);
    if (result == 0) adapter_.Complete(ops.front(), WorkError::kNone);
    return result;
  }

  FL_CHECK(work.local.size() <= kFabricMaxSegments);
  std::array<iovec, kFabricMaxSegments> pieces;       // NOLINT(*-member-init): filled below.
  std::array<void*, kFabricMaxSegments> descriptors;  // NOLINT(*-member-init)
  std::array<fi_rma_iov, kMaxJoined> targets;         // NOLINT(*-member-init)
  size_t count = 0;
  for (size_t i = 0; i < joined.size(); ++i) {
    targets[i] = {.addr = joined[i].remote.address, .len = 0, .key = joined[i].remote.key};
    if (is_on_nic_) targets[i].key &= UINT32_MAX;
    for (const Segment& segment : joined[i].local) {
      targets[i].len += segment.bytes;
      pieces[count] = {.iov_base = segment.data, .iov_len = segment.bytes};
      descriptors[count++] = nullptr;
      if (!domain_->needs_descriptors()) continue;
      const Result<void*> descriptor =
          domain_->Describe(segment.region, adapter_.memory(segment.region), segment.data);
      if (!descriptor.ok()) return -descriptor.status().vendor_code();
      descriptors[count - 1] = *descriptor;
    }
  }
  if (contexts_.size() <= own.index) contexts_.resize(own.index + 1);
  std::unique_ptr<Context>& owned = contexts_[own.index];
  if (owned == nullptr) owned = std::make_unique<Context>();
  Context& context = *owned;
  context.ops.assign(ops.begin(), ops.end());
  context.message_to = work.opcode == Opcode::kSend ? peer : FI_ADDR_NOTAVAIL;

  ssize_t result = 0;
  if (work.opcode == Opcode::kSend) {
    result = fi_sendv(endpoint, pieces.data(), descriptors.data(), count, peer, &context);
  } else {
    const fi_msg_rma message{.msg_iov = pieces.data(),
                             .desc = descriptors.data(),
                             .iov_count = count,
                             .addr = peer,
                             .rma_iov = targets.data(),
                             .rma_iov_count = joined.size(),
                             .context = &context,
                             .data = work.immediate};
    // By default a write succeeds once it is handed to the socket, even with a wrong key.
    result = work.opcode == Opcode::kRead
                 ? fi_readmsg(endpoint, &message, FI_COMPLETION)
                 : fi_writemsg(endpoint, &message,
                               FI_COMPLETION | (ops.empty() ? 0 : FI_DELIVERY_COMPLETE) |
                                   (work.has_immediate ? FI_REMOTE_CQ_DATA : 0));
  }
  context.lent = result == 0 ? lent : nullptr;
  if (context.lent != nullptr) ++*context.lent;
  return result;
}

bool Queues::AppendSockets(Waits& descriptors) {
  const size_t before = descriptors.size();
  // With no room it only says how many there are.
  fi_wait_pollfd sockets{};
  fi_control(&queue_->fid, FI_GETWAIT, &sockets);
  descriptors.resize(before + sockets.nfds);
  sockets.fd = descriptors.data() + before;
  const bool listed = fi_control(&queue_->fid, FI_GETWAIT, &sockets) == 0;
  descriptors.resize(before + (listed ? sockets.nfds : 0));
  // The first tells the provider's own blocking wait that the list changed. Only that wait clears
  // it.
  if (descriptors.size() > before) descriptors[before].fd = -1;
  return listed;
}

bool Queues::ClearDescriptor() {
  pollfd descriptor = Readable(descriptor_);
  if (poll(&descriptor, 1, 0) <= 0) return false;
  fi_cq_data_entry entry{};
  if (PortCall::ReadAsIfWaiting(*queue_, &entry, 1) == 1) early_entry_ = entry;
  return true;
}

Duration Queues::Arm(TimePoint now, Waits& descriptors, fid* also, int also_descriptor) {
  if (descriptor_ < 0 && !has_sockets_) return kPollingNap;
  if (early_entry_) return {};
  std::array<fid*, 2> queues{&queue_->fid, also};
  int result = 0;
  if (wait_set_ == nullptr) {
    result = fi_trywait(domain_->fabric(), queues.data(), also != nullptr ? 2 : 1);
  } else if (fi_wait(wait_set_.get(), 0) != -FI_ETIMEDOUT) {
    result = -FI_EAGAIN;
  }
  if (result == -FI_EAGAIN) return {};
  if (result != 0 || (has_sockets_ && !AppendSockets(descriptors))) return kPollingNap;
  if (!has_sockets_) descriptors.push_back(Readable(descriptor_));
  if (also != nullptr) descriptors.push_back(Readable(also_descriptor));
  if (wants_refill()) return has_refused_refill_ ? kPollingNap : Duration::zero();
  if (!needs_blocking_read_) return Duration::max();
  if (ClearDescriptor()) {
    last_woken_at_ = now;
    return {};
  }
  // The provider's timers start at an event, such as a peer that had no receive buffer. This way
  // none takes more than twice its time.
  return std::max(kPollingNap, Until(last_woken_at_, now));
}

}  // namespace fenceline::internal
