#include "transport/transfer/exposure.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/transfer/agent.h"

namespace fenceline::internal {
namespace {

// Their table must fit in a record.
constexpr size_t kMaxKeys = 2 * kMaxRegions;

std::optional<uint32_t> FindRepeat(std::span<const uint32_t> pages) {
  std::vector<bool> is_listed(size_t{std::ranges::max(pages)} + 1);
  for (const uint32_t page : pages) {
    if (is_listed[page]) return page;
    is_listed[page] = true;
  }
  return std::nullopt;
}

}  // namespace

Exposure::Exposure(TransferAgent& agent)
    : Counted(agent.core()),
      Output(agent.consumer(), *this, TransferAgent::kExposureReturned),
      Lease(agent.core()),
      agent_(agent),
      id_(agent.NewName()) {}

Status Exposure::FindParts(const Memory& memory, transfer::Access access,
                           std::optional<Bytes> part) {
  const Result<Region*> first = Region::FirstOf(memory, core());
  if (!first.ok()) return first.status();
  if (part && part->empty()) {
    return {Code::kInvalidArgument,
            "`part` is empty; give at least one byte, or leave it out for all of the memory"};
  }
  size_t keys = 0;
  for (size_t index = 0; index < (*first)->count(); ++index) {
    Region& region = (**first)[index];
    if (part && !region.Contains(*part)) continue;
    if (region.range().read_only && access != transfer::Access::kRead) {
      return {Code::kInvalidArgument, "the memory is read_only; expose it with Access::kRead"};
    }
    if (Status status = region.CheckAllocated(); !status.ok()) return status;
    keys += 1 + region.bytes().size() / core().limits().max_grant_bytes;
    const Segment bytes = region.Part(part.value_or(region.bytes()));
    parts_.push_back({.region = &region, .bytes = {bytes.data, bytes.bytes}});
  }
  if (keys > kMaxKeys) {
    return Failure(Code::kUnsupported,
                   "the memory would need more than {} keys on this device; register it in parts",
                   kMaxKeys);
  }
  if (!parts_.empty()) return {};
  return {Code::kInvalidArgument, "`part` lies outside the memory; register all of it"};
}

void Exposure::Begin(const Memory& memory, transfer::Access access) {
  Lend(Region::Behind(memory), agent_.get());
  rights_ = static_cast<Rights>(access);
  agent_->target().Add(*this);
}

Status Exposure::Expose(std::string_view name, const Memory& memory, transfer::Access access,
                        std::optional<Bytes> part) {
  if (Status status = FindParts(memory, access, part); !status.ok()) return status;
  if (name.empty() || name.size() > transfer::kMaxNameBytes || Ticket::IsOne(name)) {
    return Failure(
        Code::kInvalidArgument,
        "'{}' cannot name a segment; give 1 to {} bytes that do not start as a ticket does",
        Printable(name, 64), transfer::kMaxNameBytes);
  }
  if (agent_->target().Named(name) != nullptr) {
    return Failure(Code::kInvalidArgument, "'{}' is exposed already; take that back first",
                   Printable(name));
  }
  name_ = name;
  Begin(memory, access);
  return {};
}

Status Exposure::LendPages(const Memory& memory, size_t page_bytes, std::span<const uint32_t> pages,
                           transfer::Access access, std::optional<Bytes> part) {
  if (Status status = FindParts(memory, access, part); !status.ok()) return status;
  if (Status status = Region::Behind(memory).CheckEqualSizes(); !status.ok()) return status;
  if (page_bytes == 0 || pages.empty() || pages.size() > transfer::kMaxBlocks) {
    return Failure(Code::kInvalidArgument,
                   "cannot lend {} pages of {} bytes; lend 1 to {}, not empty", pages.size(),
                   page_bytes, transfer::kMaxBlocks);
  }
  const size_t count = parts_.front().bytes.size() / page_bytes;
  if (const uint32_t last = std::ranges::max(pages); last >= count) {
    return Failure(Code::kInvalidArgument, "there is no page {}; the memory has {} pages of {}",
                   last, count, FormatSize(page_bytes));
  }
  if (const auto twice = access != transfer::Access::kRead ? FindRepeat(pages) : std::nullopt) {
    return Failure(Code::kInvalidArgument,
                   "page {} is listed twice, so one write would replace another; lend each once, "
                   "and leave padding out",
                   *twice);
  }
  const Ticket ticket{.incarnation = core().incarnation(),
                      .exposure = id_,
                      .page_bytes = page_bytes,
                      .pages = {pages.begin(), pages.end()},
                      .regions = static_cast<uint32_t>(parts_.size())};
  name_ = ticket.ToString();
  digest_ = ticket.Digest();
  Begin(memory, access);
  return {};
}

Status Exposure::TakeBack() {
  if (agent_->closed()) return AgentClosed();
  if (std::exchange(was_taken_back_, true)) {
    return {Code::kInvalidArgument,
            "it was taken back already; wait for that take-back, or end the exposure"};
  }
  lent() ? End() : Emit();
  return {};
}

// The kStop must precede the answers to those notifications.
void Exposure::OnWanted() {
  End();
  for (Delivery& delivery : undelivered) delivery.Settle(Seen::kTooLate);
}

void Exposure::End() {
  if (std::exchange(ending_, true)) return;
  agent_->target().Remove(*this);
  for (const auto& [key, session] : users) session->Tell(TransferRecord::kStop, key.second);
  Recall();
}

void Exposure::OnReturned() {
  if (was_taken_back_) Emit();
}

}  // namespace fenceline::internal
