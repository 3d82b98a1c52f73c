#pragma once

#include <array>
#include <deque>
#include <vector>

#include "hw/gpu/staging_end.h"
#include "transport/base/list.h"
#include "transport/base/pool.h"

namespace fenceline::internal {

// Carries the reads and writes of one link whose memory, at either end, the device cannot reach.
class StagingInitiator final : public StagingEnd {
 public:
  struct Piece {
    std::shared_ptr<const GpuMemory> gpu;  // Null if it is the host's.
    std::span<std::byte> bytes;
  };

  StagingInitiator(Context context, LinkId link, uint32_t rail, uint32_t token)
      : StagingEnd(std::move(context), link, rail, token) {}

  // Returns false if it has too many. `local` stands for the work's segments.
  bool Accept(const Work& work, std::span<const Piece> local);
  // It fills slots only here, so that operations which are posted one after the other share one.
  void Advance();
  bool can_advance() const;
  void OnMessage(const StagingMessage& message);

 private:
  struct Op : ListNode<Op> {
    uint64_t id = 0;
    Opcode opcode = Opcode::kWrite;
    RemoteKey remote;          // Of the next byte.
    std::vector<Piece> local;  // What is left, last first.
    size_t blocks = 0;         // That are in slots.
  };
  struct Block {
    Op* op = nullptr;
    RemoteKey remote;
  };
  struct Slot {
    Opcode opcode = Opcode::kWrite;
    bool is_staged_at_peer = false;
    std::vector<Block> blocks;
    std::vector<StagedCopy> copies;  // One for each.
    size_t bytes = 0;
    size_t posted = 0;
    uint32_t turn = 0;
    bool awaits_answer = false;
  };

  void OnSlotsMade() override;
  void OnFailed(WorkError error, int vendor_code) override;

  void Fill(size_t index);
  void CopyThen(Towards towards, size_t index, void (StagingInitiator::*next)(size_t));
  void Exchange(size_t index);
  void AskPeer(size_t index);
  void OnExchanged(size_t index);
  void Free(size_t index);
  RemoteKey PeersPayload(size_t index) const;
  void Complete(Op& op, WorkError error, int vendor_code);

  Pool<Op> pool_;
  List<Op> unfinished_;
  std::deque<Op*> uncut_;
  std::array<Slot, kStagingSlots> slots_;
  std::vector<size_t> free_slots_;
  bool has_begun_ = false;
  std::optional<RemoteKey> peers_slots_;
};

}  // namespace fenceline::internal
