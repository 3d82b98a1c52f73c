// The target's side of notifications: each reaches the application at most once, and its sender
// hears of success only after the application has handled it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/base/repeat_filter.h"
#include "transport/core/output.h"
#include "transport/transfer/protocol.h"

namespace fenceline::internal {

class Exposure;
class TransferAgent;

// One notification. It is emitted once. A sender whose lane broke before the answer sends it again,
// and the repeat shares this record, so both get the same answer.
struct Delivery final : Counted, Output, ListNode<Delivery> {
  explicit Delivery(TransferAgent& agent);

  // It is on its way to the application. False if it was dropped first.
  bool Begin();
  // The first answer stands.
  void Settle(Seen seen);

  const Shared<TransferAgent> agent;
  uint64_t serial = 0;
  std::vector<uint64_t> askers;  // The tokens of the sessions that wait for the answer.
  Exposure* exposure = nullptr;  // It is in that one's list until it begins.
  std::string name;
  std::string payload;
  bool deferred = false;  // The application answers later, by a receipt.
  std::optional<Seen> answer;
};

class Notifications {
 public:
  explicit Notifications(TransferAgent& agent) : agent_(agent) {}

  struct Arrival {
    uint64_t session = 0;
    uint64_t sender = 0;
    uint64_t serial = 0;
    uint64_t floor = 0;  // The sender waits for none below this.
    std::string_view payload;
  };

  void OnSessionOpened(uint64_t sender);
  void OnSessionFenced(uint64_t sender);

  // Emits it if it is new. Its session gets the answer, now or later. With no exposure, its sender
  // only asks after an earlier copy.
  void Receive(const Arrival& arrival, Exposure* exposure);
  // The close reason of a lane to that sender, in place of the answers that may not have left.
  std::string HandledSerials(uint64_t sender) const;
  // No more will come. Each delivery holds the agent, so they must be let go.
  void Shutdown();

 private:
  struct Sender {
    RepeatFilter<Shared<Delivery>> serials;
    size_t sessions = 0;
    uint64_t departure = 0;
  };

  TransferAgent& agent_;
  std::map<uint64_t, Sender> senders_;
  std::map<uint64_t, uint64_t> departed_;  // Senders with no session, oldest first.
  uint64_t departures_ = 0;
};

}  // namespace fenceline::internal
