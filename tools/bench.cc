#include "tools/bench.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "fault/plan.h"
#include "open.h"
#include "tools/bench_memory.h"
#include "tools/child.h"
#include "tools/exporter.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using namespace std::chrono_literals;
using internal::FormatSize;

constexpr size_t kMaxDepth = 65536;
constexpr size_t kMaxBytesInFlight = size_t{16} << 30;

Load ParseLoad(const Workload& workload, const BenchFlags& flags) {
  Load load{.size = Flag("--size", internal::ParseSize(flags.size)),
            .depth = Flag("--depth", internal::ParseCount(flags.depth.empty() ? "1" : flags.depth)),
            .length = ParseSeconds(flags.seconds),
            .deadline = Flag("--deadline", internal::ParseDuration(flags.deadline)),
            .verify = flags.verify};
  if (load.size > rpc::kMaxPayloadBytes) {
    UsageError(
        fmt::format("--size: the limit is {}; give less", FormatSize(rpc::kMaxPayloadBytes)));
  }
  if (load.depth == 0 || load.depth > kMaxDepth) {
    UsageError(fmt::format("--depth: give 1 to {}", kMaxDepth));
  }
  if (load.depth * load.size > kMaxBytesInFlight) {
    UsageError(fmt::format("--depth times --size is over the limit of {}; lower one",
                           FormatSize(kMaxBytesInFlight)));
  }
  if (load.deadline <= 0s || load.deadline > kLongestRun) {
    UsageError("--deadline: give a time above 0 and under a year, such as 200ms");
  }
  if (workload.parse) workload.parse(flags, load);
  return load;
}

// The driving side's processor, then the serving side's.
std::optional<std::pair<size_t, size_t>> ParseCpus(const BenchFlags& flags) {
  if (flags.cpus.empty()) return std::nullopt;
  const size_t comma = flags.cpus.find(',');
  if (comma == std::string::npos && flags.listen.empty() && flags.connect.empty()) {
    UsageError("--cpus: give a processor for each side, such as 0,1");
  }
  const std::pair cpus(Flag("--cpus", internal::ParseCount(flags.cpus.substr(0, comma))),
                       Flag("--cpus", internal::ParseCount(flags.cpus.substr(comma + 1))));
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  for (const size_t cpu : {flags.listen.empty() ? cpus.first : cpus.second,
                           flags.connect.empty() ? cpus.second : cpus.first}) {
    if (cpu >= CPU_SETSIZE || !CPU_ISSET(cpu, &allowed)) {
      UsageError(fmt::format(
          "--cpus: this process may not run on processor {}; see `taskset -cp $$`", cpu));
    }
  }
  return cpus;
}

// Threads that start later inherit it.
void Pin(size_t cpu) {
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  sched_setaffinity(0, sizeof only, &only);
}

int Serve(const Workload& workload, const BenchFlags& flags, const EngineOptions& options) {
  Engine engine = Open(flags.peer.device, options).value();
  const InterruptScope scope(&engine);
  const std::shared_ptr<void> serving = workload.serve(engine);
  const std::string address = engine.Listen(flags.listen).value();
  const Exporter exporter(flags.metrics, engine);
  if (flags.as_child) {
    fmt::print("{}\n", address);
    std::fflush(stdout);
  } else {
    fmt::print(stderr, "listening on {} over {}; Ctrl-C ends it\n", address, engine.device());
  }
  exporter.Announce();
  engine.RunUntil(Interrupted);
  if (flags.json) {
    PrintJson({{"device", engine.device()}, {"address", address}, {"counters", engine.counters()}});
  }
  return kExitFine;
}

// The serving side of a run that was given no address.
class OwnPeer {
 public:
  OwnPeer(const Workload& workload, const BenchFlags& flags, const EngineOptions& options,
          bool simulated) {
    constexpr const char* kAnyPort = "127.0.0.1:0";
    if (simulated) {
      if (const auto cpus = ParseCpus(flags)) Pin(cpus->second);
      EngineOptions sound = options;
      sound.faults = "";
      engine_ = Open(flags.peer.device, sound).value();
      serving_ = workload.serve(engine_);
      address_ = engine_.Listen(kAnyPort).value();
      runner_.emplace(engine_);
      return;
    }
    std::vector<std::string> arguments{"bench", workload.name, "--listen", kAnyPort, "--as-child"};
    std::ranges::copy(flags.peer.ToArguments(), std::back_inserter(arguments));
    if (!flags.cpus.empty()) arguments.push_back("--cpus=" + flags.cpus);
    if (!options.secret.empty()) arguments.emplace_back("--secret-file=/dev/stdin");
    child_.emplace(arguments, options.secret);
  }

  std::string AwaitAddress() {
    if (child_) address_ = child_->ReadLine();
    if (address_.empty()) throw Error({Code::kUnavailable, "the serving process did not start"});
    return address_;
  }

 private:
  std::optional<Child> child_;
  Engine engine_;
  std::shared_ptr<void> serving_;
  std::optional<Runner> runner_;
  std::string address_;
};

void Drive(Engine& engine, Driver& driver, const Load& load, Duration ready_timeout, Tally& tally) {
  // In slices, so that Ctrl-C is heard.
  Status ready = driver.WaitUntilReady(0s);
  const Duration began = engine.now();
  while (ready.code() == Code::kTimeout && !Interrupted() && engine.now() - began < ready_timeout) {
    ShowProgress("waiting for the server");
    ready = driver.WaitUntilReady(50ms);
  }
  ShowProgress({});
  if (!ready.ok()) {
    tally.first_failure = ready.message();
    if (ready.code() == Code::kTimeout && !Interrupted()) {
      tally.first_failure +=
          fmt::format("; gave up after {}{}", internal::RoundDuration(ready_timeout),
                      ready_timeout == load.deadline ? ", the --deadline" : "");
    }
    return;
  }

  tally.Begin(load.length);
  driver.Start();
  while (tally.running(Tally::Clock::now()) && !Interrupted()) {
    engine.RunFor(std::min<Duration>(100ms, load.length - tally.elapsed()));
    ShowProgress(fmt::format("{:.1f} s: {} succeeded, {} failed",
                             std::chrono::duration<double>(tally.elapsed()).count(),
                             tally.succeeded, tally.failed));
  }
  ShowProgress({});
  tally.End();
  // Each is answered by its deadline. After Ctrl-C the rest are cancelled.
  engine.RunUntil([&] { return driver.idle() || Interrupted(); }, load.deadline);
  if (engine.RunUntil([&] { return driver.idle(); }, 100ms)) return;
  driver.CancelAll();
  engine.RunUntil([&] { return driver.idle(); }, 2s);
}

double Rounded(double value) { return std::round(value * 1000) / 1000; }

// What a run on GPU memory is held against.
struct Baseline {
  double ShareOf(double bytes_per_s) const {
    return bytes_per_s / std::max(std::min(gpu.bytes_per_s, host_bytes_per_s), 1.0);
  }

  GpuSpeed gpu;
  double host_bytes_per_s = 0;
  uint64_t checked = 0;  // Batches.
};

// First it checks every byte of writes and reads on the GPU, and counts what is wrong in `tally`.
Baseline MeasureBaseline(const Workload& workload, BenchFlags flags, const Load& load, Tally& tally,
                         const std::function<void(const Load&, Tally&)>& run) {
  Baseline baseline{.gpu = MeasureGpu(std::max<size_t>(load.size * load.batch, 1))};
  flags.verify = true;
  flags.pool.clear();
  for (const char* op : {"write", "read"}) {
    flags.op = op;
    Load check = ParseLoad(workload, flags);
    check.length /= 2;
    const auto result = std::make_unique<Tally>();
    run(check, *result);
    baseline.checked += result->succeeded;
    if (result->wrong > 0) tally.Wrong(result->first_wrong);
    if (result->succeeded == 0 && !Interrupted()) {
      throw Error({Code::kUnavailable, "the check of GPU memory failed: " + result->first_failure});
    }
  }
  Load on_host = load;
  on_host.on_gpu = false;
  const auto result = std::make_unique<Tally>();
  run(on_host, *result);
  baseline.host_bytes_per_s =
      static_cast<double>(result->bytes) / std::max(result->Seconds(), 1e-9);
  return baseline;
}

void Report(const BenchFlags& flags, const Load& load, const std::string& device,
            const Tally& tally, Counts counters, const std::optional<Baseline>& baseline) {
  const double seconds = std::max(tally.Seconds(), 1e-9);
  const double ops_per_s = static_cast<double>(tally.succeeded) / seconds;
  const double bytes_per_s = static_cast<double>(tally.bytes) / seconds;
  const double p50 = tally.PercentileMicroseconds(0.5);
  const double p99 = tally.PercentileMicroseconds(0.99);
  const double gap = std::chrono::duration<double, std::milli>(tally.LongestGap()).count();
  if (flags.json) {
    Fields json = {{"device", device},
                   {"started", tally.started},
                   {"succeeded", tally.succeeded},
                   {"failed", tally.failed},
                   {"wrong", tally.wrong},
                   {"rebuilds", counters["lanes_rebuilt"]},
                   {"faults_injected", counters["faults_injected"]},
                   {"ops_per_s", Rounded(ops_per_s)},
                   {"bytes_per_s", Rounded(bytes_per_s)},
                   {"p50_us", Rounded(p50)},
                   {"p99_us", Rounded(p99)},
                   {"longest_gap_ms", Rounded(gap)},
                   {"recovery_p50_us", Rounded(tally.MedianRecoveryMicroseconds())}};
    if (baseline) {
      json.insert(json.end(), {{"gpu", baseline->gpu.name},
                               {"checked", baseline->checked},
                               {"cuda_memcpy_bytes_per_s", Rounded(baseline->gpu.bytes_per_s)},
                               {"host_bytes_per_s", Rounded(baseline->host_bytes_per_s)},
                               {"share_of_slower", Rounded(baseline->ShareOf(bytes_per_s))}});
    }
    PrintJson(json);
  } else if (tally.started > 0) {
    fmt::print("{}, {}, depth {}, {:.1f} s\n", device, FormatSize(load.size), load.depth, seconds);
    fmt::print("  rate     {:.0f} operations/s, {:.1f} MB/s\n", ops_per_s, bytes_per_s / 1e6);
    fmt::print("  latency  p50 {:.2f} us, p99 {:.2f} us; longest gap {:.1f} ms\n", p50, p99, gap);
    fmt::print("  results  {} succeeded, {} failed, {} wrong{}\n", tally.succeeded, tally.failed,
               tally.wrong, load.verify || baseline ? "" : " (bytes not checked; see --verify)");
    fmt::print("  faults   {} injected, {} lanes rebuilt\n", counters["faults_injected"],
               counters["lanes_rebuilt"]);
    if (baseline) {
      fmt::print("  gpu      {}; every byte of {} earlier writes and reads was checked\n",
                 baseline->gpu.name, baseline->checked);
      fmt::print(
          "  against  cudaMemcpy {:.1f} MB/s, host memory {:.1f} MB/s: {:.2f} of the slower\n",
          baseline->gpu.bytes_per_s / 1e6, baseline->host_bytes_per_s / 1e6,
          baseline->ShareOf(bytes_per_s));
    }
  }
  std::fflush(stdout);
  if (tally.wrong > 0) fmt::print(stderr, "error: {}\n", tally.first_wrong);
  if (!tally.first_failure.empty()) {
    fmt::print(stderr, "{}: {}\n", tally.succeeded == 0 ? "error" : "first failure",
               tally.first_failure);
  }
}

}  // namespace

int RunBench(const Workload& workload, const BenchFlags& flags) {
  const InterruptScope early;
  const Load load = ParseLoad(workload, flags);
  const auto cpus = ParseCpus(flags);
  const internal::DeviceName device = internal::ParseDeviceName(flags.peer.device).value();
  if (!flags.as_child) NoteChoice(device);
  const bool simulated = device.simulated();
  if (simulated && !(flags.listen.empty() && flags.connect.empty())) {
    UsageError(
        "the simulator reaches no other process; leave out --listen and --connect, or use --device "
        "tcp");
  }
  EngineOptions options = flags.peer.ToOptions();
  // Before a peer is started. A file is read only here, as it may be a pipe.
  if (options.faults) options.faults = internal::LoadPlan(*options.faults).value().ToString();
  // Two sides that spin on one processor would each wait out the other's time slice.
  if (cpus && (cpus->first != cpus->second || flags.cpus.find(',') == std::string::npos)) {
    options.spin = kForever;
  }
  if (!flags.listen.empty()) {
    if (cpus) Pin(cpus->second);
    return Serve(workload, flags, options);
  }

  std::optional<OwnPeer> peer;
  if (flags.connect.empty()) peer.emplace(workload, flags, options, simulated);
  if (cpus) Pin(cpus->first);
  Engine engine = Open(flags.peer.device, options).value();
  const InterruptScope scope(&engine);
  const Exporter exporter(flags.metrics, engine);
  exporter.Announce();
  const auto tally = std::make_unique<Tally>();
  const std::string address = peer ? peer->AwaitAddress() : flags.connect;
  // A deadline that suits one operation may be too short for a server to start in.
  const Duration ready_timeout =
      std::max<Duration>(load.deadline, peer ? 10s : std::min<Duration>(load.length, 10s));
  std::optional<Baseline> baseline;
  if (load.on_gpu && !load.verify) {
    baseline = MeasureBaseline(workload, flags, load, *tally, [&](const Load& other, Tally& its) {
      Drive(engine, *workload.drive(engine, address, other, its), other, ready_timeout, its);
    });
  }
  std::unique_ptr<Driver> driver = workload.drive(engine, address, load, *tally);
  Drive(engine, *driver, load, ready_timeout, *tally);
  Counts counters = engine.counters();
  // Destroying the driver would wait for its memory for as long as the server stays stopped.
  const bool held_up = !driver->idle();
  if (!held_up) driver.reset();
  for (uint64_t left = counters["contract_violations"]; left > 0; --left) {
    tally->Wrong("the device contract was broken; see above");
  }
  Report(flags, load, engine.device(), *tally, counters, baseline);
  const int status = tally->wrong > 0 || tally->succeeded == 0 ? kExitFailed : kExitFine;
  if (!held_up) return status;
  fmt::print(stderr,
             "note: the server is stopped while it copies our memory, which stays in quarantine\n");
  peer.reset();
  std::_Exit(status);
}

}  // namespace fenceline::tools
