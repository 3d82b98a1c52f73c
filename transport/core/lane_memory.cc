// A lane's memory and keys, and the order of the device commands behind them.
#include <algorithm>
#include <ranges>

#include "transport/core/core.h"

namespace fenceline::internal {
namespace {

// An offset that has wrapped is large, and so fails too.
bool Covers(const Grant& grant, uint64_t offset, size_t bytes, Rights rights) {
  return !grant.unwanted && (grant.rights == rights || grant.rights == Rights::kReadWrite) &&
         offset <= grant.bytes.size() && bytes <= grant.bytes.size() - offset;
}

template <typename Key>
auto GrantsAt(const std::multimap<Key, Grant*>& index, Key key) {
  const auto [first, end] = index.equal_range(key);
  return std::ranges::subrange(first, end);
}

template <typename Key>
void Unlist(std::multimap<Key, Grant*>& index, Key key, const Grant& grant) {
  const auto listed = GrantsAt(index, key);
  const auto found = std::ranges::find(listed, &grant, [](auto& entry) { return entry.second; });
  if (found != listed.end()) index.erase(found);
}

}  // namespace

Result<Region*> Lane::Allocate(size_t bytes) {
  Result<Region*> region = Region::Allocate(core_, bytes, {.rail = route_.rail});
  if (!region.ok()) return region;
  own_memory_ = **region;
  Await(**region);
  return region;
}

void Lane::Await(Region& region) {
  if (!region.status().ok()) Break(region.status());
  if (!region.registering() || !live()) return;
  region.AddUser(id_);
  awaited_.emplace_back(region);
  may_post_ = false;
}

Grant& Lane::AddGrant(Region& region, std::span<std::byte> bytes, Rights rights) {
  region.AddUser(id_);
  const auto grant = grants_.insert(
      grants_.end(), {.lane = *this, .region = region, .bytes = bytes, .rights = rights});
  grant->position = grant;
  return *grant;
}

void Lane::GrantAccess(Region& region, std::span<std::byte> bytes, Rights rights) {
  Grant& grant = AddGrant(region, bytes, rights);
  grants_by_region_.emplace(region.id_, &grant);
  Advance(grant);
}

void Lane::GrantAlone(Lease& lease, std::span<std::byte> bytes, Rights rights,
                      std::optional<Result<RemoteKey>>& key) {
  Grant& grant = AddGrant(lease.region(), bytes, rights);
  grant.hold = &lease.HoldOn(*this);
  grant.hold->sole_grant = &grant;
  grant.result = &key;
  Advance(grant);
}

std::optional<RemoteKey> Lane::KeyTo(Region& region, std::span<std::byte> part, Rights rights) {
  if (!live()) return std::nullopt;
  for (const auto& entry : GrantsAt(grants_by_region_, region.id_)) {
    const Grant& grant = *entry.second;
    const uint64_t offset = part.data() - grant.bytes.data();
    if (grant.region.get() != &region || !Covers(grant, offset, part.size(), rights)) continue;
    if (grant.state != Grant::State::kGranted) return std::nullopt;
    return RemoteKey{.address = grant.key.address + offset, .key = grant.key.key};
  }
  const std::span<std::byte> whole = region.bytes();
  const size_t reach = core_.limits().max_grant_bytes;
  const size_t offset = part.data() - whole.data();
  const size_t start = offset % reach + part.size() <= reach ? offset / reach * reach : offset;
  const size_t bytes = std::max(std::min(reach, whole.size() - start), part.size());
  GrantAccess(region, whole.subspan(start, bytes), rights);
  return std::nullopt;
}

std::optional<Segment> Lane::Resolve(RemoteKey key, size_t bytes, Rights rights) const {
  for (const auto& entry : GrantsAt(grants_by_key_, key.key)) {
    const Grant& grant = *entry.second;
    const uint64_t offset = key.address - grant.key.address;
    if (grant.state == Grant::State::kGranted && Covers(grant, offset, bytes, rights)) {
      return grant.region->Part(grant.bytes.subspan(offset, bytes));
    }
  }
  return std::nullopt;
}

void Lane::AdvanceCommands() {
  Status failure;
  std::erase_if(awaited_, [&](const Shared<Region>& region) {
    if (region->registering() && live()) return false;
    if (failure.ok()) failure = region->status();
    region->RemoveUser(id_);
    return true;
  });
  if (!failure.ok()) Break(failure);
  for (auto next = grants_.begin(); next != grants_.end();) Advance(*next++);
  if (!live()) return AdvanceFence();
  UpdateMayPost();
  Push();
  if (state_ == State::kPreparing) news_.Defer();
}

bool Lane::prepared() const {
  const auto is_granted = [](const Grant& grant) { return grant.state >= Grant::State::kGranted; };
  return link_state_ == LinkState::kOpen && awaited_.empty() &&
         std::ranges::all_of(grants_, is_granted);
}

// It may forget this grant, and no other.
void Lane::Advance(Grant& grant) {
  const Region& region = *grant.region;
  grant.unwanted = grant.unwanted || (region.closing_ && live());
  if (grant.state == Grant::State::kWanted) {
    if (grant.unwanted || !live()) return Forget(grant);
    if (!region.status().ok()) return Break(region.status());
    if (region.registering() || link_state_ != LinkState::kOpen) return;
    grant.state = Grant::State::kGranting;
    grant.id = core_.device().Grant(link_, region.id_, grant.bytes, grant.rights);
    core_.grants_[grant.id] = &grant;
  } else if (grant.state == Grant::State::kGranted &&
             (grant.unwanted || state_ == State::kFencing)) {
    grant.state = Grant::State::kRevoking;
    if (live() && !grant.is_second) granted_bytes_ -= grant.bytes.size();
    const bool is_quiet = grant.unwanted || grant.renews != nullptr;
    core_.device().Revoke(grant.id, is_quiet ? Quiet::kYes : fence_);
  }
}

void Lane::OnGranted(Grant& grant, const CommandResult& result) {
  const bool is_sole = grant.result != nullptr;
  if (is_sole) *grant.result = result.status.ok() ? Result(result.key) : result.status;
  if (result.status.ok()) {
    grant.state = Grant::State::kGranted;
    grant.key = result.key;
    if (!is_sole && !grant.is_second) grants_by_key_.emplace(grant.key.key, &grant);
    // Nobody will be told of a key that comes this late.
    grant.unwanted = grant.unwanted || !live();
    if (live() && !grant.is_second) granted_bytes_ += grant.bytes.size();
    if (grant.is_second && !grant.unwanted) AskPeer(grant, {});
    Advance(grant);
  } else {
    const bool renews = grant.is_second;
    core_.grants_.erase(grant.id);
    Forget(grant);
    if (!is_sole) renews ? Displace(result.status) : Break(result.status);
  }
  if (!live()) return AdvanceFence();
  if (state_ == State::kPreparing) return AdvanceCommands();
  session_->OnKeys();
}

void Lane::OnRevoked(Grant& grant) {
  core_.grants_.erase(grant.id);
  Forget(grant);
  AdvanceFence();
}

void Lane::Forget(Grant& grant) {
  if (grant.hold != nullptr) grant.hold->Release();
  if (rotation_ != nullptr) OnGrantGone(grant);
  Unlist(grants_by_region_, grant.region->id_, grant);
  Unlist(grants_by_key_, grant.key.key, grant);
  grant.region->RemoveUser(id_);
  grants_.erase(grant.position);
}

void Lane::Evict(const Hold& hold) {
  if (hold.sole_grant == nullptr) {
    Displace({Code::kInterrupted, "the lane was fenced to take memory back"});
    DrainWithin(core_.settings().hurry_timeout);
    const Limits& limits = core_.limits();
    if ((limits.fences_alone && !limits.rotates_keys) || state_ == State::kFenced) return;
    if (std::exchange(is_urgent_, true)) return;
    if (core_.urgent_fences_++ == 0) core_.hurry_timer_.Defer();
    if (link_state_ == LinkState::kClosing)
      core_.device().HurryClose(link_, core_.settings().hurry_timeout);
  } else if (live()) {
    hold.sole_grant->unwanted = true;
    Advance(*hold.sole_grant);
  }
}

}  // namespace fenceline::internal
