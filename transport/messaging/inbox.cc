#include "transport/messaging/inbox.h"

#include <algorithm>

#include "transport/core/channel.h"

namespace fenceline::internal {

Inbox::Inbox(Core& core) : core_(core), own_timer_(core.timers(), [this] { own_ = nullptr; }) {}

void Inbox::Open(Shared<BufferPool> pool, bool shared) {
  share_ = shared ? std::max<size_t>(pool->count() / 2, 1) : pool->count();
  pool_ = std::move(pool);
}

bool Inbox::OnOffer(uint64_t number, uint64_t bytes, std::string_view start) {
  if (number != offered_ || number - delivered_ >= kBatchWindow || bytes < MessageHeader::kBytes ||
      bytes > MessageHeader::Room(messaging::kMaxMessageBytes) ||
      start.size() > std::min(bytes, kEagerBytes)) {
    return false;
  }
  Entry& entry = At(offered_++);
  const Bytes carried(start);
  entry.bytes = bytes;
  entry.start.assign(carried.begin(), carried.end());
  entry.complete = start.size() == bytes;
  Advance();
  return true;
}

bool Inbox::OnPlaced(uint64_t number, const Lane& lane) {
  if (number < received_ || number >= roomed_ || At(number).complete) return false;
  At(number).complete = true;
  At(number).buffer->Release(lane);
  Advance();
  return true;
}

void Inbox::Advance() {
  while (received_ < offered_ && At(received_).complete) ++received_;
  roomed_ = std::max(roomed_, received_);
}

// A connection that holds nothing always gets a buffer, so paused ones cannot starve it.
Result<Buffer> Inbox::FindBuffer(size_t bytes) {
  const bool fits = bytes <= pool_->buffer_bytes();
  if (fits && held_ < share_ && pool_->available() > 0) return pool_->Take();
  if (held_ > 0) return Buffer();
  if (!own_ || own_->available() == 0 || own_->buffer_bytes() < bytes ||
      !own_->region().status().ok()) {
    const auto own = BufferPool::Create(core_, 1, std::max(bytes, pool_->buffer_bytes()));
    if (!own.ok()) return own.status();
    own_ = *own;
  }
  own_timer_.Set(core_.After(core_.settings().stall_timeout));
  return own_->Take();
}

Status Inbox::GiveRoom(Channel& channel) {
  for (starved_ = false; roomed_ < offered_; ++roomed_) {
    Entry& entry = At(roomed_);
    if (entry.complete) continue;
    if (!entry.buffer) {
      Result<Buffer> buffer = FindBuffer(entry.bytes);
      starved_ = !buffer.ok();
      if (starved_ || !*buffer) return buffer.status();
      entry.buffer = std::move(*buffer);
      ++held_;
      CopyBytes(entry.start, entry.buffer->data());
    }
    const Segment rest = entry.buffer->Part(entry.start.size(), entry.bytes - entry.start.size());
    const std::optional<RemoteKey> key = channel.Share(*entry.buffer, rest, Rights::kWrite);
    starved_ = !key;
    if (starved_) break;
    channel.Tell(MessagingRecord::kRoom, roomed_, key->address, key->key);
  }
  return {};
}

void Inbox::OnLaneGone() {
  for (uint64_t number = received_; number < offered_; ++number) {
    if (std::exchange(At(number).buffer, nullptr)) --held_;
  }
  offered_ = roomed_ = received_;
  starved_ = false;
}

// The sender hears of freed buffers between rounds. If one round delivered them all, the two sides
// would take turns in place of working at once.
uint64_t Inbox::EndOfTurn() {
  constexpr size_t kTurnBytes = size_t{128} << 10;
  uint64_t end = delivered_;
  for (size_t bytes = 0; end < received_ && bytes < kTurnBytes; ++end) bytes += At(end).bytes;
  return end;
}

void Inbox::PopFront() {
  if (std::exchange(At(delivered_++).buffer, nullptr)) --held_;
}

void Inbox::DropAll() {
  for (Entry& entry : entries_) entry.buffer = {};
  offered_ = roomed_ = received_ = delivered_;
  own_timer_.Cancel();
  own_ = pool_ = nullptr;
}

}  // namespace fenceline::internal
