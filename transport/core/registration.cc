#include "transport/core/registration.h"
#include "transport/core/handle.h"

#include <cstdint>
#include <utility>

namespace fenceline {
namespace internal {

Result<Registration*> Registration::Of(const Memory& memory, const Loop& loop) {
  Registration* registration = Access::registration(memory).get();
  if (registration == nullptr || registration->loop_.get() != &loop || registration->ending_) {
    return Status(Code::kInvalidArgument,
                  "the memory is not registered with this engine; use its Register()");
  }
  return registration;
}

Result<Registration*> Registration::OfHost(const Memory& memory, const Loop& loop) {
  Result<Registration*> registration = Of(memory, loop);
  if (!registration.ok() || (*registration)->range_.is_host()) return registration;
  return Status(Code::kInvalidArgument,
                "only batch transfer takes GPU or dma-buf memory; give host memory here");
}

bool Registration::Contains(Bytes part) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(bytes().data());
  return part.empty() || (offset <= bytes().size() && part.size() <= bytes().size() - offset);
}

void Registration::End() {
  ending_ = true;
  TaskGroup no_callbacks;
  const auto returned = [&] { return loans_.empty(); };
  // A recall may break a lane that others use, and most loans end by themselves in a moment.
  const TimePoint grace = Later(loop_->Tick(), loop_->core().settings().drain_timeout);
  Recall(false);
  loop_->Finish(no_callbacks, grace, returned);
  Recall(true);
  loop_->Finish(no_callbacks, kNever, returned);
  Core& core = loop_->core();
  core.Ungrant(region_);
  loop_->Finish(no_callbacks, kNever, [&] { return !core.granted(region_); });
  core.Deregister(region_);
}

// A recall may return any loan, and free it.
void Registration::Recall(bool all) {
  for (size_t left = loans_.size(); left > 0 && !loans_.empty(); --left) {
    Loan& loan = *loans_.PopFront();
    loans_.PushBack(loan);
    if (all || !loan.ends_by_itself()) loan.Recall();
  }
}

}  // namespace internal

Memory& Memory::operator=(Memory&& other) noexcept {
  Memory old(std::move(other));
  std::swap(registration_, old.registration_);
  return *this;
}

Memory::~Memory() { internal::EndHandle(registration_); }

std::span<std::byte> Memory::bytes() const {
  return registration_ != nullptr ? registration_->bytes() : std::span<std::byte>();
}

}  // namespace fenceline
