// Each of these stops a stream of large operations, and looks for bytes that move afterwards.
//
// The source has stripes, and every other operation starts one stripe further on. So a sink whose
// samples differ holds a part of one operation and a part of the last. Only if it stays so has the
// fence struck in mid-flight. Otherwise it is tried again, with operations that outlast a fence.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "check/checks.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::check {
namespace {

using namespace std::chrono_literals;

constexpr size_t kStripe = 64;
constexpr int kPoison = 0xee;  // What the source holds once it is handed back.
constexpr size_t kFirstBytes = 4 * kMiB;
constexpr int kTries = 8;
// After this long the largest size is not tried again, and after that much of the run none is.
constexpr Duration kLongestCase = 2s;
constexpr Duration kRetriesEnd = 40s;
// Two retransmissions at the default timeout.
constexpr Duration kLinger = 150ms;

enum class Fence : uint8_t {
  kRevoke,   // The target's, of its memory.
  kClose,    // The initiator's, of its own buffer.
  kFailure,  // The same, once a revoke has failed the operation.
};

struct Case {
  Opcode opcode = Opcode::kWrite;
  Fence fence = Fence::kRevoke;
  MemoryKind memory = MemoryKind::kPlain;
};

// Where the two ends differ, the later one here stands.
enum class Outcome : uint8_t { kMissed, kWaitedFor, kCutShort, kMovedLate };

// Few enough to read in microseconds.
using Samples = std::array<std::byte, 256>;

Samples Sample(const Segment& sink) {
  Samples samples{};
  for (size_t i = 0; i < samples.size(); ++i) {
    samples[i] = static_cast<volatile std::byte*>(sink.data)[i * (sink.bytes / samples.size())];
  }
  return samples;
}

bool IsPartlyFilled(const Samples& samples) {
  return std::ranges::adjacent_find(samples, std::not_equal_to()) != samples.end();
}

size_t Digest(const Segment& sink) {
  return std::hash<std::string_view>()(Bytes(BytesOf(sink)).text());
}

void PaintStripes(const Segment& source) {
  for (size_t at = 0; at < source.bytes; at += kStripe) {
    std::memset(source.data + at, at / kStripe % 2 == 0 ? 1 : 2, kStripe);
  }
}

// A NIC reads faster than we write, so a few bytes all over come first.
void Poison(const Segment& source) {
  for (size_t left = source.bytes; left > kMiB / 4; left -= kMiB / 4) {
    static_cast<volatile std::byte*>(source.data)[left - 2 * kStripe] = std::byte{kPoison};
  }
  std::memset(source.data, kPoison, source.bytes);
}

void AwaitTheMiddle(Rail& rail, const Segment& sink) {
  if (!rail.Await([&] { return Sample(sink) != Samples(); })) {
    throw Error(Failure(Code::kTimeout, "no byte of {} arrives", FormatSize(sink.bytes)));
  }
  rail.Await([&] { return IsPartlyFilled(Sample(sink)); }, kLinger);
}

// The other end goes on posting meanwhile.
bool ChangesLater(Rail& rail, const Segment& sink) {
  const Samples first = Sample(sink);
  const size_t digest = Digest(sink);
  rail.Swap();
  const bool has_changed = rail.Await([&] { return Sample(sink) != first; }, kLinger);
  rail.Swap();
  return has_changed || Digest(sink) != digest;
}

void Linger(Rail& rail) {
  rail.Swap();
  rail.Await([] { return false; }, kLinger);
  rail.Swap();
}

// Returns whether it waited for an operation, which succeeded.
bool Strike(Rail& rail, Fence fence) {
  if (rail.is_target()) {
    if (fence != Fence::kClose) rail.Revoke();
    return false;
  }
  if (fence == Fence::kRevoke) return false;
  if (fence == Fence::kFailure) rail.Await([&] { return rail.error() != WorkError::kNone; }, 1s);
  const size_t before = rail.succeeded();
  rail.Close();
  return fence == Fence::kClose && rail.succeeded() > before;
}

Outcome Interrupt(Rail& rail, const Case& how, size_t bytes) {
  const bool is_sink = rail.is_target() == (how.opcode == Opcode::kWrite);
  const bool sink_strikes = (how.opcode == Opcode::kWrite) == (how.fence != Fence::kClose);
  const bool is_handed_back = rail.is_target() == (how.fence == Fence::kRevoke);
  const Segment whole =
      rail.Allocate(bytes + kStripe, rail.is_target() ? how.memory : MemoryKind::kPlain);
  const Segment part = First(whole, bytes);
  if (!is_sink) PaintStripes(whole);
  rail.Connect();
  const RemoteKey key =
      rail.Share(whole, how.opcode == Opcode::kWrite ? Rights::kWrite : Rights::kRead);
  if (!rail.is_target()) {
    // Nothing can be posted during a close, so a queue has to outlast it. Not on efa, where whole
    // operations that pass each other would look like a part of one.
    const bool queues = how.fence == Fence::kClose && rail.name().family != "efa";
    rail.Start({.opcode = how.opcode,
                .local = part,
                .remote = key,
                .count = SIZE_MAX,
                .depth = queues ? 16U : 1U,
                .shift = kStripe});
  }
  if (is_sink) AwaitTheMiddle(rail, part);
  if (!sink_strikes) is_sink ? rail.Tell() : void(rail.Hear());

  Outcome ours = Strike(rail, how.fence) ? Outcome::kWaitedFor : Outcome::kMissed;
  if (is_handed_back && !is_sink) Poison(whole);
  if (!is_handed_back || !is_sink) {
    Linger(rail);
  } else if (ChangesLater(rail, part)) {
    ours = Outcome::kMovedLate;
  }
  rail.Disconnect();
  if (is_sink && IsPartlyFilled(Sample(part))) ours = std::max(ours, Outcome::kCutShort);
  if (is_sink && std::memchr(part.data, kPoison, bytes) != nullptr) ours = Outcome::kMovedLate;
  const auto theirs = static_cast<Outcome>(rail.Swap(static_cast<uint64_t>(ours)));
  rail.Free();
  return std::max(ours, theirs);
}

// The rails run at once, and share the memory.
size_t LargestOperation(Rail& rail) {
  const Limits& limits = rail.limits();
  const size_t ours = std::min({std::clamp(2048 * kMiB / rail.rails(), 64 * kMiB, 256 * kMiB),
                                limits.max_transfer_bytes, limits.max_grant_bytes - kStripe});
  const size_t both = std::min<size_t>(ours, rail.Swap(ours));
  return std::bit_floor(std::max(both, 2 * kStripe * Samples().size()));
}

Finding Test(Rail& rail, const Case& how) {
  const size_t largest = LargestOperation(rail);
  const std::string what = how.opcode == Opcode::kWrite ? "write" : "read";
  size_t bytes = std::min(kFirstBytes, largest);
  const TimePoint enough = Now() + kLongestCase;
  for (int tries = 1;; ++tries, bytes = std::min(4 * bytes, largest)) {
    const Outcome outcome = Interrupt(rail, how, bytes);
    if (outcome == Outcome::kMovedLate) {
      return Fail(fmt::format("a {} of {} has gone on after the fence", what, ToString(how.memory)),
                  std::string(kUnsafeNicRemedy));
    }
    // There, waiting is the fence. Elsewhere the operation has only been too quick.
    const bool waits = rail.name().family == "efa" && outcome == Outcome::kWaitedFor;
    if (outcome == Outcome::kCutShort || waits) return {};
    const bool is_late = rail.elapsed() > kRetriesEnd || (bytes == largest && Now() > enough);
    if (rail.Either(is_late) || tries == kTries) {
      return Skip(fmt::format("nothing is proved: no {} of up to {} was caught in mid-flight", what,
                              FormatSize(bytes)));
    }
  }
}

Finding TestEach(Rail& rail, std::initializer_list<Case> cases, std::string proof) {
  const bool reads = rail.BothCanRead();
  Finding worst = Pass(std::move(proof));
  bool has_run = false;
  for (const Case& how : cases) {
    if (worst.verdict == Verdict::kFail || (how.opcode == Opcode::kRead && !reads)) continue;
    has_run = true;
    if (Finding found = Test(rail, how); found.verdict > worst.verdict) worst = std::move(found);
  }
  return has_run ? worst : Skip("the device offers no reads");
}

}  // namespace

Finding RevokeStopsWrites(Rail& rail) {
  return TestEach(rail, {{.memory = MemoryKind::kPlain}, {.memory = MemoryKind::kPool}},
                  "a write was cut short, and no byte landed after the fence");
}

Finding RevokeStopsReads(Rail& rail) {
  return TestEach(rail,
                  {{.opcode = Opcode::kRead, .memory = MemoryKind::kPlain},
                   {.opcode = Opcode::kRead, .memory = MemoryKind::kReadOnlyPool}},
                  "a read was cut short, and no byte was read after the fence");
}

Finding CloseStopsOwnWork(Rail& rail) {
  return TestEach(rail, {{Opcode::kWrite, Fence::kClose}, {Opcode::kRead, Fence::kClose}},
                  "a link closed with work in flight, which touched its buffer no more");
}

Finding FailedReadLandsNoMore(Rail& rail) {
  return TestEach(rail, {{Opcode::kRead, Fence::kFailure}},
                  "a read failed in mid-flight, and touched its buffer no more");
}

}  // namespace fenceline::check
