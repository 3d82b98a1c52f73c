#include <algorithm>
#include <cstring>
#include <utility>

#include "transport/base/errors.h"
#include "transport/rpc/server.h"

namespace fenceline::internal {

ServerSession::ServerSession(std::shared_ptr<RpcServer> server)
    : SlotChannel(server->loop().core()),
      server_(std::move(server)),
      overdue_timer_(core().timers(), [this] { OnOverdueTimer(); }),
      linger_timer_(core().timers(), [this] { lane().Close(); }) {}

ServerSession::~ServerSession() { server_->reserved_bytes_ -= reserved_bytes_; }

Result<std::string> ServerSession::Open(Lane& lane, std::string_view peer_terms) {
  RemoteKey peer_key;
  if (!Decode(peer_terms, terms_.shard, terms_.shards, terms_.slots, terms_.request_bytes,
              terms_.response_bytes, peer_key.address, peer_key.key) ||
      terms_.slots == 0 || terms_.slots > rpc::kMaxSlotsPerLane) {
    return Status(Code::kRefused, "that service is slot RPC and the client is not; check its name");
  }
  if (Status status = server_->Admit(terms_); !status.ok()) return status;
  reserved_bytes_ = MemoryFor(terms_);
  server_->reserved_bytes_ += reserved_bytes_;

  const Result<RemoteKey> key = Allocate(lane, terms_, End::kServer);
  if (!key.ok()) return key.status();
  SetPeerKey(peer_key);
  while (slots_.size() < terms_.slots)
    slots_.push_back(std::make_unique<Slot>(*this, server_->tasks_));
  server_->sessions_.PushBack(*this);
  return Encode(key->address, key->key);
}

// Sequences only rise and a generation's slots are never reused, so nothing runs twice.
bool ServerSession::Expects(const SlotHeader& header) const {
  const Slot& slot = *slots_[header.slot];
  return slot.state == Slot::State::kIdle && header.sequence > slot.request.sequence;
}

[[gnu::flatten]] void ServerSession::OnInbound(const SlotHeader& header) {
  Slot& slot = *slots_[header.slot];
  slot.state = Slot::State::kArrived;
  slot.request = header;
  // The client may have had our last response before we saw it complete. Its outbox is still lent.
  slot.arrived_at = core().now();
  if (!sending(header.slot)) {
    Serve(slot);
  } else if (!overdue_timer_.pending()) {
    overdue_timer_.Set(Later(core().now(), core().settings().drain_timeout));
  }
}

// The next request proves that the last response arrived. If its completion is lost, only a new
// generation frees the slot, and the client should not have to wait for its deadline to learn that.
void ServerSession::OnOverdueTimer() {
  TimePoint next = kNever;
  for (uint32_t index = 0; index < slots_.size(); ++index) {
    if (slots_[index]->state != Slot::State::kArrived || !sending(index)) continue;
    next = std::min(next, Later(slots_[index]->arrived_at, core().settings().drain_timeout));
  }
  if (next > core().now()) {
    overdue_timer_.Set(next);
  } else {
    lane().Break({Code::kInterrupted, "a response that had arrived never completed"});
  }
}

void ServerSession::OnSent(uint32_t index) {
  Slot& slot = *slots_[index];
  if (slot.memory != nullptr) {
    std::exchange(slot.memory, nullptr)->Return(slot);
    --server_->loans_;
  }
  if (slot.on_released) Schedule(slot);
  if (slot.state == Slot::State::kArrived) Serve(slot);
}

void ServerSession::Serve(Slot& slot) {
  leaving_ ? Decline(slot, Verdict::kNotRun) : Schedule(slot);
}

// Only the headers are sent, so the handler may go on writing to the outbox.
[[gnu::noinline]] void ServerSession::Decline(Slot& slot, Verdict verdict) {
  if (verdict == Verdict::kNotRun) ++core().counters().rpc_requests_dropped;
  SlotHeader header = Conclude(slot.request.slot, 0);
  header.verdict = verdict;
  slot.state = Slot::State::kDeclined;
  Send(header);
}

void ServerSession::Leave() {
  const auto was_used = [](const auto& slot) { return slot->request.sequence > 0; };
  if (core().settings().linger == Duration::zero() || std::ranges::none_of(slots_, was_used)) {
    lane().Close();
    return;
  }
  leaving_ = true;
  ++server_->loop().lingering();
  linger_timer_.Set(Later(core().now(), core().settings().linger));
  for (const std::unique_ptr<Slot>& slot : slots_) {
    if (slot->state == Slot::State::kHandling) Decline(*slot, Verdict::kAbandoned);
    if (slot->state == Slot::State::kArrived && !sending(slot->request.slot)) Serve(*slot);
  }
  Retire();
}

void ServerSession::Schedule(Slot& slot) {
  slot.keep_alive = shared_from_this();
  core().tasks().Push(slot);
}

[[gnu::flatten]] void ServerSession::Dispatch(Slot& slot) {
  const std::shared_ptr<ServerSession> self = std::move(slot.keep_alive);
  RpcServer& server = *server_;
  if (slot.on_released && slot.memory == nullptr) {
    Callback<void()> on_released = std::move(slot.on_released);
    server.loop().CallUser(server.tasks_, [&] { std::exchange(on_released, {})(); });
  }
  const uint32_t index = slot.request.slot;
  if (slot.state == Slot::State::kArrived && !sending(index)) {
    slot.state = Slot::State::kHandling;
    ++core().counters().rpc_requests_served;
    core().counters().rpc_received_bytes += slot.request.bytes;
    rpc::Request request;
    request.session_ = self;
    request.slot_ = index;
    request.method_ = slot.request.method;
    request.data_ = inbox(index).first(slot.request.bytes);
    request.buffer_ = outbox(index).first(terms_.response_bytes);
    server.loop().CallUser(server.tasks_, [&] { server.handler_(std::move(request)); });
  }
  if (server.ended_) server.DropHandlerIfEnded();
}

SlotHeader ServerSession::Conclude(uint32_t index, size_t bytes) {
  Slot& slot = *slots_[index];
  slot.state = Slot::State::kIdle;
  core().counters().rpc_sent_bytes += bytes;
  return {.slot = slot.request.slot,
          .method = slot.request.method,
          .bytes = static_cast<uint32_t>(bytes),
          .sequence = slot.request.sequence};
}

[[gnu::noinline]] Status ServerSession::RefuseResponse() {
  ++core().counters().rpc_responses_refused;
  return {Code::kInterrupted,
          "the response was refused: its lane or its server has ended, and the caller has been "
          "answered"};
}

[[gnu::always_inline]] inline Status ServerSession::SendOutbox(uint32_t index, size_t bytes,
                                                               Verdict verdict) {
  Loop& loop = server_->loop();
  if (loop.inherited() && loop.LeakIfInherited(shared_from_this())) return EngineClosed();
  const Loop::Lock lock(loop);
  if (broken_ || leaving_) return RefuseResponse();
  SlotHeader header = Conclude(index, bytes);
  header.verdict = verdict;
  Send(header);
  return {};
}

Status ServerSession::Reply(uint32_t index, Bytes response) {
  if (response.size() > terms_.response_bytes) return Reject(index, TooLarge(response.size()));
  std::byte* box = outbox(index).data();
  if (response.data() != box && !response.empty()) {
    std::memmove(box, response.data(), response.size());
  }
  return SendOutbox(index, response.size(), Verdict::kSucceeded);
}

Status ServerSession::Fail(uint32_t index, std::string_view message) {
  message = message.substr(0, kMaxErrorBytes);
  if (!message.empty()) std::memmove(outbox(index).data(), message.data(), message.size());
  return SendOutbox(index, message.size(), Verdict::kFailed);
}

Status ServerSession::Gather(uint32_t index, const Memory& memory, std::span<const Bytes> pieces,
                             Callback<void()>& on_released) {
  if (server_->loop().LeakIfInherited(shared_from_this())) return EngineClosed();
  const Loop::Lock lock(server_->loop());
  const Result<Registration*> registration = Registration::OfHost(memory, server_->loop());
  Status status = registration.status();
  size_t bytes = 0;
  for (size_t i = 0; i < pieces.size() && status.ok(); ++i) {
    bytes += pieces[i].size();
    if ((*registration)->Contains(pieces[i])) continue;
    status = Failure(Code::kInvalidArgument,
                     "piece {} of the response lies outside the registered memory", i);
  }
  if (status.ok() && bytes > terms_.response_bytes) status = TooLarge(bytes);
  if (!status.ok()) {
    const Loop::Unlock unlock(server_->loop());
    return Reject(index, status);
  }

  if (broken_ || leaving_) return RefuseResponse();
  const SlotHeader header = Conclude(index, bytes);
  Slot& slot = *slots_[index];
  slot.on_released = std::move(on_released);
  if (Send(header, (*registration)->region(), pieces, server_->options_.copy_below_bytes)) {
    slot.memory = *registration;
    slot.memory->Lend(slot);
    ++server_->loans_;
  } else if (slot.on_released) {
    Schedule(slot);
  }
  return {};
}

[[gnu::noinline]] Status ServerSession::Reject(uint32_t index, Status status) {
  (void)Fail(index, status.message());
  return status;
}

[[gnu::noinline]] Status ServerSession::TooLarge(size_t bytes) const {
  return Failure(
      Code::kInvalidArgument,
      "the response has {} bytes and the client's slot holds {}; raise its response_bytes", bytes,
      terms_.response_bytes);
}

void ServerSession::Slot::Recall() {
  session.lane().Break({Code::kInterrupted, "the lane was fenced to take back gathered memory"});
}

void ServerSession::OnBroken(const Status& /*reason*/) {
  broken_ = true;
  DropCorked();
  overdue_timer_.Cancel();
  if (leaving_) StopLingering();
  if (ListNode<ServerSession>::linked()) server_->sessions_.Remove(*this);
  for (const std::unique_ptr<Slot>& slot : slots_) {
    if (slot->state != Slot::State::kArrived) continue;
    slot->state = Slot::State::kIdle;
    ++core().counters().rpc_requests_dropped;
  }
}

void ServerSession::StopLingering() {
  linger_timer_.Cancel();
  --server_->loop().lingering();
  // A client closes in good order when it has all its answers, or wants none.
  if (lane().was_closed_by_peer()) return;
  const auto unsent = std::ranges::count_if(slots_, [&](const auto& slot) {
    return slot->request.sequence > 0 && slot->state != Slot::State::kDeclined &&
           sending(slot->request.slot);
  });
  if (unsent == 0) return;
  core().reporter().Log(LogLevel::kWarning,
                        "{}: {} responses of a server that has ended may be lost: the client went "
                        "away, or did not take them within EngineOptions::linger",
                        lane().peer_name(), unsent);
}

void ServerSession::OnFenced() {
  Deregister();
  for (uint32_t index = 0; index < slots_.size(); ++index) OnSent(index);
}

}  // namespace fenceline::internal
