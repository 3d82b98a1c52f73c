#include "bindings/c/boundary.h"

using namespace fenceline;
using namespace fenceline::internal::c;

struct fl_rpc_client {
  rpc::Client object;
};

struct fl_rpc_server {
  rpc::Server object;
};

struct fl_rpc_request {
  rpc::Request object;
};

namespace {

static_assert(FL_UNKNOWN == static_cast<int>(rpc::Outcome::kUnknown));

rpc::Call CallOf(const fl_rpc_call* pointer) {
  const fl_rpc_call given = ReadOperation(pointer, "call");
  rpc::Call call{.shard = given.shard,
                 .method = given.method,
                 .request = BytesAt(given.request, given.request_bytes, "the call's request"),
                 .memory = ObjectOf(given.memory)};
  Override(call.timeout, given.timeout_ns);
  return call;
}

}  // namespace

fl_code fl_rpc_client_connect(fl_engine* engine, const char* const* shards, size_t shard_count,
                              const fl_rpc_client_options* options, fl_rpc_client** client,
                              fl_error* error) {
  return Create(client, error, [&] {
    const fl_rpc_client_options given = ReadOptions(options);
    rpc::ClientOptions chosen;
    for (const char* shard : Listed(shards, shard_count, "shards"))
      chosen.shards.emplace_back(Given(shard, "a shard's address"));
    Override(chosen.service, given.service);
    Override(chosen.lanes, given.lanes);
    Override(chosen.slots_per_lane, given.slots_per_lane);
    Override(chosen.request_bytes, given.request_bytes);
    Override(chosen.response_bytes, given.response_bytes);
    Override(chosen.max_queued_calls, given.max_queued_calls);
    return rpc::Client::Connect(Given(engine, "engine")->object, std::move(chosen));
  });
}

void fl_rpc_client_destroy(fl_rpc_client* client) { delete client; }

fl_code fl_rpc_invoke(fl_rpc_client* client, const fl_rpc_call* call, fl_rpc_response* response,
                      fl_error* error) {
  return Guarded(error, [&] {
    *Given(response, "response") = {.outcome = FL_NOT_RUN, .data = nullptr, .bytes = 0};
    const rpc::Call checked = CallOf(call);
    rpc::Client& caller = Given(client, "client")->object;
    response->outcome = FL_UNKNOWN;  // If memory runs out from here on.
    const rpc::Answer answer = caller.Invoke(checked);
    response->outcome = static_cast<fl_outcome>(answer.outcome);
    if (answer.status.ok()) response->data = Copied(answer.data);
    response->bytes = answer.data.size();
    return answer.status;
  });
}

void fl_rpc_response_free(fl_rpc_response* response) {
  if (response == nullptr) return;
  std::free(const_cast<void*>(std::exchange(response->data, nullptr)));
  response->bytes = 0;
}

fl_code fl_rpc_start(fl_rpc_client* client, const fl_rpc_call* call,
                     void (*on_response)(void*, const fl_error*, const fl_rpc_response*),
                     void (*on_released)(void*), void* context, uint64_t* id, fl_error* error) {
  return Guarded(error, [&] {
    const auto answer = [callback = Given(on_response, "on_response"),
                         context](const rpc::Response& response) {
      const CStatus status(response.status);
      const fl_rpc_response converted{static_cast<fl_outcome>(response.outcome),
                                      response.data.data(), response.data.size()};
      callback(context, &status, &converted);
    };
    const rpc::CallId started =
        Given(client, "client")
            ->object.Start(CallOf(call), answer, Plain(on_released, context))
            .value();
    if (id != nullptr) *id = static_cast<uint64_t>(started);
  });
}

bool fl_rpc_cancel(fl_rpc_client* client, uint64_t id) {
  return Or(false, [&] { return Given(client, "client")->object.Cancel(rpc::CallId{id}); });
}

fl_code fl_rpc_server_start(fl_engine* engine, const fl_rpc_server_options* options,
                            void (*handler)(void*, fl_rpc_request*), void* context,
                            fl_rpc_server** server, fl_error* error) {
  return Create(server, error, [&] {
    const fl_rpc_server_options given = ReadOptions(options);
    rpc::ServerOptions chosen{.shard = given.shard};
    Override(chosen.service, given.service);
    Override(chosen.shards, given.shards);
    return rpc::Server::Start(Given(engine, "engine")->object, std::move(chosen),
                              [handle = Given(handler, "handler"), context](rpc::Request request) {
                                handle(context, new fl_rpc_request{std::move(request)});
                              });
  });
}

fl_code fl_rpc_server_drain(fl_rpc_server* server, int64_t timeout_ns, fl_error* error) {
  return Guarded(error,
                 [&] { return Given(server, "server")->object.Drain(Duration(timeout_ns)); });
}

void fl_rpc_server_destroy(fl_rpc_server* server) { delete server; }

uint32_t fl_rpc_request_method(const fl_rpc_request* request) {
  return request != nullptr ? request->object.method() : 0;
}

const void* fl_rpc_request_data(const fl_rpc_request* request, size_t* bytes) {
  const Bytes data = request != nullptr ? request->object.data() : Bytes();
  if (bytes != nullptr) *bytes = data.size();
  return data.data();
}

fl_code fl_rpc_reply(fl_rpc_request* request, const void* data, size_t bytes, fl_error* error) {
  return Guarded(error, [&] {
    const std::unique_ptr<fl_rpc_request> owned(Given(request, "request"));
    return owned->object.Reply(BytesAt(data, bytes, "data"));
  });
}

fl_code fl_rpc_fail(fl_rpc_request* request, const char* message, fl_error* error) {
  return Guarded(error, [&] {
    const std::unique_ptr<fl_rpc_request> owned(Given(request, "request"));
    return owned->object.Fail(Given(message, "message"));
  });
}
