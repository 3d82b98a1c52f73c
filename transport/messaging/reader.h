#pragma once

#include <fenceline/messaging.h>

#include <algorithm>
#include <atomic>
#include <optional>

#include "transport/messaging/protocol.h"

namespace fenceline::internal {

// Walks through the batch that is being delivered. A consumer may call Next() while the connection
// handles other calls.
class MessageReader {
 public:
  // Nothing at the batch's end, at a control message or a malformed one, or once it is interrupted.
  std::optional<messaging::Message> Next() {
    const std::optional<MessageHeader> header = Peek();
    if (!header || header->control != 0 || interrupted_.load(std::memory_order_relaxed)) return {};
    const Bytes data = rest_.subspan(MessageHeader::kBytes, header->bytes);
    Skip(*header);
    return messaging::Message{.tag = header->tag, .status = header->status, .data = data};
  }

 private:
  friend class MessageConnection;

  std::optional<MessageHeader> Peek() const {
    if (rest_.size() < MessageHeader::kBytes) return {};
    const MessageHeader header = MessageHeader::LoadFrom(rest_.data());
    if (header.bytes > rest_.size() - MessageHeader::kBytes) return {};
    return header;
  }
  // The last message of a batch need not be padded.
  void Skip(const MessageHeader& header) {
    rest_ = rest_.subspan(std::min(rest_.size(), MessageHeader::Room(header.bytes)));
    ++count_;
  }

  std::span<const std::byte> rest_;
  uint64_t count_ = 0;  // Of all batches.
  std::atomic<bool> interrupted_ = false;
};

}  // namespace fenceline::internal
