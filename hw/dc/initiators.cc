#include "hw/dc/initiators.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "hw/verbs/path.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"

namespace fenceline::internal {
namespace {

// A borrower whose work was cancelled does not ask again, and must not hold up the rest.
constexpr Duration kOfferLasts = std::chrono::milliseconds(1);
constexpr size_t kMaxInlineParts = 16;

void SetData(ibv_qp_ex* pair, const ibv_send_wr& request) {
  const std::span list(request.sg_list, request.num_sge);
  if ((request.send_flags & IBV_SEND_INLINE) == 0 || list.empty()) {
    return ibv_wr_set_sge_list(pair, list.size(), list.data());
  }
  std::array<ibv_data_buf, kMaxInlineParts> parts;  // NOLINT(*-member-init): filled below.
  std::ranges::transform(list, parts.begin(), [](const ibv_sge& part) {
    return ibv_data_buf{reinterpret_cast<void*>(part.addr), part.length};  // NOLINT(*-int-to-ptr)
  });
  ibv_wr_set_inline_data_list(pair, list.size(), parts.data());
}

}  // namespace

int Initiator::Post(std::span<const ibv_send_wr> chain, const Destination& to) {
  ibv_wr_start(extended_);
  for (const ibv_send_wr& request : chain) {
    extended_->wr_id = request.wr_id;
    extended_->wr_flags = request.send_flags & ~IBV_SEND_INLINE;
    const auto& remote = request.wr.rdma;
    switch (request.opcode) {
      case IBV_WR_SEND: ibv_wr_send(extended_); break;
      case IBV_WR_RDMA_READ: ibv_wr_rdma_read(extended_, remote.rkey, remote.remote_addr); break;
      case IBV_WR_RDMA_WRITE: ibv_wr_rdma_write(extended_, remote.rkey, remote.remote_addr); break;
      default: ibv_wr_rdma_write_imm(extended_, remote.rkey, remote.remote_addr, request.imm_data);
    }
    // Both setters are needed, even for no bytes.
    mlx5dv_wr_set_dc_addr(direct_, to.handle, to.number, to.key);
    SetData(extended_, request);
  }
  return ibv_wr_complete(extended_);
}

void Initiator::OnPairEvent(ibv_event_type /*event*/) {
  failed_ = true;
  if (borrower_ != nullptr) borrower_->TakeDown(WorkError::kOther);
}

// mlx5 takes exactly these masks.
int Initiators::MakeReady(ibv_qp* pair) const {
  const VerbsSettings& settings = card_.settings();
  const Gid& gid = port_.chosen.gid;
  ibv_qp_attr attributes{};
  attributes.path_mtu = port_.attributes.active_mtu;
  attributes.ah_attr = PathTo(settings, port_, gid, port_.attributes.lid, gid);
  attributes.sq_psn = SystemRandom() & kLow24Bits;
  attributes.timeout = settings.timeout;
  attributes.retry_cnt = settings.retries;
  attributes.rnr_retry = settings.rnr_retries;
  attributes.max_rd_atomic = card_.shape().reads_started;
  int error = StartPair(pair, settings, -1);
  attributes.qp_state = IBV_QPS_RTR;
  if (error == 0)
    error = Ibv().modify_qp(pair, &attributes, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_AV);
  attributes.qp_state = IBV_QPS_RTS;
  if (error != 0) return error;
  return Ibv().modify_qp(pair, &attributes,
                         IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                             IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

Result<std::list<Initiator>> Initiators::Make() const {
  std::list<Initiator> made(1);
  Initiator& initiator = made.front();
  ibv_qp_init_attr_ex attributes = card_.PairAttributes(&initiator);
  attributes.qp_type = IBV_QPT_DRIVER;
  attributes.srq = nullptr;
  attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
  attributes.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ |
                              IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
  mlx5dv_qp_init_attr direct{};
  direct.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC | MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS;
  // The processor would copy a small read out of its completion, to the NIC's address for it. That
  // is no pointer here, and may be a GPU's memory.
  direct.create_flags = MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE;
  direct.dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI;
  initiator.pair_.reset(LoadLibmlx5()->create_qp(attributes.pd->context, &attributes, &direct));
  if (initiator.pair_ == nullptr) {
    return PinFailure("cannot make a DC initiator", size_t{attributes.cap.max_send_wr} * 512,
                      errno);
  }
  if (const int error = MakeReady(initiator.pair_.get()); error != 0) {
    return SystemFailure("cannot start a DC initiator", error);
  }
  initiator.extended_ = Ibv().qp_to_qp_ex(initiator.pair_.get());
  initiator.direct_ = LoadLibmlx5()->qp_ex_from_ibv_qp_ex(initiator.extended_);
  return made;
}

void Initiators::Add(std::list<Initiator> made) {
  all_.splice(all_.end(), made);
  Return(all_.back());
}

Status Initiators::MakeFirst() {
  Result<std::list<Initiator>> made = Make();
  if (made.ok()) Add(std::move(*made));
  return made.status();
}

void Initiators::DestroyAll() {
  for (Initiator& initiator : all_) initiator.pair_ = nullptr;
}

void Initiators::Grow() {
  if (std::exchange(is_growing_, true)) return;
  adapter_.RunAside(
      kCommandJob, [this] { return Make(); },
      [this](Result<std::list<Initiator>> made) {
        is_growing_ = false;
        growth_ = made.status();
        if (made.ok()) Add(std::move(*made));
      });
}

Result<Initiator*> Initiators::Borrow(Borrower& borrower) {
  const auto is_of_group = [&](const Initiator& each) {
    return each.borrower_ != nullptr && each.borrower_->group == borrower.group;
  };
  if (borrower.group &&
      std::ranges::count_if(all_, is_of_group) * size_t{4} >= card_.settings().initiators) {
    StopWaiting(borrower);
    return nullptr;
  }
  // It failed while it lay idle.
  while (!free_.empty() && free_.back()->failed_) {
    Initiator& failed = *free_.back();
    free_.pop_back();
    Recover(failed, [this, &failed](bool recovered) {
      if (!recovered) free_.insert(free_.begin(), &failed);
    });
  }
  if (all_.empty() && !growth_.ok()) return std::exchange(growth_, {});
  if (free_.empty() && all_.size() < card_.settings().initiators) Grow();
  if (!borrower.linked()) waiting_.PushBack(borrower);
  if (free_.empty()) return nullptr;
  if (waiting_.front() != &borrower && now_ - offered_at_ > kOfferLasts) {
    while (waiting_.front() != &borrower) waiting_.PopFront();
  }
  if (waiting_.front() != &borrower) return nullptr;
  waiting_.PopFront();
  offered_at_ = now_;
  Initiator* initiator = free_.back();
  free_.pop_back();
  initiator->borrower_ = &borrower;
  return initiator;
}

void Initiators::StopWaiting(Borrower& borrower) {
  if (borrower.linked()) waiting_.Remove(borrower);
}

void Initiators::Return(Initiator& initiator) {
  if (free_.empty()) offered_at_ = now_;
  initiator.borrower_ = nullptr;
  free_.push_back(&initiator);
}

// The reset deletes its completions. They are one link's, and the adapter makes them up.
void Initiators::Recover(Initiator& initiator, Callback<void(bool)> done) {
  enum class Outcome : uint8_t { kReady, kDestroyed, kRefused };
  ++recovering_;
  adapter_.RunAside(
      kFenceJob,
      [this, &initiator] {
        ibv_qp* pair = initiator.pair_.get();
        ibv_qp_attr attributes{};
        attributes.qp_state = IBV_QPS_RESET;
        if (Ibv().modify_qp(pair, &attributes, IBV_QP_STATE) == 0 && MakeReady(pair) == 0) {
          return Outcome::kReady;
        }
        return Free(initiator.pair_) ? Outcome::kDestroyed : Outcome::kRefused;
      },
      [this, &initiator, done = std::move(done)](Outcome outcome) mutable {
        --recovering_;
        if (outcome == Outcome::kReady) {
          // An event of the failure must not strike the next borrower.
          card_.ReadEvents();
          initiator.failed_ = false;
          Return(initiator);
        } else if (outcome == Outcome::kDestroyed) {
          all_.remove_if([&](const Initiator& each) { return &each == &initiator; });
        }
        done(outcome != Outcome::kRefused);
      });
}

}  // namespace fenceline::internal
