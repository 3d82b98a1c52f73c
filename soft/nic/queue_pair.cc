#include "soft/nic/queue_pair.h"

#include <algorithm>
#include <bit>

#include "soft/nic/direct.h"
#include "soft/nic/log.h"
#include "soft/nic/machine.h"
#include "soft/nic/region_watch.h"
#include "soft/nic/transitions.h"

namespace fenceline::nic {
namespace {

// It rounds up as real NICs do. Returns an error number.
int GrantSizes(const Profile& profile, Service service, bool has_shared, ibv_qp_cap& sizes) {
  if (has_shared || service == Service::kDcInitiator) sizes.max_recv_wr = sizes.max_recv_sge = 0;
  if (service == Service::kDcTarget) sizes = {};
  const auto limits = std::to_array<std::tuple<std::string_view, uint32_t, uint32_t>>({
      {"max_send_wr", sizes.max_send_wr, profile.max_send_requests},
      {"max_recv_wr", sizes.max_recv_wr, kMaxReceiveRequests},
      {"max_send_sge", sizes.max_send_sge, profile.max_segments},
      {"max_recv_sge", sizes.max_recv_sge, profile.max_segments},
      {"max_inline_data", sizes.max_inline_data, profile.max_inline_bytes},
  });
  for (const auto& [name, asked, limit] : limits) {
    if (asked > limit)
      return Refuse(EINVAL, "{} is {}, and the NIC's limit is {}", name, asked, limit);
  }
  if (sizes.max_send_wr > 0) {
    sizes.max_send_wr = std::bit_ceil(sizes.max_send_wr);
    sizes.max_send_sge = std::max(sizes.max_send_sge, 1U);
    sizes.max_inline_data =
        std::clamp(sizes.max_send_sge * 16, sizes.max_inline_data, profile.max_inline_bytes);
  }
  if (sizes.max_recv_wr > 0) {
    sizes.max_recv_wr = std::bit_ceil(sizes.max_recv_wr);
    sizes.max_recv_sge = std::max(sizes.max_recv_sge, 1U);
  }
  return 0;
}

int CheckQueues(const ibv_qp_init_attr_ex& attributes, Service service) {
  if (attributes.send_cq == nullptr || attributes.recv_cq == nullptr) {
    return Refuse(Bug::kRequest, EINVAL, "a queue pair needs both send_cq and recv_cq");
  }
  const ibv_context* context = attributes.pd->context;
  if (attributes.send_cq->context != context || attributes.recv_cq->context != context ||
      (attributes.srq != nullptr && attributes.srq->context != context)) {
    return Refuse(Bug::kRequest, EINVAL,
                  "a queue pair's queues and domain must be of one device context");
  }
  if (service == Service::kDcTarget && attributes.srq == nullptr) {
    return Refuse(EINVAL, "a DC target needs a shared receive queue");
  }
  return 0;
}

void CopyAttributes(const ibv_qp_attr& from, int mask, ibv_qp_attr& to) {
  const auto copy = [&](int bit, auto member) {
    if ((mask & bit) != 0) to.*member = from.*member;
  };
  copy(IBV_QP_ACCESS_FLAGS, &ibv_qp_attr::qp_access_flags);
  copy(IBV_QP_PORT, &ibv_qp_attr::port_num);
  copy(IBV_QP_QKEY, &ibv_qp_attr::qkey);
  copy(IBV_QP_AV, &ibv_qp_attr::ah_attr);
  copy(IBV_QP_PATH_MTU, &ibv_qp_attr::path_mtu);
  copy(IBV_QP_TIMEOUT, &ibv_qp_attr::timeout);
  copy(IBV_QP_RETRY_CNT, &ibv_qp_attr::retry_cnt);
  copy(IBV_QP_RNR_RETRY, &ibv_qp_attr::rnr_retry);
  copy(IBV_QP_RQ_PSN, &ibv_qp_attr::rq_psn);
  copy(IBV_QP_MAX_QP_RD_ATOMIC, &ibv_qp_attr::max_rd_atomic);
  copy(IBV_QP_MIN_RNR_TIMER, &ibv_qp_attr::min_rnr_timer);
  copy(IBV_QP_SQ_PSN, &ibv_qp_attr::sq_psn);
  copy(IBV_QP_MAX_DEST_RD_ATOMIC, &ibv_qp_attr::max_dest_rd_atomic);
  copy(IBV_QP_PATH_MIG_STATE, &ibv_qp_attr::path_mig_state);
  copy(IBV_QP_DEST_QPN, &ibv_qp_attr::dest_qp_num);
  to.rq_psn &= kPsnMask;
  to.sq_psn &= kPsnMask;
}

}  // namespace

QueuePair::QueuePair(Machine& machine, const VendorAttributes& vendor)
    : ibv_qp_ex{}, machine_(machine), vendor_(vendor), sender_(machine, *this) {}

QueuePair* QueuePair::Create(Machine& machine, ibv_qp_init_attr_ex& attributes,
                             const VendorAttributes& vendor) {
  ibv_qp_cap sizes = attributes.cap;
  int error = machine.RefuseCreation(internal::Fault::kResourceError);
  if (error == 0) error = CheckQueues(attributes, vendor.service);
  if (error == 0) {
    error = GrantSizes(machine.profile(), vendor.service, attributes.srq != nullptr, sizes);
  }
  if (error != 0) return Refused{error};
  std::unique_ptr<QueuePair> pair(new QueuePair(machine, vendor));
  pair->number_ = machine.Enlist(*pair);
  if (pair->number_ == 0) {
    return Refuse(ENOMEM, "the process has its {} queue pairs", machine.profile().max_pairs());
  }
  ibv_qp& base = pair->qp_base;
  base.context = attributes.pd->context;
  base.qp_context = attributes.qp_context;
  base.pd = attributes.pd;
  base.send_cq = attributes.send_cq;
  base.recv_cq = attributes.recv_cq;
  base.srq = attributes.srq;
  base.handle = pair->number_;
  // A DC target has no number until it is ready to receive.
  base.qp_num = vendor.service == Service::kDcTarget ? 0 : pair->number_;
  base.qp_type = attributes.qp_type;
  pair->nic_ = Context::Of(base.context).nic;
  pair->attributes.cap = attributes.cap = sizes;
  if (machine.profile().has_ece() && vendor.service != Service::kUc &&
      vendor.service != Service::kUd) {
    pair->ece.reported = Ece::kVersion | machine.profile().ece_options;
  }
  pair->signals_all = attributes.sq_sig_all != 0;
  pair->own_receives_.max_requests = sizes.max_recv_wr;
  pair->own_receives_.max_segments = sizes.max_recv_sge;
  auto& domain = *static_cast<Domain*>(base.pd);
  ++domain.users;
  ++domain.pairs;
  if (domain.pairs == 1) RegionWatch::OnFirstPair();
  ++pair->send_queue().users;
  ++pair->receive_queue().users;
  if (base.srq != nullptr) ++pair->shared()->users;
  return pair.release();
}

void QueuePair::Retire() {
  Enter(IBV_QPS_RESET);
  machine_.Dismiss(*this);
  auto& domain = *static_cast<Domain*>(qp_base.pd);
  --domain.users;
  --domain.pairs;
  domain.may_be_done = true;
  --send_queue().users;
  --receive_queue().users;
  if (shared() != nullptr) --shared()->users;
}

PairRecord& QueuePair::record() const { return machine_.RecordIn(machine_.tables(), number_); }

int QueuePair::CheckValues(const ibv_qp_attr& changes, int mask, Path& path) const {
  struct Bound {
    int bit;
    std::string_view name;
    uint32_t value;
    uint32_t least;
    uint32_t most;
  };
  const auto given = [&](int bit) { return (mask & bit) != 0; };
  const auto bounds = std::to_array<Bound>({
      {IBV_QP_PORT, "port_num", changes.port_num, kOnlyPort, kOnlyPort},
      {IBV_QP_PKEY_INDEX, "pkey_index", changes.pkey_index, 0, 0},
      {IBV_QP_PATH_MTU, "path_mtu", given(IBV_QP_PATH_MTU) ? uint32_t{changes.path_mtu} : 0,
       IBV_MTU_256, IBV_MTU_4096},
      {IBV_QP_TIMEOUT, "timeout", changes.timeout, 0, 31},
      {IBV_QP_RETRY_CNT, "retry_cnt", changes.retry_cnt, 0, 7},
      {IBV_QP_RNR_RETRY, "rnr_retry", changes.rnr_retry, 0, 7},
      {IBV_QP_MIN_RNR_TIMER, "min_rnr_timer", changes.min_rnr_timer, 0, 31},
      {IBV_QP_MAX_QP_RD_ATOMIC, "max_rd_atomic", changes.max_rd_atomic, 0, kMaxReadsInFlight},
      {IBV_QP_MAX_DEST_RD_ATOMIC, "max_dest_rd_atomic", changes.max_dest_rd_atomic, 0,
       kMaxReadsInFlight},
      {IBV_QP_DEST_QPN, "dest_qp_num", changes.dest_qp_num, 0, 0xffffff},
  });
  for (const Bound& bound : bounds) {
    if (given(bound.bit) && (bound.value < bound.least || bound.value > bound.most)) {
      return Refuse(Bug::kState, EINVAL,
                    "ibv_modify_qp of queue pair {:#x}: {} is {}; give {} to {}", number_,
                    bound.name, bound.value, bound.least, bound.most);
    }
  }
  if (given(IBV_QP_CUR_STATE) && changes.cur_qp_state != state()) {
    return Refuse(has_failed_unseen() ? Bug::kNone : Bug::kState, EINVAL,
                  "ibv_modify_qp of queue pair {:#x}: cur_qp_state is not its state, {}", number_,
                  StateName(state()));
  }
  if (given(IBV_QP_ALT_PATH)) return Unsupported("an alternate path");
  if (!given(IBV_QP_AV) || service() == Service::kDcInitiator) return 0;
  // A DC target's address says only how it answers.
  ibv_ah_attr address = changes.ah_attr;
  const GidTable& gids = machine_.gids(nic_);
  const GidEntry* own = gids.At(address.grh.sgid_index);
  if (service() == Service::kDcTarget && own != nullptr) address.grh.dgid = GidOf(own->bytes);
  // A fault may have just moved the GID.
  const Bug of_gid = machine_.settings().plan.rules.empty() ? Bug::kState : Bug::kNone;
  return ResolvePath(machine_.profile(), gids, address, of_gid, path);
}

// The NIC keeps those of the options that it has.
void QueuePair::ApplyEce() {
  if (ece.asked == 0) return;
  ece.in_use = std::exchange(ece.asked, 0) & machine_.profile().ece_options;
  ece.reported = Ece::kVersion | ece.in_use;
  Explain("queue pair {:#x} uses the ECE options {:#x}", number_, ece.in_use);
}

int QueuePair::Modify(const ibv_qp_attr& changes, int mask) {
  const ibv_qp_state from = state();
  const ibv_qp_state to = (mask & IBV_QP_STATE) != 0 ? changes.qp_state : from;
  if (const std::string problem = CheckTransition(service(), from, to, mask); !problem.empty()) {
    // Clean-ups move every pair to the error state, and expect some to refuse.
    const bool is_innocent = has_failed_unseen() || (to == IBV_QPS_ERR && mask == IBV_QP_STATE);
    return Refuse(is_innocent ? Bug::kNone : Bug::kState, EINVAL,
                  "ibv_modify_qp of queue pair {:#x}: {}", number_, problem);
  }
  Path path = path_;
  int error = CheckValues(changes, mask, path);
  if (error == 0 && to == IBV_QPS_RTR)
    error = machine_.RefuseCreation(internal::Fault::kResourceError);
  if (error != 0) return error;
  path_ = path;
  CopyAttributes(changes, mask, attributes);
  if (to == IBV_QPS_INIT || to == IBV_QPS_RTR) ApplyEce();
  if (to == IBV_QPS_SQD && from != to) {
    reports_drain_ = (mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) != 0 && changes.en_sqd_async_notify != 0;
  }
  Enter(to);
  qp_base.state = to;
  if (to == IBV_QPS_RESET || to == IBV_QPS_INIT || to == IBV_QPS_ERR) return 0;
  if (to == IBV_QPS_RTR || (mask & (IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY)) != 0)
    Publish(to == IBV_QPS_RTR);
  qp_base.qp_num = number_;
  if (is_connected()) machine_.Connect(*this);
  machine_.Activate(*this);
  return 0;
}

void QueuePair::Enter(ibv_qp_state state) {
  if (state == IBV_QPS_ERR) return Break();
  attributes.qp_state = state;
  if (state != IBV_QPS_RESET) return;
  Withdraw();
  sender_.Reset();
  own_receives_.posted.clear();
  filling.clear();
  established = false;
  ece.in_use = 0;
  const bool erases = machine_.profile().is_mellanox_like();
  send_queue().Forget(*this, erases);
  receive_queue().Forget(*this, erases);
  const ibv_qp_cap sizes = attributes.cap;
  attributes = {};
  attributes.cap = sizes;
}

// A pair that is running stays reachable meanwhile, or its peer would retry.
void QueuePair::Publish(bool with_psn) {
  PairRecord& entry = record();
  entry.domain = domain();
  entry.access = attributes.qp_access_flags;
  if (service() == Service::kRc && attributes.max_dest_rd_atomic == 0) {
    entry.access &= ~(IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
  }
  entry.peer = attributes.dest_qp_num;
  entry.ece_options = ece.in_use;
  entry.mtu = mtu();
  entry.nic = nic_;
  entry.service = service();
  entry.secret = service() == Service::kDcTarget ? vendor_.dc_key : attributes.qkey;
  if (with_psn) entry.sequence = (entry.sequence | kPsnMask) + 1 + attributes.rq_psn;
  if (entry.number.exchange(number_) != 0) FenceCopies(machine_.fabric(), number_, 0);
}

void QueuePair::Withdraw() {
  if (record().number.exchange(0) != 0) FenceCopies(machine_.fabric(), number_, 0);
}

void QueuePair::Break() {
  if (std::exchange(attributes.qp_state, IBV_QPS_ERR) == IBV_QPS_ERR) return;
  Withdraw();
  sender_.Flush();
  FlushReceives();
  if (shared() != nullptr && service() != Service::kDcInitiator) {
    Raise(IBV_EVENT_QP_LAST_WQE_REACHED);
  }
}

void QueuePair::Break(ibv_event_type event) {
  if (state() == IBV_QPS_ERR || state() == IBV_QPS_RESET) return;
  Raise(event);
  Break();
}

void QueuePair::OnSendError() {
  if (service() == Service::kSrd) return;
  if (is_reliable()) return Break();
  attributes.qp_state = IBV_QPS_SQE;
  sender_.Flush();
}

void QueuePair::OnDrained() {
  if (std::exchange(reports_drain_, false)) Raise(IBV_EVENT_SQ_DRAINED);
}

void QueuePair::Raise(ibv_event_type event) {
  machine_.Raise(qp_base.context, {.element = {.qp = &qp_base}, .event_type = event});
}

void QueuePair::FlushReceives() {
  for (const auto& entry : std::exchange(filling, {})) {
    for (const Receive& receive : entry.second) CompleteReceive(receive.id, IBV_WC_WR_FLUSH_ERR);
  }
  for (const Receive& receive : std::exchange(own_receives_.posted, {})) {
    CompleteReceive(receive.id, IBV_WC_WR_FLUSH_ERR);
  }
}

void QueuePair::CompleteReceive(uint64_t id, ibv_wc_status status) {
  Completion completion{.pair = this};
  completion.entry.wr_id = id;
  completion.entry.status = status;
  completion.entry.qp_num = number_;
  completion.entry.vendor_err = machine_.VendorCode(status);
  if (machine_.profile().is_efa()) completion.entry.opcode = IBV_WC_RECV;
  receive_queue().Push(completion);
}

int QueuePair::PostReceive(const ibv_recv_wr& request) {
  if (shared() != nullptr || service() == Service::kDcInitiator) {
    return Refuse(
        Bug::kRequest, EINVAL,
        "the receive with wr_id {} is refused: queue pair {:#x} has no receive queue of its own",
        request.wr_id, number_);
  }
  if (state() == IBV_QPS_RESET || (state() == IBV_QPS_ERR && machine_.profile().is_efa())) {
    return Refuse(
        has_failed_unseen() ? Bug::kNone : Bug::kState, EINVAL,
        "the receive with wr_id {} is refused: queue pair {:#x} is in {}; post from INIT on",
        request.wr_id, number_, StateName(state()));
  }
  const int error = own_receives_.Post(qp_base.pd, request);
  if (state() == IBV_QPS_ERR) FlushReceives();
  return error;
}

}  // namespace fenceline::nic
