#include "transport/core/channel.h"

#include <algorithm>

namespace fenceline::internal {
namespace {

// After the data header: the message's sequence number, and how many the sender has consumed.
constexpr size_t kCountsBytes = 8;
constexpr size_t kPrefixBytes = DataHeader::kBytes + kCountsBytes;
constexpr uint32_t kMessageTag = UINT32_MAX;
constexpr uint32_t kServedTag = UINT32_MAX - 1;
// Far above what a transport has in flight.
constexpr size_t kMaxServedReads = 4096;

enum class OwnRecord : uint8_t {
  kRead = 240,
  kReadDone = 241,
  kKeyChange = 242,
  kKeysChanged = 243
};

}  // namespace

Status Channel::OpenChannel(size_t message_bytes) {
  message_bytes_ = std::min(message_bytes, lane().max_send_bytes());
  const Result<Region*> memory = lane().Allocate(kWindow * message_bytes_ + kPrefixBytes);
  if (!memory.ok()) return memory.status();
  for (size_t i = 0; i < messages_.size(); ++i) {
    OwnOp& op = messages_[i];
    op.segment = (*memory)->Part((*memory)->bytes().subspan(i * message_bytes_, 0));
    op.work.local = {&op.segment, 1};
    op.tag = kMessageTag;
  }
  return {};
}

void Channel::OnReady() {
  ready_ = true;
  message_bytes_ = std::min(message_bytes_, lane().max_send_bytes());
  flush_timer_.Soon();
  OnChannelReady();
}

// A buffer is used again only when the peer has given credit and the device has let go of it.
// Either may come first.
void Channel::Flush() {
  if (!ready_ || !live()) return;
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
  lane().Push();
}

void Channel::SendMessage(OwnOp& op, uint32_t sequence, std::string_view payload) {
  std::byte* at = op.segment.data;
  lane().StoreHeader(at);
  Store(at + DataHeader::kBytes, sequence);
  Store(at + DataHeader::kBytes + 4, credited_ = consumed_);
  CopyBytes(Bytes(payload), at + kPrefixBytes);
  op.segment.bytes = kPrefixBytes + payload.size();
  op.busy = true;
  lane().Enqueue(op);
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
  flush_timer_.Soon();
  const std::string_view payload = message.text().substr(kCountsBytes);
  const uint32_t ahead = Load<uint32_t>(message.data()) - consumed_;
  if (payload.empty()) return;
  if (ahead >= kWindow) {
    ++core().counters().messages_repeated;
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
  KeyChange change;
  uint64_t count = 0;
  switch (static_cast<OwnRecord>(kind)) {
    case OwnRecord::kRead: return ServeRead(body);
    case OwnRecord::kReadDone: return OnReadDone(body);
    case OwnRecord::kKeyChange:
      return Decode(body, change.first, change.present, change.shift) && lane().ChangeKey(change);
    case OwnRecord::kKeysChanged: return Decode(body, count) && lane().OnPeerChangedKeys(count);
  }
  return OnRecord(kind, body);
}

void Channel::OnKeyChange(const KeyChange& change) {
  Tell(OwnRecord::kKeyChange, change.first, change.present, change.shift);
}

void Channel::OnKeysChanged(uint64_t count) { Tell(OwnRecord::kKeysChanged, count); }

bool Channel::OnReadDone(std::string_view body) {
  uint64_t id = 0;
  if (!Decode(body, id) || reads_.Find(ReadId::Unpack(id)) == nullptr) return false;
  const Read read = reads_.Take(ReadId::Unpack(id));
  read.lease->Release(lane());
  OnDone(*read.op);
  return true;
}

std::optional<RemoteKey> Channel::Share(Lease& lease, const Segment& part, Rights rights) {
  const auto key = lane().KeyTo(core().RegionOf(part), {part.data, part.bytes}, rights);
  if (key) lease.HoldOn(lane());
  return key;
}

void Channel::Enqueue(LaneOp& op, Lease& lease) {
  if (PostsItself(op.work.opcode)) return lane().Enqueue(op, &lease);
  op.posted = false;
  if (!AskPeerToWrite({&op, &lease})) keyless_reads_.push_back({&op, &lease});
}

bool Channel::Withdraw(LaneOp& op) {
  if (PostsItself(op.work.opcode)) return lane().Withdraw(op);
  std::erase_if(keyless_reads_, [&](const Read& read) { return read.op == &op; });
  return !op.posted;
}

void Channel::OnKeys() {
  std::erase_if(keyless_reads_, [&](const Read& read) { return AskPeerToWrite(read); });
  OnChannelKeys();
}

// The peer's write is fenced with this lane, just as a read of ours would be.
bool Channel::AskPeerToWrite(const Read& read) {
  const Work& work = read.op->work;
  const std::optional<RemoteKey> key = Share(*read.lease, work.local.front(), Rights::kWrite);
  if (!key) return false;
  read.op->posted = true;
  Tell(OwnRecord::kRead, reads_.Insert(read).Pack(), work.remote.address, work.remote.key,
       key->address, key->key, static_cast<uint32_t>(work.local.front().bytes));
  return true;
}

// The flush that follows each arrival posts it, together with its neighbours.
bool Channel::ServeRead(std::string_view body) {
  uint64_t id = 0;
  RemoteKey from;
  RemoteKey to;
  uint32_t bytes = 0;
  if (!Decode(body, id, from.address, from.key, to.address, to.key, bytes) ||
      bytes > core().limits().max_transfer_bytes) {
    return false;
  }
  const std::optional<Segment> source = lane().Resolve(from, bytes, Rights::kRead);
  if (!source || (!served_.has_free() && served_.size() == kMaxServedReads)) return false;
  OwnOp& op = served_.Take();
  op.segment = *source;
  op.read = id;
  op.work = {.opcode = Opcode::kWrite, .link = {}, .local = {&op.segment, 1}, .remote = to};
  op.tag = kServedTag;
  lane().Enqueue(op);
  return true;
}

void Channel::OnCompleted(LaneOp& op) {
  op.tag >= kServedTag ? OnOwnCompleted(static_cast<OwnOp&>(op)) : OnDone(op);
}

[[gnu::noinline]] void Channel::OnOwnCompleted(OwnOp& op) {
  if (op.tag == kMessageTag) {
    op.busy = false;
    if (!backlog_.empty() || consumed_ - credited_ >= kWindow / 2) flush_timer_.Soon();
  } else {
    Tell(OwnRecord::kReadDone, op.read);
    served_.Give(op);
  }
}

void Channel::OnBroken(const Status& reason) {
  flush_timer_.Cancel();
  keyless_reads_.clear();
  OnEnded(reason);
}

}  // namespace fenceline::internal
