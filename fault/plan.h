// Fault plans: which faults exist, and their rules as text. docs/faults.md is the reference.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fault/language.h"
#include "transport/base/random.h"

namespace fenceline::internal {

enum class Fault : uint8_t {
  // These strike one operation.
  kCompletionError,
  kLostAck,
  kDelay,
  kReorder,
  kDuplicate,
  kPartialPost,
  kTryAgain,
  kCorrupt,
  // These strike a link, with an operation or at a time.
  kAvRemove,
  kPeerRebuild,
  kLinkDown,
  kPortDown,
  // These strike a call that creates something.
  kRegistrationError,
  kResourceError,
  // These strike a control frame.
  kControlDrop,
  kControlDelay,
  kControlDuplicate,
  kControlReorder,
  // The rest strike below the device interface, so only a virtual NIC has them.
  kDeregistrationError,
  // These strike its connection manager: two a call, and the third a link.
  kConnectReject,
  kConnectLost,
  kDisconnect,
  // These strike a whole NIC, with an operation or at a time.
  kGidAdd,
  kGidMove,
  kDeviceFatal,
};

// Those that can strike an engine, and those with a virtual NIC's own.
inline constexpr size_t kFaultKinds = static_cast<size_t>(Fault::kControlReorder) + 1;
inline constexpr size_t kNicFaultKinds = static_cast<size_t>(Fault::kDeviceFatal) + 1;
inline constexpr size_t kMaxRules = 10'000;

// What a simulated cluster does to a whole node.
enum class NodeFault : uint8_t { kCrash, kPause, kBusy, kPartition, kCut, kEpoch };

// In the order of Fault. The key "node" is a number in a scenario, and a name in a cluster's plan.
enum class Dialect : uint8_t { kPlan, kScenario, kNic, kCluster };
std::span<const KindSpec> FaultKinds(Dialect dialect);
// In the order of NodeFault. Only a cluster's plan has them.
std::span<const KindSpec> NodeFaultKinds();
const KindSpec& SeedKind();

// What the line injects, if it is a rule.
std::optional<Fault> FaultOf(const Line& line);
std::optional<NodeFault> NodeFaultOf(const Line& line);
Status CheckRule(const Line& rule);

struct Plan {
  uint64_t seed = 0;
  std::vector<Line> rules;

  std::string ToString() const;
};

// The kinds of line that ParsePlan() knows.
std::vector<const KindSpec*> PlanVocabulary(Dialect dialect);
Result<Plan> ParsePlan(std::string_view text, Dialect dialect = Dialect::kPlan);
// The same for lines of that vocabulary.
Result<Plan> MakePlan(std::span<const Line> lines, Dialect dialect);
// Whether it names a file that exists, or can only be meant to.
bool IsPath(const std::string& text_or_path);
// From the file of that name if there is one, and otherwise from the text itself.
Result<Plan> LoadPlan(const std::string& text_or_path, Dialect dialect = Dialect::kPlan);

// Any rule but corrupt, which only streaming survives, with times of about `scale`, that is likely
// to strike within some tens of operations.
Line RandomRule(Random& random, Dialect dialect, Duration scale);
// The same, of one kind.
Line RandomRule(Random& random, const KindSpec& kind, Duration scale);

// Lines that are a little plainer than `line`, for shrinking.
std::vector<Line> PlainerLines(const Line& line);

}  // namespace fenceline::internal
