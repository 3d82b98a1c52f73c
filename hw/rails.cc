#include "hw/rails.h"

#include <algorithm>
#include <forward_list>
#include <map>

namespace fenceline::internal {
namespace {

Limits Weakest(const std::vector<std::unique_ptr<Device>>& rails) {
  Limits all = rails.front()->limits();
  all.rail_attachments.clear();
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
    all.rotates_keys = all.rotates_keys || one.rotates_keys;
    if (all.warning.empty()) all.warning = one.warning;
    all.reaches_gpu_memory = all.reaches_gpu_memory && one.reaches_gpu_memory;
    all.rail_attachments.push_back(one.rail_attachments.front());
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

  RegionId Register(const MemoryRange& memory) override {
    FL_CHECK(memory.rail.value_or(0) < rails_.size());
    const RegionId id = regions_.Insert({.parts = std::vector<RegionId>(rails_.size())});
    MemoryRange part = memory;
    part.rail.reset();
    for (size_t rail = 0; rail < rails_.size(); ++rail) {
      if (memory.rail.value_or(rail) != rail) continue;
      Region& region = regions_[id];
      region.parts[rail] = rails_[rail]->Register(part);
      wholes_[{rail, region.parts[rail]}] = id;
      ++region.pending;
    }
    return id;
  }

  void Deregister(RegionId region) override { DeregisterParts(regions_[region]); }

  GrantId Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) override {
    const size_t rail = RailOf(link);
    return Outer(rails_[rail]->Grant(Inner(link), regions_[region].parts[rail], bytes, rights),
                 rail);
  }

  void Revoke(GrantId grant, Quiet quiet) override {
    rails_[RailOf(grant)]->Revoke(Inner(grant), quiet);
  }

  LinkId OpenLink(const LinkOptions& options) override {
    return Outer(rails_[options.rail]->OpenLink(options), options.rail);
  }

  Status Connect(LinkId link, std::string_view remote_address) override {
    return rails_[RailOf(link)]->Connect(Inner(link), remote_address);
  }

  bool AdoptSocket(Descriptor& socket, std::string_view token) override {
    return std::ranges::any_of(rails_,
                               [&](auto& rail) { return rail->AdoptSocket(socket, token); });
  }

  void CloseLink(LinkId link, Quiet quiet) override {
    rails_[RailOf(link)]->CloseLink(Inner(link), quiet);
  }

  void HurryClose(LinkId link, Duration limit) override {
    rails_[RailOf(link)]->HurryClose(Inner(link), limit);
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

  Duration IdleTime(LinkId link) override { return rails_[RailOf(link)]->IdleTime(Inner(link)); }

  bool IsPinning() const override {
    return std::ranges::any_of(rails_, [](const auto& rail) { return rail->IsPinning(); });
  }

  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override {
    events_.clear();
    results_.clear();
    for (size_t rail = 0; rail < rails_.size(); ++rail) {
      for (DeviceEvent event : rails_[rail]->Poll(now, sweep)) {
        if (event.kind == Kind::kRegistered || event.kind == Kind::kDeregistered) {
          OnPartEnded(rail, event);
          continue;
        }
        // Only a faulty peer sends more than the weakest rail takes.
        if (event.kind == Kind::kReceived && event.message.size() > limits_.max_send_bytes)
          continue;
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
  using Kind = DeviceEvent::Kind;

  struct Region {
    std::vector<RegionId> parts;  // By rail. The default id where it is not registered.
    size_t pending = 0;           // Commands.
    Status status = {};           // The first failure to register a part.
  };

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

  void DeregisterParts(Region& region) {
    for (size_t rail = 0; rail < rails_.size(); ++rail) {
      if (!region.parts[rail]) continue;
      rails_[rail]->Deregister(region.parts[rail]);
      ++region.pending;
    }
  }

  // The caller may free the memory after a failure, so that is reported once no rail has it.
  void OnPartEnded(size_t rail, const DeviceEvent& event) {
    const RegionId id = wholes_.at({rail, event.region});
    Region& region = regions_[id];
    const bool registers = event.kind == Kind::kRegistered;
    if (registers && region.status.ok()) region.status = event.result->status;
    if (!registers || !event.result->status.ok()) {
      wholes_.erase({rail, event.region});
      region.parts[rail] = {};
    }
    if (--region.pending == 0 && !region.status.ok()) DeregisterParts(region);
    if (region.pending > 0) return;
    if (registers || !region.status.ok()) {
      results_.push_front({.status = region.status});
      events_.push_back({.kind = Kind::kRegistered, .region = id, .result = &results_.front()});
    } else {
      events_.push_back({.kind = Kind::kDeregistered, .region = id});
    }
    if (!registers || !region.status.ok()) regions_.Take(id);
  }

  // The leading work of one rail, in that rail's own names.
  void Translate(std::span<const Work> batch, size_t rail) {
    work_.clear();
    segments_.clear();
    segments_.reserve(batch.size() * limits_.max_segments);
    for (const Work& work : batch) {
      if (RailOf(work.link) != rail) break;
      for (const Segment& segment : work.local) {
        segments_.push_back({segment.data, segment.bytes, regions_[segment.region].parts[rail]});
      }
      work_.push_back(work);
      work_.back().link = Inner(work.link);
      work_.back().local = std::span(segments_).last(work.local.size());
    }
  }

  const Limits limits_;
  const std::vector<std::unique_ptr<Device>> rails_;
  SlotMap<RegionId, Region> regions_;
  std::map<std::pair<size_t, RegionId>, RegionId> wholes_;  // By rail and part.
  std::vector<Work> work_;
  std::vector<Segment> segments_;
  std::vector<DeviceEvent> events_;
  std::forward_list<CommandResult> results_;
};

}  // namespace

std::unique_ptr<Device> JoinRails(std::vector<std::unique_ptr<Device>> rails) {
  FL_CHECK(!rails.empty() && rails.size() <= kMaxRails);
  if (rails.size() == 1) return std::move(rails.front());
  return std::make_unique<Rails>(std::move(rails));
}

}  // namespace fenceline::internal
