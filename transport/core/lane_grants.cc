// The memory that a lane has lent to its peer.
#include <algorithm>

#include "transport/core/core.h"
#include "transport/core/lane.h"

namespace fenceline::internal {
namespace {

bool Covers(Rights held, Rights needed) { return held == needed || held == Rights::kReadWrite; }

// An offset that has wrapped is large, and so fails too.
bool Fits(uint64_t offset, size_t bytes, const Segment& range) {
  return offset <= range.bytes && bytes <= range.bytes - offset;
}

}  // namespace

Result<RemoteKey> Lane::Grant(RegionId region, std::span<std::byte> bytes, Rights rights) {
  FL_CHECK(state_ <= State::kReady);
  const Result<Granted> granted = core_.device().Grant(link_, region, bytes, rights);
  if (!granted.ok()) return granted.status();
  grants_.push_back({.id = granted->id,
                     .range = {.data = bytes.data(), .bytes = bytes.size(), .region = region},
                     .rights = rights,
                     .key = granted->key});
  granted_bytes_ += bytes.size();
  core_.grants_[granted->id] = {.lane = this, .region = region};
  core_.regions_.at(region).grants.insert(granted->id);
  return granted->key;
}

Result<RemoteKey> Lane::KeyTo(const Segment& part, Rights rights) {
  for (const GrantRecord& grant : grants_) {
    if (grant.range.region != part.region || grant.revoking) continue;
    const uint64_t offset = part.data - grant.range.data;
    if (Covers(grant.rights, rights) && Fits(offset, part.bytes, grant.range)) {
      return RemoteKey{.address = grant.key.address + offset, .key = grant.key.key};
    }
  }
  const std::span<std::byte> whole = core_.regions_.at(part.region).bytes;
  const size_t reach = core_.limits().max_grant_bytes;
  const size_t offset = part.data - whole.data();
  const size_t start = offset % reach + part.bytes <= reach ? offset / reach * reach : offset;
  Result<RemoteKey> key =
      Grant(part.region, whole.subspan(start, std::min(reach, whole.size() - start)), rights);
  if (key.ok()) key->address += offset - start;
  return key;
}

std::optional<Segment> Lane::Resolve(RemoteKey key, size_t bytes, Rights rights) const {
  for (const GrantRecord& grant : grants_) {
    const uint64_t offset = key.address - grant.key.address;
    if (grant.key.key == key.key && !grant.revoking && Covers(grant.rights, rights) &&
        Fits(offset, bytes, grant.range)) {
      return Segment{
          .data = grant.range.data + offset, .bytes = bytes, .region = grant.range.region};
    }
  }
  return std::nullopt;
}

// A lane that has ended leaves its grants to the fence.
void Lane::Ungrant(GrantId id) {
  GrantRecord& grant = *std::ranges::find(grants_, id, &GrantRecord::id);
  if (state_ > State::kReady || std::exchange(grant.revoking, true)) return;
  granted_bytes_ -= grant.range.bytes;
  core_.device().Revoke(id, Quiet::kYes);
}

void Lane::OnRevoked(GrantId id) {
  grants_.erase(std::ranges::find(grants_, id, &GrantRecord::id));
  if (state_ == State::kFencing) OnFenceEvent();
}

}  // namespace fenceline::internal
