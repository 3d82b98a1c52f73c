// What a checkpoint is made of, and how this package fails.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/checkpoint.h>
#include <fenceline/stream.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/wire.h"

namespace fenceline::internal::checkpoint {

namespace api = fenceline::checkpoint;
using api::Extras;
using api::kMaxPathBytes;
using api::Links;

inline constexpr const char* kPartialFolder = ".fenceline-partial";
inline constexpr const char* kCatalogFolder = ".fenceline-received";
// Ends the names of the files that stand while a checkpoint takes the place of another.
inline constexpr std::string_view kMarkerSuffix = ".fenceline-incomplete";

// What is compared, to find what is missing.
inline constexpr size_t kBlockBytes = size_t{1} << 20;
// Of a file that is still being written. It ends its batch.
inline constexpr uint64_t kUnknownSize = stream::kMaxStreamBytes;
inline constexpr uint32_t kNoRank = UINT32_MAX;
// Not set-user-ID or set-group-ID: the file gets another owner.
inline constexpr uint32_t kKeptMode = 01777;

// A folder comes twice: before what it holds, and after, when it gets its permissions.
enum class EntryKind : uint8_t { kFile, kLink, kFolder, kFolderEnd };

struct Entry {
  EntryKind kind = EntryKind::kFile;
  uint8_t is_part = 0;  // A folder that holds more than is listed.
  uint32_t mode = 0;
  uint64_t size = 0;
  std::string path;
  std::string target = {};  // Of a link.
};

void EncodeEntry(const Entry& entry, std::string& to);
void DecodeEntry(Reader& from, Entry& entry);
// For a peer's. Throws if it is malformed, or leads outside the folder.
void CheckEntry(const Entry& entry);
// Whether it is relative, has no "." or "..", and is none of our own names.
bool IsPlainPath(std::string_view path);
// Throws kInvalidArgument unless it is. `what` starts the message.
void RequirePlainPath(std::string_view what, std::string_view path);
void RequirePlainName(std::string_view what, std::string_view name);

inline bool IsRoot(const Entry& entry) { return entry.path.find('/') == std::string::npos; }
inline std::string_view RootOf(std::string_view path) { return path.substr(0, path.find('/')); }
inline bool IsBelow(std::string_view path, std::string_view folder) {
  return path.size() > folder.size() && path.starts_with(folder) && path[folder.size()] == '/';
}

using Digest = std::array<uint64_t, 2>;
Digest DigestOf(Bytes bytes);

// A path, for a message.
std::string Quoted(std::string_view path);
// Throws, for what the caller has to correct.
[[noreturn]] void InvalidArgument(const std::string& message);
// Throws "cannot VERB 'PATH': errno's text".
[[noreturn]] void FileError(std::string_view verb, std::string_view path);
[[noreturn]] void ProtocolError();
void Must(const Status& status);

// What `work` throws, as a Status.
template <typename Work>
Status Caught(const Work& work) try {
  work();
  return {};
} catch (const Error& error) {
  return {error.code(), error.what()};
} catch (const std::exception& error) {
  return {Code::kUnavailable, error.what()};
}

}  // namespace fenceline::internal::checkpoint
