// The public classes of messaging: each takes the lock, and passes on.
#include <fenceline/messaging.h>

#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/handle.h"
#include "transport/messaging/connection.h"

namespace fenceline {

struct messaging::ReceiveBuffers::State {
  ~State() {
    if (loop->LeakIfInherited(pool)) return;
    const internal::Loop::Lock lock(*loop);
    pool = nullptr;
  }

  std::shared_ptr<internal::Loop> loop;
  std::shared_ptr<internal::BufferPool> pool;
};

namespace internal {
namespace {

Status CheckBuffers(size_t buffers, size_t bytes) {
  constexpr size_t kMostBuffers = 65536;
  if (buffers >= 1 && buffers <= kMostBuffers && bytes >= 64 &&
      bytes <= messaging::kMaxMessageBytes)
    return {};
  return Failure(Code::kInvalidArgument,
                 "cannot have {} buffers of {} bytes; give 1 to {}, of 64 B to {}", buffers, bytes,
                 kMostBuffers, FormatSize(messaging::kMaxMessageBytes));
}

}  // namespace

Status MessageConnection::Check(const messaging::Options& options, const Loop& loop,
                                const Limits& limits) {
  if (loop.closed()) return EngineClosed();
  const auto& shared = options.shared_buffers.state_;
  if (shared != nullptr && shared->loop.get() != &loop) {
    return {Code::kInvalidArgument, "shared_buffers are another engine's; create them on this one"};
  }
  Status status = Channel::CheckDevice(limits, "messaging");
  if (status.ok()) status = CheckServiceName(options.service);
  return status.ok() ? CheckBuffers(options.buffers, options.buffer_bytes) : status;
}

Result<messaging::ReceiveBuffers> MessageConnection::MakeShared(const std::shared_ptr<Loop>& loop,
                                                                size_t buffers,
                                                                size_t buffer_bytes) {
  if (Status status = CheckBuffers(buffers, buffer_bytes); !status.ok()) return status;
  const Loop::Lock lock(*loop);
  if (loop->closed()) return EngineClosed();
  const auto pool = BufferPool::Create(loop->core(), buffers, buffer_bytes);
  if (!pool.ok()) return pool.status();
  messaging::ReceiveBuffers shared;
  shared.state_ = std::make_shared<messaging::ReceiveBuffers::State>();
  shared.state_->loop = loop;
  shared.state_->pool = *pool;
  return shared;
}

std::shared_ptr<BufferPool> MessageConnection::Unshare(messaging::Options& options) {
  const auto state = std::exchange(options.shared_buffers, {}).state_;
  return state != nullptr ? state->pool : nullptr;
}

}  // namespace internal

namespace messaging {
namespace {

using internal::AllHandlers;
using internal::ConnectionClosed;
using internal::Loop;
using internal::MessageConnection;
using Urgency = MessageConnection::Urgency;

MessageConnection::HandlersPtr Share(Handlers handlers) {
  return std::make_shared<AllHandlers>(AllHandlers{std::move(handlers)});
}

template <typename Action>
void With(const std::shared_ptr<MessageConnection>& connection, const Action& action) {
  if (connection == nullptr || connection->loop().inherited()) return;
  const Loop::Lock lock(connection->loop());
  action(*connection);
}

}  // namespace

Result<ReceiveBuffers> ReceiveBuffers::Create(Engine& engine, size_t buffers, size_t buffer_bytes) {
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  return MessageConnection::MakeShared(loop, buffers, buffer_bytes);
}

Result<Connection> Connection::Connect(Engine& engine, std::string_view address, Handlers handlers,
                                       const Options& options, std::string_view greeting) {
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  if (greeting.size() > kMaxGreetingBytes) {
    return internal::Failure(Code::kInvalidArgument, "the greeting has {} bytes; give at most {}",
                             greeting.size(), kMaxGreetingBytes);
  }
  MessageConnection::HandlersPtr shared = Share(std::move(handlers));
  const Loop::Lock lock(*loop);
  Status status = MessageConnection::Check(options, *loop, loop->core().limits());
  if (status.ok()) status = loop->core().control().CheckAddress(address);
  if (!status.ok()) return status;
  loop->Tick();
  Options own = options;
  auto pool = MessageConnection::Unshare(own);
  auto state = std::make_shared<MessageConnection>(loop, std::move(own), std::move(pool),
                                                   std::make_shared<internal::TaskGroup>());
  status = state->Dial(std::string(internal::Trim(address)), greeting, shared);
  if (!status.ok()) return status;
  Connection connection;
  connection.connection_ = std::move(state);
  return connection;
}

Connection& Connection::operator=(Connection&& other) noexcept {
  Connection old(std::move(other));
  std::swap(connection_, old.connection_);
  return *this;
}

Connection::~Connection() { internal::EndHandle(connection_); }

Status Connection::Send(const Message& message) {
  if (connection_ == nullptr) return ConnectionClosed();
  const Loop::Lock lock(connection_->loop());
  return connection_->Send(message, Urgency::kSoon);
}

Status Connection::Coalesce(const Message& message) { return Coalesce({&message, 1}).status(); }

Result<size_t> Connection::Coalesce(std::span<const Message> messages) {
  if (connection_ == nullptr) return ConnectionClosed();
  size_t taken = 0;
  {
    const Loop::QuietLock lock(connection_->loop());
    while (taken < messages.size() && connection_->AppendQuietly(messages[taken])) ++taken;
  }
  if (taken == messages.size()) return taken;
  const Loop::Lock lock(connection_->loop());
  for (; taken < messages.size(); ++taken) {
    Status status = connection_->Send(messages[taken], Urgency::kCoalesced);
    if (!status.ok()) return taken > 0 ? Result<size_t>(taken) : std::move(status);
  }
  return taken;
}

Status Connection::SendZeroCopy(const Gather& message, uint64_t key) {
  if (connection_ == nullptr) return ConnectionClosed();
  const Loop::Lock lock(connection_->loop());
  return connection_->SendZeroCopy(message, key);
}

void Connection::Flush() { With(connection_, std::mem_fn(&MessageConnection::Flush)); }
void Connection::Close() { With(connection_, std::mem_fn(&MessageConnection::Close)); }

void Connection::Pause() {
  With(connection_, [](MessageConnection& connection) { connection.SetPaused(true); });
}

void Connection::Resume() {
  With(connection_, [](MessageConnection& connection) { connection.SetPaused(false); });
}

Request& Request::operator=(Request&& other) noexcept {
  Request old(std::move(other));
  std::swap(connection_, old.connection_);
  peer_ = old.peer_;
  greeting_ = old.greeting_;
  return *this;
}

Request::~Request() { Refuse("the listener dropped the request unanswered"); }

Result<Connection> Request::Accept(Handlers handlers) {
  if (connection_ == nullptr) {
    return Status(Code::kInvalidArgument, "the request was answered already; answer it once");
  }
  if (connection_->loop().inherited()) return ConnectionClosed();
  MessageConnection::HandlersPtr shared = Share(std::move(handlers));
  const std::shared_ptr<MessageConnection> state = std::move(connection_);
  const Loop::Lock lock(state->loop());
  state->loop().Tick();
  if (Status status = state->Accept(shared); !status.ok()) return status;
  Connection connection;
  connection.connection_ = state;
  return connection;
}

void Request::Refuse(std::string_view reason) {
  With(std::exchange(connection_, nullptr), [&](MessageConnection& connection) {
    connection.loop().Tick();
    connection.Refuse(reason);
  });
}

Result<Listener> Listener::Start(Engine& engine, const Options& options,
                                 std::function<void(Request)> on_request) {
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  if (!on_request) return internal::EmptyCallback("on_request");
  auto shared = std::make_shared<const std::function<void(Request)>>(std::move(on_request));
  const Loop::Lock lock(*loop);
  Status status = MessageConnection::Check(options, *loop, loop->core().limits());
  if (!status.ok()) return status;
  Options own = options;
  auto pool = MessageConnection::Unshare(own);
  auto state =
      std::make_shared<internal::MessageListener>(loop, std::move(own), std::move(pool), nullptr);
  if (status = state->Start(shared); !status.ok()) return status;
  Listener listener;
  listener.listener_ = std::move(state);
  return listener;
}

Listener& Listener::operator=(Listener&& other) noexcept {
  Listener old(std::move(other));
  std::swap(listener_, old.listener_);
  return *this;
}

Listener::~Listener() { internal::EndHandle(listener_); }

}  // namespace messaging
}  // namespace fenceline
