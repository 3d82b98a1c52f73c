#include "hw/gpu/flusher.h"

#include <fenceline/bytes.h>

#include <algorithm>
#include <set>

namespace fenceline::internal {
namespace {

// A read takes microseconds. A NIC that cannot do one must not hold up the other rails, and its
// writes have long left it by then. The driver's flush follows in any case.
constexpr Duration kLongestFlush = std::chrono::milliseconds(100);
constexpr Duration kPauseAfterFailure = std::chrono::seconds(1);

}  // namespace

void Flusher::Held::Add(DeviceEvent event) {
  if (event.kind == DeviceEvent::Kind::kReceived) {
    event.message = Bytes(messages.emplace_back(Bytes(event.message).text()));
  }
  if (event.result != nullptr) event.result = &results.emplace_back(*event.result);
  events.push_back(event);
}

void Flusher::Watch(RegionId region, std::shared_ptr<Gpu> gpu, uint32_t rail, const Segment& start,
                    std::string_view local_host) {
  const RegionId alone = gpu == nullptr ? region : RegionId();
  rails_[rail].sources[{std::move(gpu), alone}][region] = start;
  rails_[rail].local_host = local_host;
}

void Flusher::Forget(RegionId region, Callback<void()> done) {
  std::vector<const Loopback*> busy;
  for (auto& [index, rail] : rails_) {
    for (auto& entry : rail.sources) entry.second.erase(region);
    std::erase_if(rail.sources, [](const auto& entry) { return entry.second.empty(); });
  }
  for (const Loopback& loopback : loopbacks_) {
    if (loopback.busy()) busy.push_back(&loopback);
  }
  busy.empty() ? done() : void(forgotten_.emplace_back(std::move(busy), std::move(done)));
}

bool Flusher::Consume(const DeviceEvent& event) {
  return std::ranges::any_of(loopbacks_, [&](Loopback& one) { return one.Consume(event); });
}

bool Flusher::TellsOfBytes(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  return event.kind == Kind::kCompleted
             ? reads_.erase(event.id) > 0
             : event.kind == Kind::kReceived || event.kind == Kind::kWritten ||
                   event.kind == Kind::kRevoked || event.kind == Kind::kLinkClosed;
}

void Flusher::Pass(std::vector<DeviceEvent>& events, TimePoint now) {
  passed_.clear();
  if (idle()) return;
  Tidy();
  for (const DeviceEvent& event : events) {
    if (TellsOfBytes(event)) waiting_.tells_of_bytes = true;
  }
  if (flushing_.events.empty() && !waiting_.tells_of_bytes) return;
  for (const DeviceEvent& event : events) waiting_.Add(event);
  events.clear();
  while (flushing_.events.empty() || HasEnded(now)) {
    events.insert(events.end(), flushing_.events.begin(), flushing_.events.end());
    passed_.push_back(std::exchange(flushing_, std::exchange(waiting_, {})));
    if (flushing_.events.empty()) break;
    if (flushing_.tells_of_bytes) Begin(now);
  }
}

void Flusher::Begin(TimePoint now) {
  give_up_at_ = Later(now, kLongestFlush);
  for (auto& [index, rail] : rails_) {
    const bool is_overdue = rail.loopback != nullptr && rail.loopback->busy();
    rail.has_retried = false;
    if (!is_overdue && now >= rail.paused_until) Read(index, rail);
  }
}

void Flusher::Read(uint32_t index, Rail& rail) {
  std::vector<Segment> sources;
  sources.reserve(rail.sources.size());
  for (const auto& entry : rail.sources) sources.push_back(entry.second.begin()->second);
  rail.is_awaited = !sources.empty();
  if (sources.empty()) return;
  if (rail.loopback == nullptr || !rail.loopback->usable()) {
    rail.loopback = &loopbacks_.emplace_back(inner_, index, rail.local_host);
  }
  if (rail.loopback->usable()) rail.loopback->Read(std::move(sources));
}

bool Flusher::HasEnded(TimePoint now) {
  if (!flushing_.tells_of_bytes) return true;
  bool awaits_any = false;
  std::set<const Gpu*> gpus;
  for (auto& [index, rail] : rails_) {
    // The first failure may be that of an endpoint which it shares.
    if (rail.is_awaited && rail.loopback->has_failed()) {
      rail.is_awaited = false;
      std::exchange(rail.has_retried, true)
          ? void(rail.paused_until = Later(now, kPauseAfterFailure))
          : Read(index, rail);
    }
    rail.is_awaited = rail.is_awaited && rail.loopback->busy() && now < give_up_at_;
    awaits_any = awaits_any || rail.is_awaited;
  }
  if (awaits_any) return false;
  for (const auto& [index, rail] : rails_) {
    for (const auto& entry : rail.sources) {
      const Gpu* gpu = entry.first.first.get();
      if (gpu != nullptr && gpus.insert(gpu).second) gpu->FlushNicWrites();
    }
  }
  return true;
}

// It runs before any new read begins, so a loopback that is busy now still has its old one.
void Flusher::Tidy() {
  for (auto& [busy, done] : forgotten_) {
    std::erase_if(busy, [](const Loopback* loopback) { return !loopback->busy(); });
    if (busy.empty()) done();
  }
  std::erase_if(forgotten_, [](const auto& entry) { return entry.first.empty(); });
  for (auto entry = rails_.begin(); entry != rails_.end();) {
    Rail& rail = entry->second;
    const bool is_unused = rail.sources.empty() && !rail.is_awaited;
    if (is_unused && rail.loopback != nullptr) rail.loopback->Retire();
    if (!rail.is_awaited && rail.loopback != nullptr && rail.loopback->has_closed()) {
      rail.loopback = nullptr;
    }
    entry = is_unused ? rails_.erase(entry) : std::next(entry);
  }
  loopbacks_.remove_if([&](const Loopback& loopback) {
    return loopback.has_closed() && std::ranges::none_of(rails_, [&](const auto& entry) {
             return entry.second.loopback == &loopback;
           });
  });
}

Duration Flusher::Arm(TimePoint now) const {
  return flushing_.events.empty() ? Duration::max() : Until(now, give_up_at_);
}

}  // namespace fenceline::internal
