// What the core shows of itself. Nothing here changes it.
#include <algorithm>

#include "transport/base/errors.h"
#include "transport/core/core.h"
#include "transport/core/oldest.h"

namespace fenceline::internal {

TrafficMetrics Lane::Unsettled(TimePoint now) const {
  TrafficMetrics traffic{.lanes_ready = ready() ? 1U : 0U};
  if (session_) {
    traffic.sent_bytes = session_->sent_bytes;
    traffic.received_bytes = session_->received_bytes;
  }
  if (quarantined_at_ != kNever) traffic.quarantine = Until(quarantined_at_, now);
  return traffic;
}

void Lane::AddTo(Metrics& metrics) const {
  // The core's own time, as that is what the fence will settle with. A counter must not fall.
  const TrafficMetrics traffic = Unsettled(core_.now());
  metrics.peers[account_->name] += traffic;
  metrics.rails[route_.rail] += traffic;
}

EngineState::Lane Lane::Describe(TimePoint now) const {
  constexpr std::array kStates{"opening",  "opening", "connecting", "ready",
                               "draining", "fencing", "fenced"};
  const TrafficMetrics traffic = Unsettled(now);
  return {.id = Number(generation_),
          .generation = Number(name_),
          .peer = peer_name_,
          .service = service_,
          .rail = route_.rail,
          .state = ready() && retiring_ ? "retiring" : kStates.at(static_cast<size_t>(state_)),
          .detail = reason_.message(),
          .age = Until(opened_at_, now),
          .in_quarantine = traffic.quarantine,
          .operations_in_flight = outstanding(),
          .operations_queued = queue_.size(),
          .granted_bytes = granted_bytes_,
          .sent_bytes = traffic.sent_bytes,
          .received_bytes = traffic.received_bytes};
}

std::string Lane::WhyItHolds() const {
  const uint64_t id = Number(generation_);
  if (state_ == State::kDraining)
    return fmt::format("lane {} to drain, after: {}", id, reason_.message());
  if (!live()) return fmt::format("the device to fence lane {}, after: {}", id, reason_.message());
  if (outstanding() > 0) return fmt::format("the device to complete its work on lane {}", id);
  return fmt::format("the peer to confirm that it has finished with the memory, on lane {}", id);
}

std::string Lane::WhatPeerOwes(std::string_view what) const {
  if (!live()) return WhyItHolds();
  if (!queue_.empty()) return "the device, which takes no more work for now";
  const bool is_busy = peer_ != nullptr && peer_->status().state == PeerStatus::State::kBusy;
  return fmt::format("{}{}", what, is_busy ? ": " + PeerIsBusy().message() : "");
}

EngineState::Peer Peer::Describe(TimePoint now) const {
  return {.address = name_,
          .is_dialled = dialled_,
          .status = status(),
          .silent_for = was_up_ ? Until(last_heard_, now) : Duration::zero()};
}

void Peer::AddTo(Metrics& metrics) const {
  const Health health = status().state;
  if (dialled_ && (health == Health::kDown || health == Health::kRefused))
    metrics.peers[account_->name].is_down = true;
}

EngineState::Lease Lease::Describe(Oldest& oldest) const {
  EngineState::Lease lease{.kind = std::string(purpose()),
                           .state = sealed_ ? "asking" : "lent",
                           .age = Until(lent_at_, oldest.now()),
                           .address = reinterpret_cast<uintptr_t>(region_->bytes().data()),
                           .lanes = {}};
  const Lane* last = nullptr;
  for (const Hold& hold : holds_) {
    lease.lanes.push_back(Number(hold.lane->generation()));
    if (last == nullptr || last->live()) last = hold.lane;
  }
  if (!sealed_ || last == nullptr) return lease;
  if (!last->live()) lease.state = "fencing";
  // Its owner has finished with it, so only the network keeps its operation from ending.
  if (borrower_ != nullptr) {
    const bool is_loan = purpose() == "exposure" || purpose() == "token";
    oldest.Consider(is_loan ? sealed_at_ : lent_at_, is_loan ? "take-back" : purpose(),
                    last->peer_name(), [&] { return last->WhyItHolds(); });
  }
  return lease;
}

void Core::AddTo(Metrics& metrics) const {
  ledger_.CopyTo(metrics);
  lanes_.ForEach([&](const std::unique_ptr<Lane>& lane) {
    if (lane != nullptr) lane->AddTo(metrics);
  });
  for (const auto& [address, peer] : dialled_) peer->AddTo(metrics);
}

EngineState Core::Describe(TimePoint now) const {
  EngineState state{.epoch = Number(epoch_), .incarnation = Number(incarnation_)};
  peers_.ForEach(
      [&](const std::unique_ptr<Peer>& peer) { state.peers.push_back(peer->Describe(now)); });
  lanes_.ForEach(
      [&](const std::unique_ptr<Lane>& lane) { state.lanes.push_back(lane->Describe(now)); });
  std::ranges::sort(state.lanes, {}, &EngineState::Lane::id);
  Oldest oldest(now);
  // First, as a machine knows more of its operation than the lease does.
  for (const Machine& machine : machines_) machine.ShowUnfinished(oldest);
  for (const auto& [id, region] : regions_) {
    for (const Lease& lease : region->leases_) state.leases.push_back(lease.Describe(oldest));
  }
  state.oldest = oldest.found();
  return state;
}

}  // namespace fenceline::internal
