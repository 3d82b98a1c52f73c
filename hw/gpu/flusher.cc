#include "hw/gpu/flusher.h"

#include <fenceline/bytes.h>

#include <algorithm>
#include <set>

namespace fenceline::internal {
namespace {

// A read takes microseconds. A NIC that cannot do one must not hold up the other rails for long. In
// its place comes a pause that is far longer than a write's way over PCIe, and the driver's flush.
constexpr Duration kLongestFlush = std::chrono::milliseconds(100);
constexpr Duration kInPlaceOfARead = std::chrono::milliseconds(1);
// Until then it may keep a fence, or the end of its memory, waiting.
constexpr Duration kLongestRead = std::chrono::seconds(1);
// It doubles, as each failure may replace an endpoint that others share.
constexpr Duration kPauseAfterFailure = std::chrono::milliseconds(50);
constexpr size_t kMostPauseDoublings = 10;

}  // namespace

void Flusher::Held::Add(DeviceEvent event) {
  if (!event.message.empty()) {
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
  Tidy(now);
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
  not_before_ = now;
  for (auto& [index, rail] : rails_) {
    const bool is_overdue = rail.loopback != nullptr && rail.loopback->busy();
    rail.has_retried = false;
    is_overdue || now < rail.paused_until ? void(not_before_ = Later(now, kInPlaceOfARead))
                                          : Read(index, rail, now);
  }
}

void Flusher::Read(uint32_t index, Rail& rail, TimePoint now) {
  std::vector<Segment> sources;
  sources.reserve(rail.sources.size());
  // After a failure it takes another, in case that one was freed.
  for (const auto& [gpu, regions] : rail.sources) {
    const auto turn = static_cast<ptrdiff_t>(rail.source_turn % regions.size());
    sources.push_back(std::next(regions.begin(), turn)->second);
  }
  rail.is_awaited = !sources.empty();
  if (sources.empty()) return;
  if (rail.loopback == nullptr || !rail.loopback->usable()) {
    rail.loopback = &loopbacks_.emplace_back(inner_, index, rail.local_host);
  }
  rail.abandon_at = Later(now, kLongestRead);
  if (rail.loopback->usable()) rail.loopback->Read(std::move(sources));
}

// The first failure may be that of an endpoint which it shares.
void Flusher::OnReadFailed(uint32_t index, Rail& rail, TimePoint now) {
  ++rail.source_turn;
  if (!std::exchange(rail.has_retried, true)) return Read(index, rail, now);
  rail.is_awaited = false;
  rail.paused_until =
      Later(now, kPauseAfterFailure * (1 << std::min(rail.failures++, kMostPauseDoublings)));
  if (!flushing_.events.empty()) not_before_ = Later(now, kInPlaceOfARead);
}

bool Flusher::HasEnded(TimePoint now) {
  if (!flushing_.tells_of_bytes) return true;
  bool awaits_any = false;
  std::set<const Gpu*> gpus;
  for (auto& [index, rail] : rails_) {
    while (rail.is_awaited && rail.loopback->has_failed()) OnReadFailed(index, rail, now);
    if (rail.is_awaited && !rail.loopback->busy()) rail.failures = 0;
    rail.is_awaited = rail.is_awaited && rail.loopback->busy() && now < give_up_at_;
    awaits_any = awaits_any || rail.is_awaited;
  }
  if (awaits_any || now < not_before_) return false;
  for (const auto& [index, rail] : rails_) {
    for (const auto& entry : rail.sources) {
      const Gpu* gpu = entry.first.first.get();
      if (gpu != nullptr && gpus.insert(gpu).second) gpu->FlushNicWrites();
    }
  }
  return true;
}

// It runs before any new read begins, so a loopback that is busy now still has its old one.
void Flusher::Tidy(TimePoint now) {
  for (auto& [busy, done] : forgotten_) {
    std::erase_if(busy, [](const Loopback* loopback) { return !loopback->busy(); });
    if (busy.empty()) done();
  }
  std::erase_if(forgotten_, [](const auto& entry) { return entry.first.empty(); });
  for (auto entry = rails_.begin(); entry != rails_.end();) {
    Rail& rail = entry->second;
    if (rail.loopback == nullptr || !rail.loopback->busy()) rail.abandon_at = kNever;
    if (now >= rail.abandon_at) {
      rail.abandon_at = kNever;
      rail.loopback->Fail();
      rail.has_retried = true;
      OnReadFailed(entry->first, rail, now);
    }
    const bool is_unused = rail.sources.empty() && !rail.is_awaited && rail.abandon_at == kNever;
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
  const bool awaits_any =
      std::ranges::any_of(rails_, [](auto& entry) { return entry.second.is_awaited; });
  TimePoint next = flushing_.events.empty() ? kNever : awaits_any ? give_up_at_ : not_before_;
  for (const auto& entry : rails_) next = std::min(next, entry.second.abandon_at);
  return next == kNever ? Duration::max() : Until(now, next);
}

}  // namespace fenceline::internal
