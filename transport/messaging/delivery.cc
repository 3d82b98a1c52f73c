// A connection's callbacks. One task runs them all, so they keep their order.
#include "transport/messaging/connection.h"

namespace fenceline::internal {

void MessageConnection::SetPaused(bool paused) {
  paused_ = paused;
  interrupted_ = paused || ended();
  Review();
}

void MessageConnection::Schedule() {
  const bool gap_is_due = !gaps_.empty() && gaps_.front().first <= inbox_.delivered();
  const bool due = announce_established_ || announce_writable_ || !outbox_.returned.empty() ||
                   gap_is_due ||
                   (ended() ? !outbox_.has_keys() : !paused_ && inbox_.front() != nullptr);
  if (!due || handlers_ == nullptr) return;
  self_ = shared_from_this();
  core().tasks().Push(*this);
}

// Whichever reference to the handlers is the last goes with the lock released.
template <typename Handler, typename... Args>
void MessageConnection::Call(Handler messaging::Handlers::* handler, const Args&... args) {
  HandlersPtr handlers = handlers_;
  if (handlers == nullptr || !((*handlers).*handler)) return;
  // The engine has forgotten it. If the callback closes the engine, that must find the rest queued.
  if (ended()) Schedule();
  loop_->CallUser(*tasks_, [&] { ((*HandlersPtr(std::move(handlers))).*handler)(args...); });
}

// A callback that destroys its connection runs this again, to the end.
void MessageConnection::Run(Loop& /*loop*/) {
  const std::shared_ptr<MessageConnection> self = std::move(self_);
  if (std::exchange(announce_established_, false)) Call(&AllHandlers::on_established);
  // Only what is here now, or a fast sender would keep the loop from all else.
  for (const uint64_t end = inbox_.received();;) {
    if (!gaps_.empty() && gaps_.front().first <= inbox_.delivered()) {
      messaging::Gap gap = gaps_.front().second;
      gap.received = messages_received_;
      gaps_.pop_front();
      Call(&AllHandlers::on_gap, gap);
    } else if (ended() || paused_ || delivering_ || inbox_.delivered() >= end || !DeliverParcel()) {
      break;
    }
  }
  while (!outbox_.returned.empty()) {
    const Outbox::Returned next = outbox_.returned.front();
    outbox_.returned.pop_front();
    Status status;
    if (!next.delivered) {
      if (ended()) status = UsersResult();
      if (status.ok()) status = {Code::kInterrupted, "it may not have arrived"};
    }
    Call(&AllHandlers::on_sent, next.key, status);
  }
  if (std::exchange(announce_writable_, false) && !ended()) Call(&AllHandlers::on_writable);
  if (ended() && !outbox_.has_keys() && outbox_.returned.empty() && gaps_.empty())
    CallLastHandler();
  Review();
}

// Returns whether it got to the parcel's end.
bool MessageConnection::DeliverParcel() {
  const Bytes contents = inbox_.front()->contents();
  HandlersPtr held = handlers_;
  bool malformed = false;
  delivering_ = true;
  loop_->CallUser(*tasks_, [&] {
    const HandlersPtr handlers = std::move(held);
    while (read_offset_ < contents.size() && !interrupted_.load(std::memory_order_relaxed)) {
      const std::span<const std::byte> rest = contents.subspan(read_offset_);
      const MessageHeader header = rest.size() < MessageHeader::kBytes
                                       ? MessageHeader()
                                       : MessageHeader::LoadFrom(rest.data());
      malformed = MessageHeader::kBytes + header.bytes > rest.size();
      if (malformed) return;
      // Before the call, so that a handler which throws does not get it again.
      read_offset_ += MessageHeader::Room(header.bytes);
      ++messages_received_;
      if (header.control == 0 && handlers->on_message) {
        handlers->on_message({.tag = header.tag,
                              .status = header.status,
                              .data = rest.subspan(MessageHeader::kBytes, header.bytes)});
      } else if (header.control != 0 && handlers->on_control) {
        handlers->on_control(header.control, header.tag);
      }
    }
  });
  delivering_ = false;
  if (result_) {
    inbox_.DropAll();
  } else if (malformed) {
    ++core().counters().messages_bad;
    Abort({Code::kInterrupted, "the peer sent a malformed message"});
  }
  if (result_ || read_offset_ < contents.size()) return false;
  read_offset_ = 0;
  core().counters().messaging_received_bytes += contents.size();
  inbox_.PopFront();
  return true;
}

void MessageConnection::CallLastHandler() {
  HandlersPtr held = std::move(handlers_);
  if (held == nullptr) return;
  const Status result = UsersResult();
  loop_->CallUser(*tasks_, [&, established = established_] {
    const HandlersPtr handlers = std::move(held);
    const auto& last = established ? handlers->on_closed : handlers->on_refused;
    if (last) last(result);
  });
}

}  // namespace fenceline::internal
