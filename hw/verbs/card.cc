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

constexpr size_t kChunkBuffers = 256;
constexpr size_t kMaxReceives = 8192;
constexpr size_t kMaxSendEntries = 16384;
// When half of the queue is spent, a connection gets only this many, so that those with silent
// peers cannot take it all.
constexpr size_t kFairShare = 8;
constexpr size_t kCompletionEntryBytes = 64;

void NeverBlock(int descriptor) {
  fcntl(descriptor, F_SETFL, fcntl(descriptor, F_GETFL) | O_NONBLOCK);
}

}  // namespace

Result<std::shared_ptr<Card>> Card::Open(const VerbsSettings& settings, size_t message_bytes) {
  Result<Owned<ibv_context>> context = OpenNic(settings.nic);
  if (!context.ok()) return context.status();
  ibv_device_attr device{};
  if (const int error = Ibv().query_device(context->get(), &device); error != 0) {
    return SystemFailure("cannot query it", error);
  }
  auto card = std::make_shared<Card>();
  card->settings_ = settings;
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
  if (!status.ok()) return status;
  Result<Chunk> chunk = card->MakeChunk(card->next_chunk_buffers());
  if (!chunk.ok()) return chunk.status();
  card->AddChunk(std::move(*chunk));
  if (status = card->FindInlineSize(); !status.ok()) return status;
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

  // The queue has an entry for every buffer and every send that can exist at once.
  receive_capacity_ = std::min<size_t>({kMaxReceives, static_cast<size_t>(device.max_srq_wr),
                                        static_cast<size_t>(device.max_cqe) / 2});
  send_entries_ = std::min(kMaxSendEntries, device.max_cqe - receive_capacity_);
  const size_t entries = send_entries_ + receive_capacity_;
  completions_.reset(
      Ibv().create_cq(context, static_cast<int>(entries), nullptr, channel_.get(), 0));
  if (completions_ == nullptr) {
    return PinFailure("cannot make a completion queue", entries * kCompletionEntryBytes, errno);
  }
  ibv_srq_init_attr receives{
      .srq_context = nullptr,
      .attr = {.max_wr = static_cast<uint32_t>(receive_capacity_), .max_sge = 1, .srq_limit = 0}};
  receives_.reset(Ibv().create_srq(domain_->domain.get(), &receives));
  if (receives_ != nullptr) return {};
  return PinFailure("cannot make a receive queue", receive_capacity_ * sizeof(ibv_sge) * 2, errno);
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
  attributes.srq = receives_.get();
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
  return internal::QueryPort(*domain_->context, *settings_.port, settings_);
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

size_t Card::next_chunk_buffers() const {
  return std::min(kChunkBuffers, receive_capacity_ - chunks_.size() * kChunkBuffers);
}

Result<Card::Chunk> Card::MakeChunk(size_t buffers) const {
  Result<Pages> memory = Pages::Allocate(buffers * shape_.message_bytes);
  if (!memory.ok()) return memory.status();
  Result<Owned<ibv_mr>> key = domain_->Register({.bytes = memory->bytes()}, IBV_ACCESS_LOCAL_WRITE);
  if (!key.ok()) return key.status();
  return Chunk{.memory = std::move(*memory), .key = std::move(*key)};
}

void Card::AddChunk(Chunk chunk) {
  const size_t first = chunks_.size() * kChunkBuffers;
  const size_t count = next_chunk_buffers();
  chunks_.push_back(std::move(chunk));
  // Those that were spent before may still be in use, until the next poll.
  std::vector<uint32_t> in_use = std::exchange(spent_, {});
  for (size_t i = 0; i < count; ++i) spent_.push_back(static_cast<uint32_t>(first + i));
  Refill();
  spent_.insert(spent_.end(), in_use.begin(), in_use.end());
}

// Meanwhile, or if it fails, peers only have to wait for a buffer more often.
void Card::GrowReceiveBuffers(Adapter& adapter) {
  const size_t wanted = std::min(receivers_ * kArrivalsPerLink, receive_capacity_);
  if (chunks_.size() * kChunkBuffers >= wanted || std::exchange(is_growing_, true)) return;
  adapter.RunAside(
      kCommandJob,
      [card = shared_from_this(), buffers = next_chunk_buffers()] {
        return card->MakeChunk(buffers);
      },
      [this, &adapter](Result<Chunk> chunk) {
        is_growing_ = false;
        if (!chunk.ok()) return;
        AddChunk(std::move(*chunk));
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
  if (failed_) return {};
  return last_receive_seen_ || last_receives_missed_ == 0 ? 50ms : 0ms;
}

ibv_sge Card::ReceiveBuffer(uint32_t index) const {
  const Chunk& chunk = chunks_[index / kChunkBuffers];
  const std::byte* data = &chunk.memory.bytes()[index % kChunkBuffers * shape_.message_bytes];
  return {.addr = reinterpret_cast<uintptr_t>(data),
          .length = static_cast<uint32_t>(shape_.message_bytes),
          .lkey = chunk.key->lkey};
}

void Card::Refill() {
  constexpr size_t kChain = 32;
  std::array<ibv_recv_wr, kChain> chain;  // NOLINT(*-member-init): filled below.
  std::array<ibv_sge, kChain> buffers;    // NOLINT(*-member-init)
  while (!spent_.empty()) {
    const size_t count = std::min(kChain, spent_.size());
    for (size_t i = 0; i < count; ++i) {
      const uint32_t index = spent_[spent_.size() - 1 - i];
      buffers[i] = ReceiveBuffer(index);
      chain[i] = {.wr_id = index,
                  .next = i + 1 < count ? &chain[i + 1] : nullptr,
                  .sg_list = &buffers[i],
                  .num_sge = 1};
    }
    ibv_recv_wr* refused = chain.data();
    const bool all = ibv_post_srq_recv(receives_.get(), chain.data(), &refused) == 0;
    spent_.resize(spent_.size() - (all ? count : refused - chain.data()));
    if (!all) return;
  }
}

void Card::Reap(Adapter& adapter, bool sweep, bool drain) {
  // Completions first, because they say more of a failure than its event does.
  if (ReadCompletions(adapter) && drain) Drain(adapter);
  if (sweep) ReadEvents();
  if (!failed_) return;
  for (const auto& entry : connections_) entry.second->TakeDown(WorkError::kOther);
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
  const auto index = static_cast<uint32_t>(entry.wr_id);
  spent_.push_back(index);
  if (entry.status != IBV_WC_SUCCESS) return;
  if (entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
    adapter.Written(be32toh(entry.imm_data));
  } else {
    const std::span<std::byte> chunk = chunks_[index / kChunkBuffers].memory.bytes();
    adapter.Received(chunk.subspan(index % kChunkBuffers * shape_.message_bytes, entry.byte_len));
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
