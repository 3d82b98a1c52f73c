#include "transport/rpc/slot_channel.h"

#include <algorithm>

namespace fenceline::internal {
namespace {

static_assert(kSlotPrefixBytes <= kCacheLineBytes);
static_assert(rpc::kMaxSlotsPerLane <= 1U << kImmediateTagBits);

constexpr uint32_t kBundleTag = UINT32_MAX;

size_t Stride(size_t payload_bytes) {
  return kCacheLineBytes + RoundUp(std::max(payload_bytes, CallOrigin::kBytes), kCacheLineBytes);
}

size_t ResponseRoom(const SlotTerms& terms) {
  return std::max<size_t>(terms.response_bytes, kMaxErrorBytes);
}

// Neighbours are joined.
void Append(std::vector<Segment>& segments, const Segment& next) {
  Segment& last = segments.back();
  if (last.region == next.region && last.data + last.bytes == next.data) {
    last.bytes += next.bytes;
  } else if (next.bytes > 0) {
    segments.push_back(next);
  }
}

}  // namespace

size_t SlotChannel::MemoryFor(const SlotTerms& terms) {
  return terms.slots * (Stride(terms.request_bytes) + Stride(ResponseRoom(terms))) +
         kBundles * kBundleBytes;
}

Status SlotChannel::Allocate(const SlotTerms& terms, Side side, std::vector<Slot*> slots) {
  const Result<Region*> memory = lane().Allocate(MemoryFor(terms));
  if (!memory.ok()) return memory.status();
  memory_ = **memory;
  slots_ = std::move(slots);
  slot_count_ = terms.slots;
  max_in_bytes_ = side == Side::kServer ? terms.request_bytes : ResponseRoom(terms);
  const size_t in_stride = Stride(max_in_bytes_);
  const size_t out_stride =
      Stride(side == Side::kServer ? ResponseRoom(terms) : terms.request_bytes);
  inboxes_ = memory_->bytes().first(terms.slots * in_stride);
  std::byte* next = inboxes_.data() + inboxes_.size();
  for (uint32_t index = 0; index < terms.slots; ++index) {
    Slot& slot = *slots_[index];
    slot.index_ = static_cast<uint16_t>(index);
    slot.inbox_ = &inboxes_[index * in_stride] + kCacheLineBytes;
    slot.outbox_ = std::exchange(next, next + out_stride) + kCacheLineBytes;
    slot.message_ = memory_->Part({slot.outbox_ - kSlotPrefixBytes, kSlotPrefixBytes});
    slot.send_.work.local = {&slot.message_, 1};
    slot.send_.tag = slot.write_.tag = index;
  }
  for (Bundle& bundle : bundles_) {
    bundle.segment = memory_->Part({std::exchange(next, next + kBundleBytes), kBundleBytes});
    bundle.work.local = {&bundle.segment, 1};
    bundle.tag = kBundleTag;
  }
  lane().GrantAccess(*memory_, inboxes_, Rights::kWrite);
  return {};
}

RemoteKey SlotChannel::OwnKey() const {
  return lane().KeyTo(*memory_, inboxes_, Rights::kWrite).value();
}

void SlotChannel::Send(Slot& slot, Lease& lease, std::span<const Bytes> pieces,
                       size_t copy_below_bytes) {
  if (slot.message_.bytes <= lane().max_send_bytes()) copy_below_bytes = SIZE_MAX;
  slot.segments_.assign(1, memory_->Part({slot.message_.data, kSlotPrefixBytes}));
  std::byte* staged = slot.outbox_;
  bool lends = false;
  for (const Bytes& piece : pieces) {
    if (piece.size() < copy_below_bytes || piece.empty()) {
      CopyBytes(piece, staged);
      Append(slot.segments_,
             memory_->Part({std::exchange(staged, staged + piece.size()), piece.size()}));
    } else {
      Append(slot.segments_, lease.region().Part(piece));
      lends = true;
    }
  }
  if (lends) slot.lent_sequence_ = slot.header().sequence;
  lends ? Write(slot, &lease) : Send(slot);
}

std::vector<std::byte> SlotChannel::CopyOfPayload(const Slot& slot) {
  std::vector<std::byte> payload;
  size_t skipped = kSlotPrefixBytes;
  for (const Segment& segment : slot.segments_) {
    payload.insert(payload.end(), segment.data + std::exchange(skipped, 0),
                   segment.data + segment.bytes);
  }
  return payload;
}

bool SlotChannel::TrySend(const SlotHeader& header) {
  auto* bundle = std::ranges::find(bundles_, false, &Bundle::busy);
  if (bundle == bundles_.end() || !lane().posts_at_once()) return false;
  lane().StoreHeader(bundle->segment.data);
  header.StoreAt(bundle->segment.data + DataHeader::kBytes);
  bundle->segment.bytes = kSlotPrefixBytes + header.bytes;
  lane().Submit(*bundle);
  return bundle->busy = !lane().Withdraw(*bundle);
}

[[gnu::noinline]] void SlotChannel::ReceiveUnusual(const std::byte* header) {
  if (header == nullptr) return OnMalformed();
  const SlotHeader read = SlotHeader::LoadFrom(header);
  if (read.slot >= slot_count_ || read.verdict <= Verdict::kAbandoned ||
      !OnHandover(read, {header + SlotHeader::kBytes, read.bytes})) {
    OnMalformed();
  }
}

[[gnu::noinline]] void SlotChannel::WriteOutbox(Slot& slot) {
  slot.segments_.assign(1, slot.message_);
  Write(slot, nullptr);
}

// Immediate data covers only its own write. So one that the lane must split is announced by a
// message with the headers alone, after all of it has completed.
[[gnu::noinline]] void SlotChannel::Write(Slot& slot, Lease* lease) {
  lane().StoreHeader(slot.message_.data);
  slot.message_.bytes = kSlotPrefixBytes;
  // The peer's inboxes have the layout of our outboxes.
  const size_t offset = slot.message_.data - (inboxes_.data() + inboxes_.size());
  const bool is_single = !lane().NeedsSplitting(slot.segments_);
  slot.write_.work = {.opcode = Opcode::kWrite,
                      .has_immediate = is_single,
                      .immediate = lane().Immediate(slot.index_),
                      .link = {},
                      .local = slot.segments_,
                      .remote = {.address = peer_key_.address + offset, .key = peer_key_.key}};
  slot.way_ = Slot::Way::kPosted;
  slot.announcer_ = is_single ? &slot.write_ : nullptr;
  lane().Enqueue(slot.write_, lease);
  lane().Push();
}

size_t SlotChannel::SendBundle(std::span<Slot* const> slots) {
  auto* bundle = std::ranges::find(bundles_, false, &Bundle::busy);
  if (slots.size() < 2 || bundle == bundles_.end() || !lane().posts_at_once()) return 0;
  std::byte* const first = bundle->segment.data;
  const size_t room = std::min(kBundleBytes, lane().max_send_bytes());
  size_t used = DataHeader::kBytes;
  size_t count = 0;
  for (const Slot* slot : slots) {
    const size_t bytes = slot->message_.bytes - DataHeader::kBytes;
    if (used + bytes > room) break;
    CopyShort({slot->message_.data + DataHeader::kBytes, bytes}, first + used);
    used += bytes;
    ++count;
  }
  if (count < 2) return 0;
  lane().StoreHeader(first);
  bundle->segment.bytes = used;
  lane().Submit(*bundle);
  // Each call must be free to be withdrawn while the device refuses it.
  bundle->busy = !lane().Withdraw(*bundle);
  return bundle->busy ? count : 0;
}

// All is sent before OnSent(), which may send again.
void SlotChannel::Uncork() {
  BeforeUncork();
  // Only now, as Withdraw() takes it off the list when it empties it.
  if (!corked()) return;
  core().corked().Remove(*this);
  uncorking_.swap(corked_);
  for (std::span<Slot* const> rest = uncorking_; !rest.empty();) {
    const size_t bundled = SendBundle(rest);
    if (bundled == 0) SendAlone(*rest.front());
    rest = rest.subspan(std::max<size_t>(bundled, 1));
  }
  for (Slot* slot : uncorking_) {
    if (slot->way_ != Slot::Way::kCorked) continue;
    slot->announced_ = true;
    EndSending(*slot);
  }
  uncorking_.clear();
}

void SlotChannel::DropCorked() {
  if (corked()) core().corked().Remove(*this);
  corked_.clear();
}

void SlotChannel::Withdraw(Slot& slot) {
  bool is_idle = true;
  if (slot.way_ == Slot::Way::kCorked) {
    if (std::erase(corked_, &slot) > 0 && corked_.empty()) core().corked().Remove(*this);
  } else {
    is_idle = lane().Withdraw(slot.announcer_ == &slot.send_ ? slot.send_ : slot.write_);
  }
  slot.way_ = is_idle ? Slot::Way::kNone : Slot::Way::kWithdrawn;
}

void SlotChannel::OnCompleted(LaneOp& op) {
  if (op.tag == kBundleTag) {
    static_cast<Bundle&>(op).busy = false;
    return;
  }
  Slot& slot = *slots_[op.tag];
  slot.announced_ = slot.announcer_ != nullptr;
  if (!slot.announced_ && slot.way_ == Slot::Way::kPosted) {
    slot.announcer_ = &slot.send_;
    return lane().Submit(slot.send_);
  }
  EndSending(slot);
}

void SlotChannel::EndSending(Slot& slot) {
  slot.way_ = Slot::Way::kNone;
  if (!slot.awaited_) return;
  slot.awaited_ = false;
  OnSent(slot);
}

}  // namespace fenceline::internal
