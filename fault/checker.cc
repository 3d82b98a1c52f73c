#include "fault/checker.h"

#include <algorithm>
#include <utility>

namespace fenceline::internal {
namespace {

bool Within(std::span<const std::byte> part, const std::byte* data, size_t bytes) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(data);
  return offset <= bytes && part.size() <= bytes - offset;
}

Status Unchecked() { return {Code::kInvalidArgument, "the call breaks the device contract"}; }

}  // namespace

bool Checker::Transport(bool holds, const char* otherwise) const {
  if (!holds) report_(std::string("the transport ") + otherwise);
  return holds;
}

bool Checker::Inner(bool holds, const char* otherwise) const {
  if (!holds) report_(std::string("the device ") + otherwise);
  return holds;
}

bool Checker::IsOpen(LinkId link) const {
  const auto found = links_.find(link);
  return Transport(found != links_.end() && !found->second.closing,
                   "used a link that it had closed");
}

bool Checker::IsRegistered(const Segment& segment) const {
  const auto region = regions_.find(segment.region);
  return Transport(region != regions_.end() && Within({segment.data, segment.bytes},
                                                      region->second.data(), region->second.size()),
                   "used memory outside its registered region");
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
    return grant.since <= posted && *grant.peer == initiator &&
           Allows(grant.rights, is_write ? Rights::kWrite : Rights::kRead) &&
           Within(bytes, grant.range.data, grant.range.bytes);
  });
}

Result<RegionId> Checker::Register(const MemoryRange& memory) {
  Result<RegionId> region = inner_->Register(memory);
  if (region.ok()) {
    Inner(regions_.emplace(*region, memory.bytes).second, "gave out a live region's id");
  }
  return region;
}

void Checker::Deregister(RegionId region) {
  const bool in_use =
      AnyLoan([&](const Loan&, const Segment& segment) { return segment.region == region; }) ||
      std::ranges::any_of(grants_,
                          [&](const auto& grant) { return grant.second.range.region == region; });
  Transport(!in_use, "deregistered memory that was still lent or granted");
  if (Transport(regions_.erase(region) == 1, "deregistered a region twice")) {
    inner_->Deregister(region);
  }
}

Result<Granted> Checker::Grant(LinkId link, RegionId region, std::span<std::byte> bytes,
                               Rights rights) {
  const Segment range{.data = bytes.data(), .bytes = bytes.size(), .region = region};
  if (!IsOpen(link) || !IsRegistered(range)) return Unchecked();
  Result<Granted> granted = inner_->Grant(link, region, bytes, rights);
  if (granted.ok()) {
    Inner(grants_
              .emplace(granted->id, GrantRecord{.range = range,
                                                .rights = rights,
                                                .since = clock_(),
                                                .peer = links_[link].peer})
              .second,
          "gave out a live grant's id");
  }
  return granted;
}

void Checker::Revoke(GrantId grant, Quiet quiet) {
  const auto found = grants_.find(grant);
  if (Transport(found != grants_.end() && !std::exchange(found->second.revoking, true),
                "revoked a grant twice")) {
    inner_->Revoke(grant, quiet);
  }
}

Result<OpenedLink> Checker::OpenLink(const LinkOptions& options) {
  Result<OpenedLink> link = inner_->OpenLink(options);
  if (link.ok()) Inner(links_.try_emplace(link->id).second, "gave out a live link's id");
  return link;
}

Status Checker::Connect(LinkId link, std::string_view remote_address) {
  if (!IsOpen(link)) return Unchecked();
  *links_[link].peer = remote_address;
  return inner_->Connect(link, remote_address);
}

void Checker::CloseLink(LinkId id, Quiet quiet) {
  if (!IsOpen(id)) return;
  Link& link = links_[id];
  link.closing = true;
  Transport(quiet == Quiet::kNo || (link.outstanding == 0 && link.failed.empty()),
            "closed a link as quiet while its work could still land");
  inner_->CloseLink(id, quiet);
}

bool Checker::IsValid(const Work& work) const {
  size_t bytes = 0;
  for (const Segment& segment : work.local) bytes += segment.bytes;
  const Limits& most = limits();
  const bool offered = work.opcode == Opcode::kSend ||
                       (work.opcode == Opcode::kRead ? most.can_read : most.can_write);
  return IsOpen(work.link) && Transport(links_.at(work.link).up, "posted before the link was up") &&
         Transport(!ops_.contains(work.id), "used the id of an operation in flight") &&
         Transport(offered && (!work.has_notice || work.opcode == Opcode::kWrite),
                   "posted what the device does not offer") &&
         Transport(work.local.size() <= most.max_segments &&
                       bytes <= (work.opcode == Opcode::kSend ? most.max_send_bytes
                                                              : most.max_transfer_bytes),
                   "posted more than the device's limits allow") &&
         std::ranges::all_of(work.local,
                             [&](const Segment& segment) { return IsRegistered(segment); });
}

size_t Checker::Post(std::span<const Work> batch) {
  batch = {batch.begin(),
           std::ranges::find_if_not(batch, [&](const Work& work) { return IsValid(work); })};
  size_t accepted = batch.empty() ? 0 : inner_->Post(batch);
  if (!Inner(accepted <= batch.size(), "accepted more than it was offered")) {
    accepted = batch.size();
  }
  for (const Work& work : batch.first(accepted)) {
    ops_[work.id] = {.segments = {work.local.begin(), work.local.end()},
                     .is_destination = work.opcode == Opcode::kRead,
                     .link = work.link};
    ++links_[work.link].outstanding;
    if (on_post_) on_post_(work);
  }
  return accepted;
}

std::span<const DeviceEvent> Checker::Poll(TimePoint now, bool sweep) {
  events_.clear();
  for (const DeviceEvent& event : inner_->Poll(now, sweep)) {
    if (Note(event)) events_.push_back(event);
  }
  return events_;
}

bool Checker::Note(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  if (event.kind == Kind::kCompleted) return NoteCompletion(event);
  if (event.kind == Kind::kReceived) {
    return Inner(event.message.size() <= limits().max_send_bytes,
                 "delivered a message beyond its limit");
  }
  if (event.kind == Kind::kWritten) {
    return Inner(!grants_.empty(), "announced a write when nothing was granted");
  }
  if (event.kind == Kind::kRevoked) {
    const auto grant = grants_.find(event.grant);
    return Inner(grant != grants_.end() && grant->second.revoking,
                 "reported a revoke that was not asked for") &&
           grants_.erase(event.grant) == 1;
  }
  const auto link = links_.find(event.link);
  if (!Inner(link != links_.end(), "spoke of a link after it had closed")) return false;
  if (event.kind == Kind::kLinkUp) {
    return Inner(!std::exchange(link->second.up, true), "brought a link up twice");
  }
  if (event.kind != Kind::kLinkClosed) return true;
  return Inner(link->second.closing, "closed a link unasked") &&
         Inner(link->second.outstanding == 0, "closed a link while it owed a completion") &&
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
  ops_.erase(op);
  return true;
}

}  // namespace fenceline::internal
