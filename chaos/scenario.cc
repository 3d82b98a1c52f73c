#include "chaos/scenario.h"

#include <algorithm>
#include <array>

#include "chaos/errands.h"
#include "fault/injector.h"
#include "fault/plan.h"
#include "transport/base/errors.h"
#include "transport/core/counters.h"
#include "transport/core/frames.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;
using Value = KeySpec::Type;

constexpr uint64_t kMaxNodes = 4096;
constexpr size_t kMaxSteps = 100'000;
// Heartbeats make virtual time cost real time.
constexpr Duration kLongestScenario = 60s;

KeySpec TimeKey(std::string_view name, Duration fallback, Duration min, Duration max) {
  const auto count = [](Duration time) { return static_cast<uint64_t>(time.count()); };
  return {.name = name,
          .type = Value::kTime,
          .fallback = count(fallback),
          .min = count(min),
          .max = count(max)};
}

struct ScenarioKinds {
  ScenarioKinds() {
    for (const TransportSpec* transport : Transports()) transports.push_back(transport->name);
    for (const SimProfile& profile : SimProfiles()) profiles.push_back(profile.name);
    for (size_t fault = 0; fault < kFaultKinds; ++fault) {
      fault_counters[fault] = CounterName(static_cast<Fault>(fault));
    }
    counters.assign(fault_counters.begin(), fault_counters.end());
    counters.emplace_back("healthy_errands");
    Counters().ForEach([&](const char* name, uint64_t /*value*/) { counters.emplace_back(name); });

    const auto limit = [](std::string_view name, uint64_t fallback, Value type = Value::kCount,
                          uint64_t min = 1) {
      return KeySpec{.name = name, .type = type, .fallback = fallback, .min = min};
    };
    kinds = {
        {"scenario", {{.name = "version"}}},
        {"cluster",
         {{.name = "transport", .type = Value::kWord, .words = transports},
          {.name = "profile", .type = Value::kWord, .words = profiles},
          {.name = "nodes", .fallback = 3, .min = 1, .max = kMaxNodes}}},
        {"hardware",
         {TimeKey("latency", 2us, 100ns, 50us), TimeKey("retry", 2ms, 1us, 1s),
          limit("mtu", 1024, Value::kSize, kMinSendBytes), limit("queue-depth", 16),
          limit("completions", 64), limit("receives", 16), limit("endpoints", 65536),
          KeySpec{.name = "transfer",
                  .type = Value::kSize,
                  .fallback = uint64_t{1} << 30,
                  .min = kMinSendBytes,
                  .max = uint64_t{1} << 30},
          limit("region", UINT64_MAX, Value::kSize, kMinSendBytes),
          limit("pinned", UINT64_MAX, Value::kSize),
          KeySpec{.name = "rails", .fallback = 1, .min = 1, .max = kMaxRails},
          KeySpec{.name = "reads", .type = Value::kWord, .fallback = 1, .words = kNoOrYes},
          // Longer than any run, so that only a flush or a fence shows a write.
          TimeKey("write-delay", 1h, 0s, 1h), TimeKey("command", 0s, 0s, 100ms),
          TimeKey("pinning", 0s, 0s, 10s),
          KeySpec{.name = "emulated", .type = Value::kWord, .words = kNoOrYes}}},
        {"wait", {TimeKey("for", 200us, 0s, kLongestScenario)}},
        {"pause", {kNodeKey}},
        {"resume", {kNodeKey}},
        {"crash", {kNodeKey}},
        {"stop", {kNodeKey}},
        {"restart", {kNodeKey}},
        {"cut", {kNodeKey, kToKey}},
        {"mend", {kNodeKey, kToKey}},
        {"epoch", {kNodeKey, {.name = "value", .fallback = 2, .min = 1}}},
        {"busy", {kNodeKey, TimeKey("for", 15ms, 0s, kLongestScenario / 2)}},
        {"slow-link",
         {kNodeKey, kToKey, {.name = "rate", .type = Value::kSize, .fallback = 1 << 20}}},
        {"slow-pinning", {kNodeKey, TimeKey("for", 15ms, 0s, 1s)}},
        {"slow-lookup", {kNodeKey, TimeKey("for", 15ms, 0s, 1s)}},
        {"spare", {kNodeKey}},
        {"errand",
         {kNodeKey,
          kToKey,
          {.name = "with", .type = Value::kWord, .words = Errand::kNames},
          {.name = "size", .type = Value::kSize, .fallback = 64, .min = 1, .max = kMostErrandBytes},
          {.name = "other-way", .type = Value::kWord, .words = kNoOrYes},
          {.name = "slow", .type = Value::kWord, .words = kNoOrYes},
          {.name = "doomed", .type = Value::kWord, .words = kNoOrYes}}},
        {"expect",
         {{.name = "counter", .type = Value::kWord, .words = counters},
          {.name = "min"},
          {.name = "max", .fallback = UINT64_MAX}}},
    };
  }

  std::vector<std::string_view> transports;
  std::vector<std::string_view> profiles;
  std::array<std::string, kFaultKinds> fault_counters;
  std::vector<std::string_view> counters;
  std::vector<KindSpec> kinds;
};

const ScenarioKinds& CommonKinds() {
  static const ScenarioKinds all;
  return all;
}

std::vector<const KindSpec*> AllKinds() {
  std::vector<const KindSpec*> all{&SeedKind()};
  const auto add = [&](std::span<const KindSpec> kinds) {
    for (const KindSpec& kind : kinds) all.push_back(&kind);
  };
  add(CommonKinds().kinds);
  add(FaultKinds(Dialect::kScenario));
  for (const TransportSpec* transport : Transports()) {
    add({&transport->setup, 1});
    add(transport->steps);
  }
  return all;
}

// Before the rest is read, so that a newer file is refused for its version and not for a new word.
Status CheckVersion(std::string_view text) {
  const std::array<const KindSpec*, 1> only{&StepKind("scenario")};
  const Result<std::vector<Line>> first = ParseLines(text, only, 1);
  if (!first.ok() || first->empty() || !first->front().Has("version")) {
    return Failure(Code::kInvalidArgument,
                   "{}a scenario starts with the line 'scenario version={}'",
                   first.ok() ? "" : first.status().message() + " In any case, ", kScenarioVersion);
  }
  const uint64_t version = first->front().Get("version");
  if (version == kScenarioVersion) return {};
  return first->front().Error(fmt::format(
      "this release reads version {}, and the scenario has version {}; use a newer release",
      kScenarioVersion, version));
}

Status CheckSteps(const Scenario& scenario) {
  const auto check = [&](const Line& line) {
    const auto own = scenario.transport->check;
    return own != nullptr ? own(line, scenario.nodes, scenario.setup) : Status();
  };
  const std::set<uint64_t> spared = scenario.Spared();
  Duration length{};
  for (const Line& step : scenario.steps) {
    for (const char* key : {"node", "to"}) {
      if (!step.Has(key) || step.Get(key) <= scenario.nodes) continue;
      return step.Error(fmt::format("{}={} is not in the cluster; give 1 to {}", key, step.Get(key),
                                    scenario.nodes));
    }
    const auto is_steps_kind = [&](const KindSpec& kind) { return &kind == &step.kind(); };
    if (!FaultOf(step) && std::ranges::none_of(CommonKinds().kinds, is_steps_kind) &&
        std::ranges::none_of(scenario.transport->steps, is_steps_kind)) {
      return step.Error(
          fmt::format("{} is not a step of {}; name its transport in the cluster line",
                      step.kind().name, scenario.transport->name));
    }
    if (Harms(step, spared)) {
      return step.Error(
          fmt::format("node {} is spared; remove this step, or its 'spare'", step.Get("node")));
    }
    if (step.Is("errand") && step.Get("to") == step.Get("node")) {
      return step.Error("an errand goes to another node; give node=N and to=M");
    }
    if (step.Is("errand") && !spared.contains(step.Get("to"))) {
      return step.Error(fmt::format("an errand goes to a node that is spared; add 'spare node={}'",
                                    step.Get("to")));
    }
    if (step.Is("expect") && (!step.Has("counter") || (!step.Has("min") && !step.Has("max")))) {
      return step.Error("expect needs counter=NAME, and min=N or max=N");
    }
    if (FaultOf(step) && step.Has("for") && step.Time("for") > kLongestScenario / 2) {
      return step.Error("a fault lasts at most 30s here; give less");
    }
    if (step.Is("wait")) length += step.Time("for");
    if (length > kLongestScenario) {
      return step.Error(
          "the waits add up to more than 60s; peers time out after 12ms here, so use shorter ones");
    }
    Status status = FaultOf(step) ? CheckRule(step) : check(step);
    if (!status.ok()) return status;
  }
  return check(scenario.setup);
}

}  // namespace

std::span<const TransportSpec* const> Transports() {
  static const std::array transports{&RpcTransport(),       &TransferTransport(),
                                     &MessagingTransport(), &StreamTransport(),
                                     &TokenTransport(),     &PubSubTransport()};
  return transports;
}

const KindSpec& StepKind(std::string_view name) {
  const auto found = std::ranges::find(CommonKinds().kinds, name, &KindSpec::name);
  FL_CHECK(found != CommonKinds().kinds.end());
  return *found;
}

SimHardware Scenario::Hardware() const {
  return {.latency = hardware.Time("latency"),
          .mtu_bytes = hardware.Get("mtu"),
          .retry_time = hardware.Time("retry"),
          .queue_depth = hardware.Get("queue-depth"),
          .completion_entries = hardware.Get("completions"),
          .receive_buffers = hardware.Get("receives"),
          .max_endpoints = hardware.Get("endpoints"),
          .max_transfer_bytes = hardware.Get("transfer"),
          .max_region_bytes = hardware.Get("region"),
          .max_pinned_bytes = hardware.Get("pinned"),
          .can_read = hardware.Word("reads") == "yes",
          .rails = hardware.Get("rails"),
          .write_delay = hardware.Time("write-delay"),
          .command_time = hardware.Time("command"),
          .pin_time_per_gigabyte = hardware.Time("pinning"),
          .emulates_writes = hardware.Word("emulated") == "yes"};
}

std::set<uint64_t> Scenario::Spared() const {
  std::set<uint64_t> spared;
  for (const Line& step : steps) {
    if (step.Is("spare")) spared.insert(step.Get("node"));
  }
  return spared;
}

bool Harms(const Line& step, const std::set<uint64_t>& spared) {
  if (step.Is("cut")) return spared.contains(step.Get("node")) && spared.contains(step.Get("to"));
  const bool is_fault = FaultOf(step) || step.Is("pause") || step.Is("crash") || step.Is("stop") ||
                        step.Is("restart");
  return is_fault && spared.contains(step.Get("node"));
}

std::string Scenario::ToString() const {
  return fmt::format(
      "scenario version={}\nseed {}\ncluster transport={} profile={} nodes={}\n{}\n{}\n\n{}",
      kScenarioVersion, seed, transport->name, profile.name, nodes, hardware.ToString(),
      setup.ToString(), internal::ToString(steps));
}

Result<Scenario> ParseScenario(std::string_view text) {
  if (Status status = CheckVersion(text); !status.ok()) return status;
  Result<std::vector<Line>> lines = ParseLines(text, AllKinds(), kMaxSteps + 1);
  if (!lines.ok()) return lines.status();
  if (lines->size() > kMaxSteps) {
    return lines->back().Error(fmt::format("a scenario has at most {} lines", kMaxSteps));
  }

  Status twice;
  const auto take = [&](const KindSpec& kind) {
    Line taken(kind);
    std::erase_if(*lines, [&](const Line& line) {
      if (&line.kind() != &kind) return false;
      if (std::exchange(taken, line).number() != 0) {
        twice = line.Error(fmt::format("{} is given twice; keep one", kind.name));
      }
      return true;
    });
    return taken;
  };
  take(StepKind("scenario"));
  const Line cluster = take(StepKind("cluster"));
  const TransportSpec* transport = Transports()[cluster.Get("transport")];
  Scenario scenario{.seed = take(SeedKind()).Get(""),
                    .transport = transport,
                    .profile = SimProfiles()[cluster.Get("profile")],
                    .nodes = static_cast<uint32_t>(cluster.Get("nodes")),
                    .hardware = take(StepKind("hardware")),
                    .setup = take(transport->setup),
                    .steps = std::move(*lines)};
  if (!twice.ok()) return twice;
  if (Status status = CheckSteps(scenario); !status.ok()) return status;
  return scenario;
}

}  // namespace fenceline::internal
