// The records of batch transfer. docs/formats.md has their fields.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace fenceline::internal {

inline constexpr std::string_view kTransferTerms = "transfer 1";
inline constexpr size_t kTransferMessageBytes = 1024;

enum class TransferRecord : uint8_t {
  // From the initiator.
  kBind = 1,     // Asks for the keys to an exposure, for this lane generation.
  kRelease = 2,  // It has nothing in flight under that binding, and never will again.
  kFence = 3,    // Asks to be told when another lane of its own can reach nothing any more.
  kFlush = 4,
  kNotify = 5,
  kMoved = 6,  // What it has written and read on this lane. A NIC tells the target neither.
  // From the target.
  kBound = 16,
  kNotBound = 17,
  kStop = 18,  // Asks for kRelease.
  kFenced = 19,
  kFlushed = 20,   // Answers each kFlush, in order.
  kNotified = 21,  // Answers a kNotify with a Seen, whenever the application has finished.
};

enum class Seen : uint8_t {
  kTooLate = 0,  // The exposure has ended, and a kStop was sent first.
  kYes = 1,
  kNotHandled = 2,  // The application dropped its receipt.
};

}  // namespace fenceline::internal
