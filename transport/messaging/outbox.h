// The sending half of a connection: message batches, from their first message until the peer has
// delivered them and the user has their memory back.
#pragma once

#include <array>
#include <deque>
#include <optional>
#include <vector>

#include "transport/core/buffer_pool.h"
#include "transport/core/operation.h"
#include "transport/messaging/protocol.h"

namespace fenceline::internal {

class MessageConnection;

// Messages in a send buffer, or one message in other memory, on which the batch is a lease.
struct MessageBatch final : Lease {
  explicit MessageBatch(MessageConnection& connection);

  // What a write that starts now reads.
  Lease& source() { return buffer ? *buffer : static_cast<Lease&>(*this); }
  void OnWanted() override;
  void OnReturned() override;
  std::string_view purpose() const override { return "message"; }

  MessageConnection& connection;
  TimePoint begun_at;
  uint64_t first_message = 0;
  size_t bytes = 0;
  std::vector<Segment> pieces;
  Buffer buffer;
  Shared<BufferPool> large_copy;
  bool has_header_apart = false;  // Then it travels in the offer.
  std::array<std::byte, MessageHeader::kBytes> header{};

  // Of a zero-copy send.
  std::optional<uint64_t> key;
  bool needs_users_memory = false;
  bool answered = false;
  TimePoint deadline = kNever;
  Outcome outcome = Outcome::kUnknown;
};

class Outbox {
 public:
  struct Sent {
    uint64_t key = 0;
    Outcome outcome = Outcome::kUnknown;
    bool released = false;  // If not, it has failed, and comes again when its memory is safe.
  };

  // A message that is too large for a send buffer, in a region that several outboxes may share.
  static Result<Shared<BufferPool>> CopyLarge(Core& core, Bytes payload);

  explicit Outbox(MessageConnection& connection);
  void Open(Shared<BufferPool> pool);
  void StartAt(uint64_t number) { returned_ = settled_ = end_ = number; }
  void DropBuffers() { pool_ = nullptr; }

  bool IsLarge(size_t payload) const { return MessageHeader::Room(payload) > buffer_bytes_; }
  // Whether the buffer that is filling has room, which is the common case.
  bool Fits(size_t payload) const {
    return filling_ != nullptr && MessageHeader::Room(payload) <= buffer_bytes_ - filling_->bytes;
  }
  bool HasRoom(size_t payload, bool copied) const;
  // These three need HasRoom().
  void Append(const MessageHeader& header, Bytes payload) {
    if (!Fits(payload.size())) BeginFilling();
    std::byte* at = filling_->buffer->data() + filling_->bytes;
    header.StoreAt(at);
    CopyShort(payload, at + MessageHeader::kBytes);
    filling_->bytes += MessageHeader::Room(payload.size());
    ++messages_;
  }
  // Appends the first of `messages` while they fit, and returns how many did.
  size_t AppendFitting(std::span<const messaging::Message> messages);
  void AppendLarge(const MessageHeader& header, BufferPool& copy);
  void Lend(const MessageHeader& header, Region& memory, std::span<const Bytes> pieces,
            uint64_t key, TimePoint deadline);
  bool filling() const { return filling_ != nullptr; }
  // Ends the buffer that is filling, unless it is the last: that one may as well fill up.
  void SealIfSpare();

  // Batches by number: those from first() up to end() are sealed and not released.
  MessageBatch& operator[](uint64_t number) { return batches_[number % kBatchWindow]; }
  uint64_t first() const { return std::min(returned_, settled_); }
  uint64_t end() const { return end_; }
  // Those below this are delivered, or given up.
  uint64_t settled() const { return settled_; }
  TimePoint BegunAt(uint64_t number) const { return batches_[number % kBatchWindow].begun_at; }
  uint64_t FirstMessageOf(uint64_t number) const;
  uint64_t messages() const { return messages_; }
  TimePoint NextDeadline() const;
  bool empty() const { return first() == end_ && !filling(); }

  // Everything below `number`.
  void Settle(uint64_t number, Outcome outcome);
  void GiveUpAll(uint64_t first_unoffered);
  // Moves keys to `sent`, in order, as their memory is returned.
  void ReturnKeys();
  bool has_keys() const { return keys_ > 0 || !sent.empty(); }

  // The batch goes on from a copy, and the user's memory is recalled.
  Status Copy(MessageBatch& batch);
  // The same for all. From then on a key is returned before its message is settled.
  Status CopyAll();

  std::deque<Sent> sent;

 private:
  MessageBatch& Begin();
  void BeginFilling();
  MessageBatch& AddApart(const MessageHeader& header, Region& memory, Machine* borrower,
                         std::span<const Bytes> pieces);
  void Seal();
  void Answer(MessageBatch& batch);

  MessageConnection& connection_;
  Shared<BufferPool> pool_;
  size_t buffer_bytes_ = 0;
  std::deque<MessageBatch> batches_;
  uint64_t returned_ = 0;
  uint64_t settled_ = 0;
  uint64_t end_ = 0;
  MessageBatch* filling_ = nullptr;  // It is number end().
  uint64_t after_large_ = 0;         // There is room for one large copy at a time.
  uint64_t messages_ = 0;
  size_t keys_ = 0;
  bool returns_keys_early_ = false;
};

}  // namespace fenceline::internal
