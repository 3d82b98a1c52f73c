#pragma once

#include <deque>
#include <map>
#include <string>

#include "transport/messaging/connection.h"

namespace fenceline::internal {

// Finds each new lane its connection. It is emitted when a new one waits to be accepted.
class MessageListener : public Machine, public Output, private Service {
 public:
  MessageListener(Core& core, Consumer* consumer, ConnectionOptions options);
  Status Start();
  // Null if none waits.
  Shared<MessageConnection> NextRequest();

  // For sessions and connections.
  bool OnHello(MessageSession& session, const MessageHello& hello);
  // A dialler that has missed `close_reason` gets it when it comes back.
  void Forget(uint64_t connection, const std::string& close_reason);

 protected:
  virtual MessageConnection& NewConnection(const ConnectionOptions& options) = 0;
  void OnShutdown() override;

 private:
  Session& NewSession() override { return New<MessageSession>(*this); }
  bool GiveWay(Service& successor) override;
  void MaybeStopServing();

  ConnectionOptions options_;
  std::map<uint64_t, Shared<MessageConnection>> connections_;
  std::deque<Shared<MessageConnection>> requests_;
  std::deque<std::pair<uint64_t, std::string>> ended_;  // The newest last.
};

}  // namespace fenceline::internal
