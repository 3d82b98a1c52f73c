// Trouble is cheap: bounds on how often lanes are rebuilt, and on how often an idle loop wakes.
#include "chaos/harness.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr Duration kWindow = kScenarioPeerTimeout / 2;
// The longest back-off is a twelfth of the timeout, less its jitter.
constexpr uint64_t kBackoffsInWindow = 8;
constexpr uint64_t kHeartbeatsInWindow = 2;

}  // namespace

// The faults go on, and no new work comes. A lane may be replaced at once only if some of the old
// work got through it, or if it made way for another.
void Harness::CheckRebuildRate() {
  if (real() || !healthy_work_.spares_any()) return;
  const auto core_of = [](Node& node) -> const Core& { return Access::loop(node.engine)->core(); };
  std::vector<uint64_t> before(nodes_.size());
  std::vector<uint64_t> keepers_before(nodes_.size());  // Some leave when their work expires.
  for (Node& node : nodes_) {
    if (!node.alive) continue;
    before[node.number - 1] = core_of(node).counters().lanes_given_up;
    keepers_before[node.number - 1] = core_of(node).keepers();
  }
  const Duration start = cluster_.now();
  cluster_.RunFor(kWindow);
  // A callback that waits for a slow device makes it longer.
  const Duration window = cluster_.now() - start;
  for (Node& node : nodes_) {
    if (!node.alive) continue;
    const uint64_t rebuilds = core_of(node).counters().lanes_given_up - before[node.number - 1];
    const auto keepers =
        std::max<uint64_t>({keepers_before[node.number - 1], core_of(node).keepers(), 1});
    const auto windows = static_cast<uint64_t>(std::max<int64_t>(window / kWindow, 1));
    if (rebuilds <= (keepers + 1) * kBackoffsInWindow * 2 * windows) continue;
    Violate(fmt::format("{} gave up {} lanes in {}, of the {} that it keeps open", node.machine,
                        rebuilds, FormatDuration(window), keepers));
  }
}

// All work has finished. What is left is heartbeats, and dialling the dead.
void Harness::CheckIdleWakeUps() {
  if (real() || !healthy_work_.spares_any()) return;
  std::string what;
  // A lane may still be ending or opening, so one quiet window is enough.
  for (int tries = 0; tries < 100; ++tries) {
    std::vector<uint64_t> before(nodes_.size());
    for (Node& node : nodes_) {
      if (node.alive) before[node.number - 1] = driver().Turns(node.engine);
    }
    cluster_.RunFor(kWindow);
    what.clear();
    for (Node& node : nodes_) {
      if (!node.alive) continue;
      const Core& core = Access::loop(node.engine)->core();
      const uint64_t connected = core.counters().peers_connected;
      const uint64_t allowed = 4 + connected * kHeartbeatsInWindow * 3 +
                               core.keepers_without_lane() * kBackoffsInWindow * 16;
      const uint64_t turns = driver().Turns(node.engine) - before[node.number - 1];
      if (turns <= allowed) continue;
      what = fmt::format("{} woke {} times in {} with nothing to do, and {} would be enough",
                         node.machine, turns, FormatDuration(kWindow), allowed);
    }
    if (what.empty()) return;
  }
  Violate(what);
}

}  // namespace fenceline::internal
