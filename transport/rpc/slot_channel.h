// The slots of one lane generation, and how a payload crosses from one end's slot to the other's.
// Client and server use it alike, for requests and for responses.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/rpc.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/base/pages.h"
#include "transport/core/core.h"
#include "transport/core/lane.h"

namespace fenceline::internal {

enum class Verdict : uint16_t {
  kSucceeded = 0,
  kFailed = 1,  // The payload is an error message.
  // From a server that is leaving. The client must start nothing more on this lane.
  kNotRun = 2,
  kAbandoned = 3,  // The handler has the request, and may no longer answer.
};

// Follows the data header.
struct SlotHeader {
  static constexpr size_t kBytes = 20;

  uint16_t slot = 0;
  Verdict verdict = Verdict::kSucceeded;  // Of a response.
  uint32_t method = 0;
  uint32_t bytes = 0;
  // Rises with each call in this slot. A response repeats its request's.
  uint64_t sequence = 0;
};

// What the client asks for when it opens a lane.
struct SlotTerms {
  uint32_t shard = 0;
  uint32_t shards = 0;
  uint32_t slots = 0;
  uint32_t request_bytes = 0;
  uint32_t response_bytes = 0;
};

// A response slot always has room for an error message.
inline constexpr size_t kMaxErrorBytes = 1024;

class SlotChannel : public LaneUser, private Corked {
 public:
  // The address space that one end needs.
  static size_t MemoryFor(const SlotTerms& terms);
  static Status CheckDevice(const Limits& limits);

 protected:
  enum class End : bool { kClient, kServer };

  explicit SlotChannel(Core& core) : core_(core) {}

  // Returns the key with which the peer writes to our inboxes.
  Result<RemoteKey> Allocate(Lane& lane, const SlotTerms& terms, End end);
  void SetPeerKey(RemoteKey key) { peer_key_ = key; }
  // For OnFenced(). The memory stays mapped for those who still read it.
  void Deregister();

  std::span<std::byte> outbox(uint32_t slot) const {
    return {outboxes_ + slot * out_stride_ + kCacheLineBytes, out_stride_ - kCacheLineBytes};
  }
  std::span<std::byte> inbox(uint32_t slot) const {
    return {inboxes_ + slot * in_stride_ + kCacheLineBytes, in_stride_ - kCacheLineBytes};
  }

  // Sends the first `header.bytes` of the outbox. OnSent() follows, unless the lane breaks.
  [[gnu::always_inline]] void Send(const SlotHeader& header) {
    if (!core_.corking() && corked_slots_.empty()) return SendAlone(header);
    Transfer& transfer = transfers_[header.slot];
    transfer.header = header;
    transfer.pending = 1;
    transfer.way = Way::kCorked;
    if (corked_slots_.empty()) core_.corked().PushBack(*this);
    corked_slots_.push_back(header.slot);
  }
  bool corked() const { return !corked_slots_.empty(); }
  std::span<const uint16_t> corked_slots() const { return corked_slots_; }
  // For OnBroken(). What was held back is never sent.
  void DropCorked();
  // The same for `pieces` of `region`. Short ones are copied to the outbox. Returns whether any is
  // lent, until OnSent() or OnFenced().
  bool Send(const SlotHeader& header, RegionId region, std::span<const Bytes> pieces,
            size_t copy_below_bytes);
  bool sending(uint32_t slot) const { return transfers_[slot].pending > 0; }
  // Whether the peer may have learnt of the last Send().
  bool announced(uint32_t slot) const {
    const Transfer& transfer = transfers_[slot];
    return transfer.way == Way::kAlone ? transfer.ops.back().posted : transfer.way == Way::kBundled;
  }
  // Stops a Send() that is not announced, so that it never will be. OnSent() follows only if the
  // slot is still sending().
  void Withdraw(uint32_t slot);

  // Whether the inbox may take this payload. If not, it is counted and dropped.
  virtual bool Expects(const SlotHeader& header) const = 0;
  // The payload is in the inbox.
  virtual void OnInbound(const SlotHeader& header) = 0;
  virtual void OnSent(uint32_t slot) = 0;
  // The last chance to Withdraw() what was held back. It may end the lane.
  virtual void BeforeUncork() {}

  Core& core() const { return core_; }
  Lane& lane() const { return *lane_; }

 private:
  static constexpr size_t kBundles = 4;
  static constexpr size_t kBundleBytes = 4096;
  enum class Way : uint8_t { kAlone, kCorked, kBundled };

  // A message with the payloads of several slots. It is posted at once, or not made at all.
  struct Bundle : LaneOp {
    Segment segment;
    bool busy = false;
  };

  struct Transfer {
    Way way = Way::kAlone;
    SlotHeader header;  // While it is corked.
    std::vector<Segment> segments;
    // The last one announces the payload. With several writes it is a message that follows them.
    std::vector<LaneOp> ops;
    size_t pending = 0;
    bool announce_later = false;
  };

  void OnMessage(Bytes message) final;
  void OnWritten(uint32_t tag) final;
  void OnCompleted(LaneOp& op) final;

  void Uncork() final;
  // Returns how many of the slots went, which may be none.
  size_t SendBundle(std::span<const uint16_t> slots);
  void SendAlone(const SlotHeader& header);
  Transfer& Begin(const SlotHeader& header);
  void Append(Transfer& transfer, std::byte* data, size_t bytes, RegionId region) const;
  void Launch(const SlotHeader& header);
  void LaunchWrites(const SlotHeader& header);
  bool Check(const SlotHeader& header);
  void OnMalformed();

  Core& core_;
  Lane* lane_ = nullptr;
  Pages memory_;
  RegionId region_;
  std::byte* inboxes_ = nullptr;
  std::byte* outboxes_ = nullptr;
  size_t in_stride_ = 0;
  size_t out_stride_ = 0;
  size_t max_in_bytes_ = 0;
  RemoteKey peer_key_;
  std::vector<Transfer> transfers_;
  std::vector<uint16_t> corked_slots_;
  std::vector<uint16_t> uncorking_;
  std::array<Bundle, kBundles> bundles_;
  bool ended_ = false;
};

}  // namespace fenceline::internal
