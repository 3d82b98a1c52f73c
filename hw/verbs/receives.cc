#include "hw/verbs/receives.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr uint32_t kBlockBuffers = 256;
constexpr size_t kMaxSharedBuffers = 8192;
constexpr size_t kMaxOwnBuffers = 32768;
// When half of those are spoken for, a new pair gets only this many, so that more links fit. Their
// peers may have to wait for a buffer more often.
constexpr uint32_t kScarceBuffers = 8;

}  // namespace

Status Receives::Open(const ibv_device_attr& device) {
  const size_t entries = static_cast<size_t>(device.max_cqe) / 2;
  if (device.max_srq > 0) {
    capacity_ = std::min({kMaxSharedBuffers, static_cast<size_t>(device.max_srq_wr), entries});
    ibv_srq_init_attr queue{
        .srq_context = nullptr,
        .attr = {.max_wr = static_cast<uint32_t>(capacity_), .max_sge = 1, .srq_limit = 0}};
    shared_.reset(Ibv().create_srq(domain_->domain.get(), &queue));
    // The kernel's driver may have what an older provider lacks.
    if (shared_ == nullptr && errno != EOPNOTSUPP) {
      return PinFailure("cannot make a receive queue", capacity_ * sizeof(ibv_sge) * 2, errno);
    }
  }
  if (shared_ == nullptr) {
    capacity_ = std::min(kMaxOwnBuffers, entries);
    own_depth_ = std::min<uint32_t>(kArrivalsPerLink, device.max_qp_wr);
  }
  // Where pairs have their own too, so that a NIC which can pin nothing is not taken for usable.
  const Result<ReceiveBlock*> first = Reserve();
  Status status = first.ok() ? Fill(**first) : first.status();
  if (status.ok()) shared_ != nullptr ? Start(**first) : Release(**first);
  return status;
}

Result<ReceiveBlock*> Receives::Reserve() {
  if (!free_.empty()) {
    const auto largest = std::ranges::max_element(free_, {}, &ReceiveBlock::buffers);
    ReceiveBlock* block = std::exchange(*largest, free_.back());
    free_.pop_back();
    return block;
  }
  if (buffers_ == capacity_) {
    return Failure(Code::kUnavailable,
                   "the NIC has no shared receive queue, and so room for only {} links of one "
                   "engine; spread the peers over more engines",
                   blocks_.size());
  }
  const uint32_t wanted = shared_ != nullptr         ? kBlockBuffers
                          : buffers_ < capacity_ / 2 ? own_depth_
                                                     : std::min(own_depth_, kScarceBuffers);
  blocks_.push_back(
      {.first = static_cast<uint32_t>(blocks_.size() * kBlockBuffers),
       .buffers = static_cast<uint32_t>(std::min<size_t>(wanted, capacity_ - buffers_))});
  buffers_ += blocks_.back().buffers;
  return &blocks_.back();
}

Status Receives::Fill(ReceiveBlock& block) const {
  if (block.key != nullptr) return {};
  Result<Pages> memory = Pages::Allocate(block.buffers * message_bytes_);
  if (!memory.ok()) return memory.status();
  Result<Owned<ibv_mr>> key = domain_->Register({.bytes = memory->bytes()}, IBV_ACCESS_LOCAL_WRITE);
  if (!key.ok()) return key.status();
  block.memory = std::move(*memory);
  block.key = std::move(*key);
  return {};
}

void Receives::Start(ReceiveBlock& block, ibv_qp* pair, CardUser* user) {
  block.pair = pair;
  block.user = user;
  // Apart from those that were spent before, which may be in use until the next poll.
  std::vector<uint32_t> in_use = std::exchange(spent_, {});
  for (uint32_t i = 0; i < block.buffers; ++i) spent_.push_back(block.first + i);
  Refill();
  spent_.insert(spent_.end(), in_use.begin(), in_use.end());
}

void Receives::Stop(ReceiveBlock& block) {
  block.pair = nullptr;
  std::erase(failed_, block.user);
  std::erase_if(spent_, [&](uint32_t id) { return &BlockOf(id) == &block; });
}

void Receives::Fail(ReceiveBlock& block) {
  Stop(block);
  failed_.push_back(block.user);
}

bool Receives::IsShortFor(size_t links) const {
  return shared_ != nullptr &&
         (!free_.empty() || buffers_ < std::min(links * kArrivalsPerLink, capacity_));
}

ReceiveBlock& Receives::BlockOf(uint32_t id) { return blocks_[id / kBlockBuffers]; }

std::span<std::byte> Receives::BufferOf(uint32_t id) {
  return BlockOf(id).memory.bytes().subspan(id % kBlockBuffers * message_bytes_, message_bytes_);
}

std::span<const std::byte> Receives::OnCompletion(const ibv_wc& entry) {
  const auto id = static_cast<uint32_t>(entry.wr_id);
  ReceiveBlock& block = BlockOf(id);
  if (block.pair != nullptr && entry.status != IBV_WC_SUCCESS) Fail(block);
  if (block.pair != nullptr || shared_ != nullptr) spent_.push_back(id);
  return BufferOf(id);
}

void Receives::Refill() {
  while (!spent_.empty()) {
    if (PostSome()) continue;
    if (shared_ != nullptr) return;
    Fail(BlockOf(spent_.back()));
  }
}

bool Receives::PostSome() {
  constexpr size_t kChain = 32;
  std::array<ibv_recv_wr, kChain> chain;  // NOLINT(*-member-init): filled below.
  std::array<ibv_sge, kChain> buffers;    // NOLINT(*-member-init)
  ibv_qp* pair = BlockOf(spent_.back()).pair;
  size_t count = 0;
  for (; count < std::min(kChain, spent_.size()); ++count) {
    const uint32_t id = spent_[spent_.size() - 1 - count];
    const ReceiveBlock& block = BlockOf(id);
    if (block.pair != pair) break;
    buffers[count] = {.addr = reinterpret_cast<uintptr_t>(BufferOf(id).data()),
                      .length = static_cast<uint32_t>(message_bytes_),
                      .lkey = block.key->lkey};
    chain[count] = {.wr_id = id, .next = nullptr, .sg_list = &buffers[count], .num_sge = 1};
    if (count > 0) chain[count - 1].next = &chain[count];
  }
  ibv_recv_wr* refused = chain.data();
  const int error = pair != nullptr ? ibv_post_recv(pair, chain.data(), &refused)
                                    : ibv_post_srq_recv(shared_.get(), chain.data(), &refused);
  spent_.resize(spent_.size() - (error == 0 ? count : refused - chain.data()));
  return error == 0;
}

}  // namespace fenceline::internal
