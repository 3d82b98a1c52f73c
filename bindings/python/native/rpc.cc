#include "bindings/python/native/native.h"
#include "bindings/python/native/operation.h"

namespace fenceline::python {
namespace {

using rpc::Client;

// It is done when the call is answered and its request released.
py::object StartCall(const Shared<Client>& client, py::object pending, uint32_t shard,
                     uint32_t method, const py::handle& request, double timeout,
                     const Pinned* pinned) {
  const View view(request);
  return Operation::Start(std::move(pending), [&](const CompletionPtr& completion) {
    const Handle<Memory>::Used memory =
        pinned != nullptr ? pinned->memory->Use() : Handle<Memory>::Used();
    const rpc::Call call{.shard = shard,
                         .method = method,
                         .request = view.bytes(),
                         .timeout = Seconds(timeout),
                         .memory = memory.object};
    const auto answer = std::make_shared<Later>();
    const auto keep = [answer, completion](const rpc::Response& response) {
      if (!response.status.ok()) completion->Fail(response.status);
      *answer = Pack(response.status, std::string(response.data.text()));
    };
    const auto deliver = [answer, completion] { completion->Finish(std::move(*answer)); };
    return CancellerOf(client, client->Use()->Start(call, keep, deliver).value());
  });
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

// A request that waits stays in its slot, and so counts towards the server's limit on memory.
Shared<rpc::Server> Serve(Handle<Engine>& engine, const PortPtr& port, const std::string& service,
                          uint32_t shard, uint32_t shards) {
  const auto post = [port](rpc::Request request) {
    const auto held = std::make_shared<HeldRequest>();
    held->request = std::move(request);
    port->queue->Push({port, [held] {
                         return py::make_tuple(held, held->request.method(),
                                               py::bytes(held->request.data().text()));
                       }});
  };
  return Share(rpc::Server::Start(*engine.Use(),
                                  {.service = service, .shard = shard, .shards = shards}, post),
               EndingOf(CallbacksOf(port)));
}

// It only asks, again and again, so that Ctrl-C gets through and a simulation's handlers run.
void Drain(Handle<rpc::Server>& server, Hub& hub, double timeout) {
  const Duration deadline = hub.Deadline(Seconds(timeout));
  for (Signal never;;) {
    Status status;
    {
      const WithoutGil released;
      status = server.Use()->Drain(Duration::zero());
    }
    const Duration left = deadline - hub.now();
    if (status.code() != Code::kTimeout) return Check(status);
    if (left <= Duration::zero()) {
      throw Error({Code::kTimeout,
                   "the server still had calls when the time was up; answer the requests that you "
                   "hold, or allow more time"});
    }
    hub.CheckCanMove(true);
    hub.Wait(never, 0, std::min<Duration>(left, std::chrono::milliseconds(2)));
  }
}

}  // namespace

void DefineRpc(py::module_& module) {
  Class<Client>(module, "Client").def("start", StartCall);
  module.def(
      "connect_client",
      [](Handle<Engine>& engine, const std::vector<std::string>& shards, const std::string& service,
         uint32_t lanes, uint32_t slots_per_lane, size_t request_bytes, size_t response_bytes,
         uint32_t max_queued_calls) {
        return Share(Client::Connect(*engine.Use(), {.shards = shards,
                                                     .service = service,
                                                     .lanes = lanes,
                                                     .slots_per_lane = slots_per_lane,
                                                     .request_bytes = request_bytes,
                                                     .response_bytes = response_bytes,
                                                     .max_queued_calls = max_queued_calls}));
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
  Class<rpc::Server>(module, "Server").def("drain", Drain);
  module.def("serve", Serve, kUnlocked);
}

}  // namespace fenceline::python
