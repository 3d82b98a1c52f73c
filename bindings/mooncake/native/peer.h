// What we know of one peer: which process it is, and its regions.
#pragma once

#include <fenceline/rpc.h>
#include <fenceline/transfer.h>

#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "bindings/mooncake/native/listing.h"

namespace fenceline::mooncake {

using Clock = std::chrono::steady_clock;

// One registration of a peer's. Lists share it for as long as that lasts, and with it its keys.
class RemoteRegion {
 public:
  explicit RemoteRegion(ListedRegion listed) : listed(std::move(listed)) {}
  // Opened at its first use. Throws an Error if the peer has freed it.
  transfer::Segment& Open(transfer::Agent& agent, const std::string& address);

  const ListedRegion listed;

 private:
  std::mutex mutex_;
  std::optional<transfer::Segment> segment_;
};

// It never changes. Whoever has batches on its segments keeps it, or they are cancelled.
struct RemoteTable {
  Stamp stamp;
  bool has_freed = false;  // Any of its regions.
  std::vector<Range> ranges;
  std::vector<std::shared_ptr<RemoteRegion>> regions;  // One for each range.
};

// Any thread may call any method. `began` is when the caller's own call did.
class Peer {
 public:
  using Table = std::shared_ptr<const RemoteTable>;
  enum class OnRestart : uint8_t { kRefuse, kAccept };

  Peer(Engine& engine, std::string address, Duration quarantine);

  // The table, if the peer has confirmed it so lately that a region which has gone since is known
  // to its segment. Otherwise null.
  Table Recent(Clock::time_point began) const;

  // The table as it was at some time after `began`. Threads that wait together share one answer.
  // Throws an Error if the peer is down or refuses us, or is another process than it was. That one
  // is taken with kAccept or after the quarantine, but never for a call that began before.
  Table Fetch(Clock::time_point began, Clock::time_point deadline, OnRestart on_restart);

  // Of a peer that has gone it keeps only which process that was, and dials on to see whether it
  // comes back. After the quarantine it stops, and may be forgotten. Neither waits for a call.
  void Tidy();
  bool MayBeForgotten();

  // Fails if nothing listens there now. A peer that is only silent may come back.
  Status CheckListening() const;

  const std::string& address() const { return address_; }

 private:
  Table Download(const Table& old, Clock::time_point deadline);
  void Dial();
  Page Ask(const Question& question, Clock::time_point deadline);
  void Adopt(Table table, OnRestart on_restart);
  void Replace(Table table);
  bool has_served_quarantine() const;

  Engine& engine_;
  const std::string address_;
  const Duration quarantine_;

  // Held while the peer is asked. It guards what follows it.
  std::timed_mutex asking_;
  std::optional<rpc::Client> client_;
  Clock::time_point asked_at_;
  std::exception_ptr failure_;  // Of that question.
  bool timed_out_ = false;      // Which says nothing to a caller that has more time.
  uint64_t process_ = 0;
  uint64_t incarnation_ = 0;  // Of its engine.
  std::optional<Clock::time_point> gone_since_;

  // These change under both locks.
  mutable std::mutex mutex_;
  Table table_;
  Clock::time_point confirmed_at_;
  Clock::time_point restart_accepted_at_;
};

}  // namespace fenceline::mooncake
