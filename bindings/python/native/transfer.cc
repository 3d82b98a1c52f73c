#include <numeric>

#include "bindings/python/native/native.h"
#include "bindings/python/native/numbers.h"
#include "bindings/python/native/operation.h"

namespace fenceline::python {
namespace {

using transfer::Agent;
using transfer::Segment;
using Numbers = std::vector<uint32_t>;

// Converted once, for any number of batches.
struct Blocks {
  std::vector<transfer::Block> list;
};

// The blocks may be null.
using Pairs = std::vector<std::tuple<uint32_t, uint32_t, const Blocks*>>;

Blocks PairPages(size_t page_bytes, const py::handle& local, const py::handle& remote) {
  const Numbers ours = PageNumbersOf(local, "`local`");
  Numbers theirs = remote.is_none() ? Numbers(ours.size()) : PageNumbersOf(remote, "`remote`");
  if (remote.is_none()) std::iota(theirs.begin(), theirs.end(), 0);
  return {transfer::Pages(page_bytes, ours, theirs).value()};
}

struct Shown {
  transfer::Exposure exposure;
  CallbacksPtr notifications;  // Null if the agent has no callback.
};

py::object SubmitBatch(const Shared<Agent>& agent, py::object pending, bool reads,
                       const Pinned& pinned, Handle<Segment>& peer, const Blocks& blocks,
                       double timeout, const std::optional<std::string>& notify,
                       const std::optional<Pairs>& regions, bool more) {
  return Operation::Start(std::move(pending), [&](const CompletionPtr& completion) {
    const auto memory = pinned.memory->Use();
    const auto segment = peer.Use();
    transfer::Batch batch{.op = reads ? transfer::Op::kRead : transfer::Op::kWrite,
                          .memory = memory.object,
                          .segment = segment.object,
                          .blocks = blocks.list,
                          .timeout = Seconds(timeout),
                          .notify = notify ? std::optional<Bytes>(*notify) : std::nullopt,
                          .more = more};
    std::vector<transfer::RegionPair> pairs;
    for (const auto& [local, remote, own] : regions.value_or(Pairs())) {
      pairs.push_back({.local = local, .remote = remote});
      if (own != nullptr) pairs.back().blocks = own->list;
    }
    if (regions) batch.regions = pairs;
    const auto deliver = [completion](const transfer::Report& report) {
      completion->Finish(Pack(report.status, std::string(Bytes(report.blocks).text()),
                              report.notification, report.peer_is_quiet));
    };
    const auto fail = [completion](const Status& status) { completion->Fail(status); };
    return CancellerOf(agent, agent->Use()->Submit(batch, deliver, fail).value());
  });
}

Shared<Agent> StartAgent(Handle<Engine>& engine, const PortPtr& port, const std::string& service,
                         size_t slice_bytes, size_t max_links) {
  transfer::AgentOptions options{
      .service = service, .slice_bytes = slice_bytes, .max_links = max_links};
  if (port != nullptr) {
    options.on_notification = [port](const transfer::Notification& news) {
      const std::string name(news.exposure);
      port->queue->Push({.port = port,
                         .values = Pack(std::make_shared<transfer::Receipt>(news.Defer()), name,
                                        std::string(news.payload.text())),
                         .bytes = 2 * name.size() + news.payload.size(),
                         .topic = name});
    };
  }
  return Share(Agent::Start(*engine.Use(), std::move(options)), EndingOf(CallbacksOf(port)));
}

Shared<Shown> Show(Result<transfer::Exposure> made, const PortPtr& port, const Pinned& pinned) {
  const CallbacksPtr notifications = CallbacksOf(port, made->name());
  pinned.exposures->Add(notifications);
  return Share<Shown>(Shown{std::move(made).value(), notifications}, EndingOf(notifications));
}

// No callback may look at the pages once they are said to be safe, except the one that asked.
py::object TakeBack(Handle<Shown>& self, py::object pending) {
  return Operation::Start(std::move(pending), [&](const CompletionPtr& completion) {
    const auto shown = self.Use();
    Check(shown->exposure.TakeBack(
        [completion, notifications = shown->notifications, own = std::this_thread::get_id()] {
          const auto finish = [completion] { completion->Finish(Pack()); };
          if (notifications == nullptr) return finish();
          notifications->Withdraw();
          notifications->AfterRunning(own, finish);
        }));
    return Operation::Canceller();
  });
}

}  // namespace

void DefineTransfer(py::module_& module) {
  using Self = Handle<Agent>&;
  py::class_<Blocks>(module, "Blocks")
      .def(py::init([](const py::handle& rows) { return Blocks{BlocksOf(rows)}; }))
      .def("__len__", [](const Blocks& self) { return self.list.size(); });
  module.def("pages", PairPages);
  py::class_<transfer::Receipt, std::shared_ptr<transfer::Receipt>>(module, "Receipt")
      .def(
          "confirm", [](transfer::Receipt& self) { self.Confirm(); }, kUnlocked)
      .def("refuse", [](transfer::Receipt& self) { self = {}; }, kUnlocked);
  Class<Shown>(module, "Exposure")
      .def(
          "name", [](Handle<Shown>& self) { return self.Use()->exposure.name(); }, kUnlocked)
      .def("take_back", TakeBack);
  Class<Segment>(module, "Segment")
      .def(
          "size", [](Handle<Segment>& self) { return self.Use()->size(); }, kUnlocked)
      .def(
          "regions", [](Handle<Segment>& self) { return self.Use()->regions(); }, kUnlocked)
      .def(
          "fail_series",
          [](Handle<Segment>& self, const std::string& reason) {
            self.Use()->FailSeries({Code::kInvalidArgument, reason});
          },
          kUnlocked);
  Class<Agent>(module, "Agent")
      .def(
          "expose",
          [](Self self, const PortPtr& port, const std::string& name, const Pinned& pinned,
             uint8_t access) {
            const auto memory = pinned.memory->Use();
            return Show(self.Use()->Expose(name, *memory, transfer::Access{access}), port, pinned);
          },
          kUnlocked)
      .def("lend",
           [](Self self, const PortPtr& port, const Pinned& pinned, size_t page_bytes,
              const py::handle& numbers, uint8_t access) {
             const Numbers pages = PageNumbersOf(numbers, "`pages`");
             const WithoutGil released;
             const auto memory = pinned.memory->Use();
             return Show(self.Use()->Lend(*memory, page_bytes, pages, transfer::Access{access}),
                         port, pinned);
           })
      .def(
          "open",
          [](Self self, const std::string& address, const std::string& name) {
            return Share(self.Use()->Open(address, name));
          },
          kUnlocked)
      .def("submit", SubmitBatch);
  module.def("start_agent", StartAgent, kUnlocked);
}

}  // namespace fenceline::python
