#include "transport/rpc/server.h"

#include <algorithm>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {

Status RpcServer::Start() {
  if (options_.shard >= options_.shards || options_.shards > rpc::kMaxShards) {
    return Failure(Code::kInvalidArgument,
                   "shard {} of {} cannot be; number shards from 0, and have 1 to {} of them",
                   options_.shard, options_.shards, rpc::kMaxShards);
  }
  const Status status = Session::CheckDevice(core().limits(), "slot RPC");
  return status.ok() ? core().AddService(options_.service, *this) : status;
}

Status RpcServer::Admit(const SlotTerms& terms, Incarnation client) const {
  const auto has_handover = [&](const auto& entry) {
    return entry.first.first == client && !entry.second->ListNode<ServerSession>::linked();
  };
  if (draining_ && std::ranges::none_of(origins_, has_handover)) {
    return Failure(Code::kUnavailable, "the server of '{}' is draining",
                   Printable(options_.service));
  }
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

bool RpcServer::GiveWay(Service& successor) {
  if (!draining_) return false;
  while (predecessor_ && predecessor_->origins_.empty()) predecessor_ = predecessor_->predecessor_;
  if (auto* heir = dynamic_cast<RpcServer*>(&successor)) heir->predecessor_ = *this;
  return true;
}

ServerSession* RpcServer::FindOrigin(std::pair<Incarnation, Generation> name) const {
  for (const RpcServer* server = this; server != nullptr; server = server->predecessor_.get()) {
    const auto found = server->origins_.find(name);
    if (found != server->origins_.end()) return found->second.get();
  }
  return nullptr;
}

void RpcServer::Drain() {
  if (std::exchange(draining_, true)) return;
  for (const ServerSession& session : sessions_) session.lane().Retire();
}

void RpcServer::OnShutdown() {
  core().RemoveService(options_.service, *this);
  while (!origins_.empty()) origins_.begin()->second->Forget();
  if (!sessions_.empty() && core().settings().linger > Duration::zero()) StartLingering();
  for (ServerSession& session : sessions_) session.Leave();
}

void RpcServer::OnLingerTimeout() {
  for (ServerSession& session : sessions_) session.Close();
}

}  // namespace fenceline::internal
