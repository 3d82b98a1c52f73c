#include "tools/command_plans.h"

#include <fmt/core.h>

#include <algorithm>

#include "tools/command.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using internal::Dialect;
using internal::Fault;
using internal::Layer;

constexpr uint64_t kMostRules = 4;
constexpr uint64_t kMostKinds = 3;
constexpr Duration kFaultTime = std::chrono::milliseconds(20);

}  // namespace

std::string CommandPlan::ToString() const {
  std::string text;
  for (const internal::Line& rule : rules) text += (text.empty() ? "" : "; ") + rule.ToString();
  return text;
}

std::set<Fault> ParseKinds(const std::string& typed) {
  std::vector<std::string_view> names;
  for (const internal::KindSpec& kind : FaultKinds(Dialect::kNic)) names.push_back(kind.name);
  std::string words = internal::Lowercase(typed);
  std::ranges::replace(words, '_', '-');
  std::ranges::replace(words, ' ', ',');
  std::set<Fault> kinds;
  for (const std::string_view word : internal::Split(words, ',')) {
    if (word.empty()) continue;
    const auto found = std::ranges::find(names, word);
    if (std::ranges::count(internal::NodeFaultKinds(), word, &internal::KindSpec::name) > 0) {
      UsageError(fmt::format(
          "--kinds: only a simulated cluster has {}; here faults strike NICs and engines", word));
    }
    if (found == names.end()) {
      UsageError(fmt::format("--kinds: '{}' is not a kind of fault here; did you mean '{}'?",
                             internal::Printable(word, 64), internal::Nearest(word, names)));
    }
    kinds.insert(static_cast<Fault>(found - names.begin()));
  }
  if (!kinds.empty()) return kinds;
  for (size_t kind = 0; kind < names.size(); ++kind) kinds.insert(static_cast<Fault>(kind));
  kinds.erase(Fault::kCorrupt);
  return kinds;
}

CommandPlans::CommandPlans(const internal::JournalSummary& calm, const std::set<Fault>& kinds) {
  for (const Layer layer : {Layer::kNic, Layer::kEngine}) {
    const auto specs = FaultKinds(layer == Layer::kNic ? Dialect::kNic : Dialect::kPlan);
    const auto occasions = [&](Fault kind) {
      return calm.occasions[static_cast<size_t>(layer)][static_cast<size_t>(kind)];
    };
    std::vector<Target> targets;
    for (const Fault kind : kinds) {
      const bool needs_manager = kind == Fault::kDisconnect;
      if (occasions(kind) == 0 || (needs_manager && occasions(Fault::kConnectReject) == 0))
        continue;
      // Completion errors have the most forms.
      targets.insert(targets.end(), kind == Fault::kCompletionError ? 4 : 1,
                     {.kind = &specs[static_cast<size_t>(kind)], .occasions = occasions(kind)});
    }
    if (!targets.empty()) layers_.emplace_back(layer, std::move(targets));
  }
}

CommandPlan CommandPlans::Draw(uint64_t seed) const {
  internal::Random random(seed);
  const auto& [layer, all] = layers_[random.Below(layers_.size())];
  std::vector<Target> some(1 + random.Below(kMostKinds));
  for (Target& target : some) target = all[random.Below(all.size())];
  CommandPlan plan{.layer = layer, .rules = {}};
  uint64_t after = 0;
  for (uint64_t left = 1 + random.Below(kMostRules); left > 0; --left) {
    const Target& target = some[random.Below(some.size())];
    // Some strike the recovery from the last, and some the very start.
    if (!plan.rules.empty() && after < target.occasions && random.Chance(0.4)) {
      after += 1 + random.Below(4);
    } else {
      const uint64_t most = target.occasions + target.occasions / 8;
      after = random.Below(random.Chance(0.25) ? std::min<uint64_t>(most, 8) : most);
    }
    internal::Line rule = RandomRule(random, *target.kind, kFaultTime);
    rule.Unset("at").Unset("every").Unset("rate").Set("after", after);
    if (rule.Is("try-again") && !rule.Has("for")) rule.Set("for", kFaultTime);
    plan.rules.push_back(rule);
  }
  return plan;
}

}  // namespace fenceline::tools
