// A connection's news, in the order that the user is promised.
#include "transport/messaging/connection.h"

namespace fenceline::internal {

using NewsKind = ConnectionNews::Kind;

void MessageConnection::SetPaused(bool paused) {
  paused_ = paused;
  reader_.interrupted_ = paused || ended();
  Review();
}

bool MessageConnection::has_news() const {
  return reporting_ &&
         (announce_established_ || announce_writable_ || !outbox_.sent.empty() || gap_is_due() ||
          (ended() ? !outbox_.has_keys() : !paused_ && inbox_.delivered() < inbox_.received()));
}

std::optional<ConnectionNews> MessageConnection::Poll(uint64_t end) {
  if (!reporting_) return std::nullopt;
  std::optional<ConnectionNews> news = NextNews(end);
  // A consumer that stops to wait for the last news must find it queued.
  if (news && reporting_ && ended()) Emit();
  Review();
  return news;
}

std::optional<ConnectionNews> MessageConnection::NextNews(uint64_t end) {
  if (std::exchange(announce_established_, false)) return {{.kind = NewsKind::kEstablished}};
  if (!gap_is_due() && !ended() && !paused_ && !delivering_ && inbox_.delivered() < end) {
    if (std::optional<ConnectionNews> news = ReadBatch()) return news;
  }
  if (gap_is_due()) {
    messaging::Gap gap = gaps_.front().second;
    gap.received = reader_.count_;
    gaps_.pop_front();
    return {{.kind = NewsKind::kGap, .gap = gap}};
  }
  if (!outbox_.sent.empty()) {
    const auto [key, outcome, released] = outbox_.sent.front();
    outbox_.sent.pop_front();
    Status status = ended() && outcome != Outcome::kDone ? UsersResult() : Status();
    if (status.ok() && outcome != Outcome::kDone)
      status = {Code::kInterrupted, "it may not have arrived"};
    return {{.kind = released ? NewsKind::kSent : NewsKind::kSendFailed,
             .value = key,
             .status = {std::move(status), outcome}}};
  }
  if (std::exchange(announce_writable_, false) && !ended()) return {{.kind = NewsKind::kWritable}};
  if (!ended() || outbox_.has_keys()) return std::nullopt;
  reporting_ = false;
  return {{.kind = established_ ? NewsKind::kClosed : NewsKind::kRefused, .status = UsersResult()}};
}

std::optional<ConnectionNews> MessageConnection::ReadBatch() {
  if (reader_.rest_.empty()) reader_.rest_ = inbox_.front().contents();
  const std::optional<MessageHeader> header = reader_.Peek();
  if (!header) {
    ++core().counters().messages_bad;
    Abort({Code::kInterrupted, "the peer sent a malformed message"});
    return std::nullopt;
  }
  delivering_ = header->control == 0;
  if (delivering_) return {{.kind = NewsKind::kMessages}};
  reader_.Skip(*header);
  FinishBatchIfRead();
  return {{.kind = NewsKind::kControl, .control = header->control, .value = header->tag}};
}

void MessageConnection::EndDelivery() {
  delivering_ = false;
  result_ ? inbox_.DropAll() : FinishBatchIfRead();
  Review();
}

void MessageConnection::FinishBatchIfRead() {
  if (!reader_.rest_.empty()) return;
  core().counters().messaging_received_bytes += inbox_.front().bytes;
  if (session_ != nullptr) session_->received_bytes += inbox_.front().bytes;
  inbox_.PopFront();
}

}  // namespace fenceline::internal
