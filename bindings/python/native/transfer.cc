#include "bindings/python/native/native.h"

namespace fenceline::python {
namespace {

using transfer::Agent;
using transfer::Exposure;
using transfer::Segment;
using Numbers = std::vector<uint32_t>;

// Converted once, for any number of batches.
struct Blocks {
  std::vector<transfer::Block> list;
};

void SubmitBatch(Handle<Agent>& agent, Port& port, bool reads, const Pinned& pinned,
                 Handle<Segment>& peer, const Blocks& blocks, double timeout,
                 const std::optional<std::string>& notify) {
  const auto memory = pinned.memory->Use();
  const auto segment = peer.Use();
  const transfer::Batch batch{.op = reads ? transfer::Op::kRead : transfer::Op::kWrite,
                              .memory = memory.object,
                              .segment = segment.object,
                              .blocks = blocks.list,
                              .timeout = Seconds(timeout),
                              .notify = notify ? std::optional<Bytes>(*notify) : std::nullopt};
  const auto tell = [port](const transfer::Report& report) {
    port(report.status, std::string(Bytes(report.blocks).text()), report.notification,
         report.peer_is_quiet);
  };
  port.accepted = static_cast<uint64_t>(agent.Use()->Submit(batch, tell).value());
}

Shared<Agent> StartAgent(Handle<Engine>& engine, const Port& port, const std::string& service,
                         size_t slice_bytes, size_t max_links) {
  return Share(Agent::Start(*engine.Use(),
                            {.service = service,
                             .slice_bytes = slice_bytes,
                             .max_links = max_links,
                             .on_notification = [port](const transfer::Notification& news) {
                               port(std::string(news.exposure), std::string(news.payload.text()));
                             }}));
}

}  // namespace

void DefineTransfer(py::module_& module) {
  using Self = Handle<Agent>&;
  py::class_<Blocks>(module, "Blocks")
      .def(py::init([](const std::vector<std::array<uint64_t, 3>>& triples) {
        Blocks blocks;
        for (const auto& [local, remote, bytes] : triples)
          blocks.list.push_back({local, remote, bytes});
        return blocks;
      }))
      .def("__len__", [](const Blocks& self) { return self.list.size(); });
  module.def("pages", [](size_t page_bytes, const Numbers& local, const Numbers& remote) {
    return Blocks{transfer::Pages(page_bytes, local, remote).value()};
  });
  Class<Exposure>(module, "Exposure")
      .def(
          "name", [](Handle<Exposure>& self) { return self.Use()->name(); }, kUnlocked)
      .def(
          "take_back",
          [](Handle<Exposure>& self, Port& port) {
            Check(self.Use()->TakeBack([port] { port(); }));
            port.accepted = 0;
          },
          kUnlocked);
  Class<Segment>(module, "Segment")
      .def("size", [](Handle<Segment>& self) { return self.Use()->size(); }, kUnlocked);
  Class<Agent>(module, "Agent")
      .def(
          "expose",
          [](Self self, const std::string& name, const Pinned& pinned, uint8_t access) {
            return Share(self.Use()->Expose(name, *pinned.memory->Use(), transfer::Access{access}));
          },
          kUnlocked)
      .def(
          "lend",
          [](Self self, const Pinned& pinned, size_t page_bytes, const Numbers& pages,
             uint8_t access) {
            return Share(self.Use()->Lend(*pinned.memory->Use(), page_bytes, pages,
                                          transfer::Access{access}));
          },
          kUnlocked)
      .def(
          "open",
          [](Self self, const std::string& address, const std::string& name) {
            return Share(self.Use()->Open(address, name));
          },
          kUnlocked)
      .def("submit", SubmitBatch, kUnlocked)
      .def(
          "cancel",
          [](Self self, uint64_t id) { return self.Use()->Cancel(transfer::BatchId{id}); },
          kUnlocked);
  module.def("start_agent", StartAgent, kUnlocked);
}

}  // namespace fenceline::python
