// Where links share an endpoint, only its key keeps a fenced peer's late work out. NICs give key
// numbers out again, which does no harm unless an old key, at its old address, reaches memory.
#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "check/checks.h"

namespace fenceline::check {
namespace {

using namespace std::chrono_literals;

// A device may keep the next key ready, so a number needs several fences to come round.
constexpr size_t kFences = 3;
// For an operation that may never land, nor be answered.
constexpr Duration kRefusalWait = 500ms;

// The NIC sees only these. The rest is the library's tag.
uint32_t NumberOf(const RemoteKey& key) { return static_cast<uint32_t>(key.key); }

bool HasLanded(const Segment& sink) {
  return *static_cast<volatile std::byte*>(sink.data) != std::byte{0};
}

// Whether bytes move through `key`.
bool Reaches(Rail& rail, Opcode opcode, const Segment& memory, RemoteKey key, Duration patience) {
  const bool is_sink = rail.is_target() == (opcode == Opcode::kWrite);
  std::ranges::fill(BytesOf(memory), std::byte{is_sink ? uint8_t{0} : uint8_t{1}});
  rail.Swap();
  // The bytes decide: a provider may report success for a write that it has dropped.
  const bool succeeded =
      !rail.is_target() &&
      rail.Perform({.opcode = opcode, .local = memory, .remote = key}, patience).ok();
  const bool says_so = rail.Either(succeeded);
  const auto has_landed = [&] { return HasLanded(memory); };
  return rail.Either(is_sink && rail.Await(has_landed, says_so ? kRefusalWait : 0s));
}

// Whether the NICs write by themselves, which shows in a write that lands while nobody polls.
bool NicWrites(Rail& rail) {
  const Segment memory = rail.Allocate(64);
  rail.Connect();
  const RemoteKey key = rail.Share(memory, Rights::kWrite);
  // The provider learns what its peer can do while both poll.
  Reaches(rail, Opcode::kWrite, memory, key, kPatience);
  bool has_landed = false;
  if (rail.is_target()) {
    *memory.data = std::byte{0};
    rail.Tell();
    for (const TimePoint end = Now() + kRefusalWait; !has_landed && Now() < end;) {
      std::this_thread::sleep_for(1ms);
      has_landed = HasLanded(memory);
    }
  } else {
    rail.Hear();
    static_cast<void>(rail.Perform({.local = memory, .remote = key}));
  }
  has_landed = rail.Either(has_landed);
  rail.Disconnect();
  return has_landed;
}

// Returns whether an old key has reached the memory.
bool Replay(Rail& rail, MemoryKind kind, bool replays, size_t& recurrences) {
  const Opcode opcode = kind == MemoryKind::kReadOnlyPool ? Opcode::kRead : Opcode::kWrite;
  const Segment memory = rail.Allocate(64, rail.is_target() ? kind : MemoryKind::kPlain);
  std::vector<RemoteKey> old;
  for (bool has_reached = false; old.size() <= kFences;) {
    rail.Connect();
    const RemoteKey key =
        rail.Share(memory, opcode == Opcode::kRead ? Rights::kRead : Rights::kWrite);
    if (!Reaches(rail, opcode, memory, key, kPatience)) {
      throw Error({Code::kUnavailable, "a new key does not work after a fence"});
    }
    const auto same = std::ranges::find(old, NumberOf(key), NumberOf);
    if (same != old.end()) ++recurrences;
    // A refusal breaks the link, so each has one try.
    if (replays && !old.empty()) {
      has_reached = Reaches(rail, opcode, memory, same != old.end() ? *same : old[0], kRefusalWait);
    }
    if (has_reached) return true;
    rail.Disconnect();
    old.push_back(key);
  }
  return false;
}

}  // namespace

Finding OldKeysReachNothing(Rail& rail) {
  // An emulated write with an unknown key would crash libfabric at the target.
  if (rail.name().family == "efa" && !NicWrites(rail)) {
    return Skip("writes are emulated, so the fence is the endpoint, and not the key");
  }
  // On verbs a pool even keeps its key.
  const bool replays = rail.name().family != "verbs";
  std::vector kinds{MemoryKind::kPlain};
  if (replays) kinds.push_back(MemoryKind::kPool);
  if (replays && rail.BothCanRead()) kinds.push_back(MemoryKind::kReadOnlyPool);
  size_t recurrences = 0;
  for (const MemoryKind kind : kinds) {
    if (!Replay(rail, kind, replays, recurrences)) continue;
    return Fail(fmt::format("a key that was fenced reaches {} again", ToString(kind)),
                std::string(kUnsafeNicRemedy));
  }
  const std::string count =
      fmt::format("{} of {} new keys had an old number", recurrences, kinds.size() * kFences);
  return replays ? Pass("no old key reaches memory; " + count)
                 : Skip("the fence is the queue pair, and not the key; " + count);
}

}  // namespace fenceline::check
