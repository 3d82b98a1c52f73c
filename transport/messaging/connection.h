// A connection, which outlives its lanes, and the listener that accepts them. All of it is guarded
// by the loop's lock.
#pragma once

#include <fenceline/messaging.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "transport/channel/channel.h"
#include "transport/core/lane_keeper.h"
#include "transport/messaging/inbox.h"
#include "transport/messaging/outbox.h"

namespace fenceline::internal {

Status ConnectionClosed();

struct MessageHello {
  uint64_t connection = 0;
  uint64_t attempt = 0;
  uint8_t was_established = 0;
  uint64_t received = 0;
  uint64_t delivered = 0;
  uint64_t first_unoffered = 0;
  std::string_view greeting = {};
};

// One lane generation. On the listener's side it has no connection until the dialler's hello.
class MessageSession final : public Channel {
 public:
  explicit MessageSession(std::shared_ptr<MessageConnection> connection);
  explicit MessageSession(std::shared_ptr<MessageListener> listener);

  void Join(std::shared_ptr<MessageConnection> connection) { connection_ = std::move(connection); }
  Result<RemoteKey> KeyTo(const Segment& part) { return lane().KeyTo(part, Rights::kWrite); }
  const std::string& peer() const { return lane().peer_name(); }
  void Offer(uint64_t number, const Parcel& parcel);
  void Write(uint64_t number, Parcel& parcel, RemoteKey to);

  std::vector<BufferPool::Buffer> quarantine;

 private:
  struct WriteOp : LaneOp {
    void Finish();

    Segment segment;
    uint64_t number = 0;
    bool reads_loan = false;
    Parcel* parcel = nullptr;  // While it is in use.
  };

  Result<std::string> Open(Lane& lane, std::string_view peer_terms) override;
  Status OnAccepted(std::string_view peer_terms) override;
  void OnChannelReady() override;
  // The next generation resumes, so there is nothing to finish.
  void OnRetiring() override { Close(); }
  bool OnRecord(uint8_t kind, std::string_view body) override;
  void OnDone(LaneOp& op) override;
  void OnEnded(const Status& reason) override;
  void OnSafe() override;

  std::shared_ptr<MessageConnection> connection_;
  const std::shared_ptr<MessageListener> listener_;
  std::deque<WriteOp> writes_;
  std::vector<WriteOp*> free_writes_;
  std::array<size_t, kParcelWindow> writes_left_{};
  std::string joined_;
};

// The user's handlers, and what publish and subscribe add.
struct AllHandlers : messaging::Handlers {
  std::function<void(uint8_t control, uint64_t tag)> on_control = {};
};

class MessageConnection final : public Tenant,
                                private Task,
                                private LaneKeeper::Owner,
                                public std::enable_shared_from_this<MessageConnection> {
 public:
  using HandlersPtr = std::shared_ptr<const AllHandlers>;
  enum class Urgency : bool { kCoalesced, kSoon };

  static Status Check(const messaging::Options& options, const Loop& loop, const Limits& limits);
  static Result<messaging::ReceiveBuffers> MakeShared(const std::shared_ptr<Loop>& loop,
                                                      size_t buffers, size_t buffer_bytes);
  // Takes the pool out of `options`, whose handle must not be destroyed under the lock.
  static std::shared_ptr<BufferPool> Unshare(messaging::Options& options);

  // Its tasks join `group`, if one is given.
  MessageConnection(std::shared_ptr<Loop> loop, messaging::Options options,
                    std::shared_ptr<BufferPool> shared, std::shared_ptr<TaskGroup> group);

  Loop& loop() const { return *loop_; }
  Core& core() const { return loop_->core(); }
  const messaging::Options& options() const { return options_; }
  bool open() const { return !ended() && !closing_ && !loop_->inherited(); }

  // These take `handlers` only if they succeed.
  Status Dial(const std::string& address, std::string_view greeting, HandlersPtr& handlers);
  Status Accept(HandlersPtr& handlers);
  void Refuse(std::string_view reason) {
    Finish({Code::kRefused, std::string(reason)}, Farewell::kRefused);
  }

  Outbox& outbox() { return outbox_; }
  static Status CheckSize(size_t bytes);
  Status CheckMessage(size_t bytes) const { return open() ? CheckSize(bytes) : ConnectionClosed(); }
  static Result<Registration*> CheckGather(const messaging::Gather& message, const Loop& loop,
                                           size_t& bytes);
  // If not, on_writable follows.
  bool HasRoom(size_t bytes, bool copied);
  // Whether Send() would only copy, and leave the loop nothing to do.
  bool AppendQuietly(const messaging::Message& message) {
    if (!open() || message.data.size() > messaging::kMaxMessageBytes ||
        !outbox_.Fits(message.data.size()))
      return false;
    (void)outbox_.Append(HeaderOf(message, 0), message.data);
    return true;
  }
  Status Send(const messaging::Message& message, Urgency urgency, uint8_t control = 0);
  Status SendZeroCopy(const messaging::Gather& message, uint64_t key);
  void Flush();
  void SetPaused(bool paused);
  uint64_t backlog() const {
    return outbox_.messages() - outbox_.FirstMessageOf(outbox_.settled());
  }
  void Close();
  void Abort(const Status& reason) { Finish(reason, Farewell::kAborted); }
  // It ends for the user now, and lingers if the peer still lacks messages.
  void Shutdown() override;
  // Shuts down, and waits for the last callback.
  void End();
  bool lingers() const { return leaving_ && !result_; }
  void Recall(Parcel& parcel);

  // For the listener and the sessions.
  void Await(std::shared_ptr<MessageListener> listener, const MessageHello& hello);
  bool OnHello(MessageSession& session, const MessageHello& hello);
  void OnDialled(MessageSession& session);
  bool OnRecord(const MessageSession& session, MessagingRecord kind, std::string_view body);
  void OnSessionEnded(MessageSession& session, std::string_view last_word);
  // Draws the consequences of any change.
  void Review();

 private:
  static MessageHeader HeaderOf(const messaging::Message& message, uint8_t control) {
    return {static_cast<uint32_t>(message.data.size()), message.status, control, message.tag};
  }

  // For the user.
  bool ended() const { return result_ || leaving_; }
  Status UsersResult() const;
  bool has_closed_own_half() const { return closing_ && established_ && backlog() == 0; }

  // connection.cc: the protocol.
  std::shared_ptr<LaneUser> NewLaneUser() override;
  void OnNoLane(const Status& reason) override;
  Status OpenBoxes(uint64_t first_out, uint64_t first_in);
  void Attach(MessageSession& session);
  void Detach();
  bool Resume(uint64_t received, uint64_t delivered);
  bool OnWelcome(std::string_view body);
  bool OnRoom(std::string_view body);
  bool OnDelivered(uint64_t number);
  void NoteGap(uint64_t end);
  void GiveRoom();

  // closing.cc: the ways to end.
  TimePoint NextDeadline() const;
  void OnTimer();
  void Leave();
  void StopLingering(const Status& reason);
  void WarnOfLoss(uint64_t messages, std::string_view reason) const;
  void AdvanceClosing();
  void AwaitCopiedMemory();
  void EndForUser(bool in_good_order);
  void Finish(const Status& result, std::optional<Farewell> farewell);

  // delivery.cc: the callbacks.
  void Schedule();
  void Run(Loop& loop) override;
  template <typename Handler, typename... Args>
  void Call(Handler messaging::Handlers::* handler, const Args&... args);
  bool DeliverParcel();
  void CallLastHandler();

  const std::shared_ptr<Loop> loop_;
  const messaging::Options options_;
  const std::shared_ptr<TaskGroup> tasks_;
  std::shared_ptr<BufferPool> shared_buffers_;
  HandlersPtr handlers_;
  std::shared_ptr<MessageConnection> self_;  // While its task is queued.

  std::shared_ptr<MessageConnection> lingering_self_;

  std::optional<LaneKeeper> keeper_;
  std::shared_ptr<MessageListener> listener_;
  uint64_t id_ = 0;
  // Drawn by the side that accepts, so that the dialler can tell a successor from it.
  uint64_t instance_ = 0;
  uint64_t attempt_ = 0;
  std::string greeting_;
  MessageSession* session_ = nullptr;
  bool flowing_ = false;  // Both sides have said where to resume.
  bool established_ = false;
  MessageHello hello_;  // The last, until the application answers.
  Status problem_;

  Outbox outbox_;
  Inbox inbox_;
  uint64_t next_offer_ = 0;
  uint64_t ever_offered_ = 0;
  uint64_t peer_delivered_ = 0;
  uint64_t told_delivered_ = 0;
  uint64_t controls_sent_ = 0;
  bool flush_wanted_ = false;
  bool closing_ = false;
  bool leaving_ = false;
  // What either side has said of its end, on the present lane.
  struct {
    bool closing = false;
    bool leaving = false;
  } told_, heard_;
  std::optional<Status> result_;
  TimePoint laneless_since_;
  TimePoint fence_deadline_ = kNever;  // For the lane that still reads memory which was copied.
  TimePoint lane_deadline_ = kNever;
  TimePoint close_deadline_ = kNever;
  // The parcel for which there was last no memory, and since when.
  std::optional<std::pair<uint64_t, TimePoint>> unroomed_;
  Timer deadline_timer_;
  Timer flush_timer_;

  // Each comes before the parcel of that number.
  std::deque<std::pair<uint64_t, messaging::Gap>> gaps_;
  size_t read_offset_ = 0;
  uint64_t messages_received_ = 0;
  bool paused_ = false;
  std::atomic<bool> interrupted_ = false;  // Read between messages, without the lock.
  bool delivering_ = false;
  bool announce_established_ = false;
  bool wants_writable_ = false;
  bool announce_writable_ = false;
};

class MessageListener final : public Service,
                              public Tenant,
                              private Task,
                              public std::enable_shared_from_this<MessageListener> {
 public:
  using OnRequest = std::shared_ptr<const std::function<void(messaging::Request)>>;

  // If `group` is given, its connections' tasks join it too.
  MessageListener(std::shared_ptr<Loop> loop, messaging::Options options,
                  std::shared_ptr<BufferPool> shared, std::shared_ptr<TaskGroup> group);

  Loop& loop() const { return *loop_; }
  Status Start(OnRequest& on_request);
  void Shutdown() override;
  void End();

  bool OnHello(MessageSession& session, const MessageHello& hello);
  // A dialler that has missed `last_word` gets it when it comes back.
  void Forget(uint64_t connection, const std::string& last_word);

 private:
  std::shared_ptr<LaneUser> NewLaneUser() override;
  bool GiveWay() override;
  void Run(Loop& loop) override;
  void MaybeStopServing();

  const std::shared_ptr<Loop> loop_;
  const messaging::Options options_;
  std::shared_ptr<BufferPool> shared_buffers_;
  const bool shares_tasks_;
  const std::shared_ptr<TaskGroup> tasks_;
  OnRequest on_request_;
  bool serving_ = false;
  std::map<uint64_t, std::shared_ptr<MessageConnection>> connections_;
  std::deque<messaging::Request> requests_;
  std::deque<std::pair<uint64_t, std::string>> ended_;  // The newest last.
};

}  // namespace fenceline::internal
