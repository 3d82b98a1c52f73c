#include "hw/rails.h"

#include <algorithm>

namespace fenceline::internal {
namespace {

Limits Weakest(const std::vector<std::unique_ptr<Device>>& rails) {
  Limits all = rails.front()->limits();
  all.rail_numa_nodes.clear();
  std::string providers;
  bool alike = true;
  for (const std::unique_ptr<Device>& rail : rails) {
    const Limits& one = rail->limits();
    alike = alike && one.provider == all.provider;
    providers += (providers.empty() ? "" : ", ") + one.provider;
    all.max_send_bytes = std::min(all.max_send_bytes, one.max_send_bytes);
    all.max_transfer_bytes = std::min(all.max_transfer_bytes, one.max_transfer_bytes);
    all.max_segments = std::min(all.max_segments, one.max_segments);
    all.max_grant_bytes = std::min(all.max_grant_bytes, one.max_grant_bytes);
    all.can_write = all.can_write && one.can_write;
    all.can_read = all.can_read && one.can_read;
    all.passive_target = all.passive_target && one.passive_target;
    all.fences_alone = all.fences_alone && one.fences_alone;
    all.rail_numa_nodes.push_back(one.rail_numa_nodes.front());
  }
  // Like rails can meet any number of their kind. Unlike ones need the same list.
  if (!alike) all.provider = providers;
  return all;
}

class Rails final : public Device {
 public:
  explicit Rails(std::vector<std::unique_ptr<Device>> rails)
      : limits_(Weakest(rails)), rails_(std::move(rails)) {}

  const Limits& limits() const override { return limits_; }

  Result<RegionId> Register(const MemoryRange& memory) override {
    std::vector<RegionId> ids;
    for (const std::unique_ptr<Device>& rail : rails_) {
      const Result<RegionId> id = rail->Register(memory);
      if (!id.ok()) {
        DeregisterEach(ids);
        return id;
      }
      ids.push_back(*id);
    }
    return regions_.Insert(std::move(ids));
  }

  void Deregister(RegionId region) override { DeregisterEach(regions_.Take(region)); }

  Result<Granted> Grant(LinkId link, RegionId region, std::span<std::byte> bytes,
                        Rights rights) override {
    const size_t rail = RailOf(link);
    Result<Granted> granted =
        rails_[rail]->Grant(Inner(link), regions_[region][rail], bytes, rights);
    if (granted.ok()) granted->id = Outer(granted->id, rail);
    return granted;
  }

  void Revoke(GrantId grant, Quiet quiet) override {
    rails_[RailOf(grant)]->Revoke(Inner(grant), quiet);
  }

  Result<OpenedLink> OpenLink(const LinkOptions& options) override {
    Result<OpenedLink> link = rails_[options.rail]->OpenLink(options);
    if (link.ok()) link->id = Outer(link->id, options.rail);
    return link;
  }

  Status Connect(LinkId link, std::string_view remote_address) override {
    return rails_[RailOf(link)]->Connect(Inner(link), remote_address);
  }

  void CloseLink(LinkId link, Quiet quiet) override {
    rails_[RailOf(link)]->CloseLink(Inner(link), quiet);
  }

  size_t Post(std::span<const Work> batch) override {
    size_t accepted = 0;
    while (accepted < batch.size()) {
      const size_t rail = RailOf(batch[accepted].link);
      Translate(batch.subspan(accepted), rail);
      const size_t taken = rails_[rail]->Post(work_);
      accepted += taken;
      if (taken < work_.size()) break;
    }
    return accepted;
  }

  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override {
    events_.clear();
    for (size_t rail = 0; rail < rails_.size(); ++rail) {
      for (DeviceEvent event : rails_[rail]->Poll(now, sweep)) {
        // Only a faulty peer sends more than the weakest rail takes.
        if (event.message.size() > limits_.max_send_bytes) continue;
        event.link = Outer(event.link, rail);
        event.grant = Outer(event.grant, rail);
        events_.push_back(event);
      }
    }
    return events_;
  }

  Duration Arm(TimePoint now, Waits& descriptors) override {
    Duration sleep = Duration::max();
    for (const auto& rail : rails_) sleep = std::min(sleep, rail->Arm(now, descriptors));
    return sleep;
  }

 private:
  template <typename Tag>
  static Id<Tag> Outer(Id<Tag> id, size_t rail) {
    return {static_cast<uint32_t>(id.index * kMaxRails + rail), id.version};
  }
  template <typename Tag>
  static Id<Tag> Inner(Id<Tag> id) {
    return {static_cast<uint32_t>(id.index / kMaxRails), id.version};
  }
  template <typename Tag>
  static size_t RailOf(Id<Tag> id) {
    return id.index % kMaxRails;
  }

  void DeregisterEach(const std::vector<RegionId>& ids) {
    for (size_t rail = 0; rail < ids.size(); ++rail) rails_[rail]->Deregister(ids[rail]);
  }

  // The leading work of one rail, in that rail's own names.
  void Translate(std::span<const Work> batch, size_t rail) {
    work_.clear();
    segments_.clear();
    segments_.reserve(batch.size() * limits_.max_segments);
    for (const Work& work : batch) {
      if (RailOf(work.link) != rail) break;
      for (const Segment& segment : work.local) {
        segments_.push_back({segment.data, segment.bytes, regions_[segment.region][rail]});
      }
      work_.push_back(work);
      work_.back().link = Inner(work.link);
      work_.back().local = std::span(segments_).last(work.local.size());
    }
  }

  const Limits limits_;
  const std::vector<std::unique_ptr<Device>> rails_;
  SlotMap<RegionId, std::vector<RegionId>> regions_;
  std::vector<Work> work_;
  std::vector<Segment> segments_;
  std::vector<DeviceEvent> events_;
};

}  // namespace

std::unique_ptr<Device> JoinRails(std::vector<std::unique_ptr<Device>> rails) {
  FL_CHECK(!rails.empty() && rails.size() <= kMaxRails);
  if (rails.size() == 1) return std::move(rails.front());
  return std::make_unique<Rails>(std::move(rails));
}

}  // namespace fenceline::internal
