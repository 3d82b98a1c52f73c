#include <fenceline/rpc.h>

#include <cstring>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/rpc/server.h"
#include "transport/runtime/driver.h"

namespace fenceline {
namespace internal {

class RpcServerDriver final : public Hosted<RpcServer, Callback<void(rpc::Request)>> {
 public:
  using Hosted::Hosted;

  // Takes `on_released` only if it succeeds.
  bool Gather(ServerSession& session, uint32_t slot, Region& memory, std::span<const Bytes> pieces,
              size_t bytes, Callback<void()>& on_released) {
    Gathered& gathered = gathered_.Take(*this);
    gathered.Lend(memory, this);
    const bool accepted = session.Gather(slot, gathered, pieces, bytes);
    if (accepted) gathered.on_released = std::move(on_released);
    gathered.Seal();
    return accepted;
  }

 private:
  static constexpr uint8_t kGathered = 1;

  struct Gathered : Lease, Output {
    explicit Gathered(RpcServerDriver& server)
        : Lease(server.core()), Output(&server, server, kGathered) {}
    std::string_view purpose() const override { return "response"; }
    void OnReturned() override { Emit(); }

    Callback<void()> on_released;
  };

  [[gnu::flatten]] void Deliver(Output& output) override {
    if (output.kind == kGathered) return Release(static_cast<Gathered&>(output));
    auto& slot = static_cast<ServerSlot&>(output);
    auto& session = static_cast<ServerSession&>(output.owner);
    if (!session.BeginHandling(slot)) return;
    rpc::Request request;
    Access::Bind(request.handle_, loop(), session, kNothingToClose);
    request.slot_ = slot.index();
    request.method_ = slot.request.method;
    request.data_ = {slot.inbox(), slot.request.bytes};
    request.buffer_ = {slot.outbox(), session.response_bytes()};
    CallUser([&] { callbacks.Forward(std::move(request)); });
  }

  [[gnu::noinline]] void Release(Gathered& gathered) {
    Callback<void()> on_released = std::move(gathered.on_released);
    gathered_.Give(gathered);
    CallOnce(*this, on_released);
  }

  Pool<Gathered> gathered_;
};

}  // namespace internal

namespace rpc {
namespace {

using internal::Enter;
using internal::Entering;
using internal::Failure;
using internal::Loop;
using internal::RpcServerDriver;
using internal::ServerSession;
using internal::Verdict;

[[gnu::cold, gnu::noinline]] Status AnsweredAlready() {
  return {Code::kInvalidArgument,
          "the request was answered already, or moved from; answer it once"};
}

[[gnu::cold, gnu::noinline]] Status Inherited(detail::Handle<ServerSession>& handle) {
  handle = {};
  return internal::HandleClosed();
}

// The request's holder has its outbox, so that is filled before the lock is taken.
[[gnu::always_inline]] inline Status Respond(detail::Handle<ServerSession>& handle, uint32_t slot,
                                             std::byte* outbox, Bytes payload, Verdict verdict) {
  if (handle.loop().inherited()) return Inherited(handle);
  const auto offset =
      reinterpret_cast<uintptr_t>(payload.data()) - reinterpret_cast<uintptr_t>(outbox);
  if (offset >= payload.size()) [[likely]] {
    internal::CopyShort(payload, outbox);
  } else if (offset > 0) {
    std::memmove(outbox, payload.data(), payload.size());
  }
  const bool accepted = internal::Access::Spend(handle, [&](ServerSession& session) {
    return session.Respond(slot, payload.size(), verdict);
  });
  return accepted ? Status() : ServerSession::ResponseRefused();
}

// The caller is told why, too.
[[gnu::noinline]] Status Reject(Request& request, Status status) {
  (void)request.Fail(status.message());
  return status;
}

[[gnu::cold, gnu::noinline]] Status RejectTooLarge(Request& request, size_t bytes) {
  return Reject(request, internal::Access::handle(request)->TooLarge(bytes));
}

}  // namespace

Result<Server> Server::Start(Engine& engine, ServerOptions options,
                             Callback<void(Request)> handler) {
  return Enter(engine, [&](Loop& loop) -> Result<Server> {
    if (!handler) return internal::EmptyCallback("the handler");
    auto& server = internal::New<RpcServerDriver>(loop, std::move(options));
    if (Status status = server.Start(); !status.ok()) return status;
    server.callbacks = std::move(handler);
    return internal::Access::Wrap<Server>(loop, server, internal::kShutDown);
  });
}

Status Server::Drain(Duration timeout) {
  return Enter(handle_, [&](RpcServerDriver& server, Loop& loop) -> Status {
    server.Drain();
    loop.Drive(loop.core().After(timeout), [&] { return server.lanes() == 0 || server.closed(); });
    if (server.closed())
      return {Code::kClosed, "the server or its engine was closed while it drained"};
    if (server.lanes() == 0) return {};
    return Failure(Code::kTimeout,
                   "{} lanes still had calls after {}; answer the requests that you hold, or allow "
                   "more time",
                   server.lanes(), internal::RoundDuration(timeout));
  });
}

Request& Request::operator=(Request&& other) noexcept {
  Request old(std::move(other));
  std::swap(handle_, old.handle_);
  std::swap(slot_, old.slot_);
  std::swap(buffer_, old.buffer_);
  method_ = old.method_;
  data_ = old.data_;
  return *this;
}

[[gnu::noinline]] void Request::Drop() { (void)Fail("the handler dropped the request unanswered"); }

[[gnu::flatten]] Status Request::Reply(Bytes response) {
  if (!handle_) return AnsweredAlready();
  if (response.size() > buffer_.size()) return RejectTooLarge(*this, response.size());
  return Respond(handle_, slot_, buffer_.data(), response, Verdict::kSucceeded);
}

Status Request::Fail(std::string_view message) {
  if (!handle_) return AnsweredAlready();
  return Respond(handle_, slot_, buffer_.data(), message.substr(0, internal::kMaxErrorBytes),
                 Verdict::kFailed);
}

Status Request::Gather(const Memory& memory, std::span<const Bytes> pieces,
                       Callback<void()> on_released) {
  if (!handle_) return AnsweredAlready();
  Status status = Enter<Entering::kUntimed>(handle_, [&](ServerSession& session) -> Status {
    const Result<internal::Region*> region = internal::Region::OfHost(memory, session.core());
    if (!region.ok()) return region.status();
    const Result<size_t> bytes = (*region)->SizeOf(pieces);
    if (!bytes.ok()) return bytes.status();
    if (*bytes > buffer_.size()) return session.TooLarge(*bytes);
    const bool accepted = static_cast<RpcServerDriver&>(session.server())
                              .Gather(session, slot_, **region, pieces, *bytes, on_released);
    internal::Access::Unbind(handle_);
    return accepted ? Status() : ServerSession::ResponseRefused();
  });
  return handle_ ? Reject(*this, std::move(status)) : status;
}

}  // namespace rpc
}  // namespace fenceline
