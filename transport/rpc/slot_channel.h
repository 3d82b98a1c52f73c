// The slots of one lane generation, and how a payload crosses from one end's slot to the other's.
// Client and server use it alike, for requests and for responses.
//
// A payload that fits a message is sent, and may share that message with others. A larger one is
// written into the peer's slot.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/rpc.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/core/core.h"

namespace fenceline::internal {

enum class Verdict : uint16_t {
  kSucceeded = 0,
  kFailed = 1,  // The payload is an error message.
  // From a server that is leaving. The client must start nothing more on this lane.
  kNotRun = 2,
  kAbandoned = 3,  // The handler has the request, and may no longer answer.

  // Handing a call over from a lane that was displaced; see server_handover.cc. These have a
  // payload even where it means nothing, as headers alone announce a write.
  kResume = 4,      // From the client, with a CallOrigin.
  kNotArrived = 5,  // That lane's handler never had the request, and never will.
  kPlaced = 6,      // The response is in the inbox on that lane. The payload is its u32 size.
  kForgotten = 7,   // Nothing is known of that lane.
  kForget =
      8,  // From the client, and for no slot. The sequence names a lane that it has done with.
};

// Where a call was sent.
struct CallOrigin {
  static constexpr size_t kBytes = 18;

  void StoreAt(std::byte* at) const {
    Store(at, lane);
    Store(at + 8, sequence);
    Store(at + 16, slot);
  }
  static CallOrigin LoadFrom(const std::byte* at) {
    return {.lane = Load<Generation>(at),
            .sequence = Load<uint64_t>(at + 8),
            .slot = Load<uint16_t>(at + 16)};
  }

  Generation lane{};
  uint64_t sequence = 0;
  uint16_t slot = 0;
};

// Follows the data header.
struct SlotHeader {
  static constexpr size_t kBytes = 20;

  void StoreAt(std::byte* at) const {
    Store(at, slot);
    Store(at + 2, verdict);
    Store(at + 4, method);
    Store(at + 8, bytes);
    Store(at + 12, sequence);
  }
  static SlotHeader LoadFrom(const std::byte* at) {
    return {.slot = Load<uint16_t>(at),
            .verdict = Load<Verdict>(at + 2),
            .method = Load<uint32_t>(at + 4),
            .bytes = Load<uint32_t>(at + 8),
            .sequence = Load<uint64_t>(at + 12)};
  }

  uint16_t slot = 0;
  Verdict verdict = Verdict::kSucceeded;  // Of a response.
  uint32_t method = 0;
  uint32_t bytes = 0;
  // Rises with each call in this slot. A response repeats its request's.
  uint64_t sequence = 0;
};

inline constexpr size_t kSlotPrefixBytes = DataHeader::kBytes + SlotHeader::kBytes;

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

// What both ends have of a slot. Each derives its own from it.
class Slot {
 public:
  uint16_t index() const { return index_; }
  // Each follows one cache line, which ends with the two headers.
  std::byte* inbox() const { return inbox_; }
  std::byte* outbox() const { return outbox_; }
  // The device may still read the outbox.
  bool sending() const { return way_ != Way::kNone; }
  // Whether the peer may have learnt of the last Send().
  bool announced() const {
    return announced_ || (way_ > Way::kCorked && announcer_ && announcer_->posted);
  }
  // Of the last Begin().
  SlotHeader header() const { return SlotHeader::LoadFrom(outbox_ - SlotHeader::kBytes); }
  // Asks for OnSent(), once, while it is sending().
  void AwaitSent() { awaited_ = true; }

 private:
  friend class SlotChannel;
  enum class Way : uint8_t { kNone, kCorked, kPosted, kWithdrawn };

  uint16_t index_ = 0;
  Way way_ = Way::kNone;
  bool announced_ = false;
  bool awaited_ = false;
  std::byte* inbox_ = nullptr;
  std::byte* outbox_ = nullptr;
  Segment message_;  // The headers, and the payload if it fits.
  LaneOp send_;
  std::vector<Segment> segments_;
  LaneOp write_;
  uint64_t lent_sequence_ = 0;         // Of the last payload that was not all in the outbox.
  const LaneOp* announcer_ = nullptr;  // One of those two.
};

class SlotChannel : public Session, private Corked {
 public:
  // The address space that one end needs.
  static size_t MemoryFor(const SlotTerms& terms);
  // Whether it holds sends back for a shared message.
  bool corked() const { return Corked::linked(); }

 protected:
  enum class Side : bool { kClient, kServer };
  using Session::Session;

  // For Open(). The memory stays mapped for as long as this object, for those who still read it.
  Status Allocate(const SlotTerms& terms, Side side, std::vector<Slot*> slots);
  // With which the peer writes to our inboxes.
  RemoteKey OwnKey() const;
  void SetPeerKey(RemoteKey key) { peer_key_ = key; }

  // Starts the slot's next payload. One of the two calls below follows.
  static void Begin(Slot& slot, const SlotHeader& header);
  // Sends it from the outbox.
  void Send(Slot& slot);
  // The same for `pieces` of a lease, which the lane holds unless all are short enough to copy.
  void Send(Slot& slot, Lease& lease, std::span<const Bytes> pieces, size_t copy_below_bytes);
  // Stops a Send() that is not announced, so that it never will be. The slot may still be
  // sending().
  void Withdraw(Slot& slot);
  std::span<Slot* const> corked_slots() const { return corked_; }
  void Uncork() final;
  // Nothing of the slot's last payload is in a lease any more. Its outbox has all of it.
  static void MoveToOutbox(Slot& slot, Bytes payload) {
    CopyBytes(payload, slot.outbox_);
    slot.lent_sequence_ = 0;
  }
  // Whether all of a payload that was written is known to be in the peer's inbox.
  static bool WasPlaced(const Slot& slot) {
    return !slot.sending() || slot.announcer_ == &slot.send_;
  }
  // A message of one header, which is dropped if the device has no room for it now.
  bool TrySend(const SlotHeader& header);
  // For OnBroken(): a payload that was sent from a lease, and was not placed.
  static std::vector<std::byte> CopyOfPayload(const Slot& slot);
  static bool SentFromLease(const Slot& slot) {
    return slot.lent_sequence_ == slot.header().sequence;
  }
  // For OnBroken(). What was held back is never sent.
  void DropCorked();

  // For OnMessage() and OnWritten(). They take the session itself, as virtual calls for each
  // payload would show in its cost. It has:
  //   bool Expects(slot, header)    Whether the inbox may take this. If not, it is dropped.
  //   void OnInbound(slot, header)  The payload is in the inbox.
  template <typename Self>
  void Receive(Self& self, Bytes message);
  template <typename Self>
  void ReceiveWritten(Self& self, uint32_t tag);

  // A message with a verdict above kAbandoned, whose slot exists. Return false if it is malformed.
  virtual bool OnHandover(const SlotHeader& header, Bytes payload) = 0;
  virtual void OnSent(Slot& slot) = 0;
  // The last chance to Withdraw() what was held back.
  virtual void BeforeUncork() {}

 private:
  static constexpr size_t kBundles = 4;
  static constexpr size_t kBundleBytes = 4096;

  // A message with the payloads of several slots. It is posted at once, or not made at all.
  struct Bundle : LaneOp {
    Segment segment;
    bool busy = false;
  };

  void OnCompleted(LaneOp& op) final;

  void EndSending(Slot& slot);
  void SendAlone(Slot& slot);
  // Returns how many of the slots went, which may be none.
  size_t SendBundle(std::span<Slot* const> slots);
  void WriteOutbox(Slot& slot);
  void Write(Slot& slot, Lease* lease);
  template <typename Self>
  void ReceiveAnnounced(Self& self, const std::byte* at);
  // Null if the header is malformed, stale or unusual. `payload` is given if it came in a message.
  template <typename Self>
  Slot* SlotFor(Self& self, const SlotHeader& header, const std::byte* payload);
  [[gnu::cold]] void ReceiveUnusual(const std::byte* header);

  Shared<Region> memory_;
  std::span<std::byte> inboxes_;
  size_t max_in_bytes_ = 0;
  RemoteKey peer_key_;
  std::vector<Slot*> slots_;
  uint32_t slot_count_ = 0;
  std::vector<Slot*> corked_;
  std::vector<Slot*> uncorking_;
  std::array<Bundle, kBundles> bundles_;
};

inline void SlotChannel::Begin(Slot& slot, const SlotHeader& header) {
  FL_CHECK(!slot.sending());
  header.StoreAt(slot.message_.data + DataHeader::kBytes);
  slot.message_.bytes = kSlotPrefixBytes + header.bytes;
  slot.announced_ = false;
}

[[gnu::always_inline]] inline void SlotChannel::Send(Slot& slot) {
  if (!corked()) {
    if (!core().corking()) return SendAlone(slot);
    core().corked().PushBack(*this);
  }
  slot.way_ = Slot::Way::kCorked;
  corked_.push_back(&slot);
}

[[gnu::always_inline]] inline void SlotChannel::SendAlone(Slot& slot) {
  if (slot.message_.bytes > lane().max_send_bytes()) return WriteOutbox(slot);
  lane().StoreHeader(slot.message_.data);
  slot.way_ = Slot::Way::kPosted;
  slot.announcer_ = &slot.send_;
  lane().Submit(slot.send_);
}

template <typename Self>
[[gnu::always_inline]] inline Slot* SlotChannel::SlotFor(Self& self, const SlotHeader& header,
                                                         const std::byte* payload) {
  if (header.slot >= slot_count_ || header.bytes > max_in_bytes_ ||
      header.verdict > Verdict::kAbandoned) {
    ReceiveUnusual(payload == nullptr ? nullptr : payload - SlotHeader::kBytes);
    return nullptr;
  }
  Slot& slot = *slots_[header.slot];
  if (self.Expects(slot, header)) [[likely]]
    return &slot;
  ++core().counters().rpc_stale_sequence;
  return nullptr;
}

template <typename Self>
[[gnu::always_inline]] inline void SlotChannel::Receive(Self& self, Bytes message) {
  const std::byte* at = message.data();
  size_t left = message.size();
  if (left == SlotHeader::kBytes) [[unlikely]]
    return ReceiveAnnounced(self, at);
  do {
    if (left < SlotHeader::kBytes) return OnMalformed();
    const SlotHeader header = SlotHeader::LoadFrom(at);
    const size_t bytes = SlotHeader::kBytes + header.bytes;
    if (bytes > left) return OnMalformed();
    if (Slot* slot = SlotFor(self, header, at + SlotHeader::kBytes)) {
      CopyShort({at + SlotHeader::kBytes, header.bytes}, slot->inbox_);
      self.OnInbound(*slot, header);
    }
    at += bytes;
    left -= bytes;
  } while (left > 0 && lane().live());
}

// Headers with nothing after them announce a payload that was written, or that is empty.
template <typename Self>
[[gnu::noinline]] void SlotChannel::ReceiveAnnounced(Self& self, const std::byte* at) {
  const SlotHeader header = SlotHeader::LoadFrom(at);
  if (Slot* slot = SlotFor(self, header, nullptr)) self.OnInbound(*slot, header);
}

template <typename Self>
void SlotChannel::ReceiveWritten(Self& self, uint32_t tag) {
  if (tag >= slot_count_) return OnMalformed();
  const std::byte* headers = slots_[tag]->inbox_ - SlotHeader::kBytes;
  if (!lane().Admits(headers - DataHeader::kBytes)) return;
  SlotHeader::LoadFrom(headers).slot == tag ? ReceiveAnnounced(self, headers) : OnMalformed();
}

}  // namespace fenceline::internal
