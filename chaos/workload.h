// How a transport joins the harness: with its steps, its workload and its own invariants.
#pragma once

#include <fenceline/engine.h>

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "fault/language.h"
#include "transport/base/random.h"
#include "transport/device.h"

namespace fenceline::internal {

class Harness;
struct Node;

class Workload {
 public:
  virtual ~Workload() = default;

  // A node's process has started, or is about to end: destroy all that is built on its engine.
  virtual void OnStart(Node& node) = 0;
  virtual void OnStop(Node& node) = 0;
  // A step of the transport's own, on a node that is running.
  virtual void Apply(Node& node, const Line& step) = 0;
  // The node's device took an operation.
  virtual void OnPost(Node& /*node*/, const Work& /*work*/) {}

  // After healing, in this order. Each returns whether it came about within `limit`.
  virtual bool FinishWork(Duration limit) = 0;
  // Shows that every slot and credit between the living nodes can be used at once. It is tried
  // again if it fails.
  virtual bool UseEverything(Duration limit) = 0;
  // Lets go of the lanes that this node opened.
  virtual void Disconnect(Node& node) = 0;

  // When every process has ended.
  virtual void CheckAtEnd() = 0;
};

// For workloads and their steps.
inline constexpr auto kNoOrYes = std::to_array<std::string_view>({"no", "yes"});
inline constexpr KeySpec kNodeKey{.name = "node", .fallback = 1, .min = 1};
inline constexpr KeySpec kToKey{.name = "to", .fallback = 1, .min = 1};
inline constexpr uint64_t kMicrosecond = 1000;
inline constexpr uint64_t kPoisonSeed = 0xdeaddeaddeaddead;

struct TransportSpec {
  std::string_view name;
  // The line that sets it up, and its steps. Keys named "node" and "to" hold nodes.
  KindSpec setup;
  std::vector<KindSpec> steps;

  Line (*draw_setup)(Random& random, uint32_t nodes);
  Line (*draw_step)(Random& random, uint32_t nodes, const Line& setup);
  // May be null.
  Status (*check)(const Line& line, uint32_t nodes, const Line& setup) = nullptr;
  std::unique_ptr<Workload> (*make)(Harness& harness, const Line& setup);
};

const TransportSpec& RpcTransport();
const TransportSpec& TransferTransport();
const TransportSpec& MessagingTransport();
const TransportSpec& StreamTransport();
const TransportSpec& TokenTransport();
const TransportSpec& PubSubTransport();

// Every transport that has joined.
std::span<const TransportSpec* const> Transports();

}  // namespace fenceline::internal
