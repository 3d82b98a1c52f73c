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

constexpr uint32_t kBundleTag = UINT32_MAX;

size_t Stride(size_t payload_bytes) {
  return kCacheLineBytes + RoundUp(payload_bytes, kCacheLineBytes);
}

size_t ResponseRoom(const SlotTerms& terms) {
  return std::max<size_t>(terms.response_bytes, kMaxErrorBytes);
}

void StoreHeader(std::byte* at, SlotHeader header) {
  Store(at, header.slot);
  Store(at + 2, header.verdict);
  Store(at + 4, header.method);
  Store(at + 8, header.bytes);
  Store(at + 12, header.sequence);
}

SlotHeader LoadHeader(const std::byte* at) {
  return {.slot = Load<uint16_t>(at),
          .verdict = Load<Verdict>(at + 2),
          .method = Load<uint32_t>(at + 4),
          .bytes = Load<uint32_t>(at + 8),
          .sequence = Load<uint64_t>(at + 12)};
}

}  // namespace

size_t SlotChannel::MemoryFor(const SlotTerms& terms) {
  return terms.slots * (Stride(terms.request_bytes) + Stride(ResponseRoom(terms))) +
         kBundles * kBundleBytes;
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
  std::byte* room = outboxes_ + terms.slots * out_stride_;
  for (Bundle& bundle : bundles_) {
    bundle.segment = {
        .data = std::exchange(room, room + kBundleBytes), .bytes = 0, .region = region_};
    bundle.work.local = {&bundle.segment, 1};
    bundle.tag = kBundleTag;
  }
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
  transfer.way = Way::kAlone;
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

[[gnu::flatten, gnu::noinline]] void SlotChannel::SendAlone(const SlotHeader& header) {
  Transfer& transfer = Begin(header);
  if (kHeaderBytes + header.bytes <= lane_->max_send_bytes()) {
    transfer.segments.front().bytes += header.bytes;
  } else {
    Append(transfer, outbox(header.slot).data(), header.bytes, region_);
  }
  Launch(header);
}

size_t SlotChannel::SendBundle(std::span<const uint16_t> slots) {
  auto* bundle = std::ranges::find(bundles_, false, &Bundle::busy);
  if (slots.size() < 2 || bundle == bundles_.end() || !lane_->clear()) return 0;
  std::byte* const first = bundle->segment.data;
  const size_t room = std::min(kBundleBytes, lane_->max_send_bytes());
  size_t used = DataHeader::kBytes;
  size_t count = 0;
  for (; count < slots.size(); ++count) {
    const SlotHeader& header = transfers_[slots[count]].header;
    if (used + SlotHeader::kBytes + header.bytes > room) break;
    StoreHeader(first + used, header);
    std::memcpy(first + used + SlotHeader::kBytes, outbox(header.slot).data(), header.bytes);
    used += SlotHeader::kBytes + header.bytes;
  }
  if (count < 2) return 0;
  lane_->StoreHeader(first);
  bundle->segment.bytes = used;
  lane_->Enqueue(*bundle);
  lane_->Push();
  bundle->busy = bundle->posted;
  // Each call must be free to be withdrawn while the device refuses it.
  if (!bundle->posted) lane_->Withdraw(*bundle);
  return bundle->posted ? count : 0;
}

// All is sent before anyone is told, because they may send again or end the lane.
void SlotChannel::Uncork() {
  BeforeUncork();
  // Only now, as Withdraw() and DropCorked() take it off the list when they empty it.
  if (!corked()) return;
  core_.corked().Remove(*this);
  uncorking_.swap(corked_slots_);
  for (std::span<const uint16_t> rest = uncorking_; !rest.empty();) {
    const size_t bundled = SendBundle(rest);
    for (const uint16_t slot : rest.first(bundled)) transfers_[slot].way = Way::kBundled;
    if (bundled == 0) {
      transfers_[rest.front()].pending = 0;
      SendAlone(transfers_[rest.front()].header);
    }
    rest = rest.subspan(std::max<size_t>(bundled, 1));
  }
  for (const uint16_t slot : uncorking_) {
    if (transfers_[slot].way != Way::kBundled) continue;
    transfers_[slot].pending = 0;
    OnSent(slot);
  }
  uncorking_.clear();
}

void SlotChannel::DropCorked() {
  ended_ = true;
  if (corked()) core_.corked().Remove(*this);
  corked_slots_.clear();
}

bool SlotChannel::Send(const SlotHeader& header, RegionId region, std::span<const Bytes> pieces,
                       size_t copy_below_bytes) {
  std::byte* staged = outbox(header.slot).data();
  if (kHeaderBytes + header.bytes <= lane_->max_send_bytes()) {
    for (const Bytes& piece : pieces)
      CopyBytes(piece, std::exchange(staged, staged + piece.size()));
    Send(header);
    return false;
  }
  Transfer& transfer = Begin(header);
  bool lent = false;
  std::byte* run = staged;  // Of copies, which are appended as one.
  for (const Bytes& piece : pieces) {
    if (piece.size() < copy_below_bytes || piece.empty()) {
      CopyBytes(piece, std::exchange(staged, staged + piece.size()));
      continue;
    }
    Append(transfer, run, staged - run, region_);
    run = staged;
    // The device only reads the source of a write.
    Append(transfer, const_cast<std::byte*>(piece.data()), piece.size(), region);
    lent = true;
  }
  Append(transfer, run, staged - run, region_);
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

[[gnu::noinline]] void SlotChannel::LaunchWrites(const SlotHeader& header) {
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
  if (transfer.way == Way::kCorked) {
    transfer.pending = 0;
    if (std::erase(corked_slots_, slot) > 0 && !corked()) core_.corked().Remove(*this);
    return;
  }
  for (LaneOp& op : transfer.ops) {
    if (!op.linked()) continue;
    lane_->Withdraw(op);
    --transfer.pending;
  }
}

void SlotChannel::OnCompleted(LaneOp& op) {
  if (op.tag == kBundleTag) {
    static_cast<Bundle&>(op).busy = false;
    return;
  }
  Transfer& transfer = transfers_[op.tag];
  if (--transfer.pending > 0) return;
  if (!std::exchange(transfer.announce_later, false)) {
    OnSent(op.tag);
    return;
  }
  transfer.pending = 1;
  lane_->Submit(std::span(transfer.ops).last(1));
}

[[gnu::noinline]] void SlotChannel::OnMalformed() {
  ++core_.counters().messages_bad;
  lane_->Break({Code::kInterrupted, "the peer sent a malformed message"});
}

[[gnu::always_inline]] inline bool SlotChannel::Check(const SlotHeader& header) {
  if (header.slot >= transfers_.size() || header.bytes > max_in_bytes_ ||
      header.verdict > Verdict::kAbandoned) {
    OnMalformed();
    return false;
  }
  if (Expects(header)) return true;
  ++core_.counters().rpc_stale_sequence;
  return false;
}

void SlotChannel::OnMessage(Bytes message) {
  // Headers with nothing after them announce a payload that was written.
  const bool announces = message.size() == SlotHeader::kBytes;
  std::span<const std::byte> rest = message;
  do {
    if (rest.size() < SlotHeader::kBytes) return OnMalformed();
    const SlotHeader header = LoadHeader(rest.data());
    rest = rest.subspan(SlotHeader::kBytes);
    const size_t carried = announces ? 0 : header.bytes;
    if (carried > rest.size()) return OnMalformed();
    if (Check(header)) {
      std::memcpy(inbox(header.slot).data(), rest.data(), carried);
      OnInbound(header);
    }
    rest = rest.subspan(carried);
  } while (!rest.empty() && !ended_);
}

void SlotChannel::OnWritten(uint32_t tag) {
  if (tag >= transfers_.size()) {
    OnMalformed();
    return;
  }
  const std::byte* headers = inbox(tag).data() - kHeaderBytes;
  if (!lane_->Admits(headers)) return;
  const SlotHeader header = LoadHeader(headers + DataHeader::kBytes);
  if (header.slot != tag) return OnMalformed();
  if (Check(header)) OnInbound(header);
}

}  // namespace fenceline::internal
