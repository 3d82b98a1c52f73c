#include "transport/messaging/outbox.h"

#include "transport/messaging/connection.h"

namespace fenceline::internal {

void Parcel::Recall() { connection->Recall(*this); }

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
  parcel.delivered = parcel.is_zero_copy = parcel.was_copied = false;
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
  parcel.is_zero_copy = true;
  parcel.memory = &memory;
  parcel.key = key;
  parcel.deadline = deadline;
  for (const Bytes& piece : pieces) {
    // The device only reads the source of a write.
    auto* data = const_cast<std::byte*>(piece.data());
    if (!piece.empty()) parcel.pieces.push_back({data, piece.size(), memory.region()});
  }
  memory.Lend(parcel);
  ++keys_;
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
    if (parcel.is_zero_copy) return parcel.deadline;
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
    if (parcel.memory != nullptr) ReturnMemory(parcel);
    if (parcel.key) ReturnKey(parcel);
  }
  if (copied_loans_ == 0 && !returns_keys_early_) return;
  bool in_order = returns_keys_early_;
  for (uint64_t number = first_; number < end_; ++number) {
    Parcel& parcel = (*this)[number];
    if (parcel.memory != nullptr && parcel.was_copied && parcel.writes_of_loan == 0) {
      ReturnMemory(parcel);
    }
    in_order = in_order && parcel.memory == nullptr;
    if (in_order && parcel.key) ReturnKey(parcel);
  }
}

void Outbox::ReturnMemory(Parcel& parcel) {
  std::exchange(parcel.memory, nullptr)->Return(parcel);
  if (parcel.was_copied) --copied_loans_;
}

void Outbox::ReturnKey(Parcel& parcel) {
  returned.push_back({.key = *std::exchange(parcel.key, {}), .delivered = parcel.delivered});
  --keys_;
}

Status Outbox::Copy(Parcel& parcel) {
  if (!parcel.reads_loan()) return {};
  const size_t bytes = parcel.bytes - MessageHeader::kBytes;
  if (bytes > 0 && !parcel.delivered) {
    const auto pool = BufferPool::Create(connection_.core(), 1, bytes);
    if (!pool.ok()) return pool.status();
    parcel.buffer = (*pool)->Take();
    std::byte* at = parcel.buffer.data();
    for (const Segment& piece : parcel.pieces) {
      CopyBytes(Bytes(piece.data, piece.bytes), std::exchange(at, at + piece.bytes));
    }
    parcel.pieces = {parcel.buffer.Part(0, bytes)};
  }
  parcel.was_copied = true;
  ++copied_loans_;
  return {};
}

Status Outbox::CopyAll() {
  returns_keys_early_ = true;
  for (uint64_t number = first_; number < end_; ++number) {
    if (Status status = Copy((*this)[number]); !status.ok()) return status;
  }
  return {};
}

}  // namespace fenceline::internal
