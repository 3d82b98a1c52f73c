#include "checkpoint/entry.h"

#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "third_party/xxhash/wide.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal::checkpoint {

void EncodeEntry(const Entry& entry, std::string& to) {
  Writer{to}(entry.kind, entry.is_part, entry.mode, entry.size, entry.path, entry.target);
}

void DecodeEntry(Reader& from, Entry& entry) {
  std::string_view path;
  std::string_view target;
  from(entry.kind, entry.is_part, entry.mode, entry.size, path, target);
  entry.path = path;
  entry.target = target;
}

bool IsPlainPath(std::string_view path) {
  if (path.size() > kMaxPathBytes || path.find('\0') != std::string_view::npos ||
      RootOf(path) == kPartialFolder || RootOf(path) == kCatalogFolder) {
    return false;
  }
  for (;; path.remove_prefix(RootOf(path).size() + 1)) {
    const std::string_view name = RootOf(path);
    if (name.empty() || name == "." || name == ".." || name.ends_with(kMarkerSuffix)) return false;
    if (name.size() == path.size()) return true;
  }
}

void RequirePlainPath(std::string_view what, std::string_view path) {
  const auto fits = [](std::string_view name) { return name.size() <= NAME_MAX; };
  if (IsPlainPath(path) && std::ranges::all_of(Split(path, '/'), fits)) return;
  InvalidArgument(fmt::format(
      "{} {} is not plain; give a relative one of up to {} bytes, with names of up to {} that are "
      "not empty, '.', '..' or Fenceline's own",
      what, Quoted(path), kMaxPathBytes, NAME_MAX));
}

void RequirePlainName(std::string_view what, std::string_view name) {
  if (IsPlainPath(name) && RootOf(name) == name && name.size() <= NAME_MAX) return;
  InvalidArgument(
      fmt::format("{} {} cannot name a file or folder; give a plain name of up to {} bytes, with "
                  "no '/', that is not one of Fenceline's own",
                  what, Quoted(name), NAME_MAX));
}

void CheckEntry(const Entry& entry) {
  if (IsPlainPath(entry.path) && entry.target.size() <= kMaxPathBytes &&
      entry.target.find('\0') == std::string::npos && entry.kind <= EntryKind::kFolderEnd &&
      entry.mode <= kKeptMode &&
      entry.size <= (entry.kind == EntryKind::kFile ? kUnknownSize : 0)) {
    return;
  }
  throw Error(Failure(Code::kRefused,
                      "the peer's entry {} is malformed, or leads outside the folder",
                      Quoted(entry.path)));
}

Digest DigestOf(Bytes bytes) {
  XXH128_hash_t hash{};
  xxh3::HasWideVectors() ? xxh3::Wide128(bytes.data(), bytes.size(), hash.high64, hash.low64)
                         : void(hash = XXH3_128bits(bytes.data(), bytes.size()));
  return {hash.high64, hash.low64};
}

std::string Quoted(std::string_view path) { return "'" + Printable(path, kMaxPathBytes) + "'"; }

void InvalidArgument(const std::string& message) { throw Error({Code::kInvalidArgument, message}); }

void FileError(std::string_view verb, std::string_view path) {
  const int error = errno;
  throw Error(SystemFailure(fmt::format("cannot {} {}", verb, Quoted(path)), error));
}

void ProtocolError() {
  throw Error({Code::kRefused, "the peer broke the protocol; use the same release on both sides"});
}

void Must(const Status& status) {
  if (!status.ok()) throw Error(status);
}

}  // namespace fenceline::internal::checkpoint
