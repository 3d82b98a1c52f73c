// How a lane goes on while the key of a pool is rotated, to fence another.
//
// The owner gets a new key for each grant that expires, and tells the peer. The peer holds its work
// back until all that it has posted is complete, says so, and posts with the new key from then on.
// The owner then revokes the old key as quiet. A peer that does not answer is displaced.
#include <algorithm>
#include <utility>

#include "transport/core/core.h"

namespace fenceline::internal {
namespace {

// Far above the grants of any lane.
constexpr size_t kMostChangedKeys = size_t{1} << 20;

}  // namespace

Lane::Rotation::Rotation(Lane& lane)
    : timer(lane.core_.timers(), [&lane] { lane.OnKeyChangeOverdue(); }) {}

Lane::Rotation& Lane::rotation() {
  if (rotation_ == nullptr) rotation_ = std::make_unique<Rotation>(*this);
  return *rotation_;
}

void Lane::OnKeyExpiring(Grant& grant) {
  if (grant.state != Grant::State::kGranted) return;
  grant.expires = true;
  ++rotation().expiring;
  if (!live()) return AwaitKeyChange();
  Grant& next = AddGrant(*grant.region, grant.bytes, grant.rights);
  next.renews = &grant;
  Advance(next);
}

// The grant that transports know takes the new key, and leaves its old one to the other.
void Lane::OnRenewed(Grant& old, const RemoteKey& key) {
  Grant& known = *std::exchange(old.renews, nullptr);
  std::swap(known.id, old.id);
  std::swap(known.expires, old.expires);
  core_.grants_[known.id] = &known;
  core_.grants_[old.id] = &old;
  known.was_renewed = true;
  old.ends_with_change = ++rotation_->changes_asked;
  rotation_->untold.push_back(
      {.first = known.key.key, .present = key.key, .shift = key.address - known.key.address});
  ++core_.counters().keys_rotated;
  news_.Defer();
  AwaitKeyChange();
}

void Lane::OnGrantGone(const Grant& grant) {
  if (grant.expires) --rotation_->expiring;
  if (!grant.was_renewed || !live()) return;
  rotation_->untold.push_back({.first = grant.key.key});
  news_.Defer();
}

// The peer's time starts when it can be told, and not while the device makes the key.
void Lane::AwaitKeyChange() {
  Rotation& own = *rotation_;
  if (live() ? own.changes_confirmed == own.changes_asked : own.expiring == 0) return;
  const TimePoint due =
      core_.After(core_.urgent_fences_ > 0 ? core_.settings().drain_timeout : patience());
  if (!own.timer.pending() || due < own.timer.when()) own.timer.Set(due);
}

void Lane::OnKeyChangeOverdue() {
  if (rotation_->expiring == 0) return;
  Displace({Code::kInterrupted, "a key that it shared was replaced, to fence another lane"});
  if (core_.urgent_fences_ > 0) DrainWithin(core_.settings().hurry_timeout);
}

bool Lane::OnPeerChangedKeys(uint64_t count) {
  Rotation& own = rotation();
  if (count <= own.changes_confirmed || count > own.changes_asked) return false;
  own.changes_confirmed = count;
  own.timer.Cancel();
  for (Grant& grant : grants_) {
    if (grant.ends_with_change != 0 && grant.ends_with_change <= count) grant.unwanted = true;
  }
  AwaitKeyChange();
  AdvanceCommands();
  return true;
}

bool Lane::ChangeKey(const KeyChange& change) {
  Rotation& own = rotation();
  if (change.present == 0) return own.peers_keys.erase(change.first) == 1;
  own.peers_keys[change.first] = change;
  ++own.changes_made;
  own.holds_back_work = true;
  UpdateMayPost();
  news_.Defer();
  return own.peers_keys.size() <= kMostChangedKeys;
}

void Lane::TellKeyChanges() {
  Rotation& own = *rotation_;
  for (const KeyChange& change : std::exchange(own.untold, {})) session_->OnKeyChange(change);
  if (!own.holds_back_work || outstanding() > 0) return;
  own.holds_back_work = false;
  session_->OnKeysChanged(own.changes_made);
  UpdateMayPost();
  Push();
}

void Lane::UsePresentKeys(std::span<Work> batch) const {
  for (Work& work : batch) {
    const auto found = rotation_->peers_keys.find(work.remote.key);
    if (found == rotation_->peers_keys.end()) continue;
    work.remote = {work.remote.address + found->second.shift, found->second.present};
  }
}

}  // namespace fenceline::internal
