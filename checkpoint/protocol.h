// A sender lists its entries, moves them in batches, and waits for the switch. Slot RPC carries the
// entries and the verdicts, and one stream for each batch carries its files' bytes, end to end, so
// that small files share chunks. A fetcher may be behind a firewall, where no stream can dial it,
// so it gets its bytes as responses. docs/formats.md has the details.
#pragma once

#include <chrono>

#include "checkpoint/entry.h"

namespace fenceline::internal::checkpoint {

// Hello carries the version. The names stay, so that any two releases meet and can say how they
// differ.
inline constexpr uint32_t kCheckpointVersion = 3;
inline constexpr const char* kCheckpointService = "checkpoint 1";
inline constexpr const char* kCheckpointData = "checkpoint 1 data";

inline constexpr size_t kCallBytes = size_t{256} << 10;
// A call is full at this, which leaves room for one more entry.
inline constexpr size_t kFullCallBytes = kCallBytes - (3 * kMaxPathBytes);
inline constexpr size_t kReadResponseBytes = kBlockBytes + 64;
inline constexpr size_t kMaxBatchEntries = 1024;
// A batch ends after this much, so that the receiver syncs as the checkpoint goes.
inline constexpr uint64_t kBatchBytes = uint64_t{256} << 20;
// What one call has compared.
inline constexpr size_t kMaxComparedBytes = 4 * kBlockBytes;
inline constexpr size_t kMaxListed = 2048;  // Checkpoints. With the longest names they fit a read.

inline constexpr Duration kAliveInterval = std::chrono::milliseconds(500);

// Each request starts with its caller's name and a serial number, and is answered as before if it
// comes again. The last three have no effect, and need no serial.
enum class Call : uint32_t {
  kHello = 1,
  kList,
  kListed,
  kBatch,
  kCompare,
  kCommit,
  kSwitch,
  kLeave,
  kOpen,
  kEntries,
  kVerify,
  kCatalog,
  kAlive,
  kDigests,
  kRead,
};

// Each response starts with one.
enum class Verdict : uint8_t {
  kDone,
  kStartOver,  // The receiver does not know the caller.
  kBusy,       // Ask again soon, until the deadline. The rest says why.
  kWorking,    // Ask again now. The rest says what it waits for.
  kFailed,     // The rest is a code and a message.
};

enum class Role : uint8_t { kSender, kDryRun, kFetcher };

enum class Leaving : uint8_t { kMayResume, kAborts, kHasSucceeded };

struct Hello {
  Role role = Role::kSender;
  uint64_t incarnation = 0;  // Of its engine.
  Duration age{};            // Of its process.
  uint32_t rank = kNoRank;
  Duration timeout{};
  Duration rank_timeout = kForever;
  // Of the checkpoint. Unless it `is_named`, that is the name of its only root, if it has one.
  std::string name = {};
  uint8_t is_named = 0;
  std::vector<std::string> exclude = {};
};

std::string EncodeHello(const Hello& hello);
// Throws, also for another version.
Hello DecodeHello(std::string_view body);
// Throws unless `hello`, the body of the peer's Hello or of its answer, has our version.
void CheckVersion(std::string_view hello, std::string_view peer);

// Throws if one is malformed, or leads outside the folder.
std::vector<Entry> DecodeEntries(std::string_view encoded);

// Stands for a block. Its middle bytes tell most others from it with no need to read them.
struct Fingerprint {
  static Fingerprint Of(Bytes block);
  static size_t SampleOffset(size_t bytes) { return bytes / 2; }

  Digest digest = {};
  uint64_t sample = 0;
};

}  // namespace fenceline::internal::checkpoint
