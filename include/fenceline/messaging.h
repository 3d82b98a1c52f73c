// Connections that carry messages whole, in order and once, across lane rebuilds too.
// docs/messaging.md is the guide; <fenceline/engine.h> has the rules on threads.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/callback.h>
#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace fenceline::internal {
class BufferPool;
class ConnectionDriver;
class ListenerDriver;
}  // namespace fenceline::internal

namespace fenceline::messaging {

inline constexpr size_t kMaxMessageBytes = size_t{256} << 20;
inline constexpr size_t kMaxPieces = 4096;
inline constexpr size_t kMaxGreetingBytes = 4096;

// In on_message, `data` is a view of the receive buffer. It is aligned to 8 bytes, and valid until
// the callback returns.
struct Message {
  uint64_t tag = 0;
  uint8_t status = 0;
  Bytes data = {};
};

// A message that is sent with no copy: `pieces` of `memory`, joined. The list is copied.
struct Gather {
  uint64_t tag = 0;
  uint8_t status = 0;
  const Memory* memory = nullptr;
  std::span<const Bytes> pieces = {};
};

// Where messages may be missing. Each direction counts its messages from 0.
struct Gap {
  // Ours from `first_unsure` up to `end_unsure` may not have arrived, and are not sent again.
  uint64_t first_unsure = 0;
  uint64_t end_unsure = 0;
  // Some of the peer's may be missing after this many.
  uint64_t received = 0;
};

// Each may be left empty. A connection ends with exactly one of on_refused and on_closed.
struct Handlers {
  std::function<void()> on_established = {};
  // It was never established: kRefused with the listener's reason, or kTimeout.
  std::function<void(const Status&)> on_refused = {};
  std::function<void(const Message&)> on_message = {};
  // Once for each zero-copy send, in order, when its memory is safe. Success means that the peer's
  // on_message has had it.
  std::function<void(uint64_t key, const Status&)> on_sent = {};
  // After kBusy, when there may be room again.
  std::function<void()> on_writable = {};
  // In its place among the messages: the peer is a new process, or the connection is closing with
  // messages in doubt.
  std::function<void(const Gap&)> on_gap = {};
  // After every key is returned. Success means that either side called Close().
  std::function<void(const Status&)> on_closed = {};
  // For a zero-copy send that fails, by its deadline. Its on_sent follows, which may have to wait
  // for a fence.
  std::function<void(uint64_t key, const Status&)> on_failure = {};
};

// Receive buffers that several connections of one engine share.
class ReceiveBuffers {
 public:
  static Result<ReceiveBuffers> Create(Engine& engine, size_t buffers, size_t buffer_bytes);

  ReceiveBuffers() = default;

 private:
  friend struct internal::Access;
  std::shared_ptr<detail::Handle<internal::BufferPool>> handle_;
};

struct Options {
  std::string service = "messaging";
  // For sending, and unless they are shared as many for receiving. When all are in use, sending
  // fails with kBusy. A larger message gets memory of its own, one at a time.
  size_t buffers = 8;
  size_t buffer_bytes = size_t{256} << 10;
  ReceiveBuffers shared_buffers = {};
  // A coalesced message waits at most this long for its buffer to fill.
  Duration flush_after = std::chrono::milliseconds(1);
  // The connection ends if it has no lane for this long, at the start or later.
  Duration connect_timeout = std::chrono::seconds(10);
  // It also ends if a zero-copy send, or Close(), is not complete within this.
  Duration send_timeout = std::chrono::seconds(30);
};

// Once it is destroyed, every key is returned and the last callback has run. The loop goes on
// delivering what was sent, within EngineOptions::linger; on_gap has called that unsure, as nobody
// hears how it ends.
class Connection {
 public:
  // It does not wait for the peer. Messages may be sent before it is established. The listener sees
  // `greeting`.
  static Result<Connection> Connect(Engine& engine, std::string_view address, Handlers handlers,
                                    const Options& options = {}, std::string_view greeting = {});

  // The three ways to send keep one order. If one fails, nothing of that message was sent.

  // Copies the message, which leaves in the loop's next round.
  Status Send(const Message& message);
  // Copies it into a buffer, which leaves when it is full, after flush_after, or on Flush().
  Status Coalesce(const Message& message);
  // The same for as many as there is room for, at less cost each. Fails if that is none.
  Result<size_t> Coalesce(std::span<const Message> messages);
  void Flush();
  // Leave the pieces unchanged until on_sent has `key`. If their Memory is destroyed first,
  // the message is sent from a copy.
  Status SendZeroCopy(const Gather& message, uint64_t key);

  // Holds back on_message, after the one that is running. The peer then runs out of room.
  void Pause();
  void Resume();

  // Takes no more messages to send. Once the peer has had ours, it takes no more either, and the
  // connection ends when we have had the peer's, or are paused.
  void Close();

 private:
  friend struct internal::Access;
  detail::Handle<internal::ConnectionDriver> handle_;
};

// A peer that wants to connect. Answer it once: in the callback, or later from any thread. One that
// is destroyed unanswered is refused.
class Request {
 public:
  const std::string& peer() const { return peer_; }
  const std::string& greeting() const { return greeting_; }

  Result<Connection> Accept(Handlers handlers);
  // The peer gets the first 1 KiB of `reason`.
  void Refuse(std::string_view reason);

 private:
  friend class internal::ListenerDriver;
  friend struct internal::Access;
  detail::Handle<internal::ConnectionDriver> handle_;
  std::string peer_;
  std::string greeting_;
};

// Once it is destroyed, the connections that it accepted go on, and hold its service name.
class Listener {
 public:
  // Serves the peers that reach `engine`; see Engine::Listen(). Its connections have `options`.
  static Result<Listener> Start(Engine& engine, const Options& options,
                                std::function<void(Request)> on_request);

 private:
  friend struct internal::Access;
  detail::Handle<internal::ListenerDriver> handle_;
};

}  // namespace fenceline::messaging
