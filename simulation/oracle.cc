#include "simulation/oracle.h"

#include <algorithm>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr size_t kMaxViolations = 100;

uintptr_t StartOf(std::span<const std::byte> bytes) {
  return reinterpret_cast<uintptr_t>(bytes.data());
}

}  // namespace

void Oracle::Watch(const Process& process, const Checker& checker, std::string machine) {
  processes_[&process] = {.checker = &checker, .machine = std::move(machine)};
}

void Oracle::Forbid(std::span<const std::byte> bytes) {
  if (bytes.empty()) return;
  forbidden_[StartOf(bytes)] = bytes.size();
  longest_forbidden_ = std::max(longest_forbidden_, bytes.size());
}

void Oracle::Allow(std::span<const std::byte> bytes) { forbidden_.erase(StartOf(bytes)); }

void Oracle::AllowRegistered(const Process& process) {
  for (const std::span<const std::byte> region : processes_.at(&process).checker->Regions()) {
    forbidden_.erase(forbidden_.lower_bound(StartOf(region)),
                     forbidden_.lower_bound(StartOf(region) + region.size()));
  }
}

void Oracle::ForbidToEarlierWork(std::span<const std::byte> bytes, TimePoint now) {
  handed_over_.emplace(now, bytes);
}

bool Oracle::WasHandedOverSince(std::span<const std::byte> bytes, TimePoint posted) const {
  return std::any_of(handed_over_.upper_bound(posted), handed_over_.end(), [&](const auto& entry) {
    return StartOf(entry.second) < StartOf(bytes) + bytes.size() &&
           StartOf(bytes) < StartOf(entry.second) + entry.second.size();
  });
}

bool Oracle::IsForbidden(std::span<const std::byte> bytes) const {
  const uintptr_t start = StartOf(bytes);
  return std::any_of(forbidden_.lower_bound(start - std::min(start, longest_forbidden_)),
                     forbidden_.lower_bound(start + bytes.size()),
                     [&](const auto& range) { return range.first + range.second > start; });
}

bool Oracle::Permits(const MemoryAccess& access) {
  const Watched& owner = processes_.at(&access.owner);
  const bool by_peer = !access.initiator.empty();
  const char* problem = nullptr;
  if (IsForbidden(access.bytes) || WasHandedOverSince(access.bytes, access.posted)) {
    problem = "which the application had been given back";
  } else if (by_peer && !owner.checker->IsGranted(access.bytes, access.is_write, access.initiator,
                                                  access.posted)) {
    problem = "for a peer that had no grant, or no longer";
  } else if (!by_peer && !owner.checker->IsLent(access.bytes, access.is_write)) {
    problem = "for an operation that had ended";
  }
  if (problem == nullptr) return true;
  Report(fmt::format("the network {} {} bytes on {}, {}", access.is_write ? "wrote" : "read",
                     access.bytes.size(), owner.machine, problem));
  return false;
}

void Oracle::Report(std::string violation) {
  if (violations_.size() >= kMaxViolations) return;
  violations_.push_back(std::move(violation));
  if (listener_) listener_(violations_.back());
}

}  // namespace fenceline::internal
