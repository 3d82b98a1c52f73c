#include "transport/runtime/messaging.h"

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/messaging/listener.h"

namespace fenceline {
namespace internal {

Result<ConnectionOptions> OptionsFor(const messaging::Options& options, Loop& loop) {
  ConnectionOptions own{options, nullptr};
  if (const auto shared = std::move(Access::handle(own.shared_buffers))) {
    if (&shared->loop() != &loop) {
      return Status(Code::kInvalidArgument,
                    "shared_buffers are another engine's; create them on this one");
    }
    own.shared_pool = **shared;
  }
  if (Status status = own.Check(loop.core().limits()); !status.ok()) return status;
  return own;
}

void DeliverMessages(Driver& driver, MessageConnection& connection,
                     const std::function<void(const messaging::Message&)>& on_message) {
  driver.CallUser([&] {
    while (const auto message = connection.reader().Next()) {
      if (on_message) on_message(*message);
    }
  });
  connection.EndDelivery();
}

class ConnectionDriver final : public Hosted<MessageConnection, messaging::Handlers> {
 public:
  using Hosted::Hosted;

  // `start` dials or accepts. The handlers are taken only if it succeeds.
  template <typename Start>
  Result<messaging::Connection> Begin(messaging::Handlers& handlers, const Start& start) {
    const Shared<ConnectionDriver> self = *this;
    Status status = AwaitBuffers(loop(), *this);
    if (status.ok()) status = start();
    if (!status.ok()) return status;
    callbacks = std::move(handlers);
    return Access::Wrap<messaging::Connection>(loop(), *this, [](Loop&, ConnectionDriver& ending) {
      ending.Shutdown();
      ending.WaitUntilEnded([&] { return !ending.reporting(); });
    });
  }

 private:
  // A callback that destroys its connection runs this again, to the end.
  void Deliver(Output& /*output*/) override {
    using Kind = ConnectionNews::Kind;
    for (const uint64_t end = EndOfTurn(); const auto news = Poll(end);) {
      switch (news->kind) {
        case Kind::kEstablished: Call(callbacks.on_established); break;
        case Kind::kGap: Call(callbacks.on_gap, news->gap); break;
        case Kind::kMessages: DeliverMessages(*this, *this, callbacks.on_message); break;
        case Kind::kControl: break;
        case Kind::kSendFailed: Call(callbacks.on_failure, news->value, news->status); break;
        case Kind::kSent: Call(callbacks.on_sent, news->value, news->status); break;
        case Kind::kWritable: Call(callbacks.on_writable); break;
        case Kind::kClosed: Call(callbacks.on_closed, news->status); break;
        case Kind::kRefused: Call(callbacks.on_refused, news->status); break;
      }
      if (!reporting()) return DropCallbacksOnceIdle();
    }
  }
};

class ListenerDriver final
    : public Hosted<MessageListener, std::function<void(messaging::Request)>> {
 public:
  using Hosted::Hosted;

 private:
  MessageConnection& NewConnection(const ConnectionOptions& options) override {
    return New<ConnectionDriver>(loop(), options);
  }

  void Deliver(Output& /*output*/) override {
    while (const Shared<MessageConnection> connection = NextRequest()) {
      auto request = Access::Wrap<messaging::Request>(
          loop(), static_cast<ConnectionDriver&>(*connection),
          [](Loop&, ConnectionDriver& unanswered) {
            unanswered.Refuse("the listener dropped the request unanswered");
          });
      request.peer_ = connection->peer();
      request.greeting_ = connection->greeting();
      CallUser([&] { callbacks(std::move(request)); });
    }
  }
};

}  // namespace internal

namespace messaging {

using internal::ConnectionDriver;
using internal::Enter;
using internal::Entering;
using internal::Loop;
using internal::Urgency;

Result<ReceiveBuffers> ReceiveBuffers::Create(Engine& engine, size_t buffers, size_t buffer_bytes) {
  ReceiveBuffers shared;
  shared.handle_ = std::make_shared<detail::Handle<internal::BufferPool>>();
  Status status = internal::ConnectionOptions::CheckBuffers(buffers, buffer_bytes);
  if (!status.ok()) return status;
  status = Enter(engine, [&](Loop& loop) {
    const auto pool = internal::BufferPool::Create(loop.core(), buffers, buffer_bytes);
    if (!pool.ok()) return pool.status();
    internal::Access::Bind(*shared.handle_, loop, **pool, internal::kNothingToClose);
    return AwaitRegistration(loop, (*pool)->region());
  });
  if (!status.ok()) return status;
  return shared;
}

Result<Connection> Connection::Connect(Engine& engine, std::string_view address, Handlers handlers,
                                       const Options& options, std::string_view greeting) {
  if (greeting.size() > kMaxGreetingBytes) {
    return internal::Failure(Code::kInvalidArgument, "the greeting has {} bytes; give at most {}",
                             greeting.size(), kMaxGreetingBytes);
  }
  return Enter(engine, [&](Loop& loop) -> Result<Connection> {
    const auto own = OptionsFor(options, loop);
    const Status status = own.ok() ? loop.core().control().CheckAddress(address) : own.status();
    if (!status.ok()) return status;
    auto& connection = internal::New<ConnectionDriver>(loop, *own);
    return connection.Begin(
        handlers, [&] { return connection.Dial(std::string(internal::Trim(address)), greeting); });
  });
}

Status Connection::Send(const Message& message) {
  return Enter<Entering::kUntimed>(handle_, [&](ConnectionDriver& connection) {
    return SendCopy(connection, message, Urgency::kSoon);
  });
}

Status Connection::Coalesce(const Message& message) { return Coalesce({&message, 1}).status(); }

Result<size_t> Connection::Coalesce(std::span<const Message> messages) {
  size_t taken = Enter<Entering::kQuiet>(
      handle_, [&](ConnectionDriver& connection) { return connection.AppendFitting(messages); });
  if (taken == messages.size()) return taken;
  Status status = Enter<Entering::kUntimed>(handle_, [&](ConnectionDriver& connection) {
    while (taken < messages.size()) {
      Status sent = SendCopy(connection, messages[taken], Urgency::kCoalesced);
      if (!sent.ok()) return sent;
      ++taken;
      taken += connection.AppendFitting(messages.subspan(taken));
    }
    return Status();
  });
  if (taken == 0) return status;
  return taken;
}

Status Connection::SendZeroCopy(const Gather& message, uint64_t key) {
  return Enter(handle_,
               [&](ConnectionDriver& connection) { return connection.SendZeroCopy(message, key); });
}

void Connection::Flush() {
  Enter<Entering::kUntimed>(handle_, [](ConnectionDriver& connection) { connection.Flush(); });
}

void Connection::Close() {
  Enter(handle_, [](ConnectionDriver& connection) { connection.Close(); });
}

void Connection::Pause() {
  Enter(handle_, [](ConnectionDriver& connection) { connection.SetPaused(true); });
}

void Connection::Resume() {
  Enter(handle_, [](ConnectionDriver& connection) { connection.SetPaused(false); });
}

Result<Connection> Request::Accept(Handlers handlers) {
  if (!handle_) {
    return Status(Code::kInvalidArgument, "the request was answered already; answer it once");
  }
  return Enter(handle_, [&](ConnectionDriver& connection) {
    internal::Access::Unbind(handle_);
    return connection.Begin(handlers, [&] { return connection.Accept(); });
  });
}

void Request::Refuse(std::string_view reason) {
  Enter(handle_, [&](ConnectionDriver& connection) { connection.Refuse(reason); });
  handle_ = {};
}

Result<Listener> Listener::Start(Engine& engine, const Options& options,
                                 std::function<void(Request)> on_request) {
  return Enter(engine, [&](Loop& loop) -> Result<Listener> {
    if (!on_request) return internal::EmptyCallback("on_request");
    const auto own = OptionsFor(options, loop);
    if (!own.ok()) return own.status();
    auto& listener = internal::New<internal::ListenerDriver>(loop, *own);
    if (Status status = listener.Start(); !status.ok()) return status;
    listener.callbacks = std::move(on_request);
    return internal::Access::Wrap<Listener>(loop, listener, internal::kShutDown);
  });
}

}  // namespace messaging
}  // namespace fenceline
