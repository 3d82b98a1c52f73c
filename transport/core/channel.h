// What batch transfer, messaging and streaming all need of one lane generation: records that arrive
// once and in order on any device, and reads where the device has only writes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "transport/core/core.h"

namespace fenceline::internal {

inline constexpr size_t kMaxRecordBytes = size_t{1} << 20;

class Channel : public Session {
 public:
  // Queues a record, which is lost if the lane ends first. Records of one round share messages. The
  // queue has no limit of its own, so each transport bounds what it has to say.
  template <typename Kind, typename... Fields>
  void Tell(Kind kind, const Fields&... fields) {
    if (!live()) return;
    const size_t start = backlog_.size();
    Writer{backlog_}(uint32_t{0}, static_cast<uint8_t>(kind), fields...);
    Store(&backlog_[start], static_cast<uint32_t>(backlog_.size() - start - sizeof(uint32_t)));
    flush_timer_.Soon();
  }

  // As the lane's, for a write, or a read of one segment. Lane::Push() posts it. A read may be done
  // by the peer's write, and then the segment's region is granted to the peer.
  void Enqueue(LaneOp& op, Lease& lease);
  bool Withdraw(LaneOp& op);
  bool PostsItself(Opcode opcode) const {
    return opcode != Opcode::kRead || core().limits().can_read;
  }
  // As Lane::KeyTo(). With the key, the lane holds `lease` until Lease::Release() or its fence.
  std::optional<RemoteKey> Share(Lease& lease, const Segment& part, Rights rights);

 protected:
  explicit Channel(Core& core) : Session(core), flush_timer_(core.timers(), [this] { Flush(); }) {}

  // For Open(). Records travel in messages of up to `message_bytes`.
  Status OpenChannel(size_t message_bytes);

  // Whether what is told now leaves at once, with room to spare for the next.
  bool has_room_for_records() const { return sent_ - acknowledged_ < kWindow - 1; }

  // Kinds from 240 up are the channel's own. Return false if the record is malformed.
  virtual bool OnRecord(uint8_t kind, std::string_view body) = 0;
  // As OnReady(), OnKeys(), OnCompleted() and OnBroken().
  virtual void OnChannelReady() {}
  virtual void OnChannelKeys() {}
  virtual void OnDone(LaneOp& /*op*/) {}
  virtual void OnEnded(const Status& /*reason*/) {}

 private:
  // With the messages that only return credit, this stays within kArrivalsPerLink.
  static constexpr uint32_t kWindow = 12;

  // A message, or a write that does the peer's read.
  struct OwnOp : LaneOp {
    Segment segment;
    bool busy = false;
    uint64_t read = 0;
  };
  struct Read {
    LaneOp* op = nullptr;
    Lease* lease = nullptr;
  };
  using ReadId = Id<Read>;

  void OnReady() final;
  void OnKeys() final;
  void OnKeyChange(const KeyChange& change) final;
  void OnKeysChanged(uint64_t count) final;
  void OnMessage(Bytes message) final;
  void OnCompleted(LaneOp& op) final;
  void OnBroken(const Status& reason) final;

  void OnOwnCompleted(OwnOp& op);
  // Returns false if it lacks the key.
  bool AskPeerToWrite(const Read& read);
  void Flush();
  void SendMessage(OwnOp& op, uint32_t sequence, std::string_view payload);
  void Consume(std::string_view payload);
  bool Dispatch(uint8_t kind, std::string_view body);
  bool OnReadDone(std::string_view body);
  bool ServeRead(std::string_view body);

  bool ready_ = false;
  Timer flush_timer_;

  size_t message_bytes_ = 0;
  std::array<OwnOp, kWindow + 1> messages_;  // The last only returns credit.
  std::string backlog_;
  size_t backlog_sent_ = 0;
  // Counts of messages, which wrap.
  uint32_t sent_ = 0;
  uint32_t acknowledged_ = 0;
  uint32_t consumed_ = 0;
  uint32_t credited_ = 0;
  std::array<std::string, kWindow> early_;  // Those that overtook others.
  std::string partial_;                     // The start of a record.

  std::vector<Read> keyless_reads_;
  SlotMap<ReadId, Read> reads_;
  Pool<OwnOp> served_;
};

}  // namespace fenceline::internal
