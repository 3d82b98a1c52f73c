#include "bindings/python/native/native.h"

namespace fenceline::python {
namespace {

using rpc::Client;

// Its one event comes when the call is answered and its request released.
void StartCall(Handle<Client>& client, Port& port, uint32_t shard, uint32_t method,
               const py::handle& request, double timeout, const Pinned* pinned) {
  const View view(request);
  const WithoutGil released;
  const Handle<Memory>::Used memory =
      pinned != nullptr ? pinned->memory->Use() : Handle<Memory>::Used();
  const auto answer = std::make_shared<std::tuple<Status, rpc::Outcome, std::string>>();
  const rpc::Call call{.shard = shard,
                       .method = method,
                       .request = view.bytes(),
                       .timeout = Seconds(timeout),
                       .memory = memory.object};
  const auto keep = [answer](const rpc::Response& response) {
    *answer = {response.status, response.outcome, std::string(response.data.text())};
  };
  const auto tell = [answer, port] { std::apply(port, std::move(*answer)); };
  port.accepted = static_cast<uint64_t>(client.Use()->Start(call, keep, tell).value());
}

// Python may answer from several threads at once.
struct HeldRequest {
  rpc::Request Take() {
    const std::scoped_lock lock(mutex);
    return std::move(request);
  }

  std::mutex mutex;
  rpc::Request request;
};

Shared<rpc::Server> Serve(Handle<Engine>& engine, const Port& port, const std::string& service,
                          uint32_t shard, uint32_t shards) {
  return Share(rpc::Server::Start(*engine.Use(),
                                  {.service = service, .shard = shard, .shards = shards},
                                  [port](rpc::Request request) {
                                    const uint32_t method = request.method();
                                    std::string data(request.data().text());
                                    const auto held = std::make_shared<HeldRequest>();
                                    held->request = std::move(request);
                                    port(held, method, std::move(data));
                                  }));
}

}  // namespace

void DefineRpc(py::module_& module) {
  Class<Client>(module, "Client")
      .def("start", StartCall)
      .def(
          "cancel",
          [](Handle<Client>& self, uint64_t id) { return self.Use()->Cancel(rpc::CallId{id}); },
          kUnlocked);
  module.def(
      "connect_client",
      [](Handle<Engine>& engine, const std::vector<std::string>& shards, const std::string& service,
         uint32_t lanes, uint32_t slots_per_lane, size_t request_bytes, size_t response_bytes,
         uint32_t max_queued_calls) {
        return Share(
            Client::Connect(*engine.Use(), {shards, service, lanes, slots_per_lane, request_bytes,
                                            response_bytes, max_queued_calls}));
      },
      kUnlocked);

  py::class_<HeldRequest, std::shared_ptr<HeldRequest>>(module, "Request")
      .def("reply",
           [](HeldRequest& self, const py::handle& response) {
             const View view(response);
             const WithoutGil released;
             Check(self.Take().Reply(view.bytes()));
           })
      .def(
          "fail",
          [](HeldRequest& self, const std::string& message) { Check(self.Take().Fail(message)); },
          kUnlocked);
  Class<rpc::Server>(module, "Server");
  module.def("serve", Serve, kUnlocked);
}

}  // namespace fenceline::python
