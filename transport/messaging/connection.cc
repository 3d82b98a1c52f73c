// A connection's protocol. closing.cc has its end, and delivery.cc its callbacks.
#include "transport/messaging/connection.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {

Status ConnectionClosed() {
  return {Code::kClosed, "it is empty, closed, or inherited through fork; connect again"};
}

MessageConnection::MessageConnection(std::shared_ptr<Loop> loop, messaging::Options options,
                                     std::shared_ptr<BufferPool> shared,
                                     std::shared_ptr<TaskGroup> group)
    : Task(*group),
      loop_(std::move(loop)),
      options_(std::move(options)),
      tasks_(std::move(group)),
      shared_buffers_(std::move(shared)),
      outbox_(*this),
      inbox_(core()),
      deadline_timer_(core().timers(), [this] { OnTimer(); }),
      flush_timer_(core().timers(), [this] {
        flush_wanted_ = true;
        Review();
      }) {}

Status MessageConnection::OpenBoxes(uint64_t first_out, uint64_t first_in) {
  const auto pool = shared_buffers_ != nullptr
                        ? shared_buffers_
                        : BufferPool::Create(core(), options_.buffers, options_.buffer_bytes);
  Status status = pool.ok() ? outbox_.Open(first_out) : pool.status();
  if (!status.ok()) return status;
  inbox_.Open(*pool, shared_buffers_ != nullptr, first_in);
  next_offer_ = ever_offered_ = first_out;
  return {};
}

Status MessageConnection::Dial(const std::string& address, std::string_view greeting,
                               HandlersPtr& handlers) {
  if (Status status = OpenBoxes(0, 0); !status.ok()) return status;
  handlers_ = std::move(handlers);
  greeting_ = greeting;
  id_ = core().random().Next();
  problem_ = {Code::kUnavailable, "the peer has not answered"};
  loop_->tenants().PushBack(*this);
  keeper_.emplace(core(), address, options_.service, static_cast<LaneKeeper::Owner&>(*this));
  laneless_since_ = core().now();
  lane_deadline_ = Later(core().now(), options_.connect_timeout);
  Review();
  return {};
}

std::shared_ptr<LaneUser> MessageConnection::NewLaneUser() {
  return std::make_shared<MessageSession>(shared_from_this());
}

// The keeper is calling, so the end has to wait for the timer.
void MessageConnection::OnNoLane(const Status& reason) {
  problem_ = reason;
  if (reason.code() != Code::kRefused || established_) return;
  lane_deadline_ = core().now();
  deadline_timer_.Set(core().now());
}

void MessageConnection::Attach(MessageSession& session) {
  if (MessageSession* old = session_) {
    Detach();
    old->Close();
  }
  session_ = &session;
}

void MessageConnection::Detach() {
  inbox_.OnLaneGone(std::exchange(session_, nullptr)->quarantine);
  laneless_since_ = core().now();
  told_ = heard_ = {};
  if (std::exchange(flowing_, false))
    lane_deadline_ = Later(core().now(), options_.connect_timeout);
}

void MessageConnection::OnDialled(MessageSession& session) {
  if (result_) {
    session.Close();
    return;
  }
  Attach(session);
  problem_ = {Code::kUnavailable, "the listener has neither accepted nor refused"};
  session.Tell(MessagingRecord::kHello, id_, ++attempt_, static_cast<uint8_t>(established_),
               inbox_.received(), told_delivered_ = inbox_.delivered(), ever_offered_, greeting_);
}

void MessageConnection::Await(std::shared_ptr<MessageListener> listener,
                              const MessageHello& hello) {
  listener_ = std::move(listener);
  id_ = hello.connection;
  instance_ = core().random().Next() | 1;
  problem_ = {Code::kUnavailable, "the peer has not come back"};
  lane_deadline_ = Later(core().now(), options_.connect_timeout);
  loop_->tenants().PushBack(*this);
}

bool MessageConnection::OnHello(MessageSession& session, const MessageHello& hello) {
  if (hello.delivered > hello.received) return false;
  if (hello.attempt <= attempt_) {
    session.Close();
    return true;
  }
  attempt_ = hello.attempt;
  session.Join(shared_from_this());
  Attach(session);
  hello_ = hello;
  hello_.greeting = {};
  if (established_ && !Resume(hello.received, hello.delivered)) return false;
  Review();
  return true;
}

// A successor takes up the numbers where its predecessor's dialler has left them.
Status MessageConnection::Accept(HandlersPtr& handlers) {
  if (result_) return {Code::kInterrupted, "the peer has given up, or the engine has closed"};
  if (Status status = OpenBoxes(hello_.received, hello_.first_unoffered); !status.ok()) {
    Finish(status, std::nullopt);
    return status;
  }
  handlers_ = std::move(handlers);
  established_ = announce_established_ = true;
  if (hello_.was_established != 0) NoteGap(ever_offered_);
  if (session_ != nullptr) Resume(hello_.received, hello_.delivered);
  Review();
  return {};
}

bool MessageConnection::Resume(uint64_t received, uint64_t delivered) {
  if (received < outbox_.settled() || received > ever_offered_ || delivered > received ||
      !OnDelivered(delivered)) {
    return false;
  }
  next_offer_ = received;
  flowing_ = true;
  lane_deadline_ = kNever;
  if (listener_ != nullptr) {
    session_->Tell(MessagingRecord::kWelcome, instance_, inbox_.received(),
                   told_delivered_ = inbox_.delivered());
  }
  return true;
}

bool MessageConnection::OnWelcome(std::string_view body) {
  uint64_t instance = 0;
  uint64_t received = 0;
  uint64_t delivered = 0;
  if (!Decode(body, instance, received, delivered) || flowing_ || listener_ != nullptr)
    return false;
  // The old process may have delivered whatever it was offered, so none of that is sent again.
  if (std::exchange(instance_, instance) != instance && established_) NoteGap(ever_offered_);
  announce_established_ = announce_established_ || !std::exchange(established_, true);
  return Resume(received, delivered);
}

void MessageConnection::NoteGap(uint64_t end) {
  const messaging::Gap gap{.first_unsure = outbox_.FirstMessageOf(outbox_.settled()),
                           .end_unsure = outbox_.FirstMessageOf(end)};
  if (leaving_) {
    WarnOfLoss(gap.end_unsure - gap.first_unsure, "the peer is a new process");
  } else {
    ++core().counters().messaging_gaps;
    gaps_.emplace_back(inbox_.received(), gap);
  }
  outbox_.Settle(end, false);
}

bool MessageConnection::OnRecord(const MessageSession& session, MessagingRecord kind,
                                 std::string_view body) {
  if (&session != session_) return true;
  uint64_t number = 0;
  uint64_t bytes = 0;
  std::string_view start;
  bool valid = false;
  if (kind == MessagingRecord::kWelcome) {
    valid = OnWelcome(body);
  } else if (!flowing_) {
    return false;
  } else if (kind == MessagingRecord::kOffer) {
    valid = Decode(body, number, bytes, start) && inbox_.OnOffer(number, bytes, start);
  } else if (kind == MessagingRecord::kRoom) {
    valid = OnRoom(body);
  } else if (kind == MessagingRecord::kPlaced) {
    valid = Decode(body, number) && inbox_.OnPlaced(number);
  } else if (kind == MessagingRecord::kDelivered) {
    valid = Decode(body, number) && OnDelivered(number);
  } else if (kind == MessagingRecord::kClosing) {
    valid = heard_.closing = body.empty();
    Close();
  } else if (kind == MessagingRecord::kLeaving) {
    valid = heard_.leaving = body.empty();
  }
  if (valid) Review();
  return valid;
}

bool MessageConnection::OnRoom(std::string_view body) {
  uint64_t number = 0;
  RemoteKey to;
  if (!Decode(body, number, to.address, to.key) || number < outbox_.settled() ||
      number >= next_offer_ || outbox_[number].bytes <= kEagerBytes) {
    return false;
  }
  session_->Write(number, outbox_[number], to);
  return true;
}

bool MessageConnection::OnDelivered(uint64_t number) {
  if (number > ever_offered_) return false;
  peer_delivered_ = number;
  outbox_.Settle(number, true);
  return true;
}

void MessageConnection::OnSessionEnded(MessageSession& session, std::string_view last_word) {
  if (&session != session_) return;
  const bool was_flowing = flowing_;
  Detach();
  Farewell farewell{};
  uint64_t delivered = 0;
  std::string_view reason;
  if (!Decode(last_word, farewell, delivered, reason)) {
    Review();
    return;
  }
  if (was_flowing) OnDelivered(delivered);
  // The welcome may have gone down with the lane.
  if (farewell == Farewell::kClosed && !std::exchange(established_, true))
    announce_established_ = true;
  Status result;
  if (farewell == Farewell::kRefused || !established_) {
    result = {Code::kRefused, Printable(reason)};
  } else if (farewell != Farewell::kClosed) {
    result = {Code::kInterrupted, "the peer ended the connection: " + Printable(reason)};
  }
  Finish(result, std::nullopt);
}

Status MessageConnection::CheckSize(size_t bytes) {
  if (bytes <= messaging::kMaxMessageBytes) return {};
  return Failure(Code::kInvalidArgument, "the message has {} bytes and the limit is {}; split it",
                 bytes, FormatSize(messaging::kMaxMessageBytes));
}

Result<Registration*> MessageConnection::CheckGather(const messaging::Gather& message,
                                                     const Loop& loop, size_t& bytes) {
  if (message.memory == nullptr || message.pieces.size() > messaging::kMaxPieces) {
    return Failure(Code::kInvalidArgument, "a zero-copy send needs memory, and at most {} pieces",
                   messaging::kMaxPieces);
  }
  Result<Registration*> memory = Registration::OfHost(*message.memory, loop);
  bytes = 0;
  for (const Bytes& piece : message.pieces) {
    bytes += piece.size();
    if (memory.ok() && !(*memory)->Contains(piece)) {
      return Status(Code::kInvalidArgument, "a piece lies outside `memory`; register all of it");
    }
  }
  return memory;
}

// What is filling has to leave, or the room might never come.
bool MessageConnection::HasRoom(size_t bytes, bool copied) {
  if (outbox_.HasRoom(bytes, copied)) return true;
  wants_writable_ = true;
  if (outbox_.filling()) Flush();
  return false;
}

Status MessageConnection::Send(const messaging::Message& message, Urgency urgency,
                               uint8_t control) {
  if (Status status = CheckMessage(message.data.size()); !status.ok()) return status;
  if (!HasRoom(message.data.size(), true)) return {Code::kBusy, "no room yet"};
  const uint64_t end = outbox_.end();
  const bool fresh = !outbox_.Fits(message.data.size());
  if (Status status = outbox_.Append(HeaderOf(message, control), message.data); !status.ok()) {
    return status;
  }
  if (control != 0) ++controls_sent_;
  if (fresh) {
    flush_wanted_ = false;
    flush_timer_.Set(Later(loop_->Tick(), options_.flush_after));
  }
  if (urgency == Urgency::kSoon) Flush();
  if (outbox_.end() != end) Review();
  return {};
}

Status MessageConnection::SendZeroCopy(const messaging::Gather& message, uint64_t key) {
  size_t bytes = 0;
  const Result<Registration*> memory = CheckGather(message, *loop_, bytes);
  if (!memory.ok()) return memory.status();
  if (Status status = CheckMessage(bytes); !status.ok()) return status;
  if (!HasRoom(bytes, false)) return {Code::kBusy, "no room yet"};
  outbox_.Lend(
      {.bytes = static_cast<uint32_t>(bytes), .status = message.status, .tag = message.tag},
      **memory, message.pieces, key, Later(loop_->Tick(), options_.send_timeout));
  Review();
  return {};
}

void MessageConnection::Flush() {
  const bool is_due = flush_timer_.pending() && flush_timer_.when() <= core().now();
  if (!result_ && outbox_.filling() && !flush_wanted_ && !is_due) flush_timer_.Set(core().now());
}

void MessageConnection::Review() {
  const uint64_t first = outbox_.first();
  outbox_.Release();
  if (outbox_.first() != first && std::exchange(wants_writable_, false)) announce_writable_ = true;
  if (!result_ && flush_wanted_) outbox_.SealIfSpare();
  if (flowing_) {
    for (; next_offer_ < std::min(outbox_.end(), peer_delivered_ + kParcelWindow); ++next_offer_) {
      if (next_offer_ >= ever_offered_) {
        core().counters().messaging_sent_bytes += outbox_[next_offer_].bytes;
      }
      session_->Offer(next_offer_, outbox_[next_offer_]);
    }
    ever_offered_ = std::max(ever_offered_, next_offer_);
    if (told_delivered_ != inbox_.delivered()) {
      session_->Tell(MessagingRecord::kDelivered, told_delivered_ = inbox_.delivered());
    }
    if (!leaving_) GiveRoom();
  }
  if (closing_ || leaving_) AdvanceClosing();
  if (!result_ && (!deadline_timer_.pending() || NextDeadline() < deadline_timer_.when())) {
    deadline_timer_.Set(NextDeadline());
  }
  Schedule();
}

// A new lane tries again, for as long as a send may take.
void MessageConnection::GiveRoom() {
  const Status status = inbox_.GiveRoom(*session_);
  if (status.ok()) return;
  if (!unroomed_ || unroomed_->first != inbox_.received())
    unroomed_.emplace(inbox_.received(), core().now());
  core().now() - unroomed_->second < options_.send_timeout ? session_->Break(status)
                                                           : Abort(status);
}

}  // namespace fenceline::internal
