#pragma once

#include <fenceline/pubsub.h>

#include <set>
#include <string>

#include "transport/messaging/controls.h"

namespace fenceline::internal {

// Keeps one connection to a publisher, and its subscriptions on it. That connection is what its
// consumer is given.
class MessageSubscriber : public Machine {
 public:
  MessageSubscriber(Core& core, Consumer* consumer, ConnectionOptions options,
                    std::string_view address, messaging::Overflow overflow);

  // As a connection's.
  Status Allocate();
  bool registering() const { return connection_->registering(); }
  Status Dial();
  void SetPaused(bool paused) { connection_->SetPaused(paused_ = paused); }
  // Only what the user is to hear: kMessages, kControl, kGap and kRefused.
  std::optional<ConnectionNews> Poll(uint64_t end);

  Status Change(uint64_t tag, bool subscribed);
  MessageConnection& connection() const { return *connection_; }

 private:
  void OnShutdown() override;
  void SubscribeAgain();
  // Returns whether the user is to hear of it.
  bool OnNews(ConnectionNews& news);
  bool OnControl(PubSubControl control, uint64_t value);

  const std::string address_;
  const std::string greeting_;
  const ConnectionOptions options_;
  Shared<MessageConnection> connection_;
  std::set<uint64_t> tags_;
  std::set<uint64_t> leaving_;  // Until the publisher has answered.
  ControlQueue controls_;
  std::string last_refusal_;
  bool paused_ = false;
  Timer redial_timer_;
};

}  // namespace fenceline::internal
