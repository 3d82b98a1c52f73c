#include "tools/checkpoint/protocol.h"

#include <xxhash.h>

#include <algorithm>
#include <cerrno>

#include "open.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::tools {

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
  return Open(flags.peer.device, options).value();
}

void FileError(std::string_view verb, std::string_view path) {
  const int error = errno;
  throw Error(internal::SystemFailure(
      fmt::format("cannot {} '{}'", verb, internal::Printable(path, kMaxPathBytes)), error));
}

}  // namespace fenceline::tools
