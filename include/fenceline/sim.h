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
#include <iosfwd>
#include <map>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace fenceline::internal {
class Simulation;
class Supervisor;
}  // namespace fenceline::internal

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
  // A fault plan for every engine, besides any in its own options. Here a rule may name one `node`,
  // and may crash, pause or partition it; see docs/faults.md.
  std::string faults = {};
  Hardware hardware = {};
};

using Storage = std::map<std::string, std::string>;

// One life of a node, from its start to its crash. It outlives what its start has returned.
//
// A crash strikes between any two steps, also during a blocking call. The engine then closes, so
// its work is answered as cancelled, and your object is destroyed once none of its code is running.
// Nothing that it does meanwhile reaches its peers, its storage or the story, or fails the run. A
// loop that goes on retrying is ended by an exception that is no std::exception.
class Process {
 public:
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  const std::string& name() const;
  // Your object may move from it.
  Engine& engine() { return engine_; }
  // The next life finds what this one had stored when it crashed.
  Storage& storage() { return *storage_; }
  bool crashed() const { return crashed_; }
  // A line of the story, under its name.
  void Note(std::string_view text);
  // Gives up, as a start that throws an Error does, and is started again after a pause. The run
  // fails if no fault can explain `why`.
  void Exit(const Status& why);

 private:
  friend class internal::Supervisor;
  explicit Process(internal::Supervisor& supervisor) : supervisor_(supervisor) {}

  internal::Supervisor& supervisor_;
  Engine engine_;
  std::shared_ptr<Storage> storage_;
  bool crashed_ = false;
};

// What every Node can do. Destroying it ends the process for good, as by a crash.
class AnyNode {
 public:
  AnyNode() = default;
  AnyNode(AnyNode&& other) noexcept = default;
  AnyNode& operator=(AnyNode&& other) noexcept;
  ~AnyNode();

  // Whether it has started and not ended. One that is paused is up.
  bool up() const;
  // Also while it is down. Ask again after the cluster has run.
  Storage& storage() const;
  // It stays down until Restart().
  void Crash();
  // The same, in good order: its object is destroyed, and then its engine closes.
  void Stop();
  // Crashes it if it is up, and starts it.
  void Restart();

 protected:
  // Throws Error if it is down. A crash does not destroy it while this pointer lives.
  std::shared_ptr<void> Object() const;

 private:
  friend class Cluster;
  internal::Supervisor& supervisor() const;

  std::shared_ptr<internal::Supervisor> supervisor_;
};

// A process that a search may crash and start again. `App` is what its start returns.
template <typename App>
class [[nodiscard]] Node : public AnyNode {
 public:
  // That of its present life. They throw Error if it is down. Keep no reference while the cluster
  // runs; a call through `->` is safe, even if it blocks.
  App& operator*() const { return *static_cast<App*>(Object().get()); }
  std::shared_ptr<App> operator->() const { return std::static_pointer_cast<App>(Object()); }
};

class Cluster {
 public:
  static Result<Cluster> Create(const ClusterOptions& options = {});

  // Starts a process on a machine, which exists from its first mention. It may listen at any
  // "host:port". It logs nothing unless `options` ask for it. A search never crashes or pauses it.
  Result<Engine> Start(std::string_view machine, EngineOptions options = {},
                       const std::optional<Hardware>& hardware = {});

  // Declares a process on a machine of its own, and starts it. `start` takes a Process&, now and
  // after each crash, and returns the object that is the application, which need not be movable.
  // From now on an exception that leaves any callback fails the run. A name has up to 64 letters,
  // digits, '.', '-' and '_'.
  template <typename Start, typename App = std::invoke_result_t<Start&, Process&>>
  Result<Node<App>> Spawn(std::string_view name, Start start, EngineOptions options = {},
                          const std::optional<Hardware>& hardware = {}) {
    auto make = [start = std::move(start)](Process& process) mutable {
      // NOLINTNEXTLINE(modernize-make-shared): that would move it.
      return std::shared_ptr<void>(new App(start(process)));
    };
    Node<App> node;
    Status status = Declare(node, name, std::move(make), std::move(options), hardware);
    if (!status.ok()) return status;
    return node;
  }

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
  // mended. A machine may start later; a search of declared nodes refuses one that never does.
  void Cut(std::string_view from, std::string_view to);
  void Mend(std::string_view from, std::string_view to);
  // Mends every path, resumes every engine, starts what the plan has crashed, and ends every fault
  // rule. A fault that has struck, such as a delay, runs its course.
  void Heal();

  // Returns whether `done` became true within `timeout` of virtual time.
  bool RunUntil(const std::function<bool()>& done, Duration timeout);
  void RunFor(Duration duration);
  Duration now() const;

  // A number below `bound`, or any for 0, which the seed decides.
  uint64_t Random(uint64_t bound = 0);
  // Above every epoch that the cluster has seen, as a directory would give it. A search takes those
  // that it raises from here too.
  uint64_t NewEpoch();
  // A line of the story.
  void Note(std::string_view text);

  // These two conditions are asked now and after every step, except while the test itself destroys
  // an object. What they refer to must last for as long as the test runs the cluster.

  // An invariant. The run fails if it is ever false.
  void Always(std::string_view name, std::function<bool()> holds);
  // A search fails if this is true in none of its runs.
  void Sometimes(std::string_view name, std::function<bool()> reached);
  // Heals the cluster for good, and runs it until `holds`. The run fails if that takes longer than
  // `within`.
  bool Eventually(std::string_view name, Duration within, const std::function<bool()>& holds);
  // Fails the run, which goes on. Its story ends here.
  void Fail(std::string_view problem);

  // The oracle is asked before every access that the network makes. It knows what the library has
  // lent. These tell it what your code thinks is its own again, until Allow() with the same start,
  // or the end of the Node that has it registered.
  void Forbid(Bytes bytes);
  void Allow(Bytes bytes);
  // All that has failed the run: accesses that the oracle refused, breaches of the device contract,
  // and the above.
  const std::vector<std::string>& violations() const;

 private:
  friend class internal::Simulation;
  Cluster() = default;
  Status Declare(AnyNode& node, std::string_view name,
                 std::function<std::shared_ptr<void>(Process&)> start, EngineOptions options,
                 const std::optional<Hardware>& hardware);

  std::shared_ptr<internal::Simulation> simulation_;
};

// Returns what is wrong, or nothing. An exception or a violation also fails it.
using Test = std::function<std::string(Cluster&)>;

struct SearchOptions {
  uint64_t first_seed = 1;
  uint64_t seeds = 1000;
  std::vector<std::string> profiles = {"rc", "srd", "dc", "tcp", "shm", "fabric-shm"};
  // Each run has a random plan of up to this many faults. Those of a device last for about
  // `fault_time`. Those of a node are spread over the time that the test takes without faults.
  size_t max_rules = 6;
  Duration fault_time = std::chrono::milliseconds(10);
  Hardware hardware = {};
  // Each run draws on some of these: crash, pause, busy, partition, cut, epoch, any kind of a fault
  // plan, and "device" for all of those but corrupt. The default is the six and "device".
  std::vector<std::string> kinds = {};
  // No fault strikes these machines, or a path between two of them.
  std::vector<std::string> spare = {};
  // Of its files, and for FENCELINE_REPLAY. The default comes from the function that is calling.
  std::string name = {};
  std::source_location caller = std::source_location::current();
};

struct Failure {
  // Creating a cluster from these and running the test fails in the same way.
  ClusterOptions options;
  std::string problem;
  // What led to it, in a few lines.
  std::string story = {};
  // With this in FENCELINE_REPLAY, the search makes only that run. It is empty if no run would fail
  // again: the test is not deterministic, or never reached a state.
  std::string replay = {};
  // The same as a file, and the whole run for Perfetto. Empty if they could not be written.
  std::string saved_path = {};
  std::string trace_path = {};

  // All of the above, to be read.
  std::string ToString() const;
};

std::ostream& operator<<(std::ostream& out, const Failure& failure);

// Runs `test` with no faults, and then on one cluster after another. At the first failure it
// shrinks the plan, until no rule can go or be made plainer. The test must take all its randomness
// and time from the cluster; some runs are made twice to check that.
Result<std::optional<Failure>> Search(const SearchOptions& options, const Test& test);

// For a test that returns nothing.
template <typename Body>
  requires std::is_void_v<std::invoke_result_t<const Body&, Cluster&>>
Result<std::optional<Failure>> Search(const SearchOptions& options, const Body& test) {
  return Search(options, Test([&test](Cluster& cluster) {
                  test(cluster);
                  return std::string();
                }));
}

}  // namespace fenceline::sim
