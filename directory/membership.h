// One process's place in the directory. Under the deployment's prefix etcd has:
//
//   epoch          in decimal
//   holder/NAME    a random identifier of the process that has the name, and the epoch of its
//   claim. It
//                  outlives that process, unless it leaves in good order, and so tells the next one
//                  to raise the epoch
//   address/NAME   under that process's lease
//
// A name changes hands and the epoch rises in one transaction. So no view has the new epoch with
// the old holder, and the old holder never takes up the new epoch.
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
  // Lets a call wait only so long that every endpoint has its turn within `time`.
  void ShareAmongEndpoints(Duration time);
  // Returns whether our address has changed.
  bool FollowAddress();
  // Brings etcd into line with us, and then the engine with etcd.
  void Settle();
  bool TryToClaim();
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
  int64_t listed_under_ = 0;  // The lease that our address was last put with.
  uint64_t claim_ = 0;        // The epoch in which we took the name.
  bool joined_ = false;
  std::thread thread_;

  // Guarded by the loop's lock.
  std::map<std::string, Etcd::Entry> members_;  // The revision is the holder's.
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
