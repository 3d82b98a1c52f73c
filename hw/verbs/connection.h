// One link: a reliable connection's queue pair. It is never reset and used again. A new link has a
// new one, with a random first sequence number, so an old packet finds no one who expects it.
#pragma once

#include <memory>
#include <optional>

#include "hw/adapter.h"
#include "hw/verbs/card.h"
#include "hw/verbs/rc_address.h"
#include "hw/verbs/send_queue.h"

namespace fenceline::internal {

class Connection final : public Endpoint, public CardUser {
 public:
  static void Open(Adapter& adapter, std::shared_ptr<Card> card, EndpointCallback done);
  Connection(Adapter& adapter, std::shared_ptr<Card> card)
      : adapter_(adapter), card_(std::move(card)) {}

  Result<std::string> Attach(LinkId link, const LinkOptions& options) override;
  Status Connect(LinkId link, std::string_view remote_address) override;
  bool comes_up_alone() const override { return true; }
  void Detach(LinkId /*link*/) override {}
  void Expose(RegionId region, std::span<std::byte> bytes, Rights rights,
              KeyCallback done) override;
  size_t Post(std::span<const Work> batch, std::span<const OpId> ops) override;
  bool Close(TimePoint now) override;

  void OnCompletion(const ibv_wc& entry) override;
  void OnPairEvent(ibv_event_type event) override;
  void TakeDown(WorkError error, int vendor_code = 0) override {
    adapter_.LinkDown(link_, error, vendor_code);
  }
  bool IsAt(const PortState& port) const override { return port.HasAddressOf(port_); }

 private:
  RcAddress OwnAddress() const;
  ibv_qp_attr AttributesFor(const RcAddress& peer, const Gid& theirs) const;
  void AgreeOnEce(const RcAddress& peer);
  Status CreatePair();
  void EnterErrorState();
  bool MayDestroy(TimePoint now);
  void Destroy(TimePoint now);
  void ReleaseReceives();

  Adapter& adapter_;
  const std::shared_ptr<Card> card_;
  std::optional<SendQueue> sends_;    // It outlasts the queue pair.
  ReceiveBlock* receives_ = nullptr;  // Where the card has no shared receive queue.
  Owned<ibv_qp> pair_;
  uint32_t first_sequence_ = 0;
  ibv_ece ece_{};   // What the pair offers. Zero for nothing.
  PortState port_;  // Once it connects, the chosen GID is the one in use.
  LinkId link_;
  // A job has the queue pair. The adapter keeps the connection until Close() has succeeded, which
  // waits for that.
  bool has_job_ = false;

  std::optional<Duration> last_receive_wait_;  // Set once it is in the error state.
  TimePoint wait_ends_at_ = kNever;
  TimePoint try_again_at_;
  bool last_receive_reached_ = false;
};

}  // namespace fenceline::internal
