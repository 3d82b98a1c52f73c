#include "transport/core/region.h"

#include <cstdint>
#include <set>
#include <utility>

#include "transport/base/errors.h"
#include "transport/core/core.h"

namespace fenceline::internal {

Region::Region(Core& core, const MemoryRange& range, Pages pages)
    : Counted(core),
      near_rails(range.near_rails),
      range_(range),
      pages_(std::move(pages)),
      id_(core.device().Register(range)) {
  core.regions_[id_] = *this;
}

Result<Region*> Region::Allocate(Core& core, size_t bytes, MemoryRange like) {
  Result<Pages> pages = Pages::Allocate(bytes);
  if (!pages.ok()) return pages.status();
  like.bytes = pages->bytes().first(bytes);
  return &New<Region>(core, like, std::move(*pages));
}

Result<Region*> Region::FirstOf(const Memory& memory, const Core& core) {
  if (memory.handle_ && &memory.handle_->core() == &core && !memory.handle_->ending_) {
    return &*memory.handle_;
  }
  return Status(Code::kInvalidArgument,
                "the memory is not registered with this engine; use its Register()");
}

Result<Region*> Region::Of(const Memory& memory, const Core& core) {
  Result<Region*> region = FirstOf(memory, core);
  if (!region.ok() || (*region)->others_.empty()) return region;
  return Status(Code::kInvalidArgument,
                "only batch transfer takes memory of several regions; register this one alone");
}

Result<Region*> Region::OfHost(const Memory& memory, const Core& core) {
  Result<Region*> region = Of(memory, core);
  if (!region.ok() || (*region)->range_.is_host()) return region;
  return Status(
      Code::kInvalidArgument,
      "only batch transfer and token access take GPU or dma-buf memory; give host memory here");
}

Status Region::CheckEqualSizes() const {
  for (const Shared<Region>& other : others_) {
    if (other->bytes().size() == bytes().size()) continue;
    return Failure(Code::kInvalidArgument,
                   "region {} has {} bytes and region 0 has {}, so one list of pages cannot serve "
                   "both; register the layers of each size as a Memory of their own",
                   &other - others_.data() + 1, other->bytes().size(), bytes().size());
  }
  return {};
}

Status Region::CheckAllocated() const {
  if (range_.is_allocated == nullptr || range_.is_allocated(range_)) return {};
  return Failure(Code::kInvalidArgument,
                 "the GPU memory at {} was freed while it was registered; end its Memory first",
                 static_cast<void*>(bytes().data()));
}

bool Region::Contains(Bytes part) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(bytes().data());
  return part.empty() || (offset <= bytes().size() && part.size() <= bytes().size() - offset);
}

Result<size_t> Region::SizeOf(std::span<const Bytes> pieces) const {
  size_t bytes = 0;
  for (const Bytes& piece : pieces) {
    if (!Contains(piece)) {
      return Failure(Code::kInvalidArgument,
                     "piece {} lies outside the registered memory; register all of it",
                     &piece - pieces.data());
    }
    bytes += piece.size();
  }
  return bytes;
}

// Asking for one may return any other.
void Region::AskForLeases(bool also_those_that_end_by_themselves) {
  ending_ = true;
  for (size_t left = leases_.size(); left > 0 && !leases_.empty(); --left) {
    Lease& lease = *leases_.PopFront();
    leases_.PushBack(lease);
    if (also_those_that_end_by_themselves || !lease.ends_by_itself()) lease.OnWanted();
  }
}

void Region::Close() {
  // A lane looks at all of its grants, so it is told once.
  std::set<LaneId> users;
  for (size_t index = 0; index < count(); ++index) {
    Region& region = (*this)[index];
    region.ending_ = region.closing_ = true;
    if (region.deregistered()) continue;
    for (const auto& user : region.users_) users.insert(user.first);
  }
  for (const LaneId user : users) core().lanes_[user]->AdvanceCommands();
  for (size_t index = 0; index < count(); ++index) (*this)[index].MaybeDeregister();
}

void Region::RemoveUser(LaneId lane) {
  if (--users_.at(lane) == 0) users_.erase(lane);
  MaybeDeregister();
}

void Region::OnRegistered(const CommandResult& result) {
  if (!result.warning.empty()) core().reporter().Log(LogLevel::kWarning, "{}", result.warning);
  const Status& status = status_ = result.status;
  state_ = status.ok() ? State::kRegistered : State::kGone;
  status.ok() ? void(core().counters().registered_bytes += bytes().size())
              : void(core().regions_.erase(id_));
  for (const auto& user : std::map(users_)) core().lanes_[user.first]->AdvanceCommands();
  MaybeDeregister();
  if (const Shared<Machine> watcher = std::move(watcher_)) watcher->OnRegistered(*this);
}

void Region::MaybeDeregister() {
  if (!closing_ || state_ != State::kRegistered || !users_.empty()) return;
  state_ = State::kDeregistering;
  core().device().Deregister(id_);
}

void Region::OnDeregistered() {
  if (!registering()) core().counters().registered_bytes -= bytes().size();
  state_ = State::kGone;
  watcher_ = nullptr;
  core().regions_.erase(id_);
}

}  // namespace fenceline::internal
