// How a lane goes on while the key of a pool is rotated, to fence another.
//
// 1. The owner gets a new key for each grant that expires, and asks whether the peer is there.
// 2. When that has answered, the owner tells it the key.
// 3. The peer holds its work back until all that it has posted is complete, says so, and posts with
//    the new key from then on. The owner revokes the old key as quiet.
//
// A peer that does not answer is displaced. Without the first step it would have the new key by
// then, and its fence would start the next rotation, which would meet the next busy peer.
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
  Grant& known = grant.renews != nullptr ? *grant.renews : grant;
  if (&known == &grant) {
    grant.expires = true;
    ++rotation().expiring;
  } else {
    grant.unwanted = true;
    Advance(grant);
  }
  if (!live()) return AwaitKeyChange();
  Grant& next = AddGrant(*known.region, known.bytes, known.rights);
  next.is_second = true;
  next.renews = &known;
  Advance(next);
}

void Lane::AskPeer(Grant& second, const KeyChange& change) {
  Rotation& own = *rotation_;
  own.awaited[second.awaits_change = ++own.changes_asked] = &second;
  own.untold.push_back(change);
  news_.Defer();
  AwaitKeyChange();
}

// The grant that transports know takes the new key, and leaves its old one to the second.
void Lane::Renew(Grant& second) {
  Grant& known = *std::exchange(second.renews, nullptr);
  std::swap(known.id, second.id);
  std::swap(known.expires, second.expires);
  core_.grants_[known.id] = &known;
  core_.grants_[second.id] = &second;
  known.was_renewed = true;
  ++core_.counters().keys_rotated;
  AskPeer(second, {.first = known.key.key,
                   .present = second.key.key,
                   .shift = second.key.address - known.key.address});
}

void Lane::OnGrantGone(const Grant& grant) {
  if (grant.expires) --rotation_->expiring;
  rotation_->awaited.erase(grant.awaits_change);
  if (!grant.was_renewed || !live()) return;
  rotation_->untold.push_back({.first = grant.key.key});
  news_.Defer();
}

// The peer's time starts when it is asked, and not while the device makes the key.
void Lane::AwaitKeyChange() {
  Rotation& own = *rotation_;
  if (live() ? own.awaited.empty() : own.expiring == 0) return;
  const TimePoint due =
      core_.After(core_.urgent_fences_ > 0 ? core_.settings().drain_timeout : patience());
  if (!own.timer.pending() || due < own.timer.when()) own.timer.Set(due);
}

void Lane::OnKeyChangeOverdue() {
  if (rotation_->expiring == 0) return;
  // The device has had no room to ask, as when questions to dead peers hold all of DC's initiators.
  if (live() && linked() && outstanding() == 0) return AwaitKeyChange();
  // Only a slow link needs longer. Where the device fences at once, nothing else would tell.
  const bool has_answered = std::ranges::any_of(
      rotation_->awaited, [](const auto& entry) { return entry.second->renews == nullptr; });
  if (has_answered && core_.urgent_fences_ == 0 && peer_ != nullptr) peer_->OnOutOfPatience();
  Displace({Code::kInterrupted, "a key that it shared was replaced, to fence another lane"});
  if (core_.urgent_fences_ > 0) DrainWithin(core_.settings().hurry_timeout);
}

bool Lane::OnPeerChangedKeys(uint64_t count) {
  Rotation& own = rotation();
  if (count > own.changes_asked) return false;
  own.timer.Cancel();
  while (!own.awaited.empty() && own.awaited.begin()->first <= count) {
    Grant& second = *own.awaited.extract(own.awaited.begin()).mapped();
    if (second.renews != nullptr && !second.unwanted) {
      Renew(second);
    } else {
      second.unwanted = true;
      Advance(second);
    }
  }
  AwaitKeyChange();
  return true;
}

bool Lane::ChangeKey(const KeyChange& change) {
  Rotation& own = rotation();
  if (change.first != 0 && change.present == 0) return own.peers_keys.erase(change.first) == 1;
  ++own.changes_made;
  news_.Defer();
  if (change.first == 0) return true;
  own.peers_keys[change.first] = change;
  own.holds_back_work = true;
  UpdateMayPost();
  return own.peers_keys.size() <= kMostChangedKeys;
}

void Lane::TellKeyChanges() {
  Rotation& own = *rotation_;
  for (const KeyChange& change : std::exchange(own.untold, {})) session_->OnKeyChange(change);
  if (own.changes_told == own.changes_made || (own.holds_back_work && outstanding() > 0)) return;
  own.holds_back_work = false;
  session_->OnKeysChanged(own.changes_told = own.changes_made);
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
