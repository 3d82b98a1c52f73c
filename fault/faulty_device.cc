#include "fault/faulty_device.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "fault/event_delay.h"

namespace fenceline::internal {
namespace {

class FaultyDevice final : public Device {
 public:
  FaultyDevice(std::unique_ptr<Device> inner, std::shared_ptr<Injector> injector)
      : inner_(std::move(inner)), injector_(std::move(injector)) {}

  const Limits& limits() const override { return inner_->limits(); }

  RegionId Register(const MemoryRange& memory) override {
    if (Refuses(Fault::kRegistrationError)) {
      return FailCommand(Kind::kRegistered, &DeviceEvent::region, "cannot register memory");
    }
    const RegionId region = inner_->Register(memory);
    if (!memory.is_host()) untouchable_.insert(region);
    return region;
  }

  void Deregister(RegionId region) override {
    untouchable_.erase(region);
    inner_->Deregister(region);
  }

  GrantId Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) override {
    if (links_.at(link).down) {
      return FailCommand(Kind::kGranted, &DeviceEvent::grant, "the link is down");
    }
    if (Refuses(Fault::kRegistrationError)) {
      return FailCommand(Kind::kGranted, &DeviceEvent::grant, "cannot grant memory");
    }
    const GrantId grant = inner_->Grant(link, region, bytes, rights);
    grants_[grant] = {.link = link};
    return grant;
  }

  // The peer may have written after a fault closed the link. No arrival or close will show those
  // bytes, so only a fence does.
  void Revoke(GrantId grant, Quiet quiet) override {
    inner_->Revoke(grant, grants_.extract(grant).mapped().outlived_link ? Quiet::kNo : quiet);
  }

  LinkId OpenLink(const LinkOptions& options) override {
    const LinkPlace place{.peer = peers_.try_emplace(options.peer, peers_.size() + 1).first->second,
                          .rail = options.rail + 1U};
    if (injector_->Now() < std::max(port_down_until_[0], port_down_until_[place.rail])) {
      return FailCommand(Kind::kLinkOpened, &DeviceEvent::link, "the port is down");
    }
    if (Refuses(Fault::kResourceError)) {
      return FailCommand(Kind::kLinkOpened, &DeviceEvent::link, "cannot create an endpoint");
    }
    const LinkId link = inner_->OpenLink(options);
    opening_[link] = place;
    return link;
  }

  Status Connect(LinkId link, std::string_view remote_address) override {
    if (links_.at(link).down) return Injected("the link is down");
    if (Refuses(Fault::kResourceError)) return Injected("cannot connect");
    return inner_->Connect(link, remote_address);
  }

  bool AdoptSocket(Descriptor& socket, std::string_view token) override {
    return inner_->AdoptSocket(socket, token);
  }

  void CloseLink(LinkId id, Quiet quiet) override {
    Link& link = links_.at(id);
    link.closing = link.down = true;
    CloseInner(id, link, quiet);
    MaybeReportClosed(id);
  }

  void HurryClose(LinkId link, Duration limit) override { inner_->HurryClose(link, limit); }

  size_t Post(std::span<const Work> batch) override {
    now_ = injector_->Now();
    size_t accepted = 0;
    while (accepted < batch.size() && PostOne(batch[accepted])) ++accepted;
    return accepted;
  }

  Duration IdleTime(LinkId link) override {
    return links_.at(link).down ? Duration::max() : inner_->IdleTime(link);
  }

  bool IsPinning() const override { return inner_->IsPinning(); }

  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override {
    now_ = now;
    if (injector_->has_timed_rules()) StrikeDue();
    const std::span<const DeviceEvent> events = inner_->Poll(now, sweep);
    return events.empty() && delay_.empty() ? events : PassOn(events);
  }

  Duration Arm(TimePoint now, Waits& descriptors) override {
    if (delay_.empty() && !injector_->has_timed_rules()) return inner_->Arm(now, descriptors);
    return std::min(inner_->Arm(now, descriptors),
                    Until(now, std::min(delay_.next(), injector_->NextDue(now))));
  }

 private:
  using Kind = DeviceEvent::Kind;
  using Moment = Strike::Moment;

  struct Link {
    LinkPlace place;
    bool up = false;
    bool down = false;     // As our caller sees it.
    bool closing = false;  // By our caller.
    bool inner_closing = false;
    bool inner_closed = false;
    bool inner_failed = false;
    size_t inner_outstanding = 0;
    // Its address was removed, so completions vanish, until the close makes them up.
    bool removed = false;
    std::vector<uint64_t> vanished;
    TimePoint refuses_until;
    // What was drawn for the operation that is being offered, which may take several tries.
    bool has_drawn = false;
    bool refuses_once = false;
    bool corrupts = false;  // Its next read.
    std::optional<Strike> fate;
  };

  struct Lent {
    LinkId link;
    bool outlived_link = false;
  };

  struct Op {
    uint64_t id = 0;
    std::optional<Strike> fate;
    bool reported = false;
    std::byte* to_corrupt = nullptr;
  };

  // These two are apart, as most polls need neither.
  [[gnu::noinline]] void StrikeDue() {
    strikes_.clear();
    injector_->DrawDue(
        now_, [this](LinkPlace place) { return static_cast<bool>(AnyLink(place)); }, strikes_);
    for (const Strike& strike : strikes_) {
      if (const LinkId link = AnyLink(strike.place)) StrikeLink(strike, link);
    }
  }

  [[gnu::noinline]] std::span<const DeviceEvent> PassOn(std::span<const DeviceEvent> from_device) {
    for (const DeviceEvent& event : from_device) OnEvent(event);
    const std::span<const DeviceEvent> events = delay_.Release(now_);
    for (const DeviceEvent& event : events) {
      // On a connected device the first error ends the connection.
      const bool breaks = event.kind == Kind::kCompleted && event.error != WorkError::kNone &&
                          limits().fences_alone;
      if (breaks && links_.contains(event.link)) Sever(event.link, event.error);
    }
    return events;
  }

  static Status Injected(const char* what) {
    return {Code::kUnavailable, std::string(what) + " (an injected fault)"};
  }

  // The device never sees the command, so its id has an index that no device reaches.
  template <typename Tag>
  Id<Tag> FailCommand(Kind kind, Id<Tag> DeviceEvent::* subject, const char* what) {
    const auto result = failures_.try_emplace(what, CommandResult{.status = Injected(what)}).first;
    DeviceEvent event{.kind = kind, .result = &result->second};
    event.*subject = {.index = UINT32_MAX, .version = ++failed_commands_};
    delay_.Push(event);
    return event.*subject;
  }

  // A resource error strikes every kind of creating call; a registration error only its own.
  bool Refuses(Fault first) {
    std::vector<Strike> strikes;
    injector_->Draw(first, Fault::kResourceError, {}, strikes);
    return !strikes.empty();
  }

  LinkId AnyLink(LinkPlace place) const {
    const auto found = std::ranges::find_if(links_, [&](const auto& entry) {
      return entry.second.up && !entry.second.down && place.Includes(entry.second.place);
    });
    return found == links_.end() ? LinkId() : found->first;
  }

  bool PostOne(const Work& work) {
    Link& link = links_.at(work.link);
    strikes_.clear();
    if (!link.down && !std::exchange(link.has_drawn, true)) {
      injector_->Draw(Fault::kCompletionError, Fault::kPortDown, link.place, strikes_);
      for (const Strike& strike : strikes_) StrikeOperation(strike, link);
    }
    const bool refused =
        !link.down && (std::exchange(link.refuses_once, false) || now_ < link.refuses_until);
    const bool accepted = !refused && Execute(work, link);
    // After the post, so that they find work in flight.
    for (const Strike& strike : strikes_) StrikeLink(strike, work.link);
    if (!accepted) return false;
    link.has_drawn = false;
    link.fate.reset();
    return true;
  }

  void StrikeOperation(Strike strike, Link& link) {
    if (strike.moment == Moment::kAny) {
      strike.moment = static_cast<Moment>(1 + injector_->random().Below(3));
    }
    switch (strike.fault) {
      case Fault::kCompletionError:
      case Fault::kLostAck: link.fate = strike; break;
      case Fault::kCorrupt: link.corrupts = true; break;
      case Fault::kDelay: delay_.StallUntil(Later(now_, strike.duration)); break;
      case Fault::kReorder: reorder_by_ = strike.duration; break;
      case Fault::kDuplicate: duplicate_after_ = strike.duration; break;
      case Fault::kPartialPost: link.refuses_once = true; break;
      case Fault::kTryAgain: link.refuses_until = Later(now_, strike.duration); break;
      default: break;
    }
  }

  bool Execute(Work work, Link& link) {
    if (link.removed) {
      link.vanished.push_back(work.id);
      return true;
    }
    const bool fails = link.fate && link.fate->fault == Fault::kCompletionError;
    const Moment moment = fails ? link.fate->moment : Moment::kAny;
    if (moment == Moment::kFlush) Sever(work.link, link.fate->status);
    if (link.down || moment == Moment::kBefore) {
      Complete(work.link, work.id, link.down ? WorkError::kFlushed : link.fate->status);
      return true;
    }
    const uint64_t id = work.id;
    work.id =
        ops_.Insert({.id = id, .fate = link.fate, .reported = moment == Moment::kDuring}).Pack();
    if (inner_->Post({&work, 1}) == 0) {
      ops_.Take(Id<Op>::Unpack(work.id));
      return false;
    }
    ++link.inner_outstanding;
    if (work.opcode == Opcode::kRead && !work.local.empty() && work.local[0].bytes > 0 &&
        !untouchable_.contains(work.local[0].region) && std::exchange(link.corrupts, false)) {
      ops_[Id<Op>::Unpack(work.id)].to_corrupt =
          work.local[0].data + injector_->random().Below(work.local[0].bytes);
    }
    if (moment == Moment::kDuring) Complete(work.link, id, link.fate->status);
    return true;
  }

  void StrikeLink(const Strike& strike, LinkId id) {
    Link& link = links_.at(id);
    if (strike.fault == Fault::kLinkDown) Sever(id, WorkError::kRetryExceeded);
    if (strike.fault == Fault::kAvRemove && !link.down && !std::exchange(link.removed, true)) {
      // Not at once, or the fence would replace the endpoint before its entry could be used again.
      delay_.Push({.kind = Kind::kLinkDown, .error = WorkError::kUnreachable, .link = id},
                  Later(now_, strike.duration));
      link.down = true;
      MaybeFreeAddress(id, link);
    }
    if (strike.fault == Fault::kPortDown) {
      port_down_until_[strike.place.rail] = Later(now_, strike.duration);
    }
    if (strike.fault != Fault::kPortDown && strike.fault != Fault::kPeerRebuild) return;
    const LinkPlace struck{.peer = strike.fault == Fault::kPortDown ? 0 : link.place.peer,
                           .rail = strike.place.rail};
    for (const auto& [other, state] : links_) {
      if (struck.Includes(state.place)) Sever(other, WorkError::kUnreachable);
    }
  }

  // The entry really goes, so that the next peer gets its number. Work that is in flight lands
  // first.
  void MaybeFreeAddress(LinkId id, Link& link) {
    if (link.inner_outstanding == 0) {
      CloseInner(id, link, link.inner_failed ? Quiet::kNo : Quiet::kYes);
    }
  }

  void Sever(LinkId id, WorkError error) {
    Link& link = links_.at(id);
    ReportDown(id, link, error);
    CloseInner(id, link, Quiet::kNo);
  }

  void ReportDown(LinkId id, Link& link, WorkError error) {
    if (!std::exchange(link.down, true)) {
      delay_.Push({.kind = Kind::kLinkDown, .error = error, .link = id});
    }
  }

  void CloseInner(LinkId id, Link& link, Quiet quiet) {
    if (std::exchange(link.inner_closing, true)) return;
    inner_->CloseLink(id, quiet);
    if (link.closing) return;
    for (auto& [grant, lent] : grants_) lent.outlived_link |= lent.link == id;
  }

  void Complete(LinkId link, uint64_t id, WorkError error, TimePoint due = {}) {
    delay_.Push({.kind = Kind::kCompleted, .error = error, .link = link, .id = id}, due);
  }

  void MaybeReportClosed(LinkId id) {
    const Link& link = links_.at(id);
    if (!link.closing || !link.inner_closed) return;
    for (const uint64_t op : link.vanished) Complete(id, op, WorkError::kFlushed);
    delay_.Push({.kind = Kind::kLinkClosed, .link = id});
    links_.erase(id);
  }

  void OnEvent(const DeviceEvent& event) {
    switch (event.kind) {
      case Kind::kCompleted: OnCompleted(event); return;
      case Kind::kReceived:
        if (duplicate_after_ > Duration::zero()) {
          delay_.Push(event, Later(now_, std::exchange(duplicate_after_, {})));
        }
        [[fallthrough]];
      case Kind::kWritten: delay_.Push(event, Later(now_, std::exchange(reorder_by_, {}))); return;
      case Kind::kLinkOpened:
        if (event.result->status.ok()) links_[event.link].place = opening_.at(event.link);
        opening_.erase(event.link);
        [[fallthrough]];
      case Kind::kRegistered:
      case Kind::kDeregistered:
      case Kind::kMoved:
      case Kind::kKeyExpiring:
      case Kind::kRevoked: delay_.Push(event); return;
      case Kind::kGranted:
        if (!event.result->status.ok()) grants_.erase(event.grant);
        delay_.Push(event);
        return;
      case Kind::kLinkClosed:
        links_.at(event.link).inner_closed = true;
        MaybeReportClosed(event.link);
        return;
      case Kind::kLinkUp:
      case Kind::kLinkDown:
      case Kind::kLinkExpiring: break;
    }
    Link& link = links_.at(event.link);
    if (!link.down) delay_.Push(event);
    link.up = link.up || event.kind == Kind::kLinkUp;
    link.down = link.down || event.kind == Kind::kLinkDown;
  }

  void OnCompleted(DeviceEvent event) {
    const Op op = ops_.Take(Id<Op>::Unpack(event.id));
    Link& link = links_.at(event.link);
    --link.inner_outstanding;
    link.inner_failed = link.inner_failed || event.error != WorkError::kNone;
    if (link.removed) MaybeFreeAddress(event.link, link);
    if (op.reported) return;
    if (op.to_corrupt != nullptr) *op.to_corrupt ^= std::byte{1};
    if (link.removed) {
      link.vanished.push_back(op.id);
    } else if (op.fate && event.error == WorkError::kNone) {
      Complete(event.link, op.id, op.fate->status, Later(now_, op.fate->duration));
    } else {
      event.id = op.id;
      delay_.Push(event, Later(now_, std::exchange(reorder_by_, {})));
    }
  }

  const std::unique_ptr<Device> inner_;
  const std::shared_ptr<Injector> injector_;
  TimePoint now_;
  std::map<uint64_t, uint64_t> peers_;   // Their numbers, from 1, in the order of first contact.
  std::map<LinkId, LinkPlace> opening_;  // No fault strikes them yet.
  std::map<LinkId, Link> links_;
  std::map<GrantId, Lent> grants_;
  std::map<std::string_view, CommandResult> failures_;  // One for each message.
  uint32_t failed_commands_ = 0;
  // Our own ids go down, because an operation may be reported while the device still has it.
  SlotMap<Id<Op>, Op> ops_;
  std::set<RegionId> untouchable_;  // By the processor.
  EventDelay delay_;
  std::vector<Strike> strikes_;
  std::array<TimePoint, kMaxRails + 1> port_down_until_;  // For all rails, then for each.
  Duration reorder_by_{};                                 // For the next completion or arrival.
  Duration duplicate_after_{};                            // For the next message.
};

}  // namespace

std::unique_ptr<Device> MakeFaultyDevice(std::unique_ptr<Device> inner,
                                         std::shared_ptr<Injector> injector) {
  return std::make_unique<FaultyDevice>(std::move(inner), std::move(injector));
}

}  // namespace fenceline::internal
