// What connections and publish and subscribe share.
#pragma once

#include "transport/messaging/connection.h"
#include "transport/runtime/driver.h"

namespace fenceline::internal {

// Checks them, too.
Result<ConnectionOptions> OptionsFor(const messaging::Options& options, Loop& loop);

// Allocates a machine's buffers, and blocks until the device has taken or refused them.
template <typename MachineType>
Status AwaitBuffers(Loop& loop, MachineType& machine) {
  Status status = machine.Allocate();
  if (status.ok()) loop.Await(kNever, [&] { return !machine.registering(); });
  return loop.closed() ? EngineClosed() : status;
}

// For a connection or a publisher, which was entered untimed.
template <typename Sender>
auto SendCopy(Sender& sender, const messaging::Message& message, Urgency urgency)
    -> decltype(sender.Send(message, urgency, nullptr)) {
  if (!sender.Fits(message)) {
    sender.loop().Tick();
    if (sender.NeedsLargeCopy(message)) {
      const auto copy = Outbox::CopyLarge(sender.core(), message.data);
      Status status =
          copy.ok() ? AwaitRegistration(sender.loop(), (*copy)->region()) : copy.status();
      if (!status.ok()) return status;
      if (sender.closed()) return HandleClosed();
      return sender.Send(message, urgency, copy->get());
    }
  }
  return sender.Send(message, urgency, nullptr);
}

// For kMessages.
void DeliverMessages(Driver& driver, MessageConnection& connection,
                     const std::function<void(const messaging::Message&)>& on_message);

}  // namespace fenceline::internal
