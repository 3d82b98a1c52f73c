#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "fault/journal.h"
#include "fault/plan.h"
#include "transport/device.h"

namespace fenceline::internal {

// Which links a rule strikes, or which link is at hand. Both count from 1, and zero means any.
struct LinkPlace {
  bool Includes(const LinkPlace& link) const {
    return (peer == 0 || peer == link.peer) && (rail == 0 || rail == link.rail);
  }

  uint64_t peer = 0;
  uint64_t rail = 0;
};

// A rule that has fired.
struct Strike {
  enum class Moment : uint8_t { kAny, kBefore, kDuring, kAfter, kFlush };

  Fault fault = Fault::kCompletionError;
  WorkError status = WorkError::kRetryExceeded;
  Moment moment = Moment::kAny;
  Duration duration{};
  LinkPlace place = {};
  bool is_ipv4 = false;  // The address that gid-add adds.
};

// Decides when the rules of one engine fire, and counts. The two decorators share it.
class Injector {
 public:
  using Clock = std::function<TimePoint()>;

  // It has the host's clock because a post may come long after the last poll.
  Injector(uint64_t seed, Clock clock) : random_(seed), clock_(std::move(clock)) {}
  TimePoint Now() const { return clock_(); }

  // Its triggers count from now.
  void Add(const Line& rule);
  // Whether DrawDue() may still find one.
  bool has_timed_rules() const { return timed_rules_ > 0; }
  void Clear() {
    rules_.clear();
    timed_rules_ = 0;
  }
  // Told of each strike.
  void set_listener(std::function<void(const Line& rule)> listener) {
    listener_ = std::move(listener);
  }

  // For a real process. It does nothing unless `fenceline exec --search` has started that.
  void KeepJournal(Layer layer) { journal_ = Journal::FromEnvironment(layer); }

  // Counts one occasion for each rule from `first` to `last`, and appends those that fire.
  void Draw(Fault first, Fault last, LinkPlace link, std::vector<Strike>& strikes);
  // Rules that strike a link at a time, and wait for no operation. They fire once `has_link` says
  // that there is one in their place. Those that strike a whole NIC need none.
  void DrawDue(TimePoint now, const std::function<bool(LinkPlace)>& has_link,
               std::vector<Strike>& strikes);
  TimePoint NextDue(TimePoint now) const;

  Random& random() { return random_; }
  // "faults_injected", and "fault_KIND" for each kind that has fired.
  void AddCounters(std::map<std::string, uint64_t>& counters) const;

 private:
  struct Rule {
    Line line;
    Strike strike;
    TimePoint from;
    uint64_t after = 0;
    uint64_t every = 0;
    double rate = -1;
    bool is_timed = false;
    uint64_t occasions = 0;
    bool spent = false;
  };

  void Fire(Rule& rule, std::vector<Strike>& strikes);

  Random random_;
  Clock clock_;
  std::vector<Rule> rules_;
  size_t timed_rules_ = 0;  // That are not spent.
  std::array<uint64_t, kNicFaultKinds> counts_{};
  std::function<void(const Line&)> listener_;
  std::unique_ptr<Journal> journal_;
};

std::string CounterName(Fault fault);

}  // namespace fenceline::internal
