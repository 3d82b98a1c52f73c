// The target's side of notifications: each reaches the application at most once, and its sender
// hears of success only after the application has handled it.
#pragma once

#include <fenceline/transfer.h>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/core/task.h"
#include "transport/transfer/protocol.h"

namespace fenceline::internal {

// One notification. A sender whose lane broke before the answer sends it again, and the repeat
// shares this record, so both get the same answer.
struct Delivery : std::enable_shared_from_this<Delivery> {
  // The first answer stands.
  void Settle(Seen seen);

  TransferAgent* agent = nullptr;
  uint64_t serial = 0;
  std::vector<uint64_t> askers;  // The tokens of the sessions that wait for the answer.
  uint64_t exposure = 0;
  std::string name;
  std::string payload;
  bool deferred = false;  // Only the thread of its callback uses this.
  std::optional<Seen> answer;
};

class Notifications final : private Task {
 public:
  explicit Notifications(TransferAgent& agent);

  struct Arrival {
    uint64_t session = 0;
    uint64_t sender = 0;
    uint64_t serial = 0;
    uint64_t floor = 0;  // The sender waits for none below this.
    std::string_view payload;
  };

  void OnSessionOpened(uint64_t sender);
  void OnSessionFenced(uint64_t sender);

  // Queues it for the callback if it is new. Its session gets the answer, now or later.
  void Receive(const Arrival& arrival, const Exposed& exposed);
  // The last word of a lane to that sender, in place of the answers that may not have left.
  std::string HandledSerials(uint64_t sender) const;
  // Those that still wait for their callback are not delivered.
  void Drop(uint64_t exposure);

 private:
  struct Sender {
    uint64_t floor = 0;
    std::map<uint64_t, std::shared_ptr<Delivery>> known;
    size_t sessions = 0;
    uint64_t departure = 0;
  };

  void Run(Loop& loop) override;

  TransferAgent& agent_;
  std::map<uint64_t, Sender> senders_;
  std::map<uint64_t, uint64_t> departed_;  // Senders with no session, oldest first.
  uint64_t departures_ = 0;
  std::deque<std::shared_ptr<Delivery>> waiting_;
};

}  // namespace fenceline::internal
