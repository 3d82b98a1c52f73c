// The wire format of messaging. docs/formats.md has the fields.
//
// Messages travel in numbered batches. The numbers belong to the connection and not to a lane, so a
// new lane resumes where the last one stopped.
#pragma once

#include <fenceline/messaging.h>

#include <cstdint>
#include <string_view>

#include "transport/base/pages.h"
#include "transport/base/wire.h"

namespace fenceline::internal {

inline constexpr std::string_view kMessagingTerms = "messaging 1";
// How far a sender may be ahead of what its peer has delivered.
inline constexpr uint64_t kBatchWindow = 64;
// A batch of up to this size travels in its offer.
inline constexpr size_t kEagerBytes = 3072;

enum class MessagingRecord : uint8_t {
  kHello = 1,    // The dialler's first, on each lane.
  kWelcome = 2,  // The answer, once the application has accepted.
  kOffer = 3,
  kRoom = 4,  // Where to write an offered batch.
  kPlaced = 5,
  kDelivered = 6,
  kClosing = 7,  // All of its messages are delivered. The other side sends its rest, and ends it.
  kLeaving = 8,  // Its handle is gone, so it delivers nothing more. It only sends its rest.
};

struct MessageHello {
  uint64_t connection = 0;
  uint64_t attempt = 0;
  uint8_t was_established = 0;
  uint64_t received = 0;
  uint64_t delivered = 0;
  uint64_t first_unoffered = 0;
  std::string_view greeting = {};
};

// Starts a lane's close reason, and says how its connection has ended.
enum class CloseKind : uint8_t { kClosed = 1, kAborted = 2, kRefused = 3 };

// Precedes each message of a batch. The next one starts at a multiple of 8.
struct MessageHeader {
  static constexpr size_t kBytes = 16;
  static constexpr size_t Room(size_t payload) { return kBytes + RoundUp(payload, 8); }

  static MessageHeader Of(const messaging::Message& message, uint8_t control) {
    return {static_cast<uint32_t>(message.data.size()), message.status, control, message.tag};
  }

  void StoreAt(std::byte* at) const {
    Store(at, uint64_t{bytes} | uint64_t{status} << 32 | uint64_t{control} << 40);
    Store(at + 8, tag);
  }
  static MessageHeader LoadFrom(const std::byte* at) {
    return {.bytes = Load<uint32_t>(at),
            .status = Load<uint8_t>(at + 4),
            .control = Load<uint8_t>(at + 5),
            .tag = Load<uint64_t>(at + 8)};
  }

  uint32_t bytes = 0;
  uint8_t status = 0;
  uint8_t control = 0;  // Not zero: it is for publish and subscribe, and not for the user.
  uint64_t tag = 0;
};

}  // namespace fenceline::internal
