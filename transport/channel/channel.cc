#include "transport/channel/channel.h"

#include <algorithm>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

// After the data header: the message's sequence number, and how many the sender has consumed.
constexpr size_t kCountsBytes = 8;
constexpr size_t kPrefixBytes = DataHeader::kBytes + kCountsBytes;
constexpr uint32_t kMessageTag = UINT32_MAX;
constexpr uint32_t kServedTag = UINT32_MAX - 1;
// Far above what a transport has in flight.
constexpr size_t kMaxServedReads = 4096;

enum class OwnRecord : uint8_t { kRead = 240, kReadDone = 241 };

}  // namespace

Status Channel::CheckDevice(const Limits& limits, std::string_view transport) {
  if (limits.can_write) return {};
  return Failure(Code::kUnsupported,
                 "{} needs one-sided writes, which {} lacks; choose another device", transport,
                 limits.provider);
}

Status Channel::OpenChannel(Lane& lane, size_t message_bytes) {
  lane_ = &lane;
  message_bytes_ = std::min(message_bytes, lane.max_send_bytes());
  Result<Pages> memory = Pages::Allocate(kWindow * message_bytes_ + kPrefixBytes);
  if (!memory.ok()) return memory.status();
  memory_ = std::move(*memory);
  const Result<RegionId> region = core_.Register({.bytes = memory_.bytes()});
  if (!region.ok()) return region.status();
  region_ = *region;
  for (size_t i = 0; i < messages_.size(); ++i) {
    OwnOp& op = messages_[i];
    op.segment = {.data = &memory_.bytes()[i * message_bytes_], .bytes = 0, .region = region_};
    op.work.local = {&op.segment, 1};
    op.tag = kMessageTag;
  }
  return {};
}

void Channel::Close(std::string_view last_word) {
  if (live()) lane_->Close(last_word);
}

void Channel::Break(const Status& reason) {
  if (live()) lane_->Break(reason);
}

void Channel::OnReady() {
  ready_ = true;
  message_bytes_ = std::min(message_bytes_, lane_->max_send_bytes());
  FlushSoon();
  OnChannelReady();
}

// A buffer is used again only when the peer has given credit and the device has let go of it.
// Either may come first.
void Channel::Flush() {
  if (!ready_) return;
  while (backlog_sent_ < backlog_.size() && sent_ - acknowledged_ < kWindow) {
    auto* const end = messages_.end() - 1;
    auto* const free = std::find_if(messages_.begin(), end, [](auto& op) { return !op.busy; });
    if (free == end) break;
    const auto payload =
        std::string_view(backlog_).substr(backlog_sent_, message_bytes_ - kPrefixBytes);
    SendMessage(*free, sent_++, payload);
    backlog_sent_ += payload.size();
  }
  if (backlog_sent_ >= backlog_.size() / 2) backlog_.erase(0, std::exchange(backlog_sent_, 0));
  if (consumed_ - credited_ >= kWindow / 2 && !messages_.back().busy) {
    SendMessage(messages_.back(), 0, {});
  }
  lane_->Push();
}

void Channel::SendMessage(OwnOp& op, uint32_t sequence, std::string_view payload) {
  std::byte* at = op.segment.data;
  lane_->StoreHeader(at);
  Store(at + DataHeader::kBytes, sequence);
  Store(at + DataHeader::kBytes + 4, credited_ = consumed_);
  CopyBytes(Bytes(payload), at + kPrefixBytes);
  op.segment.bytes = kPrefixBytes + payload.size();
  op.busy = true;
  lane_->Enqueue(op);
}

void Channel::OnMessage(Bytes message) {
  if (message.size() < kCountsBytes) {
    OnMalformed();
    return;
  }
  // Credit is a running total, so an old or a repeated message takes none back.
  if (const auto total = Load<uint32_t>(message.data() + 4);
      total - acknowledged_ <= sent_ - acknowledged_) {
    acknowledged_ = total;
  }
  FlushSoon();
  const std::string_view payload = message.text().substr(kCountsBytes);
  const uint32_t ahead = Load<uint32_t>(message.data()) - consumed_;
  if (payload.empty()) return;
  if (ahead >= kWindow) {
    ++core_.counters().messages_repeated;
  } else if (ahead > 0) {
    early_[ahead] = payload;
  } else {
    for (std::string_view next = payload; !next.empty() && live(); next = early_.front()) {
      ++consumed_;
      Consume(next);
      early_.front().clear();
      std::ranges::rotate(early_, early_.begin() + 1);
    }
  }
}

void Channel::Consume(std::string_view payload) {
  const bool joined = !partial_.empty();
  if (joined) payload = partial_.append(payload);
  while (payload.size() >= sizeof(uint32_t) && live()) {
    const size_t size = Load<uint32_t>(payload.data());
    if (size > 0 && size <= kMaxRecordBytes && payload.size() < sizeof(uint32_t) + size) break;
    const std::string_view record = payload.substr(sizeof(uint32_t), size);
    if (size == 0 || size > kMaxRecordBytes || !Dispatch(record.front(), record.substr(1))) {
      OnMalformed();
      return;
    }
    payload.remove_prefix(sizeof(uint32_t) + size);
  }
  joined ? partial_.erase(0, partial_.size() - payload.size()) : partial_.assign(payload);
}

bool Channel::Dispatch(uint8_t kind, std::string_view body) {
  if (kind == static_cast<uint8_t>(OwnRecord::kRead)) return ServeRead(body);
  if (kind != static_cast<uint8_t>(OwnRecord::kReadDone)) return OnRecord(kind, body);
  uint64_t id = 0;
  if (!Decode(body, id) || reads_.Find(ReadId::Unpack(id)) == nullptr) return false;
  OnDone(*reads_.Take(ReadId::Unpack(id)));
  return true;
}

void Channel::OnMalformed() {
  ++core_.counters().messages_bad;
  Break({Code::kInterrupted, "the peer sent a malformed message"});
}

// The peer's write is fenced with this lane, just as a read of ours would be.
void Channel::AskPeerToWrite(LaneOp& op) {
  op.posted = false;
  const Segment& into = op.work.local.front();
  const Result<RemoteKey> key = lane_->KeyTo(into, Rights::kWrite);
  if (!key.ok()) {
    Break(key.status());
    return;
  }
  op.posted = true;
  Tell(OwnRecord::kRead, reads_.Insert(&op).Pack(), op.work.remote.address, op.work.remote.key,
       key->address, key->key, static_cast<uint32_t>(into.bytes));
}

// The flush that follows each arrival posts it, together with its neighbours.
bool Channel::ServeRead(std::string_view body) {
  uint64_t id = 0;
  RemoteKey from;
  RemoteKey to;
  uint32_t bytes = 0;
  if (!Decode(body, id, from.address, from.key, to.address, to.key, bytes) ||
      bytes > core_.limits().max_transfer_bytes) {
    return false;
  }
  const std::optional<Segment> source = lane_->Resolve(from, bytes, Rights::kRead);
  if (!source || (free_served_.empty() && served_.size() == kMaxServedReads)) return false;
  if (free_served_.empty()) free_served_.push_back(&served_.emplace_back());
  OwnOp& op = *free_served_.back();
  free_served_.pop_back();
  op.segment = *source;
  op.read = id;
  op.work = {.opcode = Opcode::kWrite, .link = {}, .local = {&op.segment, 1}, .remote = to};
  op.tag = kServedTag;
  lane_->Enqueue(op);
  return true;
}

void Channel::OnCompleted(LaneOp& op) {
  op.tag == kMessageTag || op.tag == kServedTag ? OnOwnCompleted(op) : OnDone(op);
}

[[gnu::noinline]] void Channel::OnOwnCompleted(LaneOp& op) {
  if (op.tag == kMessageTag) {
    static_cast<OwnOp&>(op).busy = false;
    if (!backlog_.empty() || consumed_ - credited_ >= kWindow / 2) FlushSoon();
  } else {
    free_served_.push_back(&static_cast<OwnOp&>(op));
    Tell(OwnRecord::kReadDone, free_served_.back()->read);
  }
}

void Channel::OnBroken(const Status& reason) {
  ended_ = true;
  flush_timer_.Cancel();
  if (lane_ != nullptr) OnEnded(reason);
}

void Channel::OnFenced() {
  if (region_) core_.Deregister(region_);
  memory_ = {};
  if (std::exchange(lane_, nullptr) != nullptr) OnSafe();
}

}  // namespace fenceline::internal
