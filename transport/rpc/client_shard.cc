#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/rpc/client.h"

namespace fenceline::internal {
namespace {

// The server also forgets by itself, after a while.
constexpr size_t kMostToForget = 256;

}  // namespace

Shard::Shard(RpcClient& client, uint32_t index, std::string address)
    : client_(client),
      index_(index),
      address_(std::move(address)),
      outage_{{Code::kUnavailable, "the server has not answered yet"}},
      send_timer_(client.core().timers(), [this] { SendQueued(); }) {
  LaneKeeper::Owner& owner = *this;
  for (uint32_t lane = 0; lane < client.options().lanes; ++lane) {
    keepers_.emplace_back(client.core(), address_, client.options().service, owner);
  }
}

[[gnu::noinline]] ClientSession* Shard::ChooseSession() {
  const auto best = std::ranges::max_element(sessions_, {}, &ClientSession::free_slots);
  return last_ = best != sessions_.end() && (*best)->free_slots() > 0 ? *best : nullptr;
}

[[gnu::noinline]] size_t Shard::ready_lanes() const {
  return std::ranges::count_if(sessions_, &ClientSession::takes_calls);
}

Status Shard::Describe(Code code, std::string_view what) const {
  return Failure(code, "shard {} at {}: {}", index_, address_, what);
}

Status Shard::Problem(Code code, std::string_view prefix) const {
  std::string_view cause = outage_.reason.message();
  if (ready_lanes() > 0 && (outage_.reason.ok() || !queue_.empty())) {
    cause = "every slot was in use";
  } else if (outage_.reason.ok()) {
    cause = "its lanes were being rebuilt";
  }
  if (code == Code::kTimeout && ready_lanes() == 0) code = outage_.code_at_deadline();
  return Describe(code, fmt::format("{}{}", prefix, cause));
}

const Status& Shard::Expiry(Duration timeout) {
  const TimePoint now = client_.core().now();
  // Calls that share a deadline differ in their timeouts, by less than the rounding.
  if (expiry_.made_at != now || std::chrono::abs(expiry_.timeout - timeout) > timeout / 10'000) {
    expiry_.timeout = timeout;
    expiry_.made_at = now;
    expiry_.status = Problem(
        Code::kTimeout,
        fmt::format("no answer within {}; the call was not sent: ", RoundDuration(timeout)));
  }
  return expiry_.status;
}

[[gnu::noinline]] void Shard::Enqueue(Call& call) {
  if (!call.lent()) {
    client_.copy_capacity_ -= call.copy_.capacity();
    call.copy_.assign(call.request_.begin(), call.request_.end());
    client_.copy_capacity_ += call.copy_.capacity();
    client_.queued_bytes_ += call.copy_.size();
    queued_bytes_ += call.copy_.size();
    call.request_ = call.copy_;
  }
  queue_.PushBack(call);
  if (SessionWithRoom() != nullptr) send_timer_.Soon();
}

void Shard::Requeue(Call& call) {
  queue_.PushFront(call);
  OnRoom();
}

void Shard::NoteHandedOver(Generation lane) {
  Writer{handed_over_}(lane);
  if (handed_over_.size() > kMostToForget * sizeof lane) handed_over_.erase(0, sizeof lane);
}

void Shard::OnHandedOver(Generation lane) {
  NoteHandedOver(lane);
  if (client_.closed() || to_forget_.size() == kMostToForget) return;
  to_forget_.push_back(lane);
  send_timer_.Defer();
}

// The copy keeps its storage for the next call, as far as the byte limit allows.
void Shard::Dequeue(Call& call) {
  queue_.Remove(call);
  client_.queued_bytes_ -= call.copy_.size();
  queued_bytes_ -= call.copy_.size();
  call.copy_.clear();
  if (client_.copy_capacity_ > client_.options().max_queued_bytes) {
    client_.copy_capacity_ -= std::exchange(call.copy_, {}).capacity();
  }
}

void Shard::SendQueued() {
  // The next round first finds out which lanes are still alive.
  if (client_.core().loop_stalled()) return send_timer_.Soon();
  for (ClientSession* session : sessions_) {
    if (!session->takes_calls()) continue;
    std::erase_if(to_forget_, [&](Generation lane) { return session->TellToForget(lane); });
  }
  for (Call& call : queue_) {
    ClientSession* session = SessionWithRoom();
    if (session == nullptr) return;
    if (!session->live()) return send_timer_.Soon();
    if (client_.core().now() >= call.deadline()) {
      call.Abandon(Code::kTimeout);
    } else if (call.origin_ == nullptr) {
      session->Launch(call, call.request_);
      Dequeue(call);
    } else if (session->Resume(call)) {
      Dequeue(call);
    }
  }
}

void Shard::Remove(ClientSession& session) {
  std::erase(sessions_, &session);
  last_ = nullptr;
}

void Shard::OnLaneReady() {
  outage_ = {};
  if (!queue_.empty() || !to_forget_.empty()) send_timer_.Defer();
}

void Shard::OnNoLane(const Outage& outage) {
  outage_ = outage;
  if (fails_calls()) {
    const Status problem = Problem();
    for (Call& call : queue_) call.FailQueued(problem);
  }
  if (!outage.ends_handover) return;
  // Those that were handed over are the first.
  for (Call& call : queue_) {
    if (call.origin_ == nullptr) break;
    if (call.origin_->next == ClientSlot::Next::kSendAgain) continue;
    call.FailQueued(Describe(Code::kInterrupted, outage.reason.message()));
  }
}

void Shard::Shutdown() {
  keepers_.clear();
  send_timer_.Cancel();
  for (Call& call : queue_) call.Abandon(Code::kCancelled);
  for (ClientSession* session : sessions_) session->CancelAll();
}

}  // namespace fenceline::internal
