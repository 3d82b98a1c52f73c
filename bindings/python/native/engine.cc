#include <fenceline/sim.h>

#include "bindings/python/native/native.h"

namespace fenceline::python {
namespace {

using Texts = std::map<std::string, std::string>;

EngineOptions OptionsOf(const Port& logs, const std::optional<Port>& events,
                        const std::string& deployment, uint64_t epoch, const Texts& configuration,
                        const std::string& secret, bool allow_unauthenticated, double peer_timeout,
                        const std::optional<std::string>& faults) {
  EngineOptions options{
      .deployment = deployment,
      .epoch = epoch,
      .configuration = configuration,
      .secret = secret,
      .allow_unauthenticated = allow_unauthenticated,
      .peer_timeout = Seconds(peer_timeout),
      .faults = faults,
      .on_log = [logs](LogLevel level, std::string_view line) { logs(level, std::string(line)); }};
  if (events) {
    options.on_event = [port = *events](const Event& event) {
      port(std::string(ToString(event.kind)), event.peer, event.incarnation, event.generation,
           event.detail);
    };
  }
  return options;
}

std::unique_ptr<Pinned> Pin(Handle<Engine>& engine, const py::handle& object) {
  auto pinned = std::make_unique<Pinned>();
  pinned->view = std::make_unique<View>(object, PyBUF_ANY_CONTIGUOUS);
  const Py_buffer& buffer = pinned->view->buffer();
  const WithoutGil released;
  pinned->memory =
      Share(engine.Use()->Register(buffer.buf, buffer.len, {.read_only = buffer.readonly != 0}));
  return pinned;
}

void Unpin(Pinned& pinned) {
  {
    const WithoutGil released;
    pinned.memory->Close();
  }
  pinned.view = nullptr;
}

py::tuple MetricsOf(Handle<Engine>& engine) {
  Metrics metrics;
  {
    const WithoutGil released;
    metrics = Metrics::Of(*engine.Use());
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
  return py::make_tuple(metrics.counters, metrics.gauges, metrics.errors, latencies);
}

void DefineCluster(py::module_& module) {
  using sim::Cluster;
  using Node = Handle<Engine>&;
  py::class_<Cluster>(module, "Cluster")
      .def(py::init(
          [](uint64_t seed, const std::string& profile, const std::string& faults, size_t rails) {
            return Cluster::Create({.seed = seed,
                                    .profile = profile,
                                    .faults = faults,
                                    .hardware = {.rails = rails}})
                .value();
          }))
      .def("start",
           [](Cluster& self, const std::string& machine, const EngineOptions& options) {
             return Share(self.Start(machine, options));
           })
      .def("inject", [](Cluster& self, Node engine,
                        const std::string& plan) { Check(self.Inject(*engine.Use(), plan)); })
      .def("pause", [](Cluster& self, Node engine) { Check(self.Pause(*engine.Use())); })
      .def("resume", [](Cluster& self, Node engine) { Check(self.Resume(*engine.Use())); })
      .def("crash", [](Cluster& self, Node engine) { Check(self.Crash(*engine.Use())); })
      .def("cut", &Cluster::Cut)
      .def("mend", &Cluster::Mend)
      .def("heal", &Cluster::Heal)
      .def("run",
           [](Cluster& self, Queue& queue, int64_t nanoseconds) {
             self.RunUntil([&] { return !queue.empty(); }, Duration(nanoseconds));
           })
      .def("now_ns", [](const Cluster& self) { return self.now().count(); })
      .def("forbid",
           [](Cluster& self, const py::handle& object) { self.Forbid(View(object).bytes()); })
      .def("allow",
           [](Cluster& self, const py::handle& object) { self.Allow(View(object).bytes()); })
      .def("violations", &Cluster::violations);
}

}  // namespace

void DefineEngine(py::module_& module) {
  using Self = Handle<Engine>&;
  py::class_<EngineOptions>(module, "Options").def(py::init(&OptionsOf));
  py::class_<Pinned>(module, "Memory").def("close", Unpin);
  Class<Runner>(module, "Runner");
  Class<Engine>(module, "Engine")
      .def(
          "runner", [](Self self) { return Share<Runner>(Runner(*self.Use())); }, kUnlocked)
      .def(
          "listen",
          [](Self self, const std::string& address) { return self.Use()->Listen(address).value(); },
          kUnlocked)
      .def("register", Pin)
      .def(
          "advance_epoch",
          [](Self self, uint64_t epoch) { Check(self.Use()->AdvanceEpoch(epoch)); }, kUnlocked)
      .def(
          "device", [](Self self) { return self.Use()->device(); }, kUnlocked)
      .def("metrics", MetricsOf)
      .def(
          "prometheus",
          [](Self self, const Texts& labels) {
            Metrics metrics = Metrics::Of(*self.Use());
            metrics.labels = labels;
            return ToPrometheus(metrics).value();
          },
          kUnlocked);
  module.def(
      "open",
      [](const std::string& device, const EngineOptions& options) {
        return Share(Open(device, options));
      },
      kUnlocked);
  DefineCluster(module);
}

}  // namespace fenceline::python
