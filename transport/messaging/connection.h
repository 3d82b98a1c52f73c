// A connection, which outlives its lanes.
#pragma once

#include <fenceline/messaging.h>

#include <deque>
#include <optional>
#include <string>

#include "transport/core/lane_keeper.h"
#include "transport/messaging/inbox.h"
#include "transport/messaging/reader.h"
#include "transport/messaging/session.h"

namespace fenceline::internal {

// The user's options, with `shared_buffers` taken out of their handle.
struct ConnectionOptions : messaging::Options {
  static Status CheckBuffers(size_t buffers, size_t bytes);
  Status Check(const Limits& limits) const;

  Shared<BufferPool> shared_pool;
};

struct ConnectionNews {
  enum class Kind : uint8_t {
    kEstablished,
    kGap,         // gap
    kMessages,    // Take them from reader(), and then call EndDelivery().
    kControl,     // control, value
    kSendFailed,  // value is the key; status
    kSent,        // The same, and its memory is safe.
    kWritable,
    kClosed,   // status. It is the last.
    kRefused,  // The same, if it was never established.
  };

  Kind kind = Kind::kEstablished;
  uint8_t control = 0;
  uint64_t value = 0;
  messaging::Gap gap = {};
  Status status = {};
};

enum class Urgency : bool { kCoalesced, kSoon };

// It is emitted when Poll() has news.
class MessageConnection : public Machine, public Output, private LaneKeeper::Owner {
 public:
  MessageConnection(Core& core, Consumer* consumer, ConnectionOptions options);

  // Starting: Allocate(), and then Dial() or Accept(). It ends if the device refuses its buffers,
  // so a caller that wants to know waits in between.
  Status Allocate();
  bool registering() const { return registering_ > 0 && !result_; }
  Status Dial(const std::string& address, std::string_view greeting);
  Status Accept();
  void Refuse(std::string_view reason) {
    Finish({Code::kRefused, std::string(reason)}, CloseKind::kRefused);
  }
  const std::string& peer() const { return peer_; }
  const std::string& greeting() const { return greeting_; }

  // Sending.
  static Status CheckSize(size_t bytes);
  // Returns its size.
  static Result<size_t> Check(const messaging::Gather& message, const Core& core);
  bool open() const { return !ended() && !closing_; }
  // If not, kWritable follows.
  bool HasRoom(size_t bytes, bool copied);
  // Whether Send() would only copy, and needs neither the time nor new memory.
  bool Fits(const messaging::Message& message) const {
    return open() && message.data.size() <= messaging::kMaxMessageBytes &&
           outbox_.Fits(message.data.size());
  }
  // Takes the first of `messages` while they fit, and returns how many did.
  size_t AppendFitting(std::span<const messaging::Message> messages) {
    return open() ? outbox_.AppendFitting(messages) : 0;
  }
  // If so, Send() must be given Outbox::CopyLarge().
  bool NeedsLargeCopy(const messaging::Message& message);
  Status Send(const messaging::Message& message, Urgency urgency, BufferPool* large_copy,
              uint8_t control = 0);
  Status SendZeroCopy(const messaging::Gather& message, uint64_t key);
  void Flush();
  uint64_t backlog() const {
    return outbox_.messages() - outbox_.FirstMessageOf(outbox_.settled());
  }

  // Receiving. It reads no batch from `end` on, which lets a consumer stop at what is here now.
  std::optional<ConnectionNews> Poll(uint64_t end);
  uint64_t received() const { return inbox_.received(); }
  // The same, but no more than one round should deliver.
  uint64_t EndOfTurn() { return inbox_.EndOfTurn(); }
  MessageReader& reader() { return reader_; }
  void EndDelivery();
  void SetPaused(bool paused);
  // From Dial() or Accept() until its last news.
  bool reporting() const { return reporting_; }

  // Ending. After Shutdown() it lingers if the peer still lacks messages.
  void Close();
  void Abort(const Status& reason) { Finish(reason, CloseKind::kAborted); }

  // For the listener, the sessions and the outbox.
  void Await(MessageListener& listener, const std::string& peer, const MessageHello& hello);
  bool OnHello(MessageSession& session, const MessageHello& hello);
  void OnDialled(MessageSession& session);
  bool OnRecord(MessagingRecord kind, std::string_view body);
  void OnSessionEnded(MessageSession& session, const Status& reason);
  void OnMemoryWanted(MessageBatch& batch);
  void OnBuffersFreed();
  // It rises with each batch that gets through, in either direction.
  uint64_t progress() const { return inbox_.received() + peer_delivered_; }
  void OnRegistered(const Region& region) override;
  // Draws the consequences of any change, once the present call or event has been handled.
  void Review() { review_timer_.Defer(); }

 private:
  // For the user.
  bool ended() const { return result_ || leaving_; }
  Status UsersResult() const;
  bool has_closed_own_half() const { return closing_ && established_ && backlog() == 0; }

  // connection.cc: the protocol.
  Session& NewSession() override { return New<MessageSession>(*this); }
  void OnNoLane(const Outage& outage) override;
  Status CheckRoom(size_t bytes, bool copied);
  void Attach(MessageSession& session);
  void Detach();
  bool Resume(uint64_t received, uint64_t delivered);
  bool OnWelcome(std::string_view body);
  bool OnRoom(std::string_view body);
  bool OnDelivered(uint64_t number);
  void NoteGap(uint64_t end);
  void Advance();
  void GiveRoom();
  void ShowUnfinished(Oldest& oldest) const override;

  // closing.cc: the ways to end.
  void OnShutdown() override;
  TimePoint NextDeadline() const;
  void OnTimer();
  void WaitOutBusyPeer();
  void Leave();
  void WarnOfLoss(uint64_t messages, std::string_view reason) const;
  void AdvanceClosing();
  void EndForUser(bool in_good_order);
  void Finish(const Status& result, std::optional<CloseKind> kind);

  // delivery.cc: the news.
  bool gap_is_due() const { return !gaps_.empty() && gaps_.front().first <= inbox_.delivered(); }
  bool has_news() const;
  std::optional<ConnectionNews> NextNews(uint64_t end);
  std::optional<ConnectionNews> ReadBatch();
  void FinishBatchIfRead();

  ConnectionOptions options_;
  size_t registering_ = 0;
  Status refusal_{Code::kInterrupted, "the peer has given up"};  // Why it cannot be accepted.
  std::optional<LaneKeeper> keeper_;
  Shared<MessageListener> listener_;
  uint64_t id_ = 0;
  // Drawn by the side that accepts, so that the dialler can tell a successor from it.
  uint64_t instance_ = 0;
  uint64_t attempt_ = 0;
  std::string peer_;
  std::string greeting_;
  MessageSession* session_ = nullptr;
  bool flowing_ = false;  // Both sides have said where to resume.
  bool established_ = false;
  MessageHello hello_;  // The last, until the application answers.
  Outage outage_;
  Incarnation peer_incarnation_{};  // Of its last lane.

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
  TimePoint lane_deadline_ = kNever;
  TimePoint close_deadline_ = kNever;
  // The last batch that lacked memory or a key when a lane ended, and when that happened.
  struct Starved {
    uint64_t batch = 0;
    TimePoint first;
    TimePoint last;
    Status reason;
  };
  std::optional<Starved> starved_;
  Timer deadline_timer_;
  Timer flush_timer_;
  Timer review_timer_;

  // Each comes before the batch of that number.
  std::deque<std::pair<uint64_t, messaging::Gap>> gaps_;
  MessageReader reader_;
  bool reporting_ = false;
  bool paused_ = false;
  bool delivering_ = false;
  bool announce_established_ = false;
  bool wants_writable_ = false;
  bool announce_writable_ = false;
};

}  // namespace fenceline::internal
