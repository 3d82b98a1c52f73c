// A bounded pool of DC initiators. An error flushes all that is on an initiator, so each is lent to
// one link at a time, for as long as that has work in flight.
#pragma once

#include <list>
#include <optional>
#include <span>
#include <vector>

#include "hw/dc/library.h"
#include "hw/verbs/card.h"
#include "transport/base/list.h"

namespace fenceline::internal {

class Borrower : public CardUser, public ListNode<Borrower> {
 public:
  // Set where one peer may have any number of links. They hold at most a quarter of the pool.
  std::optional<uint64_t> group;

 protected:
  ~Borrower() = default;
};

class Initiator final : public CardUser {
 public:
  struct Destination {
    ibv_ah* handle = nullptr;
    uint32_t number = 0;
    uint64_t key = 0;
  };

  // All of the chain or none. Returns an errno.
  int Post(std::span<const ibv_send_wr> chain, const Destination& to);
  void OnPairEvent(ibv_event_type event) override;

 private:
  friend class Initiators;

  Owned<ibv_qp> pair_;
  ibv_qp_ex* extended_ = nullptr;
  mlx5dv_qp_ex* direct_ = nullptr;
  Borrower* borrower_ = nullptr;
  bool failed_ = false;
};

class Initiators {
 public:
  Initiators(Adapter& adapter, Card& card, PortState port)
      : adapter_(adapter), card_(card), port_(std::move(port)) {}

  // Null means that the borrower waits its turn, and should ask again.
  Result<Initiator*> Borrow(Borrower& borrower);
  // A borrower then posts no more, so that its initiator comes back.
  bool contended() const { return !waiting_.empty(); }
  void StopWaiting(Borrower& borrower);
  void Return(Initiator& initiator);
  // For one that has failed or has work left. If `done` is told true, that work touches nothing
  // more, and the pool has the initiator back.
  void Recover(Initiator& initiator, Callback<void(bool)> done);

  void SetTime(TimePoint now) { now_ = now; }
  // They refer to the pool.
  bool has_jobs() const { return is_growing_ || recovering_ > 0; }

  // For a job, while the loop does not use the pool. The first shows that the NIC can make one.
  Status MakeFirst();
  void DestroyAll();

 private:
  int MakeReady(ibv_qp* pair) const;
  // A list of one, so that it keeps its address.
  Result<std::list<Initiator>> Make() const;
  void Add(std::list<Initiator> made);
  void Grow();

  Adapter& adapter_;
  Card& card_;
  const PortState port_;
  std::list<Initiator> all_;
  std::vector<Initiator*> free_;
  bool is_growing_ = false;
  Status growth_;  // How the last try ended.
  size_t recovering_ = 0;
  List<Borrower> waiting_;
  TimePoint now_;
  TimePoint offered_at_;  // To the first that waits.
};

}  // namespace fenceline::internal
