#include "transport/messaging/subscriber.h"

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {

MessageSubscriber::MessageSubscriber(Core& core, Consumer* consumer, ConnectionOptions options,
                                     std::string_view address, messaging::Overflow overflow)
    : Machine(core, consumer),
      address_(Trim(address)),
      greeting_(Encode(kSubscriberGreeting, overflow)),
      options_(std::move(options)),
      redial_timer_(core.timers(), [this, &core] {
        if (!Allocate().ok() || !Dial().ok())
          redial_timer_.Set(core.After(core.settings().max_backoff));
      }) {}

Status MessageSubscriber::Allocate() {
  connection_ = New<MessageConnection>(core(), consumer(), options_);
  return connection_->Allocate();
}

Status MessageSubscriber::Dial() {
  if (Status status = connection_->Dial(address_, greeting_); !status.ok()) return status;
  connection_->SetPaused(paused_);
  controls_.Clear();
  SubscribeAgain();
  return {};
}

void MessageSubscriber::OnShutdown() {
  redial_timer_.Cancel();
  connection_->Shutdown();
}

Status MessageSubscriber::Change(uint64_t tag, bool subscribed) {
  if (subscribed && tags_.size() == messaging::kMaxSubscriptions && !tags_.contains(tag)) {
    return Failure(Code::kInvalidArgument,
                   "it has {} subscriptions, the limit; use more subscribers", tags_.size());
  }
  if (subscribed ? !tags_.insert(tag).second : tags_.erase(tag) == 0) return {};
  subscribed ? void(leaving_.erase(tag)) : void(leaving_.insert(tag));
  controls_.Push(subscribed ? PubSubControl::kSubscribe : PubSubControl::kUnsubscribe, tag);
  controls_.SendTo(*connection_);
  return {};
}

void MessageSubscriber::SubscribeAgain() {
  for (const uint64_t tag : leaving_) controls_.Push(PubSubControl::kUnsubscribe, tag);
  for (const uint64_t tag : tags_) controls_.Push(PubSubControl::kSubscribe, tag);
  controls_.SendTo(*connection_);
}

std::optional<ConnectionNews> MessageSubscriber::Poll(uint64_t end) {
  std::optional<ConnectionNews> news;
  do {
    news = connection_->Poll(end);
  } while (news && (closed() || !OnNews(*news)));
  return news;
}

bool MessageSubscriber::OnNews(ConnectionNews& news) {
  using Kind = ConnectionNews::Kind;
  switch (news.kind) {
    case Kind::kMessages: return true;
    case Kind::kControl: return OnControl(static_cast<PubSubControl>(news.control), news.value);
    case Kind::kWritable: controls_.SendTo(*connection_); return false;
    case Kind::kGap:
      // Requests that were queued and not yet sent reach the new publisher, so those that wait stay
      // too: one of them may undo another.
      if (connection_->open()) SubscribeAgain();
      return connection_->open();
    case Kind::kClosed:
    case Kind::kRefused: break;
    default: return false;
  }
  redial_timer_.Set(core().After(core().settings().max_backoff));
  const bool refused = news.kind == Kind::kRefused && news.status.code() == Code::kRefused;
  const std::string before = std::exchange(last_refusal_, refused ? news.status.message() : "");
  if (news.kind == Kind::kRefused) return refused && before != last_refusal_;
  news.kind = Kind::kGap;
  return true;
}

bool MessageSubscriber::OnControl(PubSubControl control, uint64_t value) {
  if (control > PubSubControl::kDropped) {
    connection_->Abort({Code::kInterrupted, "the publisher broke the protocol"});
    return false;
  }
  if (control == PubSubControl::kUnsubscribe) leaving_.erase(value);
  // That answer may have been to an earlier request to leave, and not to the latest.
  if (control == PubSubControl::kSubscribe && !tags_.contains(value)) leaving_.insert(value);
  return true;
}

}  // namespace fenceline::internal
