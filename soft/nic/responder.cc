#include "soft/nic/responder.h"

#include <algorithm>

#include "soft/nic/log.h"
#include "soft/nic/machine.h"
#include "soft/nic/opcodes.h"
#include "soft/nic/queue_pair.h"
#include "transport/base/wire.h"

namespace fenceline::nic {
namespace {

constexpr size_t kPacketsAtOnce = 64;
// Packets come here in bursts that no wire would have. So one that would be dropped for want of a
// receive waits this long for an application that is still working through its completions.
constexpr Duration kStarvationTimeout = std::chrono::milliseconds(50);
constexpr Duration kStarvationNap = std::chrono::microseconds(200);
constexpr uint16_t kEfaUnknownHandle = 0xffff;

// One packet's way through the responder.
class Arrival {
 public:
  Arrival(Machine& machine, Wire& wire) : machine_(machine), wire_(wire) {
    payload_ = wire.channel->requests.Front(packet_);
    pair_ = machine.FindPair(packet_.target);
    wire.slot = machine.SlotOf(packet_.source);
  }

  bool IsWorthHolding(TimePoint now);
  void Serve();

 private:
  bool is_reliable() const {
    return packet_.service != Service::kUc && packet_.service != Service::kUd;
  }
  bool is_to_group() const {
    return packet_.target == kMulticastPair && packet_.target_nic == kEveryNic;
  }
  bool IsPairStarved(TimePoint now);
  bool TakesReceive() const;
  void ServeGroup();
  Judgement Execute();
  Judgement ExecuteOneSided();
  Judgement ExecuteSend();
  Judgement Place(const Receive& receive, uint32_t domain, uint64_t offset);
  Judgement TakeReceive(std::list<Receive>& into);
  void Deliver(std::list<Receive>& taken);
  void Punish(const Judgement& refusal);
  void Answer(std::span<const std::byte> payload);

  Machine& machine_;
  Wire& wire_;
  Packet packet_;
  std::span<const std::byte> payload_;
  QueuePair* pair_ = nullptr;
  std::span<const std::byte> fetched_;
  bool receive_failed_ = false;
};

bool Arrival::TakesReceive() const {
  if (IsSend(packet_.opcode)) return packet_.offset == 0;
  return packet_.opcode == IBV_WR_RDMA_WRITE_WITH_IMM && packet_.is_last() &&
         !pair_->writes_take_no_receive();
}

bool Arrival::IsWorthHolding(TimePoint now) {
  if (!is_to_group()) return IsPairStarved(now);
  return std::ranges::any_of(machine_.multicast().PairsOf(GroupOf(packet_)), [&](uint32_t member) {
    pair_ = machine_.FindPair(member);
    return IsPairStarved(now);
  });
}

bool Arrival::IsPairStarved(TimePoint now) {
  if (is_reliable() || pair_ == nullptr || wire_.closed || !TakesReceive()) return false;
  if (!pair_->receives().posted.empty()) {
    pair_->starved_since = kNever;
    return false;
  }
  if (pair_->starved_since == kNever && pair_->receive_queue().size() == 0) return false;
  pair_->starved_since = std::min(pair_->starved_since, now);
  return now < pair_->starved_since + kStarvationTimeout;
}

void Arrival::ServeGroup() {
  for (const uint32_t member : machine_.multicast().PairsOf(GroupOf(packet_))) {
    packet_.target = member;
    pair_ = machine_.FindPair(member);
    receive_failed_ = false;
    if (const Judgement judgement = Execute(); !judgement.ok()) Punish(judgement);
  }
}

void Arrival::Serve() {
  RegionWatch::OnNicUsed();
  if (is_to_group()) return ServeGroup();
  if (const auto refused = wire_.refused.find(packet_.source); refused != wire_.refused.end()) {
    if (refused->second == packet_.attempt) return;
    wire_.refused.erase(refused);
  }
  const Judgement judgement = Execute();
  if (judgement.ok()) {
    if (packet_.is_last() || !fetched_.empty()) Answer(fetched_);
    return;
  }
  wire_.refused[packet_.source] = packet_.attempt;
  packet_.verdict = judgement.verdict;
  packet_.bug = judgement.bug;
  Punish(judgement);
  Answer(std::as_bytes(std::span(judgement.reason)));
}

Judgement Arrival::Execute() {
  PairRecord& record = machine_.RecordIn(machine_.tables(), packet_.target);
  if (Judgement admitted = Admit(machine_.tables(), record, packet_); !admitted.ok()) {
    if (pair_ != nullptr && pair_->state() == IBV_QPS_INIT && packet_.service == Service::kRc) {
      return {Verdict::kSilent,
              fmt::format("queue pair {:#x} is still in INIT; wait until the peer has reached RTR",
                          packet_.target),
              Bug::kState};
    }
    return admitted;
  }
  if (packet_.service == Service::kRc && record.psn() != packet_.psn) {
    const uint32_t expected = record.psn();
    std::string reason = fmt::format("queue pair {:#x} expects PSN {:#x}, and got {:#x}",
                                     packet_.target, expected, packet_.psn);
    const bool is_old = ((packet_.psn - expected) & kPsnMask) > kPsnMask / 2;
    reason += "; each end's rq_psn must be the other's sq_psn";
    if (!is_old || Fetches(packet_.opcode))
      return {Verdict::kSilent, std::move(reason), Bug::kState};
    Report(Bug::kState,
           "{} from queue pair {:#x} is taken for a duplicate, so it is acknowledged and not "
           "carried out: {}",
           OpcodeName(packet_.opcode), packet_.source, reason);
    return {};
  }
  if (pair_->is_connected() && pair_->state() == IBV_QPS_RTR &&
      !std::exchange(pair_->established, true)) {
    pair_->Raise(IBV_EVENT_COMM_EST);
  }
  Judgement judgement = IsSend(packet_.opcode) ? ExecuteSend() : ExecuteOneSided();
  if (judgement.ok())
    record.Advance(record.sequence, packet_.psn + PacketsIn(packet_.bytes, packet_.mtu));
  return judgement;
}

Judgement Arrival::ExecuteOneSided() {
  Judgement memory = AuthorizeRemote(machine_.tables(), pair_->record(), packet_);
  if (!memory.ok()) return memory;
  auto* at = reinterpret_cast<std::byte*>(memory.host + packet_.offset);  // NOLINT(*-int-to-ptr)
  if (packet_.opcode != IBV_WR_RDMA_READ) {
    const iovec target{at, packet_.bytes};
    machine_.buffers().CompareAll(machine_.FindPair(packet_.source));
    if (machine_.buffers().Covers({&target, 1})) machine_.buffers().CompareAll();
  }
  if (packet_.opcode == IBV_WR_RDMA_READ) {
    fetched_ = {at, packet_.bytes};
  } else if (IsAtomic(packet_.opcode) || packet_.opcode == IBV_WR_ATOMIC_WRITE) {
    if (memory.host % 8 != 0)
      return {Verdict::kInvalid, "the atomic's memory is not aligned", Bug::kRequest};
    const std::atomic_ref word(*reinterpret_cast<uint64_t*>(at));
    if (packet_.opcode == IBV_WR_ATOMIC_WRITE) {
      word = internal::Load<uint64_t>(payload_.data());
    } else if (packet_.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
      packet_.operand = word.fetch_add(packet_.operand);
    } else {
      word.compare_exchange_strong(packet_.operand, packet_.swap);
    }
  } else {
    std::list<Receive> taken;
    if (Judgement ready = TakesReceive() ? TakeReceive(taken) : Judgement(); !ready.ok())
      return ready;
    CopyBytes(payload_, at);
    if (packet_.opcode == IBV_WR_RDMA_WRITE_WITH_IMM && packet_.is_last()) Deliver(taken);
    if (packet_.opcode == IBV_WR_RDMA_WRITE && packet_.is_last()) machine_.NoteWriteArrived();
  }
  return {};
}

Judgement Arrival::TakeReceive(std::list<Receive>& into) {
  std::list<Receive>& posted = pair_->receives().posted;
  if (posted.empty()) {
    packet_.operand = pair_->attributes.min_rnr_timer;
    return {Verdict::kNotReady,
            fmt::format("queue pair {:#x} has no receive posted", packet_.target)};
  }
  into.splice(into.end(), posted, posted.begin());
  SharedReceiveQueue* shared = pair_->shared();
  if (shared != nullptr && posted.size() < shared->limit) {
    shared->limit = 0;
    machine_.Raise(shared->context,
                   {.element = {.srq = shared}, .event_type = IBV_EVENT_SRQ_LIMIT_REACHED});
  }
  return {};
}

Judgement Arrival::Place(const Receive& receive, uint32_t domain, uint64_t offset) {
  Keys& keys = machine_.keys();
  const Judgement memory =
      keys.Resolve(receive.list, domain, IBV_ACCESS_LOCAL_WRITE, offset, payload_.size());
  if (!memory.ok()) {
    // The mistake is this end's.
    Report(memory.bug, "the receive with wr_id {} on queue pair {:#x} failed: {}", receive.id,
           packet_.target, memory.reason);
    return {Verdict::kFailed, memory.reason};
  }
  if (machine_.buffers().Covers(keys.parts())) {
    machine_.buffers().CompareAll();
    keys.Resolve(receive.list, domain, IBV_ACCESS_LOCAL_WRITE, offset, payload_.size());
  }
  if (packet_.opcode == IBV_WR_SEND_WITH_INV && packet_.is_last()) {
    std::string problem = keys.Invalidate(packet_.immediate, pair_->domain());
    if (!problem.empty()) return {Verdict::kFailed, std::move(problem), Bug::kRemoteKey};
  }
  keys.Scatter(payload_.data());
  return {};
}

Judgement Arrival::ExecuteSend() {
  std::list<Receive> taken;
  // A message that was cut short leaves its receive to the sender's next.
  if (auto begun = pair_->filling.extract(packet_.source)) taken = std::move(begun.mapped());
  if (taken.empty() && packet_.offset > 0)
    return {Verdict::kSilent, "the message's start was lost"};
  if (Judgement ready = taken.empty() ? TakeReceive(taken) : Judgement(); !ready.ok()) return ready;

  const Receive& receive = taken.front();
  const uint32_t room = packet_.service == Service::kUd ? kGrhBytes : 0;
  const uint32_t domain =
      pair_->shared() != nullptr ? NumberOf(pair_->shared()->pd) : pair_->domain();
  Judgement judgement;
  ibv_wc_status status = IBV_WC_LOC_PROT_ERR;
  if (room + packet_.total > receive.capacity()) {
    status = IBV_WC_LOC_LEN_ERR;
    judgement = {Verdict::kTooLong,
                 fmt::format("the message needs {} bytes{}, and the receive with wr_id {} has {}",
                             room + packet_.total, room > 0 ? " with its 40 for the GRH" : "",
                             receive.id, receive.capacity()),
                 Bug::kRequest};
  } else {
    judgement = Place(receive, domain, packet_.offset + (packet_.has_grh ? 0 : room));
  }
  if (!judgement.ok()) {
    receive_failed_ = true;
    pair_->CompleteReceive(receive.id, status);
    return judgement;
  }
  if (packet_.is_last()) {
    Deliver(taken);
  } else {
    pair_->filling[packet_.source] = std::move(taken);
  }
  return {};
}

void Arrival::Deliver(std::list<Receive>& taken) {
  const unsigned opcode = packet_.opcode;
  Completion completion{
      .pair = pair_, .source_nic = packet_.source_nic, .took_no_receive = taken.empty()};
  ibv_wc& entry = completion.entry;
  entry.wr_id = taken.empty() ? 0 : taken.front().id;
  entry.opcode = IsSend(opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM;
  entry.byte_len = packet_.total + (packet_.service == Service::kUd ? kGrhBytes : 0);
  entry.qp_num = packet_.target;
  entry.src_qp = packet_.source;
  entry.sl = machine_.profile().is_ethernet() && packet_.has_grh ? RoceTypeOf(payload_.data())
                                                                 : packet_.level;
  entry.slid = machine_.profile().Lid(packet_.source_nic);
  if (opcode != IBV_WR_SEND) {
    entry.imm_data = packet_.immediate;
    entry.wc_flags = opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_WITH_IMM;
  }
  if (machine_.profile().is_efa()) {
    const bool known =
        static_cast<Domain*>(pair_->qp_base.pd)->handles.contains(packet_.source_nic);
    entry.slid = known ? packet_.source_nic : kEfaUnknownHandle;
  } else if (packet_.has_grh) {
    entry.wc_flags |= IBV_WC_GRH;
  }
  pair_->receive_queue().Push(completion, packet_.solicited);
  machine_.NoteDelivered();
  std::list<Receive>& spare = pair_->receives().spare;
  spare.splice(spare.begin(), taken);
}

// A DC target and an SRD pair serve others too, and outlive one sender's mistake.
void Arrival::Punish(const Judgement& refusal) {
  const bool harmless =
      refusal.verdict == Verdict::kSilent || refusal.verdict == Verdict::kNotReady;
  if (!harmless || !is_reliable()) {
    // A reliable requester hears the reason, and reports it with its request.
    Report(is_reliable() ? Bug::kNone : refusal.bug, "{} from queue pair {:#x} is {}: {}",
           OpcodeName(packet_.opcode), packet_.source, is_reliable() ? "refused" : "dropped",
           refusal.reason);
  }
  if (harmless) return;
  if (packet_.service == Service::kRc && !receive_failed_) {
    pair_->Break(refusal.verdict == Verdict::kBadAccess ? IBV_EVENT_QP_ACCESS_ERR
                                                        : IBV_EVENT_QP_REQ_ERR);
  } else if (receive_failed_ && packet_.service != Service::kDcTarget &&
             !machine_.profile().is_efa()) {
    pair_->Break();
  }
}

void Arrival::Answer(std::span<const std::byte> payload) {
  if (!is_reliable() || wire_.closed) return;
  Ring& ring = wire_.channel->responses;
  CopyBytes(payload, ring.Reserve(payload.size()));
  ring.Commit(packet_, payload.size());
}

}  // namespace

void ForgetSender(Machine& machine, uint32_t slot) {
  for (QueuePair* pair : machine.Pairs()) {
    if (pair->service() != Service::kDcTarget) continue;
    std::list<Receive>& posted = pair->receives().posted;
    for (auto next = pair->filling.begin(); next != pair->filling.end();) {
      const auto begun = next++;
      if (machine.SlotOf(begun->first) != slot) continue;
      posted.splice(posted.begin(), begun->second);
      pair->filling.erase(begun);
    }
  }
}

size_t Respond(Machine& machine, Wire& wire, TimePoint now, TimePoint& due) {
  Channel& channel = *wire.channel;
  size_t count = 0;
  while (!channel.requests.empty() && (wire.closed || channel.responses.HasRoom())) {
    if (count == kPacketsAtOnce && !wire.closed) {
      due = now;
      break;
    }
    Arrival arrival(machine, wire);
    if (arrival.IsWorthHolding(now)) {
      due = std::min(due, now + kStarvationNap);
      break;
    }
    arrival.Serve();
    channel.requests.Pop();
    ++count;
  }
  if (count > 0) wire.Wake(false);
  return count;
}

}  // namespace fenceline::nic
