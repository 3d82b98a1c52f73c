// An initialized TransferEngine, with no Python in it. Any thread may call any method, and failures
// are Errors.
#pragma once

#include <fenceline/fenceline.h>

#include <cstdint>
#include <string_view>

#include "bindings/mooncake/native/batch_ids.h"
#include "bindings/mooncake/native/driver.h"
#include "bindings/mooncake/native/peers.h"
#include "bindings/mooncake/native/regions.h"
#include "bindings/mooncake/native/settings.h"

namespace fenceline::mooncake {

class Node {
 public:
  Node(Engine engine, std::string_view local_hostname, const Settings& settings);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node() { Close(); }

  // Ends every call, and returns when no peer touches our memory any more.
  void Close() { engine_.Close(); }

  // Returns or throws only when the request's local memory is safe. No byte moves unless every
  // block lies in registered memory on both sides.
  void Transfer(std::string_view target, const Request& request);
  // Checks as Transfer() does, and returns an id for batch_ids().
  uint64_t Submit(std::string_view target, const Request& request);

  // Asks the peer for its regions, and accepts it if it has restarted.
  Peer::Table Probe(std::string_view target);

  int port() const { return port_; }
  std::string device() const { return engine_.device(); }
  Regions& regions() { return regions_; }
  BatchIds& batch_ids() { return batch_ids_; }

 private:
  struct Call {
    const Request& request;
    Clock::time_point began;
    Clock::time_point deadline;
    std::shared_ptr<Peer> peer;  // Null if there is nothing to move.
  };

  Call Begin(std::string_view target, const Request& request);
  // Nothing if the peer must be asked first.
  std::optional<Plan> PlanFromRecent(const Call& call);
  Plan PlanAfresh(const Call& call);
  Status Run(const Plan& plan, const Call& call, const Driver::Turn& turn);

  const Duration timeout_;
  const bool on_nic_;
  Engine engine_;
  transfer::Agent agent_;
  Regions regions_;
  Peers peers_;
  BatchIds batch_ids_;
  rpc::Server server_;
  int port_;
  Driver driver_;
};

}  // namespace fenceline::mooncake
