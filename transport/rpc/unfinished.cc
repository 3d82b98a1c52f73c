// What the calls of slot RPC are waiting for.
#include "transport/core/oldest.h"
#include "transport/rpc/client.h"
#include "transport/rpc/server.h"

namespace fenceline::internal {

void ClientSession::ShowUnfinished(Oldest& oldest, std::string_view address) const {
  for (const ClientSlot& slot : slots_) {
    if (slot.call == nullptr) continue;
    oldest.Consider(slot.call->started_, "call", address, [&] {
      return live() ? lane().WhatPeerOwes("the server's answer")
                    : "the server to say why the lane has ended, after: " + reason_.message();
    });
  }
}

void Shard::ShowUnfinished(Oldest& oldest) const {
  for (const ClientSession* session : sessions_) session->ShowUnfinished(oldest, address_);
  for (const Call& call : queue_) {
    oldest.Consider(call.started_, "call", address_, [&] {
      return ready_lanes() > 0 ? "a free slot, as all are in use" : ALane(outage_.reason);
    });
  }
}

void RpcClient::ShowUnfinished(Oldest& oldest) const {
  for (const std::unique_ptr<Shard>& shard : shards_) shard->ShowUnfinished(oldest);
}

void ServerSession::ShowUnfinished(Oldest& oldest) const {
  for (const ServerSlot& slot : slots_) {
    if (slot.state != ServerSlot::State::kHandling || !live()) continue;
    oldest.Consider(slot.arrived_at, "request", lane().peer_name(),
                    [] { return "the handler's answer"; });
  }
}

void RpcServer::ShowUnfinished(Oldest& oldest) const {
  for (const ServerSession& session : sessions_) session.ShowUnfinished(oldest);
}

}  // namespace fenceline::internal
