// A checkpoint is listed, moves in batches of entries, and then takes the place of the old one.
// Slot RPC carries the entries and the verdicts, and one stream for each batch carries its files'
// bytes, end to end, so that small files share chunks. docs/formats.md has the details.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/stream.h>

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::checkpoint {

// Hello carries the version. The names stay, so that any two releases meet and can say how they
// differ.
inline constexpr uint32_t kCheckpointVersion = 2;
inline constexpr const char* kCheckpointService = "checkpoint 1";
inline constexpr const char* kCheckpointData = "checkpoint 1 data";
inline constexpr const char* kPartialFolder = ".fenceline-partial";
// Ends the names of the files that stand while a checkpoint takes the place of another.
inline constexpr std::string_view kMarkerSuffix = ".fenceline-incomplete";

inline constexpr size_t kCheckpointCallBytes = size_t{256} << 10;
inline constexpr size_t kMaxBatchEntries = 1024;
inline constexpr size_t kMaxPathBytes = 4095;
// What is compared, to find what is missing.
inline constexpr size_t kBlockBytes = size_t{1} << 20;
inline constexpr uint64_t kMaxDigestsPerCall = 32;
// Of standard input, which has a batch to itself.
inline constexpr uint64_t kUnknownSize = stream::kMaxStreamBytes;

// Each request starts with the sender's name and a serial number, and is answered as before if it
// comes again.
enum class CheckpointCall : uint32_t {
  kHello = 1,
  kBatch,
  kDigests,
  kCommit,
  kFinish,
  kAbort,
  kList,
  kSwitch,
  kAlive
};
// Each response starts with one.
enum class Verdict : uint8_t { kDone, kStartOver, kBusy };

// A folder comes twice: before what it holds, and after, when it gets its permissions.
enum class EntryKind : uint8_t { kFile, kLink, kFolder, kFolderEnd };

struct Entry {
  EntryKind kind = EntryKind::kFile;
  uint32_t mode = 0;
  uint64_t size = 0;
  std::string path;
  std::string target = {};  // Of a link.
};

void EncodeEntry(const Entry& entry, std::string& to);
// Throws if one is malformed, or leads outside the folder.
std::vector<Entry> DecodeEntries(std::string_view encoded);

inline bool IsRoot(const Entry& entry) { return entry.path.find('/') == std::string::npos; }

// What the receiver already has under a file's name.
struct Held {
  uint64_t bytes = 0;
  uint8_t is_whole =
      0;  // The file itself, and not a partial one. It counts only if all of it matches.
};

using Digest = std::array<uint64_t, 2>;
Digest DigestOf(Bytes bytes);

// Throws unless `hello`, the body of the peer's Hello or of its answer, has our version.
void CheckVersion(std::string_view hello, std::string_view peer);

// Throws, for what the caller has to correct.
[[noreturn]] void InvalidArgument(const std::string& message);
// Throws "cannot VERB 'PATH': errno's text".
[[noreturn]] void FileError(std::string_view verb, std::string_view path);

}  // namespace fenceline::checkpoint
