// One process's place in the directory. Under the deployment's prefix etcd has:
//
//   epoch          in decimal
//   holder/NAME    a random identifier of the process that has the name, and the epoch of its
//                  claim. It outlives that process, unless it leaves in good order, and so tells
//                  the next one to raise the epoch
//   address/NAME   under that process's lease
//
// A name changes hands with a claim above the stored epoch, and the epoch rises to the claim in
// that transaction or a later one. So no view has the new epoch with the old holder, and the old
// holder never takes up the new epoch. The new holder is listed, and joins, only once the epoch has
// risen.
//
// A claim that is still above the stored epoch is a reservation. Those of a job that restarts name
// the same epoch, so one rise serves them all. Anybody may make that rise.
#pragma once

#include <fenceline/directory.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "directory/etcd.h"
#include "transport/runtime/entry.h"

namespace fenceline::internal {

class Membership : public std::enable_shared_from_this<Membership> {
 public:
  Membership(std::shared_ptr<Loop> loop, DirectoryOptions options, const std::string& deployment);

  // Throws Error.
  void Join();
  void Leave();

  Loop& loop() const { return *loop_; }
  // These need the loop's lock.
  const std::map<std::string, Etcd::Entry>& members() const { return members_; }
  const Status& status() const { return status_; }
  bool fenced() const { return fenced_; }

 private:
  void TryUntil(TimePoint deadline);
  void Maintain();
  void RenewOrGrantLease();
  void RestAndRenew(Duration time);
  // Lets a call wait only so long that every endpoint has its turn within `time`.
  void ShareAmongEndpoints(Duration time);
  // Returns whether our address has changed.
  bool FollowAddress();
  // Brings etcd into line with us, and then the engine with etcd.
  void Settle();
  void List();
  // Reads what a claim needs into the view, and returns how many names the deployment has.
  int64_t Glance();
  // Leaves only a part of the keys in the view.
  void Claim();
  bool TryToReserve();
  void AwaitOtherReservations(int64_t names);
  bool TryToClaim();
  uint64_t EpochToClaim() const;
  // The highest epoch that is reserved under another name than ours, or zero.
  uint64_t ReservedByOthers() const;
  // What the stored epoch must be raised to, if it is lower.
  uint64_t EpochDue();
  bool HoldsName() const;
  bool IsListed() const;
  bool Replaced() const;
  bool EngineIsClosed() const;
  uint64_t StoredEpoch() const;
  uint64_t OwnEpoch() const;
  void Publish();
  void Fence();
  void SetStatus(const Status& status);
  void TellSoon();
  void RunCallbacks();

  const std::shared_ptr<Loop> loop_;
  const DirectoryOptions options_;
  const std::string word_;
  const std::string holder_key_;
  const std::string address_key_;

  // The thread's, and before and after it the caller's.
  Etcd etcd_;
  Etcd::View view_;
  std::string address_;
  bool warned_of_address_ = false;
  int64_t lease_ = 0;
  TimePoint renew_at_;
  int64_t listed_under_ = 0;    // The lease that our address was last put with.
  uint64_t claim_ = 0;          // The epoch in which we took the name.
  uint64_t reserved_ = 0;       // The epoch for which we reserved it, if we did.
  uint64_t owed_ = 0;           // A reservation of another's that we have seen,
  TimePoint owed_at_ = kNever;  // and when we raise the epoch for it.
  bool joined_ = false;
  std::thread thread_;

  // Guarded by the loop's lock.
  std::map<std::string, Etcd::Entry> members_;
  Status status_;
  bool fenced_ = false;
  bool telling_ = false;

  // Held during callbacks, one of which may destroy the directory.
  std::recursive_mutex callbacks_;
  std::map<std::string, Etcd::Entry> told_;
  bool told_fenced_ = false;
  bool left_ = false;
};

}  // namespace fenceline::internal
