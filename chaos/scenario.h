// A scenario: a cluster, a workload and faults, as printable data. docs/formats.md describes it.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "chaos/workload.h"
#include "fault/language.h"
#include "soft/sim/profile.h"

namespace fenceline::internal {

// What an older release saved must open in every later one. A change of meaning needs a new
// version, and a migration in ParseScenario().
inline constexpr uint64_t kScenarioVersion = 1;

// Scenarios are on the scale of this, so that a lost peer costs few heartbeats.
inline constexpr Duration kScenarioPeerTimeout = std::chrono::milliseconds(12);

inline constexpr size_t kMostErrandBytes = 6000;

struct Scenario {
  uint64_t seed = 0;
  const TransportSpec* transport = nullptr;
  SimProfile profile;
  uint32_t nodes = 0;
  Line hardware;
  Line setup;  // The transport's.
  std::vector<Line> steps;

  SimHardware Hardware() const;
  // The nodes that no fault strikes.
  std::set<uint64_t> Spared() const;
  std::string ToString() const;
};

Result<Scenario> ParseScenario(std::string_view text);

// The seed decides all, and so also the profile if none is given.
Scenario DrawScenario(uint64_t seed, const TransportSpec& transport,
                      const SimProfile* profile = nullptr);

// Whether the step is a fault of a spared node, or of the path between two. Being slow is none.
bool Harms(const Line& step, const std::set<uint64_t>& spared);

// For draw_scenario.cc.
const KindSpec& StepKind(std::string_view name);

}  // namespace fenceline::internal
