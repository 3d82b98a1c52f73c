#include "transport/messaging/inbox.h"

#include <algorithm>

#include "transport/messaging/connection.h"

namespace fenceline::internal {

Inbox::Inbox(Core& core) : core_(core), own_timer_(core.timers(), [this] { own_ = nullptr; }) {}

void Inbox::Open(std::shared_ptr<BufferPool> pool, bool shared, uint64_t first_parcel) {
  share_ = shared ? std::max<size_t>(pool->count() / 2, 1) : pool->count();
  pool_ = std::move(pool);
  delivered_ = received_ = roomed_ = offered_ = first_parcel;
}

bool Inbox::OnOffer(uint64_t number, uint64_t bytes, std::string_view start) {
  if (number != offered_ || number - delivered_ >= kParcelWindow || bytes < MessageHeader::kBytes ||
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

bool Inbox::OnPlaced(uint64_t number) {
  if (number < received_ || number >= roomed_ || At(number).complete) return false;
  At(number).complete = true;
  Advance();
  return true;
}

void Inbox::Advance() {
  while (received_ < offered_ && At(received_).complete) ++received_;
  roomed_ = std::max(roomed_, received_);
}

// A connection that holds nothing always gets a buffer, so paused ones cannot starve it.
Result<BufferPool::Buffer> Inbox::FindBuffer(size_t bytes) {
  const bool fits = bytes <= pool_->buffer_bytes();
  if (fits && held_ < share_ && pool_->available() > 0) return pool_->Take();
  if (held_ > 0) return BufferPool::Buffer();
  if (own_ == nullptr || own_->available() == 0 || own_->buffer_bytes() < bytes) {
    const auto own = BufferPool::Create(core_, 1, std::max(bytes, pool_->buffer_bytes()));
    if (!own.ok()) return own.status();
    own_ = *own;
  }
  own_timer_.Set(Later(core_.now(), core_.settings().patience));
  return own_->Take();
}

Status Inbox::GiveRoom(MessageSession& session) {
  for (; roomed_ < offered_; ++roomed_) {
    Entry& entry = At(roomed_);
    if (entry.complete) continue;
    Result<BufferPool::Buffer> buffer = FindBuffer(entry.bytes);
    if (!buffer.ok() || !*buffer) return buffer.status();
    const size_t carried = entry.start.size();
    const Result<RemoteKey> key = session.KeyTo(buffer->Part(carried, entry.bytes - carried));
    if (!key.ok()) return key.status();
    entry.buffer = std::move(*buffer);
    ++held_;
    CopyBytes(entry.start, entry.buffer.data());
    session.Tell(MessagingRecord::kRoom, roomed_, key->address, key->key);
  }
  return {};
}

void Inbox::OnLaneGone(std::vector<BufferPool::Buffer>& quarantine) {
  for (uint64_t number = received_; number < offered_; ++number) {
    if (!At(number).buffer) continue;
    quarantine.push_back(std::move(At(number).buffer));
    --held_;
  }
  offered_ = roomed_ = received_;
}

void Inbox::PopFront() {
  Entry& entry = At(delivered_++);
  if (entry.buffer) --held_;
  entry.buffer = {};
}

void Inbox::DropAll() {
  for (Entry& entry : entries_) entry.buffer = {};
  offered_ = roomed_ = received_ = delivered_;
  own_timer_.Cancel();
  own_ = pool_ = nullptr;
}

}  // namespace fenceline::internal
