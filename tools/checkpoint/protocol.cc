#include "tools/checkpoint/protocol.h"

#include <xxhash.h>

#include <algorithm>
#include <cerrno>

#include "open.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::tools {
namespace {

void CheckEntry(const Entry& entry) {
  const std::vector<std::string_view> names = internal::Split(entry.path, '/');
  const auto is_odd = [](std::string_view name) {
    return name.empty() || name == "." || name == ".." || name.ends_with(kMarkerSuffix);
  };
  if (names.empty() || names.front() == kPartialFolder || std::ranges::any_of(names, is_odd) ||
      entry.path.size() > kMaxPathBytes ||
      (entry.path + entry.target).find('\0') != std::string::npos ||
      entry.kind > EntryKind::kFolderEnd || entry.mode > 01777 || entry.size > kUnknownSize) {
    throw Error(internal::Failure(
        Code::kRefused, "the sender's entry '{}' is malformed, or leads outside the folder",
        internal::Printable(entry.path)));
  }
}

}  // namespace

void EncodeEntry(const Entry& entry, std::string& to) {
  internal::Writer{to}(entry.kind, entry.mode, entry.size, entry.path, entry.target);
}

std::vector<Entry> DecodeEntries(std::string_view encoded) {
  std::vector<Entry> entries;
  for (internal::Reader reader(encoded); !reader.complete();) {
    Entry& entry = entries.emplace_back();
    std::string_view path;
    std::string_view target;
    reader(entry.kind, entry.mode, entry.size, path, target);
    if (!reader.ok() || entries.size() > kMaxBatchEntries)
      throw Error({Code::kRefused, "the sender's batch is malformed"});
    entry.path = path;
    entry.target = target;
    CheckEntry(entry);
  }
  return entries;
}

void CheckVersion(std::string_view hello, std::string_view peer) {
  uint32_t version = 1;  // Its Hello is empty.
  internal::Reader{hello}(version);
  if (version == kCheckpointVersion) return;
  throw Error(internal::Failure(Code::kRefused,
                                "the {} speaks version {} of the checkpoint protocol, not {}; use "
                                "the same release on both sides",
                                peer, version, kCheckpointVersion));
}

Digest DigestOf(Bytes bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

void Progress::Report(const char* verb, bool json) const {
  ShowProgress({});
  if (json) {
    PrintJson(Fields{
        {"files", files.load()}, {"bytes", bytes.load()}, {"bytes_sent", bytes_sent.load()}});
  } else {
    fmt::print("{} {} file{}, {} bytes, of which {} crossed the network\n", verb, files.load(),
               files == 1 ? "" : "s", bytes.load(), bytes_sent.load());
  }
}

void Progress::Show(uint64_t total) const {
  constexpr size_t kWidth = 30;
  const std::string counts =
      fmt::format("{:.1f} MB, {} files", static_cast<double>(bytes) / 1e6, files.load());
  const double share =
      std::min(static_cast<double>(bytes) / static_cast<double>(std::max<uint64_t>(total, 1)), 1.0);
  ShowProgress(total == 0 ? counts
                          : fmt::format("[{:<{}}] {:3.0f}%  {}",
                                        std::string(static_cast<size_t>(share * kWidth), '#'),
                                        kWidth, share * 100, counts));
}

Duration ParseDeadline(const CheckpointFlags& flags) {
  const Duration deadline = Flag("--deadline", internal::ParseDuration(flags.deadline));
  if (deadline > Duration::zero() && deadline <= kLongestRun) return deadline;
  UsageError("--deadline: give a time above 0 and under a year, such as 30s");
}

Engine OpenForCheckpoint(const CheckpointFlags& flags) {
  if (internal::ParseDeviceName(flags.peer.device).value().simulated()) {
    UsageError("the simulator reaches no other process; use --device tcp");
  }
  EngineOptions options = flags.peer.ToOptions();
  // The processors are better spent on the files.
  options.spin = {};
  // Ctrl-C should not wait for a slow disk on the other side.
  options.linger = std::chrono::seconds(1);
  return Open(flags.peer.device, options).value();
}

void FileError(std::string_view verb, std::string_view path) {
  const int error = errno;
  throw Error(internal::SystemFailure(
      fmt::format("cannot {} '{}'", verb, internal::Printable(path, kMaxPathBytes)), error));
}

}  // namespace fenceline::tools
