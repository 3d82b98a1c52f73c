// The runner's thread takes calls and streams, I/O threads write, and the main thread does the
// rest.
#include "checkpoint/receive.h"

#include <fenceline/rpc.h>
#include <fenceline/runner.h>

#include <condition_variable>
#include <deque>
#include <mutex>

#include "checkpoint/folder.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::checkpoint {
namespace {

using namespace std::chrono_literals;

// A sender says ten times a second that it is alive. After this long, one that waits gets its turn.
constexpr Duration kLongestSilence = 3s;

std::string Answered(Verdict verdict) { return internal::Encode(verdict); }

class Receiving {
 public:
  Receiving(Engine& engine, Folder& folder, Progress& progress, Monitor& monitor)
      : engine_(engine),
        folder_(folder),
        progress_(progress),
        monitor_(monitor),
        // Two threads would only contend for one file.
        receiver_(stream::Receiver::Start(
                      engine, {.service = kCheckpointData, .chunks = 16, .io_threads = 1},
                      [this](stream::Incoming incoming) { OnStream(incoming); })
                      .value()),
        server_(rpc::Server::Start(engine,
                                   {.service = kCheckpointService,
                                    .max_request_bytes = kCheckpointCallBytes,
                                    .max_response_bytes = kCheckpointCallBytes},
                                   [this](rpc::Request request) { OnRequest(std::move(request)); })
                    .value()) {}

  // Until the checkpoint is whole. A failure is thrown, once the sender has had time to hear of it.
  void Serve(Duration deadline) {
    Duration last_seen = engine_.now();
    for (Duration leave_at = kForever; engine_.now() < leave_at && !monitor_.interrupted();) {
      ServeOne();
      monitor_.Show(progress_, 0);
      if (Peers() > 0) last_seen = engine_.now();
      // The sender may have been killed before its last call.
      if (published_ && engine_.now() - last_heard_.load() > kLongestSilence) finished_ = true;
      const bool ended = finished_ || failure_;
      if (ended) leave_at = Peers() == 0 ? 0s : std::min<Duration>(leave_at, engine_.now() + 3s);
      if (!ended && engine_.now() - last_seen > deadline) {
        failure_ = fmt::format("no sender for {}; start `fenceline send`, or raise --deadline",
                               internal::RoundDuration(deadline));
      }
    }
    if (published_) return;
    throw Error({Code::kUnavailable,
                 failure_.value_or("interrupted; run both again to send what is missing")});
  }

 private:
  uint64_t Peers() const { return engine_.counters().at("peers_connected"); }

  // Keep-alives are answered here, as the main thread may be waiting for the disk.
  void OnRequest(rpc::Request request) {
    uint64_t sender = 0;
    internal::Reader{request.data().text()}(sender);
    const std::scoped_lock lock(queue_mutex_);
    if (sender == sender_) last_heard_ = engine_.now();
    if (static_cast<CheckpointCall>(request.method()) == CheckpointCall::kAlive) {
      Answer(request, Answered(Verdict::kDone));
      return;
    }
    requests_.push_back(std::move(request));
    arrived_.notify_one();
  }

  // A sender that misses an answer asks again.
  static void Answer(rpc::Request& request, std::string_view answer) {
    static_cast<void>(request.Reply(answer));
  }

  // Returns whether it is now this sender's turn. If it is our only peer, the last one has gone.
  bool Admit(uint64_t sender) {
    if (published_ || failure_) return false;
    if (sender_ && Peers() > 1 && engine_.now() - last_heard_.load() <= kLongestSilence)
      return false;
    last_heard_ = engine_.now();
    serial_ = 0;
    const std::scoped_lock lock(queue_mutex_);
    sender_ = sender;
    return true;
  }

  void ServeOne() {
    std::unique_lock lock(queue_mutex_);
    if (!arrived_.wait_for(lock, finished_ ? 2ms : 100ms, [&] { return !requests_.empty(); }))
      return;
    rpc::Request request = std::move(requests_.front());
    requests_.pop_front();
    lock.unlock();
    const auto call = static_cast<CheckpointCall>(request.method());
    const std::string_view text = request.data().text();
    uint64_t sender = 0;
    uint64_t serial = 0;
    internal::Reader{text}(sender, serial);
    const std::string_view body = text.substr(std::min(text.size(), sizeof sender + sizeof serial));
    const bool is_hello = call == CheckpointCall::kHello;
    try {
      if (is_hello) CheckVersion(body, "sender");
    } catch (const Error& error) {
      monitor_.Warn(error.what());
      static_cast<void>(request.Fail(error.what()));
      return;
    }
    if (sender != sender_ && !(is_hello && Admit(sender))) {
      Answer(request, Answered(is_hello ? Verdict::kBusy : Verdict::kStartOver));
      return;
    }
    try {
      if (serial > serial_ && !failure_)
        answer_ = Answered(Verdict::kDone) + Do(call, serial, body);
      serial_ = std::max(serial_, serial);
    } catch (const Error& error) {
      failure_ = error.what();
    }
    if (failure_ && call != CheckpointCall::kAbort) {
      static_cast<void>(request.Fail(*failure_));
    } else {
      Answer(request, answer_);
    }
  }

  std::string Do(CheckpointCall call, uint64_t serial, std::string_view text) {
    internal::Reader body(text);
    if (call == CheckpointCall::kDigests) {
      uint32_t entry = 0;
      uint64_t block = 0;
      body(entry, block);
      return folder_.Digests(entry, block);
    }
    // Whatever is still being written for an older batch ends before the folder goes on.
    const bool stream_was_whole = Expect({});
    std::string_view reason;
    switch (call) {
      case CheckpointCall::kHello:
        progress_.files = progress_.bytes = committed_bytes_ = 0;
        folder_.Start();
        return internal::Encode(kCheckpointVersion);
      case CheckpointCall::kList: folder_.Preview(DecodeEntries(text)); return {};
      case CheckpointCall::kBatch: return Begin(serial, DecodeEntries(text));
      case CheckpointCall::kCommit:
        if (!stream_was_whole) break;
        Commit(body);
        return {};
      case CheckpointCall::kSwitch:
        folder_.Publish();
        published_ = true;
        return {};
      case CheckpointCall::kFinish:
        if (!published_) break;
        finished_ = true;
        return {};
      case CheckpointCall::kAbort:
        body(reason);
        throw Error({Code::kCancelled,
                     write_failure_.value_or("the sender: " +
                                             internal::Printable(reason, 2 * kMaxPathBytes))});
      default: break;
    }
    throw Error(
        {Code::kRefused, "the sender broke the protocol; use the same release on both sides"});
  }

  // Returns whether the last stream had ended whole.
  bool Expect(std::string stream) {
    const std::scoped_lock lock(batch_mutex_);
    stream_ = std::move(stream);
    return std::exchange(stream_is_whole_, false);
  }

  std::string Begin(uint64_t serial, std::vector<Entry> entries) {
    std::string answer;
    for (const Held& held : folder_.Begin(std::move(entries)))
      internal::Writer{answer}(held.bytes, held.is_whole);
    Expect(internal::Encode(*sender_, serial));
    return answer;
  }

  void Commit(internal::Reader& body) {
    std::vector<Folder::Outcome> outcomes;
    while (body.ok() && !body.complete()) {
      Folder::Outcome& outcome = outcomes.emplace_back();
      body(outcome.size, outcome.unchanged);
      committed_bytes_ += outcome.size;
    }
    folder_.Commit(outcomes);
    progress_.files += outcomes.size();
    progress_.bytes = committed_bytes_;
  }

  // A stream of any batch but the present one is stale, as when we have restarted under its sender.
  void OnStream(stream::Incoming& incoming) {
    const auto stale = [] { return Status(Code::kStale, "the receiver has restarted"); };
    const auto write = [this, stale, name = incoming.name()](uint64_t offset, Bytes bytes) {
      const std::scoped_lock lock(batch_mutex_);
      if (stream_.empty() || name != stream_) return stale();
      try {
        folder_.Write(offset, bytes);
      } catch (const Error& error) {
        write_failure_ = error.what();
        return Status(Code::kHandlerFailed, "the receiver: " + *write_failure_);
      }
      progress_.bytes += bytes.size();
      progress_.bytes_sent += bytes.size();
      return Status();
    };
    const auto finish = [this, stale, name = incoming.name()](const Result<uint64_t>& size) {
      const std::scoped_lock lock(batch_mutex_);
      if (stream_.empty() || name != stream_) return stale();
      stream_is_whole_ = size.ok();
      return Status();
    };
    // It fails only if the stream has, which its sender knows.
    static_cast<void>(incoming.Consume({.write = write, .finish = finish}));
  }

  Engine& engine_;
  Folder& folder_;
  Progress& progress_;
  Monitor& monitor_;

  std::mutex queue_mutex_;
  std::condition_variable arrived_;
  std::deque<rpc::Request> requests_;

  std::mutex batch_mutex_;
  std::string stream_;  // The name of the one that may write.
  bool stream_is_whole_ = false;
  std::optional<std::string> write_failure_;

  std::optional<uint64_t> sender_;  // The main thread sets it, under `queue_mutex_`.
  std::atomic<Duration> last_heard_;
  uint64_t serial_ = 0;
  std::string answer_;
  uint64_t committed_bytes_ = 0;
  bool published_ = false;
  bool finished_ = false;
  std::optional<std::string> failure_;

  stream::Receiver receiver_;
  rpc::Server server_;
};

}  // namespace

void Receive(Engine& engine, const ReceiveOptions& options, Progress& progress, Monitor& monitor) {
  Folder folder(options.folder, options.extras);
  Receiving receiving(engine, folder, progress, monitor);
  const Runner runner(engine);
  if (options.on_ready) options.on_ready();
  receiving.Serve(options.deadline);
}

}  // namespace fenceline::checkpoint
