// What publish and subscribe say to each other, among the user's messages.
#pragma once

#include <cstdint>
#include <deque>
#include <string_view>
#include <utility>

#include "transport/messaging/connection.h"

namespace fenceline::internal {

// A subscriber's greeting is this, and then its Overflow.
inline constexpr std::string_view kSubscriberGreeting = "subscriber 1";

// Empty messages that keep their place among the user's. The first two are answered with the same.
enum class PubSubControl : uint8_t { kSubscribe = 1, kUnsubscribe = 2, kDropped = 3 };

// Control messages that wait for room.
class ControlQueue {
 public:
  // Drops that follow each other are counted together.
  void Push(PubSubControl control, uint64_t value) {
    if (control == PubSubControl::kDropped && !waiting_.empty() &&
        waiting_.back().first == control) {
      waiting_.back().second += value;
    } else {
      waiting_.emplace_back(control, value);
    }
  }

  // Returns whether all have gone.
  bool SendTo(MessageConnection& connection) {
    for (; !waiting_.empty(); waiting_.pop_front()) {
      const auto [control, value] = waiting_.front();
      if (!connection.Send({.tag = value}, Urgency::kSoon, nullptr, static_cast<uint8_t>(control))
               .ok())
        return false;
    }
    return true;
  }

  void Clear() { waiting_.clear(); }

 private:
  std::deque<std::pair<PubSubControl, uint64_t>> waiting_;
};

}  // namespace fenceline::internal
