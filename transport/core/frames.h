// The control frames and the header of every data message. docs/formats.md has the layouts.
#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "transport/base/wire.h"
#include "transport/core/identity.h"

namespace fenceline::internal {

inline constexpr uint16_t kProtocolVersion = 7;

enum class FrameType : uint8_t {
  kHello = 1,
  kWelcome = 2,
  kRefuse = 3,
  kHeartbeat = 4,
  kGoodbye = 5,
  kLaneOpen = 16,
  kLaneAccept = 17,
  kLaneRefuse = 18,
  kLaneReady = 19,
  kLaneRetire = 20,
  kLaneClose = 21,
  kLaneCloseAck = 22,
};

// What one end of a closing lane says of the operations that it posted.
enum class Drain : uint8_t {
  kPending = 0,  // Some are still in flight.
  kQuiet = 1,    // All succeeded, and none will follow.
  kDirty = 2,    // Some may land late: use the device's fence.
};

// Why one end has ended a lane.
enum class Ending : uint8_t {
  kClosed = 0,     // By its transport, in good order.
  kBroken = 1,     // The lane itself has failed.
  kDisplaced = 2,  // Something beside it needed its fence. Its work goes on in the next generation.
};

// Which end of a control connection has the older epoch.
enum class Behind : uint8_t { kNeither = 0, kDialler = 1, kListener = 2 };

// One end of a lane, as its own engine knows it.
struct LaneAddress {
  uint32_t index = 0;
  Generation generation{};
};

// Its text fields point into the bytes that it was decoded from.
struct Frame {
  FrameType type = FrameType::kHeartbeat;
  uint16_t version = kProtocolVersion;
  Incarnation from{};
  Incarnation to{};  // Zero in kHello.
  Epoch epoch{};

  // kHello, kWelcome
  std::string_view deployment = {};
  std::string_view provider = {};
  std::string_view configuration = {};
  uint64_t timeout_ns = 0;

  // kHeartbeat
  uint8_t wants_answer = 0;

  // kRefuse
  Behind behind = Behind::kNeither;
  // kLaneRefuse. kClosed: there is no such service. kInterrupted: its device has failed.
  Code code = Code::kOk;
  // kLaneClose
  Ending ending = Ending::kClosed;
  // All three
  std::string_view reason = {};

  // Every lane frame names the lane by the dialler's generation.
  Generation lane{};
  // kLaneOpen: the dialler has finished opening every lane below this.
  Generation floor{};
  std::string_view service = {};
  uint8_t rail = 0;
  // kLaneOpen, kLaneAccept
  LaneAddress sender = {};
  uint32_t max_send_bytes = 0;
  std::string_view link_address = {};
  std::string_view terms = {};  // The transport's own.
  // kLaneClose, kLaneCloseAck
  Drain drain = Drain::kPending;
};

// Replaces the contents of `out`.
void EncodeFrame(const Frame& frame, std::string& out);

// Nothing if the frame is malformed. Of another protocol version's frame only `version` is set.
std::optional<Frame> DecodeFrame(std::string_view bytes);

// Starts every message and every announced write. It names the receiver's end of the lane, which no
// other lane of any process, past or future, shares.
struct DataHeader {
  static constexpr size_t kBytes = 28;

  Incarnation incarnation{};
  Epoch epoch{};
  LaneAddress lane;

  void StoreAt(std::byte* at) const {
    Store(at, incarnation);
    Store(at + 8, epoch);
    Store(at + 16, lane.generation);
    Store(at + 24, lane.index);
  }

  static DataHeader LoadFrom(const std::byte* at) {
    return {.incarnation = Load<Incarnation>(at),
            .epoch = Load<Epoch>(at + 8),
            .lane = {.index = Load<uint32_t>(at + 24), .generation = Load<Generation>(at + 16)}};
  }
};

// A write's 32 bits of immediate data are the receiver's lane index, then a tag that the transport
// chooses.
inline constexpr uint32_t kImmediateTagBits = 12;
inline constexpr uint32_t kMaxLanes = uint32_t{1} << (32 - kImmediateTagBits);

// A device must carry messages of at least this size.
inline constexpr uint32_t kMinSendBytes = 256;

}  // namespace fenceline::internal
