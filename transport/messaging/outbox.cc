#include "transport/messaging/outbox.h"

#include "transport/messaging/connection.h"

namespace fenceline::internal {

void Parcel::Recall() {
  connection->Abort({Code::kCancelled, "the memory of a zero-copy send was destroyed"});
}

Outbox::Outbox(MessageConnection& connection) : connection_(connection) {
  for (Parcel& parcel : parcels_) parcel.connection = &connection;
}

Status Outbox::Open(uint64_t first_parcel) {
  const messaging::Options& options = connection_.options();
  const auto pool = BufferPool::Create(connection_.core(), options.buffers, options.buffer_bytes);
  if (!pool.ok()) return pool.status();
  pool_ = *pool;
  buffer_bytes_ = options.buffer_bytes;
  first_ = settled_ = end_ = first_parcel;
  return {};
}

bool Outbox::HasRoom(size_t payload, bool copied) const {
  if (copied && Fits(payload)) return true;
  if (end_ - first_ + (filling() ? 1 : 0) == kParcelWindow) return false;
  if (!copied) return true;
  return IsLarge(payload) ? !has_large_ : pool_->available() > 0;
}

Parcel& Outbox::Begin() {
  if (filling()) Seal();
  Parcel& parcel = (*this)[end_];
  parcel.first_message = messages_++;
  parcel.delivered = false;
  parcel.pieces.clear();
  return parcel;
}

Result<std::shared_ptr<BufferPool>> Outbox::Reserve(size_t payload) {
  if (auto held = reserved_.lock(); held != nullptr && held->available() > 0) return held;
  auto pool = BufferPool::Create(connection_.core(), 1, MessageHeader::Room(payload));
  if (pool.ok()) reserved_ = *pool;
  return pool;
}

Status Outbox::AppendToNewParcel(const MessageHeader& header, Bytes payload) {
  const size_t room = MessageHeader::Room(payload.size());
  const bool is_large = IsLarge(payload.size());
  const auto pool = is_large ? Reserve(payload.size()) : pool_;
  if (!pool.ok()) return pool.status();
  Parcel& parcel = Begin();
  parcel.buffer = (*pool)->Take();
  parcel.bytes = room;
  parcel.is_large = is_large;
  header.StoreAt(parcel.buffer.data());
  CopyBytes(payload, parcel.buffer.data() + MessageHeader::kBytes);
  filling_ = &parcel;
  has_large_ = has_large_ || is_large;
  if (is_large) Seal();
  return {};
}

void Outbox::Lend(const MessageHeader& header, Registration& memory, std::span<const Bytes> pieces,
                  uint64_t key, TimePoint deadline) {
  Parcel& parcel = Begin();
  parcel.bytes = MessageHeader::kBytes + header.bytes;
  header.StoreAt(parcel.header.data());
  parcel.memory = &memory;
  parcel.key = key;
  parcel.deadline = deadline;
  for (const Bytes& piece : pieces) {
    // The device only reads the source of a write.
    auto* data = const_cast<std::byte*>(piece.data());
    if (!piece.empty()) parcel.pieces.push_back({data, piece.size(), memory.region()});
  }
  memory.Lend(parcel);
  ++loans_;
  ++end_;
}

void Outbox::Seal() {
  filling_->pieces.push_back(filling_->buffer.Part(0, filling_->bytes));
  filling_ = nullptr;
  ++end_;
}

void Outbox::SealIfSpare() {
  const bool spare = pool_->available() > 0 && end_ - first_ + 1 < kParcelWindow;
  if (filling() && (spare || first_ == end_)) Seal();
}

uint64_t Outbox::FirstMessageOf(uint64_t number) const {
  return number < end_ || filling() ? parcels_[number % kParcelWindow].first_message : messages_;
}

TimePoint Outbox::NextDeadline() const {
  for (uint64_t number = settled_; number < end_; ++number) {
    const Parcel& parcel = parcels_[number % kParcelWindow];
    if (parcel.memory != nullptr) return parcel.deadline;
  }
  return kNever;
}

void Outbox::Settle(uint64_t number, bool delivered) {
  for (; settled_ < number; ++settled_) (*this)[settled_].delivered = delivered;
}

void Outbox::GiveUpAll() {
  if (filling()) Seal();
  Settle(end_, false);
}

void Outbox::Release() {
  for (; first_ < settled_ && (*this)[first_].writes == 0; ++first_) {
    Parcel& parcel = (*this)[first_];
    parcel.buffer = {};
    if (std::exchange(parcel.is_large, false)) has_large_ = false;
    if (parcel.memory == nullptr) continue;
    std::exchange(parcel.memory, nullptr)->Return(parcel);
    --loans_;
    returned.push_back({.key = parcel.key, .delivered = parcel.delivered});
  }
}

}  // namespace fenceline::internal
