#include <algorithm>

#include "transport/base/errors.h"
#include "transport/rpc/server.h"

namespace fenceline::internal {

using SlotState = ServerSlot::State;

ServerSession::ServerSession(RpcServer& server)
    : SlotChannel(server.core()),
      server_(server),
      overdue_timer_(core().timers(), [this] { OnOverdueTimer(); }),
      keep_timer_(core().timers(), [this] { OnKeepTimer(); }) {}

ServerSession::~ServerSession() {
  server_->reserved_bytes_ -= reserved_bytes_;
  server_->kept_bytes_ -= kept_bytes_;
}

Status ServerSession::Open(std::string_view peer_terms) {
  RemoteKey peer_key;
  if (!Decode(peer_terms, terms_.shard, terms_.shards, terms_.slots, terms_.request_bytes,
              terms_.response_bytes, peer_key.address, peer_key.key) ||
      terms_.slots == 0 || terms_.slots > rpc::kMaxSlotsPerLane) {
    return {Code::kRefused, "that service is slot RPC and the client is not; check its name"};
  }
  name_ = {lane().peer_incarnation(), lane().name()};
  if (Status status = server_->Admit(terms_, name_.first); !status.ok()) return status;
  std::vector<Slot*> slots;
  slots_.reserve(terms_.slots);
  while (slots.size() < terms_.slots) {
    slots.push_back(&slots_.emplace_back(server_->consumer(), *this));
  }
  if (Status status = Allocate(terms_, Side::kServer, std::move(slots)); !status.ok())
    return status;
  SetPeerKey(peer_key);
  reserved_bytes_ = MemoryFor(terms_);
  server_->reserved_bytes_ += reserved_bytes_;
  server_->sessions_.PushBack(*this);
  server_->origins_[name_] = *this;
  if (server_->draining_) lane().Retire();
  return {};
}

std::string ServerSession::Terms() {
  const RemoteKey key = OwnKey();
  return Encode(key.address, key.key);
}

[[gnu::flatten]] void ServerSession::OnMessage(Bytes message) { Receive(*this, message); }

void ServerSession::OnWritten(uint32_t tag) { ReceiveWritten(*this, tag); }

// Sequences only rise and a generation's slots are never reused, so nothing runs twice.
bool ServerSession::Expects(const Slot& slot, const SlotHeader& header) {
  const auto& own = static_cast<const ServerSlot&>(slot);
  return own.state == SlotState::kIdle && header.sequence > own.request.sequence;
}

void ServerSession::OnInbound(Slot& slot, const SlotHeader& header) {
  auto& own = static_cast<ServerSlot&>(slot);
  own.state = SlotState::kArrived;
  own.request = header;
  slot.sending() ? AwaitOutbox(own) : Serve(own);
}

// The client has had our last response before we saw it complete.
[[gnu::noinline]] void ServerSession::AwaitOutbox(ServerSlot& slot) {
  slot.AwaitSent();
  slot.arrived_at = core().now();
  if (!overdue_timer_.pending()) overdue_timer_.Set(core().After(core().settings().drain_timeout));
}

// The next request proves that the last response arrived. If its completion is lost, only a new
// generation frees the slot, and the request should not have to wait for its deadline.
void ServerSession::OnOverdueTimer() {
  TimePoint next = kNever;
  for (const ServerSlot& slot : slots_) {
    if (slot.state != SlotState::kArrived || !slot.sending()) continue;
    next = std::min(next, Later(slot.arrived_at, core().settings().drain_timeout));
  }
  if (next > core().now()) return overdue_timer_.Set(next);
  lane().Displace({Code::kInterrupted, "a response that had arrived never completed"});
}

void ServerSession::OnSent(Slot& slot) {
  auto& own = static_cast<ServerSlot&>(slot);
  if (own.state != SlotState::kArrived) return;
  own.request.verdict == Verdict::kResume ? Resume(own) : Serve(own);
}

bool ServerSession::Gather(uint32_t index, Lease& lease, std::span<const Bytes> pieces,
                           size_t bytes) {
  if (!answers_) {
    std::byte* at = slots_[index].outbox();
    for (const Bytes& piece : pieces) CopyBytes(piece, std::exchange(at, at + piece.size()));
    return RespondLate(index, bytes, Verdict::kSucceeded);
  }
  Send(Conclude(slots_[index], bytes, Verdict::kSucceeded), lease, pieces,
       server_->options_.copy_below_bytes);
  return true;
}

Status ServerSession::ResponseRefused() {
  return {Code::kInterrupted,
          "the response was refused: its lane or its server has ended, and the caller has been "
          "answered"};
}

Status ServerSession::TooLarge(size_t bytes) const {
  return Failure(
      Code::kInvalidArgument,
      "the response has {} bytes and the client's slot holds {}; raise its response_bytes", bytes,
      terms_.response_bytes);
}

// Only the headers are sent, so the handler may go on writing to the outbox.
[[gnu::noinline]] void ServerSession::Decline(ServerSlot& slot, Verdict verdict) {
  if (slot.request.verdict == Verdict::kResume) verdict = Verdict::kAbandoned;
  if (verdict == Verdict::kNotRun) ++core().counters().rpc_requests_dropped;
  Send(Conclude(slot, 0, verdict));
  slot.state = SlotState::kDeclined;
}

void ServerSession::Leave() {
  Uncork();
  answers_ = false;
  const auto was_used = [](const ServerSlot& slot) { return slot.request.sequence > 0; };
  if (!server_->lingering() || std::ranges::none_of(slots_, was_used)) return Close();
  for (ServerSlot& slot : slots_) {
    if (slot.state == SlotState::kHandling || slot.state == SlotState::kResuming)
      Decline(slot, Verdict::kAbandoned);
    if (slot.state == SlotState::kArrived && !slot.sending()) Serve(slot);
  }
  lane().Retire();
}

void ServerSession::OnBroken(const Status& /*reason*/) {
  answers_ = false;
  DropCorked();
  overdue_timer_.Cancel();
  // A client closes in good order when it has all its answers, or wants none.
  if (server_->lingering() && !lane().was_closed_by_peer()) WarnOfLoss();
  server_->sessions_.Remove(*this);
  if (server_->sessions_.empty()) server_->StopLingering();
  Keep();
  for (ServerSlot& slot : slots_) {
    if (slot.state != SlotState::kArrived) continue;
    slot.state = SlotState::kIdle;
    ++core().counters().rpc_requests_dropped;
  }
}

void ServerSession::WarnOfLoss() const {
  const auto unsent = std::ranges::count_if(slots_, [](const ServerSlot& slot) {
    return slot.state != SlotState::kDeclined && slot.sending();
  });
  if (unsent == 0) return;
  core().reporter().Log(LogLevel::kWarning,
                        "{}: {} responses of a server that has ended may be lost: the client went "
                        "away, or did not take them within EngineOptions::linger",
                        lane().peer_name(), unsent);
}

}  // namespace fenceline::internal
