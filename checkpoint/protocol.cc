#include "checkpoint/protocol.h"

#include <xxhash.h>

#include <algorithm>
#include <cerrno>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::checkpoint {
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

void InvalidArgument(const std::string& message) { throw Error({Code::kInvalidArgument, message}); }

void FileError(std::string_view verb, std::string_view path) {
  const int error = errno;
  throw Error(internal::SystemFailure(
      fmt::format("cannot {} '{}'", verb, internal::Printable(path, kMaxPathBytes)), error));
}

}  // namespace fenceline::checkpoint
