// A simulated cluster for testing your own code: your engines in virtual time, on a hostile
// network, watched by an oracle. The same seed and the same calls give the same run.
// docs/testing.md is the guide.
//
// A cluster and all that is built on its engines belong to one thread. Time passes only while the
// cluster runs, which it also does whenever one of its engines blocks.
#pragma once

#include <fenceline/bytes.h>
#include <fenceline/engine.h>
#include <fenceline/status.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fenceline::internal {
class ClusterDriver;
}

namespace fenceline::sim {

// A machine's network card. Exceeding a limit fails as it would on a real one.
struct Hardware {
  Duration latency = std::chrono::microseconds(2);
  double bytes_per_second = 12.5e9;
  // Data moves in fragments of this size, and a message must fit in one. At least 256. Unequal
  // machines use the smaller.
  size_t mtu_bytes = 65536;
  // How long the card tries to reach a silent peer.
  Duration retry_time = std::chrono::milliseconds(50);
  size_t queue_depth = 256;          // Of one endpoint.
  size_t completion_entries = 4096;  // Of the card.
  size_t receive_buffers = 256;      // Arrivals between two polls.
  // Otherwise a message that finds no buffer fails, as with rnr-retries=0 on verbs.
  bool waits_for_receiver = true;
  size_t max_endpoints = 65536;
  size_t max_transfer_bytes = size_t{1} << 30;
  size_t max_region_bytes = SIZE_MAX;  // Under one key. Larger memory is split.
  size_t max_pinned_bytes = SIZE_MAX;
  bool can_write = true;
  bool can_read = true;
  // How many such cards it has, up to 64. They are spread evenly over the NUMA nodes, in order.
  size_t rails = 1;
  size_t numa_nodes = 1;
  // How long a write that has completed may stay out of the target's sight, as in a real card's
  // buffers. A later arrival over its link shows it at once. Only on rc, srd and dc.
  Duration write_delay = {};
  // How long the card takes to register or deregister memory, to make or withdraw a key, or to open
  // or close a link. Each takes up to half as long again, so they end in any order. Traffic goes
  // on.
  Duration command_time = {};
  // What pinning or unpinning 10^9 bytes adds to that. A key pins its bytes again, but for a
  // Memory's and those of the library's own pools. As on EFA, srd pins a Memory three times.
  Duration pin_time_per_gigabyte = {};
  // Only on srd: as EFA instances with no RDMA write, where a fence replaces the endpoint.
  bool emulates_writes = false;
};

struct ClusterOptions {
  uint64_t seed = 1;
  std::string profile = "rc";  // rc, srd, dc, tcp, shm or fabric-shm.
  // A fault plan for every engine, besides any in its own options.
  std::string faults = {};
  Hardware hardware = {};
};

class Cluster {
 public:
  static Result<Cluster> Create(const ClusterOptions& options = {});

  // Starts a process on a machine, which exists from its first mention. It may listen at any
  // "host:port". It logs nothing unless `options` ask for it.
  Result<Engine> Start(std::string_view machine, EngineOptions options = {},
                       const std::optional<Hardware>& hardware = {});

  // These fail for an engine that is closed, or not of this cluster.

  // Adds a plan's rules. Their triggers count from now.
  Status Inject(Engine& engine, std::string_view plan);
  // Its process stops, and its card goes on. A blocking call on it resumes it.
  Status Pause(Engine& engine);
  // Its application does not drive its loop for this long, as in a slow callback. Its peers do not
  // lose it. Resume() or a blocking call ends that sooner.
  Status KeepBusy(Engine& engine, Duration duration);
  Status Resume(Engine& engine);
  // Its endpoints and connections vanish, with no goodbye. Destroy its objects as usual.
  Status Crash(Engine& engine);
  // The regions, grants, links and operations that it holds of its device.
  Result<size_t> LiveResources(Engine& engine);

  // One direction of the path between two machines. What is sent meanwhile arrives when it is
  // mended.
  void Cut(std::string_view from, std::string_view to);
  void Mend(std::string_view from, std::string_view to);
  // Mends every path, resumes every engine and ends every fault rule. A fault that has struck, such
  // as a delay, runs its course.
  void Heal();

  // Returns whether `done` became true within `timeout` of virtual time.
  bool RunUntil(const std::function<bool()>& done, Duration timeout);
  void RunFor(Duration duration);
  Duration now() const;

  // The oracle is asked before every access that the network makes. It knows what the library has
  // lent. These tell it what your code thinks is its own again, until Allow() with the same start.
  void Forbid(Bytes bytes);
  void Allow(Bytes bytes);
  // Accesses that the oracle refused, and breaches of the device contract.
  const std::vector<std::string>& violations() const;

 private:
  Cluster() = default;
  std::shared_ptr<internal::ClusterDriver> driver_;
  Hardware hardware_;
  std::string faults_;
};

// Returns what is wrong, or nothing. An exception or a violation also fails it.
using Test = std::function<std::string(Cluster&)>;

struct SearchOptions {
  uint64_t first_seed = 1;
  uint64_t seeds = 1000;
  std::vector<std::string> profiles = {"rc", "srd", "dc", "tcp", "shm", "fabric-shm"};
  // Each run has a random plan of up to this many rules, whose times are of about `fault_time`.
  size_t max_rules = 6;
  Duration fault_time = std::chrono::milliseconds(10);
  Hardware hardware = {};
};

struct Failure {
  // Creating a cluster from these and running the test fails in the same way.
  ClusterOptions options;
  std::string problem;

  std::string ToString() const;
};

// Runs `test` on one cluster after another. At the first failure it shrinks the plan, until no rule
// can go or be made plainer. The test must take all its randomness and time from the cluster.
Result<std::optional<Failure>> Search(const SearchOptions& options, const Test& test);

}  // namespace fenceline::sim
