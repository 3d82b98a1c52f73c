#include <algorithm>

#include "transport/base/errors.h"
#include "transport/rpc/client.h"

namespace fenceline::internal {

Shard::Shard(RpcClient& client, uint32_t index, std::string address)
    : client_(client),
      index_(index),
      address_(std::move(address)),
      problem_(Code::kUnavailable, "the server has not answered yet"),
      drain_timer_(client.core().timers(), [this] { Drain(); }) {
  LaneKeeper::Owner& owner = *this;
  for (uint32_t lane = 0; lane < client.options().lanes; ++lane) {
    keepers_.emplace_back(client.core(), address_, client.options().service, owner);
  }
}

ClientSession* Shard::ChooseSession() {
  const auto best = std::ranges::max_element(sessions_, {}, &ClientSession::free_slots);
  return last_ = best != sessions_.end() && (*best)->free_slots() > 0 ? *best : nullptr;
}

size_t Shard::ready_lanes() const {
  return std::ranges::count_if(sessions_, &ClientSession::takes_calls);
}

Status Shard::Describe(Code code, std::string_view what) const {
  return Failure(code, "shard {} at {}: {}", index_, address_, what);
}

Status Shard::Problem(Code code, std::string_view prefix) const {
  std::string_view cause = problem_.message();
  if (problem_.ok()) {
    cause = ready_lanes() > 0 ? "every slot was in use" : "its lanes were being rebuilt";
  }
  return Describe(code, fmt::format("{}{}", prefix, cause));
}

[[gnu::noinline]] void Shard::DrainQueue() {
  // The next round first finds out which lanes are still alive.
  if (client_.core().neglected()) {
    DrainSoon();
    return;
  }
  while (!queue_.empty()) {
    ClientSession* session = SessionWithRoom();
    if (session == nullptr) return;
    CallRecord& call = *queue_.front();
    if (client_.core().now() >= call.deadline.when()) {
      client_.Abandon(call, Code::kTimeout);
      continue;
    }
    session->Launch(call);
    client_.Dequeue(call);
  }
}

void Shard::DrainSoon() { drain_timer_.Set(client_.core().now()); }

void Shard::OnLaneReady() {
  problem_ = {};
  Drain();
}

std::shared_ptr<LaneUser> Shard::NewLaneUser() {
  return std::make_shared<ClientSession>(client_.shared_from_this(), *this);
}

void Shard::OnNoLane(const Status& reason) {
  problem_ = reason;
  while (!queue_.empty() && refused()) client_.Abandon(*queue_.front(), Code::kRefused);
}

void Shard::Shutdown() {
  keepers_.clear();
  drain_timer_.Cancel();
  while (!sessions_.empty()) sessions_.back()->Close();
}

}  // namespace fenceline::internal
