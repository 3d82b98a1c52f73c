#include "hw/verbs/card.h"

#include <endian.h>
#include <fcntl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxSendEntries = 16384;
// When half of the queue is spent, a connection gets only this many, so that those with silent
// peers cannot take it all.
constexpr size_t kFairShare = 8;
constexpr size_t kCompletionEntryBytes = 64;

void NeverBlock(int descriptor) {
  fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK);
}

}  // namespace

Result<std::shared_ptr<Card>> Card::Open(const VerbsSettings& settings, size_t message_bytes,
                                         std::shared_ptr<GidKeeper> keeper) {
  Result<Owned<ibv_context>> context = OpenNic(settings.nic);
  if (!context.ok()) return context.status();
  ibv_device_attr device{};
  if (const int error = Ibv().query_device(context->get(), &device); error != 0) {
    return SystemFailure("cannot query it", error);
  }
  auto card = std::make_shared<Card>();
  card->settings_ = settings;
  card->keeper_ = std::move(keeper);
  const int read_segments = device.max_sge_rd > 0 ? device.max_sge_rd : device.max_sge;
  card->shape_ = {
      .message_bytes = message_bytes,
      .max_region_bytes = std::min<size_t>(device.max_mr_size, settings.max_region_bytes),
      .send_depth = std::bit_floor<uint32_t>(std::min(device.max_qp_wr, 256)),
      .max_segments = static_cast<uint32_t>(std::min({device.max_sge, read_segments, 12})),
      .reads_served = static_cast<uint8_t>(std::min(device.max_qp_rd_atom, 16)),
      .reads_started = static_cast<uint8_t>(std::min(device.max_qp_init_rd_atom, 16))};
  card->domain_ = std::make_shared<ProtectionDomain>();
  card->domain_->context = std::move(*context);
  card->regions_.emplace(card->domain_, card->shape_.max_region_bytes, settings.for_dc);
  Status status = card->OpenQueues(device);
  // MANA, which has no shared receive queue, keeps reads in a second queue of a fixed size. It
  // holds this many of one segment, and transports post no others.
  constexpr uint32_t kManaReads = 128;
  if (status.ok() && card->receives_->shared() == nullptr) {
    card->shape_.send_depth = std::min(card->shape_.send_depth, kManaReads);
  }
  if (status.ok()) status = card->FindInlineSize();
  if (!status.ok()) return status;
  return card;
}

Status Card::OpenQueues(const ibv_device_attr& device) {
  ibv_context* context = domain_->context.get();
  domain_->domain.reset(Ibv().alloc_pd(context));
  if (domain_->domain == nullptr) return SystemFailure("cannot make a protection domain", errno);
  channel_ = OpenChannel(*context);
  if (channel_ == nullptr) return SystemFailure("cannot make a completion channel", errno);
  NeverBlock(channel_->fd);
  NeverBlock(context->async_fd);

  receives_.emplace(domain_, shape_.message_bytes);
  if (Status status = receives_->Open(device); !status.ok()) return status;

  // The queue has an entry for every buffer and every send that can exist at once.
  send_entries_ = std::min(kMaxSendEntries, device.max_cqe - receives_->capacity());
  const size_t entries = send_entries_ + receives_->capacity();
  completions_.reset(
      Ibv().create_cq(context, static_cast<int>(entries), nullptr, channel_.get(), 0));
  if (completions_ == nullptr) {
    return PinFailure("cannot make a completion queue", entries * kCompletionEntryBytes, errno);
  }
  return {};
}

// No call tells the limit.
Status Card::FindInlineSize() {
  Status status;
  for (const uint32_t bytes : {220, 96, 0}) {
    shape_.inline_bytes = bytes;
    status = CreateQueuePair(nullptr).status();
    if (status.ok()) break;
  }
  return status;
}

ibv_qp_init_attr_ex Card::PairAttributes(CardUser* owner) const {
  ibv_qp_init_attr_ex attributes{};
  attributes.comp_mask = IBV_QP_INIT_ATTR_PD;
  attributes.pd = domain_->domain.get();
  attributes.qp_context = owner;
  attributes.send_cq = attributes.recv_cq = completions_.get();
  attributes.srq = receives_->shared();
  attributes.cap.max_recv_wr = receives_->own_depth();
  attributes.cap.max_recv_sge = attributes.srq == nullptr ? 1 : 0;
  attributes.cap.max_send_wr = shape_.send_depth;
  attributes.cap.max_send_sge = shape_.max_segments;
  attributes.cap.max_inline_data = shape_.inline_bytes;
  return attributes;
}

Result<Owned<ibv_qp>> Card::CreateQueuePair(CardUser* owner) {
  const ibv_qp_init_attr_ex any = PairAttributes(owner);
  ibv_qp_init_attr attributes{.qp_context = any.qp_context,
                              .send_cq = any.send_cq,
                              .recv_cq = any.recv_cq,
                              .srq = any.srq,
                              .cap = any.cap,
                              .qp_type = IBV_QPT_RC,
                              .sq_sig_all = 0};
  Owned<ibv_qp> pair(Ibv().create_qp(domain_->domain.get(), &attributes));
  if (pair != nullptr) return pair;
  return PinFailure("cannot make a reliable connection's (RC) queue pair",
                    size_t{shape_.send_depth} * 256, errno);
}

Result<PortState> Card::QueryPort() const {
  return internal::QueryPort(*domain_->context, *settings_.port, settings_, keeper_.get());
}

void Card::ExposeAlone(Adapter& adapter, const MemoryRange& memory, Rights rights,
                       KeyCallback done) {
  adapter.RunAside(
      PinningJob(memory.bytes.size()),
      [card = shared_from_this(), memory, rights] {
        return card->regions().MakeKey(memory, rights);
      },
      std::move(done));
}

// Meanwhile, or if it fails, peers only have to wait for a buffer more often.
void Card::GrowReceiveBuffers(Adapter& adapter) {
  if (!receives_->IsShortFor(receivers_) || std::exchange(is_growing_, true)) return;
  ReceiveBlock* block = receives_->Reserve().value();
  adapter.RunAside(
      kCommandJob, [card = shared_from_this(), block] { return card->receives_->Fill(*block); },
      [this, &adapter, block](const Status& status) {
        is_growing_ = false;
        if (!status.ok()) return receives_->Release(*block);
        receives_->Start(*block);
        GrowReceiveBuffers(adapter);
      });
}

uint32_t Card::Join(Adapter& adapter, CardUser& connection, bool receives) {
  receivers_ += receives ? 1 : 0;
  // Zero marks a receive.
  do {
    ++last_number_;
  } while (last_number_ == 0 || !connections_.emplace(last_number_, &connection).second);
  GrowReceiveBuffers(adapter);
  return last_number_;
}

size_t Card::Allowance(size_t in_flight) const {
  const size_t depth = entries_spent_ < send_entries_ / 2
                           ? shape_.send_depth
                           : std::min<size_t>(kFairShare, shape_.send_depth);
  return std::min(depth - std::min(depth, in_flight), send_entries_ - entries_spent_);
}

// Older soft-RoCE never says it, and need not cost every fence the wait.
Duration Card::LastReceiveWait() const {
  if (failed_ || receives_->shared() == nullptr) return {};
  return last_receive_seen_ || last_receives_missed_ == 0 ? 50ms : 0ms;
}

void Card::Reap(Adapter& adapter, bool sweep, bool drain) {
  // Completions first, because they say more of a failure than its event does.
  if (ReadCompletions(adapter) && drain) Drain(adapter);
  if (sweep) ReadEvents();
  if (receives_->has_failed_users()) TakeDownFailedReceivers(adapter);
  if (!failed_) return;
  for (const auto& entry : connections_) entry.second->TakeDown(WorkError::kOther);
}

// A flushed receive does not say why. Whatever does is read first.
void Card::TakeDownFailedReceivers(Adapter& adapter) {
  Drain(adapter);
  ReadEvents();
  for (CardUser* user : receives_->TakeFailedUsers()) user->TakeDown(WorkError::kFlushed);
}

// Returns whether there may be more.
bool Card::ReadCompletions(Adapter& adapter) {
  std::array<ibv_wc, 64> entries;  // NOLINT(*-member-init): the provider fills it.
  const int count = ibv_poll_cq(completions_.get(), entries.size(), entries.data());
  failed_ = failed_ || count < 0;
  for (int i = 0; i < count; ++i) OnCompletion(adapter, entries[i]);
  must_poll_ = count > 0;
  return count == static_cast<int>(entries.size());
}

// The opcode of a failure is undefined, so the work id tells sends from receives.
void Card::OnCompletion(Adapter& adapter, const ibv_wc& entry) {
  if (const auto number = static_cast<uint32_t>(entry.wr_id >> 32); number != 0) {
    // Soft-RoCE leaves the entries of a destroyed queue pair behind. mlx5 deletes them.
    const auto found = connections_.find(number);
    if (found != connections_.end()) found->second->OnCompletion(entry);
    return;
  }
  const std::span<const std::byte> buffer = receives_->OnCompletion(entry);
  if (entry.status != IBV_WC_SUCCESS) return;
  if (entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
    adapter.Written(be32toh(entry.imm_data));
  } else {
    adapter.Received(buffer.first(entry.byte_len));
  }
}

// All of them, or the one that matters could wait behind others for ever. An event that is not
// acknowledged would block the destruction of its object.
void Card::ReadEvents() {
  ibv_async_event event{};
  while (Ibv().get_async_event(domain_->context.get(), &event) == 0) {
    OnEvent(event);
    Ibv().ack_async_event(&event);
  }
  failed_ = failed_ || errno == EIO;  // The NIC was removed.
  if (!std::exchange(port_changed_, false)) return;
  ++port_changes_;
  CheckPort();
}

void Card::OnEvent(const ibv_async_event& event) {
  switch (event.event_type) {
    case IBV_EVENT_QP_LAST_WQE_REACHED: last_receive_seen_ = true; [[fallthrough]];
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
      if (auto* user = static_cast<CardUser*>(event.element.qp->qp_context))
        user->OnPairEvent(event.event_type);
      return;
    case IBV_EVENT_CQ_ERR:
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_DEVICE_FATAL: failed_ = true; return;
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE: port_changed_ = true; return;
    default: return;
  }
}

// Events only prompt this. What counts is the port's state now.
void Card::CheckPort() {
  const Result<PortState> port = QueryPort();
  for (const auto& entry : connections_) {
    if (!port.ok() || !entry.second->IsAt(*port)) entry.second->TakeDown(WorkError::kUnreachable);
  }
}

// The queue signals only entries that come after it was armed, so a poll must follow the arming.
Duration Card::Arm(Waits& descriptors) {
  if (failed_) return connections_.empty() ? Duration::max() : 1ms;
  ibv_cq* queue = nullptr;
  void* unused = nullptr;
  while (armed_ && Ibv().get_cq_event(channel_.get(), &queue, &unused) == 0) {
    Ibv().ack_cq_events(queue, 1);
    armed_ = false;
  }
  if (!armed_) {
    armed_ = ibv_req_notify_cq(completions_.get(), 0) == 0;
    if (!armed_) return 1ms;
    must_poll_ = true;
  }
  if (must_poll_) return {};
  descriptors.push_back(Readable(channel_->fd));
  descriptors.push_back(Readable(domain_->context->async_fd));
  return Duration::max();
}

}  // namespace fenceline::internal
