#include "transport/core/lease.h"

#include "transport/core/core.h"

namespace fenceline::internal {

[[gnu::noinline]] void Hold::Drop() {
  lane->holds_.Remove(*this);
  lease->holds_.Remove(*this);
  lease->core_.holds_.Give(*this);
  lease->ReturnIfFree();
}

Lease::Lease(Core& core) : core_(core), fence_timer_(core.timers(), [this] { Fence(); }) {}

void Lease::Lend(Region& region, Machine* borrower) {
  region_ = &region;
  region.leases_.PushBack(*this);
  lent_at_ = core_.now();
  sealed_ = false;
  borrower_ = borrower;
  if (borrower == nullptr) return;
  borrower->Ref();
  ++borrower->leases_;
  ++core_.leases_;
}

Hold* Lease::HoldOf(const Lane& lane) const {
  for (Hold& hold : holds_) {
    if (hold.lane == &lane) return &hold;
  }
  return nullptr;
}

Hold& Lease::HoldOn(Lane& lane, size_t count) {
  FL_CHECK(lent() && !sealed_ && lane.live());
  Hold* hold = HoldOf(lane);
  if (hold == nullptr) {
    hold = &core_.holds_.Take();
    *hold = {.lease = this, .lane = &lane};
    holds_.PushBack(*hold);
    lane.holds_.PushBack(*hold);
  }
  hold->count += count;
  return *hold;
}

void Lease::Seal() {
  if (!std::exchange(sealed_, true)) sealed_at_ = core_.now();
  ReturnIfFree();
}

void Lease::Recall() {
  Seal();
  if (lent() && !fence_timer_.pending()) {
    fence_timer_.Set(core_.After(core_.settings().drain_timeout));
  }
}

// Time does not end the wait. It only ends the asking.
void Lease::Fence() {
  Seal();
  if (!lent()) return;
  OnFencing();
  // A lane that breaks lets go of work that it had not posted, which may end that one hold.
  for (const Hold& hold : holds_) hold.lane->Evict(hold);
}

void Lease::ReturnIfFree() {
  if (!lent() || !sealed_ || held()) return;
  fence_timer_.Cancel();
  std::exchange(region_, nullptr)->leases_.Remove(*this);
  if (borrower_ != nullptr) {
    --borrower_->leases_;
    --core_.leases_;
    borrower_->Unref();
  }
  OnReturned();
}

}  // namespace fenceline::internal
