// The server's state. It is guarded by the loop's lock, except where a comment says otherwise.
#pragma once

#include <fenceline/rpc.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "transport/core/loop.h"
#include "transport/core/registration.h"
#include "transport/rpc/slot_channel.h"

namespace fenceline::internal {

// One lane generation from one client. Requests keep it alive past its lane, so a handler that is
// late reads and writes memory that belongs to no other call.
class ServerSession final : public SlotChannel,
                            public ListNode<ServerSession>,
                            public std::enable_shared_from_this<ServerSession> {
 public:
  explicit ServerSession(std::shared_ptr<RpcServer> server);
  ~ServerSession() override;

  // These take the lock themselves. The caller has the slot's request, and so its outbox.
  Status Reply(uint32_t index, Bytes response);
  Status Gather(uint32_t index, const Memory& memory, std::span<const Bytes> pieces,
                Callback<void()>& on_released);
  Status Fail(uint32_t index, std::string_view message);

  // Asks the client to start nothing new here, and to close the lane once it has all its answers.
  void Retire() { lane().Retire(); }
  // The server has ended. It answers in the handler's place, and lingers until the client closes:
  // nothing else shows that the responses have arrived.
  void Leave();

 private:
  struct Slot final : Task, Loan {
    enum class State : uint8_t {
      kIdle,
      kArrived,  // A request waits for the last response to complete, and then for the loop.
      kHandling,
      kDeclined,  // For good, as the handler may still hold the slot.
    };

    Slot(ServerSession& session, TaskGroup& group) : Task(group), session(session) {}
    void Run(Loop& /*loop*/) override { session.Dispatch(*this); }
    void Recall() override;

    ServerSession& session;
    std::shared_ptr<ServerSession> keep_alive;  // While the task is queued.
    State state = State::kIdle;
    SlotHeader request;
    TimePoint arrived_at;
    Registration* memory = nullptr;  // Set while gathered pieces are lent.
    Callback<void()> on_released;
  };

  Result<std::string> Open(Lane& lane, std::string_view peer_terms) override;
  void OnBroken(const Status& reason) override;
  void OnFenced() override;
  bool Expects(const SlotHeader& header) const override;
  void OnInbound(const SlotHeader& header) override;
  void OnSent(uint32_t index) override;

  void OnOverdueTimer();
  // For a request that has arrived, once its slot's last response has completed.
  void Serve(Slot& slot);
  void Decline(Slot& slot, Verdict verdict);
  void StopLingering();
  void Schedule(Slot& slot);
  void Dispatch(Slot& slot);
  // Ends the request, and returns its response's header.
  SlotHeader Conclude(uint32_t index, size_t bytes);
  Status RefuseResponse();
  Status SendOutbox(uint32_t index, size_t bytes, Verdict verdict);
  Status Reject(uint32_t index, Status status);
  Status TooLarge(size_t bytes) const;

  const std::shared_ptr<RpcServer> server_;
  SlotTerms terms_;
  size_t reserved_bytes_ = 0;
  std::vector<std::unique_ptr<Slot>> slots_;
  bool broken_ = false;
  bool leaving_ = false;
  Timer overdue_timer_;
  Timer linger_timer_;
};

class RpcServer final : public Service,
                        public Tenant,
                        public std::enable_shared_from_this<RpcServer> {
 public:
  RpcServer(std::shared_ptr<Loop> loop, rpc::ServerOptions options)
      : loop_(std::move(loop)), options_(std::move(options)) {}

  Status Start(Callback<void(rpc::Request)>& handler);
  Status Drain(Duration timeout);
  void Shutdown() override;
  // For ~Server: shuts down, waits for callbacks and loans, and destroys the handler.
  void End();

  Loop& loop() const { return *loop_; }

 private:
  friend class ServerSession;

  std::shared_ptr<LaneUser> NewLaneUser() override;
  Status Admit(const SlotTerms& terms) const;
  void StopServing();
  void ForEachSession(void (ServerSession::*step)());
  void DropHandlerIfEnded();

  const std::shared_ptr<Loop> loop_;
  const rpc::ServerOptions options_;
  Callback<void(rpc::Request)> handler_;
  TaskGroup tasks_;
  List<ServerSession> sessions_;  // Those that are not broken.
  // Atomic, because the last Request of a session may be destroyed on any thread.
  std::atomic<size_t> reserved_bytes_ = 0;
  size_t loans_ = 0;
  bool serving_ = false;
  bool ended_ = false;
};

}  // namespace fenceline::internal
