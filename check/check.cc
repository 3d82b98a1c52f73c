#include "check/check.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <future>
#include <set>
#include <thread>

#include "check/checks.h"
#include "hw/memlock.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::check {
namespace {

// Every wait of a check has its own limit, so only a call that never returns gets here.
constexpr Duration kStuckAfter = std::chrono::minutes(2);

// How many rails run a check at once.
enum class Pace : uint8_t {
  kAll,    // It may wait long for a rail that is silent.
  kSome,   // It keeps a processor busy.
  kAlone,  // It measures.
};

struct Check {
  std::string_view name;
  Finding (*run)(Rail&) = nullptr;
  std::string_view families = {};  // That it applies to. Empty means all.
  bool is_basic = false;           // If it fails, the rest would only say so again.
  bool is_symmetric = false;       // One direction tells all.
  Pace pace = Pace::kAll;
  // For an error that the check has not foreseen.
  std::string_view remedy = "the check could not run; mend that, and run it again";
};

constexpr auto kChecks = std::to_array<Check>({
    {.name = "connect",
     .run = Connects,
     .is_basic = true,
     .is_symmetric = true,
     .remedy = "mend what this names, and see `fenceline devices` on both ends"},
    {.name = "access", .run = KeysAdmit, .is_basic = true},
    {.name = "packets", .run = PacketsPass, .is_basic = true},
    {.name = "speed", .run = Speed, .pace = Pace::kAlone},
    {.name = "write-fence", .run = RevokeStopsWrites, .pace = Pace::kSome},
    {.name = "read-fence", .run = RevokeStopsReads, .pace = Pace::kSome},
    {.name = "close-fence", .run = CloseStopsOwnWork, .pace = Pace::kSome},
    {.name = "failed-read", .run = FailedReadLandsNoMore, .families = "efa", .pace = Pace::kSome},
    {.name = "old-keys", .run = OldKeysReachNothing, .families = "verbs,dc,efa"},
    {.name = "dead-peer", .run = DeadPeerGivesAnError, .families = "efa"},
    {.name = "gpu", .run = GpuSeesWrites},
    {.name = "fatal-event",
     .run = [](Rail&) { return Skip("only a reset of the NIC shows whether it opens again"); },
     .families = "verbs,dc",
     .is_symmetric = true},
    {.name = "cuobject",
     .run = [](Rail&) { return Skip("only cuObject shows whether it accepts our tokens"); },
     .families = "dc",
     .is_symmetric = true},
});

bool IsAmong(std::string_view families, const Rail& rail) {
  return families.empty() || std::ranges::count(Split(families, ','), rail.name().family) > 0;
}

// A failure spares the other direction, which would only wait as long again.
std::vector<Row> RunOnRail(const Check& check, Rail& rail, Peer& peer, Role role,
                           std::string_view failed_basic) {
  std::vector<Row> rows;
  for (const Role target : {Role::kListener, Role::kConnector}) {
    Finding found = failed_basic.empty() ? rail.Run(peer, role, target, check.run)
                                         : Skip(fmt::format("{} has failed", failed_basic));
    const bool failed = found.verdict == Verdict::kFail;
    if (failed && found.remedy.empty()) found.remedy = check.remedy;
    rows.push_back({check.name, rail.index(), target, std::move(found)});
    if (check.is_symmetric) rows.back().target.reset();
    if (failed || check.is_symmetric) break;
  }
  return rows;
}

// Rails start in order, so the ends cannot wait for each other even if they take different numbers
// at once.
void ForEachRail(const Options& options, std::string_view what, Pace pace,
                 const std::function<void(uint32_t)>& work) {
  const size_t rails = options.device.rails.size();
  const size_t at_once = pace == Pace::kAlone ? 1
                         : pace == Pace::kAll ? rails
                                              : std::max(4U, std::thread::hardware_concurrency());
  std::atomic<uint32_t> next = 0;
  std::vector<std::future<void>> threads(std::min(at_once, rails));
  for (std::future<void>& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      for (uint32_t rail = next++; rail < rails; rail = next++) work(rail);
    });
  }
  for (const std::future<void>& thread : threads) {
    for (uint32_t before = next; thread.wait_for(kStuckAfter) != std::future_status::ready;) {
      if (std::exchange(before, next) != next) continue;
      options.on_stuck(
          Failure(Code::kTimeout, "{} is stuck in the device's driver; see `dmesg`", what));
    }
  }
  for (std::future<void>& thread : threads) thread.get();
}

void RunAll(const Options& options, std::deque<Rail>& rails, Peer& peer) {
  std::vector<std::string_view> failed_basic(rails.size());
  for (const Check& check : kChecks) {
    options.on_check(check.name);
    std::vector<std::vector<Row>> found(rails.size());
    ForEachRail(options, check.name, check.pace, [&](uint32_t index) {
      if (!IsAmong(check.families, rails[index])) return;
      found[index] = RunOnRail(check, rails[index], peer, options.role, failed_basic[index]);
      if (check.is_basic && found[index].back().finding.verdict == Verdict::kFail) {
        failed_basic[index] = check.name;
      }
    });
    std::vector<Row> rows;
    for (std::vector<Row>& more : found) std::ranges::move(more, std::back_inserter(rows));
    options.on_rows(rows);
  }
}

}  // namespace

void Run(const Options& options) {
  std::deque<Rail> rails;
  for (const RailName& name : options.device.rails) rails.emplace_back(rails.size(), name);
  if (std::ranges::none_of(rails, &Status::ok, &Rail::status)) throw Error(rails[0].status());
  const std::string low = MemlockWarning(rails.size() * kComfortableMemlock);
  std::set<std::string> warnings;
  for (const Rail& rail : rails) {
    if (rail.status().ok() && !rail.limits().warning.empty())
      warnings.insert(rail.limits().warning);
    if (!low.empty() && IsAmong("verbs,dc,efa", rail)) warnings.insert(low);
  }
  std::ranges::for_each(warnings, options.on_note);
  Peer peer(options);
  options.on_note("checking with " + Printable(peer.ends().remote));
  const auto close = [&] {
    options.on_check({});
    ForEachRail(options, "closing", Pace::kAll, [&](uint32_t index) { rails[index].Vanish(); });
  };
  try {
    RunAll(options, rails, peer);
    close();
  } catch (const PeerLost&) {
    close();
    throw;
  }
}

}  // namespace fenceline::check
