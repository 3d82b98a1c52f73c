#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "tools/checkpoint/walk.h"
#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/random.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::tools {
namespace {

using namespace std::chrono_literals;
using internal::Failure;

// A batch ends after this much, so that files appear as the checkpoint goes.
constexpr uint64_t kBatchBytes = uint64_t{256} << 20;

void Must(const Status& status) {
  if (!status.ok()) throw Error(status);
}

// Failures are thrown. kStale means that the receiver is a new one, which knows nothing of us.
class Sending {
 public:
  Sending(Engine& engine, const std::string& address, Duration deadline, Progress& progress)
      : engine_(engine),
        deadline_(deadline),
        progress_(progress),
        client_(rpc::Client::Connect(engine, {.shards = {address},
                                              .service = kCheckpointService,
                                              .lanes = 1,
                                              .slots_per_lane = 2,
                                              .request_bytes = kCheckpointCallBytes,
                                              .response_bytes = kCheckpointCallBytes / 16})
                    .value()),
        source_(stream::Source::Connect(engine, address,
                                        {.service = kCheckpointData, .timeout = deadline})
                    .value()) {}

  bool has_read_input() const { return has_read_input_; }
  void Hello() { Ask(CheckpointCall::kHello, {}); }

  void SendAll(const std::vector<Root>& roots) {
    progress_.files = progress_.bytes = 0;
    Reset();
    const auto add = [this](const Entry& entry, const std::string& source) {
      if (entry.size == kUnknownSize) SendBatch();
      batch_.push_back({entry, source});
      internal::Writer{encoded_}(entry.kind, entry.mode, entry.size, entry.path, entry.target);
      batch_bytes_ += entry.size;
      if (batch_.size() == kMaxBatchEntries || batch_bytes_ >= kBatchBytes ||
          encoded_.size() > kCheckpointCallBytes * 3 / 4) {
        SendBatch();
      }
    };
    Walk(roots, add, [](const std::string& source) {
      ShowProgress({});
      fmt::print(stderr, "warning: '{}' is no file, folder or link, and is left out\n",
                 internal::Printable(source));
    });
    SendBatch();
  }

  // Everything is synced by now, so it does no harm if the answer is lost.
  void SayLast(CheckpointCall call, std::string_view words) {
    try {
      deadline_ = call == CheckpointCall::kFinish ? std::min<Duration>(deadline_, 5s) : 2s;
      Ask(call, internal::Encode(words));
    } catch (const Error& error) {
      if (call == CheckpointCall::kFinish) {
        fmt::print(stderr, "warning: all has arrived, but the receiver may still be waiting: {}\n",
                   error.what());
      }
    }
  }

 private:
  struct Item {
    Entry entry;
    std::string source;
  };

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
      if (answer.status.code() == Code::kTimeout && call == CheckpointCall::kCommit &&
          engine_.counters().at("peers_connected") > 0) {
        end = engine_.now() + deadline_;
        continue;
      }
      if (answer.status.code() == Code::kTimeout) {
        throw Error(Failure(Code::kTimeout,
                            "no answer for {}; start `fenceline receive`, or raise --deadline ({})",
                            internal::FormatDuration(deadline_), answer.status.message()));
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

  void SendBatch() {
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
      const bool unchanged = entry.size != kUnknownSize && SendFile(writer);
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

  void ReadWhole(int file, uint64_t offset, std::span<std::byte> into) const {
    const Item& item = batch_[file_.index];
    const ptrdiff_t count = internal::ReadAt(file, offset, into);
    if (count < 0) FileError("read", item.source);
    if (count == std::ssize(into)) return;
    throw Error(
        Failure(Code::kUnavailable,
                "'{}' shrank from {} bytes while it was sent; send it again when it is finished",
                internal::Printable(item.source), item.entry.size));
  }

  // Returns whether the receiver's file of that name is the same already.
  bool SendFile(stream::Writer& writer) {
    const auto& [entry, source] = batch_[file_.index];
    const internal::Descriptor file(
        open(source.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
    struct stat before{};
    if (!file || fstat(file.get(), &before) != 0) FileError("read", source);
    const auto matches = [&](uint64_t offset) {
      if (offset >= file_.held.bytes) return false;
      const std::span block = std::span(block_).first(std::min(kBlockBytes, entry.size - offset));
      ReadWhole(file.get(), offset, block);
      return IsThere(offset, block);
    };
    const uint64_t start = progress_.bytes;
    uint64_t same = 0;
    while (file_.held.is_whole != 0 && same < entry.size && matches(same)) {
      progress_.bytes = start + std::min(same += kBlockBytes, entry.size);
    }
    const bool unchanged = file_.held.is_whole != 0 && same >= entry.size;
    const auto fill = [&](uint64_t at, std::span<std::byte> part) {
      try {
        ReadWhole(file.get(), at - file_.base, part);
      } catch (const Error& error) {
        return Status(error.code(), error.what());
      }
      progress_.bytes_sent += part.size();
      return Status();
    };
    for (uint64_t offset = 0; offset < entry.size && !unchanged; offset += kBlockBytes) {
      const size_t bytes = std::min(kBlockBytes, entry.size - offset);
      if (file_.held.is_whole != 0 || !matches(offset))
        Must(writer.WriteAt(file_.base + offset, bytes, fill));
      progress_.bytes = start + offset + bytes;
    }
    struct stat after{};
    fstat(file.get(), &after);
    const auto stamp = [](const struct stat& status) {
      return std::pair(status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    };
    if (static_cast<uint64_t>(after.st_size) == entry.size && stamp(before) == stamp(after))
      return unchanged;
    throw Error(Failure(Code::kUnavailable,
                        "'{}' {} while it was sent; send it again when it is finished",
                        internal::Printable(source),
                        static_cast<uint64_t>(after.st_size) < entry.size ? "shrank" : "changed"));
  }

  // Returns its size.
  uint64_t SendInput(stream::Writer& writer) {
    has_read_input_ = true;
    for (uint64_t offset = 0;; offset += kBlockBytes) {
      size_t filled = 0;
      for (ssize_t count = 1; count != 0 && filled < kBlockBytes;
           filled += std::max<ssize_t>(count, 0)) {
        count = read(STDIN_FILENO, &block_[filled], kBlockBytes - filled);
        if (Interrupted() || (count < 0 && errno != EINTR)) FileError("read", "standard input");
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
  rpc::Client client_;
  stream::Source source_;
  const uint64_t name_ = internal::SystemRandom();
  uint64_t serial_ = 0;
  std::vector<Item> batch_;
  std::string encoded_;
  uint64_t batch_bytes_ = 0;
  CurrentFile file_;
  std::vector<std::byte> block_ = std::vector<std::byte>(kBlockBytes);
  bool has_read_input_ = false;
};

// Closing the engine ends whatever call the main thread is blocked in.
void Watch(Engine& engine, const Progress& progress, const std::atomic<uint64_t>& total) {
  engine.After(100ms, [&] {
    progress.Show(total);
    Interrupted() ? engine.Close() : Watch(engine, progress, total);
  });
}

uint64_t TotalBytes(const std::vector<Root>& roots) {
  uint64_t total = 0;
  bool known = true;
  const auto add = [&](const Entry& entry, const std::string& /*source*/) {
    known = known && entry.size != kUnknownSize;
    total += entry.size;
  };
  Walk(roots, add, [](const std::string& /*source*/) {});
  return known ? total : 0;
}

}  // namespace

int RunSend(const CheckpointFlags& flags) {
  const InterruptScope interrupts;
  const Duration deadline = ParseDeadline(flags);
  const std::vector<Root> roots = FindRoots(flags.paths, flags.name);
  Progress progress;
  std::atomic<uint64_t> total = 0;
  Engine engine = OpenForCheckpoint(flags);
  const Runner runner(engine);
  Sending sending(engine, flags.address, deadline, progress);
  Watch(engine, progress, total);
  for (bool greeted = false;;) {
    try {
      sending.Hello();
      greeted = true;
      if (isatty(STDERR_FILENO) != 0) total = TotalBytes(roots);
      sending.SendAll(roots);
      sending.SayLast(CheckpointCall::kFinish, {});
      break;
    } catch (const Error& error) {
      if (error.code() == Code::kStale && !sending.has_read_input()) continue;
      ShowProgress({});
      const bool resumable =
          Interrupted() || error.code() == Code::kStale || error.code() == Code::kCancelled;
      if (greeted && !resumable) sending.SayLast(CheckpointCall::kAbort, error.what());
      throw Error({Code::kUnavailable,
                   fmt::format("{}{}", Interrupted() ? "interrupted" : error.what(),
                               resumable ? "; run it again to send what is missing" : "")});
    }
  }
  engine.Close();
  progress.Report("sent", flags.json);
  return kExitFine;
}

}  // namespace fenceline::tools
