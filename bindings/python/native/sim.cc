// The simulated cluster, its declared processes, and the search.
#include "bindings/python/native/native.h"

namespace fenceline::python {
namespace {

using Text = const std::string&;
using Words = std::vector<std::string>;

// Python's view of a sim::Process, which it may outlive.
struct Life {
  bool has_ended() const { return process == nullptr || process->crashed(); }

  sim::Process* process = nullptr;
  std::shared_ptr<EngineOptions> callbacks;
};

// The application as the cluster sees it. The real one is made and dropped when Python next runs,
// before any time passes. Its port hears of both.
class StandIn {
 public:
  StandIn(PortPtr port, Life life)
      : port_(std::move(port)), life_(std::make_shared<Life>(std::move(life))) {
    Post(port_, life_);
  }
  StandIn(const StandIn&) = delete;
  StandIn& operator=(const StandIn&) = delete;
  ~StandIn() {
    life_->process = nullptr;
    *life_->callbacks = {};
    Post(port_, life_);
  }

 private:
  const PortPtr port_;
  const std::shared_ptr<Life> life_;
};

EngineOptions For(const World& world, EngineOptions options) {
  if (world.is_quiet) options.log_level = LogLevel::kOff;
  return options;
}

sim::AnyNode Spawn(World& world, const PortPtr& port, Text name, EngineOptions options) {
  // Each life has ports of its own.
  const auto callbacks = std::make_shared<EngineOptions>();
  options.on_log = [callbacks](LogLevel level, std::string_view line) {
    if (callbacks->on_log) callbacks->on_log(level, line);
  };
  options.on_event = [callbacks](const Event& event) {
    if (callbacks->on_event) callbacks->on_event(event);
  };
  const auto start = [port, callbacks](sim::Process& process) {
    return StandIn(port, {.process = &process, .callbacks = callbacks});
  };
  return world.cluster.Spawn(name, start, For(world, std::move(options))).value();
}

Shared<Engine> Adopt(const std::shared_ptr<Life>& life, const std::shared_ptr<Hub>& hub,
                     const EngineOptions& options) {
  *life->callbacks = options;
  hub->is_dead = [life] { return life->has_ended(); };
  return Share<Engine>(std::move(life->process->engine()), EndingOfEngine(hub));
}

// Returns nothing, or the failure's text and fields.
py::object RunSearch(const py::handle& test, Text name, uint64_t first_seed, uint64_t seeds,
                     const Words& profiles, const Words& kinds, const Words& spare,
                     size_t max_rules, double fault_time, size_t rails, bool is_quiet) {
  // The search would take Ctrl-C for a finding. It gives up on one that does not repeat.
  std::exception_ptr interruption;
  const sim::Test run = [&](sim::Cluster& cluster) -> std::string {
    if (interruption) return {};
    try {
      const auto world = std::make_shared<World>(World{.cluster = cluster, .is_quiet = is_quiet});
      Call(test, py::make_tuple(world));
      return {};
    } catch (...) {
      interruption = std::current_exception();
      return "interrupted";
    }
  };
  Result<std::optional<sim::Failure>> found = sim::Search({.first_seed = first_seed,
                                                           .seeds = seeds,
                                                           .profiles = profiles,
                                                           .max_rules = max_rules,
                                                           .fault_time = Seconds(fault_time),
                                                           .hardware = {.rails = rails},
                                                           .kinds = kinds,
                                                           .spare = spare,
                                                           .name = name},
                                                          run);
  if (interruption) std::rethrow_exception(interruption);
  if (!found.value()) return py::none();
  const sim::Failure& failure = **found;
  return py::make_tuple(
      failure.options.seed,
      Pack(failure.ToString(), failure.problem, failure.story, failure.options.profile,
           failure.options.faults, failure.replay, failure.saved_path, failure.trace_path)());
}

void DefineProcesses(py::module_& module) {
  py::class_<Life, std::shared_ptr<Life>>(module, "Life")
      .def_property_readonly("has_ended", &Life::has_ended)
      .def("adopt", Adopt)
      .def("note",
           [](Life& self, Text text) {
             if (!self.has_ended()) self.process->Note(text);
           })
      .def("exit", [](Life& self, uint8_t code, Text why) {
        if (!self.has_ended()) self.process->Exit({static_cast<Code>(code), why});
      });
  py::class_<sim::AnyNode>(module, "Node")
      .def("crash", &sim::AnyNode::Crash)
      .def("stop", &sim::AnyNode::Stop)
      .def("restart", &sim::AnyNode::Restart)
      .def("close", [](sim::AnyNode& self) { self = {}; });
  module.def("call_as", [](const Hub& hub, const py::handle& function, const py::args& arguments) {
    const RunningFor running(&hub);
    return Call(function, arguments);
  });
  module.def("after", [](Handle<Engine>& engine, double seconds, const PortPtr& port) {
    engine.Use()->After(Seconds(seconds), [port] { Post(port); });
  });
}

}  // namespace

void DefineSim(py::module_& module) {
  using Self = World&;
  using Node = Handle<Engine>&;
  DefineProcesses(module);
  py::class_<World, std::shared_ptr<World>>(module, "Cluster")
      .def(py::init([](uint64_t seed, Text profile, Text faults, size_t rails) {
        const sim::ClusterOptions options{
            .seed = seed, .profile = profile, .faults = faults, .hardware = {.rails = rails}};
        return World{sim::Cluster::Create(options).value()};
      }))
      .def_readwrite("after_step", &World::after_step)
      .def("start",
           [](Self self, const std::shared_ptr<Hub>& hub, Text machine,
              const EngineOptions& options) {
             return Share(self.cluster.Start(machine, For(self, options)), EndingOfEngine(hub));
           })
      .def("spawn", Spawn)
      .def("settle", [](Self /*self*/, Hub& hub) { hub.HandleWorld(); })
      .def("inject", [](Self self, Node engine,
                        Text plan) { Check(self.cluster.Inject(*engine.Use(), plan)); })
      .def("pause", [](Self self, Node engine) { Check(self.cluster.Pause(*engine.Use())); })
      .def("keep_busy",
           [](Self self, Node engine, double seconds) {
             Check(self.cluster.KeepBusy(*engine.Use(), Seconds(seconds)));
           })
      .def("resume", [](Self self, Node engine) { Check(self.cluster.Resume(*engine.Use())); })
      .def("crash", [](Self self, Node engine) { Check(self.cluster.Crash(*engine.Use())); })
      .def("cut", [](Self self, Text from, Text to) { self.cluster.Cut(from, to); })
      .def("mend", [](Self self, Text from, Text to) { self.cluster.Mend(from, to); })
      .def("heal", [](Self self) { self.cluster.Heal(); })
      .def("now_ns", [](Self self) { return self.cluster.now().count(); })
      .def("random", [](Self self) { return self.cluster.Random(); })
      .def("new_epoch", [](Self self) { return self.cluster.NewEpoch(); })
      .def("note",
           [](Self self, Text text) {
             if (!RunningFor::IsDead()) self.cluster.Note(text);
           })
      .def("fail",
           [](Self self, Text problem) {
             if (!RunningFor::IsDead()) self.cluster.Fail(problem);
           })
      // Python asks its conditions itself, and gives their answers.
      .def("always", [](Self self, Text name,
                        bool holds) { self.cluster.Always(name, [holds] { return holds; }); })
      .def("sometimes",
           [](Self self, Text name, bool is_reached) {
             self.cluster.Sometimes(name, [is_reached] { return is_reached; });
           })
      .def("forbid",
           [](Self self, const py::handle& object) {
             if (!RunningFor::IsDead()) self.cluster.Forbid(View(object).bytes());
           })
      .def("allow",
           [](Self self, const py::handle& object) { self.cluster.Allow(View(object).bytes()); })
      .def("has_failed", [](Self self) { return !self.cluster.violations().empty(); })
      .def("violations", [](Self self) {
        py::list all;
        for (const std::string& violation : self.cluster.violations())
          all.append(py::bytes(violation));
        return all;
      });
  module.def("search", RunSearch);
}

}  // namespace fenceline::python
