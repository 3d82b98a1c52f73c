// Random scenarios. Each draws its own mixture of faults, because a fence that only one long,
// quiet stretch can test is never reached if every scenario has some of everything.
#include <algorithm>
#include <array>
#include <map>

#include "chaos/errands.h"
#include "chaos/scenario.h"
#include "fault/plan.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

template <typename T>
T OneOf(Random& random, std::initializer_list<T> choices) {
  return std::data(choices)[random.Below(choices.size())];
}

class StepGenerator {
 public:
  StepGenerator(Random& random, Scenario& scenario) : random_(random), scenario_(scenario) {
    for (uint64_t& weight : weights_) weight = OneOf<uint64_t>(random, {0, 0, 1, 2, 4});
    weights_[kFault] = OneOf<uint64_t>(random, {0, 3, 6, 12});
    weights_[kDelayedPackets] /= 2;
    weights_[kWork] = 52;
    weights_[kWait] = 30;
    weights_[kSlowness] = OneOf<uint64_t>(random, {0, 0, 1, 2});
    weights_[kErrand] = 9;
    // The first node is the hub of most workloads, so it has the most neighbours.
    server_ = random.Chance(0.5) ? 1 : 2 + random.Below(scenario.nodes - 2);
    client_ = scenario.nodes;
    spared_ = {server_, client_};
    if (random.Chance(0.3)) std::swap(server_, client_);
    for (uint64_t& kind : errand_kinds_) kind = random.Below(Errand::kNames.size());
  }

  void Draw(size_t count) {
    for (const uint64_t node : spared_) Add(On("spare", node));
    if (random_.Chance(0.05)) DrawSlowness(client_);
    // Mostly the lanes get time to open. Otherwise the faults meet the handshakes.
    if (random_.Chance(0.7)) {
      DrawWork(scenario_.nodes);
      Add(Line(StepKind("wait")).Set("for", 300us));
    }
    uint64_t total = 0;
    for (const uint64_t weight : weights_) total += weight;
    while (scenario_.steps.size() < count) {
      if (!undos_.empty() && undos_.begin()->first <= scenario_.steps.size()) {
        Add(undos_.extract(undos_.begin()).mapped());
        continue;
      }
      size_t sort = 0;
      for (uint64_t left = random_.Below(total); left >= weights_[sort]; ++sort) {
        left -= weights_[sort];
      }
      DrawOne(static_cast<Sort>(sort));
    }
  }

 private:
  enum Sort : uint8_t {
    kWork,
    kWait,
    kFault,
    kPause,
    kCrash,
    kCut,
    kEpoch,
    kDelayedPackets,
    kSlowness,
    kErrand,
    kSorts
  };

  void Add(const Line& step) {
    if (!Harms(step, spared_)) scenario_.steps.push_back(step);
  }
  uint64_t AnyTroubledNode() {
    uint64_t node = AnyNode();
    while (spared_.contains(node)) node = AnyNode();
    return node;
  }
  uint64_t AnyNode() { return 1 + random_.Below(scenario_.nodes); }
  static Line On(std::string_view kind, uint64_t node) {
    return Line(StepKind(kind)).Set("node", node);
  }

  // Some faults are never undone, and last until the healing.
  void UndoLater(const Line& step) {
    if (random_.Chance(0.92)) {
      undos_.emplace(scenario_.steps.size() + random_.Below(random_.Chance(0.3) ? 30 : 8), step);
    }
  }

  // Mostly the time of a few packets; now and then that of a drain, or of a lost peer.
  Duration AnyWait() {
    const Duration longest = random_.Chance(0.45)   ? 10us
                             : random_.Chance(0.7)  ? 250us
                             : random_.Chance(0.97) ? 1000us
                                                    : kScenarioPeerTimeout * 5 / 4;
    return 1us * static_cast<int64_t>(1 + random_.Below(longest / 1us));
  }

  void DrawOne(Sort sort) {
    const uint64_t node = sort <= kCrash ? AnyTroubledNode() : AnyNode();
    switch (sort) {
      case kWork:
        Add(scenario_.transport->draw_step(random_, scenario_.nodes, scenario_.setup));
        break;
      case kWait: Add(Line(StepKind("wait")).Set("for", AnyWait())); break;
      case kFault: {
        Line rule = RandomRule(random_, Dialect::kScenario, 1ms).Set("node", node);
        if (FaultOf(rule) <= Fault::kPortDown && scenario_.hardware.Has("rails")) {
          rule.Set("rail", random_.Below(3));
        }
        Add(rule);
        break;
      }
      case kPause:
        Add(On("pause", node));
        UndoLater(On("resume", node));
        break;
      case kCrash:
        Add(On(OneOf<std::string_view>(random_, {"crash", "restart", "restart", "stop"}), node));
        if (!scenario_.steps.back().Is("restart")) UndoLater(On("restart", node));
        break;
      case kCut: {
        const uint64_t other = (node + random_.Below(scenario_.nodes - 1)) % scenario_.nodes + 1;
        Add(On("cut", node).Set("to", other));
        UndoLater(On("mend", node).Set("to", other));
        break;
      }
      case kDelayedPackets: DrawDelayedPackets(); break;
      case kSlowness: DrawSlowness(node); break;
      case kErrand: random_.Chance(0.08) ? DrawErrandInTrouble() : DrawErrand(); break;
      default:
        Add(On("epoch", node).Set("value", ++epoch_));
        for (uint64_t other = 1; other <= scenario_.nodes; ++other) {
          if (other != node) UndoLater(On("epoch", other).Set("value", epoch_));
        }
    }
  }

  // Each may well outlast the peer timeout.
  void DrawSlowness(uint64_t node) {
    const auto time = OneOf<Duration>(random_, {200us, 1ms, 5ms, kScenarioPeerTimeout * 3 / 2});
    const uint64_t other = node == server_ ? client_ : random_.Chance(0.7) ? server_ : AnyNode();
    switch (random_.Below(5)) {
      case 0:
        Add(On("slow-link", node)
                .Set("to", other)
                .Set("rate", OneOf<uint64_t>(random_, {200'000, 2'000'000})));
        UndoLater(On("slow-link", node).Set("to", other).Set("rate", 0));
        break;
      case 1:
        Add(On("slow-pinning", node).Set("for", time));
        undos_.emplace(scenario_.steps.size() + random_.Below(6),
                       On("slow-pinning", node).Set("for", 0));
        break;
      case 2:
        Add(On("slow-lookup", node).Set("for", time));
        // Otherwise the healthy work has to finish with it.
        if (random_.Chance(0.5)) UndoLater(On("slow-lookup", node).Set("for", 0));
        break;
      default: Add(On("busy", node).Set("for", time));
    }
  }

  void DrawErrand() {
    Line errand = On("errand", random_.Chance(0.8) ? client_ : AnyTroubledNode());
    errand.Set("to", server_).Set("with", errand_kinds_[random_.Below(errand_kinds_.size())]);
    if (random_.Chance(0.6)) errand.Set("size", 1 + random_.Below(kMostErrandBytes));
    if (random_.Chance(0.5)) errand.SetWord("other-way", "yes");
    if (random_.Chance(0.15)) errand.SetWord("slow", "yes");
    if (random_.Chance(0.2)) errand.SetWord("doomed", "yes");
    Add(errand);
  }

  // Trouble strikes while an errand is under way on a slow link. At full speed it would rarely hit.
  void DrawErrandInTrouble() {
    const uint64_t from = OneOf(random_, {client_, server_});
    Line link = On("slow-link", from).Set("to", client_ + server_ - from);
    Add(link.Set("rate", 2'000'000));
    DrawErrand();
    DrawWork(2);
    if (random_.Chance(0.7)) DrawOne(kWait);
    DrawOne(OneOf(random_, {kCrash, kCrash, kFault, kEpoch}));
    DrawWork(2);
    UndoLater(link.Set("rate", 0));
  }

  void DrawWork(uint64_t count) {
    for (; count > 0; --count) DrawOne(kWork);
  }

  // Packets are held on one path while their destination changes under them and takes up work with
  // others. Then they arrive. Independent steps would rarely line up like that.
  void DrawDelayedPackets() {
    const uint64_t target = random_.Chance(0.7) && !spared_.contains(1) ? 1 : AnyTroubledNode();
    const uint64_t sender = (target + random_.Below(scenario_.nodes - 1)) % scenario_.nodes + 1;
    Add(On("cut", sender).Set("to", target));
    DrawWork(2 + random_.Below(3));
    Add(Line(StepKind("wait")).Set("for", 10us));
    if (random_.Chance(0.5)) {
      Add(On("restart", target));
    } else {
      const Fault fault = OneOf(random_, {Fault::kLinkDown, Fault::kPeerRebuild, Fault::kPortDown});
      Line rule(FaultKinds(Dialect::kScenario)[static_cast<size_t>(fault)]);
      if (fault == Fault::kPortDown) rule.Set("for", 1us);
      Add(rule.Set("node", target).Set("at", 0));
    }
    DrawWork(2);
    Add(Line(StepKind("wait")).Set("for", OneOf<Duration>(random_, {300us, 1500us})));
    DrawWork(2);
    Add(On("mend", sender).Set("to", target));
    Add(Line(StepKind("wait")).Set("for", 10us));
  }

  Random& random_;
  Scenario& scenario_;
  std::array<uint64_t, kSorts> weights_{};
  std::multimap<size_t, Line> undos_;  // By the step at which each is due.
  uint64_t epoch_ = 1;
  uint64_t server_ = 0;
  uint64_t client_ = 0;
  std::set<uint64_t> spared_;  // Those two.
  std::array<uint64_t, 2> errand_kinds_{};
};

Line DrawHardware(Random& random) {
  Line hardware(StepKind("hardware"));
  if (random.Chance(0.5)) hardware.Set("mtu", OneOf<uint64_t>(random, {256, 512, 4096}));
  if (random.Chance(0.3)) hardware.Set("latency", OneOf<Duration>(random, {500ns, 5us}));
  if (random.Chance(0.5)) hardware.Set("retry", OneOf<Duration>(random, {20us, 200us}));
  if (random.Chance(0.3)) hardware.Set("queue-depth", OneOf<uint64_t>(random, {1, 2, 4}));
  if (random.Chance(0.1)) hardware.Set("completions", 12);
  if (random.Chance(0.2)) hardware.Set("receives", OneOf<uint64_t>(random, {1, 3}));
  if (random.Chance(0.2)) hardware.Set("transfer", 1024);
  if (random.Chance(0.25)) hardware.Set("rails", 2);
  if (random.Chance(0.25)) hardware.SetWord("reads", "no");
  // A write that is out of sight tests the flushes, but hides from a workload that it came late.
  if (random.Chance(0.5)) hardware.Set("write-delay", Duration::zero());
  if (random.Chance(0.5)) {
    hardware.Set("command", OneOf<Duration>(random, {2us, 10us, 40us, 40us, 200us, 2ms}));
    // A scenario's regions are small, so these too come to microseconds or milliseconds.
    if (random.Chance(0.5)) hardware.Set("pinning", OneOf<Duration>(random, {100ms, 2s}));
  }
  if (random.Chance(0.25)) hardware.SetWord("emulated", "yes");
  return hardware;
}

}  // namespace

Scenario DrawScenario(uint64_t seed, const TransportSpec& transport, const SimProfile* profile) {
  Random random(seed);
  const SimProfile& drawn = SimProfiles()[random.Below(SimProfiles().size())];
  const auto nodes = OneOf<uint32_t>(random, {3, 4, 4, 4});
  Scenario scenario{.seed = seed,
                    .transport = &transport,
                    .profile = profile != nullptr ? *profile : drawn,
                    .nodes = nodes,
                    .hardware = DrawHardware(random),
                    .setup = transport.draw_setup(random, nodes),
                    .steps = {}};
  StepGenerator generator(random, scenario);
  generator.Draw(90 + random.Below(41));
  return scenario;
}

}  // namespace fenceline::internal
