// The third promise in a scenario: errands between its spared nodes must succeed.
#pragma once

#include <map>
#include <set>

#include "chaos/errands.h"
#include "chaos/scenario.h"

namespace fenceline::internal {

class HealthyWork {
 public:
  HealthyWork(Harness& harness, const Scenario& scenario);

  // If not, the scenario is not held to the third promise, nor to the bounds on cost.
  bool spares_any() const { return !spared_.empty(); }
  bool IsSpared(const Node& node) const;

  void Start(Node& node, const Line& step);
  void OnStop(const Node& node);
  void AfterStep();
  // Before the faults end, so that work which only waits for its neighbours shows.
  void Finish();

 private:
  // A node has one agent for each service, so it is a server or the client of one server.
  struct Party {
    std::optional<ErrandServer> server;
    std::optional<ErrandClient> client;
    const Node* serving_node = nullptr;
  };

  ErrandOptions Options() const;
  // Brings the spared nodes to one epoch, once they have been apart for `lag`.
  void FollowEpoch(Duration lag);
  bool WasSuperseded() const;

  Harness& harness_;
  const Scenario& scenario_;
  std::set<uint64_t> spared_;
  std::map<uint32_t, Party> parties_;
  TimePoint apart_since_ = kNever;
  bool was_superseded_ = false;
  uint32_t clients_ = 0;
  uint64_t errands_ = 0;
  size_t unfinished_ = 0;  // Of those that must succeed.
};

}  // namespace fenceline::internal
