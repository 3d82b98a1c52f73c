// From the send queue to the wire.
#include "soft/nic/sender.h"

#include <algorithm>

#include "soft/nic/direct.h"
#include "soft/nic/log.h"
#include "soft/nic/machine.h"
#include "soft/nic/opcodes.h"
#include "soft/nic/queue_pair.h"

namespace fenceline::nic {
namespace {

using namespace std::chrono_literals;

// One run moves about this much, so that no call holds the NIC for long.
constexpr uint32_t kRunBytes = 1 << 20;
// What a request costs besides its bytes.
constexpr int64_t kRequestCost = 512;
// An unreliable packet is dropped when its peer has taken none for this long.
constexpr Duration kUnreliableTimeout = 100ms;
// EFA gives up on a peer by itself, and libfabric relies on that to close an endpoint.
constexpr Duration kSrdTimeout = 3s;
constexpr uint32_t kControlledQkey = 1U << 31;
// What an Ethernet MTU of 1,500 lets through.
constexpr uint32_t kSmallMtu = 1024;

}  // namespace

TimePoint Sender::Run(TimePoint now) {
  budget_ = kRunBytes;
  const TimePoint due = pair_.service() == Service::kSrd ? RunInAnyOrder(now) : RunInOrder(now);
  if (pair_.state() == IBV_QPS_SQD && drained()) pair_.OnDrained();
  return due;
}

bool Sender::drained() const {
  return flying_.empty() && (waiting_.empty() || !waiting_.front().state.begun);
}

TimePoint Sender::RunInOrder(TimePoint now) {
  while (!waiting_.empty()) {
    const Request::State& head = waiting_.front().state;
    const bool finishing = pair_.state() == IBV_QPS_SQD && head.begun;
    if (pair_.state() != IBV_QPS_RTS && !finishing) break;
    if (now < head.not_before) return head.not_before;
    const Step step = budget_ > 0 ? Advance(waiting_.begin(), now) : Step::kSpent;
    if (step == Step::kStalled) return head.deadline;
    if (step == Step::kSpent) return now;
  }
  return kNever;
}

TimePoint Sender::RunInAnyOrder(TimePoint now) {
  const Mishap silent{IBV_WC_RESP_TIMEOUT_ERR, "the peer has been stopped for seconds"};
  // A peer that answers others is only behind.
  const auto is_overdue = [&](Request::State& state) {
    const Wire* wire =
        state.deadline <= now && state.begun ? machine_.fabric().Reach(state.slot) : nullptr;
    if (wire != nullptr) state.deadline = wire->heard_at + kSrdTimeout;
    return state.deadline <= now && state.begun;
  };
  while (!flying_.empty() && is_overdue(flying_.front().state)) Fail(flying_.begin(), silent);
  TimePoint due = kNever;
  for (auto next = waiting_.begin(); next != waiting_.end() && pair_.state() == IBV_QPS_RTS;) {
    const auto request = next++;
    Request::State& state = request->state;
    if (now < state.not_before) {
      due = std::min(due, state.not_before);
    } else if (is_overdue(state)) {
      Fail(request, silent);
    } else {
      if (state.deadline == kNever || !state.begun) state.deadline = now + kSrdTimeout;
      const size_t before = waiting_.size();
      const Step step = budget_ > 0 ? Advance(request, now) : Step::kSpent;
      if (step == Step::kSpent) return now;
      if (waiting_.size() == before) {
        due = std::min(due, step == Step::kStalled ? state.deadline : state.not_before);
      }
    }
  }
  return flying_.empty() ? due : std::min(due, flying_.front().state.deadline);
}

// Completions are in order, so whatever could end at once waits for those before it.
bool Sender::MustWaitForOthers(const Request& request) const {
  if (flying_.empty() || pair_.service() == Service::kSrd) return false;
  const Request& last = flying_.back();
  return request.state.doom || last.state.doom || IsLocal(request.work.opcode) ||
         (request.work.flags & IBV_SEND_FENCE) != 0 ||
         (!pair_.is_connected() &&
          (request.work.target != last.work.target || request.work.path.nic != last.work.path.nic));
}

Judgement Sender::ResolveLocal(const Request& request, uint32_t offset, uint32_t bytes) const {
  return machine_.keys().Resolve(request.list, pair_.domain(),
                                 Fetches(request.work.opcode) ? IBV_ACCESS_LOCAL_WRITE : 0, offset,
                                 bytes);
}

std::optional<Mishap> Sender::Inspect(const Request& request) const {
  const Request::Work& work = request.work;
  const uint64_t total = request.state.total;
  const uint32_t limit = pair_.service() == Service::kUd ? machine_.profile().mtu
                         : IsSend(work.opcode)           ? machine_.profile().max_send_bytes
                                                         : kMaxRdmaBytes;
  if (total > limit) {
    return Mishap{IBV_WC_LOC_LEN_ERR,
                  fmt::format("it has {} bytes, and the limit is {}", total, limit), Bug::kRequest};
  }
  if ((IsAtomic(work.opcode) || work.opcode == IBV_WR_ATOMIC_WRITE) && total != sizeof(uint64_t)) {
    return Mishap{IBV_WC_LOC_LEN_ERR, fmt::format("an atomic has 8 bytes, not {}", total),
                  Bug::kRequest};
  }
  if (work.handle_domain != nullptr && work.handle_domain != pair_.qp_base.pd &&
      machine_.profile().is_efa()) {
    return Mishap{IBV_WC_LOC_QP_OP_ERR, "its address handle is of another protection domain",
                  Bug::kRequest};
  }
  // Its lkey matters only when the data returns.
  if (Fetches(work.opcode)) return std::nullopt;
  Judgement memory = ResolveLocal(request, 0, 0);
  if (memory.ok()) return std::nullopt;
  return Mishap{IBV_WC_LOC_PROT_ERR, std::move(memory.reason), memory.bug};
}

void Sender::Begin(Request& request) {
  Request::Work& work = request.work;
  if (pair_.is_connected()) {
    work.path = pair_.path();
    work.target = pair_.attributes.dest_qp_num;
  } else if (pair_.service() == Service::kUd && (work.secret & kControlledQkey) != 0) {
    work.secret = pair_.attributes.qkey;
  }
  Request::State& state = request.state;
  state.begun = true;
  state.slot = machine_.SlotOf(work.target);
  if (IsToGroup(work)) {
    state.slot = machine_.multicast().NextSlot(0, Machine::Now());
    std::tie(work.operand, work.swap) = SplitGid(BytesOf(work.path.route.dgid));
  }
  state.psn = pair_.attributes.sq_psn;
  pair_.attributes.sq_psn = (state.psn + PacketsIn(state.total, pair_.mtu())) & kPsnMask;
}

Sender::Step Sender::Advance(Entry request, TimePoint now) {
  const Request::Work& work = request->work;
  Request::State& state = request->state;
  const bool alone = flying_.empty() || pair_.service() == Service::kSrd;
  if (MustWaitForOthers(*request)) return Step::kStalled;
  if (state.spent) {
    Fail(request, *state.doom);
    return Step::kMoved;
  }
  if (IsLocal(work.opcode)) return RunLocally(request, now);
  if (const std::optional<Mishap> mishap = Inspect(*request)) {
    if (!alone) return Step::kStalled;
    if (mishap->status == IBV_WC_LOC_LEN_ERR && pair_.service() == Service::kUd &&
        machine_.profile().family == Family::kRoce) {
      ReportOn(request->work, mishap->bug, "succeeds and sends nothing, as on soft-RoCE",
               mishap->reason);
      Complete(request, IBV_WC_SUCCESS);
      return Step::kMoved;
    }
    Fail(request, *mishap);
    return Step::kMoved;
  }
  if (!state.begun) Begin(*request);
  // A refusal ends an attempt, and with it all that follows on an ordered transport.
  if (state.attempt == 0)
    state.attempt = alone ? machine_.NextSerial() : flying_.back().state.attempt;

  const Flaw flaw = machine_.profile().flaw;
  std::string_view lost;
  Wire* wire = nullptr;
  if (work.path.nic == kNowhere || path_removed) {
    lost = "no NIC has the address";
  } else if (machine_.IsDown(pair_.nic())) {
    lost = "the port is down";
  } else if (!HasSource(work.path, machine_.gids(pair_.nic()))) {
    lost = "the GID that it is sent from has gone";
  } else if (std::min<uint64_t>(state.total, pair_.mtu()) > machine_.profile().mtu) {
    lost = "its packets exceed the port's MTU";
  } else if (flaw == Flaw::kDeadRail && pair_.nic() == machine_.settings().nics - 1) {
    lost = "the NIC's flaw is that it reaches nobody";
  } else if (flaw == Flaw::kSmallMtu && std::min<uint64_t>(state.total, pair_.mtu()) > kSmallMtu) {
    lost = "the NIC's flaw is that large packets are dropped";
  } else if (wire = machine_.fabric().Reach(state.slot); wire == nullptr) {
    lost = "no process of this fabric has the peer's queue pair";
  }
  if (wire == nullptr) {
    if (!alone) return Step::kStalled;
    OnSilence(request, lost, now);
    return Step::kMoved;
  }
  if (const std::optional<Step> step = TryDirectly(request, *wire, now)) return *step;
  return Transmit(request, *wire, now);
}

Sender::Step Sender::RunLocally(Entry request, TimePoint now) {
  const Request::Work& work = request->work;
  const bool binds = work.opcode == IBV_WR_BIND_MW;
  const std::string problem =
      binds ? machine_.keys().Bind(work.binding, pair_.domain(), pair_.number())
            : machine_.keys().Invalidate(work.immediate, pair_.domain());
  if (problem.empty()) {
    Succeed(request, now);
  } else {
    // Soft-RoCE has no status for it.
    const ibv_wc_status bad_bind =
        machine_.profile().family == Family::kRoce ? IBV_WC_WR_FLUSH_ERR : IBV_WC_MW_BIND_ERR;
    Fail(request, {binds ? bad_bind : IBV_WC_LOC_QP_OP_ERR, problem, Bug::kRequest});
  }
  return Step::kMoved;
}

Packet Sender::PacketOf(const Request& request, uint32_t most_bytes) const {
  const Request::Work& work = request.work;
  const Request::State& state = request.state;
  const auto total = static_cast<uint32_t>(state.total);
  const Service service = pair_.service();
  return {.serial = state.serial,
          .attempt = state.attempt,
          .address = work.address,
          .secret = work.secret,
          .operand = work.operand,
          .swap = work.swap,
          .source = pair_.number(),
          .target = work.target,
          .psn = (state.psn + state.sent / pair_.mtu()) & kPsnMask,
          .key = work.key,
          .immediate = work.immediate,
          .total = total,
          .offset = state.sent,
          .bytes = std::min(most_bytes, total - state.sent),
          .ece_options = pair_.ece.in_use,
          .mtu = static_cast<uint16_t>(pair_.mtu()),
          .service = service == Service::kDcInitiator ? Service::kDcTarget : service,
          .opcode = static_cast<uint8_t>(work.opcode),
          .source_nic = static_cast<uint8_t>(pair_.nic()),
          .target_nic = static_cast<uint8_t>(work.path.nic),
          .target_kind = work.path.target_kind,
          .level = work.path.level,
          .solicited = (work.flags & IBV_SEND_SOLICITED) != 0,
          .has_grh = service == Service::kUd && work.path.global};
}

// The copy will change this process's memory.
void Sender::BeforeOwnCopy(const Packet& packet, const PairRecord& record) {
  if (packet.opcode == IBV_WR_RDMA_READ) return machine_.buffers().CompareAll();
  machine_.buffers().CompareAll(&pair_);
  const uint64_t host = AuthorizeRemote(machine_.tables(), record, packet).host;
  const iovec target{reinterpret_cast<void*>(host), packet.total};  // NOLINT(*-int-to-ptr)
  if (machine_.buffers().Covers({&target, 1})) machine_.buffers().CompareAll();
}

// Nothing means that it has to go as packets.
std::optional<Sender::Step> Sender::TryDirectly(Entry request, Wire& wire, TimePoint now) {
  Request::State& state = request->state;
  const unsigned opcode = request->work.opcode;
  if ((opcode != IBV_WR_RDMA_WRITE && opcode != IBV_WR_RDMA_READ) || state.total == 0 ||
      state.as_packets || !machine_.settings().uses_ptrace ||
      (wire.greeted && wire.tables == nullptr)) {
    return std::nullopt;
  }
  // It must not pass the packets of earlier requests.
  const bool behind = pair_.is_reliable() ? !flying_.empty() && pair_.service() != Service::kSrd
                                          : !wire.channel->requests.empty();
  if (behind || !wire.greeted) {
    if (!pair_.is_reliable()) return std::nullopt;
    wire.Wake(true);
    return Step::kStalled;
  }
  const Packet packet = PacketOf(*request, kRunBytes);
  PairRecord& record = machine_.RecordIn(*wire.tables, packet.target);
  const uint64_t sequence = record.sequence;
  const iovec whole{request->inline_bytes.data(), request->inline_bytes.size()};
  // First, because the checksums use the same list of parts.
  if (opcode == IBV_WR_RDMA_READ || wire.pid == machine_.fabric().pid())
    BeforeOwnCopy(packet, record);
  if (!ResolveLocal(*request, packet.offset, packet.bytes).ok()) return std::nullopt;
  const std::span<const iovec> local =
      whole.iov_len > 0 ? std::span(&whole, 1) : machine_.keys().parts();
  budget_ -= kRequestCost + packet.bytes;
  switch (CopyDirectly(machine_.fabric(), wire, record, packet, local, state.host)) {
    case Copied::kNotAtAll: return OutliveFence(request, wire, now);
    case Copied::kNotNow: return Step::kSpent;
    case Copied::kUnmapped:
      Fail(request, {IBV_WC_REM_ACCESS_ERR, "memory at one end was unmapped while registered",
                     Bug::kFreedMemory});
      return Step::kMoved;
    case Copied::kAll: break;
  }
  record.Advance(sequence, packet.psn + PacketsIn(packet.bytes, packet.mtu));
  wire.heard_at = now;
  state.sent += packet.bytes;
  if (packet.is_last()) Succeed(request, now);
  return packet.is_last() ? Step::kMoved : Step::kSpent;
}

// With the flaws `late-write` and `late-read`, what has begun goes on, in steps that outlast the
// fence. Otherwise it goes as packets, so that the responder says why it is refused.
std::optional<Sender::Step> Sender::OutliveFence(Entry request, Wire& wire, TimePoint now) {
  constexpr uint32_t kSteps = 64;
  Request::State& state = request->state;
  const Flaw flaw = IsWrite(request->work.opcode) ? Flaw::kLateWrite : Flaw::kLateRead;
  if (machine_.profile().flaw != flaw || state.sent == 0 || wire.tables == nullptr) {
    return std::nullopt;
  }
  const Packet packet = PacketOf(*request, state.total / kSteps);
  if (!ResolveLocal(*request, packet.offset, packet.bytes).ok() ||
      !CopyUnchecked(wire, packet, machine_.keys().parts(), state.host))
    return std::nullopt;
  state.sent += packet.bytes;
  state.not_before = now + 4ms;
  if (packet.is_last()) Succeed(request, now);
  return Step::kMoved;
}

void Sender::Straggle(const Request& request, Flaw flaw, unsigned opcode) {
  const Request::State& state = request.state;
  if (machine_.profile().flaw == flaw && request.work.opcode == opcode && state.sent > 0 &&
      state.sent < state.total) {
    machine_.stragglers().Add(request, pair_.domain(), PacketOf(request, pair_.mtu()));
  }
}

void Sender::StraggleFirst() {
  if (waiting_.empty()) return;
  Straggle(waiting_.front(), Flaw::kLateSend, IBV_WR_RDMA_WRITE);
  Straggle(waiting_.front(), Flaw::kLateLanding, IBV_WR_RDMA_READ);
}

Sender::Step Sender::Transmit(Entry request, Wire& wire, TimePoint now) {
  Request::State& state = request->state;
  const unsigned opcode = request->work.opcode;
  Ring& ring = wire.channel->requests;
  state.as_packets = true;
  Step step = Step::kSpent;
  for (bool last = false; !last && budget_ > 0;) {
    const Packet packet = PacketOf(*request, kFragmentBytes);
    const uint32_t header = packet.has_grh ? kGrhBytes : 0;
    const uint32_t bytes = Fetches(opcode) ? 0 : packet.bytes;
    std::byte* payload = ring.Reserve(header + bytes);
    if (payload == nullptr) {
      step = Step::kStalled;
      break;
    }
    if (packet.has_grh) WriteGrh(request->work.path, bytes, payload);
    if (bytes > 0 && ResolveLocal(*request, packet.offset, bytes).ok())
      machine_.keys().Gather(payload + header);
    CopyBytes(request->inline_bytes, payload + header);
    ring.Commit(packet, header + bytes);
    budget_ -= kRequestCost + bytes;
    state.sent += packet.bytes;
    last = packet.is_last();
    if (last) step = Step::kMoved;
    if (!pair_.is_reliable()) wire.full_since = kNever;
  }
  // The target's application polls for what takes a receive, and knows nothing of the rest.
  wire.Wake(step == Step::kStalled || !(IsSend(opcode) || opcode == IBV_WR_RDMA_WRITE_WITH_IMM));
  if (step == Step::kStalled && !pair_.is_reliable()) {
    wire.full_since = std::min(wire.full_since, now);
    state.deadline = wire.full_since + kUnreliableTimeout;
    if (now < state.deadline) return step;
    OnSilence(request, "the peer has been stopped, and its buffers are full", now);
    return Step::kMoved;
  }
  if (step != Step::kMoved) return step;
  if (std::exchange(state.duplicate, false)) {
    state.sent = 0;
    state.not_before = now + state.linger;
  } else if (!pair_.is_reliable() || state.unacknowledged) {
    Succeed(request, now);
  } else {
    if (pair_.service() == Service::kSrd) state.deadline = now + kSrdTimeout;
    state.flying = true;
    flying_.splice(flying_.end(), waiting_, request);
  }
  return step;
}

}  // namespace fenceline::nic
