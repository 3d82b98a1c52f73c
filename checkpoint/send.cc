#include "checkpoint/send.h"

#include <fenceline/rpc.h>
#include <fenceline/runner.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "checkpoint/snapshot.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::checkpoint {
namespace {

using namespace std::chrono_literals;
using internal::Failure;

// A batch ends after this much, so that the receiver syncs as the checkpoint goes.
constexpr uint64_t kBatchBytes = uint64_t{256} << 20;

void Must(const Status& status) {
  if (!status.ok()) throw Error(status);
}

// Failures are thrown. kStale means that the receiver is a new one, which knows nothing of us.
class Sending {
 public:
  Sending(Engine& engine, const std::string& address, Duration deadline, Progress& progress,
          Monitor& monitor)
      : engine_(engine),
        deadline_(deadline),
        progress_(progress),
        monitor_(monitor),
        client_(rpc::Client::Connect(engine, {.shards = {address},
                                              .service = kCheckpointService,
                                              .lanes = 1,
                                              .slots_per_lane = 2,
                                              .request_bytes = kCheckpointCallBytes,
                                              .response_bytes = kCheckpointCallBytes / 16})
                    .value()),
        source_(stream::Source::Connect(engine, address,
                                        {.service = kCheckpointData, .timeout = deadline})
                    .value()) {
    Tick();
  }
  Sending(const Sending&) = delete;
  Sending& operator=(const Sending&) = delete;
  // Which ends Tick().
  ~Sending() { engine_.Close(); }

  bool has_read_input() const { return has_read_input_; }
  std::string Hello() { return Ask(CheckpointCall::kHello, internal::Encode(kCheckpointVersion)); }

  void SendAll(const std::vector<Root>& roots, Links links) {
    progress_.files = progress_.bytes = 0;
    Reset();
    uint64_t total = 0;
    Snapshot snapshot(roots, links, monitor_, [&](const Found& found) {
      total = std::min(total + found.entry.size, kUnknownSize);
      if (found.is_left_out) {
        monitor_.Warn(fmt::format("'{}' is no file, folder or link, and is left out",
                                  internal::Printable(found.source)));
      } else if (Add(found)) {
        SendList();
      }
    });
    SendList();
    total_ = total < kUnknownSize ? total : 0;
    snapshot.Revisit([&](const Found& found) {
      if (found.is_left_out) return;
      if (found.entry.size == kUnknownSize) SendBatch(snapshot);
      batch_bytes_ += found.entry.size;
      if (Add(found) || batch_bytes_ >= kBatchBytes) SendBatch(snapshot);
    });
    SendBatch(snapshot);
    snapshot.Verify();
    Ask(CheckpointCall::kSwitch, {});
  }

  // Everything is synced by now, so it does no harm if the answer is lost.
  void SendLastCall(CheckpointCall call, std::string_view reason) {
    try {
      deadline_ = call == CheckpointCall::kFinish ? std::min<Duration>(deadline_, 5s) : 2s;
      Ask(call, internal::Encode(reason));
    } catch (const Error& error) {
      if (call == CheckpointCall::kFinish) {
        monitor_.Warn(fmt::format("all has arrived, but the receiver may still be waiting: {}",
                                  error.what()));
      }
    }
  }

 private:
  // On the runner's thread. Closing the engine ends whatever call the main thread is blocked in.
  void Tick() {
    engine_.After(100ms, [this] {
      monitor_.Show(progress_, total_);
      if (monitor_.interrupted()) {
        engine_.Close();
        return;
      }
      if (!keep_alive_pending_) SendKeepAlive();
      Tick();
    });
  }

  // So that we keep our turn while we read, or wait for input.
  void SendKeepAlive() {
    const std::string request = internal::Encode(name_, uint64_t{0});
    const rpc::Call call{.method = static_cast<uint32_t>(CheckpointCall::kAlive),
                         .request = request,
                         .timeout = kForever};
    keep_alive_pending_ =
        client_.Start(call, [this](const rpc::Response&) { keep_alive_pending_ = false; }).ok();
  }

  // Returns whether the call is full.
  bool Add(const Found& found) {
    batch_.emplace_back(found).names = {};
    EncodeEntry(found.entry, encoded_);
    return batch_.size() == kMaxBatchEntries || encoded_.size() > kCheckpointCallBytes * 3 / 4;
  }

  void Reset() {
    batch_.clear();
    encoded_.clear();
    batch_bytes_ = 0;
  }

  std::string Ask(CheckpointCall call, std::string_view body) {
    const std::string request = internal::Encode(name_, ++serial_) + std::string(body);
    for (Duration end = engine_.now() + deadline_;; std::this_thread::sleep_for(20ms)) {
      const rpc::Answer answer = client_.Invoke({.method = static_cast<uint32_t>(call),
                                                 .request = request,
                                                 .timeout = end - engine_.now()});
      if (answer.status.code() == Code::kInterrupted) continue;
      // A sync takes as long as the disk does.
      if (answer.status.code() == Code::kTimeout &&
          (call == CheckpointCall::kCommit || call == CheckpointCall::kSwitch) &&
          engine_.counters().at("peers_connected") > 0) {
        end = engine_.now() + deadline_;
        continue;
      }
      if (answer.status.code() == Code::kTimeout) {
        throw Error(Failure(Code::kTimeout,
                            "no answer for {}; start `fenceline receive`, or raise --deadline ({})",
                            internal::RoundDuration(deadline_), answer.status.message()));
      }
      if (answer.status.code() == Code::kHandlerFailed) {
        throw Error({Code::kHandlerFailed, "the receiver: " + answer.status.message()});
      }
      Must(answer.status);
      const auto verdict =
          answer.data.empty() ? Verdict::kStartOver : static_cast<Verdict>(answer.data.front());
      if (verdict == Verdict::kDone) return std::string(answer.text().substr(1));
      if (verdict != Verdict::kBusy) throw Error({Code::kStale, "the receiver has restarted"});
      if (engine_.now() + 100ms >= end) {
        throw Error(
            {Code::kBusy, "the receiver is taking another sender's checkpoint; give each its own"});
      }
    }
  }

  void SendList() {
    if (!batch_.empty()) Ask(CheckpointCall::kList, encoded_);
    Reset();
  }

  void SendBatch(Snapshot& snapshot) {
    if (batch_.empty()) return;
    const std::string answer = Ask(CheckpointCall::kBatch, encoded_);
    internal::Reader holdings(answer);
    stream::Writer writer = source_.Open(internal::Encode(name_, serial_)).value();
    std::string outcomes;
    uint64_t base = 0;
    for (uint32_t index = 0; index < batch_.size(); ++index) {
      const Entry& entry = batch_[index].entry;
      if (entry.kind != EntryKind::kFile) continue;
      Held held;
      holdings(held.bytes, held.is_whole);
      file_ = {.index = index, .base = base, .held = held};
      const bool unchanged = entry.size != kUnknownSize && SendFile(writer, snapshot);
      internal::Writer{outcomes}(entry.size == kUnknownSize ? SendInput(writer) : entry.size,
                                 static_cast<uint8_t>(unchanged));
      base += entry.size;
      ++progress_.files;
    }
    Must(writer.Close());
    Ask(CheckpointCall::kCommit, outcomes);
    Reset();
  }

  // Whether the receiver has these bytes, which are the block at `offset`.
  bool IsThere(uint64_t offset, Bytes block) {
    if (offset + block.size() > file_.held.bytes) return false;
    const uint64_t number = offset / kBlockBytes;
    if (number - file_.first_digest >= file_.digests.size() / sizeof(Digest)) {
      file_.first_digest = number;
      file_.digests = Ask(CheckpointCall::kDigests, internal::Encode(file_.index, number));
    }
    const Digest digest = DigestOf(block);
    return file_.digests.substr((number - file_.first_digest) * sizeof(Digest), sizeof(Digest)) ==
           Bytes(digest).text();
  }

  // Returns whether the receiver's file of that name is the same already.
  bool SendFile(stream::Writer& writer, Snapshot& snapshot) {
    const Entry& entry = batch_[file_.index].entry;
    SourceFile file = snapshot.Open(batch_[file_.index]);
    const auto matches = [&](uint64_t offset) {
      if (offset >= file_.held.bytes) return false;
      const std::span block = std::span(block_).first(std::min(kBlockBytes, entry.size - offset));
      file.Read(offset, block);
      if (!IsThere(offset, block)) return false;
      file.AddToChecksum(block);
      return true;
    };
    const uint64_t start = progress_.bytes;
    uint64_t same = 0;
    while (file_.held.is_whole != 0 && same < entry.size && matches(same)) {
      progress_.bytes = start + std::min(same += kBlockBytes, entry.size);
    }
    const bool unchanged = file_.held.is_whole != 0 && same >= entry.size;
    if (!unchanged) file.ResetChecksum();
    const auto fill = [&](uint64_t at, std::span<std::byte> part) {
      try {
        file.Read(at - file_.base, part);
      } catch (const Error& error) {
        return Status(error.code(), error.what());
      }
      file.AddToChecksum(part);
      progress_.bytes_sent += part.size();
      return Status();
    };
    for (uint64_t offset = 0; offset < entry.size && !unchanged; offset += kBlockBytes) {
      const size_t bytes = std::min(kBlockBytes, entry.size - offset);
      if (file_.held.is_whole != 0 || !matches(offset))
        Must(writer.WriteAt(file_.base + offset, bytes, fill));
      progress_.bytes = start + offset + bytes;
    }
    snapshot.Close(file);
    return unchanged;
  }

  // Returns its size.
  uint64_t SendInput(stream::Writer& writer) {
    has_read_input_ = true;
    for (uint64_t offset = 0;; offset += kBlockBytes) {
      size_t filled = 0;
      for (ssize_t count = 1; count != 0 && filled < kBlockBytes;
           filled += std::max<ssize_t>(count, 0)) {
        count = read(STDIN_FILENO, &block_[filled], kBlockBytes - filled);
        if (monitor_.interrupted() || (count < 0 && errno != EINTR))
          FileError("read", "standard input");
      }
      const Bytes block(block_.data(), filled);
      if (filled > 0 && !IsThere(offset, block)) {
        Must(writer.WriteAt(offset, block));
        progress_.bytes_sent += filled;
      }
      progress_.bytes += filled;
      if (filled < kBlockBytes) return offset + filled;
    }
  }

  struct CurrentFile {
    uint32_t index = 0;
    uint64_t base = 0;  // Where it starts in the batch's stream.
    Held held;
    uint64_t first_digest = 0;
    std::string digests = {};
  };

  Engine& engine_;
  Duration deadline_;
  Progress& progress_;
  Monitor& monitor_;
  rpc::Client client_;
  stream::Source source_;
  const uint64_t name_ = internal::SystemRandom();
  uint64_t serial_ = 0;
  std::vector<Found> batch_;
  std::string encoded_;
  uint64_t batch_bytes_ = 0;
  CurrentFile file_;
  std::vector<std::byte> block_ = std::vector<std::byte>(kBlockBytes);
  bool has_read_input_ = false;
  std::atomic<uint64_t> total_ = 0;  // Zero is unknown.
  bool keep_alive_pending_ = false;
};

}  // namespace

void RefuseEarly(const SendOptions& options, const Monitor& monitor) try {
  const Snapshot snapshot(options.roots, options.links, monitor, [](const Found& /*found*/) {});
} catch (const Error& error) {
  if (error.code() == Code::kInvalidArgument) throw;
}

void Send(Engine& engine, const SendOptions& options, Progress& progress, Monitor& monitor) {
  const Runner runner(engine);
  Sending sending(engine, options.address, options.deadline, progress, monitor);
  for (bool greeted = false;;) {
    try {
      const std::string hello = sending.Hello();
      greeted = true;
      CheckVersion(hello, "receiver");
      sending.SendAll(options.roots, options.links);
      sending.SendLastCall(CheckpointCall::kFinish, {});
      return;
    } catch (const Error& error) {
      if (error.code() == Code::kStale && !sending.has_read_input()) continue;
      const bool resumable =
          monitor.interrupted() || error.code() == Code::kStale || error.code() == Code::kCancelled;
      if (greeted && !resumable) sending.SendLastCall(CheckpointCall::kAbort, error.what());
      throw Error({Code::kUnavailable,
                   fmt::format("{}{}", monitor.interrupted() ? "interrupted" : error.what(),
                               resumable ? "; run it again to send what is missing" : "")});
    }
  }
}

}  // namespace fenceline::checkpoint
