// The engine: one device, its peers and lanes, and the loop that moves them.
//
// Threads. Every method of every Fenceline object may be called from any thread, and from
// callbacks. An engine's callbacks run one at a time, on the thread that is driving its loop, and
// never inside the call that submitted the work. An exception that leaves a callback is logged.
//
// Lifetime. Objects may be destroyed in any order, with work in flight. That work is answered as
// cancelled, and its memory is safe, before the destructor returns. That wait has no limit if a NIC
// refuses to free its key, nor on "fabric:shm" if a peer is stopped in the middle of copying it.
// Messages and replies that were accepted are not cancelled; see EngineOptions::linger.
//
// An object's last callbacks run before its destructor returns, and so after the callback that its
// engine is running. So while you destroy an object that has callbacks, hold no lock that one of
// that engine's callbacks takes. Nor may the callbacks of two engines destroy each other's objects.
//
// Operations. Each is answered once, and then released once: its memory is the caller's again. The
// answer's Status::outcome() says what became of it. A call that blocks waits out a full queue
// until its timeout; one that does not block fails with kBusy.
//
// Callbacks. One that has no default is required, and an empty one is refused.
//
// Fork. A child may destroy what it inherited, which runs no callback and leaves the parent alone.
// All other calls on such objects fail with kClosed. It may open engines of its own, except on
// "efa", which is refused once its parent has used libfabric.
#pragma once

#include <fenceline/callback.h>
#include <fenceline/handle.h>
#include <fenceline/status.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace fenceline {

namespace internal {
class Region;
}  // namespace internal

using Duration = std::chrono::nanoseconds;
inline constexpr Duration kForever = Duration::max();

enum class LogLevel : uint8_t { kOff, kError, kWarning, kInfo, kDebug };

struct Event {
  enum class Kind : uint8_t {
    kPeerConnected,  // First contact.
    kPeerLost,       // It left, closed its connection or fell silent.
    kPeerBack,       // After kPeerLost. `incarnation` differs if the process restarted.
    kRefused,        // A handshake failed, in either direction. `detail` names the field.
    kSuperseded,     // A peer has a newer epoch: this process belongs to an old term.
    kLaneBroken,     // The lane's memory is in quarantine.
    kLaneFenced,     // The network can no longer reach that memory.
    kLaneRebuilt,    // On the side that dialled: a new generation carries traffic.
  };
  Kind kind = Kind::kPeerConnected;
  std::string peer;          // Its control address.
  uint64_t incarnation = 0;  // Of the peer, where known.
  uint64_t generation = 0;   // Of the lane, for lane events.
  std::string detail;
};

std::string_view ToString(Event::Kind kind);

// What an engine knows of a peer that it dials.
struct PeerStatus {
  enum class State : uint8_t {
    kUnknown,     // Nothing of this engine uses that address.
    kConnecting,  // Nothing is known to be wrong with it.
    kUp,
    kBusy,     // It lives, but its application is not driving its loop.
    kDown,     // It fell silent, or cannot be reached. It is dialled again all the same.
    kRefused,  // Its epoch, deployment, secret or configuration differs.
  };
  State state = State::kUnknown;
  uint64_t incarnation = 0;  // The last that was up.
  std::string detail;        // Unless it is up: what was seen, and at which step.
  int vendor_code = 0;       // Of that, as a Status has it: ECONNREFUSED if nothing listens there.
};

std::string_view ToString(PeerStatus::State state);

struct EngineOptions {
  // Peers must agree on these three. A refusal names the field or key that differs.
  std::string deployment = "default";  // At most 255 bytes.
  uint64_t epoch = 1;
  std::map<std::string, std::string> configuration = {};  // At most 32 KiB in all.

  // Peers prove that they know the secret before anything is granted. Listening on an address
  // other than loopback needs one, of at least 16 bytes, or the opt-out.
  std::string secret = {};
  bool allow_unauthenticated = false;

  // A peer that is silent for this long is lost. One whose application is only busy is not silent:
  // a thread of its engine then sends its heartbeats.
  Duration peer_timeout = std::chrono::seconds(3);
  // How long the loop polls after its last work before it sleeps. kForever never sleeps.
  // Where processors are short it gives way to other threads, and may sleep sooner.
  Duration spin = std::chrono::microseconds(50);
  // Under load, small calls and replies that callbacks make share messages, and their batches are
  // posted together. Each then leaves when the callbacks that were due with its own have returned,
  // or within milliseconds if one blocks.
  bool bundle_calls = true;

  // A fault plan, or the name of its file; see docs/faults.md. The default is FENCELINE_FAULTS.
  std::optional<std::string> faults = {};

  // The default is FENCELINE_LOG, or else kWarning.
  std::optional<LogLevel> log_level = {};
  // The default writes to standard error.
  std::function<void(LogLevel, std::string_view)> on_log = {};
  std::function<void(const Event&)> on_event = {};

  // When a Connection, a Publisher or an rpc::Server is destroyed, the loop goes on delivering the
  // messages and replies that it had accepted, for up to this long, and Close() waits for that. So
  // it is with the results of closed streams. A peer that is lost ends it sooner. What is left then
  // is dropped, with a warning.
  Duration linger = std::chrono::seconds(10);

  // Work for a peer that is kDown or kRefused fails at once, and is not started. Otherwise it waits
  // for a peer that is down, or in another epoch.
  bool fail_fast = false;

  // So many peers have metrics of their own, up to 65,536; see Metrics::peers.
  uint32_t max_peer_metrics = 256;
};

struct MemoryOptions {
  // The device only reads it, so it may be mapped for reading only.
  bool read_only = false;
  // CUDA memory needs none of these three, as its driver is asked. They are for other memory that
  // the processor cannot touch, or to override that: the CUDA device that holds it, and a dma-buf
  // that has its bytes from `dmabuf_offset` on. Keep the descriptor open for as long as the Memory.
  int gpu = -1;
  int dmabuf = -1;
  uint64_t dmabuf_offset = 0;
  // Transfers prefer the rails on this NUMA node. The default is those where its first page lies,
  // or those nearest its GPU.
  int numa_node = -1;
};

// A range of addresses, on the host or on a GPU.
struct MemoryRegion {
  void* data = nullptr;
  size_t bytes = 0;
  MemoryOptions options = {};
};

inline constexpr size_t kMaxRegions = 16384;  // Of one Memory.

// Memory that the device may use: one region, or many. The bytes stay the caller's, and must
// outlive this handle. Destroying it ends the work that uses the memory, and returns once the
// network cannot touch it.
//
// Only batch transfer takes several regions, and only it and token access take a GPU's. Finish the
// kernels that use those bytes before you submit or lend them; docs/gpu.md has the rules.
class Memory {
 public:
  size_t regions() const;
  // Empty if it has no such region.
  std::span<std::byte> bytes(size_t region = 0) const;
  // The CUDA device that holds the region, or -1.
  int gpu(size_t region = 0) const;

 private:
  friend struct internal::Access;
  friend class internal::Region;
  detail::Handle<internal::Region> handle_;
};

// Made by Open() in <fenceline/fenceline.h>. Nothing but a future moves unless something drives the
// loop: a Runner, RunUntil(), a blocking call, or your own loop around Poll().
class Engine {
 public:
  Engine() = default;
  Engine(Engine&& other) noexcept = default;
  Engine& operator=(Engine&& other) noexcept;
  ~Engine();

  // Accepts peers at "host:port" or "[v6]:port". Returns the address, with port 0 filled in.
  // It blocks while a name is looked up. The engine's other work goes on meanwhile.
  Result<std::string> Listen(std::string_view address);

  // As of the loop's last round. `address` is spelt as it was given to a client, a segment, a
  // connection or a source.
  PeerStatus peer(std::string_view address) const;

  // Blocks while the device pins the memory. The engine's other work goes on meanwhile.
  Result<Memory> Register(void* data, size_t bytes, const MemoryOptions& options = {});
  // The same for all of them or none, such as the layers of a KV cache. They are numbered in this
  // order, and must not overlap.
  Result<Memory> Register(std::span<const MemoryRegion> regions);

  // Starts a newer term. Every lane is fenced, and peers of an older epoch are refused from now on.
  // Work for a peer in another epoch waits for it. It fails with kRefused at its deadline, or once
  // they have differed for ten peer timeouts.
  Status AdvanceEpoch(uint64_t epoch);

  // Runs `callback` from the loop after `delay`. It is dropped if the engine closes first. Returns
  // false if the engine has closed, or the callback is empty, which is also logged as an error.
  bool After(Duration delay, Callback<void()> callback);

  // Drives the loop until `done` returns true (the result), `timeout` passes or the engine closes.
  // `done` is asked after each round of work. If something else changes its answer, call Wake().
  // An empty `done` is refused as in After().
  bool RunUntil(const std::function<bool()>& done, Duration timeout = kForever);
  void RunFor(Duration duration);
  // Safe in a signal handler.
  void Wake();

  // For your own loop: call Poll(), then Arm(), then wait until descriptor() is readable or the
  // time that Arm() returned has passed. Poll() never blocks, and returns how much it did.
  size_t Poll();
  Duration Arm();
  Result<int> descriptor();

  // What the destructor does. Closing twice is harmless; other calls then fail with kClosed.
  void Close();

  // The loop's clock: steady time, or virtual time in a simulated cluster.
  Duration now() const;
  // The device in use, which tells what "auto" chose.
  std::string device() const;
  // Counters and gauges by name; docs/metrics.md lists them.
  std::map<std::string, uint64_t> counters() const;

 private:
  friend struct internal::Access;
  std::shared_ptr<internal::Loop> loop_;
};

}  // namespace fenceline
