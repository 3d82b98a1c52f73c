// Tells a rank that comes late of the failure of its checkpoint. Otherwise it would wait for ranks
// that have given up, and if they use the name again, complete their next version with its old one.
#pragma once

#include <deque>
#include <set>
#include <string>

#include "checkpoint/protocol.h"
#include "transport/base/clock.h"

namespace fenceline::internal::checkpoint {

class Failures {
 public:
  // Each is remembered for that long.
  Failures(uint32_t senders, Duration span) : senders_(senders), span_(span) {}

  // `members` have heard of it.
  void Add(std::string name, Status reason, const std::vector<Hello>& members, TimePoint now);
  // The failure, if this sender is one that has yet to hear of it. A process that was started after
  // the failure is a new attempt.
  Status Tell(const std::string& name, const Hello& hello, TimePoint now);

 private:
  struct Failed {
    std::string name;
    Status reason;
    TimePoint time;
    // By rank, or where a sender has none, by incarnation.
    std::set<uint64_t> told;
  };

  const uint32_t senders_;
  const Duration span_;
  std::deque<Failed> failed_;
};

}  // namespace fenceline::internal::checkpoint
