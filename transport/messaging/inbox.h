// The receiving half of a connection: parcels, from their offer until they are delivered. The peer
// writes only where it was given room, and that is the credit.
#pragma once

#include <array>
#include <memory>
#include <string_view>
#include <vector>

#include "transport/channel/buffer_pool.h"
#include "transport/messaging/protocol.h"

namespace fenceline::internal {

class MessageSession;

class Inbox {
 public:
  struct Entry {
    Bytes contents() const { return {buffer ? buffer.data() : start.data(), bytes}; }

    size_t bytes = 0;
    std::vector<std::byte> start;  // What came in the offer.
    BufferPool::Buffer buffer;
    bool complete = false;
  };

  explicit Inbox(Core& core);
  void Open(std::shared_ptr<BufferPool> pool, bool shared, uint64_t first_parcel);

  // These return false if the peer has broken the protocol.
  bool OnOffer(uint64_t number, uint64_t bytes, std::string_view start);
  bool OnPlaced(uint64_t number);
  // In order, so a later parcel never holds the buffer that an earlier one needs.
  Status GiveRoom(MessageSession& session);
  // Forgets what is not complete and in order. The lane must keep the buffers until its fence.
  void OnLaneGone(std::vector<BufferPool::Buffer>& quarantine);

  // Parcels below this are complete.
  uint64_t received() const { return received_; }
  uint64_t delivered() const { return delivered_; }
  Entry* front() { return delivered_ < received_ ? &At(delivered_) : nullptr; }
  void PopFront();
  // Once no lane is attached, and nothing is being delivered.
  void DropAll();

 private:
  Entry& At(uint64_t number) { return entries_[number % kParcelWindow]; }
  Result<BufferPool::Buffer> FindBuffer(size_t bytes);
  void Advance();

  Core& core_;
  std::shared_ptr<BufferPool> pool_;
  size_t share_ = 0;
  // For a parcel that is too large for the pool, or finds it empty. It is kept for a while.
  std::shared_ptr<BufferPool> own_;
  Timer own_timer_;
  size_t held_ = 0;
  std::array<Entry, kParcelWindow> entries_;
  uint64_t delivered_ = 0;
  uint64_t received_ = 0;
  uint64_t roomed_ = 0;
  uint64_t offered_ = 0;
};

}  // namespace fenceline::internal
