// The side of slot RPC that answers. Each request that arrives emits its slot, and the slot takes
// no other until it has been answered.
#pragma once

#include <fenceline/rpc.h>

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "transport/rpc/slot_channel.h"

namespace fenceline::internal {

class RpcServer;

struct ServerSlot : Slot, Output {
  enum class State : uint8_t {
    kIdle,
    kArrived,  // A request waits for the last response to complete, and then for the handler.
    kHandling,
    kResuming,  // It waits for the answer to a request of another lane.
    kDeclined,  // For good, as the handler may still hold the slot.
  };
  using Output::Output;

  State state = State::kIdle;
  SlotHeader request;
  TimePoint arrived_at;
  CallOrigin origin;  // If the request is a kResume.
};

// One lane generation from one client. Requests keep it alive past its lane, so a handler that is
// late reads and writes memory that belongs to no other call.
class ServerSession final : public SlotChannel, public ListNode<ServerSession> {
 public:
  explicit ServerSession(RpcServer& server);
  ~ServerSession() override;

  RpcServer& server() const { return *server_; }
  // This and the outboxes' addresses never change.
  size_t response_bytes() const { return terms_.response_bytes; }
  Status TooLarge(size_t bytes) const;

  // For a slot that was emitted. False if its request has been dropped since.
  bool BeginHandling(ServerSlot& slot) {
    if (slot.state != ServerSlot::State::kArrived) return false;
    slot.state = ServerSlot::State::kHandling;
    ++core().counters().rpc_requests_served;
    core().counters().rpc_received_bytes += slot.request.bytes;
    received_bytes += slot.request.bytes;
    slot.arrived_at = core().now();
    return true;
  }
  // Each answers the request in that slot. The first sends `bytes` of its outbox.
  bool Respond(uint32_t index, size_t bytes, Verdict verdict);
  bool Gather(uint32_t index, Lease& lease, std::span<const Bytes> pieces, size_t bytes);
  // Why they have returned false.
  static Status ResponseRefused();

  // The server has ended. It answers in the handler's place, and stays until the client closes:
  // nothing else shows that the responses have arrived.
  void Leave();
  // Ends its part in a handover.
  void Forget();
  void ShowUnfinished(Oldest& oldest) const;

 private:
  friend class SlotChannel;

  Status Open(std::string_view peer_terms) override;
  std::string Terms() override;
  void OnBroken(const Status& reason) override;
  void OnCauseKnown() override;
  bool needs_cause() const override { return true; }
  void OnFenced() override;
  bool OnHandover(const SlotHeader& header, Bytes payload) override;
  void OnMessage(Bytes message) override;
  void OnWritten(uint32_t tag) override;
  static bool Expects(const Slot& slot, const SlotHeader& header);
  void OnInbound(Slot& slot, const SlotHeader& header);
  void OnSent(Slot& slot) override;

  void AwaitOutbox(ServerSlot& slot);
  void OnOverdueTimer();
  // For a request that has arrived, once its slot's last response has completed.
  void Serve(ServerSlot& slot) { answers_ ? slot.Emit() : Decline(slot, Verdict::kNotRun); }
  void Decline(ServerSlot& slot, Verdict verdict);
  // Ends the request, and begins its response.
  Slot& Conclude(ServerSlot& slot, size_t bytes, Verdict verdict);
  void WarnOfLoss() const;

  // server_handover.cc
  struct Asker {
    Shared<ServerSession> session;
    uint16_t slot = 0;
  };
  // What became of a slot's last request.
  struct Remains {
    std::optional<Verdict> verdict;  // Nothing while the handler has it.
    uint32_t bytes = 0;
    std::vector<std::byte> copy;  // Of the response, unless that is in the outbox.
    std::vector<Asker> askers;
  };
  void Keep();
  void ForgetLane(Generation name);
  void Resume(ServerSlot& slot);
  void AnswerAskers(uint16_t index);
  void Answer(ServerSlot& slot, Verdict verdict, Bytes payload);
  // For a lane that has ended. Returns whether the response may still reach its caller.
  [[gnu::cold]] bool RespondLate(uint32_t index, size_t bytes, Verdict verdict);
  void OnKeepTimer();

  const Shared<RpcServer> server_;
  SlotTerms terms_;
  size_t reserved_bytes_ = 0;
  std::vector<ServerSlot> slots_;
  bool answers_ = true;  // Until its server or its lane ends.
  Timer overdue_timer_;

  std::pair<Incarnation, Generation> name_;
  bool is_kept_ = false;
  bool was_asked_after_ = false;
  size_t kept_bytes_ = 0;
  std::vector<Remains> remains_;  // For each slot, once the lane has ended or is asked after.
  TimePoint last_needed_;
  Timer keep_timer_;
};

class RpcServer : public Machine, public Service {
 public:
  RpcServer(Core& core, Consumer* consumer, rpc::ServerOptions options)
      : Machine(core, consumer), options_(std::move(options)) {}

  Status Start();
  // Takes no new lanes, and asks each client to close its own once it has all its answers.
  void Drain();
  size_t lanes() const { return origins_.size(); }

 private:
  friend class ServerSession;

  Session& NewSession() override { return New<ServerSession>(*this); }
  bool GiveWay(Service& successor) override;
  ServerSession* FindOrigin(std::pair<Incarnation, Generation> name) const;
  void OnShutdown() override;
  void ShowUnfinished(Oldest& oldest) const override;
  void OnLingerTimeout() override;
  Status Admit(const SlotTerms& terms, Incarnation client) const;

  const rpc::ServerOptions options_;
  List<ServerSession> sessions_;  // Those that are not broken.
  // Those, and the ones that are kept for a handover.
  std::map<std::pair<Incarnation, Generation>, Shared<ServerSession>> origins_;
  size_t reserved_bytes_ = 0;
  size_t kept_bytes_ = 0;
  bool draining_ = false;
  Shared<RpcServer> predecessor_;  // It was draining, and its clients can ask only us.
};

// The path of a plain response. It is inline, so that it compiles into the runtime's entry.

inline Slot& ServerSession::Conclude(ServerSlot& slot, size_t bytes, Verdict verdict) {
  slot.state = ServerSlot::State::kIdle;
  core().counters().rpc_sent_bytes += bytes;
  sent_bytes += bytes;
  SlotHeader header = slot.request;
  header.verdict = verdict;
  header.bytes = static_cast<uint32_t>(bytes);
  Begin(slot, header);
  return slot;
}

inline bool ServerSession::Respond(uint32_t index, size_t bytes, Verdict verdict) {
  if (!answers_) [[unlikely]]
    return RespondLate(index, bytes, verdict);
  Send(Conclude(slots_[index], bytes, verdict));
  return true;
}

}  // namespace fenceline::internal
