// A connection's protocol. closing.cc has its end, and delivery.cc its news.
#include "transport/messaging/connection.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/oldest.h"
#include "transport/messaging/listener.h"

namespace fenceline::internal {

Status ConnectionOptions::CheckBuffers(size_t buffers, size_t bytes) {
  constexpr size_t kMostBuffers = 65536;
  if (buffers >= 1 && buffers <= kMostBuffers && bytes >= 64 &&
      bytes <= messaging::kMaxMessageBytes)
    return {};
  return Failure(Code::kInvalidArgument,
                 "cannot have {} buffers of {} bytes; give 1 to {}, of 64 B to {}", buffers, bytes,
                 kMostBuffers, FormatSize(messaging::kMaxMessageBytes));
}

Status ConnectionOptions::Check(const Limits& limits) const {
  Status status = Session::CheckDevice(limits, "messaging");
  if (status.ok()) status = CheckServiceName(service);
  return status.ok() ? CheckBuffers(buffers, buffer_bytes) : status;
}

MessageConnection::MessageConnection(Core& core, Consumer* consumer, ConnectionOptions options)
    : Machine(core, consumer),
      Output(consumer, *this),
      options_(std::move(options)),
      outbox_(*this),
      inbox_(core),
      deadline_timer_(core.timers(), [this] { OnTimer(); }),
      flush_timer_(core.timers(),
                   [this] {
                     flush_wanted_ = true;
                     Review();
                   }),
      review_timer_(core.timers(), [this] { Advance(); }) {}

Status MessageConnection::Allocate() {
  if (result_) return refusal_;
  const auto create = [&]() -> Shared<BufferPool> {
    auto pool = BufferPool::Create(core(), options_.buffers, options_.buffer_bytes);
    if (!pool.ok()) {
      Finish(pool.status(), std::nullopt);
      return nullptr;
    }
    (*pool)->region().ReportTo(*this);
    ++registering_;
    return *pool;
  };
  const bool shares = static_cast<bool>(options_.shared_pool);
  const Shared<BufferPool> in = shares ? std::move(options_.shared_pool) : create();
  const Shared<BufferPool> out = create();
  if (result_) return *result_;
  inbox_.Open(in, shares);
  outbox_.Open(out);
  return {};
}

void MessageConnection::OnRegistered(const Region& region) {
  if (registering_ > 0) --registering_;
  if (region.status().ok()) return;
  refusal_ = region.status();
  // A dialler that is not told tries again.
  Finish(region.status(), established_ ? std::optional(CloseKind::kAborted) : std::nullopt);
}

Status MessageConnection::Dial(const std::string& address, std::string_view greeting) {
  if (result_) return *result_;
  reporting_ = true;
  greeting_ = greeting;
  id_ = core().random().Next();
  outage_ = {{Code::kUnavailable, "the peer has not answered"}};
  keeper_.emplace(core(), address, options_.service, static_cast<LaneKeeper::Owner&>(*this));
  laneless_since_ = core().now();
  lane_deadline_ = core().After(options_.connect_timeout);
  Review();
  return {};
}

// The keeper is calling, so the end has to wait for the timer.
void MessageConnection::OnNoLane(const Outage& outage) {
  outage_ = outage;
  // A connection that was established waits for a successor that would have it.
  const bool waits = established_ && !core().settings().fail_fast;
  if (!outage.fails_work || waits) return;
  lane_deadline_ = core().now();
  deadline_timer_.Set(core().now());
}

void MessageConnection::Attach(MessageSession& session) {
  if (MessageSession* old = session_) {
    Detach();
    old->Close();
  }
  session_ = &session;
  peer_incarnation_ = session.lane().peer_incarnation();
}

void MessageConnection::Detach() {
  session_ = nullptr;
  inbox_.OnLaneGone();
  laneless_since_ = core().now();
  told_ = heard_ = {};
  if (std::exchange(flowing_, false)) lane_deadline_ = core().After(options_.connect_timeout);
}

void MessageConnection::OnDialled(MessageSession& session) {
  if (result_) return session.Close();
  Attach(session);
  outage_ = {{Code::kUnavailable, "the listener has neither accepted nor refused"}};
  session.Tell(MessagingRecord::kHello, id_, ++attempt_, static_cast<uint8_t>(established_),
               inbox_.received(), told_delivered_ = inbox_.delivered(), ever_offered_, greeting_);
}

void MessageConnection::Await(MessageListener& listener, const std::string& peer,
                              const MessageHello& hello) {
  listener_ = listener;
  peer_ = peer;
  greeting_ = hello.greeting;
  id_ = hello.connection;
  instance_ = core().random().Next() | 1;
  outage_ = {{Code::kUnavailable, "the peer has not come back"}};
  lane_deadline_ = core().After(options_.connect_timeout);
}

bool MessageConnection::OnHello(MessageSession& session, const MessageHello& hello) {
  if (hello.delivered > hello.received) return false;
  if (hello.attempt <= attempt_) {
    session.Close();
    return true;
  }
  attempt_ = hello.attempt;
  session.Join(*this);
  Attach(session);
  hello_ = hello;
  hello_.greeting = {};
  if (established_ && !Resume(hello.received, hello.delivered)) return false;
  Review();
  return true;
}

// A successor takes up the numbers where its predecessor's dialler has left them.
Status MessageConnection::Accept() {
  if (result_) return refusal_;
  outbox_.StartAt(next_offer_ = ever_offered_ = hello_.received);
  inbox_.StartAt(hello_.first_unoffered);
  reporting_ = established_ = announce_established_ = true;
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
  if (listener_) {
    session_->Tell(MessagingRecord::kWelcome, instance_, inbox_.received(),
                   told_delivered_ = inbox_.delivered());
  }
  return true;
}

bool MessageConnection::OnWelcome(std::string_view body) {
  uint64_t instance = 0;
  uint64_t received = 0;
  uint64_t delivered = 0;
  if (!Decode(body, instance, received, delivered) || flowing_ || listener_) return false;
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
  outbox_.Settle(end, Outcome::kUnknown);
  OnBuffersFreed();
}

bool MessageConnection::OnRecord(MessagingRecord kind, std::string_view body) {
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
    valid = Decode(body, number) && inbox_.OnPlaced(number, session_->lane());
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
  return session_->Write(number, outbox_[number], to);
}

bool MessageConnection::OnDelivered(uint64_t number) {
  if (number > ever_offered_) return false;
  peer_delivered_ = number;
  if (number > outbox_.settled()) OnBuffersFreed();
  outbox_.Settle(number, Outcome::kDone);
  return true;
}

void MessageConnection::OnSessionEnded(MessageSession& session, const Status& reason) {
  if (&session != session_) return;
  if (inbox_.starved()) {
    const bool again = starved_ && starved_->batch == inbox_.received();
    starved_ = {inbox_.received(), again ? starved_->first : core().now(), core().now(), reason};
  }
  const bool was_flowing = flowing_;
  Detach();
  CloseKind kind{};
  uint64_t delivered = 0;
  std::string_view why;
  if (!Decode(session.lane().peers_close_reason(), kind, delivered, why)) return Review();
  if (was_flowing) OnDelivered(delivered);
  // The welcome may have gone down with the lane.
  if (kind == CloseKind::kClosed && !std::exchange(established_, true))
    announce_established_ = true;
  Status result;
  if (kind == CloseKind::kRefused || !established_) {
    result = {Code::kRefused, Printable(why)};
  } else if (kind != CloseKind::kClosed) {
    result = {Code::kInterrupted, "the peer ended the connection: " + Printable(why)};
  }
  Finish(result, std::nullopt);
}

Status MessageConnection::CheckSize(size_t bytes) {
  if (bytes <= messaging::kMaxMessageBytes) return {};
  return Failure(Code::kInvalidArgument, "the message has {} bytes and the limit is {}; split it",
                 bytes, FormatSize(messaging::kMaxMessageBytes));
}

Result<size_t> MessageConnection::Check(const messaging::Gather& message, const Core& core) {
  if (message.memory == nullptr || message.pieces.size() > messaging::kMaxPieces) {
    return Failure(Code::kInvalidArgument, "a zero-copy send needs memory, and at most {} pieces",
                   messaging::kMaxPieces);
  }
  const Result<Region*> memory = Region::OfHost(*message.memory, core);
  return memory.ok() ? (*memory)->SizeOf(message.pieces) : memory.status();
}

// What is filling has to leave, or the room might never come.
bool MessageConnection::HasRoom(size_t bytes, bool copied) {
  if (outbox_.HasRoom(bytes, copied)) return true;
  wants_writable_ = true;
  if (outbox_.filling()) Flush();
  return false;
}

Status MessageConnection::CheckRoom(size_t bytes, bool copied) {
  if (result_ && !result_->ok()) {
    return Failure(Code::kClosed, "the connection has ended: {}; connect again",
                   result_->message());
  }
  if (!open()) return {Code::kClosed, "the connection is closing or has ended; connect again"};
  if (Status status = CheckSize(bytes); !status.ok()) return status;
  return HasRoom(bytes, copied) ? Status() : Status(Code::kBusy, "no room yet");
}

bool MessageConnection::NeedsLargeCopy(const messaging::Message& message) {
  return outbox_.IsLarge(message.data.size()) && CheckRoom(message.data.size(), true).ok();
}

Status MessageConnection::Send(const messaging::Message& message, Urgency urgency,
                               BufferPool* large_copy, uint8_t control) {
  if (Fits(message)) {
    outbox_.Append(MessageHeader::Of(message, control), message.data);
  } else {
    if (Status status = CheckRoom(message.data.size(), true); !status.ok()) return status;
    large_copy != nullptr ? outbox_.AppendLarge(MessageHeader::Of(message, control), *large_copy)
                          : outbox_.Append(MessageHeader::Of(message, control), message.data);
    flush_wanted_ = false;
    flush_timer_.Set(urgency == Urgency::kSoon ? kNever : core().After(options_.flush_after));
    Review();
  }
  if (control != 0) ++controls_sent_;
  if (urgency == Urgency::kSoon) Flush();
  return {};
}

Status MessageConnection::SendZeroCopy(const messaging::Gather& message, uint64_t key) {
  const Result<size_t> bytes = Check(message, core());
  Status status = bytes.ok() ? CheckRoom(*bytes, false) : bytes.status();
  if (!status.ok()) return status;
  outbox_.Lend(
      {.bytes = static_cast<uint32_t>(*bytes), .status = message.status, .tag = message.tag},
      Region::Behind(*message.memory), message.pieces, key, core().After(options_.send_timeout));
  Review();
  return {};
}

void MessageConnection::Flush() {
  if (!result_ && outbox_.filling() && !flush_wanted_) flush_timer_.Soon();
}

void MessageConnection::OnBuffersFreed() {
  if (std::exchange(wants_writable_, false)) announce_writable_ = true;
  Review();
}

void MessageConnection::ShowUnfinished(Oldest& oldest) const {
  if (result_ || outbox_.settled() == outbox_.end()) return;
  oldest.Consider(outbox_.BegunAt(outbox_.settled()), "message", peer_, [&] {
    if (session_ == nullptr || !session_->live()) return ALane(outage_.reason);
    return session_->lane().WhatPeerOwes(flowing_ ? "the peer's application to take it"
                                                  : "the peer to accept the connection");
  });
}

void MessageConnection::Advance() {
  outbox_.ReturnKeys();
  if (!result_ && flush_wanted_) outbox_.SealIfSpare();
  if (flowing_) {
    for (; next_offer_ < std::min(outbox_.end(), peer_delivered_ + kBatchWindow); ++next_offer_) {
      if (next_offer_ >= ever_offered_) {
        core().counters().messaging_sent_bytes += outbox_[next_offer_].bytes;
      }
      session_->sent_bytes += outbox_[next_offer_].bytes;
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
  if (has_news()) Emit();
}

// A new lane tries again, for as long as a send may take.
void MessageConnection::GiveRoom() {
  if (starved_ && starved_->batch == inbox_.received() &&
      starved_->last - starved_->first >= options_.send_timeout) {
    return Abort(starved_->reason);
  }
  if (const Status status = inbox_.GiveRoom(*session_); !status.ok()) session_->Break(status);
}

}  // namespace fenceline::internal
