#pragma once

#include <array>
#include <map>
#include <memory>

#include "hw/gpu/staging_end.h"

namespace fenceline::internal {

// Serves what the peer of one link does with GPU memory that the device cannot reach. It outlives
// the link while it has grants.
class StagingTarget final : public StagingEnd {
 public:
  StagingTarget(Context context, LinkId link, uint32_t rail, uint32_t token)
      : StagingEnd(std::move(context), link, rail, token) {}

  RemoteKey Grant(std::shared_ptr<const GpuMemory> gpu, std::span<std::byte> bytes, Rights rights);
  // The fence: it allows no new copy, and `done` runs when none is queued. That may be at once.
  void Revoke(uint64_t key, Callback<void()> done);
  void OnMessage(const StagingMessage& message);

 private:
  struct Exposed {
    std::shared_ptr<const GpuMemory> gpu;
    std::span<std::byte> bytes;
    Rights rights = Rights::kRead;
    size_t copies = 0;
    Callback<void()> on_revoked = {};
  };
  struct Slot {
    uint32_t turn = 0;
    bool is_copying = false;
  };

  void OnSlotsMade() override;
  void OnFailed(WorkError error, int vendor_code) override;
  void OnClosing(Quiet quiet) override;

  void Serve(const StagingMessage& request);
  void Answer(const StagingMessage& request, WorkError error);
  void EndCopy(uint64_t key);

  std::map<uint64_t, Exposed> exposed_;  // By key.
  uint32_t last_serial_ = 0;
  GrantId slots_grant_;
  std::array<Slot, kStagingSlots> slots_;
};

}  // namespace fenceline::internal
