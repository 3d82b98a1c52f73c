// The memory between one requesting process and one responding process. Nobody takes a lock in it,
// so either may be stopped or killed at any instruction.
#pragma once

#include <sys/uio.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "soft/nic/setup/bugs.h"
#include "soft/nic/setup/profile.h"

namespace fenceline::nic {

// Part of the sockets' names. Raise it when anything here or in tables.h changes.
inline constexpr int kWireVersion = 4;

// A multiple of every MTU.
inline constexpr uint32_t kFragmentBytes = 32 << 10;
inline constexpr uint32_t kGrhBytes = 40;

// A DC initiator's packets say kDcTarget.
enum class Service : uint8_t { kRc, kUc, kUd, kDcInitiator, kDcTarget, kSrd };

enum class Verdict : uint8_t {
  kDone,
  kSilent,  // A real responder would have said nothing.
  kNotReady,
  kBadAccess,
  kInvalid,
  kTooLong,
  kFailed,
  kUnknownPeer,
};

// A fragment of a work request. The response repeats it, with a verdict, and carries a read's data
// or a refusal's reason.
struct Packet {
  bool is_last() const { return offset + bytes == total; }

  uint64_t serial = 0;  // The request's, unique in its process.
  // Once the responder refuses a packet, it drops the rest of that attempt.
  uint64_t attempt = 0;
  uint64_t address = 0;
  uint64_t secret = 0;   // The Q_Key or the DC key.
  uint64_t operand = 0;  // An atomic's. In a response, its result or the RNR timer.
  uint64_t swap = 0;
  uint32_t source = 0;
  uint32_t target = 0;
  uint32_t psn = 0;
  uint32_t key = 0;
  uint32_t immediate = 0;
  uint32_t total = 0;
  uint32_t offset = 0;
  uint32_t bytes = 0;
  uint32_t ece_options = 0;
  uint16_t mtu = 0;
  Service service = Service::kRc;
  Verdict verdict = Verdict::kDone;
  Bug bug = Bug::kNone;  // The requester's, if that is why it is refused.
  uint8_t opcode = 0;    // As ibv_wr_opcode.
  uint8_t source_nic = 0;
  uint8_t target_nic = 0;
  AddressKind target_kind = AddressKind::kLinkLocal;
  uint8_t level = 0;
  bool solicited = false;
  bool has_grh = false;  // It precedes the data.
};

// GCC 12 makes std::ranges::copy from constant bytes a loop over single ones.
inline void CopyBytes(std::span<const std::byte> from, std::byte* to) {
  if (!from.empty()) std::memcpy(to, from.data(), from.size());
}

// For one producer and one consumer. All zeroes is an empty ring.
class Ring {
 public:
  // Room for the payload of the next packet, or null.
  std::byte* Reserve(size_t payload) {
    const uint64_t at = Place(payload);
    const bool fits = at + Span(payload) - read_.load(std::memory_order_acquire) <= kBytes;
    return fits ? &data_[at % kBytes + sizeof(Frame)] : nullptr;
  }

  // The payload has the size that was reserved.
  void Commit(const Packet& packet, size_t payload) {
    const uint64_t end = written_.load(std::memory_order_relaxed);
    const uint64_t at = Place(payload);
    if (at != end) std::memcpy(&data_[end % kBytes], &kWrap, sizeof kWrap);
    const Frame frame{.payload = payload, .packet = packet};
    std::memcpy(&data_[at % kBytes], &frame, sizeof frame);
    written_.store(at + Span(payload), std::memory_order_release);
  }

  // Whether two of any size would fit, which leaves room for one after a wrap.
  bool HasRoom() const { return written_ - read_ + 2 * Span(kFragmentBytes) <= kBytes; }
  bool empty() const { return read_ == written_; }

  // Unless it is empty. The payload is valid until Pop().
  std::span<const std::byte> Front(Packet& packet) {
    uint64_t at = read_.load(std::memory_order_relaxed);
    if (std::memcmp(&data_[at % kBytes], &kWrap, sizeof kWrap) == 0) at += kBytes - at % kBytes;
    Frame frame;
    std::memcpy(&frame, &data_[at % kBytes], sizeof frame);
    packet = frame.packet;
    front_end_ = at + Span(frame.payload);
    return {&data_[at % kBytes + sizeof frame], frame.payload};
  }

  void Pop() { read_.store(front_end_, std::memory_order_release); }

 private:
  static constexpr size_t kBytes = 512 << 10;
  static constexpr uint64_t kWrap = UINT64_MAX;

  struct Frame {
    uint64_t payload = 0;
    Packet packet;
  };

  static constexpr size_t Span(size_t payload) { return (sizeof(Frame) + payload + 63) / 64 * 64; }

  uint64_t Place(size_t payload) const {
    const uint64_t end = written_.load(std::memory_order_relaxed);
    return end % kBytes + Span(payload) <= kBytes ? end : end + kBytes - end % kBytes;
  }

  alignas(64) std::atomic<uint64_t> written_;
  alignas(64) std::atomic<uint64_t> read_;
  uint64_t front_end_;
  alignas(64) std::array<std::byte, kBytes> data_;
};

// What one end's NIC thread is doing, so that the other end wakes it only when that is needed.
enum class Wakefulness : uint8_t {
  kAsleep,
  kDozing,  // The application polls, which does the work. The thread looks again soon.
  kWoken,
};

// The copy that the requester is making straight into or out of the responder. See direct.h.
struct DirectCopy {
  std::atomic<uint64_t> turn;  // The copying thread and a count, or zero.
  std::atomic<uint32_t> pair;
  std::atomic<uint32_t> key;
  iovec range;
};

struct Channel {
  alignas(64) std::atomic<Wakefulness> requester;
  alignas(64) std::atomic<Wakefulness> responder;
  alignas(64) DirectCopy copy;
  Ring requests;
  Ring responses;
};

}  // namespace fenceline::nic
