#include "transport/transfer/exposure.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/transfer/agent.h"

namespace fenceline::internal {
namespace {

// Their table must fit in a record.
constexpr size_t kMaxKeys = 16384;

}  // namespace

Exposure::Exposure(TransferAgent& agent)
    : Counted(agent.core()),
      Output(agent.consumer(), *this, TransferAgent::kExposureReturned),
      Lease(agent.core()),
      agent_(agent),
      id_(agent.NewName()) {}

Status Exposure::Check(const Memory& memory, transfer::Access access, Bytes part) const {
  const Result<Region*> region = Region::Of(memory, core());
  if (!region.ok()) return region.status();
  if ((*region)->range().read_only && access != transfer::Access::kRead) {
    return {Code::kInvalidArgument, "the memory is read_only; expose it with Access::kRead"};
  }
  if ((*region)->bytes().size() / kMaxKeys >= core().limits().max_grant_bytes) {
    return Failure(Code::kUnsupported,
                   "the memory would need more than {} keys on this device; register it in parts",
                   kMaxKeys);
  }
  if (part.empty()) {
    return {Code::kInvalidArgument,
            "`part` is empty; give at least one byte, or leave it out for all of the memory"};
  }
  if ((*region)->Contains(part)) return {};
  return {Code::kInvalidArgument, "`part` lies outside the memory; register all of it"};
}

void Exposure::Begin(const Memory& memory, transfer::Access access, Bytes part) {
  Lend(Region::Behind(memory), agent_.get());
  bytes_ = {region().Part(part).data, part.size()};
  rights_ = static_cast<Rights>(access);
  agent_->target().Add(*this);
}

Status Exposure::Expose(std::string_view name, const Memory& memory, transfer::Access access,
                        Bytes part) {
  if (Status status = Check(memory, access, part); !status.ok()) return status;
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
  Begin(memory, access, part);
  return {};
}

Status Exposure::LendPages(const Memory& memory, size_t page_bytes, std::span<const uint32_t> pages,
                           transfer::Access access, Bytes part) {
  if (Status status = Check(memory, access, part); !status.ok()) return status;
  if (page_bytes == 0 || pages.empty() || pages.size() > transfer::kMaxBlocks) {
    return Failure(Code::kInvalidArgument,
                   "cannot lend {} pages of {} bytes; lend 1 to {}, not empty", pages.size(),
                   page_bytes, transfer::kMaxBlocks);
  }
  const size_t count = part.size() / page_bytes;
  if (const uint32_t last = std::ranges::max(pages); last >= count) {
    return Failure(Code::kInvalidArgument, "there is no page {}; the memory has {} pages of {}",
                   last, count, FormatSize(page_bytes));
  }
  const Ticket ticket{.incarnation = core().incarnation(),
                      .exposure = id_,
                      .page_bytes = page_bytes,
                      .pages = {pages.begin(), pages.end()}};
  name_ = ticket.ToString();
  digest_ = ticket.Digest();
  Begin(memory, access, part);
  return {};
}

Status Exposure::TakeBack() {
  if (agent_->closed()) return AgentClosed();
  if (std::exchange(was_taken_back_, true)) {
    return {Code::kInvalidArgument, "it is being taken back already; wait for that callback"};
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
