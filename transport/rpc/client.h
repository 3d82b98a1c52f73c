// The side of slot RPC that calls. A call waits in its shard's queue until a session has a free
// slot, and keeps that slot until its response has been read.
//
// It builds on session.h, operation.h and lease.h of the core.
#pragma once

#include <fenceline/rpc.h>

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "transport/core/lane_keeper.h"
#include "transport/core/operation.h"
#include "transport/rpc/slot_channel.h"

namespace fenceline::internal {

class ClientSession;
class RpcClient;
class Shard;
struct ClientSlot;

// The slot that a call had on a lane that was displaced. It keeps that lane's memory, which has the
// request and may have the response.
struct ReleaseOrigin {
  void operator()(ClientSlot* slot) const;
};
using Origin = std::unique_ptr<ClientSlot, ReleaseOrigin>;

// It is in its shard's list while it waits for a slot.
class Call : public Operation<rpc::Response>, public ListNode<Call> {
 public:
  explicit Call(RpcClient& client);

  // Answers it with kTimeout or kCancelled.
  void Abandon(Code code);
  void BeginReading();
  // Call it once after every answer. The call lets go of its session, and the response of its slot.
  void DoneReading();

 private:
  friend class ClientSession;
  friend class RpcClient;
  friend class Shard;

  void OnDeadline() override { Abandon(Code::kTimeout); }
  void OnWanted() override;
  std::string_view purpose() const override { return "call"; }
  bool ends_by_itself() const override { return SlotThatLacksRequest() == nullptr; }
  // The slot that it was sent from, if the request is only in the user's memory.
  ClientSlot* SlotThatLacksRequest() const;
  // For one that waits for a slot.
  void FailQueued(Status failure);
  void OnResponse(Bytes response);
  void OnFailure(Status failure, Outcome outcome);

  RpcClient& client_;
  Shard* shard_ = nullptr;
  uint32_t method_ = 0;
  Duration timeout_{};
  TimePoint started_;
  // While it waits.
  Bytes request_;
  std::vector<std::byte> copy_;
  // From then on. It holds the session, which keeps the response's bytes mapped.
  ClientSession* session_ = nullptr;
  ClientSlot* slot_ = nullptr;
  Origin origin_;  // While it waits again.
};

struct ClientSlot : Slot, ListNode<ClientSlot> {
  Call* call = nullptr;  // Until it is answered.
  uint64_t sequence = 0;
  bool expecting = false;  // A response may still come.
  bool reading = false;
  Origin origin;  // If it only asks what became of its call there.

  // As an origin.
  enum class Next : uint8_t { kAsk, kAskAfterFence, kSendAgain };
  Next next = Next::kAsk;
  ClientSession* session = nullptr;
  // Since when its call has its answer, although the network may still use the slot.
  TimePoint in_doubt_since = kNever;
};

// One lane generation to one shard.
class ClientSession final : public SlotChannel {
 public:
  ClientSession(RpcClient& client, Shard& shard);

  bool takes_calls() const { return takes_calls_ && live(); }
  size_t free_slots() const { return takes_calls() ? free_.size() : 0; }
  // As free_slots() > 0, between calls and events.
  bool has_room() const { return takes_calls_ && !free_.empty(); }
  void Launch(Call& call, Bytes request);
  // The same for a request that is not lent.
  void LaunchCopy(Call& call, Bytes request);
  // Answers a call that has no response yet.
  void Abandon(Call& call, Code code, std::string_view why);
  void CancelAll();
  void ShowUnfinished(Oldest& oldest, std::string_view address) const;
  void DoneReading(ClientSlot& slot);

  // client_handover.cc
  // For a call that has an origin. Returns false if it has to wait.
  bool Resume(Call& call);
  bool TellToForget(Generation lane);

 private:
  friend class Call;
  friend class SlotChannel;
  friend struct ReleaseOrigin;

  Status Open(std::string_view peer_terms) override;
  std::string Terms() override;
  Status OnAccepted(std::string_view peer_terms) override;
  void OnReady() override;
  void OnRetiring() override;
  // An answer about an earlier lane's call does not count: that may be all that each lane gets.
  bool was_useful() const override { return has_had_response_; }
  void OnBroken(const Status& reason) override;
  void OnCauseKnown() override;
  bool needs_cause() const override { return true; }
  void OnFenced() override;
  bool OnHandover(const SlotHeader& header, Bytes payload) override;
  void OnMessage(Bytes message) override;
  void OnWritten(uint32_t tag) override;
  static bool Expects(const Slot& slot, const SlotHeader& header);
  void OnInbound(Slot& slot, const SlotHeader& header);
  void OnSent(Slot& slot) override { Review(static_cast<ClientSlot&>(slot)); }
  void BeforeUncork() override;

  SlotTerms terms() const;
  ClientSlot& Occupy(Call& call, Bytes request);
  // A failure, or a response that is late.
  void OnUnwelcome(ClientSlot& slot, Verdict verdict, Bytes message);
  void Fail(Call& call, Code code, std::string_view why, bool may_run);
  // For a slot whose call has its answer: frees it, or doubts it.
  void Review(ClientSlot& slot);
  void Free(ClientSlot& slot);
  void OnDoubtTimer();
  // The call leaves this session, and waits for a slot again.
  void HandOver(ClientSlot& slot);
  void Requeue(ClientSlot& slot, Origin origin);
  void DropOrigin(ClientSlot& slot);
  void OnOriginReleased();

  const Shared<RpcClient> client_;
  Shard& shard_;
  std::vector<ClientSlot> slots_;
  List<ClientSlot> free_;  // A stack, so that few slots' pages are touched.
  size_t unanswered_ = 0;
  bool takes_calls_ = false;
  bool has_had_response_ = false;
  bool retiring_ = false;
  bool reviews_answers_ = false;  // It is retiring, or a slot has an origin.
  size_t resuming_ = 0;           // Such slots.
  size_t origins_ = 0;            // Its own slots that are one.
  bool is_fenced_ = false;
  Generation name_{};
  Status reason_;  // Of its end.
  Timer doubt_timer_;
};

// The lanes to one server, and the calls that wait for them.
class Shard final : private LaneKeeper::Owner {
 public:
  Shard(RpcClient& client, uint32_t index, std::string address);

  uint32_t index() const { return index_; }
  // The session with the most free slots, if any has one; or the last, if a call can join its
  // message.
  ClientSession* SessionWithRoom() {
    const bool stays =
        last_ != nullptr && last_->has_room() && (last_->corked() || keepers_.size() == 1);
    return stays ? last_ : ChooseSession();
  }
  // The same for a new call, unless that must queue.
  ClientSession* SessionToSendAtOnce(const Core& core, TimePoint deadline);
  // While the callback of a small call runs: its session, and else null. Calls that came back in
  // one message then leave in one, where choosing anew would divide them among the lanes.
  void set_responding(ClientSession* session) { responding_ = session; }
  size_t ready_lanes() const;
  // If so, calls fail at once, with Problem().
  bool fails_calls() const { return outage_.fails_work && ready_lanes() == 0; }
  // Why a call cannot be sent, with the shard's name. kTimeout may become a more telling code.
  Status Problem(Code code, std::string_view prefix) const;
  Status Problem() const { return Problem(outage_.reason.code(), {}); }
  // The same for a call that has waited for `timeout`. Many may expire at once.
  const Status& Expiry(Duration timeout);
  Status Describe(Code code, std::string_view what) const;

  const List<Call>& queue() const { return queue_; }
  void Enqueue(Call& call);
  void Dequeue(Call& call);
  // For a call that has had a slot before. It goes ahead of the others.
  void Requeue(Call& call);
  size_t queued_bytes() const { return queued_bytes_; }
  // No call has that lane as its origin, so the server may forget it.
  void OnHandedOver(Generation lane);
  // The last such lanes, for a close reason: the message that tells of each may be lost.
  void NoteHandedOver(Generation lane);
  std::string_view handed_over() const { return handed_over_; }
  // Waiting calls are sent while there are slots.
  void OnRoom() {
    if (!queue_.empty()) send_timer_.Defer();
  }

  void Add(ClientSession& session) { sessions_.push_back(&session); }
  void Remove(ClientSession& session);
  void OnLaneReady();
  void Shutdown();
  void ShowUnfinished(Oldest& oldest) const;

 private:
  Session& NewSession() override { return New<ClientSession>(client_, *this); }
  void OnNoLane(const Outage& outage) override;
  ClientSession* ChooseSession();
  void SendQueued();

  RpcClient& client_;
  const uint32_t index_;
  const std::string address_;
  std::list<LaneKeeper> keepers_;
  std::vector<ClientSession*> sessions_;  // Until they have answered or handed over their calls.
  ClientSession* last_ = nullptr;
  ClientSession* responding_ = nullptr;
  List<Call> queue_;
  size_t queued_bytes_ = 0;
  Outage outage_;
  struct {
    Duration timeout{};
    TimePoint made_at = kNever;
    Status status;
  } expiry_;
  std::vector<Generation> to_forget_;
  std::string handed_over_;
  Timer send_timer_;
};

class RpcClient : public Machine {
 public:
  static Status Check(const rpc::ClientOptions& options, Core& core);
  RpcClient(Core& core, Consumer* consumer, rpc::ClientOptions options);

  const rpc::ClientOptions& options() const { return options_; }
  // It answers nothing itself. If it returns false, call Refusal() at once. That is cheaper than a
  // Status for each call.
  bool Start(Call& record, const rpc::Call& call, TimePoint deadline);
  Status Refusal(const rpc::Call& call);
  // Whether only a full queue stands in its way.
  bool IsBusy(const rpc::Call& call) { return !HasRoom(call) && Validate(call).ok(); }
  // kTimeout means not yet.
  Status Readiness(bool is_last_look) const;

 private:
  friend class Shard;

  void OnShutdown() override;
  void ShowUnfinished(Oldest& oldest) const override;
  bool StartUnusual(Call& record, const rpc::Call& call, TimePoint deadline);
  void Begin(Call& record, const rpc::Call& call, Shard& shard, TimePoint deadline);
  Status Validate(const rpc::Call& call) const;
  bool HasRoom(const rpc::Call& call);

  const rpc::ClientOptions options_;
  std::vector<std::unique_ptr<Shard>> shards_;
  size_t queued_bytes_ = 0;
  size_t copy_capacity_ = 0;  // Of all calls' copies.
};

// The path of a plain call. It is inline, so that it compiles into the runtime's entry.

// Most calls need no closer look, and find a free slot.
[[gnu::always_inline]] inline bool RpcClient::Start(Call& record, const rpc::Call& call,
                                                    TimePoint deadline) {
  if (call.shard >= shards_.size() || call.memory != nullptr ||
      call.request.size() > options_.request_bytes) [[unlikely]] {
    return StartUnusual(record, call, deadline);
  }
  Shard& shard = *shards_[call.shard];
  ClientSession* session = shard.SessionToSendAtOnce(core(), deadline);
  if (session == nullptr) [[unlikely]]
    return StartUnusual(record, call, deadline);
  Begin(record, call, shard, deadline);
  session->LaunchCopy(record, call.request);
  return true;
}

inline ClientSession* Shard::SessionToSendAtOnce(const Core& core, TimePoint deadline) {
  if (!queue_.empty() || core.loop_stalled()) [[unlikely]]
    return nullptr;
  if (deadline <= core.now()) return nullptr;
  if (responding_ == nullptr || !responding_->has_room()) return SessionWithRoom();
  // Joining another lane's message is better still, unless that would soon overflow into a third.
  constexpr size_t kAmpleSlots = 4;
  const bool joins = last_ != nullptr && last_->corked() && last_->free_slots() > kAmpleSlots;
  return joins ? last_ : last_ = responding_;
}

inline void RpcClient::Begin(Call& record, const rpc::Call& call, Shard& shard,
                             TimePoint deadline) {
  Core& core = this->core();
  ++core.counters().rpc_calls_started;
  core.counters().rpc_sent_bytes += call.request.size();
  record.shard_ = &shard;
  record.method_ = call.method;
  record.timeout_ = call.timeout;
  record.started_ = core.now();
  record.Begin(deadline);
}

[[gnu::always_inline]] inline void ClientSession::LaunchCopy(Call& call, Bytes request) {
  ClientSlot& slot = Occupy(call, request);
  CopyShort(request, slot.outbox());
  Send(slot);
}

[[gnu::always_inline]] inline ClientSlot& ClientSession::Occupy(Call& call, Bytes request) {
  ClientSlot& slot = free_.TakeFront();
  slot.call = &call;
  slot.expecting = true;
  call.session_ = this;
  call.slot_ = &slot;
  Ref();
  ++unanswered_;
  sent_bytes += request.size();
  Begin(slot, {.slot = slot.index(),
               .method = call.method_,
               .bytes = static_cast<uint32_t>(request.size()),
               .sequence = ++slot.sequence});
  return slot;
}

inline void Call::BeginReading() {
  constexpr size_t kSmallBytes = 1024;
  if (answer.status.ok() && answer.data.size() + slot_->header().bytes <= kSmallBytes) {
    shard_->set_responding(session_);
  }
}

inline void Call::DoneReading() {
  shard_->set_responding(nullptr);
  if (answer.status.ok()) session_->DoneReading(*slot_);
  if (session_ != nullptr) std::exchange(session_, nullptr)->Unref();
}

inline void ClientSession::DoneReading(ClientSlot& slot) {
  slot.reading = false;
  if (!slot.sending()) Free(slot);
}

inline void ClientSession::Free(ClientSlot& slot) {
  free_.PushFront(slot);
  shard_.OnRoom();
}

}  // namespace fenceline::internal
