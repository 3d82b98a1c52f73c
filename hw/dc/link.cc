#include "hw/dc/link.h"

#include <cerrno>

#include "hw/verbs/path.h"

namespace fenceline::internal {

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
  if (options.dials) return std::string();
  Result<std::unique_ptr<DcTarget>> target =
      DcTarget::Open(*port_->card, port_->state, *public_key_, true);
  if (!target.ok()) return target.status();
  public_target_ = std::move(*target);
  return public_target_->address().ToAddress();
}

// A public address does not say what type its GID is. Ours must at least be of the same family.
Result<Gid> DcLink::OwnGidFor(const PublicTarget& target, Gid& theirs) const {
  const PortState& port = port_->state;
  const Gid& chosen = port.chosen.gid;
  if (!public_key_) return chosen;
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
  if (!decoded || !target || target->number > kLow24Bits || theirs.type > GidType::kRoceV2) {
    return {Code::kUnavailable, "the peer's data address is malformed"};
  }
  // An initiator has one path MTU for all of its peers.
  if (mtu != port.attributes.active_mtu) {
    return {Code::kUnavailable, "the ports' MTUs differ; give them the same, or use verbs"};
  }
  theirs.bytes = target->gid;
  destination_.number = target->number;
  const Result<Gid> ours = OwnGidFor(*target, theirs);
  Status status = ours.ok() ? CheckGidKinds(*ours, theirs) : ours.status();
  if (!status.ok()) return status;
  status = ResolveAside(resolution_, [this, path = PathTo(port_->card->settings(), port, *ours,
                                                          target->lid, theirs)]() mutable {
    handle_.reset(Ibv().create_ah(port_->card->domain()->domain.get(), &path));
    return handle_ != nullptr ? 0 : std::max(errno, 1);
  });
  if (status.ok() && !PollConnecting()) port_->card->connecting.push_back(this);
  return status;
}

bool DcLink::PollConnecting() {
  if (resolution_.wait_for(Duration::zero()) != std::future_status::ready) return false;
  const int error = resolution_.get();
  destination_.handle = handle_.get();
  error == 0 ? adapter_.LinkUp(link_) : TakeDown(WorkError::kUnreachable, error);
  return true;
}

Result<std::unique_ptr<Key>> DcLink::Expose(RegionId region, std::span<std::byte> bytes,
                                            Rights rights) {
  Regions& regions = port_->card->regions();
  const std::optional<ibv_mw_bind_info> range = regions.WindowRange(region, bytes, rights);
  return range && bytes.size() <= kMaxWindowBytes ? port_->keys->Bind(*range)
                                                  : regions.ExposeAlone(region, bytes, rights);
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
  if (resolution_.valid() && now != kNever) return false;
  // Successes that the reset would delete.
  if (initiator_ != nullptr && now != kNever) port_->card->Drain(adapter_);
  return Stop();
}

bool DcLink::Stop() {
  if (resolution_.valid()) resolution_.wait();
  std::erase(port_->card->connecting, this);
  port_->initiators.StopWaiting(*this);
  if (initiator_ != nullptr && !port_->initiators.Recover(*initiator_)) return false;
  initiator_ = nullptr;
  sends_.reset();
  handle_ = nullptr;
  public_target_ = nullptr;
  return true;
}

}  // namespace fenceline::internal
