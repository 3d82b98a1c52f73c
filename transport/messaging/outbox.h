// The sending half of a connection: parcels, from their first message until the peer has delivered
// them and no lane can read them any more.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "transport/channel/buffer_pool.h"
#include "transport/core/registration.h"
#include "transport/messaging/protocol.h"

namespace fenceline::internal {

class MessageConnection;

struct Parcel final : Loan {
  void Recall() override;
  // Whether a write that starts now reads the user's memory.
  bool reads_loan() const { return is_zero_copy && !was_copied; }

  MessageConnection* connection = nullptr;
  uint64_t first_message = 0;
  size_t bytes = 0;
  BufferPool::Buffer buffer;
  bool is_large = false;
  // With no copy, the header travels in the offer.
  bool is_zero_copy = false;
  bool was_copied = false;         // After all, because its memory or its connection had to go.
  Registration* memory = nullptr;  // While it is lent.
  std::array<std::byte, MessageHeader::kBytes> header{};
  std::optional<uint64_t> key;  // Until it is returned.
  TimePoint deadline;

  std::vector<Segment> pieces;
  size_t writes = 0;  // That some lane may still be doing.
  size_t writes_of_loan = 0;
  bool delivered = false;
};

class Outbox {
 public:
  struct Returned {
    uint64_t key = 0;
    bool delivered = false;
  };

  explicit Outbox(MessageConnection& connection);
  Status Open(uint64_t first_parcel);

  bool HasRoom(size_t payload, bool copied) const;
  // A copy of such a message needs memory of its own.
  bool IsLarge(size_t payload) const { return MessageHeader::Room(payload) > buffer_bytes_; }
  // Gets that memory. While the result is held, the next Append() of that size cannot fail.
  Result<std::shared_ptr<BufferPool>> Reserve(size_t payload);
  // These need HasRoom().
  Status Append(const MessageHeader& header, Bytes payload) {
    const size_t room = MessageHeader::Room(payload.size());
    if (filling_ == nullptr || room > buffer_bytes_ - filling_->bytes) {
      return AppendToNewParcel(header, payload);
    }
    std::byte* at = filling_->buffer.data() + filling_->bytes;
    header.StoreAt(at);
    CopyBytes(payload, at + MessageHeader::kBytes);
    filling_->bytes += room;
    ++messages_;
    return {};
  }
  void Lend(const MessageHeader& header, Registration& memory, std::span<const Bytes> pieces,
            uint64_t key, TimePoint deadline);
  // Whether the buffer that is filling has room, which is the common case.
  bool Fits(size_t payload) const {
    return filling_ != nullptr && MessageHeader::Room(payload) <= buffer_bytes_ - filling_->bytes;
  }
  bool filling() const { return filling_ != nullptr; }
  // Ends the buffer that is filling, unless it is the last: that one may as well fill up.
  void SealIfSpare();

  // Parcels by number: those from first() up to end() are sealed and not released.
  Parcel& operator[](uint64_t number) { return parcels_[number % kParcelWindow]; }
  uint64_t first() const { return first_; }
  uint64_t end() const { return end_; }
  // Those below this are delivered, or given up.
  uint64_t settled() const { return settled_; }
  uint64_t FirstMessageOf(uint64_t number) const;
  uint64_t messages() const { return messages_; }
  TimePoint NextDeadline() const;

  // Everything below `number`.
  void Settle(uint64_t number, bool delivered);
  void GiveUpAll();
  // Frees what is settled and safe, in order.
  void Release();
  bool empty() const { return first_ == end_ && filling_ == nullptr; }
  bool has_keys() const { return keys_ > 0; }

  // The parcel goes on from a copy, and its memory is returned once no lane can read it.
  Status Copy(Parcel& parcel);
  // The same for all, and each key is returned with its memory.
  Status CopyAll();
  bool holds_copied_memory() const { return copied_loans_ > 0; }
  void DropBuffers() { pool_ = nullptr; }

  std::deque<Returned> returned;  // Keys for on_sent.

 private:
  Status AppendToNewParcel(const MessageHeader& header, Bytes payload);
  Parcel& Begin();
  void Seal();
  void ReturnMemory(Parcel& parcel);
  void ReturnKey(Parcel& parcel);

  MessageConnection& connection_;
  std::shared_ptr<BufferPool> pool_;
  std::weak_ptr<BufferPool> reserved_;
  size_t buffer_bytes_ = 0;
  std::array<Parcel, kParcelWindow> parcels_;
  uint64_t first_ = 0;
  uint64_t settled_ = 0;
  uint64_t end_ = 0;
  Parcel* filling_ = nullptr;  // It is number end().
  uint64_t messages_ = 0;
  size_t keys_ = 0;
  size_t copied_loans_ = 0;
  bool returns_keys_early_ = false;
  bool has_large_ = false;
};

}  // namespace fenceline::internal
