#include <fenceline/rpc.h>

#include <future>
#include <memory>
#include <optional>

#include "transport/base/errors.h"
#include "transport/rpc/client.h"
#include "transport/runtime/driver.h"

namespace fenceline {
namespace internal {

namespace {

// A call, and how its caller waits: with callbacks, with a future, or in Invoke().
struct PendingCall : Call {
  PendingCall(RpcClient& client, const Pool<PendingCall>& pool)
      : Call(client), id{.index = static_cast<uint32_t>(pool.size()), .version = 1} {}

  Id<PendingCall> id;
  Callback<void(const rpc::Response&)> on_response;
  Callback<void()> on_released;
  bool in_two_steps = false;  // If not, it is released with its answer, and nobody is told.
  bool in_callback = false;
  std::optional<std::promise<rpc::Answer>> promise;
};

}  // namespace

class RpcClientDriver final : public Hosted<RpcClient> {
 public:
  using Hosted::Hosted;

  // Null if Refusal() has a reason.
  [[gnu::always_inline]] PendingCall* Start(const rpc::Call& call, TimePoint deadline) {
    PendingCall& pending = calls_.Take(*this, calls_);
    if (RpcClient::Start(pending, call, deadline)) return &pending;
    calls_.Give(pending);
    return nullptr;
  }

  // The callbacks are taken only if it succeeds.
  [[gnu::always_inline]] Result<rpc::CallId> Start(
      const rpc::Call& call, Callback<void(const rpc::Response&)>& on_response,
      Callback<void()>* on_released) {
    if (!on_response) [[unlikely]]
      return Refuse(nullptr);
    PendingCall* pending = Start(call, core().After(call.timeout));
    if (pending == nullptr) [[unlikely]]
      return Refuse(&call);
    // The old one is empty, so it needs no destructor.
    std::construct_at(&pending->on_response, std::move(on_response));
    if (on_released != nullptr) pending->on_released = std::move(*on_released);
    if ((on_released != nullptr && pending->on_released) || pending->lent())
      pending->in_two_steps = true;
    return rpc::CallId{pending->id.Pack()};
  }

  bool Cancel(Id<PendingCall> id) {
    if (id.index >= calls_.size()) return false;
    PendingCall& call = calls_[id.index];
    if (call.id != id || call.answered()) return false;
    call.Abandon(Code::kCancelled);
    return true;
  }

  Status Invoke(const rpc::Call& call, rpc::Answer& answer) {
    const TimePoint deadline = core().After(call.timeout);
    PendingCall* pending = nullptr;
    Status status = RunBlocking(
        loop(), deadline, [&] { return !IsBusy(call); },
        [&] {
          pending = Start(call, deadline);
          if (pending == nullptr) return Refusal(call);
          pending->consumer = nullptr;
          return Status();
        },
        [&] { return pending->released(); });
    if (status.ok()) Collect(*pending, answer);
    return status;
  }

  Status Submit(const rpc::Call& call, std::promise<rpc::Answer>& promise) {
    if (!loop().standby().Alert()) {
      return {Code::kUnavailable, "the engine cannot start a thread for futures; raise ulimit -u"};
    }
    PendingCall* pending = Start(call, core().After(call.timeout));
    if (pending == nullptr) return Refusal(call);
    pending->consumer = &futures_;
    pending->promise = std::move(promise);
    ++loop().standby().futures();
    return {};
  }

 private:
  // Making a future ready needs no callback, so any thread that moves the network can do it.
  struct Futures final : Driver {
    explicit Futures(RpcClientDriver& client)
        : Driver(client.loop(), Runs::kChores), client(client) {}

    void Deliver(Output& output) override {
      auto& call = static_cast<PendingCall&>(output);
      if (!call.released()) return;
      std::promise<rpc::Answer> promise = *std::exchange(call.promise, {});
      rpc::Answer answer;
      client.Collect(call, answer);
      --loop().standby().futures();
      promise.set_value(std::move(answer));
    }

    RpcClientDriver& client;
  };

  [[gnu::flatten]] void Deliver(Output& output) override {
    auto& call = static_cast<PendingCall&>(output);
    if (call.in_two_steps) [[unlikely]]
      return DeliverStep(call);
    Answer(call);
    Recycle(call);
  }

  // Apart, so that Start() has no Status on its stack.
  [[gnu::noinline]] Result<rpc::CallId> Refuse(const rpc::Call* call) {
    return call != nullptr ? Refusal(*call) : EmptyCallback("on_response");
  }

  [[gnu::always_inline]] void Answer(PendingCall& call) {
    call.BeginReading();
    CallUser([&] { call.on_response.CallAndReset(call.answer); });
    call.DoneReading();
  }

  // It may be released while on_response runs. Then that delivery goes on to the end.
  [[gnu::noinline]] void DeliverStep(PendingCall& call) {
    if (std::exchange(call.in_callback, true)) return;
    if (call.on_response) Answer(call);
    call.in_callback = false;
    if (!call.released() || call.Output::linked()) return;
    Callback<void()> on_released = std::move(call.on_released);
    call.in_two_steps = false;
    Recycle(call);
    CallOnce(*this, on_released);
  }

  void Collect(PendingCall& call, rpc::Answer& answer) {
    answer.status = call.answer.status;
    answer.outcome = call.answer.outcome;
    answer.data.assign(call.answer.data.begin(), call.answer.data.end());
    call.DoneReading();
    call.consumer = this;
    Recycle(call);
  }

  void Recycle(PendingCall& call) {
    ++call.id.version;
    calls_.Give(call);
  }

  Pool<PendingCall> calls_;
  Futures futures_{*this};
};

}  // namespace internal

namespace rpc {

using internal::Enter;
using internal::Loop;
using internal::RpcClientDriver;

std::string_view ToString(Outcome outcome) {
  switch (outcome) {
    case Outcome::kRan: return "ran";
    case Outcome::kNotRun: return "not run";
    case Outcome::kUnknown: break;
  }
  return "outcome unknown";
}

Result<Client> Client::Connect(Engine& engine, ClientOptions options) {
  return Enter(engine, [&](Loop& loop) -> Result<Client> {
    if (Status status = RpcClientDriver::Check(options, loop.core()); !status.ok()) return status;
    auto& client = internal::New<RpcClientDriver>(loop, std::move(options));
    return internal::Access::Wrap<Client>(loop, client, internal::kShutDown);
  });
}

[[gnu::flatten]] Result<CallId> Client::Start(const Call& call,
                                              Callback<void(const Response&)> on_response) {
  return Enter<internal::Entering::kBrief>(
      handle_, [&](RpcClientDriver& client) { return client.Start(call, on_response, nullptr); });
}

Result<CallId> Client::Start(const Call& call, Callback<void(const Response&)> on_response,
                             Callback<void()> on_released) {
  return Enter<internal::Entering::kBrief>(handle_, [&](RpcClientDriver& client) {
    return client.Start(call, on_response, &on_released);
  });
}

bool Client::Cancel(CallId id) {
  return Enter(handle_, [&](RpcClientDriver& client) {
    return client.Cancel(internal::Id<internal::PendingCall>::Unpack(static_cast<uint64_t>(id)));
  });
}

Answer Client::Invoke(const Call& call) {
  Answer answer;
  Invoke(call, answer);
  return answer;
}

void Client::Invoke(const Call& call, Answer& answer) {
  Status refusal =
      Enter(handle_, [&](RpcClientDriver& client) { return client.Invoke(call, answer); });
  if (refusal.ok()) return;
  answer.status = std::move(refusal);
  answer.outcome = Outcome::kNotRun;
  answer.data.clear();
}

Future Client::Submit(const Call& call) {
  std::promise<Answer> promise;
  Future future;
  static_cast<std::future<Answer>&>(future) = promise.get_future();
  Status refusal = Enter(handle_, [&](RpcClientDriver& client, Loop& loop) {
    if (loop.host().has_virtual_time()) future.simulated_ = loop.weak_from_this();
    return client.Submit(call, promise);
  });
  if (!refusal.ok()) promise.set_value({.status = std::move(refusal), .data = {}});
  return future;
}

void Future::wait() const {
  if (const std::shared_ptr<Loop> loop = simulated_.lock(); loop != nullptr && valid()) {
    const internal::Entry entry(*loop);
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
  return Enter(handle_, [&](RpcClientDriver& client, Loop& loop) {
    return internal::AwaitReadiness(loop, timeout,
                                    [&](bool is_last) { return client.Readiness(is_last); });
  });
}

}  // namespace rpc
}  // namespace fenceline
