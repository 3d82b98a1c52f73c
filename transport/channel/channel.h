// What batch transfer, messaging and streaming all need of one lane generation: records that arrive
// once and in order on any device, and reads where the device has only writes.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/pages.h"
#include "transport/core/core.h"
#include "transport/core/lane.h"

namespace fenceline::internal {

inline constexpr size_t kMaxRecordBytes = size_t{1} << 20;

class Channel : public LaneUser {
 public:
  static Status CheckDevice(const Limits& limits, std::string_view transport);

  // It has opened, and has not ended.
  bool live() const { return lane_ != nullptr && !ended_; }
  // These do nothing unless it is live.
  void Close(std::string_view last_word = {});
  void Break(const Status& reason);

  // Queues a record, which is lost if the lane ends first. Records of one round share messages. The
  // queue has no limit of its own, so each transport bounds what it has to say.
  template <typename Kind, typename... Fields>
  void Tell(Kind kind, const Fields&... fields) {
    if (!live()) return;
    const size_t start = backlog_.size();
    Writer{backlog_}(uint32_t{0}, static_cast<uint8_t>(kind), fields...);
    Store(&backlog_[start], static_cast<uint32_t>(backlog_.size() - start - sizeof(uint32_t)));
    FlushSoon();
  }

 protected:
  explicit Channel(Core& core) : core_(core), flush_timer_(core.timers(), [this] { Flush(); }) {}

  // For Open(). Records travel in messages of up to `message_bytes`.
  Status OpenChannel(Lane& lane, size_t message_bytes);

  // As Lane::Enqueue(), for writes and for reads of one segment. Lane::Push() posts them. A read
  // may be done by the peer's write, and then the region of its segment is granted to the peer. It
  // may break the lane.
  void Start(LaneOp& op) { PostsItself(op.work.opcode) ? lane_->Enqueue(op) : AskPeerToWrite(op); }
  bool PostsItself(Opcode opcode) const {
    return opcode != Opcode::kRead || core_.limits().can_read;
  }

  virtual void OnChannelReady() {}
  // Kinds from 240 up are the channel's own. Return false if the record is malformed.
  virtual bool OnRecord(uint8_t kind, std::string_view body) = 0;
  virtual void OnDone(LaneOp& op) = 0;
  // As OnBroken() and OnFenced().
  virtual void OnEnded(const Status& reason) = 0;
  virtual void OnSafe() = 0;

  Core& core() const { return core_; }
  Lane& lane() const { return *lane_; }

 private:
  // With the messages that only return credit, this stays within kArrivalsPerLink.
  static constexpr uint32_t kWindow = 12;

  // A message, or a write that does the peer's read.
  struct OwnOp : LaneOp {
    Segment segment;
    bool busy = false;
    uint64_t read = 0;
  };
  using ReadId = Id<LaneOp>;

  void OnReady() final;
  void OnMessage(Bytes message) final;
  void OnWritten(uint32_t /*tag*/) final { ++core_.counters().stale_generation; }
  void OnCompleted(LaneOp& op) final;
  void OnOwnCompleted(LaneOp& op);
  void AskPeerToWrite(LaneOp& op);
  void OnBroken(const Status& reason) final;
  void OnFenced() final;

  void FlushSoon() {
    if (!flush_timer_.pending()) flush_timer_.Set(core_.now());
  }
  void Flush();
  void SendMessage(OwnOp& op, uint32_t sequence, std::string_view payload);
  void Consume(std::string_view payload);
  bool Dispatch(uint8_t kind, std::string_view body);
  bool ServeRead(std::string_view body);
  void OnMalformed();

  Core& core_;
  Lane* lane_ = nullptr;
  bool ready_ = false;
  bool ended_ = false;
  Timer flush_timer_;

  Pages memory_;
  RegionId region_;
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

  SlotMap<ReadId, LaneOp*> reads_;
  std::deque<OwnOp> served_;
  std::vector<OwnOp*> free_served_;
};

}  // namespace fenceline::internal
