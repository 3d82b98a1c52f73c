#include "chaos/harness.h"

#include <algorithm>

#include "simulation/shrink.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;
using Sort = Trace::Sort;

// Real endpoints take milliseconds to open.
constexpr int64_t kRealSlowdown = 25;
constexpr int64_t kCommandsToRecover = 100;

// Those that the cluster does not tell of itself.
std::string Describe(const Line& step) {
  if (step.Is("epoch")) return fmt::format("moves to epoch {}", step.Get("value"));
  if (step.Is("slow-pinning"))
    return "takes " + FormatDuration(step.Time("for")) + " more to pin memory";
  if (step.Is("slow-lookup"))
    return "takes " + FormatDuration(step.Time("for")) + " to look a name up";
  if (step.Is("slow-link")) {
    return fmt::format(
        "sends to node {} at {}", step.Get("to"),
        step.Get("rate") == 0 ? "full speed" : FormatSize(step.Get("rate")) + " a second");
  }
  return "gets the rule: " + Line(step).Unset("node").ToString();
}

}  // namespace

// The application of a node, from its start to its end.
class Harness::Life {
 public:
  Life(Harness& harness, Node& node, sim::Process& process) : harness_(harness), node_(node) {
    node.engine = std::move(process.engine());
    (void)node.engine.AdvanceEpoch(node.epoch);
    const Result<std::string> address = node.engine.Listen(node.address);
    // On a real machine another socket may have taken the port. Then the node stays dead.
    has_started_ = node.alive = address.ok();
    if (!has_started_) return;
    node.address = *address;
    node.paused = false;
    node.busy_until = {};
    harness.workload_->OnStart(node);
  }
  Life(const Life&) = delete;
  Life& operator=(const Life&) = delete;

  ~Life() {
    node_.alive = false;
    if (has_started_) {
      harness_.workload_->OnStop(node_);
      harness_.healthy_work_.OnStop(node_);
    }
    node_.engine.Close();
    if (!Access::loop(node_.engine)->core().fenced()) {
      harness_.Violate(node_.machine + " ended with memory that it could not fence");
    }
    node_.engine = {};
  }

 private:
  Harness& harness_;
  Node& node_;
  bool has_started_ = false;
};

Harness::Harness(const Scenario& scenario, const RunOptions& options)
    : scenario_(scenario),
      cluster_(Simulation::NewCluster(
          {.seed = scenario.seed,
           .profile = scenario.profile,
           .open_real = options.open_real,
           .hardware = scenario.Hardware(),
           .text = options.keep_text ? Trace::Text::kKept : Trace::Text::kNone,
           .wrap =
               [this](const SimMachine& machine, Parts& parts, const Decorators& decorators) {
                 Watch(nodes_[machine.number - 1], parts, decorators);
               }})),
      simulation_(Simulation::Of(cluster_)),
      nodes_(scenario.nodes),
      workload_(scenario.transport->make(*this, scenario.setup)),
      healthy_work_(*this, scenario) {}

Duration Harness::Scaled(Duration time) const {
  return real() ? std::min(time, Duration::max() / kRealSlowdown) * kRealSlowdown : time;
}

Duration Harness::AmpleTimeout() const {
  return Scaled(kScenarioPeerTimeout / 2) +
         scenario_.hardware.Time("command") * kCommandsToRecover / 4;
}

RunResult Harness::Run() && {
  for (uint32_t index = 0; index < nodes_.size(); ++index) {
    Node& node = nodes_[index];
    node.number = index + 1;
    node.machine = fmt::format("node{}", node.number);
    node.address = real() ? "127.0.0.1:0" : node.machine + ":1";
    Declare(node);
  }
  for (const Line& step : scenario_.steps) {
    if (failed()) break;
    Apply(step);
    healthy_work_.AfterStep();
  }
  if (!failed() && healthy_work_.spares_any()) healthy_work_.Finish();
  if (!failed()) CheckRebuildRate();
  if (!failed()) CheckRecovery();
  Note(0, Sort::kStep, 0, {}, [] { return std::string("the scenario is over"); });
  // A crash takes none of the cluster's time, and nothing is left that could go wrong.
  for (Node& node : nodes_) EndProcess(node, true);
  workload_->CheckAtEnd();
  counters_.ForEach([&](const char* name, uint64_t value) {
    if (value > 0) totals_[name] = value;
  });
  if (!failed()) CheckExpectations();
  for (Node& node : nodes_) node.process = {};
  return {.violations = cluster_.violations(),
          .counters = std::move(totals_),
          .trace = std::move(simulation_.trace())};
}

void Harness::Declare(Node& node) {
  const auto start = [this, &node](sim::Process& process) { return Life(*this, node, process); };
  node.process = cluster_
                     .Spawn(node.machine, start,
                            {.peer_timeout = Scaled(kScenarioPeerTimeout),
                             // While a real engine closes, nothing drives its peers.
                             .linger = real() ? 0s : kScenarioPeerTimeout * 2})
                     .value();
}

void Harness::Watch(Node& node, Parts& parts, const Decorators& decorators) {
  auto recorder =
      std::make_unique<Recorder>(std::move(parts.control), [this, &node](const std::string& what) {
        Violate(fmt::format("on {}, {}", node.machine, what));
      });
  // The workloads' memory is sound, and asking the kernel takes four system calls.
  if (!real()) parts.locate = nullptr;
  node.recorder = recorder.get();
  node.injector = decorators.injector;
  parts.control = std::move(recorder);
  decorators.checker->set_post_listener(
      [this, &node](const Work& work) { workload_->OnPost(node, work); });
}

void Harness::EndProcess(Node& node, bool crash) {
  if (!node.process.up()) return;
  const std::shared_ptr<Loop> loop = Access::loop(node.engine);
  const auto count = [&] {
    counters_ += loop->core().counters();
    node.injector->AddCounters(totals_);
  };
  node.alive = false;
  if (crash) count();
  crash ? node.process.Crash() : node.process.Stop();
  if (!crash) count();
}

void Harness::Apply(const Line& step) {
  if (step.Is("wait")) cluster_.RunFor(Scaled(step.Time("for")));
  if (step.Is("wait") || step.Is("expect") || step.Is("spare")) return;
  Node& node = nodes_[step.Get("node") - 1];
  const std::vector<KindSpec>& own = scenario_.transport->steps;
  const bool runs = node.alive && !node.paused && driver().now() >= node.busy_until;
  if (step.Is("errand") && runs) return healthy_work_.Start(node, step);
  if (step.Is("errand")) {
    Note(node.number, Sort::kStep, 0, {},
         [] { return std::string("is not running, and skips an errand"); });
  } else if (std::ranges::any_of(own,
                                 [&](const KindSpec& kind) { return &kind == &step.kind(); })) {
    if (runs) workload_->Apply(node, step);
  } else if (step.Is("cut") || step.Is("mend") || step.Is("slow-link")) {
    ApplyToPath(node, step);
  } else if (node.alive || step.Is("restart")) {
    ApplyToProcess(node, step);
  }
}

void Harness::ApplyToPath(Node& node, const Line& step) {
  const Node& other = nodes_[step.Get("to") - 1];
  cuts_.emplace(node.number, other.number);
  if (step.Is("cut")) return cluster_.Cut(node.machine, other.machine);
  if (step.Is("mend")) return cluster_.Mend(node.machine, other.machine);
  Note(node.number, Sort::kStep, 0, {}, [&] { return Describe(step); });
  // Slower still, a fragment alone would outlast every scenario.
  const uint64_t rate = step.Get("rate") == 0 ? 0 : std::max<uint64_t>(step.Get("rate"), 1000);
  driver().Throttle(node.machine, other.machine, static_cast<double>(rate));
}

void Harness::ApplyToProcess(Node& node, const Line& step) {
  if (step.Is("pause") || step.Is("resume")) {
    node.paused = step.Is("pause");
    return void(node.paused ? cluster_.Pause(node.engine) : cluster_.Resume(node.engine));
  }
  if (step.Is("busy")) {
    node.busy_until = Later(driver().now(), Scaled(step.Time("for")));
    return void(cluster_.KeepBusy(node.engine, Scaled(step.Time("for"))));
  }
  if (step.Is("crash") || step.Is("stop") || step.Is("restart")) {
    EndProcess(node, !step.Is("stop"));
    if (step.Is("restart")) node.process.Restart();
    return;
  }
  Note(node.number, Sort::kStep, 0, {}, [&] { return Describe(step); });
  if (step.Is("slow-pinning")) {
    driver().SetPinningTime(node.engine, step.Time("for"));
  } else if (step.Is("slow-lookup")) {
    driver().SetLookupTime(node.engine, step.Time("for"));
  } else if (step.Is("epoch")) {
    node.epoch = std::max(node.epoch, step.Get("value"));
    (void)node.engine.AdvanceEpoch(node.epoch);
  } else {
    Line rule = step;
    for (const char* key : {"at", "for"}) {
      if (rule.Has(key)) rule.Set(key, Scaled(rule.Time(key)));
    }
    driver().Inject(node.engine, rule);
  }
}

// The dead stay dead, and a path to one stays cut, so that some of them never even reset a
// connection.
void Harness::Heal() {
  Note(0, Sort::kStep, 0, {},
       [] { return std::string("the faults end, and the living nodes are healed"); });
  driver().EndFaults();
  for (const auto& [from, to] : cuts_) {
    driver().Throttle(nodes_[from - 1].machine, nodes_[to - 1].machine, 0);
    if (nodes_[from - 1].alive && nodes_[to - 1].alive) {
      driver().Mend(nodes_[from - 1].machine, nodes_[to - 1].machine);
    }
  }
  const uint64_t epoch = std::ranges::max_element(nodes_, {}, &Node::epoch)->epoch;
  for (Node& node : nodes_) {
    node.paused = false;
    node.busy_until = {};
    node.epoch = epoch;
    if (node.alive) (void)node.engine.AdvanceEpoch(epoch);
  }
}

void Harness::CheckRecovery() {
  Heal();
  for (const Node& node : nodes_) healthy_work_.OnStop(node);
  // A fault that has struck runs its course.
  Duration limit = real() ? 60s : kScenarioPeerTimeout * 20;
  for (const Line& step : scenario_.steps) {
    for (const char* key : {"for", "timeout"}) {
      if (step.Has(key) && !step.Is("wait")) {
        limit = std::max<Duration>(limit, std::min<Duration>(step.Time(key), 30s) * 2);
      }
    }
  }
  // What has begun on a slow link goes on at that rate.
  if (std::ranges::any_of(scenario_.steps, [](const Line& step) { return step.Is("slow-link"); })) {
    limit += 2s;
  }
  // Each lane that ends or opens waits for several commands in turn.
  limit += scenario_.hardware.Time("command") * kCommandsToRecover;
  const auto too_slow = [&](std::string_view what) {
    if (!failed()) Violate(fmt::format("{} after healing, {}", FormatDuration(limit), what));
  };
  if (!workload_->FinishWork(limit)) {
    too_slow("work was still unanswered, or its memory not released");
  }
  // Stale news may still break a lane after the healing, so it takes as many tries as it needs.
  for (const TimePoint give_up = Later(driver().now(), limit);
       !failed() && !workload_->UseEverything(limit);) {
    if (driver().now() > give_up) too_slow("the living nodes could not use all their slots");
    cluster_.RunFor(Scaled(kScenarioPeerTimeout / 24));
  }
  if (!failed()) CheckIdleWakeUps();
  if (failed()) return;

  std::vector<const Checker*> checkers;
  for (Node& node : nodes_) {
    if (!node.alive) continue;
    workload_->Disconnect(node);
    checkers.push_back(driver().DecoratorsOf(node.engine).checker);
  }
  const auto is_idle = [](Node& node) {
    if (!node.alive) return true;
    const Core& core = Access::loop(node.engine)->core();
    const Counters& counters = core.counters();
    return core.known_peers() + counters.lanes_open + counters.peers_connected +
               counters.registered_bytes + counters.quarantined_bytes ==
           0;
  };
  const auto all_returned = [&] {
    return std::ranges::all_of(
               checkers, [](const Checker* checker) { return checker->live_resources() == 0; }) &&
           std::ranges::all_of(nodes_, is_idle);
  };
  if (!cluster_.RunUntil(all_returned, limit)) {
    too_slow("lanes, peers or device resources had not been returned");
  }
}

void Harness::CheckExpectations() {
  for (const Line& step : scenario_.steps) {
    if (!step.Is("expect")) continue;
    const uint64_t value = totals_[std::string(step.Word("counter"))];
    if (value < step.Get("min") || value > step.Get("max")) {
      Violate(fmt::format("'{}' did not hold: the counter is {}", step.ToString(), value));
    }
  }
}

RunResult RunScenario(const Scenario& scenario, const RunOptions& options) {
  return Harness(scenario, options).Run();
}

Scenario ShrinkScenario(Scenario scenario) {
  Scenario tried = scenario;
  scenario.steps = Shrink(scenario.steps, [&](const std::vector<Line>& steps) {
    tried.steps = steps;
    return !RunScenario(tried).violations.empty();
  });
  return scenario;
}

}  // namespace fenceline::internal
