#include "hw/verbs/connection.h"

#include <algorithm>
#include <cerrno>

#include "hw/verbs/path.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"

namespace fenceline::internal {

using namespace std::chrono_literals;

void Connection::Open(Adapter& adapter, std::shared_ptr<Card> card, EndpointCallback done) {
  const auto connection = std::make_shared<Connection>(adapter, std::move(card));
  if (Receives& receives = connection->card_->receives(); receives.shared() == nullptr) {
    const Result<ReceiveBlock*> block = receives.Reserve();
    if (!block.ok()) return done(block.status());
    connection->receives_ = *block;
  }
  adapter.RunAside(
      kCommandJob, [connection] { return connection->CreatePair(); },
      [&adapter, connection, changes = connection->card_->port_changes(),
       done = std::move(done)](const Status& status) mutable {
        if (!status.ok()) {
          connection->ReleaseReceives();
          return done(status);
        }
        if (connection->receives_ != nullptr) {
          connection->card_->receives().Start(*connection->receives_, connection->pair_.get(),
                                              connection.get());
        }
        connection->sends_.emplace(adapter, *connection->card_, *connection);
        done({connection});
        connection->card_->CheckPortSince(changes);
      });
}

Status Connection::CreatePair() {
  const Result<PortState> port = card_->QueryPort();
  if (!port.ok()) return port.status();
  if (receives_ != nullptr) {
    if (Status status = card_->receives().Fill(*receives_); !status.ok()) return status;
  }
  Result<Owned<ibv_qp>> pair = card_->CreateQueuePair(this);
  if (!pair.ok()) return pair.status();
  const int error =
      StartPair(pair->get(), card_->settings(), IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
  if (error != 0) return SystemFailure("cannot start a queue pair", error);
  pair_ = std::move(*pair);
  const bool has_ece = card_->settings().ece && Ibv().query_ece != nullptr &&
                       Ibv().set_ece != nullptr && Ibv().query_ece(pair_.get(), &ece_) == 0;
  // mlx5 names its vendor even where the NIC has no ECE.
  if (!has_ece || ece_.options == 0) ece_ = {};
  port_ = *port;
  first_sequence_ = SystemRandom() & kLow24Bits;
  return {};
}

RcAddress Connection::OwnAddress() const {
  return {.mtu = static_cast<uint8_t>(port_.attributes.active_mtu),
          .reads_served = card_->shape().reads_served,
          .lid = port_.attributes.lid,
          .number = pair_->qp_num,
          .first_sequence = first_sequence_,
          .ece_vendor = ece_.vendor_id,
          .ece_options = ece_.options,
          .gids = port_.offered};
}

Result<std::string> Connection::Attach(LinkId link, const LinkOptions& /*options*/) {
  link_ = link;
  return OwnAddress().ToString();
}

ibv_qp_attr Connection::AttributesFor(const RcAddress& peer, const Gid& theirs) const {
  const VerbsSettings& settings = card_->settings();
  const RcAddress own = OwnAddress();
  ibv_qp_attr attributes{};
  attributes.path_mtu = static_cast<ibv_mtu>(std::min(own.mtu, peer.mtu));
  attributes.dest_qp_num = peer.number;
  attributes.rq_psn = peer.first_sequence;
  attributes.sq_psn = own.first_sequence;
  attributes.max_dest_rd_atomic = own.reads_served;
  attributes.max_rd_atomic = std::min(card_->shape().reads_started, peer.reads_served);
  attributes.min_rnr_timer = kReceiverPause;
  attributes.timeout = settings.timeout;
  attributes.retry_cnt = settings.retries;
  attributes.rnr_retry = settings.rnr_retries;
  attributes.ah_attr = PathTo(settings, port_, port_.chosen.gid, peer.lid, theirs);
  return attributes;
}

// The options are the vendor's own. Each NIC keeps those of the peer's that it has too, so both
// ends come to the same. mlx5 only notes them here, so a refusal fails the step to RTR.
void Connection::AgreeOnEce(const RcAddress& peer) {
  if (ece_.vendor_id == 0 || ece_.vendor_id != peer.ece_vendor) return;
  ibv_ece theirs{.vendor_id = peer.ece_vendor, .options = peer.ece_options, .comp_mask = 0};
  Ibv().set_ece(pair_.get(), &theirs);
}

Status Connection::Connect(LinkId /*link*/, std::string_view remote_address) {
  const std::optional<RcAddress> peer = RcAddress::Parse(remote_address);
  if (!peer) return {Code::kUnavailable, "the peer's data address is malformed"};
  const GidPair gids = PairGids(port_.offered, peer->gids);
  if (Status status = CheckGidKinds(gids.ours, gids.theirs); !status.ok()) return status;
  if (std::exchange(has_job_, true)) return {Code::kUnavailable, "the link is connecting already"};
  port_.chosen.gid = gids.ours;
  adapter_.RunAside(
      PathJob(gids.ours),
      [this, peer = *peer, attributes = AttributesFor(*peer, gids.theirs)] {
        AgreeOnEce(peer);
        return MakeReady(pair_.get(), attributes);
      },
      [this](int error) {
        has_job_ = false;
        error == 0 ? adapter_.LinkUp(link_) : TakeDown(WorkError::kUnreachable, error);
      });
  return {};
}

void Connection::Expose(RegionId region, std::span<std::byte> bytes, Rights rights,
                        KeyCallback done) {
  const MemoryRange& whole = adapter_.memory(region);
  if (whole.is_pool) return done(card_->regions().BorrowPoolKey(region, bytes));
  card_->ExposeAlone(adapter_, whole.Part(bytes), rights, std::move(done));
}

size_t Connection::Post(std::span<const Work> batch, std::span<const OpId> ops) {
  const std::span<ibv_send_wr> chain = sends_->Chain(batch, ops);
  ibv_send_wr* refused = nullptr;
  const int error = chain.empty() ? 0 : ibv_post_send(pair_.get(), chain.data(), &refused);
  // We count the room ourselves, so a refusal is a fault. The close completes the whole chain.
  if (error != 0) TakeDown(WorkError::kOther, error);
  return chain.size();
}

void Connection::OnCompletion(const ibv_wc& entry) {
  const WorkError error = sends_->OnCompletion(entry);
  if (error != WorkError::kNone) TakeDown(error, static_cast<int>(entry.status));
}

void Connection::OnPairEvent(ibv_event_type event) {
  const bool is_last_receive = event == IBV_EVENT_QP_LAST_WQE_REACHED;
  last_receive_reached_ = last_receive_reached_ || is_last_receive;
  TakeDown(is_last_receive                    ? WorkError::kFlushed
           : event == IBV_EVENT_QP_ACCESS_ERR ? WorkError::kRemoteAccess
                                              : WorkError::kOther);
}

// The error state stops new work, and only destroying the queue pair is sure to stop all. Between
// the two, its completions are read: mlx5 would delete them, and with them the knowledge of which
// shared receive buffers they had taken.
bool Connection::Close(TimePoint now) {
  if (!has_job_ && pair_ != nullptr) {
    if (receives_ != nullptr) card_->receives().Stop(*receives_);
    if (now != kNever && !last_receive_wait_) {
      EnterErrorState();
    } else if (now == kNever || MayDestroy(now)) {
      Destroy(now);
    }
  }
  return !has_job_ && pair_ == nullptr;
}

void Connection::EnterErrorState() {
  has_job_ = true;
  adapter_.RunAside(
      kFenceJob,
      [this] {
        ibv_qp_attr attributes{};
        attributes.qp_state = IBV_QPS_ERR;
        return Ibv().modify_qp(pair_.get(), &attributes, IBV_QP_STATE);
      },
      [this](int error) {
        has_job_ = false;
        last_receive_wait_ = error == 0 ? card_->LastReceiveWait() : 0s;
      });
}

bool Connection::MayDestroy(TimePoint now) {
  if (wait_ends_at_ == kNever) wait_ends_at_ = Later(now, *last_receive_wait_);
  card_->ReadEvents();
  if (now < try_again_at_ || (!last_receive_reached_ && now < wait_ends_at_)) return false;
  card_->Drain(adapter_);
  if (!last_receive_reached_) card_->NoteNoLastReceive();
  return true;
}

void Connection::Destroy(TimePoint now) {
  has_job_ = true;
  try_again_at_ = Later(now, kRefusalPause);
  adapter_.RunAside(
      kFenceJob, [this] { return Free(pair_); },
      [this](bool is_gone) {
        has_job_ = false;
        if (!is_gone) return;
        sends_.reset();
        ReleaseReceives();
      });
}

void Connection::ReleaseReceives() {
  if (receives_ != nullptr) card_->receives().Release(*std::exchange(receives_, nullptr));
}

}  // namespace fenceline::internal
