#include "transport/rpc/server.h"

#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/handle.h"

namespace fenceline {
namespace internal {

Status RpcServer::Start(Callback<void(rpc::Request)>& handler) {
  if (loop_->closed()) return EngineClosed();
  if (!handler) return EmptyCallback("the handler");
  if (options_.shard >= options_.shards || options_.shards > rpc::kMaxShards) {
    return Failure(Code::kInvalidArgument,
                   "shard {} of {} cannot be; number shards from 0, and have 1 to {} of them",
                   options_.shard, options_.shards, rpc::kMaxShards);
  }
  Status status = SlotChannel::CheckDevice(loop_->core().limits());
  if (status.ok()) status = loop_->core().AddService(options_.service, *this);
  if (!status.ok()) return status;
  serving_ = true;
  handler_ = std::move(handler);
  loop_->tenants().PushBack(*this);
  return {};
}

std::shared_ptr<LaneUser> RpcServer::NewLaneUser() {
  return std::make_shared<ServerSession>(shared_from_this());
}

Status RpcServer::Admit(const SlotTerms& terms) const {
  if (terms.shard != options_.shard || terms.shards != options_.shards) {
    return Failure(
        Code::kRefused,
        "shard differs: the client takes this server for shard {} of {}, and it is shard "
        "{} of {}; list every shard's address, in order",
        terms.shard, terms.shards, options_.shard, options_.shards);
  }
  const auto too_large = [](std::string_view field, size_t asked, size_t allowed) {
    return Failure(Code::kRefused,
                   "{0} differs: the client asks for {1} and the server allows {2}; lower it, or "
                   "raise the server's max_{0}",
                   field, asked, allowed);
  };
  const size_t max_request = std::min(options_.max_request_bytes, rpc::kMaxPayloadBytes);
  const size_t max_response = std::min(options_.max_response_bytes, rpc::kMaxPayloadBytes);
  if (terms.request_bytes > max_request) {
    return too_large("request_bytes", terms.request_bytes, max_request);
  }
  if (terms.response_bytes > max_response) {
    return too_large("response_bytes", terms.response_bytes, max_response);
  }
  const size_t needed = SlotChannel::MemoryFor(terms);
  const size_t limit = options_.max_slot_memory_bytes;
  if (needed + reserved_bytes_ <= limit) return {};
  return Failure(
      needed > limit ? Code::kRefused : Code::kUnavailable,
      "the lane's slots need {}, and the server has {} of its max_slot_memory_bytes left; "
      "use fewer or smaller slots, or raise that limit",
      FormatSize(needed), FormatSize(limit - reserved_bytes_));
}

// Another server may have the name by the second time.
void RpcServer::StopServing() {
  if (std::exchange(serving_, false)) loop_->core().RemoveService(options_.service);
}

// The step may take its session off the list.
void RpcServer::ForEachSession(void (ServerSession::*step)()) {
  for (ServerSession* next = sessions_.front(); next != nullptr;) {
    (std::exchange(next, sessions_.Next(*next))->*step)();
  }
}

Status RpcServer::Drain(Duration timeout) {
  if (!linked()) return EngineClosed();
  const TimePoint limit = Later(loop_->Tick(), timeout);
  StopServing();
  ForEachSession(&ServerSession::Retire);
  loop_->Drive(limit, [&] { return sessions_.empty() || !linked(); });
  if (!linked()) return {Code::kClosed, "the server or its engine was closed while it drained"};
  if (sessions_.empty()) return {};
  return Failure(Code::kTimeout,
                 "{} lanes still had calls after {}; answer the requests that you hold, or allow "
                 "more time",
                 sessions_.size(), FormatDuration(timeout));
}

void RpcServer::Shutdown() {
  if (!linked()) return;
  loop_->tenants().Remove(*this);
  StopServing();
  loop_->Tick();
  loop_->core().Uncork();
  ForEachSession(&ServerSession::Leave);
}

void RpcServer::End() {
  Shutdown();
  loop_->Finish(tasks_, kNever, [&] { return loans_ == 0; });
  ended_ = true;
  DropHandlerIfEnded();
}

// The handler may be the very callback that is destroying the server.
[[gnu::noinline]] void RpcServer::DropHandlerIfEnded() {
  if (!ended_ || tasks_.running > 0) return;
  Callback<void(rpc::Request)> handler = std::move(handler_);
  const Loop::Unlock unlock(*loop_);
  handler = {};
}

}  // namespace internal

namespace rpc {
namespace {

Status AnsweredAlready() {
  return {Code::kInvalidArgument,
          "the request was answered already, or moved from; answer it once"};
}

}  // namespace

Result<Server> Server::Start(Engine& engine, ServerOptions options,
                             Callback<void(Request)> handler) {
  const std::shared_ptr<internal::Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  const internal::Loop::Lock lock(*loop);
  auto state = std::make_shared<internal::RpcServer>(loop, std::move(options));
  if (Status status = state->Start(handler); !status.ok()) return status;
  Server server;
  server.server_ = std::move(state);
  return server;
}

Server& Server::operator=(Server&& other) noexcept {
  Server old(std::move(other));
  std::swap(server_, old.server_);
  return *this;
}

Server::~Server() { internal::EndHandle(server_); }

Status Server::Drain(Duration timeout) {
  // Our own reference: a callback that runs meanwhile may destroy this Server.
  const std::shared_ptr<internal::RpcServer> server = server_;
  if (server == nullptr || server->loop().inherited()) {
    return {Code::kClosed,
            "this Server is empty, or was inherited through fork; use Server::Start()"};
  }
  const internal::Loop::Lock lock(server->loop());
  return server->Drain(timeout);
}

Request& Request::operator=(Request&& other) noexcept {
  Request old(std::move(other));
  std::swap(session_, old.session_);
  std::swap(slot_, old.slot_);
  method_ = old.method_;
  data_ = old.data_;
  buffer_ = old.buffer_;
  return *this;
}

[[gnu::noinline]] void Request::Drop() { (void)Fail("the handler dropped the request unanswered"); }

Status Request::Reply(Bytes response) {
  const auto session = std::move(session_);
  return session != nullptr ? session->Reply(slot_, response) : AnsweredAlready();
}

Status Request::Gather(const Memory& memory, std::span<const Bytes> pieces,
                       Callback<void()> on_released) {
  const auto session = std::move(session_);
  return session != nullptr ? session->Gather(slot_, memory, pieces, on_released)
                            : AnsweredAlready();
}

Status Request::Fail(std::string_view message) {
  const auto session = std::move(session_);
  return session != nullptr ? session->Fail(slot_, message) : AnsweredAlready();
}

}  // namespace rpc
}  // namespace fenceline
