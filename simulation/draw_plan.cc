#include "simulation/draw_plan.h"

#include <algorithm>
#include <cmath>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr std::string_view kEveryDeviceKind = "device";

using Kinds = std::vector<const KindSpec*>;

template <typename T>
const T& AnyOf(Random& random, const std::vector<T>& choices) {
  return choices[random.Below(choices.size())];
}

// Never empty, unless `all` is.
Kinds SomeOf(Random& random, const Kinds& all, double share) {
  Kinds some;
  for (const KindSpec* kind : all) {
    if (random.Chance(share)) some.push_back(kind);
  }
  if (some.empty() && !all.empty()) some.push_back(AnyOf(random, all));
  return some;
}

}  // namespace

class PlanDrawer::Run {
 public:
  Run(const PlanDrawer& drawer, uint64_t seed, const Terrain& terrain)
      : drawer_(drawer), terrain_(terrain), random_(seed) {
    for (const auto& [name, is_declared] : terrain.machines) {
      all_.push_back(name);
      if (drawer.spared_.contains(name)) continue;
      unspared_.push_back(name);
      if (is_declared) declared_.push_back(name);
    }
  }

  std::vector<Line> Draw() && {
    if (drawer_.max_rules_ == 0) return {};
    const Kinds of_nodes = SomeOf(random_, declared_.empty() ? Kinds() : drawer_.node_kinds_, 0.4);
    const Kinds of_devices = SomeOf(random_, drawer_.device_kinds_, 0.35);
    double node_share = std::to_array({0.0, 0.5, 0.5, 1.0, 1.0}).at(random_.Below(5));
    if (of_nodes.empty() || of_devices.empty()) node_share = of_nodes.empty() ? 0 : 1;
    for (uint64_t left = 1 + random_.Below(drawer_.max_rules_); left > 0; --left) {
      random_.Chance(node_share) ? DrawOfNode(*AnyOf(random_, of_nodes))
                                 : DrawOfDevice(*AnyOf(random_, of_devices));
    }
    std::vector<Line> in_order;
    for (const Line& rule : rules_) {
      const auto at = [](const Line& each) { return each.Get("at"); };
      in_order.insert(std::ranges::upper_bound(in_order, at(rule), {}, at), rule);
    }
    return in_order;
  }

 private:
  // From `most` down to a `range`th of it, with each order of magnitude as likely.
  Duration Spread(Duration most, double range) {
    const double share = std::pow(range, -static_cast<double>(random_.Below(1024)) / 1024);
    const auto time = std::chrono::duration_cast<std::chrono::microseconds>(most * share);
    return std::max<Duration>(time, std::chrono::microseconds(1));
  }

  // Bugs hide where work is under way, and in the recovery from an earlier fault.
  Duration AnyTime() {
    if (last_at_ && random_.Chance(0.3)) {
      const Duration time = *last_at_ + (random_.Chance(0.5) ? last_length_ : Duration()) +
                            Spread(terrain_.length / 4, 1000);
      if (time < terrain_.length) return time;
    }
    if (!terrain_.busy_times.empty() && random_.Chance(0.5)) {
      return AnyOf(random_, terrain_.busy_times);
    }
    return Duration(random_.Below(terrain_.length.count()));
  }

  void DrawOfDevice(const KindSpec& kind) {
    Line rule = RandomRule(random_, kind, drawer_.fault_time_);
    // Otherwise it would outlast the healing.
    if (rule.Is("try-again") && !rule.Has("for")) rule.Set("for", drawer_.fault_time_);
    // A test that declares nothing has each rule strike every engine.
    if (!declared_.empty() || !drawer_.spared_.empty()) {
      rule.SetName("node", AnyOf(random_, unspared_));
      if (random_.Chance(0.75)) rule.Set("at", AnyTime());
    }
    rules_.push_back(rule);
  }

  void DrawOfNode(const KindSpec& kind) {
    const std::string& node = AnyOf(random_, declared_);
    last_at_ = AnyTime();
    last_length_ = Spread(terrain_.length, random_.Chance(0.7) ? 30 : 3000);
    Line rule = Line(kind).SetName("node", node).Set("at", *last_at_).Set("for", last_length_);
    const NodeFault fault = NodeFaultOf(rule).value();
    if (fault != NodeFault::kPartition && fault != NodeFault::kCut) return rules_.push_back(rule);
    std::vector<std::string> others = all_;
    std::erase(others, node);
    if (others.empty()) return;
    if (fault == NodeFault::kPartition && declared_.size() > 2 && random_.Chance(0.3)) {
      return Split(rule);
    }
    if (fault == NodeFault::kCut || random_.Chance(0.5)) rule.SetName("to", AnyOf(random_, others));
    rules_.push_back(rule);
  }

  // Two groups, each whole in itself. It has a rule for each pair, so that shrinking can join them.
  void Split(const Line& rule) {
    constexpr size_t kMostPairs = 256;
    std::vector<std::string> near;
    std::vector<std::string> far;
    for (const std::string& name : all_) {
      const bool may_move = std::ranges::binary_search(declared_, name);
      (name == rule.Name("node") || (may_move && random_.Chance(0.4)) ? near : far).push_back(name);
    }
    if (near.size() * far.size() > kMostPairs) return rules_.push_back(rule);
    for (const std::string& one : near) {
      for (const std::string& other : far) {
        if (rules_.size() + drawer_.max_rules_ >= kMaxRules) return;
        rules_.push_back(Line(rule).SetName("node", one).SetName("to", other));
      }
    }
  }

  const PlanDrawer& drawer_;
  const Terrain& terrain_;
  Random random_;
  std::vector<std::string> all_;
  std::vector<std::string> unspared_;
  std::vector<std::string> declared_;  // And not spared.
  std::optional<Duration> last_at_;
  Duration last_length_{};
  std::vector<Line> rules_;
};

Result<PlanDrawer> PlanDrawer::For(const sim::SearchOptions& options) {
  PlanDrawer drawer;
  drawer.max_rules_ = options.max_rules;
  drawer.fault_time_ = options.fault_time;
  for (const std::string& typed : options.spare) {
    const Result<std::string> name = ParseName(Trim(typed));
    if (!name.ok()) return Failure(Code::kInvalidArgument, "spare: {}", name.status().message());
    drawer.spared_.insert(*name);
  }
  std::set<std::string, std::less<>> wanted;
  for (const std::string& typed : options.kinds) {
    const Result<std::string> name = ParseName(Trim(typed));
    wanted.insert(name.ok() ? *name : typed);
  }
  std::vector<std::string_view> known{kEveryDeviceKind};
  for (const KindSpec& kind : NodeFaultKinds()) {
    known.push_back(kind.name);
    if (wanted.empty() || wanted.contains(kind.name)) drawer.node_kinds_.push_back(&kind);
  }
  const bool wants_all = wanted.empty() || wanted.contains(kEveryDeviceKind);
  for (const KindSpec& kind : FaultKinds(Dialect::kCluster)) {
    known.push_back(kind.name);
    const Fault fault = FaultOf(Line(kind)).value();
    if (!wanted.contains(kind.name) && (!wants_all || fault == Fault::kCorrupt)) continue;
    // Completion errors have the most forms.
    drawer.device_kinds_.insert(drawer.device_kinds_.end(),
                                fault == Fault::kCompletionError ? 4 : 1, &kind);
  }
  for (const std::string& name : wanted) {
    if (std::ranges::count(known, name) > 0) continue;
    return Failure(Code::kInvalidArgument, "kinds: '{}' is not a kind of fault; did you mean '{}'?",
                   Printable(name, 64), Nearest(name, known));
  }
  return drawer;
}

Status PlanDrawer::Check(const Terrain& terrain) const {
  std::vector<std::string_view> names;
  bool has_target = spared_.empty();
  bool has_node = false;
  for (const auto& [name, is_declared] : terrain.machines) {
    names.push_back(name);
    has_target = has_target || !spared_.contains(name);
    has_node = has_node || (is_declared && !spared_.contains(name));
  }
  for (const std::string& name : spared_) {
    if (terrain.machines.contains(name)) continue;
    return Failure(
        Code::kInvalidArgument, "spare: the test has no machine '{}'; {}", name,
        names.empty() ? "start one" : fmt::format("did you mean '{}'?", Nearest(name, names)));
  }
  if (!has_target) {
    return {Code::kInvalidArgument,
            "spare: it has every machine, so no fault could strike; take one out"};
  }
  if (has_node || !device_kinds_.empty()) return {};
  return {Code::kInvalidArgument,
          "kinds: these strike only a process that Spawn() has declared, and that is not spared; "
          "declare one, or add \"device\""};
}

std::vector<Line> PlanDrawer::Draw(uint64_t seed, const Terrain& terrain) const {
  return Run(*this, seed, terrain).Draw();
}

}  // namespace fenceline::internal
