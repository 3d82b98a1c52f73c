#include "hw/dc/link.h"

#include <cerrno>

#include "hw/verbs/path.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"

namespace fenceline::internal {

Status DcPort::Open() {
  Result<std::unique_ptr<DcTarget>> opened = DcTarget::Open(*card, state, SystemRandom(), false);
  if (!opened.ok()) return opened.status();
  target = std::move(*opened);
  return initiators.MakeFirst();
}

void DcPort::Destroy() {
  keys = nullptr;
  if (target != nullptr) target->Destroy();
  initiators.DestroyAll();
}

void DcLink::Open(Adapter& adapter, std::shared_ptr<DcPort> port, uint64_t port_changes,
                  const LinkOptions& options, EndpointCallback done) {
  const auto link = std::make_shared<DcLink>(adapter, std::move(port));
  auto join = [link, port_changes, done = std::move(done)](const Status& status) mutable {
    if (!status.ok()) return done(status);
    done({link});
    link->port_->card->CheckPortSince(port_changes);
  };
  if (!options.public_key || options.dials) return join({});
  adapter.RunAside(
      kCommandJob,
      [port = link->port_, key = *options.public_key] {
        return DcTarget::Open(*port->card, port->state, key, true);
      },
      [link, join = std::move(join)](Result<std::unique_ptr<DcTarget>> target) mutable {
        if (target.ok()) link->public_target_ = std::move(*target);
        join(target.status());
      });
}

Result<std::string> DcLink::Attach(LinkId link, const LinkOptions& options) {
  link_ = link;
  public_key_ = options.public_key;
  sends_.emplace(adapter_, *port_->card, *this, !public_key_);
  if (public_key_) group = options.peer;
  if (!public_key_) {
    const DcTarget& target = *port_->target;
    return Encode(port_->state.chosen.gid.type,
                  static_cast<uint8_t>(port_->state.attributes.active_mtu), target.key(),
                  std::string_view(target.address().ToAddress()));
  }
  return options.dials ? std::string() : public_target_->address().ToAddress();
}

// A public address does not say what type its GID is. Ours must at least be of the same family.
Result<Gid> DcLink::OwnGidFor(const PublicTarget& target, Gid& theirs) const {
  const PortState& port = port_->state;
  const Gid& chosen = port.chosen.gid;
  if (!public_key_) return PairGids(port.offered, {&theirs, 1}).ours;
  theirs.type = chosen.type;
  if (chosen.type == GidType::kInfiniBand) return chosen;
  if (!target.has_gid) {
    return Status(Code::kUnsupported,
                  "the peer gives no GID, and this RoCE port cannot do without");
  }
  std::vector<Gid> like;
  std::ranges::copy_if(port.gids, std::back_inserter(like), [&](const Gid& gid) {
    return gid.type == chosen.type && gid.is_ipv4() == theirs.is_ipv4();
  });
  const Result<GidChoice> best = ChooseGid(like, {}, GidOrder::kCuObject);
  return chosen.is_ipv4() == theirs.is_ipv4() || !best.ok() ? chosen : best->gid;
}

Status DcLink::Connect(LinkId /*link*/, std::string_view remote_address) {
  const PortState& port = port_->state;
  Gid theirs;
  auto mtu = static_cast<uint8_t>(port.attributes.active_mtu);
  std::string_view address = remote_address;
  destination_.key = public_key_.value_or(0);
  const bool decoded =
      public_key_ || Decode(remote_address, theirs.type, mtu, destination_.key, address);
  const std::optional<PublicTarget> target = PublicTarget::FromAddress(address);
  if (!decoded || !target || target->number > kLow24Bits || theirs.type > GidType::kRoceV2 ||
      mtu > IBV_MTU_4096) {
    return {Code::kUnavailable, "the peer's data address is malformed"};
  }
  // An initiator has one path MTU for all of its peers.
  if (mtu != port.attributes.active_mtu) {
    return Failure(Code::kUnavailable,
                   "the ports' MTUs differ, {} here and {} there; give both the smaller with the "
                   "device's setting mtu=, or use verbs",
                   port.mtu_bytes(), 128U << mtu);
  }
  theirs.bytes = target->gid;
  destination_.number = target->number;
  const Result<Gid> ours = OwnGidFor(*target, theirs);
  Status status = ours.ok() ? CheckGidKinds(*ours, theirs) : ours.status();
  if (!status.ok()) return status;
  if (std::exchange(has_job_, true)) return {Code::kUnavailable, "the link is connecting already"};
  own_gid_ = *ours;
  adapter_.RunAside(
      PathJob(*ours),
      [this, path = PathTo(port_->card->settings(), port, *ours, target->lid, theirs)]() mutable {
        handle_.reset(Ibv().create_ah(port_->card->domain()->domain.get(), &path));
        return handle_ != nullptr ? 0 : std::max(errno, 1);
      },
      [this](int error) {
        has_job_ = false;
        destination_.handle = handle_.get();
        error == 0 ? adapter_.LinkUp(link_) : TakeDown(WorkError::kUnreachable, error);
      });
  return {};
}

void DcLink::Expose(RegionId region, std::span<std::byte> bytes, Rights rights, KeyCallback done) {
  Card& card = *port_->card;
  const std::optional<ibv_mw_bind_info> range = card.regions().WindowRange(region, bytes, rights);
  if (!range || bytes.size() > kMaxWindowBytes) {
    return card.ExposeAlone(adapter_, adapter_.memory(region).Part(bytes), rights, std::move(done));
  }
  adapter_.RunAside(
      kCommandJob, [port = port_, range] { return port->keys->Bind(*range); }, std::move(done));
}

size_t DcLink::Post(std::span<const Work> batch, std::span<const OpId> ops) {
  Initiators& pool = port_->initiators;
  if (port_->card->Allowance(sends_->in_flight()) == 0 ||
      (initiator_ != nullptr && pool.contended()))
    return 0;
  if (initiator_ == nullptr) {
    const Result<Initiator*> lent = pool.Borrow(*this);
    if (!lent.ok()) TakeDown(WorkError::kOther, lent.status().vendor_code());
    if (!lent.ok() || *lent == nullptr) return 0;
    initiator_ = *lent;
  }
  const std::span<ibv_send_wr> chain = sends_->Chain(batch, ops);
  // We count the room ourselves, so a refusal is a fault. The close completes the whole chain.
  if (const int error = initiator_->Post(chain, destination_); error != 0)
    TakeDown(WorkError::kOther, error);
  return chain.size();
}

void DcLink::OnCompletion(const ibv_wc& entry) {
  const WorkError error = sends_->OnCompletion(entry);
  if (error != WorkError::kNone) TakeDown(error, static_cast<int>(entry.status));
  if (sends_->in_flight() == 0 && !failed_ && initiator_ != nullptr) {
    port_->initiators.Return(*std::exchange(initiator_, nullptr));
  }
}

bool DcLink::Close(TimePoint now) {
  port_->initiators.StopWaiting(*this);
  if (has_job_ || now < try_again_at_) return false;
  // Successes that the reset would delete.
  if (initiator_ != nullptr && now != kNever) port_->card->Drain(adapter_);
  if (initiator_ != nullptr) RecoverInitiator(now);
  if (has_job_ || initiator_ != nullptr) return false;
  sends_.reset();
  if (handle_ != nullptr || public_target_ != nullptr) FreeAddresses();
  return !has_job_;
}

void DcLink::RecoverInitiator(TimePoint now) {
  has_job_ = true;
  failed_ = true;  // So that a completion does not give it back meanwhile.
  port_->initiators.Recover(*initiator_, [this, now](bool recovered) {
    has_job_ = false;
    if (recovered) initiator_ = nullptr;
    if (!recovered) try_again_at_ = Later(now, kRefusalPause);
  });
}

void DcLink::FreeAddresses() {
  has_job_ = true;
  adapter_.RunAside(
      kFenceJob,
      [this] {
        handle_ = nullptr;
        if (public_target_ != nullptr) public_target_->Destroy();
      },
      [this] {
        has_job_ = false;
        public_target_ = nullptr;
      });
}

}  // namespace fenceline::internal
