#pragma once

#include <memory>
#include <vector>

#include "hw/gpu/gpu.h"
#include "hw/gpu/inner.h"

namespace fenceline::internal {

// Memory that is not the host's, and how each rail gets at it: through a dma-buf, as peer memory,
// or else by staging. The rails near it register it at once, and the others when they first need
// it.
class GpuRegion : public std::enable_shared_from_this<GpuRegion> {
 public:
  GpuRegion(InnerDevice& inner, const MemoryRange& range)
      : inner_(inner), range_(range), rails_(inner->limits().rails()) {}

  // After a failure nothing is left to do.
  void Register(Callback<void(CommandResult)> done);
  void Deregister(Callback<void()> done);

  // Null if CUDA does not know it, and it cannot be staged.
  const std::shared_ptr<const GpuMemory>& memory() const { return memory_; }
  // The inner device's id, if that rail reaches the memory by now. If it may, it starts to.
  RegionId On(uint32_t rail);
  // `then` runs, now or later, once On() is final.
  void WhenSettled(uint32_t rail, Callback<void()> then);
  // After a NIC has written it.
  bool needs_flush() const { return memory_ == nullptr || memory_->gpu->needs_flush(); }
  std::byte* start() const { return range_.bytes.data(); }

 private:
  struct Rail {
    enum class State : uint8_t { kUntried, kTrying, kSettled };
    State state = State::kUntried;
    RegionId region;
    std::vector<Callback<void()>> waiting;
  };

  void OnOpened(const Status& opened, Callback<void(CommandResult)> done);
  void Try(uint32_t rail, MemoryRange range);
  void Settle(uint32_t rail, RegionId region);
  // `step` gets each rail, and what to call when it has finished with it.
  template <typename Step>
  void ForEachRail(RailSet rails, const Step& step, Callback<void()> done);

  InnerDevice& inner_;
  const MemoryRange range_;
  std::shared_ptr<const GpuMemory> memory_;
  const bool for_nic_ = inner_->limits().reaches_gpu_memory;
  Status refusal_;  // The first that a rail gave.
  std::vector<Rail> rails_;
};

}  // namespace fenceline::internal
