#include "transport/rpc/slot_channel.h"

#include <algorithm>
#include <cstring>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

// A box is one cache line, which ends with the two headers, and then the payload.
constexpr size_t kHeaderBytes = DataHeader::kBytes + SlotHeader::kBytes;
static_assert(kHeaderBytes <= kCacheLineBytes);
static_assert(rpc::kMaxSlotsPerLane <= 1U << kNoticeTagBits);

size_t Stride(size_t payload_bytes) {
  return kCacheLineBytes + RoundUp(payload_bytes, kCacheLineBytes);
}

size_t ResponseRoom(const SlotTerms& terms) {
  return std::max<size_t>(terms.response_bytes, kMaxErrorBytes);
}

void StoreHeader(std::byte* at, const SlotHeader& header) {
  Store(at, header.slot);
  Store(at + 2, header.failed);
  Store(at + 4, header.method);
  Store(at + 8, header.bytes);
  Store(at + 12, header.sequence);
}

SlotHeader LoadHeader(const std::byte* at) {
  return {.slot = Load<uint16_t>(at),
          .failed = Load<uint16_t>(at + 2),
          .method = Load<uint32_t>(at + 4),
          .bytes = Load<uint32_t>(at + 8),
          .sequence = Load<uint64_t>(at + 12)};
}

}  // namespace

size_t SlotChannel::MemoryFor(const SlotTerms& terms) {
  return terms.slots * (Stride(terms.request_bytes) + Stride(ResponseRoom(terms)));
}

Status SlotChannel::CheckDevice(const Limits& limits) {
  if (limits.can_write) return {};
  return Failure(Code::kUnsupported,
                 "slot RPC needs one-sided writes, which {} lacks; choose another device",
                 limits.provider);
}

Result<RemoteKey> SlotChannel::Allocate(Lane& lane, const SlotTerms& terms, End end) {
  lane_ = &lane;
  Result<Pages> memory = Pages::Allocate(MemoryFor(terms));
  if (!memory.ok()) return memory.status();
  memory_ = std::move(*memory);
  const Result<RegionId> region = core_.Register({.bytes = memory_.bytes()});
  if (!region.ok()) return region.status();
  region_ = *region;

  max_in_bytes_ = end == End::kServer ? terms.request_bytes : ResponseRoom(terms);
  in_stride_ = Stride(max_in_bytes_);
  out_stride_ = Stride(end == End::kServer ? ResponseRoom(terms) : terms.request_bytes);
  inboxes_ = memory_.bytes().data();
  outboxes_ = inboxes_ + terms.slots * in_stride_;
  transfers_.resize(terms.slots);
  return lane.Grant(region_, {inboxes_, outboxes_}, Rights::kWrite);
}

void SlotChannel::Deregister() {
  if (region_) core_.Deregister(region_);
  lane_ = nullptr;
  for (Transfer& transfer : transfers_) transfer.pending = 0;
}

SlotChannel::Transfer& SlotChannel::Begin(const SlotHeader& header) {
  Transfer& transfer = transfers_[header.slot];
  FL_CHECK(transfer.pending == 0);
  std::byte* headers = outbox(header.slot).data() - kHeaderBytes;
  lane_->StoreHeader(headers);
  StoreHeader(headers + DataHeader::kBytes, header);
  transfer.segments.clear();
  transfer.segments.push_back({.data = headers, .bytes = kHeaderBytes, .region = region_});
  return transfer;
}

// Joins neighbours, and splits what is too long for one write.
void SlotChannel::Append(Transfer& transfer, std::byte* data, size_t bytes, RegionId region) const {
  const size_t longest = core_.limits().max_transfer_bytes;
  while (bytes > 0) {
    const Segment& last = transfer.segments.back();
    if (last.region != region || last.data + last.bytes != data || last.bytes == longest) {
      transfer.segments.push_back({.data = data, .bytes = 0, .region = region});
    }
    const size_t taken = std::min(bytes, longest - transfer.segments.back().bytes);
    transfer.segments.back().bytes += taken;
    data += taken;
    bytes -= taken;
  }
}

void SlotChannel::Send(const SlotHeader& header) {
  Append(Begin(header), outbox(header.slot).data(), header.bytes, region_);
  Launch(header);
}

bool SlotChannel::Send(const SlotHeader& header, RegionId region, std::span<const Bytes> pieces,
                       size_t copy_below_bytes) {
  Transfer& transfer = Begin(header);
  const bool one_message = kHeaderBytes + header.bytes <= lane_->max_send_bytes();
  std::byte* staged = outbox(header.slot).data();
  bool lent = false;
  for (const Bytes& piece : pieces) {
    if (piece.empty()) continue;
    if (one_message || piece.size() < copy_below_bytes) {
      std::memcpy(staged, piece.data(), piece.size());
      Append(transfer, staged, piece.size(), region_);
      staged += piece.size();
    } else {
      // The device only reads the source of a write.
      Append(transfer, const_cast<std::byte*>(piece.data()), piece.size(), region);
      lent = true;
    }
  }
  Launch(header);
  return lent;
}

void SlotChannel::Launch(const SlotHeader& header) {
  if (kHeaderBytes + header.bytes > lane_->max_send_bytes()) {
    LaunchWrites(header);
    return;
  }
  Transfer& transfer = transfers_[header.slot];
  transfer.ops.resize(1);
  LaneOp& op = transfer.ops.front();
  op.work = {.opcode = Opcode::kSend, .link = {}, .local = transfer.segments, .remote = {}};
  op.tag = header.slot;
  transfer.pending = 1;
  transfer.announce_later = false;
  lane_->Submit(transfer.ops);
}

void SlotChannel::LaunchWrites(const SlotHeader& header) {
  Transfer& transfer = transfers_[header.slot];
  const Limits& limits = core_.limits();
  // The headers again, on their own, in case a message has to announce the writes.
  Segment announcement = transfer.segments.front();
  announcement.bytes = kHeaderBytes;
  transfer.segments.push_back(announcement);
  std::span<const Segment> rest(transfer.segments.data(), transfer.segments.size() - 1);

  // The peer's inbox has the layout of our outbox.
  RemoteKey target = peer_key_;
  target.address += announcement.data - outboxes_;
  transfer.ops.clear();
  const auto add = [&](Opcode opcode, std::span<const Segment> local) {
    LaneOp& op = transfer.ops.emplace_back();
    op.work = {.opcode = opcode, .link = {}, .local = local, .remote = target};
    op.tag = header.slot;
  };
  while (!rest.empty()) {
    size_t count = 0;
    size_t bytes = 0;
    while (count < std::min(rest.size(), limits.max_segments) &&
           bytes + rest[count].bytes <= limits.max_transfer_bytes) {
      bytes += rest[count++].bytes;
    }
    add(Opcode::kWrite, rest.first(count));
    target.address += bytes;
    rest = rest.subspan(count);
  }

  // A notice covers only its own write, so several writes are announced after all have completed.
  transfer.pending = transfer.ops.size();
  transfer.announce_later = transfer.ops.size() > 1;
  if (transfer.announce_later) {
    add(Opcode::kSend, std::span(transfer.segments).last(1));
  } else {
    transfer.ops.front().work.has_notice = true;
    transfer.ops.front().work.notice = lane_->Notice(header.slot);
  }
  lane_->Submit(std::span(transfer.ops).first(transfer.pending));
}

void SlotChannel::Withdraw(uint32_t slot) {
  Transfer& transfer = transfers_[slot];
  transfer.announce_later = false;
  for (LaneOp& op : transfer.ops) {
    if (!op.linked()) continue;
    lane_->Withdraw(op);
    --transfer.pending;
  }
}

void SlotChannel::OnCompleted(LaneOp& op) {
  Transfer& transfer = transfers_[op.tag];
  if (--transfer.pending > 0) return;
  if (!std::exchange(transfer.announce_later, false)) {
    OnSent(op.tag);
    return;
  }
  transfer.pending = 1;
  lane_->Submit(std::span(transfer.ops).last(1));
}

bool SlotChannel::Check(const SlotHeader& header, bool well_formed) {
  if (!well_formed || header.slot >= transfers_.size() || header.bytes > max_in_bytes_) {
    ++core_.counters().messages_bad;
    lane_->Break({Code::kInterrupted, "the peer sent a malformed message"});
    return false;
  }
  if (Expects(header)) return true;
  ++core_.counters().rpc_stale_sequence;
  return false;
}

void SlotChannel::OnMessage(Bytes message) {
  const bool has_header = message.size() >= SlotHeader::kBytes;
  const SlotHeader header = has_header ? LoadHeader(message.data()) : SlotHeader{};
  // Without a payload, the message announces one that was written.
  const size_t carried = has_header ? message.size() - SlotHeader::kBytes : 0;
  if (!Check(header, has_header && (carried == header.bytes || carried == 0))) return;
  std::memcpy(inbox(header.slot).data(), message.data() + SlotHeader::kBytes, carried);
  OnInbound(header);
}

void SlotChannel::OnWritten(uint32_t tag) {
  if (tag >= transfers_.size()) {
    Check({}, false);
    return;
  }
  const std::byte* headers = inbox(tag).data() - kHeaderBytes;
  if (!lane_->Admits(headers)) return;
  const SlotHeader header = LoadHeader(headers + DataHeader::kBytes);
  if (Check(header, header.slot == tag)) OnInbound(header);
}

}  // namespace fenceline::internal
