#include "fault/checker.h"

#include <algorithm>
#include <utility>

namespace fenceline::internal {
namespace {

using Kind = DeviceEvent::Kind;

bool Within(std::span<const std::byte> part, const std::byte* data, size_t bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(data);
  return offset <= bytes && part.size() <= bytes - offset;
}

}  // namespace

void Checker::Blame(const char* who, const char* what) const { report_(std::string(who) + what); }

Checker::Link* Checker::OpenLinkOf(LinkId id) {
  const auto found = links_.find(id);
  const Phase phase = found == links_.end() ? Phase::kEnding : found->second.phase;
  const bool is_open = Transport(phase != Phase::kStarting, "used a link before it had opened") &&
                       Transport(phase == Phase::kUsable,
                                 "used a link that it had closed, or that had failed to open");
  return is_open ? &found->second : nullptr;
}

bool Checker::IsRegistered(const Segment& segment, const Link& link) const {
  const auto found = regions_.find(segment.region);
  if (!Transport(found != regions_.end() && found->second.phase == Phase::kUsable,
                 "used a region that was not registered yet, or no longer")) {
    return false;
  }
  const Region& region = found->second;
  return Transport(Within({segment.data, segment.bytes}, region.bytes.data(), region.bytes.size()),
                   "used memory outside its registered region") &&
         Transport(!region.rail || region.rail == link.rail,
                   "used a region on a rail that it was not registered for");
}

template <typename Predicate>
bool Checker::AnyLoan(const Predicate& predicate) const {
  const auto matches = [&](const Loan& loan) {
    return std::ranges::any_of(loan.segments,
                               [&](const Segment& segment) { return predicate(loan, segment); });
  };
  return std::ranges::any_of(ops_, [&](const auto& op) { return matches(op.second); }) ||
         std::ranges::any_of(links_, [&](const auto& link) {
           return std::ranges::any_of(link.second.failed, matches);
         });
}

bool Checker::IsLent(std::span<const std::byte> bytes, bool is_write) const {
  return AnyLoan([&](const Loan& loan, const Segment& segment) {
    return loan.is_destination == is_write && Within(bytes, segment.data, segment.bytes);
  });
}

// An operation that is older than the grant was meant for whatever had these addresses before.
bool Checker::IsGranted(std::span<const std::byte> bytes, bool is_write, std::string_view initiator,
                        TimePoint posted) const {
  return std::ranges::any_of(grants_, [&](const auto& entry) {
    const GrantRecord& grant = entry.second;
    return grant.phase != Phase::kStarting && grant.since <= posted &&
           (grant.peer == nullptr || *grant.peer == initiator) &&
           Allows(grant.rights, is_write ? Rights::kWrite : Rights::kRead) &&
           Within(bytes, grant.range.data, grant.range.bytes);
  });
}

std::vector<std::span<const std::byte>> Checker::Regions() const {
  std::vector<std::span<const std::byte>> all;
  all.reserve(regions_.size());
  for (const auto& entry : regions_) all.emplace_back(entry.second.bytes);
  return all;
}

RegionId Checker::Register(const MemoryRange& memory) {
  if (!Transport(memory.rail.value_or(0) < limits().rails(), "named a rail that does not exist")) {
    return {};
  }
  const RegionId region = inner_->Register(memory);
  Inner(regions_.emplace(region, Region{.bytes = memory.bytes, .rail = memory.rail}).second,
        "gave out a live region's id");
  return region;
}

void Checker::Deregister(RegionId region) {
  const bool in_use =
      AnyLoan([&](const Loan&, const Segment& segment) { return segment.region == region; }) ||
      std::ranges::any_of(grants_,
                          [&](const auto& grant) { return grant.second.range.region == region; });
  Transport(!in_use, "deregistered memory that was still lent or granted");
  if (Transport(IsIn(Phase::kUsable, regions_, region),
                "deregistered a region twice, or one that was not registered")) {
    regions_[region].phase = Phase::kEnding;
    inner_->Deregister(region);
  }
}

GrantId Checker::Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) {
  const Segment range{.data = bytes.data(), .bytes = bytes.size(), .region = region};
  const Link* open = OpenLinkOf(link);
  if (open == nullptr || !IsRegistered(range, *open)) return {};
  const GrantId grant = inner_->Grant(link, region, bytes, rights);
  const GrantRecord record{
      .range = range, .rights = rights, .peer = open->is_public ? nullptr : open->peer};
  Inner(grants_.emplace(grant, record).second, "gave out a live grant's id");
  return grant;
}

void Checker::Revoke(GrantId grant, Quiet quiet) {
  if (Transport(IsIn(Phase::kUsable, grants_, grant),
                "revoked a grant twice, or one that was not granted")) {
    grants_[grant].phase = Phase::kEnding;
    inner_->Revoke(grant, quiet);
  }
}

LinkId Checker::OpenLink(const LinkOptions& options) {
  if (!Transport(options.rail < limits().rails(), "named a rail that does not exist")) return {};
  const LinkId link = inner_->OpenLink(options);
  const auto [entry, is_new] = links_.try_emplace(link);
  Inner(is_new, "gave out a live link's id");
  entry->second.rail = options.rail;
  entry->second.is_public = options.public_key.has_value();
  return link;
}

Status Checker::Connect(LinkId link, std::string_view remote_address) {
  const Link* open = OpenLinkOf(link);
  if (open == nullptr) return {Code::kInvalidArgument, "the call breaks the device contract"};
  *open->peer = remote_address;
  return inner_->Connect(link, remote_address);
}

void Checker::CloseLink(LinkId id, Quiet quiet) {
  Link* link = OpenLinkOf(id);
  if (link == nullptr) return;
  link->phase = Phase::kEnding;
  Transport(quiet == Quiet::kNo || (link->outstanding == 0 && link->failed.empty()),
            "closed a link as quiet while its work could still land");
  inner_->CloseLink(id, quiet);
}

bool Checker::IsValid(const Work& work) {
  size_t bytes = 0;
  for (const Segment& segment : work.local) bytes += segment.bytes;
  const Limits& most = limits();
  const bool offered = work.opcode == Opcode::kSend ||
                       (work.opcode == Opcode::kRead ? most.can_read : most.can_write);
  const Link* link = OpenLinkOf(work.link);
  return link != nullptr && Transport(link->up, "posted before the link was up") &&
         Transport(!ops_.contains(work.id), "used the id of an operation in flight") &&
         Transport(offered && (!work.has_immediate || work.opcode == Opcode::kWrite),
                   "posted what the device does not offer") &&
         Transport(work.local.size() <= most.max_segments &&
                       bytes <= (work.opcode == Opcode::kSend ? most.max_send_bytes
                                                              : most.max_transfer_bytes),
                   "posted more than the device's limits allow") &&
         std::ranges::all_of(work.local,
                             [&](const Segment& segment) { return IsRegistered(segment, *link); });
}

size_t Checker::Post(std::span<const Work> batch) {
  batch = {batch.begin(),
           std::ranges::find_if_not(batch, [&](const Work& work) { return IsValid(work); })};
  size_t accepted = batch.empty() ? 0 : inner_->Post(batch);
  if (!Inner(accepted <= batch.size(), "accepted more than it was offered")) {
    accepted = batch.size();
  }
  for (const Work& work : batch.first(accepted)) NotePost(work);
  return accepted;
}

void Checker::NotePost(const Work& work) {
  if (!spare_ops_.empty()) {
    spare_ops_.back().key() = work.id;
    ops_.insert(std::move(spare_ops_.back()));
    spare_ops_.pop_back();
  }
  Loan& loan = ops_[work.id];
  loan.segments.assign(work.local.begin(), work.local.end());
  loan.is_destination = work.opcode == Opcode::kRead;
  loan.link = work.link;
  ++links_[work.link].outstanding;
  if (on_post_) on_post_(work);
}

std::span<const DeviceEvent> Checker::Poll(TimePoint now, bool sweep) {
  const std::span<const DeviceEvent> events = inner_->Poll(now, sweep);
  return events.empty() ? events : Sift(events);
}

[[gnu::noinline]] std::span<const DeviceEvent> Checker::Sift(std::span<const DeviceEvent> events) {
  events_.clear();
  for (const DeviceEvent& event : events) {
    if (Note(event)) events_.push_back(event);
  }
  return events_;
}

template <typename Records, typename Key>
bool Checker::NoteStarted(Records& records, Key id, const CommandResult* result) {
  if (!Inner(IsIn(Phase::kStarting, records, id),
             "ended a command twice, or one that it was not given") ||
      !Inner(result != nullptr, "ended a command with no result")) {
    return false;
  }
  records[id].phase = Phase::kUsable;
  if (!result->status.ok()) records.erase(id);
  return true;
}

template <typename Records, typename Key>
bool Checker::NoteEnded(Records& records, Key id, const char* otherwise) {
  return Inner(IsIn(Phase::kEnding, records, id), otherwise) && records.erase(id) == 1;
}

bool Checker::Note(const DeviceEvent& event) {
  switch (event.kind) {
    case Kind::kCompleted: return NoteCompletion(event);
    case Kind::kReceived:
      return Inner(event.message.size() <= limits().max_send_bytes,
                   "delivered a message beyond its limit");
    case Kind::kWritten:
      return Inner(!grants_.empty(), "announced a write when nothing was granted");
    case Kind::kRegistered: return NoteStarted(regions_, event.region, event.result);
    case Kind::kDeregistered:
      return NoteEnded(regions_, event.region, "deregistered a region unasked");
    case Kind::kGranted:
      if (IsIn(Phase::kStarting, grants_, event.grant)) grants_[event.grant].since = clock_();
      return NoteStarted(grants_, event.grant, event.result);
    case Kind::kRevoked:
      return NoteEnded(grants_, event.grant, "reported a revoke that was not asked for");
    case Kind::kLinkOpened: return NoteStarted(links_, event.link, event.result);
    case Kind::kMoved: return true;
    case Kind::kKeyExpiring:
      return Inner(limits().rotates_keys && grants_.contains(event.grant) &&
                       !IsIn(Phase::kStarting, grants_, event.grant),
                   "said that a key expires which it had not granted");
    case Kind::kLinkUp:
    case Kind::kLinkDown:
    case Kind::kLinkExpiring:
    case Kind::kLinkClosed: break;
  }
  return NoteLinkEvent(event);
}

bool Checker::NoteLinkEvent(const DeviceEvent& event) {
  const auto found = links_.find(event.link);
  if (!Inner(found != links_.end(), "spoke of a link after it had closed")) return false;
  Link& link = found->second;
  if (!Inner(link.phase != Phase::kStarting, "spoke of a link before it had opened")) return false;
  if (event.kind == Kind::kLinkUp) {
    return Inner(!std::exchange(link.up, true), "brought a link up twice");
  }
  if (event.kind != Kind::kLinkClosed) return true;
  return Inner(link.phase == Phase::kEnding, "closed a link unasked") &&
         Inner(link.outstanding == 0, "closed a link while it owed a completion") &&
         links_.erase(event.link) == 1;
}

bool Checker::NoteCompletion(const DeviceEvent& event) {
  const auto op = ops_.find(event.id);
  if (!Inner(op != ops_.end() && op->second.link == event.link,
             "completed an operation twice, or one that it had not accepted")) {
    return false;
  }
  Link& link = links_[event.link];
  --link.outstanding;
  if (event.error != WorkError::kNone) link.failed.push_back(std::move(op->second));
  spare_ops_.push_back(ops_.extract(op));
  return true;
}

}  // namespace fenceline::internal
