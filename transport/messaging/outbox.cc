#include "transport/messaging/outbox.h"

#include "transport/messaging/connection.h"

namespace fenceline::internal {

MessageBatch::MessageBatch(MessageConnection& connection)
    : Lease(connection.core()), connection(connection) {}

void MessageBatch::OnWanted() { connection.OnMemoryWanted(*this); }

void MessageBatch::OnReturned() {
  if (std::exchange(large_copy, nullptr)) connection.Unref();
  connection.OnBuffersFreed();
}

Result<Shared<BufferPool>> Outbox::CopyLarge(Core& core, Bytes payload) {
  Result<Shared<BufferPool>> copy = BufferPool::Create(core, 1, payload.size());
  if (copy.ok()) CopyBytes(payload, (*copy)->region().bytes().data());
  return copy;
}

Outbox::Outbox(MessageConnection& connection) : connection_(connection) {}

void Outbox::Open(Shared<BufferPool> pool) {
  buffer_bytes_ = pool->buffer_bytes();
  pool_ = std::move(pool);
}

bool Outbox::HasRoom(size_t payload, bool copied) const {
  if (copied && Fits(payload)) return true;
  if (end_ - first() + (filling() ? 1 : 0) == kBatchWindow) return false;
  if (!copied) return true;
  return IsLarge(payload) ? after_large_ <= first() : pool_->available() > 0;
}

MessageBatch& Outbox::Begin() {
  if (filling()) Seal();
  while (batches_.size() <= end_ % kBatchWindow) batches_.emplace_back(connection_);
  MessageBatch& batch = (*this)[end_];
  batch.begun_at = connection_.core().now();
  batch.first_message = messages_;
  batch.bytes = 0;
  batch.pieces.clear();
  batch.has_header_apart = false;
  batch.deadline = kNever;
  batch.outcome = Outcome::kUnknown;
  return batch;
}

void Outbox::BeginFilling() {
  filling_ = &Begin();
  filling_->buffer = pool_->Take();
}

// Its state is in locals, which the compiler could not otherwise keep in registers.
size_t Outbox::AppendFitting(std::span<const messaging::Message> messages) {
  if (filling_ == nullptr) return 0;
  std::byte* const start = filling_->buffer->data();
  std::byte* const end = start + buffer_bytes_;
  std::byte* at = start + filling_->bytes;
  size_t count = 0;
  for (const messaging::Message& message : messages) {
    const Bytes payload = message.data;
    const size_t left = end - at;
    if (payload.size() > left || MessageHeader::Room(payload.size()) > left) break;
    MessageHeader::Of(message, 0).StoreAt(at);
    CopyShort(payload, at + MessageHeader::kBytes);
    at += MessageHeader::Room(payload.size());
    ++count;
  }
  filling_->bytes = at - start;
  messages_ += count;
  return count;
}

MessageBatch& Outbox::AddApart(const MessageHeader& header, Region& memory, Machine* borrower,
                               std::span<const Bytes> pieces) {
  MessageBatch& batch = Begin();
  batch.Lend(memory, borrower);
  batch.bytes = MessageHeader::kBytes + header.bytes;
  batch.has_header_apart = true;
  header.StoreAt(batch.header.data());
  for (const Bytes& piece : pieces) {
    if (!piece.empty()) batch.pieces.push_back(memory.Part(piece));
  }
  ++messages_;
  ++end_;
  return batch;
}

void Outbox::AppendLarge(const MessageHeader& header, BufferPool& copy) {
  const Bytes payload = copy.region().bytes().first(header.bytes);
  AddApart(header, copy.region(), nullptr, {&payload, 1}).large_copy = copy;
  connection_.Ref();
  after_large_ = end_;
}

void Outbox::Lend(const MessageHeader& header, Region& memory, std::span<const Bytes> pieces,
                  uint64_t key, TimePoint deadline) {
  MessageBatch& batch = AddApart(header, memory, &connection_, pieces);
  batch.key = key;
  batch.needs_users_memory = true;
  batch.answered = false;
  batch.deadline = deadline;
  ++keys_;
}

void Outbox::Seal() {
  filling_->pieces.push_back(filling_->buffer->Part(0, filling_->bytes));
  filling_ = nullptr;
  ++end_;
}

void Outbox::SealIfSpare() {
  const bool spare = pool_->available() > 0 && end_ - first() + 1 < kBatchWindow;
  if (filling() && (spare || first() == end_)) Seal();
}

uint64_t Outbox::FirstMessageOf(uint64_t number) const {
  return number < end_ || filling() ? batches_[number % kBatchWindow].first_message : messages_;
}

TimePoint Outbox::NextDeadline() const {
  for (uint64_t number = settled_; number < end_; ++number) {
    const MessageBatch& batch = batches_[number % kBatchWindow];
    if (batch.deadline != kNever) return batch.deadline;
  }
  return kNever;
}

void Outbox::Settle(uint64_t number, Outcome outcome) {
  for (; settled_ < number; ++settled_) {
    MessageBatch& batch = (*this)[settled_];
    batch.outcome = outcome;
    batch.needs_users_memory = false;
    batch.buffer = nullptr;
    if (batch.key) Answer(batch);
    batch.Recall();
  }
}

void Outbox::Answer(MessageBatch& batch) {
  if (std::exchange(batch.answered, true) || batch.outcome == Outcome::kDone) return;
  sent.push_back({.key = *batch.key, .outcome = batch.outcome});
}

void Outbox::GiveUpAll(uint64_t first_unoffered) {
  if (filling()) Seal();
  Settle(first_unoffered, Outcome::kUnknown);
  Settle(end_, Outcome::kNotStarted);
}

void Outbox::ReturnKeys() {
  for (; returned_ < (returns_keys_early_ ? end_ : settled_); ++returned_) {
    MessageBatch& batch = (*this)[returned_];
    if (batch.lent() && (batch.key || !returns_keys_early_)) return;
    if (!batch.key) continue;
    Answer(batch);
    sent.push_back(
        {.key = *std::exchange(batch.key, {}), .outcome = batch.outcome, .released = true});
    --keys_;
  }
}

Status Outbox::Copy(MessageBatch& batch) {
  if (!std::exchange(batch.needs_users_memory, false)) return {};
  if (const size_t bytes = batch.bytes - MessageHeader::kBytes; bytes > 0) {
    const auto pool = BufferPool::Create(connection_.core(), 1, bytes);
    if (!pool.ok()) return pool.status();
    (*pool)->region().ReportTo(connection_);
    batch.buffer = (*pool)->Take();
    std::byte* at = batch.buffer->data();
    for (const Segment& piece : batch.pieces) {
      CopyBytes(Bytes(piece.data, piece.bytes), std::exchange(at, at + piece.bytes));
    }
    batch.pieces = {batch.buffer->Part(0, bytes)};
  }
  batch.Recall();
  return {};
}

Status Outbox::CopyAll() {
  returns_keys_early_ = true;
  for (uint64_t number = settled_; number < end_; ++number) {
    if (Status status = Copy((*this)[number]); !status.ok()) return status;
  }
  return {};
}

}  // namespace fenceline::internal
