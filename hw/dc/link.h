// One link: an address handle, and an initiator while there is work. It has no queue pair of its
// own.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>

#include "hw/dc/initiators.h"
#include "hw/dc/target.h"
#include "hw/dc/window_keys.h"
#include "hw/verbs/send_queue.h"

namespace fenceline::internal {

// What the links of one address of one card share.
struct DcPort {
  DcPort(Adapter& adapter, std::shared_ptr<Card> its_card, const PortState& its_state)
      : card(std::move(its_card)), state(its_state), initiators(adapter, *card, state) {}

  // Both are slow, and for a port that has no links.
  Status Open();
  void Destroy();

  const std::shared_ptr<Card> card;
  const PortState state;
  Initiators initiators;
  // Its key is random, so a peer of an earlier process finds no way in.
  std::unique_ptr<DcTarget> target;
  std::shared_ptr<WindowKeys> keys;
};

class DcLink final : public Endpoint, public Borrower {
 public:
  // `port_changes` is the card's count from before the port's state was last read.
  static void Open(Adapter& adapter, std::shared_ptr<DcPort> port, uint64_t port_changes,
                   const LinkOptions& options, EndpointCallback done);
  DcLink(Adapter& adapter, std::shared_ptr<DcPort> port)
      : adapter_(adapter), port_(std::move(port)) {}

  Result<std::string> Attach(LinkId link, const LinkOptions& options) override;
  Status Connect(LinkId link, std::string_view remote_address) override;
  void Detach(LinkId /*link*/) override {}
  void Expose(RegionId region, std::span<std::byte> bytes, Rights rights,
              KeyCallback done) override;
  size_t Post(std::span<const Work> batch, std::span<const OpId> ops) override;
  // It stops our own work. The peer's is stopped by the keys, which the adapter then withdraws.
  bool Close(TimePoint now) override;

  void OnPairEvent(ibv_event_type /*event*/) override {}
  void OnCompletion(const ibv_wc& entry) override;
  void TakeDown(WorkError error, int vendor_code = 0) override {
    failed_ = true;
    adapter_.LinkDown(link_, error, vendor_code);
  }
  bool IsAt(const PortState& port) const override {
    return port.HasAddressOf(port_->state) &&
           (!own_gid_ || std::ranges::count(port.gids, *own_gid_) > 0) &&
           !(public_target_ != nullptr ? public_target_ : port_->target)->failed();
  }

 private:
  Result<Gid> OwnGidFor(const PublicTarget& target, Gid& theirs) const;
  void RecoverInitiator(TimePoint now);
  void FreeAddresses();

  Adapter& adapter_;
  const std::shared_ptr<DcPort> port_;
  LinkId link_;
  std::optional<SendQueue> sends_;
  std::optional<uint64_t> public_key_;
  std::unique_ptr<DcTarget> public_target_;
  std::optional<Gid> own_gid_;  // That it sends from.
  Owned<ibv_ah> handle_;
  // The adapter keeps the link until Close() has succeeded, which waits for its job.
  bool has_job_ = false;
  TimePoint try_again_at_;
  Initiator::Destination destination_;
  Initiator* initiator_ = nullptr;
  bool failed_ = false;
};

}  // namespace fenceline::internal
