#include "hw/gpu/loopback.h"

#include <algorithm>

namespace fenceline::internal {

Loopback::Loopback(InnerDevice& inner, uint32_t rail, std::string local_host)
    : inner_(inner), local_host_(std::move(local_host)) {
  Result<Pages> pages = Pages::Allocate(kCacheLineBytes);
  if (!pages.ok()) {
    has_failed_ = is_retired_ = true;
    return;
  }
  scratch_ = std::move(*pages);
  ++commands_;
  inner_.Register({.bytes = scratch_.bytes(), .rail = rail},
                  [this](const Result<RegionId>& region) {
                    --commands_;
                    if (!region.ok()) return Fail();
                    region_ = *region;
                    Advance();
                  });
  for (End& end : ends_) {
    end.link =
        inner_->OpenLink({.dials = &end == &ends_[1], .local_host = local_host_, .rail = rail});
  }
}

void Loopback::Read(std::vector<Segment> sources) {
  sources_ = std::move(sources);
  Advance();
}

void Loopback::Retire() {
  is_retired_ = true;
  Advance();
}

void Loopback::Fail() {
  has_failed_ = true;
  Retire();
}

void Loopback::Advance() {
  if (has_failed_ || (is_retired_ && !busy())) return Close();
  if (!grant_ || !ends_[1].is_up) return Open();
  if (posted_ > 0) return;
  // A write needs no key to the GPU's memory, and makes the NIC read it all the same.
  posted_ = sources_.size();
  for (const Segment& source : sources_) {
    inner_.Post(ends_[1].link, Opcode::kWrite, source, key_, [this](WorkError error, int) {
      if (error != WorkError::kNone) return Fail();
      if (--posted_ == 0 && !has_failed_) sources_.clear();
      Advance();
    });
  }
}

void Loopback::Open() {
  if (!ends_[0].is_open || !ends_[1].is_open) return;
  for (; connected_ < ends_.size(); ++connected_) {
    if (!inner_->Connect(ends_[connected_].link, ends_[1 - connected_].address).ok()) return Fail();
  }
  if (!ends_[0].is_up || grant_ || commands_ > 0) return;
  ++commands_;
  inner_.Grant(ends_[0].link, region_, scratch_.bytes(), Rights::kWrite,
               [this](GrantId grant, const CommandResult& result) {
                 --commands_;
                 if (!result.status.ok()) return Fail();
                 grant_ = grant;
                 key_ = result.key;
                 Advance();
               });
}

void Loopback::Close() {
  const Quiet quiet = posted_ > 0 ? Quiet::kNo : Quiet::kYes;
  const auto on_ended = [this] {
    --commands_;
    Advance();
  };
  if (grant_) {
    ++commands_;
    inner_.Revoke(std::exchange(grant_, {}), quiet, on_ended);
  }
  for (End& end : ends_) {
    if (!end.is_open || std::exchange(end.is_closing, true)) continue;
    inner_.Withdraw(end.link);
    inner_->CloseLink(end.link, quiet);
  }
  if (has_links() || commands_ > 0) return;
  sources_.clear();
  if (!region_) return;
  ++commands_;
  inner_.Deregister(std::exchange(region_, {}), on_ended);
}

bool Loopback::Consume(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  auto* const end = std::ranges::find(ends_, event.link, &End::link);
  if (end == ends_.end() || !end->link) return false;
  switch (event.kind) {
    case Kind::kLinkOpened:
      end->address = event.result->address;
      end->is_open = event.result->status.ok();
      if (end->is_open) break;
      end->link = {};
      [[fallthrough]];
    case Kind::kLinkDown: has_failed_ = has_failed_ || busy(); [[fallthrough]];
    case Kind::kLinkExpiring: is_retired_ = true; break;
    case Kind::kLinkUp: end->is_up = true; break;
    case Kind::kLinkClosed: end->link = {}; break;
    default: return false;
  }
  Advance();
  return true;
}

}  // namespace fenceline::internal
