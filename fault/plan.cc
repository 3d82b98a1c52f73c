#include "fault/plan.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>

#include "transport/base/check.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"
#include "transport/device.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;
using KeyType = KeySpec::Type;

// In the order of WorkError, from kFlushed.
constexpr auto kStatuses = std::to_array<std::string_view>(
    {"flushed", "retry-exceeded", "receiver-not-ready", "remote-access", "local-protection",
     "length", "unreachable", "other"});
constexpr auto kMoments =
    std::to_array<std::string_view>({"any", "before", "during", "after", "flush"});
constexpr auto kAddresses = std::to_array<std::string_view>({"ipv6", "ipv4"});

constexpr KeySpec kNodeName{.name = "node", .type = KeyType::kName};

KeySpec For(Duration fallback) {
  return {.name = "for",
          .type = KeyType::kTime,
          .fallback = static_cast<uint64_t>(fallback.count()),
          .min = 1};
}

std::vector<KindSpec> MakeKinds(Dialect dialect) {
  const KeySpec peer{.name = "peer"};
  const KeySpec rail{.name = "rail", .max = kMaxRails};
  const KeySpec status{.name = "status", .type = KeyType::kWord, .fallback = 1, .words = kStatuses};
  const KeySpec when{.name = "when", .type = KeyType::kWord, .words = kMoments};
  std::vector<KindSpec> kinds{
      {"completion-error", {status, when, peer}},
      {"lost-ack", {For(1ms), peer}},
      {"delay", {For(1ms), peer}},
      {"reorder", {For(100us), peer}},
      {"duplicate", {For(10us), peer}},
      {"partial-post", {peer}},
      {"try-again", {For(Duration::max()), peer}},
      {"corrupt", {peer}},
      {"av-remove", {For(1ms), peer}},
      {"peer-rebuild", {peer}},
      {"link-down", {peer}},
      {"port-down", {For(10ms)}},
      {"registration-error", {}},
      {"resource-error", {}},
      {"control-drop", {}},
      {"control-delay", {For(10ms)}},
      {"control-duplicate", {For(10ms)}},
      {"control-reorder", {For(10ms)}},
  };
  FL_CHECK(kinds.size() == kFaultKinds);
  if (dialect == Dialect::kNic) {
    const KeySpec address{.name = "address", .type = KeyType::kWord, .words = kAddresses};
    kinds.insert(kinds.end(), {{"deregistration-error", {For(1ms)}},
                               {"connect-reject", {rail}},
                               {"connect-lost", {For(1s), rail}},
                               {"disconnect", {peer, rail}},
                               {"gid-add", {address, rail}},
                               {"gid-move", {For(1ms), rail}},
                               {"device-fatal", {For(100ms), rail}}});
  }
  for (KindSpec& kind : kinds) {
    if (&kind <= &kinds[static_cast<size_t>(Fault::kPortDown)]) {
      kind.keys.push_back(rail);
    }
    kind.keys.insert(kind.keys.begin(), {{.name = "at", .type = KeyType::kTime},
                                         {.name = "after"},
                                         {.name = "every", .min = 1},
                                         {.name = "rate", .type = KeyType::kProbability}});
    if (dialect == Dialect::kScenario) {
      kind.keys.insert(kind.keys.begin(), {.name = "node", .fallback = 1, .min = 1});
    } else if (dialect == Dialect::kCluster) {
      kind.keys.insert(kind.keys.begin(), kNodeName);
    }
  }
  return kinds;
}

template <typename Kind>
std::optional<Kind> IndexIn(std::span<const KindSpec> kinds, const Line& line) {
  const KindSpec* kind = &line.kind();
  if (std::less()(kind, kinds.data()) || std::less()(&kinds.back(), kind)) return std::nullopt;
  return static_cast<Kind>(kind - kinds.data());
}

Status CheckNodeRule(const Line& rule, NodeFault fault) {
  if (!rule.Has("node") || (fault == NodeFault::kCut && !rule.Has("to"))) {
    return rule.Error(fmt::format("{} needs node=NAME{}", rule.kind().name,
                                  fault == NodeFault::kCut ? " and to=NAME" : ""));
  }
  if (rule.Name("node") != rule.Name("to")) return {};
  return rule.Error("node and to are the same; name two machines");
}

// Towards zero, to ever more digits.
std::vector<uint64_t> RounderNumbers(uint64_t number) {
  std::vector<uint64_t> rounder;
  for (uint64_t unit = 1'000'000'000'000'000'000; unit > 1; unit /= 10) {
    const uint64_t rounded = number / unit * unit;
    if (rounded > 0 && rounded < number) rounder.push_back(rounded);
  }
  return rounder;
}

}  // namespace

std::span<const KindSpec> FaultKinds(Dialect dialect) {
  // Never destroyed: lines point to them, and an engine may close during exit.
  static const auto* const kinds =
      new std::array{MakeKinds(Dialect::kPlan), MakeKinds(Dialect::kScenario),
                     MakeKinds(Dialect::kNic), MakeKinds(Dialect::kCluster)};
  return kinds->at(static_cast<size_t>(dialect));
}

std::span<const KindSpec> NodeFaultKinds() {
  static const auto* const kinds = [] {
    const KeySpec at{.name = "at", .type = KeyType::kTime};
    const KeySpec to{.name = "to", .type = KeyType::kName};
    return new std::vector<KindSpec>{
        {"crash", {kNodeName, at, For(10ms)}},   {"pause", {kNodeName, at, For(10ms)}},
        {"busy", {kNodeName, at, For(10ms)}},    {"partition", {kNodeName, to, at, For(10ms)}},
        {"cut", {kNodeName, to, at, For(10ms)}}, {"epoch", {kNodeName, at, For(1ms)}}};
  }();
  return *kinds;
}

const KindSpec& SeedKind() {
  static const KindSpec kind{"seed", {{.name = ""}}};
  return kind;
}

// Not by its name, because scenarios have a step of their own that is called "disconnect".
std::optional<Fault> FaultOf(const Line& line) {
  using enum Dialect;
  for (const Dialect dialect : {kScenario, kNic, kPlan, kCluster}) {
    if (const auto fault = IndexIn<Fault>(FaultKinds(dialect), line)) return fault;
  }
  return std::nullopt;
}

std::optional<NodeFault> NodeFaultOf(const Line& line) {
  return IndexIn<NodeFault>(NodeFaultKinds(), line);
}

Status CheckRule(const Line& rule) {
  if (const std::optional<NodeFault> fault = NodeFaultOf(rule)) return CheckNodeRule(rule, *fault);
  if (rule.Has("every") && rule.Has("rate")) {
    return rule.Error("every and rate are both given; keep one");
  }
  if (rule.Has("at") || rule.Has("after") || rule.Has("every") || rule.Has("rate")) return {};
  return rule.Error(
      fmt::format("{} has no trigger; add at=TIME, after=N, every=N or rate=P", rule.kind().name));
}

std::string Plan::ToString() const {
  return fmt::format("seed {}\n{}", seed, internal::ToString(rules));
}

// It has those of the other dialects too, so that a refusal can say where they belong.
std::vector<const KindSpec*> PlanVocabulary(Dialect dialect) {
  std::vector<const KindSpec*> vocabulary{&SeedKind()};
  for (const auto kinds : {FaultKinds(dialect == Dialect::kCluster ? dialect : Dialect::kPlan),
                           FaultKinds(Dialect::kNic).subspan(kFaultKinds), NodeFaultKinds()}) {
    for (const KindSpec& kind : kinds) vocabulary.push_back(&kind);
  }
  return vocabulary;
}

Result<Plan> ParsePlan(std::string_view text, Dialect dialect) {
  const Result<std::vector<Line>> lines = ParseLines(text, PlanVocabulary(dialect), kMaxRules + 2);
  return lines.ok() ? MakePlan(*lines, dialect) : lines.status();
}

Result<Plan> MakePlan(std::span<const Line> lines, Dialect dialect) {
  Plan plan;
  bool has_seed = false;
  for (const Line& line : lines) {
    if (line.Is("seed")) {
      if (std::exchange(has_seed, true)) return line.Error("the seed is given twice; keep one");
      plan.seed = line.Get("");
      continue;
    }
    if (FaultOf(line) >= Fault::kDeregistrationError && dialect != Dialect::kNic) {
      return line.Error(fmt::format(
          "only a virtual NIC has {}; give it to `fenceline exec --faults`", line.kind().name));
    }
    if (NodeFaultOf(line) && dialect != Dialect::kCluster) {
      return line.Error(fmt::format(
          "{} strikes a whole node; give it in the plan of a simulated cluster", line.kind().name));
    }
    if (Status status = CheckRule(line); !status.ok()) return status;
    if (plan.rules.size() == kMaxRules) {
      return line.Error(fmt::format("a plan has at most {} rules; use every= or rate=", kMaxRules));
    }
    plan.rules.push_back(line);
  }
  return plan;
}

bool IsPath(const std::string& text_or_path) {
  if (text_or_path.empty()) return false;
  // Every rule has an '='. Without one, a '/' or a '.' can only be meant as a path.
  return access(text_or_path.c_str(), F_OK) == 0 ||
         (text_or_path.find_first_of("=#") == std::string::npos &&
          text_or_path.find_first_of("/.") != std::string::npos);
}

Result<Plan> LoadPlan(const std::string& text_or_path, Dialect dialect) {
  const bool is_path = IsPath(text_or_path);
  const Result<std::string> text = is_path ? ReadFile(text_or_path, kMaxTextBytes) : text_or_path;
  if (!text.ok()) return Failure(Code::kInvalidArgument, "fault plan: {}", text.status().message());
  Result<Plan> plan = ParsePlan(*text, dialect);
  if (plan.ok()) return plan;
  return Failure(Code::kInvalidArgument, "fault plan{}, {}",
                 is_path ? fmt::format(" {}", Printable(text_or_path)) : "",
                 plan.status().message());
}

Line RandomRule(Random& random, Dialect dialect, Duration scale) {
  // Completion errors have the most forms, so they are drawn more often.
  const size_t drawn = random.Chance(0.15) ? 0 : random.Below(kFaultKinds);
  return RandomRule(random,
                    FaultKinds(dialect)[drawn == static_cast<size_t>(Fault::kCorrupt) ? 0 : drawn],
                    scale);
}

Line RandomRule(Random& random, const KindSpec& kind, Duration scale) {
  const auto time = [&] {
    return scale / 50 * static_cast<int64_t>(1 + random.Below(random.Chance(0.2) ? 250 : 25));
  };
  Line rule(kind);
  const Fault fault = *FaultOf(rule);
  switch (random.Below(6)) {
    case 0: rule.Set("at", time()); break;
    case 1: rule.Set("every", 3 + random.Below(20)); break;
    case 2: rule.Set("rate", (1 + random.Below(20)) * (kCertain / 100)); break;
    default: rule.Set("after", random.Below(fault >= Fault::kControlDrop ? 12 : 5));
  }
  if (fault == Fault::kCompletionError) {
    rule.Set("status", random.Below(kStatuses.size()))
        .Set("when", 1 + random.Below(kMoments.size() - 1));
  }
  for (const KeySpec& key : rule.kind().keys) {
    if (key.name == "for" && (fault != Fault::kTryAgain || random.Chance(0.7))) {
      rule.Set("for", time());
    }
    if (key.name == "peer" && random.Chance(0.2)) rule.Set("peer", 1 + random.Below(2));
  }
  return rule;
}

std::vector<Line> PlainerLines(const Line& line) {
  // A scenario has too many of them.
  const bool rounds_times =
      NodeFaultOf(line) || (FaultOf(line) && !IndexIn<Fault>(FaultKinds(Dialect::kScenario), line));
  std::vector<Line> plainer;
  if (FaultOf(line) && (line.Has("every") || line.Has("rate"))) {
    for (const uint64_t after : {0, 1, 2, 3, 5, 8}) {
      plainer.push_back(Line(line).Unset("every").Unset("rate").Set("after", after));
    }
  }
  for (const KeySpec& key : line.kind().keys) {
    if (!line.Has(key.name) || key.name == "node" || key.name == "to") continue;
    const Line without = Line(line).Unset(key.name);
    const bool becomes_endless = key.fallback == static_cast<uint64_t>(Duration::max().count());
    if (!key.name.empty() && !becomes_endless && (!FaultOf(line) || CheckRule(without).ok())) {
      plainer.push_back(without);
    }
    const uint64_t half = line.Get(key.name) / 2;
    // A link at half the rate is no plainer, and at some rate any work fails.
    const bool is_amount =
        (key.type == KeyType::kSize && key.name != "rate") || key.name == "after";
    if (is_amount && line.Get(key.name) > 0 && half >= key.min) {
      plainer.push_back(Line(line).Set(key.name, half));
    }
    if (key.type != KeyType::kTime || !rounds_times) continue;
    for (const uint64_t rounder : RounderNumbers(line.Get(key.name))) {
      if (rounder >= key.min) plainer.push_back(Line(line).Set(key.name, rounder));
    }
  }
  return plainer;
}

}  // namespace fenceline::internal
