#include "chaos/healthy_work.h"

#include <algorithm>

#include "chaos/harness.h"
#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

// Apart from the workload's spans.
constexpr uint64_t kFirstSpan = uint64_t{1} << 40;

}  // namespace

HealthyWork::HealthyWork(Harness& harness, const Scenario& scenario)
    : harness_(harness), scenario_(scenario), spared_(scenario.Spared()) {}

bool HealthyWork::IsSpared(const Node& node) const { return spared_.contains(node.number); }

ErrandOptions HealthyWork::Options() const {
  // Enough for all that may slow it down, one after the other.
  Duration timeout = harness_.AmpleTimeout() * 100;
  for (const Line& step : scenario_.steps) {
    if (step.Has("for")) timeout += harness_.Scaled(step.Time("for")) * 20;
  }
  return {.most_bytes = kMostErrandBytes,
          .timeout = timeout,
          // Longer than a lane may take to retire.
          .slow_time = harness_.Scaled(kScenarioPeerTimeout / 2),
          .doomed_time = harness_.Scaled(kScenarioPeerTimeout / 200),
          .on_violation = [this](const std::string& what) { harness_.Violate(what); }};
}

void HealthyWork::Start(Node& node, const Line& step) {
  Node& to = harness_.nodes()[step.Get("to") - 1];
  Party& near = parties_[node.number];
  Party& far = parties_[to.number];
  if (&to == &node || !IsSpared(to) || near.server || far.client ||
      (near.client && near.serving_node != &to)) {
    return;
  }
  Errand errand{.kind = static_cast<Errand::Kind>(step.Get("with")),
                .bytes = step.Get("size"),
                .other_way = step.Word("other-way") == "yes",
                .slow = step.Word("slow") == "yes",
                .doomed = step.Word("doomed") == "yes"};
  // The workload has the engine's one token agent.
  if (errand.kind == Errand::Kind::kToken && scenario_.transport == &TokenTransport()) {
    errand.kind = Errand::Kind::kBatch;
  }
  const bool must_succeed = IsSpared(node) && !errand.doomed;
  const uint64_t number = ++errands_;
  harness_.Note(node.number, Trace::Sort::kBegin, kFirstSpan + number, {errand.bytes}, [&] {
    return fmt::format("starts errand {}, a {} of {} bytes to node {}{}", number, step.Word("with"),
                       errand.bytes, to.number, must_succeed ? ", which must succeed" : "");
  });
  if (!far.server) far.server.emplace(to.engine, Options());
  if (!near.client) {
    ErrandOptions options = Options();
    // Only streams survive the fault that corrupts a read.
    if (!IsSpared(node)) options.on_violation = [](const std::string& /*what*/) {};
    near.client.emplace(node.engine, to.address, ++clients_ << 17, std::move(options));
  }
  near.serving_node = &to;
  if (const Status status = far.server->Serve(errand.kind); !status.ok()) {
    return harness_.Violate("a spared node could not serve: " + status.message());
  }
  if (must_succeed) ++unfinished_;
  near.client->Start(errand, [this, &node, number, must_succeed](const Status& status) {
    harness_.Note(node.number, Trace::Sort::kEnd, kFirstSpan + number,
                  {static_cast<uint64_t>(status.code())}, [&] {
                    return fmt::format("errand {} {}{}", number,
                                       status.ok() ? "succeeds" : "fails: ", status.message());
                  });
    if (!must_succeed) return;
    --unfinished_;
    ++harness_.counter("healthy_errands");
    if (status.ok() || WasSuperseded()) return;
    harness_.Violate(
        fmt::format("errand {} failed between healthy nodes: {}", number, status.message()));
  });
}

void HealthyWork::OnStop(const Node& node) { parties_.extract(node.number); }

void HealthyWork::FollowEpoch(Duration lag) {
  was_superseded_ = WasSuperseded();
  uint64_t oldest = UINT64_MAX;
  uint64_t newest = 0;
  for (const uint64_t number : spared_) {
    oldest = std::min(oldest, harness_.nodes()[number - 1].epoch);
    newest = std::max(newest, harness_.nodes()[number - 1].epoch);
  }
  const TimePoint now = harness_.driver().now();
  apart_since_ = oldest >= newest ? kNever : std::min(apart_since_, now);
  if (now < Later(apart_since_, lag)) return;
  for (Node& node : harness_.nodes()) {
    if (IsSpared(node)) (void)node.engine.AdvanceEpoch(node.epoch = newest);
  }
  apart_since_ = kNever;
}

// Work waits ten peer timeouts for a peer to follow. One step can outlast that, if a handler
// registers slowly.
bool HealthyWork::WasSuperseded() const {
  return was_superseded_ ||
         harness_.driver().now() >= Later(apart_since_, harness_.Scaled(kScenarioPeerTimeout * 9));
}

void HealthyWork::AfterStep() { FollowEpoch(harness_.Scaled(kScenarioPeerTimeout * 2)); }

void HealthyWork::Finish() {
  FollowEpoch({});
  const auto done = [&] { return unfinished_ == 0 || harness_.failed(); };
  if (!harness_.cluster().RunUntil(done, Options().timeout * 3)) {
    harness_.Violate("an errand between healthy nodes was never answered");
  }
}

}  // namespace fenceline::internal
