#include "hw/verbs/connection.h"

#include <endian.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "transport/base/errors.h"
#include "transport/base/random.h"
#include "transport/base/signals.h"
#include "transport/base/wire.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kLow24Bits = 0xffffff;
constexpr uint8_t kHopLimit = 64;
constexpr uint8_t kReceiverPause = 12;  // 0.64 ms. Zero would be the longest, not the shortest.
// So that a long chain shows progress, and frees its buffers as it goes.
constexpr size_t kSignalEveryBytes = size_t{256} << 10;
// Most transitions end within this, which saves the loop a nap.
constexpr Duration kTransitionWait = 200us;

WorkError Classify(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_SUCCESS: return WorkError::kNone;
    case IBV_WC_WR_FLUSH_ERR: return WorkError::kFlushed;
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RESP_TIMEOUT_ERR: return WorkError::kRetryExceeded;
    case IBV_WC_RNR_RETRY_EXC_ERR: return WorkError::kReceiverNotReady;
    case IBV_WC_REM_ACCESS_ERR: return WorkError::kRemoteAccess;
    case IBV_WC_LOC_PROT_ERR: return WorkError::kLocalProtection;
    case IBV_WC_LOC_LEN_ERR:
    case IBV_WC_REM_INV_REQ_ERR: return WorkError::kLength;
    default: return WorkError::kOther;
  }
}

// Returns an errno.
int MakeReady(ibv_qp* pair, ibv_qp_attr attributes) {
  attributes.qp_state = IBV_QPS_RTR;
  const int error =
      Ibv().modify_qp(pair, &attributes,
                      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  if (error != 0) return error;
  attributes.qp_state = IBV_QPS_RTS;
  return Ibv().modify_qp(pair, &attributes,
                         IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                             IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT);
}

}  // namespace

struct Connection::Address {
  GidType type = GidType::kInfiniBand;
  uint8_t mtu = 0;  // As ibv_mtu.
  uint8_t reads_served = 0;
  uint16_t lid = 0;
  uint32_t number = 0;
  uint32_t first_sequence = 0;
  uint64_t gid_prefix = 0;  // The GID's bytes, as they lie.
  uint64_t gid_interface = 0;
};

Result<std::shared_ptr<Endpoint>> Connection::Open(Adapter& adapter, std::shared_ptr<Card> card,
                                                   std::vector<Connection*>& connecting) {
  const Result<PortState> port = card->QueryPort();
  if (!port.ok()) return port.status();
  const auto connection = std::make_shared<Connection>(adapter, std::move(card), connecting);
  Card& its_card = *connection->card_;
  Result<Owned<ibv_qp>> pair = its_card.CreateQueuePair(connection.get());
  if (!pair.ok()) return pair.status();
  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.port_num = *its_card.settings().port;
  attributes.pkey_index = its_card.settings().partition_index;
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  const int error =
      Ibv().modify_qp(pair->get(), &attributes,
                      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  if (error != 0) return SystemFailure("cannot start a queue pair", error);
  connection->pair_ = std::move(*pair);
  connection->port_ = *port;
  connection->first_sequence_ = SystemRandom() & kLow24Bits;
  connection->ring_.resize(its_card.shape().send_depth);
  connection->number_ = its_card.Join(*connection);
  return {connection};
}

Connection::Address Connection::OwnAddress() const {
  const Gid& gid = port_.chosen.gid;
  return {.type = gid.type,
          .mtu = static_cast<uint8_t>(port_.attributes.active_mtu),
          .reads_served = card_->shape().reads_served,
          .lid = port_.attributes.lid,
          .number = pair_->qp_num,
          .first_sequence = first_sequence_,
          .gid_prefix = Load<uint64_t>(gid.bytes.data()),
          .gid_interface = Load<uint64_t>(gid.bytes.data() + 8)};
}

Result<std::string> Connection::Attach(LinkId link, const LinkOptions& /*options*/) {
  link_ = link;
  const Address own = OwnAddress();
  return Encode(own.type, own.mtu, own.reads_served, own.lid, own.number, own.first_sequence,
                own.gid_prefix, own.gid_interface);
}

ibv_qp_attr Connection::PathTo(const Address& peer) const {
  const VerbsSettings& settings = card_->settings();
  const Address own = OwnAddress();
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
  ibv_ah_attr& path = attributes.ah_attr;
  path.port_num = *settings.port;
  path.sl = settings.service_level;
  path.dlid = peer.lid;
  if (own.type != GidType::kInfiniBand || (port_.attributes.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    path.is_global = 1;
    path.grh.dgid.global.subnet_prefix = peer.gid_prefix;
    path.grh.dgid.global.interface_id = peer.gid_interface;
    path.grh.sgid_index = static_cast<uint8_t>(port_.chosen.gid.index);
    path.grh.hop_limit = kHopLimit;
    path.grh.traffic_class = settings.traffic_class;
  }
  return attributes;
}

Status Connection::Connect(LinkId /*link*/, std::string_view remote_address) {
  Address peer;
  if (!Decode(remote_address, peer.type, peer.mtu, peer.reads_served, peer.lid, peer.number,
              peer.first_sequence, peer.gid_prefix, peer.gid_interface) ||
      peer.type > GidType::kRoceV2 || peer.mtu < IBV_MTU_256 || peer.mtu > IBV_MTU_4096 ||
      std::max(peer.number, peer.first_sequence) > kLow24Bits) {
    return {Code::kUnavailable, "the peer's data address is malformed"};
  }
  Gid theirs{.type = peer.type};
  Store(theirs.bytes.data(), peer.gid_prefix);
  Store(theirs.bytes.data() + 8, peer.gid_interface);
  const Gid& ours = port_.chosen.gid;
  if (theirs.type != ours.type || theirs.is_ipv4() != ours.is_ipv4()) {
    return Failure(Code::kUnavailable,
                   "the ports' GIDs are of different kinds, {} ({}) and {} ({}); choose a like "
                   "pair with verbs:NAME:gid=INDEX",
                   ours.ToString(), ToString(ours.type), theirs.ToString(), ToString(theirs.type));
  }
  // On RoCE the kernel looks for the peer's Ethernet address, for a second or more if it is gone.
  // Other peers must not wait for that.
  try {
    const SignalsBlocked blocked;
    transition_ = std::async(std::launch::async, MakeReady, pair_.get(), PathTo(peer));
  } catch (const std::system_error& error) {
    return SystemFailure("cannot start a thread", error.code().value());
  }
  transition_.wait_for(kTransitionWait);
  if (!PollConnecting()) connecting_.push_back(this);
  return {};
}

bool Connection::PollConnecting() {
  if (transition_.wait_for(0s) != std::future_status::ready) return false;
  const int error = transition_.get();
  error == 0 ? adapter_.LinkUp(link_) : TakeDown(WorkError::kUnreachable, error);
  return true;
}

void Connection::Fill(ibv_send_wr& request, const Work& work, ibv_sge* segments,
                      size_t& unsignalled_bytes) {
  request = {};
  request.sg_list = segments;
  size_t bytes = 0;
  for (const Segment& segment : work.local) {
    // Some NICs take a length of zero for 2 GiB.
    if (segment.bytes > 0) segments[request.num_sge++] = card_->regions().Describe(segment);
    bytes += segment.bytes;
  }
  request.opcode = work.opcode == Opcode::kSend   ? IBV_WR_SEND
                   : work.opcode == Opcode::kRead ? IBV_WR_RDMA_READ
                   : work.has_notice              ? IBV_WR_RDMA_WRITE_WITH_IMM
                                                  : IBV_WR_RDMA_WRITE;
  request.imm_data = htobe32(work.notice);
  request.wr.rdma = {.remote_addr = work.remote.address,
                     .rkey = static_cast<uint32_t>(work.remote.key)};
  const auto is_host = [&](const Segment& segment) {
    return card_->regions().IsHostMemory(segment.region);
  };
  if (bytes <= card_->shape().inline_bytes && work.opcode != Opcode::kRead &&
      std::ranges::all_of(work.local, is_host)) {
    request.send_flags |= IBV_SEND_INLINE;
  }
  unsignalled_bytes += bytes;
  if (unsignalled_bytes < kSignalEveryBytes) return;
  unsignalled_bytes = 0;
  request.send_flags |= IBV_SEND_SIGNALED;
}

// One chain, and so one doorbell. Operations complete in order, so the last one's entry speaks for
// those before it.
size_t Connection::Post(std::span<const Work> batch, std::span<const OpId> ops) {
  const size_t count = std::min(batch.size(), card_->Allowance(posted_ - completed_));
  if (count == 0) return 0;
  std::vector<ibv_send_wr>& requests = card_->requests;
  const size_t width = card_->shape().max_segments;
  requests.resize(std::max(requests.size(), count));
  card_->segments.resize(requests.size() * width);
  size_t unsignalled_bytes = 0;
  for (size_t i = 0; i < count; ++i) {
    FL_CHECK(batch[i].local.size() <= width);
    Fill(requests[i], batch[i], &card_->segments[i * width], unsignalled_bytes);
    const uint32_t serial = posted_ + i;
    requests[i].wr_id = uint64_t{number_} << 32 | serial;
    requests[i].next = i + 1 < count ? &requests[i + 1] : nullptr;
    ring_[serial & (ring_.size() - 1)] = ops[i];
  }
  requests[count - 1].send_flags |= IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(pair_.get(), requests.data(), &refused);
  // We count the room ourselves, so a refusal is a fault. The close completes the whole chain.
  if (error != 0) TakeDown(WorkError::kOther, error);
  posted_ += count;
  card_->Spend(count);
  return count;
}

void Connection::OnCompletion(const ibv_wc& entry) {
  const uint32_t count = static_cast<uint32_t>(entry.wr_id) - completed_ + 1;
  if (count == 0 || count > posted_ - completed_) return;
  const size_t mask = ring_.size() - 1;
  const WorkError error = Classify(entry.status);
  const int code = static_cast<int>(entry.status);
  // A NIC may flush unsignalled work without a word, so only a success vouches for it. The cause is
  // reported first.
  if (error != WorkError::kNone) adapter_.Complete(ring_[entry.wr_id & mask], error, code);
  for (uint32_t i = 0; i < count; ++i) {
    adapter_.Complete(ring_[completed_++ & mask],
                      error == WorkError::kNone ? WorkError::kNone : WorkError::kFlushed);
  }
  card_->Refund(count);
  if (error != WorkError::kNone) TakeDown(error, code);
}

// The error state stops new work, and only destroying the queue pair is sure to stop all. Between
// the two, its completions are read: mlx5 would delete them, and with them the knowledge of which
// shared receive buffers they had taken.
bool Connection::Close(TimePoint now) {
  if (now == kNever) return Destroy();
  if (transition_.valid()) return false;
  if (destroy_at_ == kNever) {
    ibv_qp_attr attributes{};
    attributes.qp_state = IBV_QPS_ERR;
    const bool failed = Ibv().modify_qp(pair_.get(), &attributes, IBV_QP_STATE) == 0;
    destroy_at_ = Later(now, failed ? card_->LastReceiveWait() : 0s);
  }
  card_->ReadEvents();
  if (!last_receive_reached_ && now < destroy_at_) return false;
  card_->Drain(adapter_);
  if (!last_receive_reached_) card_->NoteNoLastReceive();
  return Destroy();
}

bool Connection::Destroy() {
  if (pair_ == nullptr) return true;
  if (transition_.valid()) transition_.wait();
  std::erase(connecting_, this);
  // EIO says that the NIC is gone, and the queue pair with it.
  const int error = Ibv().destroy_qp(pair_.get());
  if (error != 0 && error != EIO) return false;
  static_cast<void>(pair_.release());  // NOLINT(bugprone-unused-return-value)
  card_->Leave(number_);
  card_->Refund(posted_ - std::exchange(completed_, posted_));
  return true;
}

}  // namespace fenceline::internal
