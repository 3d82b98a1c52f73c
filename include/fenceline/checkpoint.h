// Checkpoints of a training job: sets of files, from many ranks, that appear whole or not at all,
// resume, and are fetched back. docs/checkpoints.md is the guide.
//
// Each of the three classes works in the background, on threads of its own, and drives its engine
// as a Runner does until it is destroyed. An engine of a sim::Cluster is refused, as these use real
// files and threads. <fenceline/engine.h> has the other rules on threads, and those on fork.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::internal::checkpoint {
class Feed;
class Task;
}  // namespace fenceline::internal::checkpoint

namespace fenceline::checkpoint {

inline constexpr uint32_t kMaxSenders = 4096;
inline constexpr size_t kMaxPathBytes = 4095;
inline constexpr size_t kMaxPatternBytes = 64 << 10;  // Of all `exclude` patterns together.

struct Progress {
  // Regular files, and their bytes, that have arrived or were there already.
  uint64_t files = 0;
  uint64_t bytes = 0;
  uint64_t total_bytes = 0;  // Of all that is listed so far. An open Writer's may be left out.
  uint64_t bytes_sent = 0;   // Those that have crossed the network, or in a dry run would.
  std::string name;          // Of the checkpoint, if it has one.
  std::string waiting_for;   // Such as "ranks 3, 5-7". Empty if nothing holds it up.
};

// What a dry run has found.
struct Change {
  std::string path;  // Below the target folder.
  bool is_deletion = false;
  uint64_t bytes = 0;  // That would cross the network.
};

// What becomes of the names in a folder that its new version lacks.
enum class Extras : uint8_t { kRefuse, kDelete, kKeep };

enum class Links : uint8_t {
  kInside,  // They are sent as links, and must not lead out of what is sent.
  kKeep,    // They are sent as links, wherever they lead.
  kFollow,  // What they lead to is sent.
};

// What the three have in common. Destroying one cancels it, and waits for its threads, so do not do
// that in one of its own callbacks. Those run on its threads.
class Background {
 public:
  // Blocks until it has ended.
  Status Wait();
  // Returns whether it has ended. Wait() then returns at once.
  bool WaitFor(Duration timeout);
  // It soon ends with kCancelled, unless it succeeds first. What has arrived can be resumed.
  void Cancel();
  Progress progress() const;

 private:
  friend class internal::checkpoint::Task;
  struct Deleter {
    void operator()(internal::checkpoint::Task* task) const;
  };
  std::unique_ptr<internal::checkpoint::Task, Deleter> task_;
};

// One file of a checkpoint, written from its start by one thread at a time. Its bytes are copied
// before a call returns. Destroying it before Close() aborts the checkpoint.
class Writer {
 public:
  Writer() = default;
  Writer(Writer&&) noexcept = default;
  Writer& operator=(Writer&& other) noexcept;
  ~Writer();

  // Blocks while SendOptions::buffer_bytes are waiting to be sent.
  Status Write(Bytes bytes);
  // The same for at most `timeout`. Returns how many bytes it has taken.
  Result<size_t> WriteFor(Bytes bytes, Duration timeout);
  // Ends the file. It does not wait.
  Status Close();

 private:
  friend class Sender;
  std::shared_ptr<internal::checkpoint::Feed> feed_;
};

struct SendOptions {
  // All that is added arrives in a folder of this name. A receiver that keeps listening needs one.
  // Ranks that give one name at the same time are taken to send one version.
  std::string name = {};
  // From 0. With it, the receiver can say which sender is missing.
  std::optional<uint32_t> rank = {};
  Links links = Links::kInside;
  // As rsync's: "*.tmp", "logs/", "/top/only", "a/**/b". Their matches at the receiver stay too.
  std::vector<std::string> exclude = {};
  // The longest wait for the receiver, at the start or later.
  Duration timeout = std::chrono::minutes(1);
  // The longest wait for a rank that has not come, or has gone. The receiver has a limit too.
  Duration rank_timeout = kForever;
  // What Writers may be ahead of the network. Files are sent in the order of their opening, so this
  // is exceeded while an earlier Writer is open and idle.
  size_t buffer_bytes = size_t{64} << 20;
  // With this it is a dry run, which compares and changes nothing.
  std::function<void(const Change&)> on_change = {};
  std::function<void(const Status&)> on_done = {};
};

// One rank's part of one checkpoint. Sending starts with the first thing that is added.
//
// It succeeds only when the whole checkpoint, of all ranks, is in place and synced. After a failure
// with the outcome kNotStarted it is not, and will not be. It outlasts a restart of the receiver,
// unless a Writer's bytes have been sent, which it cannot send again.
class Sender : public Background {
 public:
  // It does not wait for the receiver.
  static Result<Sender> Start(Engine& engine, std::string_view address, SendOptions options = {});

  // A `path` is relative, such as "rank-3/model.pt". The folders on its way are made.

  // A file, folder or link. By default it keeps its last name.
  Status AddPath(const std::string& source, const std::string& path = {});
  // Several, which keep their last names, and whose links may lead into each other.
  Status AddPaths(const std::vector<std::string>& sources);
  // The bytes are lent until it has ended. If they change meanwhile it fails, as for a file.
  Status AddMemory(const std::string& path, Bytes bytes);
  Result<Writer> Open(const std::string& path);

  // Says that nothing more will be added. Every Writer must be closed. It does not wait.
  Status Commit();
  // Fails the checkpoint for all ranks, and tells them why. After Cancel() they would wait for this
  // rank to come again.
  void Abort(std::string_view reason);
};

// A checkpoint that a receiver which keeps listening has received.
struct Stored {
  std::string name;
  uint32_t senders = 0;
  uint64_t files = 0;
  uint64_t bytes = 0;
  std::chrono::system_clock::time_point time = {};  // By the receiver's clock.
};

struct ReceiveOptions {
  uint32_t senders = 1;  // Of each checkpoint.
  Extras extras = Extras::kRefuse;
  // It takes checkpoint after checkpoint, and lets its peers fetch whatever its folder holds.
  // Otherwise it ends with the first.
  bool keep_listening = false;
  // With that: how many of the newest stay. Zero means all. Only files that it has received, and
  // that nobody has changed since, are deleted.
  uint32_t keep = 0;
  // The longest wait for a sender that has not come, or has gone.
  Duration timeout = std::chrono::minutes(10);
  // For each checkpoint that is in place, or has failed. It holds up all senders while it runs.
  std::function<void(const Status&, const Progress&)> on_checkpoint = {};
  std::function<void(const Status&)> on_done = {};
};

// Its progress() is that of the checkpoints under way, or else of the last.
class Receiver : public Background {
 public:
  // Serves the senders that reach `engine`; see Engine::Listen(). It makes `folder` if need be.
  static Result<Receiver> Start(Engine& engine, const std::string& folder,
                                ReceiveOptions options = {});
};

struct FetchOptions {
  std::string name = {};  // The default is the newest.
  // With either of these, only what that rank sent, and those files or folders of the checkpoint.
  std::optional<uint32_t> rank = {};
  std::vector<std::string> paths = {};
  std::vector<std::string> exclude = {};
  // It does not apply to a folder of which only a part is fetched.
  Extras extras = Extras::kRefuse;
  Duration timeout = std::chrono::minutes(1);  // As for a Sender.
  std::function<void(const Change&)> on_change = {};
  std::function<void(const Status&)> on_done = {};
};

// Restores from a receiver that keeps listening. That does not delete the checkpoint meanwhile. If
// it restarts, or the checkpoint is replaced, the fetch starts again with what it has.
class Fetcher : public Background {
 public:
  // The checkpoint appears as `folder`/NAME, whole or not at all.
  static Result<Fetcher> Start(Engine& engine, std::string_view address, const std::string& folder,
                               FetchOptions options = {});

  // Where the regular files go, by their paths in the checkpoint. The memory is lent until the
  // fetch has ended. `restart` says that the files given so far are void.
  struct Memory {
    std::function<std::span<std::byte>(const std::string& path, uint64_t size)> place;
    std::function<void()> restart = {};
  };
  static Result<Fetcher> Start(Engine& engine, std::string_view address, Memory memory,
                               FetchOptions options = {});
};

// The whole checkpoints of a receiver that keeps listening, oldest first: at most the newest 2,048.
// It blocks, and drives the engine meanwhile. `stop` ends it with kCancelled.
Result<std::vector<Stored>> List(Engine& engine, std::string_view address,
                                 Duration timeout = std::chrono::minutes(1),
                                 const std::stop_token& stop = {});

}  // namespace fenceline::checkpoint
