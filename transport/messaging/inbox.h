// The receiving half of a connection: batches, from their offer until they are delivered. The peer
// writes only where it was given room, and that is the credit.
#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "transport/core/buffer_pool.h"
#include "transport/messaging/protocol.h"

namespace fenceline::internal {

class Channel;

class Inbox {
 public:
  struct Entry {
    Bytes contents() const { return {buffer ? buffer->data() : start.data(), bytes}; }

    size_t bytes = 0;
    std::vector<std::byte> start;  // What came in the offer.
    Buffer buffer;
    bool complete = false;
  };

  explicit Inbox(Core& core);
  void Open(Shared<BufferPool> pool, bool shared);
  void StartAt(uint64_t number) { delivered_ = received_ = roomed_ = offered_ = number; }

  // These return false if the peer has broken the protocol.
  bool OnOffer(uint64_t number, uint64_t bytes, std::string_view start);
  bool OnPlaced(uint64_t number, const Lane& lane);
  // In order, so a later batch never holds the buffer that an earlier one needs.
  Status GiveRoom(Channel& channel);
  // The next batch lacks memory, or a key to it.
  bool starved() const { return starved_; }
  // Forgets what is not complete and in order.
  void OnLaneGone();

  // Batches below this are complete.
  uint64_t received() const { return received_; }
  uint64_t delivered() const { return delivered_; }
  Entry& front() { return At(delivered_); }
  uint64_t EndOfTurn();
  void PopFront();
  // Once no lane is attached, and nothing is being delivered.
  void DropAll();

 private:
  Entry& At(uint64_t number) { return entries_[number % kBatchWindow]; }
  Result<Buffer> FindBuffer(size_t bytes);
  void Advance();

  Core& core_;
  Shared<BufferPool> pool_;
  size_t share_ = 0;
  // For a batch that is too large for the pool, or finds it empty. It is kept for a while.
  Shared<BufferPool> own_;
  Timer own_timer_;
  size_t held_ = 0;
  bool starved_ = false;
  std::array<Entry, kBatchWindow> entries_;
  uint64_t delivered_ = 0;
  uint64_t received_ = 0;
  uint64_t roomed_ = 0;
  uint64_t offered_ = 0;
};

}  // namespace fenceline::internal
