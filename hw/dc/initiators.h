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
  Initiators(Card& card, PortState port) : card_(card), port_(std::move(port)) {}

  // Null means that the borrower waits its turn, and should ask again.
  Result<Initiator*> Borrow(Borrower& borrower);
  // A borrower then posts no more, so that its initiator comes back.
  bool contended() const { return !waiting_.empty(); }
  void StopWaiting(Borrower& borrower);
  void Return(Initiator& initiator);
  // For one that has failed or has work left. If it returns true, that work touches nothing more.
  bool Recover(Initiator& initiator);

  void SetTime(TimePoint now) { now_ = now; }
  // Makes one, to see that it can.
  Status Grow();

 private:
  int MakeReady(ibv_qp* pair) const;

  Card& card_;
  const PortState port_;
  std::list<Initiator> all_;
  std::vector<Initiator*> free_;
  List<Borrower> waiting_;
  TimePoint now_;
  TimePoint offered_at_;  // To the first that waits.
};

}  // namespace fenceline::internal
