#include "transport/transfer/destination.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/transfer/agent.h"

namespace fenceline::internal {

namespace {

// Small blocks go to a rail this much at a time, to spare choosing one for each.
constexpr size_t kRailTurnBytes = size_t{32} << 10;
// A batch that has started this much goes behind those that wait. Smaller ones keep their order, so
// that under load they end one by one, and not all at the last moment.
constexpr size_t kBatchTurnBytes = size_t{4} << 20;

}  // namespace

Destination::Destination(TransferAgent& agent, std::string address)
    : agent_(agent),
      address_(std::move(address)),
      sender_(agent.NewName()),
      pump_timer_(agent.core().timers(), [this] { Pump(); }),
      idle_timer_(agent.core().timers(), [this] { Disconnect(); }) {
  for (uint32_t index = 0; index < agent.core().limits().rails(); ++index) {
    rails_.emplace_back(*this, index);
  }
}

Destination::~Destination() {
  if (Corked::linked()) agent_.core().corked().Remove(*this);
}

Status Destination::Describe(Code code, std::string_view what) const {
  return Failure(code, "{}: {}", address_, what);
}

std::string Destination::WhyWaiting(const SegmentState& segment) const {
  if (AnySession() != nullptr) {
    return segment.waiting_for.ok() ? "it was still under way" : segment.waiting_for.message();
  }
  if (ListNode<WaitingTag>::linked()) return "every link was in use; raise max_links";
  return outage_.reason.ok() ? "the peer has not answered" : outage_.reason.message();
}

void Destination::KeepUntold(const OutboundSession& session, const MovedBytes& untold) {
  const MovedBytes earlier = TakeUntold(session);
  rails_[session.rail()].untold = {earlier.written + untold.written, earlier.read + untold.read};
}

MovedBytes Destination::TakeUntold(const OutboundSession& session) {
  Rail& rail = rails_[session.rail()];
  const MovedBytes untold = std::exchange(rail.untold, {});
  return std::exchange(rail.untold_peer, session.peer_agent()) == session.peer_agent()
             ? untold
             : MovedBytes();
}

OutboundSession* Destination::AnySession() const {
  const auto found =
      std::ranges::find_if(rails_, [](auto& rail) { return rail.session != nullptr; });
  return found == rails_.end() ? nullptr : found->session;
}

void Destination::End(SegmentState& segment, const Status& reason) {
  if (std::exchange(segment.destination, nullptr) == nullptr) return;
  segment.ended = Describe(reason.code(), reason.message());
  segment.why_ended = reason;
  for (BatchRecord& batch : segment.batches) {
    if (reason.code() != Code::kStale || !batch.may_have_notified()) batch.Fail(reason);
  }
  PumpSoon();
  for (OutboundSession& session : sessions_) session.Unbind(segment);
  --segments_;
  agent_.Tidy(*this);
}

void Destination::Enter() {
  if (users_++ > 0) return;
  idle_timer_.Cancel();
  agent_.links().OnBusy(*this);
  for (Rail& rail : rails_) {
    if (rail.keeper) continue;
    rail.has_failed = false;
    rail.keeper.emplace(agent_.core(), address_, agent_.options().service, rail, rail.index);
  }
}

void Destination::Leave() {
  if (--users_ > 0 || agent_.closed()) return;
  idle_timer_.Set(agent_.core().After(agent_.options().idle_timeout));
  agent_.links().OnIdle(*this);
}

Status Destination::Readiness(SegmentState& segment, bool is_last_look) {
  size_t ready = 0;
  size_t awaited = 0;
  for (const Rail& rail : rails_) {
    if (rail.session != nullptr && rail.session->Bind(segment) != nullptr) {
      ++ready;
    } else if (rail.session != nullptr || !(rail.has_failed || ListNode<WaitingTag>::linked())) {
      ++awaited;
    }
  }
  if (ready > 0 && awaited == 0) return {};
  if (fails_batches()) return Describe(outage_.reason.code(), outage_.reason.message());
  return Describe(is_last_look ? CodeAtDeadline() : Code::kTimeout,
                  "not ready: " + WhyWaiting(segment));
}

void Destination::Add(BatchRecord& batch) {
  Enter();
  Queue(batch);
}

void Destination::Queue(BatchRecord& batch) {
  if (!batch.queued()) queue_.PushBack(batch);
  PumpSoon();
}

void Destination::Remove(BatchRecord& batch) {
  if (batch.queued()) queue_.Remove(batch);
  if (batch.notification_serial != 0) unanswered_notifications_.erase(batch.notification_serial);
  Leave();
}

void Destination::Withdraw(BatchRecord& batch) {
  if (batch.queued()) queue_.Remove(batch);
  for (OutboundSession& session : sessions_) session.WithdrawSlices(batch);
  PumpSoon();
}

void Destination::Abandon(const BatchRecord* batch) {
  for (auto& [token, doubts] : doubts_) {
    for (Slice& slice : doubts.slices) {
      if (batch != nullptr && slice.batch != batch) continue;
      doubts.slices.Remove(slice);
      slice.batch->OnSliceAbandoned(slice);
    }
  }
  std::erase_if(doubts_, [](const auto& entry) { return entry.second.slices.empty(); });
}

void Destination::PumpOrCork() {
  if (Corked::linked()) return;
  agent_.core().corking() ? agent_.core().corked().PushBack(*this) : Pump();
}

void Destination::Uncork() {
  agent_.core().corked().Remove(*this);
  if (!agent_.core().loop_stalled()) Pump();
}

void Destination::Pump() {
  if (fails_batches()) [[unlikely]] {
    for (BatchRecord& batch : queue_) batch.Fail(outage_.reason);
    for (const auto& [token, doubts] : doubts_) {
      for (const Slice& slice : doubts.slices) slice.batch->Fail(outage_.reason);
    }
  }
  if (!doubts_.empty()) AskAboutDoubts();
  const auto has_room = [](const Rail& rail) { return rail.session && rail.session->has_room(); };
  for (size_t passed = 0; passed < queue_.size() && std::ranges::any_of(rails_, has_room);) {
    BatchRecord& batch = *queue_.front();
    const bool started = Advance(batch);
    if (!batch.queued()) continue;
    const bool had_its_turn = batch.turn_bytes >= kBatchTurnBytes;
    if (!started && !had_its_turn && !std::ranges::any_of(rails_, has_room)) break;
    queue_.Remove(batch);
    if (started) {
      batch.Review();
    } else {
      queue_.PushBack(batch);
      batch.turn_bytes = 0;
      passed = had_its_turn ? 0 : passed + 1;
    }
  }
  for (const Rail& rail : rails_) {
    if (rail.session != nullptr) rail.session->Push();
  }
}

// The rail with the least in flight, of those near the memory if one is up.
std::pair<OutboundSession*, Binding*> Destination::Choose(const BatchRecord& batch) {
  const RailSet near = rails_.size() > 1 ? batch.near_rails() : 0;
  const auto is_near = [&](const Rail& rail) { return (near >> rail.index & 1) != 0; };
  const auto works_near = [&](const Rail& rail) {
    return is_near(rail) && rail.session && rail.session->has_answered();
  };
  const bool only_near = near != 0 && std::ranges::any_of(rails_, works_near);
  std::pair<OutboundSession*, Binding*> best;
  for (const Rail& rail : rails_) {
    if (rail.session == nullptr || (only_near && !is_near(rail))) continue;
    Binding* binding = rail.session->Bind(*batch.plan().segment);
    if (binding == nullptr || !rail.session->has_room()) continue;
    if (best.first == nullptr || rail.session->bytes_in_flight() < best.first->bytes_in_flight()) {
      best = {rail.session, binding};
    }
  }
  return best;
}

bool Destination::Advance(BatchRecord& batch) {
  // Its timer is about to say so.
  if (batch.deadline() <= agent_.core().now()) return false;
  // It only asks what became of its notification, which needs no binding.
  if (!batch.plan().segment->ended.ok()) [[unlikely]] {
    AnySession()->Notify(batch, 0, *unanswered_notifications_.begin());
    return true;
  }
  do {
    if (batch.turn_bytes >= kBatchTurnBytes) return false;
    const auto [session, binding] = Choose(batch);
    if (session == nullptr) return false;
    if (!std::exchange(batch.checked, true)) {
      if (const Status status = batch.plan().CheckRemote(); !status.ok()) batch.Fail(status);
    }
    if (batch.failed()) return true;
    if (batch.has_slices_to_start()) {
      if ((batch.plan().notifies || batch.plan().more) && batch.opcode() == Opcode::kWrite) {
        batch.NoteUnflushed(session->token());
      }
      session->Launch(
          batch, *binding,
          rails_.size() > 1 ? std::min(kRailTurnBytes, agent_.slice_bytes()) : SIZE_MAX);
    } else if (batch.awaits_notifying()) {
      return StartNotifying(batch, *session, *binding);
    }
  } while (batch.has_slices_to_start());
  return true;
}

OutboundSession* Destination::LiveSession(uint64_t token) const {
  for (OutboundSession& session : sessions_) {
    if (session.token() == token && session.live()) return &session;
  }
  return nullptr;
}

// A write's completion does not say that the peer's processor can see its bytes. An arrival on the
// same lane does, so the other lanes are flushed first. For one that has ended, the peer's fence
// does it.
bool Destination::StartNotifying(BatchRecord& batch, OutboundSession& session,
                                 const Binding& binding) {
  bool awaits_fence = false;
  for (const uint64_t token : batch.unflushed) {
    if (LiveSession(token) != nullptr) continue;
    session.AskForFence(token);
    awaits_fence = true;
  }
  if (awaits_fence) return false;
  for (const uint64_t token : batch.unflushed) {
    if (token != session.token()) LiveSession(token)->Flush(batch);
  }
  if (batch.answers_awaited > 0) return true;
  if (batch.notification_serial == 0) {
    unanswered_notifications_.insert(batch.notification_serial = ++last_notification_);
  }
  session.Notify(batch, binding.id, *unanswered_notifications_.begin());
  return true;
}

void Destination::Doubt(uint64_t token, uint64_t peer, Slice& slice, const Status& reason) {
  if (agent_.closed()) {
    slice.batch->OnSliceAbandoned(slice);
    return;
  }
  Doubts& doubts = doubts_[token];
  if (doubts.slices.empty()) {
    doubts.peer = peer;
    doubts.reason = reason;
  }
  doubts.slices.PushBack(slice);
  PumpSoon();
}

// On every rail, as any of them may be silent.
void Destination::AskAboutDoubts() {
  for (const auto& [token, doubts] : doubts_) {
    for (const Rail& rail : rails_) {
      if (rail.session == nullptr) continue;
      if (rail.session->peer_agent() == doubts.peer) {
        rail.session->AskForFence(token);
        continue;
      }
      // A new agent cannot speak for the old one. Binding there fails the batches as stale.
      for (const Slice& slice : doubts.slices) {
        SegmentState& segment = *slice.batch->plan().segment;
        if (segment.ended.ok()) rail.session->Bind(segment);
      }
    }
  }
}

void Destination::OnPeerFenced(uint64_t token) {
  for (BatchRecord& batch : queue_) std::erase(batch.unflushed, token);
  PumpSoon();
  const auto entry = doubts_.extract(token);
  while (Slice* slice = entry ? entry.mapped().slices.PopFront() : nullptr) {
    slice->batch->OnSliceReturned(*slice, entry.mapped().reason);
  }
}

void Destination::Disconnect() {
  Abandon(nullptr);
  idle_timer_.Cancel();
  pump_timer_.Cancel();
  agent_.links().Forget(*this);
  for (Rail& rail : rails_) rail.keeper.reset();
  outage_ = {};
  for (OutboundSession& session : sessions_) session.Leave();
  agent_.Tidy(*this);
}

void Destination::RetryOpening() {
  for (Rail& rail : rails_) {
    if (rail.keeper) rail.keeper->Retry();
  }
}

void Destination::OnReady(OutboundSession& session) {
  Rail& rail = rails_[session.rail()];
  rail.session = &session;
  rail.has_failed = false;
  outage_ = {};
  PumpSoon();
}

void Destination::OnUnready(const OutboundSession& session) {
  Rail& rail = rails_[session.rail()];
  if (rail.session == &session) rail.session = nullptr;
  PumpSoon();
}

// An idle peer that has gone is not dialled again until it is needed, unless batches are to fail
// fast, which needs its state.
void Destination::OnEnded() {
  if (agent_.core().settings().fail_fast) return;
  if (idle_timer_.pending() && AnySession() == nullptr) idle_timer_.Soon();
}

void Destination::OnFenced(OutboundSession& session) {
  sessions_.Remove(session);
  agent_.Tidy(*this);
}

Session& Destination::Rail::NewSession() {
  return New<OutboundSession>(destination.agent_, destination, index);
}

bool Destination::Rail::MayOpen() { return destination.agent_.links().MayOpen(destination); }

bool Destination::Rail::HasAnotherRail() {
  return std::ranges::any_of(destination.rails_, [](const Rail& rail) {
    return rail.session != nullptr && rail.session->has_answered();
  });
}

void Destination::Rail::OnNoLane(const Outage& outage) {
  has_failed = keeper && keeper->has_failed();
  destination.outage_ = outage;
  if (outage.fails_work) destination.PumpSoon();
}

}  // namespace fenceline::internal
