#include "hw/gpu/staging_initiator.h"

#include <algorithm>
#include <cstring>

namespace fenceline::internal {
namespace {

constexpr size_t kStagedQueueDepth = 4096;

}  // namespace

bool StagingInitiator::Accept(const Work& work, std::span<const Piece> local) {
  if (unfinished_.size() == kStagedQueueDepth) return false;
  Op& op = pool_.Take();
  op.id = work.id;
  op.opcode = work.opcode;
  op.remote = work.remote;
  op.local.assign(local.rbegin(), local.rend());
  if (op.local.empty()) op.local.emplace_back();
  op.blocks = 0;
  unfinished_.PushBack(op);
  if (has_failed()) {
    Complete(op, WorkError::kFlushed, 0);
    return true;
  }
  uncut_.push_back(&op);
  if (!std::exchange(has_begun_, true)) MakeSlots();
  return true;
}

void StagingInitiator::OnSlotsMade() {
  for (size_t index = kStagingSlots; index > 0; --index) free_slots_.push_back(index - 1);
}

bool StagingInitiator::can_advance() const {
  return !uncut_.empty() && !free_slots_.empty() &&
         (peers_slots_ || peers_token_ == 0 || !IsStaged(uncut_.front()->remote));
}

void StagingInitiator::Advance() {
  while (can_advance()) {
    if (const RemoteKey& remote = uncut_.front()->remote; IsStaged(remote) && !peers_slots_) {
      peers_token_ = TokenIn(remote.key);
      if (peers_token_ == 0) return Fail(WorkError::kRemoteAccess);
      return Send({.kind = StagingMessage::Kind::kOpen});
    }
    const size_t index = free_slots_.back();
    free_slots_.pop_back();
    Fill(index);
    slots_[index].opcode == Opcode::kWrite
        ? CopyThen(Towards::kHost, index, &StagingInitiator::Exchange)
        : Exchange(index);
  }
}

void StagingInitiator::Fill(size_t index) {
  Slot& slot = slots_[index];
  slot.opcode = uncut_.front()->opcode;
  slot.is_staged_at_peer = IsStaged(uncut_.front()->remote);
  slot.bytes = 0;
  slot.blocks.clear();
  slot.copies.clear();
  while (!uncut_.empty() && slot.blocks.size() < kSlotBlocks && slot.bytes < kSlotPayloadBytes) {
    Op& op = *uncut_.front();
    if (op.opcode != slot.opcode || IsStaged(op.remote) != slot.is_staged_at_peer) break;
    Piece& piece = op.local.back();
    const size_t bytes = std::min(piece.bytes.size(), kSlotPayloadBytes - slot.bytes);
    slot.blocks.push_back({.op = &op, .remote = op.remote});
    slot.copies.push_back({.gpu = piece.gpu,
                           .user = piece.bytes.data(),
                           .slot = Payload(index) + slot.bytes,
                           .bytes = bytes});
    slot.bytes += bytes;
    ++op.blocks;
    op.remote.address += bytes;
    piece.bytes = piece.bytes.subspan(bytes);
    if (piece.bytes.empty()) op.local.pop_back();
    if (op.local.empty()) uncut_.pop_front();
  }
}

void StagingInitiator::CopyThen(Towards towards, size_t index,
                                void (StagingInitiator::*next)(size_t)) {
  Copy(towards, slots_[index].copies, [this, index, next](const Status& status) {
    if (!status.ok()) Fail(WorkError::kLocalProtection, status.vendor_code());
    if (!has_failed()) (this->*next)(index);
  });
}

void StagingInitiator::Exchange(size_t index) {
  Slot& slot = slots_[index];
  if (slot.is_staged_at_peer) return AskPeer(index);
  slot.posted = slot.blocks.size();
  for (size_t block = 0; block < slot.blocks.size(); ++block) {
    const StagedCopy& copy = slot.copies[block];
    Post(slot.opcode, Part(copy.slot, copy.bytes), slot.blocks[block].remote, [this, index] {
      if (--slots_[index].posted == 0) OnExchanged(index);
    });
  }
}

RemoteKey StagingInitiator::PeersPayload(size_t index) const {
  FL_CHECK(peers_slots_.has_value());
  return {.address = peers_slots_->address + (Payload(index) - slots().data),
          .key = peers_slots_->key};
}

// The message follows the write's completion, and its arrival makes the bytes visible.
void StagingInitiator::AskPeer(size_t index) {
  const Slot& slot = slots_[index];
  const size_t table_bytes = slot.blocks.size() * sizeof(StagedBlock);
  std::byte* const table = Payload(index) - table_bytes;
  for (size_t block = 0; block < slot.blocks.size(); ++block) {
    const RemoteKey& remote = slot.blocks[block].remote;
    const StagedBlock entry{.key = remote.key,
                            .offset = remote.address - kStagedAddress,
                            .bytes = slot.copies[block].bytes};
    std::memcpy(table + block * sizeof entry, &entry, sizeof entry);
  }
  const bool writes = slot.opcode == Opcode::kWrite;
  RemoteKey to = PeersPayload(index);
  to.address -= table_bytes;
  Post(Opcode::kWrite, Part(table, table_bytes + (writes ? slot.bytes : 0)), to,
       [this, index, writes] {
         Slot& written = slots_[index];
         written.awaits_answer = true;
         Send({.kind = writes ? StagingMessage::Kind::kWrite : StagingMessage::Kind::kRead,
               .slot = static_cast<uint8_t>(index),
               .turn = ++written.turn,
               .blocks = static_cast<uint32_t>(written.blocks.size())});
       });
}

void StagingInitiator::OnMessage(const StagingMessage& message) {
  if (has_failed() || peers_token_ == 0 || message.from != peers_token_) return;
  if (message.kind == StagingMessage::Kind::kOpened) {
    if (!peers_slots_) peers_slots_ = message.key;
    return;
  }
  const size_t index = message.slot;
  Slot& slot = slots_[index];
  if (message.turn != slot.turn || !std::exchange(slot.awaits_answer, false)) return;
  if (message.error != WorkError::kNone) return Fail(message.error);
  if (slot.opcode == Opcode::kWrite) return OnExchanged(index);
  Post(Opcode::kRead, Part(Payload(index), slot.bytes), PeersPayload(index),
       [this, index] { OnExchanged(index); });
}

void StagingInitiator::OnExchanged(size_t index) {
  slots_[index].opcode == Opcode::kRead ? CopyThen(Towards::kGpu, index, &StagingInitiator::Free)
                                        : Free(index);
}

void StagingInitiator::Free(size_t index) {
  for (const Block& block : slots_[index].blocks) {
    if (--block.op->blocks == 0 && block.op->local.empty())
      Complete(*block.op, WorkError::kNone, 0);
  }
  slots_[index].copies.clear();
  free_slots_.push_back(index);
}

void StagingInitiator::Complete(Op& op, WorkError error, int vendor_code) {
  context_.events.push_back({.kind = DeviceEvent::Kind::kCompleted,
                             .error = error,
                             .vendor_code = vendor_code,
                             .link = link_,
                             .id = op.id});
  op.local.clear();
  unfinished_.Remove(op);
  pool_.Give(op);
}

// Their copies may still be queued. The contract keeps their buffers lent until the link has
// closed, and that waits for Finish().
void StagingInitiator::OnFailed(WorkError error, int vendor_code) {
  uncut_.clear();
  while (Op* op = unfinished_.front()) {
    Complete(*op, std::exchange(error, WorkError::kFlushed), std::exchange(vendor_code, 0));
  }
}

}  // namespace fenceline::internal
