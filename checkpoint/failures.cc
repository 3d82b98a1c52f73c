#include "checkpoint/failures.h"

namespace fenceline::internal::checkpoint {
namespace {

constexpr size_t kMostFailures = 64;

uint64_t SenderOf(const Hello& hello) {
  return hello.rank != kNoRank ? hello.rank : hello.incarnation;
}

}  // namespace

void Failures::Add(std::string name, Status reason, const std::vector<Hello>& members,
                   TimePoint now) {
  // A rank that was waited for in vain is not about to come.
  if (reason.ok() || reason.code() == Code::kTimeout || members.size() == senders_) return;
  if (failed_.size() == kMostFailures) failed_.pop_front();
  Failed& failed = failed_.emplace_back(Failed{std::move(name), std::move(reason), now, {}});
  for (const Hello& member : members) failed.told.insert(SenderOf(member));
}

Status Failures::Tell(const std::string& name, const Hello& hello, TimePoint now) {
  std::erase_if(failed_, [&](const Failed& failed) {
    return now - failed.time > span_ || failed.told.size() >= senders_;
  });
  for (Failed& failed : failed_) {
    if (failed.name == name && hello.age > now - failed.time &&
        failed.told.insert(SenderOf(hello)).second) {
      return {failed.reason.code(),
              "it had failed before this rank came: " + failed.reason.message()};
    }
  }
  return {};
}

}  // namespace fenceline::internal::checkpoint
