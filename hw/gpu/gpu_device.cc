#include "hw/gpu/gpu_device.h"

#include <algorithm>
#include <forward_list>
#include <map>
#include <unordered_map>

#include "hw/adapter.h"
#include "hw/gpu/flusher.h"
#include "hw/gpu/regions.h"
#include "hw/gpu/staging_initiator.h"
#include "hw/gpu/staging_target.h"
#include "transport/base/random.h"

namespace fenceline::internal {
namespace {

// The ids of GPU regions and their grants are ours. All others are the inner device's own, so
// their work passes through as it is.
constexpr uint32_t kOurs = uint32_t{1} << 31;

template <typename Tag>
bool IsOurs(Id<Tag> id) {
  return (id.index & kOurs) != 0;
}

template <typename Tag>
Id<Tag> Toggled(Id<Tag> id) {
  return {id.index ^ kOurs, id.version};
}

class GpuDevice final : public Device {
 public:
  explicit GpuDevice(std::unique_ptr<Device> device) : inner_(std::move(device)) {}

  const Limits& limits() const override { return inner_->limits(); }

  RegionId Register(const MemoryRange& memory) override {
    if (memory.is_host()) return inner_->Register(memory);
    is_active_ = true;
    const auto region = std::make_shared<GpuRegion>(inner_, memory);
    const RegionId id = Toggled(regions_.Insert(region));
    region->Register([this, id](CommandResult result) {
      if (!result.status.ok()) regions_.Take(Toggled(id));
      if (!result.warning.empty() && std::exchange(has_warned_, true)) result.warning.clear();
      Report({.kind = Kind::kRegistered, .region = id}, std::move(result));
    });
    return id;
  }

  void Deregister(RegionId id) override {
    if (!IsOurs(id)) return inner_->Deregister(id);
    flusher_.Forget(id, [this, id] {
      RegionAt(id).Deregister([this, id] {
        regions_.Take(Toggled(id));
        events_.push_back({.kind = Kind::kDeregistered, .region = id});
      });
    });
  }

  GrantId Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) override {
    if (!IsOurs(region)) return inner_->Grant(link, region, bytes, rights);
    const GrantId id = Toggled(grants_.Insert({}));
    RegionAt(region).WhenSettled(links_.at(link.index).rail, [=, this] {
      GrantOnSettledRail(id, link, region, bytes, rights);
    });
    return id;
  }

  void Revoke(GrantId id, Quiet quiet) override {
    if (!IsOurs(id)) return inner_->Revoke(id, quiet);
    const GrantRecord grant = grants_[Toggled(id)];
    const auto report = [this, id] {
      by_inner_.erase(grants_.Take(Toggled(id)).inner);
      events_.push_back({.kind = Kind::kRevoked, .grant = id});
    };
    grant.target != nullptr ? grant.target->Revoke(grant.key, report)
                            : inner_.Revoke(grant.inner, quiet, report);
  }

  LinkId OpenLink(const LinkOptions& options) override {
    const LinkId id = inner_->OpenLink(options);
    links_[id.index] = {.id = id,
                        .rail = options.rail,
                        .local_host = std::string(options.local_host),
                        .is_public = options.public_key.has_value()};
    return id;
  }

  Status Connect(LinkId link, std::string_view remote_address) override {
    return inner_->Connect(link, remote_address);
  }

  bool AdoptSocket(Descriptor& socket, std::string_view token) override {
    return inner_->AdoptSocket(socket, token);
  }

  void CloseLink(LinkId id, Quiet quiet) override {
    links_.at(id.index).is_closing = true;
    if (const auto found = staged_.find(id); found != staged_.end()) {
      found->second.is_down = true;
      found->second.initiator->Close(quiet);
      found->second.target->Close(quiet);
      inner_.Withdraw(id);
    }
    inner_->CloseLink(id, quiet);
  }

  void HurryClose(LinkId link, Duration limit) override { inner_->HurryClose(link, limit); }

  size_t Post(std::span<const Work> batch) override {
    const auto is_remote_staged = [](const Work& work) { return IsStaged(work.remote); };
    if (is_active_ || std::ranges::any_of(batch, is_remote_staged)) [[unlikely]]
      return PostEach(batch);
    return inner_->Post(batch);
  }

  Duration IdleTime(LinkId link) override { return inner_->IdleTime(link); }

  bool IsPinning() const override { return inner_->IsPinning(); }

  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override {
    if (is_active_) [[unlikely]]
      return PollWhileActive(now, sweep);
    return inner_->Poll(now, sweep);
  }

  Duration Arm(TimePoint now, Waits& descriptors) override {
    const auto can_advance = [](auto& entry) { return entry.second.initiator->can_advance(); };
    if (!events_.empty() || std::ranges::any_of(staged_, can_advance)) return {};
    return is_active_ ? std::min(inner_.Arm(now, descriptors), flusher_.Arm(now))
                      : inner_->Arm(now, descriptors);
  }

 private:
  using Kind = DeviceEvent::Kind;

  struct Link {
    LinkId id;
    uint32_t rail = 0;
    std::string local_host;
    bool is_public = false;
    bool is_closing = false;
  };
  struct StagedLink {
    uint32_t token = 0;
    std::shared_ptr<StagingInitiator> initiator;
    std::shared_ptr<StagingTarget> target;
    bool is_down = false;    // The caller knows.
    bool is_closed = false;  // The inner link is.
  };
  struct GrantRecord {
    GrantId inner;
    std::shared_ptr<StagingTarget> target;  // In place of that.
    uint64_t key = 0;
  };

  GpuRegion& RegionAt(RegionId id) { return *regions_[Toggled(id)]; }

  void Report(DeviceEvent event, CommandResult result) {
    event.result = &results_.emplace_front(std::move(result));
    events_.push_back(event);
  }

  StagedLink& Stage(LinkId id) {
    const auto [entry, is_new] = staged_.try_emplace(id);
    StagedLink& link = entry->second;
    if (!is_new) return link;
    do {
      link.token = static_cast<uint32_t>(SystemRandom());
    } while (link.token == 0 || !by_token_.emplace(link.token, &link).second);
    const uint32_t rail = links_.at(id.index).rail;
    link.initiator = std::make_shared<StagingInitiator>(context_, id, rail, link.token);
    link.target = std::make_shared<StagingTarget>(context_, id, rail, link.token);
    return link;
  }

  void GrantOnSettledRail(GrantId id, LinkId link_id, RegionId region_id,
                          std::span<std::byte> bytes, Rights rights) {
    const auto end = [this, id](GrantRecord grant, const CommandResult& result) {
      if (result.status.ok() && grant.inner) by_inner_[grant.inner] = id;
      result.status.ok() ? void(grants_[Toggled(id)] = std::move(grant))
                         : void(grants_.Take(Toggled(id)));
      Report({.kind = Kind::kGranted, .grant = id}, result);
    };
    const Link& link = links_.at(link_id.index);
    if (link.id != link_id || link.is_closing) return end({}, {.status = LinkIsDown()});
    GpuRegion& region = RegionAt(region_id);
    if (const RegionId direct = region.On(link.rail)) {
      if (Allows(rights, Rights::kWrite) && region.needs_flush()) WatchWrites(region_id, link);
      return inner_.Grant(
          link_id, direct, bytes, rights,
          [end](GrantId inner, const CommandResult& result) { end({.inner = inner}, result); });
    }
    if (link.is_public || region.memory() == nullptr) {
      return end({}, {.status = {Code::kUnsupported,
                                 "the NIC cannot reach that GPU memory, and this key cannot be "
                                 "staged; use a driver with dma-buf, or load nvidia-peermem"}});
    }
    const std::shared_ptr<StagingTarget>& target = Stage(link_id).target;
    const RemoteKey key = target->Grant(region.memory(), bytes, rights);
    end({.target = target, .key = key.key}, {.status = {}, .key = key});
  }

  bool IsStagedAtPeer(const Work& work) const {
    return work.opcode != Opcode::kSend && IsStaged(work.remote) &&
           !links_.at(work.link.index).is_public;
  }

  // Appends the work in the inner device's names, if that can carry it.
  bool Translate(const Work& work) {
    if (IsStagedAtPeer(work)) return false;
    const size_t first = segments_.size();
    for (Segment segment : work.local) {
      if (IsOurs(segment.region)) {
        segment.region = RegionAt(segment.region).On(links_.at(work.link.index).rail);
        if (!segment.region) return false;
      }
      segments_.push_back(segment);
    }
    work_.push_back(work);
    work_.back().local = std::span(segments_).subspan(first);
    return true;
  }

  bool PostStaged(const Work& work) {
    pieces_.clear();
    bool can_be_staged = work.opcode != Opcode::kSend && !work.has_immediate;
    for (const Segment& segment : work.local) {
      pieces_.push_back({.gpu = nullptr, .bytes = {segment.data, segment.bytes}});
      if (!IsOurs(segment.region)) continue;
      pieces_.back().gpu = RegionAt(segment.region).memory();
      can_be_staged = can_be_staged && pieces_.back().gpu != nullptr;
    }
    if (can_be_staged) return Stage(work.link).initiator->Accept(work, pieces_);
    events_.push_back({.kind = Kind::kCompleted,
                       .error = WorkError::kLocalProtection,
                       .link = work.link,
                       .id = work.id});
    return true;
  }

  [[gnu::noinline]] size_t PostEach(std::span<const Work> batch) {
    is_active_ = true;
    segments_.reserve(batch.size() * limits().max_segments);
    size_t accepted = 0;
    while (accepted < batch.size()) {
      work_.clear();
      segments_.clear();
      while (accepted + work_.size() < batch.size() && Translate(batch[accepted + work_.size()])) {
      }
      if (work_.empty()) {
        if (!PostStaged(batch[accepted])) break;
        ++accepted;
        continue;
      }
      const size_t taken = inner_->Post(work_);
      WatchReads(batch.subspan(accepted, taken));
      accepted += taken;
      was_refused_ = was_refused_ || taken < work_.size();
      if (taken < work_.size()) break;
    }
    pieces_.clear();
    return accepted;
  }

  // The link's NIC is about to write to the region.
  void WatchWrites(RegionId id, const Link& link) {
    GpuRegion& region = RegionAt(id);
    flusher_.Watch(id, region.memory() != nullptr ? region.memory()->gpu : nullptr, link.rail,
                   {region.start(), 1, region.On(link.rail)}, link.local_host);
  }

  void WatchReads(std::span<const Work> posted) {
    for (const Work& work : posted) {
      for (const Segment& segment : work.local) {
        if (work.opcode != Opcode::kRead || !IsOurs(segment.region) ||
            !RegionAt(segment.region).needs_flush()) {
          continue;
        }
        WatchWrites(segment.region, links_.at(work.link.index));
        flusher_.WatchRead(work.id);
      }
    }
  }

  // Returns whether the event is ours to keep, or to pass on later.
  bool Intercept(const DeviceEvent& event) {
    if (event.kind == Kind::kReceived) {
      const std::optional<StagingMessage> message = StagingMessage::Parse(event.message);
      const auto found = message ? by_token_.find(message->to) : by_token_.end();
      if (message && found != by_token_.end()) Deliver(*found->second, *message);
      return message.has_value();
    }
    if (event.kind == Kind::kKeyExpiring && by_inner_.contains(event.grant)) {
      events_.push_back({.kind = event.kind, .grant = by_inner_[event.grant]});
      return true;
    }
    if (flusher_.Consume(event)) return true;
    if (event.kind != Kind::kLinkDown && event.kind != Kind::kLinkClosed) {
      return inner_.Consume(event);
    }
    const auto found = staged_.find(event.link);
    if (found == staged_.end()) return false;
    if (event.kind == Kind::kLinkDown) return std::exchange(found->second.is_down, true);
    found->second.is_closed = true;
    return true;
  }

  static void Deliver(StagedLink& link, const StagingMessage& message) {
    switch (message.kind) {
      case StagingMessage::Kind::kOpen:
      case StagingMessage::Kind::kWrite:
      case StagingMessage::Kind::kRead: return link.target->OnMessage(message);
      case StagingMessage::Kind::kOpened:
      case StagingMessage::Kind::kDone: return link.initiator->OnMessage(message);
    }
  }

  void ReportDown(LinkId id, WorkError error, int vendor_code) {
    if (std::exchange(staged_.at(id).is_down, true)) return;
    events_.push_back(
        {.kind = Kind::kLinkDown, .error = error, .vendor_code = vendor_code, .link = id});
  }

  void AdvanceLinks() {
    for (auto entry = staged_.begin(); entry != staged_.end();) {
      const StagedLink& link = entry->second;
      link.initiator->Advance();
      if (!link.is_closed || !link.initiator->Finish() || !link.target->Finish()) {
        ++entry;
        continue;
      }
      events_.push_back({.kind = Kind::kLinkClosed, .link = entry->first});
      by_token_.erase(link.token);
      entry = staged_.erase(entry);
    }
  }

  [[gnu::noinline]] std::span<const DeviceEvent> PollWhileActive(TimePoint now, bool sweep) {
    bool has_moved = false;
    for (const DeviceEvent& event : inner_->Poll(now, sweep)) {
      Intercept(event) ? void(has_moved = true) : events_.push_back(event);
    }
    has_moved = inner_.EndJobs(now) || has_moved;
    AdvanceLinks();
    delivered_.clear();
    delivered_.swap(events_);
    delivered_results_.clear();
    delivered_results_.swap(results_);
    flusher_.Pass(delivered_, now);
    // Room that has come free goes to the caller's work and to ours in turn.
    gave_way_ = std::exchange(was_refused_, false) && !gave_way_;
    if (!gave_way_) has_moved = inner_.Offer() || has_moved;
    if (has_moved && delivered_.empty()) delivered_.push_back({.kind = Kind::kMoved});
    is_active_ = !regions_.empty() || !staged_.empty() || !flusher_.idle() || !inner_.idle() ||
                 !events_.empty();
    return delivered_;
  }

  bool is_active_ = false;
  bool has_warned_ = false;
  bool was_refused_ = false;  // The caller's work, since the last poll.
  bool gave_way_ = false;
  std::vector<DeviceEvent> events_;
  std::vector<DeviceEvent> delivered_;
  // What those two point to.
  std::forward_list<CommandResult> results_;
  std::forward_list<CommandResult> delivered_results_;

  SlotMap<RegionId, std::shared_ptr<GpuRegion>> regions_;
  SlotMap<GrantId, GrantRecord> grants_;
  std::map<GrantId, GrantId> by_inner_;
  // By index, and never erased: while nothing is active, no event is looked at.
  std::unordered_map<uint32_t, Link> links_;
  std::map<LinkId, StagedLink> staged_;
  std::unordered_map<uint32_t, StagedLink*> by_token_;
  Flusher flusher_{inner_};

  std::vector<Work> work_;
  std::vector<Segment> segments_;
  std::vector<StagingInitiator::Piece> pieces_;
  std::vector<std::shared_ptr<StagingEnd::Buffer>> spare_buffers_;

  // Last, so that the device and the jobs have ended before any buffer is freed.
  InnerDevice inner_;
  const StagingEnd::Context context_{.inner = inner_,
                                     .events = events_,
                                     .report_down = [this](auto... what) { ReportDown(what...); },
                                     .spare_buffers = spare_buffers_};
};

}  // namespace

std::unique_ptr<Device> WithGpuMemory(std::unique_ptr<Device> device) {
  return std::make_unique<GpuDevice>(std::move(device));
}

}  // namespace fenceline::internal
