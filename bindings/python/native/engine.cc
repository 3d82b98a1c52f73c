#include <pthread.h>

#include "bindings/python/native/native.h"

namespace fenceline::python {
namespace {

using Texts = std::map<std::string, std::string>;

EngineOptions OptionsOf(const PortPtr& logs, const PortPtr& events, const std::string& deployment,
                        uint64_t epoch, const Texts& configuration, const std::string& secret,
                        bool allow_unauthenticated, double peer_timeout,
                        const std::optional<std::string>& faults, double linger, bool fail_fast,
                        uint32_t max_peer_metrics) {
  EngineOptions options{.deployment = deployment,
                        .epoch = epoch,
                        .configuration = configuration,
                        .secret = secret,
                        .allow_unauthenticated = allow_unauthenticated,
                        .peer_timeout = Seconds(peer_timeout),
                        .faults = faults,
                        .on_log = [logs](LogLevel level, std::string_view line) {
                          Post(logs, level, std::string(line));
                        }};
  options.linger = Seconds(linger);
  options.fail_fast = fail_fast;
  options.max_peer_metrics = max_peer_metrics;
  if (events != nullptr) {
    options.on_event = [events](const Event& event) {
      Post(events, std::string(ToString(event.kind)), event.peer, event.incarnation,
           event.generation, event.detail);
    };
  }
  return options;
}

// The real engines of this process, for its exit.
struct Engines {
  static Engines& Get() {
    // Never destroyed, as daemon threads outlive static objects.
    static auto* const engines = [] {
      pthread_atfork(nullptr, nullptr, [] {
        Get().alive = 0;
        Get().exiting_on = std::thread::id();
      });
      return new Engines();
    }();
    return *engines;
  }

  // Guarded by the GIL.
  std::vector<std::pair<std::weak_ptr<Handle<Engine>>, std::weak_ptr<Hub>>> opened;
  // Also those that are still opening, or that a destructor is closing.
  std::atomic<int> alive = 0;
  std::atomic<std::thread::id> exiting_on;
};

Shared<Engine> OpenEngine(const std::shared_ptr<Hub>& hub, const std::string& device,
                          const EngineOptions& options) {
  CheckNotExiting();
  Engines& engines = Engines::Get();
  const auto runner = std::make_shared<std::optional<Runner>>();
  Shared<Engine> engine;
  ++engines.alive;
  try {
    const WithoutGil released;
    Engine opened = Open(device, options).value();
    runner->emplace(opened);
    engine = Share<Engine>(std::move(opened), EndingOfEngine(hub, [runner] {
                             runner->reset();
                             --Engines::Get().alive;
                           }));
  } catch (...) {
    --engines.alive;
    hub->queue()->Stop();
    throw;
  }
  CheckNotExiting();
  std::erase_if(engines.opened, [](const auto& entry) { return entry.first.expired(); });
  engines.opened.emplace_back(engine, hub);
  return engine;
}

// No engine's thread may run into the destructors of the providers' static objects.
void CloseEngines() {
  Engines& engines = Engines::Get();
  engines.exiting_on = std::this_thread::get_id();
  const auto opened = std::exchange(engines.opened, {});
  {
    const WithoutGil released;
    for (const auto& entry : opened) {
      if (const Shared<Engine> engine = entry.first.lock()) engine->Destroy();
    }
    while (engines.alive > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  // Their last callbacks and log lines. One that is stuck is a daemon like any other.
  for (const auto& entry : opened) {
    if (const std::shared_ptr<Hub> hub = entry.second.lock()) hub->Finish(std::chrono::seconds(2));
  }
}

Metrics Measure(Handle<Engine>& engine, const Hub& hub) {
  Metrics metrics = Metrics::Of(*engine.Use());
  metrics.counters["notices_dropped"] += hub.queue()->dropped();
  return metrics;
}

py::tuple TupleOf(const TrafficMetrics& traffic) {
  return py::make_tuple(traffic.sent_bytes, traffic.received_bytes, traffic.errors,
                        traffic.rebuilds, std::chrono::duration<double>(traffic.quarantine).count(),
                        traffic.lanes_ready, traffic.is_down);
}

py::tuple MetricsOf(Handle<Engine>& engine, const Hub& hub) {
  Metrics metrics;
  {
    const WithoutGil released;
    metrics = Measure(engine, hub);
  }
  const py::dict latencies;
  for (const auto& [name, histogram] : metrics.latencies) {
    py::list buckets;
    for (const auto& [up_to, count] : histogram.buckets) {
      buckets.append(py::make_tuple(
          up_to == kForever ? INFINITY : std::chrono::duration<double>(up_to).count(), count));
    }
    latencies[py::str(name)] = py::make_tuple(buckets, histogram.total_seconds);
  }
  const py::dict peers;
  for (const auto& [address, traffic] : metrics.peers) peers[py::bytes(address)] = TupleOf(traffic);
  py::list rails;
  for (const TrafficMetrics& traffic : metrics.rails) rails.append(TupleOf(traffic));
  return py::make_tuple(metrics.counters, metrics.gauges, metrics.errors, latencies, peers, rails);
}

}  // namespace

Ending EndingOfEngine(const std::shared_ptr<Hub>& hub, std::function<void()> also) {
  const auto callbacks = std::make_shared<Callbacks>(hub->queue(), Scope());
  return {.before = [callbacks] { callbacks->FinishRunning(); },
          .after =
              [callbacks, queue = hub->queue(), also = std::move(also)] {
                callbacks->Withdraw();
                queue->Stop();
                if (also) also();
              },
          .wait =
              [weak = std::weak_ptr(hub)] {
                if (const std::shared_ptr<Hub> alive = weak.lock()) alive->Finish(kForever);
              }};
}

bool ExitingOnOtherThread() {
  const std::thread::id exiting_on = Engines::Get().exiting_on;
  return exiting_on != std::thread::id() && exiting_on != std::this_thread::get_id() &&
         !serves_an_engine;
}

void DefineEngine(py::module_& module) {
  using Self = Handle<Engine>&;
  py::class_<EngineOptions>(module, "Options").def(py::init(&OptionsOf));
  Class<Engine>(module, "Engine")
      .def(
          "listen",
          [](Self self, const std::string& address) { return self.Use()->Listen(address).value(); },
          kUnlocked)
      .def("peer",
           [](Self self, const std::string& address) {
             PeerStatus peer;
             {
               const WithoutGil released;
               peer = self.Use()->peer(address);
             }
             return py::make_tuple(ToString(peer.state), peer.incarnation, py::bytes(peer.detail));
           })
      .def(
          "advance_epoch",
          [](Self self, uint64_t epoch) { Check(self.Use()->AdvanceEpoch(epoch)); }, kUnlocked)
      .def(
          "device", [](Self self) { return self.Use()->device(); }, kUnlocked)
      .def("metrics", MetricsOf)
      .def(
          "state", [](Self self) { return ToJson(EngineState::Of(*self.Use())); }, kUnlocked)
      .def(
          "prometheus",
          [](Self self, const Hub& hub, const Texts& labels) {
            Metrics metrics = Measure(self, hub);
            metrics.labels = labels;
            return ToPrometheus(metrics).value();
          },
          kUnlocked);
  module.def("open", OpenEngine);
  module.def("close_engines", CloseEngines);
  DefineMemory(module);
}

}  // namespace fenceline::python
