// The batches of one call, from their submission until all have let go of their memory.
#pragma once

#include <fenceline/transfer.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "bindings/mooncake/native/plan.h"

namespace fenceline::mooncake {

class Flight {
 public:
  // Submits every batch. The first to fail cancels the rest, and is the verdict.
  static std::shared_ptr<Flight> Start(transfer::Agent& agent, const Plan& plan,
                                       std::shared_ptr<const Peer> peer,
                                       Clock::time_point deadline);
  // How often one who waits should call LookAtPeer().
  static constexpr Duration kLookInterval = std::chrono::milliseconds(100);

  explicit Flight(transfer::Agent& agent) : agent_(agent) {}

  bool is_finished() const { return unfinished_ == 0; }
  // The batches would wait until their deadline for a peer that has ended. This cancels them.
  void LookAtPeer();
  // Neither gives a verdict before the memory is safe. It says if a write may still land.
  std::optional<Status> Poll();
  Status Wait();

 private:
  bool Add(transfer::BatchId id);
  void Fail(const Status& status);
  void Finish(size_t count, bool peer_is_quiet);

  transfer::Agent& agent_;
  // The loop takes it, so nothing calls the engine under it.
  std::mutex mutex_;
  std::condition_variable finished_;
  std::atomic<size_t> unfinished_ = 0;  // It changes under the lock.
  Status status_;
  bool peer_is_quiet_ = true;
  std::vector<transfer::BatchId> ids_;
  Peer::Table segments_;
  std::shared_ptr<const Peer> peer_;
};

}  // namespace fenceline::mooncake
