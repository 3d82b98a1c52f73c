#pragma once

#include <memory>

#include "hw/verbs/card.h"
#include "transport/public_target.h"

namespace fenceline::internal {

// A DC target. It serves any number of peers, and outlives their mistakes.
class DcTarget final : public CardUser {
 public:
  // A public one takes no messages, since its key is no secret.
  static Result<std::unique_ptr<DcTarget>> Open(Card& card, const PortState& port, uint64_t key,
                                                bool is_public);

  explicit DcTarget(Card& card) : card_(card) {}

  const PublicTarget& address() const { return address_; }
  uint64_t key() const { return key_; }
  bool failed() const { return failed_; }

  // For a job. The object must last until that has ended, as the loop may be handling its event.
  void Destroy() {
    pair_ = nullptr;
    no_receives_ = nullptr;
  }

  // The others report a peer's wrong key or request.
  void OnPairEvent(ibv_event_type event) override {
    if (event != IBV_EVENT_QP_FATAL) return;
    failed_ = true;
    card_.NoteAddressLost();
  }

 private:
  Card& card_;
  Owned<ibv_srq> no_receives_;
  Owned<ibv_qp> pair_;
  PublicTarget address_;
  uint64_t key_ = 0;
  bool failed_ = false;
};

}  // namespace fenceline::internal
