// Slot RPC: calls to a sharded service. Each call is answered exactly once, by its deadline, and
// runs at most once. docs/rpc.md is the guide; <fenceline/engine.h> has the rules on threads.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/callback.h>
#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::internal {
class RpcClientDriver;
class RpcServerDriver;
class ServerSession;
}  // namespace fenceline::internal

namespace fenceline::rpc {

inline constexpr size_t kMaxPayloadBytes = size_t{1} << 30;
inline constexpr uint32_t kMaxSlotsPerLane = 4096;
inline constexpr uint32_t kMaxLanesPerShard = 256;
inline constexpr uint32_t kMaxShards = 65536;

// What happened on the server: Status::outcome(), in the words of RPC.
enum class Outcome : uint8_t {
  kRan,      // The handler ran and answered, with a result or with an error.
  kNotRun,   // The handler did not run and never will. A retry is safe.
  kUnknown,  // The handler may have run, or may still run.
};

std::string_view ToString(Outcome outcome);

struct Call {
  uint32_t shard = 0;
  uint32_t method = 0;
  // Copied before the call that takes it returns, unless `memory` is set.
  Bytes request = {};
  // Counts from submission, and covers waiting for a slot or for a server that is not up.
  Duration timeout = std::chrono::seconds(5);
  // Registered memory that holds `request`. The request is then lent, and sent with no copy.
  // Leave it unchanged until it is released.
  const Memory* memory = nullptr;
};

// What a callback is given. `data` lies in the slot, and is valid until the callback returns.
struct Response {
  Status status;
  Outcome outcome = Outcome::kNotRun;
  Bytes data;
};

// What blocking calls and futures give: a response that owns its bytes.
struct Answer {
  Status status;
  Outcome outcome = Outcome::kNotRun;
  std::vector<std::byte> data;

  std::string_view text() const { return Bytes(data).text(); }
};

// A std::future. In a sim::Cluster, where no other thread could make it ready, these two calls also
// run the cluster.
class Future : public std::future<Answer> {
 public:
  Answer get();
  void wait() const;

 private:
  friend class Client;
  std::weak_ptr<internal::Loop> simulated_;
};

enum class CallId : uint64_t {};

struct ClientOptions {
  // The address of each shard, in order.
  std::vector<std::string> shards = {};
  std::string service = "rpc";
  // Each shard gets lanes * slots_per_lane calls in flight.
  uint32_t lanes = 2;
  uint32_t slots_per_lane = 8;
  // The size of a slot: the largest request and the largest response.
  size_t request_bytes = size_t{1} << 20;
  size_t response_bytes = size_t{1} << 20;
  // Calls that find no free slot wait, up to this many for each shard and this many copied bytes
  // in all, of which each shard can always have its share. Beyond that the client pushes back with
  // kBusy.
  uint32_t max_queued_calls = 1024;
  size_t max_queued_bytes = size_t{64} << 20;
};

// Destroying it cancels every call. All callbacks have run by then, except that a call whose
// on_response destroys the client still gets its on_released afterwards.
class Client {
 public:
  // Returns at once. Shards are dialled from the loop, and dialled again whenever they go away.
  static Result<Client> Connect(Engine& engine, ClientOptions options);

  // Starts a call. If that fails the call is not run, and neither callback is called. Otherwise
  // `on_response` runs exactly once, by the deadline, and then `on_released` runs exactly once,
  // when a lent request is the caller's again. After a failure that waits for the fence.
  Result<CallId> Start(const Call& call, Callback<void(const Response&)> on_response);
  Result<CallId> Start(const Call& call, Callback<void(const Response&)> on_response,
                       Callback<void()> on_released);

  // Answers the call with kCancelled. Returns false if it has its answer already.
  bool Cancel(CallId id);

  // Blocks until the call is answered and a lent request is released, and drives the loop if no
  // other thread does. It waits out back-pressure. The second form reuses `answer`'s storage.
  Answer Invoke(const Call& call);
  void Invoke(const Call& call, Answer& answer);

  // The future is ready once the call is answered and a lent request is released. If nothing drives
  // the loop meanwhile, a thread of the engine moves the network. That thread runs no callback.
  Future Submit(const Call& call);

  // Blocks until every lane of every shard is ready. Calls need not wait for this.
  Status WaitUntilReady(Duration timeout);

 private:
  friend struct internal::Access;
  detail::Handle<internal::RpcClientDriver> handle_;
};

// One call, on the server. Answer it once: in the handler, or later from any thread. A request
// that is destroyed unanswered fails with kHandlerFailed.
//
// Each way to answer returns kInterrupted if the lane or the server has ended meanwhile: the
// response is refused and counted, and the caller is told that the outcome is unknown. A response
// that is too large or outside its memory returns kInvalidArgument, and the caller gets that
// message.
class Request {
 public:
  Request() = default;
  Request(Request&& other) noexcept = default;
  Request& operator=(Request&& other) noexcept;
  ~Request() {
    if (handle_) Drop();
  }

  uint32_t method() const { return method_; }
  // The request, in its slot, aligned to 64 bytes. Valid until the request is answered.
  Bytes data() const { return handle_ ? data_ : Bytes(); }
  // Room to build the response in place, as large as the client allows and aligned to 64 bytes.
  // Valid until the request is answered.
  std::span<std::byte> buffer() const { return handle_ ? buffer_ : std::span<std::byte>(); }

  // Copies `response`, unless it is the start of buffer().
  Status Reply(Bytes response = {});

  // Responds with `pieces`, joined, straight from `memory`. Leave them unchanged until
  // `on_released` runs, which it does exactly once if this returns success.
  Status Gather(const Memory& memory, std::span<const Bytes> pieces,
                Callback<void()> on_released = {});

  // The caller gets kHandlerFailed with the first 1 KiB of `message`.
  Status Fail(std::string_view message);

 private:
  friend class internal::RpcServerDriver;
  friend struct internal::Access;
  void Drop();

  detail::Handle<internal::ServerSession> handle_;
  uint32_t slot_ = 0;
  uint32_t method_ = 0;
  Bytes data_;
  std::span<std::byte> buffer_;
};

struct ServerOptions {
  std::string service = "rpc";
  // Which shard this is. A client that lists the shards otherwise is refused.
  uint32_t shard = 0;
  uint32_t shards = 1;
  // Clients choose their slot sizes, up to these.
  size_t max_request_bytes = kMaxPayloadBytes;
  size_t max_response_bytes = kMaxPayloadBytes;
  // The address space for all clients' slots. Soft devices use only the pages that calls touch.
  // Lanes that were displaced may keep as much again, until their calls have been answered.
  size_t max_slot_memory_bytes = size_t{64} << 30;
  // Gather() copies pieces shorter than this, which is faster than one descriptor for each.
  size_t copy_below_bytes = size_t{16} << 10;
};

// No callback runs once it is destroyed. Responses that were accepted are still delivered, within
// EngineOptions::linger, and the destructor waits for those that were gathered. Requests that the
// handler has not had are answered kNotRun. Those that you hold stay safe to use, and are answered
// kUnknown.
class Server {
 public:
  // Serves the peers that reach `engine`; see Engine::Listen(). `handler` runs from the loop, so
  // hand slow work to another thread.
  static Result<Server> Start(Engine& engine, ServerOptions options,
                              Callback<void(Request)> handler);

  // Stops taking calls, and blocks until each client has the answers to those that it had sent. The
  // handler still gets these, so do not call this from a callback. Later calls wait for a
  // successor. It drives the loop if no other thread does. After kTimeout it may be called again.
  Status Drain(Duration timeout);

 private:
  friend struct internal::Access;
  detail::Handle<internal::RpcServerDriver> handle_;
};

}  // namespace fenceline::rpc
