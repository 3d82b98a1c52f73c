// One link: a reliable connection's queue pair. It is never reset and used again. A new link has a
// new one, with a random first sequence number, so an old packet finds no one who expects it.
#pragma once

#include <future>
#include <memory>
#include <vector>

#include "hw/adapter.h"
#include "hw/verbs/card.h"

namespace fenceline::internal {

class Connection final : public Endpoint {
 public:
  static Result<std::shared_ptr<Endpoint>> Open(Adapter& adapter, std::shared_ptr<Card> card,
                                                std::vector<Connection*>& connecting);
  Connection(Adapter& adapter, std::shared_ptr<Card> card, std::vector<Connection*>& connecting)
      : adapter_(adapter), card_(std::move(card)), connecting_(connecting) {}
  ~Connection() override { Destroy(); }

  Result<std::string> Attach(LinkId link, const LinkOptions& options) override;
  Status Connect(LinkId link, std::string_view remote_address) override;
  bool comes_up_alone() const override { return true; }
  void Detach(LinkId /*link*/) override {}
  Result<std::unique_ptr<Key>> Expose(RegionId region, std::span<std::byte> bytes,
                                      Rights rights) override {
    return card_->regions().Expose(region, bytes, rights);
  }
  size_t Post(std::span<const Work> batch, std::span<const OpId> ops) override;
  bool Close(TimePoint now) override;

  // For those in `connecting`. Returns whether it has finished, for better or worse.
  bool PollConnecting();

  // For the card.
  void OnCompletion(const ibv_wc& entry);
  void OnLastReceive() {
    last_receive_reached_ = true;
    TakeDown(WorkError::kFlushed);
  }
  void TakeDown(WorkError error, int vendor_code = 0) {
    adapter_.LinkDown(link_, error, vendor_code);
  }
  bool IsAt(const PortState& port) const {
    return port.chosen.gid == port_.chosen.gid && port.attributes.lid == port_.attributes.lid;
  }

 private:
  struct Address;

  Address OwnAddress() const;
  ibv_qp_attr PathTo(const Address& peer) const;
  void Fill(ibv_send_wr& request, const Work& work, ibv_sge* segments, size_t& unsignalled_bytes);
  bool Destroy();

  Adapter& adapter_;
  const std::shared_ptr<Card> card_;
  std::vector<Connection*>& connecting_;
  Owned<ibv_qp> pair_;
  uint32_t number_ = 0;
  uint32_t first_sequence_ = 0;
  PortState port_;
  LinkId link_;
  std::future<int> transition_;

  // The operations in flight, by their serial numbers, which wrap.
  std::vector<OpId> ring_;
  uint32_t posted_ = 0;
  uint32_t completed_ = 0;

  TimePoint destroy_at_ = kNever;
  bool last_receive_reached_ = false;
};

}  // namespace fenceline::internal
