// rpc::Client: takes the lock, and passes on to RpcClient.
#include <fenceline/rpc.h>

#include <utility>

#include "transport/core/handle.h"
#include "transport/rpc/client.h"

namespace fenceline::rpc {
namespace {

using internal::Loop;
using internal::RpcClient;

bool IsUsable(const std::shared_ptr<RpcClient>& client) {
  return client != nullptr && !client->loop().inherited();
}

Status NoClient() {
  return {Code::kClosed,
          "this Client is empty, or was inherited through fork; use Client::Connect()"};
}

}  // namespace

std::string_view ToString(Outcome outcome) {
  switch (outcome) {
    case Outcome::kRan: return "ran";
    case Outcome::kNotRun: return "not run";
    case Outcome::kUnknown: break;
  }
  return "outcome unknown";
}

Result<Client> Client::Connect(Engine& engine, ClientOptions options) {
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  const Loop::Lock lock(*loop);
  if (loop->closed()) return internal::EngineClosed();
  if (Status status = RpcClient::Check(options, loop->core()); !status.ok()) return status;
  loop->Tick();
  Client client;
  client.client_ = std::make_shared<RpcClient>(loop, std::move(options));
  return client;
}

Client& Client::operator=(Client&& other) noexcept {
  Client old(std::move(other));
  std::swap(client_, old.client_);
  return *this;
}

Client::~Client() {
  internal::EndHandle(client_, [&](auto& client) {
    client.Shutdown();
    client.loop().Finish(client.tasks(), internal::kNever,
                         [&] { return !client.has_loans() && client.loop().chores().queued == 0; });
  });
}

[[gnu::flatten]] Result<CallId> Client::Start(const Call& call,
                                              Callback<void(const Response&)> on_response,
                                              Callback<void()> on_released) {
  if (!IsUsable(client_)) return NoClient();
  if (!on_response) return internal::EmptyCallback("on_response");
  const Loop::Lock lock(client_->loop());
  auto* started = client_->Start(call, internal::Later(client_->loop().Tick(), call.timeout));
  if (started == nullptr) return client_->Refusal(call);
  internal::CallRecord& record = *started;
  record.on_response = std::move(on_response);
  if (on_released) record.on_released = std::move(on_released);
  return CallId{record.id.Pack()};
}

bool Client::Cancel(CallId id) {
  if (!IsUsable(client_)) return false;
  const Loop::Lock lock(client_->loop());
  return client_->Cancel(id);
}

Answer Client::Invoke(const Call& call) {
  Answer answer;
  Invoke(call, answer);
  return answer;
}

void Client::Invoke(const Call& call, Answer& answer) {
  // Our own reference: a callback that runs meanwhile may destroy this Client.
  const std::shared_ptr<RpcClient> client = client_;
  if (!IsUsable(client)) {
    answer = {.status = NoClient(), .data = {}};
    return;
  }
  const Loop::Lock lock(client->loop());
  client->Invoke(call, answer);
}

Future Client::Submit(const Call& call) {
  Future future;
  std::future<Answer>& plain = future;
  if (!IsUsable(client_)) {
    plain = internal::RefusedFuture(NoClient());
    return future;
  }
  const Loop::Lock lock(client_->loop());
  plain = client_->Submit(call);
  if (client_->loop().host().has_virtual_time()) future.simulated_ = client_->shared_loop();
  return future;
}

void Future::wait() const {
  if (const std::shared_ptr<Loop> loop = simulated_.lock(); loop != nullptr && valid()) {
    const Loop::Lock lock(*loop);
    loop->Drive(internal::kNever,
                [&] { return wait_for(Duration()) == std::future_status::ready; });
  }
  future::wait();
}

Answer Future::get() {
  wait();
  return future::get();
}

Status Client::WaitUntilReady(Duration timeout) {
  const std::shared_ptr<RpcClient> client = client_;
  if (!IsUsable(client)) return NoClient();
  const Loop::Lock lock(client->loop());
  return client->WaitUntilReady(timeout);
}

}  // namespace fenceline::rpc
