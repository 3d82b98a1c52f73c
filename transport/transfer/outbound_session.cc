#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/transfer/agent.h"

namespace fenceline::internal {
namespace {

// Enough to keep a rail full, and little enough that a peer that says stop need not wait long.
constexpr size_t kSlicesInFlight = 256;
constexpr size_t kWholeSlicesInFlight = 16;
// What posting a slice takes from other batches, whatever its size.
constexpr size_t kSliceCostBytes = 1024;

bool Cover(const RemoteKeys& keys, const SegmentState& segment) {
  const Ticket& ticket = segment.ticket;
  const uint64_t last_page = ticket.pages.empty() ? 0 : std::ranges::max(ticket.pages);
  if (keys.regions() != segment.sizes.size()) return false;
  for (size_t region = 0; region < keys.regions(); ++region) {
    if (ticket.pages.empty() ? keys.SizeOf(region) != segment.sizes[region]
                             : keys.SizeOf(region) / ticket.page_bytes <= last_page) {
      return false;
    }
  }
  return true;
}

}  // namespace

OutboundSession::OutboundSession(TransferAgent& agent, Destination& destination, uint32_t rail)
    : Channel(agent.core()),
      agent_(agent),
      destination_(destination),
      rail_(rail),
      token_(agent_->NewName()),
      stall_timer_(core().timers(), [this] { OnStallTimer(); }),
      moved_timer_(core().timers(), [this] { TellMoved(); }) {}

Status OutboundSession::Open(std::string_view /*peer_terms*/) {
  if (Status status = OpenChannel(kTransferMessageBytes); !status.ok()) return status;
  peer_ = lane().peer_incarnation();
  destination_.OnOpened(*this);
  agent_->links().OnOpened();
  return {};
}

std::string OutboundSession::Terms() {
  return Encode(kTransferTerms, token_, destination_.sender());
}

Status OutboundSession::OnAccepted(std::string_view peer_terms) {
  std::string_view protocol;
  if (Decode(peer_terms, protocol, peer_agent_) && protocol == kTransferTerms) return {};
  return {Code::kRefused, "that service is not batch transfer; check the service name"};
}

void OutboundSession::OnChannelReady() {
  inherited_ = destination_.TakeUntold(*this);
  TellMoved();
  destination_.OnReady(*this);
}

void OutboundSession::Leave() {
  if (!live()) return;
  told_ = moved();
  Close(Encode(told_.written, told_.read));
}

bool OutboundSession::has_room() const {
  return live() && slices_.size() < kSlicesInFlight &&
         bytes_in_flight_ < kWholeSlicesInFlight * agent_->slice_bytes();
}

Binding* OutboundSession::Bind(SegmentState& segment) {
  Binding*& binding = segment.bindings[rail_];
  if (binding != nullptr) return binding->ready() ? binding : nullptr;
  ExpectProgress();
  ++unanswered_binds_;
  binding = &bindings_[++last_binding_];
  binding->id = last_binding_;
  binding->segment = segment;
  const Ticket& ticket = segment.ticket;
  Tell(TransferRecord::kBind, binding->id, ticket.incarnation, ticket.exposure, segment.digest,
       ticket.exposure == 0 ? std::string_view(segment.name) : std::string_view());
  return nullptr;
}

void OutboundSession::Unbind(const SegmentState& segment) {
  if (destination_.TakesSlices(*this)) {
    if (Binding* binding = segment.bindings[rail_]) MaybeRelease(*binding);
    return;
  }
  const auto found = std::ranges::find(
      bindings_, &segment, [](const auto& entry) { return entry.second.segment.get(); });
  if (found != bindings_.end()) MaybeRelease(found->second);
}

[[gnu::noinline]] void OutboundSession::MaybeRelease(Binding& binding) {
  if (binding.segment->ended.ok() || binding.in_flight > 0 || !live()) return;
  if (!binding.answered) --unanswered_binds_;
  if (Binding*& current = binding.segment->bindings[rail_]; current == &binding) current = nullptr;
  TellMoved();
  Tell(TransferRecord::kRelease, binding.id);
  bindings_.erase(uint64_t{binding.id});
}

bool OutboundSession::OnRecord(uint8_t kind, std::string_view body) {
  last_progress_ = core().now();
  has_answered_ = true;
  uint64_t number = 0;
  Seen seen{};
  switch (static_cast<TransferRecord>(kind)) {
    case TransferRecord::kBound: return OnBound(body);
    case TransferRecord::kNotBound: return OnNotBound(body);
    case TransferRecord::kStop:
      if (!Decode(body, number)) return false;
      if (const auto found = bindings_.find(number); found != bindings_.end()) {
        destination_.End(*found->second.segment, TakenBack());
      }
      return true;
    case TransferRecord::kFenced:
      if (!Decode(body, number)) return false;
      fences_asked_.erase(number);
      destination_.OnPeerFenced(number);
      return true;
    case TransferRecord::kFlushed:
      if (!body.empty() || flushes_.empty()) return false;
      OnFlushed(true);
      return true;
    case TransferRecord::kNotified:
      if (!Decode(body, number, seen) || seen > Seen::kNotHandled ||
          !notifications_.contains(number)) {
        return false;
      }
      OnNotified(number, seen);
      return true;
    default: return false;
  }
}

bool OutboundSession::OnBound(std::string_view body) {
  uint64_t id = 0;
  uint64_t exposure = 0;
  Rights rights{};
  std::string_view text;
  if (!Decode(body, id, exposure, rights, text) || exposure == 0) return false;
  std::optional<RemoteKeys> keys = RemoteKeys::Parse(text);
  if (!keys) return false;
  const auto found = bindings_.find(id);
  if (found == bindings_.end()) return true;  // Released meanwhile.
  Binding& binding = found->second;
  SegmentState* segment = binding.segment.get();
  Ticket& ticket = segment->ticket;
  if (binding.ready()) return false;
  if (!std::exchange(binding.answered, true)) --unanswered_binds_;
  // Two rails may have asked by name, before and after a change.
  if (ticket.exposure != 0 && (ticket.exposure != exposure || ticket.incarnation != peer_)) {
    destination_.End(*segment, {Code::kStale, "the peer has replaced the segment; open it again"});
    return true;
  }
  ticket.incarnation = peer_;
  ticket.exposure = exposure;
  if (segment->sizes.empty()) {
    for (size_t i = 0; i < keys->regions(); ++i) segment->sizes.push_back(keys->SizeOf(i));
  }
  if (!Cover(*keys, *segment)) return false;
  segment->rights = rights;
  segment->waiting_for = {};
  binding.keys = std::move(*keys);
  destination_.PumpSoon();
  return true;
}

bool OutboundSession::OnNotBound(std::string_view body) {
  uint64_t id = 0;
  Code code{};
  std::string_view why;
  if (!Decode(body, id, code, why) || code == Code::kOk || code > Code::kStale) return false;
  const auto found = bindings_.find(id);
  if (found == bindings_.end()) return true;
  if (!std::exchange(found->second.answered, true)) --unanswered_binds_;
  SegmentState* segment = found->second.segment.get();
  if (code == Code::kUnavailable) {
    segment->waiting_for = {code, Printable(why)};
  } else {
    destination_.End(*segment, {code, Printable(why)});
  }
  return true;
}

void OutboundSession::Launch(BatchRecord& batch, Binding& binding, size_t quota) {
  ExpectProgress();
  if (!moved_timer_.pending()) [[unlikely]]
    moved_timer_.Set(core().After(core().settings().max_backoff));
  const bool posts = PostsItself(batch.opcode());
  const Route route{.binding = binding,
                    .hold = posts ? &batch.HoldOn(lane(), 0) : nullptr,
                    .most_slices = posts ? kSlicesInFlight - slices_.size() : 1,
                    .most_bytes = std::min(
                        quota, kWholeSlicesInFlight * agent_->slice_bytes() - bytes_in_flight_)};
  List<LaneOp> ops;
  const size_t bytes = batch.Cut(route, slices_, ops);
  bytes_in_flight_ += bytes;
  bytes_launched_ += bytes;
  batch.turn_bytes += bytes + ops.size() * kSliceCostBytes;
  binding.in_flight += ops.size();
  if (!posts) return Enqueue(*ops.PopFront(), batch);
  route.hold->count += ops.size();
  lane().Enqueue(ops);
}

void OutboundSession::Finish(Slice& slice) {
  slices_.Remove(slice);
  bytes_in_flight_ -= slice.local.bytes;
  if (--slice.binding->in_flight == 0) MaybeRelease(*slice.binding);
}

[[gnu::flatten]] void OutboundSession::OnDone(LaneOp& op) {
  auto& slice = static_cast<Slice&>(op);
  last_progress_ = core().now();
  (slice.work.opcode == Opcode::kRead ? received_bytes : sent_bytes) += slice.local.bytes;
  Finish(slice);
  slice.batch->OnSliceDone(slice);
  destination_.PumpSoon();
  if (retiring_) OnRetiring();
}

[[gnu::noinline]] void OutboundSession::TellMoved() {
  // A target that is not driven takes no records, and they must not pile up.
  if (!live()) return;
  if (told_ != moved() && has_room_for_records()) {
    told_ = moved();
    Tell(TransferRecord::kMoved, told_.written, told_.read);
  }
  if ((!slices_.empty() || told_ != moved()) && !moved_timer_.pending())
    moved_timer_.Set(core().After(core().settings().max_backoff));
}

void OutboundSession::AskForFence(uint64_t token) {
  ExpectProgress();
  if (fences_asked_.insert(token).second) Tell(TransferRecord::kFence, token);
}

void OutboundSession::Flush(BatchRecord& batch) {
  ++batch.answers_awaited;
  AskForFlush(batch.id);
}

void OutboundSession::AskForFlush(Id<BatchRecord> batch) {
  ExpectProgress();
  flushes_.push_back(batch);
  Tell(TransferRecord::kFlush);
}

void OutboundSession::Notify(BatchRecord& batch, uint64_t binding, uint64_t floor) {
  ExpectProgress();
  notifications_[batch.notification_serial] = batch.id;
  ++batch.answers_awaited;
  batch.answer.notification = transfer::Fate::kUnknown;
  TellMoved();
  Tell(TransferRecord::kNotify, binding, batch.notification_serial, floor, batch.plan().payload);
}

void OutboundSession::OnFlushed(bool succeeded) {
  BatchRecord* batch = agent_->Find(flushes_.front());
  flushes_.pop_front();
  if (batch != nullptr) {
    --batch->answers_awaited;
    if (succeeded) std::erase(batch->unflushed, token_);
    batch->Review();
  }
  if (retiring_) OnRetiring();
}

// After kTooLate the review asks again, or fails the batch if its segment has ended.
void OutboundSession::OnNotified(uint64_t serial, Seen seen) {
  if (BatchRecord* batch = agent_->Find(notifications_.extract(serial).mapped())) {
    --batch->answers_awaited;
    batch->was_too_late = seen == Seen::kTooLate && live();
    has_notified_ = has_notified_ || seen == Seen::kYes;
    if (seen == Seen::kYes) batch->answer.notification = transfer::Fate::kDone;
    if (seen == Seen::kNotHandled) {
      batch->Fail(
          {Code::kHandlerFailed, "the peer's on_notification threw, or its receipt was dropped"});
    }
    batch->Review();
  }
  if (retiring_) OnRetiring();
}

void OutboundSession::WithdrawSlices(const BatchRecord& batch) {
  for (Slice& slice : slices_) {
    if (slice.batch != &batch || !Withdraw(slice)) continue;
    bytes_launched_ -= slice.local.bytes;
    Finish(slice);
    slice.batch->OnSliceReturned(slice, {});
  }
}

void OutboundSession::ExpectProgress() {
  if (busy()) return;
  last_progress_ = core().now();
  if (!stall_timer_.pending()) stall_timer_.Set(core().After(agent_->stall_timeout()));
}

// A NIC may say nothing of a dead path.
void OutboundSession::OnStallTimer() {
  if (!live()) return;
  if (!busy() && retiring_) {
    Leave();
  } else if (!busy()) {
    // This tells a slow application from a dead path.
    if (!notifications_.empty()) AskForFlush({});
  } else if (const TimePoint due = lane().StallsAt(last_progress_, agent_->stall_timeout());
             core().now() < due) {
    stall_timer_.Set(due);
  } else {
    lane().OnStall("nothing moved", agent_->stall_timeout());
  }
}

void OutboundSession::StopTakingSlices() {
  for (auto& entry : bindings_) {
    Binding*& current = entry.second.segment->bindings[rail_];
    if (current == &entry.second) current = nullptr;
  }
  destination_.OnUnready(*this);
}

[[gnu::noinline]] void OutboundSession::OnRetiring() {
  if (!std::exchange(retiring_, true)) StopTakingSlices();
  if (slices_.empty() && flushes_.empty() && notifications_.empty()) Leave();
}

void OutboundSession::OnEnded(const Status& reason) {
  reason_ = reason;
  stall_timer_.Cancel();
  moved_timer_.Cancel();
  if (const MovedBytes all = moved(); all != told_)
    destination_.KeepUntold(*this, {all.written - told_.written, all.read - told_.read});
  agent_->links().OnEnded();
  StopTakingSlices();
  for (Slice& slice : slices_) {
    if (slice.posted) continue;
    Finish(slice);
    slice.batch->OnSliceReturned(slice, reason);
  }
  while (!flushes_.empty()) OnFlushed(false);
  for (Reader handled(lane().peers_close_reason()); handled.ok() && !handled.complete();) {
    uint64_t serial = 0;
    handled(serial);
    if (notifications_.contains(serial)) OnNotified(serial, Seen::kYes);
  }
  while (!notifications_.empty()) OnNotified(notifications_.begin()->first, Seen::kTooLate);
  destination_.OnEnded();
}

// Our own fence has stopped the reads. Only the peer's stops the writes.
void OutboundSession::OnFenced() {
  const uint32_t stalls = lane().stalls();
  while (Slice* slice = slices_.front()) {
    Finish(*slice);
    if (slice->tries == 0) slice->stalls = 0;
    // Each rail doubles its limit by itself. A slice that paid on each would run out of tries
    // before any limit suited a slow link.
    const bool has_paid = stalls != 0 && stalls <= std::min(slice->stalls, kMostStallDoublings);
    slice->stalls = std::max(slice->stalls, stalls);
    if (lane().was_displaced() || has_paid) ++slice->excused;
    if (slice->work.opcode == Opcode::kRead) {
      slice->batch->OnSliceReturned(*slice, reason_);
    } else {
      destination_.Doubt(token_, peer_agent_, *slice, reason_);
    }
  }
  agent_->links().OnFenced();
  destination_.OnFenced(*this);
}

}  // namespace fenceline::internal
