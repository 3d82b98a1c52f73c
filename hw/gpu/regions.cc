#include "hw/gpu/regions.h"

#include <algorithm>

#include "transport/base/errors.h"

namespace fenceline::internal {

template <typename Step>
void GpuRegion::ForEachRail(RailSet rails, const Step& step, Callback<void()> done) {
  const auto state = std::make_shared<std::pair<size_t, Callback<void()>>>(1, std::move(done));
  const auto finish = [state, self = shared_from_this()] {
    if (--state->first == 0) state->second();
  };
  for (uint32_t rail = 0; rail < rails_.size(); ++rail) {
    if ((rails >> rail & 1) == 0) continue;
    ++state->first;
    step(rail, finish);
  }
  finish();
}

void GpuRegion::Register(Callback<void(CommandResult)> done) {
  if (range_.gpu < 0) return OnOpened({}, std::move(done));
  if (const Status status = inner_.StartThreads(); !status.ok()) return done({.status = status});
  inner_.RunAside(
      kCommandJob,
      [this] {
        Result<std::shared_ptr<const GpuMemory>> memory = GpuMemory::Open(range_, for_nic_);
        if (memory.ok()) memory_ = *memory;
        return memory.status();
      },
      [this, self = shared_from_this(), done = std::move(done)](const Status& opened) mutable {
        OnOpened(opened, std::move(done));
      });
}

// Without CUDA's word on it, the memory is the device's to take or to refuse.
void GpuRegion::OnOpened(const Status& opened, Callback<void(CommandResult)> done) {
  if (!opened.ok() && !for_nic_) return done({.status = opened});
  const RailSet first = range_.rail                                    ? RailSet{1} << *range_.rail
                        : memory_ != nullptr && range_.near_rails != 0 ? range_.near_rails
                                                                       : ~RailSet{0};
  const auto is_staged = [](const Rail& rail) {
    return rail.state == Rail::State::kSettled && !rail.region;
  };
  ForEachRail(
      first, [this](uint32_t rail, const auto& finish) { WhenSettled(rail, finish); },
      [this, is_staged, done = std::move(done)]() mutable {
        if (refusal_.ok() || std::ranges::none_of(rails_, is_staged)) return done({});
        if (memory_ == nullptr) {
          return Deregister([this, done = std::move(done)]() mutable { done({refusal_}); });
        }
        const Status& unexported = memory_->export_failure;
        done({.status = {},
              .warning = fmt::format(
                  "GPU memory is staged through the host, which is slower: {}{}{}",
                  unexported.message(), unexported.ok() ? "" : ", and ", refusal_.message())});
      });
}

RegionId GpuRegion::On(uint32_t rail) {
  if (rails_[rail].state == Rail::State::kUntried) {
    rails_[rail].state = Rail::State::kTrying;
    if (memory_ == nullptr || for_nic_) {
      Try(rail, memory_ != nullptr ? memory_->range : range_);
    } else {
      Settle(rail, {});
    }
  }
  return rails_[rail].region;
}

void GpuRegion::WhenSettled(uint32_t rail, Callback<void()> then) {
  On(rail);
  if (rails_[rail].state == Rail::State::kSettled) return then();
  rails_[rail].waiting.push_back(std::move(then));
}

void GpuRegion::Try(uint32_t rail, MemoryRange range) {
  range.rail = rail;
  inner_.Register(range, [this, self = shared_from_this(), rail,
                          is_ours = range.dmabuf != range_.dmabuf](const Result<RegionId>& region) {
    if (refusal_.ok()) refusal_ = region.status();
    if (!region.ok() && is_ours) return Try(rail, range_);
    Settle(rail, region.ok() ? *region : RegionId());
  });
}

void GpuRegion::Settle(uint32_t rail, RegionId region) {
  rails_[rail].state = Rail::State::kSettled;
  rails_[rail].region = region;
  for (Callback<void()>& then : std::exchange(rails_[rail].waiting, {})) then();
}

void GpuRegion::Deregister(Callback<void()> done) {
  const auto step = [this](uint32_t rail, const auto& finish) {
    if (rails_[rail].state == Rail::State::kUntried) return finish();
    WhenSettled(rail, [this, rail, finish] {
      rails_[rail].region ? inner_.Deregister(rails_[rail].region, finish) : finish();
    });
  };
  ForEachRail(~RailSet{0}, step, std::move(done));
}

}  // namespace fenceline::internal
