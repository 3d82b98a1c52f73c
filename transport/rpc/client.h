// The client's state. All of it is guarded by the loop's lock.
#pragma once

#include <fenceline/rpc.h>

#include <deque>
#include <future>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "transport/core/lane_keeper.h"
#include "transport/core/loop.h"
#include "transport/core/registration.h"
#include "transport/rpc/slot_channel.h"

namespace fenceline::internal {

class ClientSession;
class RpcClient;
class Shard;

struct CallRecord;

std::future<rpc::Answer> RefusedFuture(Status reason);

// Makes a future ready. That needs no callback, so any thread that moves the network can do it.
struct Promise final : Task {
  explicit Promise(CallRecord& call);
  void Run(Loop& loop) override;

  CallRecord& call;
  std::promise<rpc::Answer> answer;
};

// One call, from Start() until its last callback. Records are reused, with their storage.
struct CallRecord final : Task, Loan, ListNode<CallRecord> {
  CallRecord(RpcClient& client, uint32_t index);
  void Run(Loop& loop) override;
  void Recall() override;

  bool queued() const { return ListNode<CallRecord>::linked(); }
  bool finished() const { return answered && memory == nullptr; }

  RpcClient& client;
  Id<CallRecord> id;
  Timer deadline;
  Duration timeout{};
  TimePoint started;
  Shard* shard = nullptr;
  uint32_t method = 0;
  Bytes request;
  std::vector<std::byte> copy;     // Of a request that waits for a slot.
  Registration* memory = nullptr;  // Set while the request is lent.

  std::shared_ptr<ClientSession> session;  // Keeps the response's bytes mapped.
  uint32_t slot = 0;

  bool blocking = false;  // A thread or a future waits for it, in place of callbacks.
  std::unique_ptr<Promise> promise;
  bool answered = true;
  bool delivering = false;
  rpc::Response response;
  Callback<void(const rpc::Response&)> on_response;
  Callback<void()> on_released;
};

// One lane generation to one shard.
class ClientSession final : public SlotChannel, public std::enable_shared_from_this<ClientSession> {
 public:
  ClientSession(std::shared_ptr<RpcClient> client, Shard& shard);

  size_t free_slots() const { return takes_calls_ ? free_.size() : 0; }
  using SlotChannel::corked;
  bool takes_calls() const { return takes_calls_; }
  void Launch(CallRecord& call);
  // Answers a call that has no response yet. Its slot stays in doubt if the server may know of it.
  void Abandon(CallRecord& call, Code code, std::string_view why);
  // The caller has finished with the response in this slot.
  void DoneReading(uint32_t index);
  void Close() { lane().Close(); }
  void Break(const Status& reason) { lane().Break(reason); }

 private:
  struct Slot {
    CallRecord* call = nullptr;  // Until it is answered and its request released.
    uint64_t sequence = 0;
    bool taken = false;
    bool expecting = false;  // A response may still come.
    bool reading = false;
    TimePoint in_doubt_since = kNever;
  };

  Result<std::string> Open(Lane& lane, std::string_view peer_terms) override;
  Status OnAccepted(std::string_view peer_terms) override;
  void OnReady() override;
  void OnRetiring() override;
  void OnBroken(const Status& reason) override;
  void OnFenced() override;
  bool Expects(const SlotHeader& header) const override;
  void OnInbound(const SlotHeader& header) override;
  void OnSent(uint32_t index) override;
  void BeforeUncork() override;

  void Review(uint32_t index);
  void OnFailure(CallRecord& call, Verdict verdict, Bytes message);
  void Fail(CallRecord& call, Code code, std::string_view why, bool may_run);
  void BeginDoubt(Slot& slot);
  void OnDoubtTimer();

  const std::shared_ptr<RpcClient> client_;
  Shard& shard_;
  std::vector<Slot> slots_;
  std::vector<uint32_t> free_;  // A stack, so that few slots' pages are touched.
  size_t unanswered_ = 0;
  bool takes_calls_ = false;
  bool retiring_ = false;
  bool broken_ = false;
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
    return last_ != nullptr && last_->corked() && last_->free_slots() > 0 ? last_ : ChooseSession();
  }
  size_t ready_lanes() const;
  bool refused() const { return problem_.code() == Code::kRefused && ready_lanes() == 0; }
  // Why a call cannot be sent, with the shard's name.
  Status Problem(Code code, std::string_view prefix) const;
  Status Describe(Code code, std::string_view what) const;

  List<CallRecord>& queue() { return queue_; }
  // Sends waiting calls while there are slots.
  void Drain() {
    if (!queue_.empty()) DrainQueue();
  }
  void DrainSoon();

  void Add(ClientSession& session) { sessions_.push_back(&session); }
  void Remove(ClientSession& session) {
    std::erase(sessions_, &session);
    last_ = nullptr;
  }
  void OnLaneReady();
  void Shutdown();

 private:
  std::shared_ptr<LaneUser> NewLaneUser() override;
  void OnNoLane(const Status& reason) override;
  ClientSession* ChooseSession();
  void DrainQueue();

  RpcClient& client_;
  const uint32_t index_;
  const std::string address_;
  std::list<LaneKeeper> keepers_;
  std::vector<ClientSession*> sessions_;  // Those that are not broken.
  ClientSession* last_ = nullptr;
  List<CallRecord> queue_;
  Status problem_;
  Timer drain_timer_;
};

class RpcClient final : public Tenant, public std::enable_shared_from_this<RpcClient> {
 public:
  static Status Check(const rpc::ClientOptions& options, Core& core);
  RpcClient(std::shared_ptr<Loop> loop, rpc::ClientOptions options);

  Loop& loop() const { return *loop_; }
  const std::shared_ptr<Loop>& shared_loop() const { return loop_; }
  Core& core() const { return loop_->core(); }
  const rpc::ClientOptions& options() const { return options_; }
  TaskGroup& tasks() { return tasks_; }

  // Set the record's callbacks or `blocking` afterwards; nothing happens to it before the lock
  // goes. If it returns null, Refusal() says why.
  CallRecord* Start(const rpc::Call& call, TimePoint deadline);
  Status Refusal(const rpc::Call& call);
  void Invoke(const rpc::Call& call, rpc::Answer& answer);
  std::future<rpc::Answer> Submit(const rpc::Call& call);
  bool Cancel(rpc::CallId id);
  Status WaitUntilReady(Duration timeout);
  void Shutdown() override;
  bool has_loans() const { return loans_ > 0; }

  // For records, sessions and shards.
  void Abandon(CallRecord& call, Code code);
  void Dequeue(CallRecord& call);
  void Answer(CallRecord& call, Status status, rpc::Outcome outcome);
  void Succeed(CallRecord& call, Bytes data);
  void Release(CallRecord& call) {
    if (call.memory != nullptr) EndLoan(call);
  }
  void Deliver(CallRecord& call);
  // Ends a finished call that has no callbacks.
  void Collect(CallRecord& call, rpc::Answer& answer);

 private:
  Status Validate(const rpc::Call& call) const;
  bool IsPlain(const rpc::Call& call) const;
  void Enqueue(CallRecord& record, const rpc::Call& call);
  void Announce(CallRecord& call);
  void EndLoan(CallRecord& call);
  bool HasRoom(const rpc::Call& call);
  CallRecord& NewRecord();
  void DoneReading(CallRecord& call);
  void Recycle(CallRecord& call);

  const std::shared_ptr<Loop> loop_;
  const rpc::ClientOptions options_;
  TaskGroup tasks_;
  std::deque<Shard> shards_;
  std::vector<Shard*> shard_at_;  // Indexing a deque costs a division.
  std::deque<CallRecord> records_;
  std::vector<CallRecord*> free_records_;
  size_t queued_bytes_ = 0;
  size_t copy_capacity_ = 0;  // Of all records' copies.
  size_t loans_ = 0;
  bool closed_ = false;
};

}  // namespace fenceline::internal
