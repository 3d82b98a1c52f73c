#include <fenceline/pubsub.h>

#include <set>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/core/handle.h"
#include "transport/messaging/pubsub_protocol.h"

namespace fenceline {
namespace internal {

// Its handlers run with the lock released, as a user's would, and take it again.
class SubscriberState : public std::enable_shared_from_this<SubscriberState> {
 public:
  SubscriberState(std::shared_ptr<Loop> loop, std::string_view address,
                  messaging::SubscriberHandlers handlers, messaging::Overflow overflow,
                  messaging::Options options)
      : loop_(std::move(loop)),
        address_(Trim(address)),
        handlers_(std::move(handlers)),
        greeting_(Encode(kSubscriberGreeting, overflow)),
        options_(std::move(options)),
        timer_(loop_->core().timers(), [this] { Redial(); }) {}

  Loop& loop() const { return *loop_; }

  Status Dial() {
    messaging::Options own = options_;
    auto pool = MessageConnection::Unshare(own);
    const auto connection =
        std::make_shared<MessageConnection>(loop_, std::move(own), std::move(pool), tasks_);
    MessageConnection::HandlersPtr handlers = MakeHandlers();
    if (Status status = connection->Dial(address_, greeting_, handlers); !status.ok())
      return status;
    connection_ = connection;
    connection_->SetPaused(paused_);
    controls_.Clear();
    SubscribeAfresh();
    return {};
  }

  void End() {
    ended_ = true;
    timer_.Cancel();
    connection_->End();
  }

  Status Change(uint64_t tag, bool subscribed) {
    if (loop_->closed()) return EngineClosed();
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

  void SetPaused(bool paused) { connection_->SetPaused(paused_ = paused); }

 private:
  MessageConnection::HandlersPtr MakeHandlers() {
    const std::shared_ptr<SubscriberState> self = shared_from_this();
    AllHandlers handlers;
    if (handlers_.on_message) {
      handlers.on_message = [self](const auto& message) { self->handlers_.on_message(message); };
    }
    handlers.on_control = [self](uint8_t control, uint64_t value) {
      self->OnControl(static_cast<PubSubControl>(control), value);
    };
    handlers.on_writable = [self] {
      const Loop::Lock lock(*self->loop_);
      self->controls_.SendTo(*self->connection_);
    };
    handlers.on_gap = [self](const messaging::Gap& /*gap*/) { self->OnGap(); };
    handlers.on_closed = [self](const Status& status) { self->OnEnded(status, true); };
    handlers.on_refused = [self](const Status& status) { self->OnEnded(status, false); };
    return std::make_shared<AllHandlers>(std::move(handlers));
  }

  void SubscribeAfresh() {
    for (const uint64_t tag : leaving_) controls_.Push(PubSubControl::kUnsubscribe, tag);
    for (const uint64_t tag : tags_) controls_.Push(PubSubControl::kSubscribe, tag);
    controls_.SendTo(*connection_);
  }

  void OnControl(PubSubControl control, uint64_t value) {
    {
      const Loop::Lock lock(*loop_);
      if (control > PubSubControl::kDropped) {
        connection_->Abort({Code::kInterrupted, "the publisher broke the protocol"});
        return;
      }
      if (control == PubSubControl::kUnsubscribe) leaving_.erase(value);
      // The last word may have answered an earlier request to leave, and not the latest.
      if (control == PubSubControl::kSubscribe && !tags_.contains(value)) leaving_.insert(value);
    }
    if (control == PubSubControl::kDropped) {
      if (handlers_.on_dropped) handlers_.on_dropped(value);
    } else if (handlers_.on_subscription) {
      handlers_.on_subscription(value, control == PubSubControl::kSubscribe);
    }
  }

  // Requests that were queued and not yet sent reach the new publisher, so those that wait stay
  // too: one of them may undo another.
  void OnGap() {
    {
      const Loop::Lock lock(*loop_);
      if (!connection_->open()) return;
      SubscribeAfresh();
    }
    if (handlers_.on_gap) handlers_.on_gap();
  }

  void OnEnded(const Status& status, bool was_established) {
    bool is_news = false;
    {
      const Loop::Lock lock(*loop_);
      if (ended_ || loop_->closed()) return;
      timer_.Set(Later(loop_->Tick(), loop_->core().settings().max_backoff));
      const bool refused = !was_established && status.code() != Code::kTimeout;
      const std::string before = std::exchange(last_refusal_, refused ? status.message() : "");
      is_news = refused && before != last_refusal_;
    }
    if (was_established && handlers_.on_gap) handlers_.on_gap();
    if (is_news && handlers_.on_refused) handlers_.on_refused(status);
  }

  void Redial() {
    if (loop_->closed() || Dial().ok()) return;
    timer_.Set(Later(loop_->core().now(), loop_->core().settings().max_backoff));
  }

  const std::shared_ptr<Loop> loop_;
  const std::string address_;
  const messaging::SubscriberHandlers handlers_;
  const std::string greeting_;
  const messaging::Options options_;
  const std::shared_ptr<TaskGroup> tasks_ = std::make_shared<TaskGroup>();
  std::shared_ptr<MessageConnection> connection_;
  std::set<uint64_t> tags_;
  std::set<uint64_t> leaving_;  // Until the publisher has answered.
  ControlQueue controls_;
  std::string last_refusal_;
  bool paused_ = false;
  bool ended_ = false;
  Timer timer_;
};

}  // namespace internal

namespace messaging {
namespace {

Status ChangeSubscription(internal::SubscriberState* subscriber, uint64_t tag, bool subscribed) {
  if (subscriber == nullptr) return internal::ConnectionClosed();
  const internal::Loop::Lock lock(subscriber->loop());
  return subscriber->Change(tag, subscribed);
}

void PauseOrResume(internal::SubscriberState* subscriber, bool paused) {
  if (subscriber == nullptr || subscriber->loop().inherited()) return;
  const internal::Loop::Lock lock(subscriber->loop());
  subscriber->SetPaused(paused);
}

}  // namespace

Result<Subscriber> Subscriber::Connect(Engine& engine, std::string_view address,
                                       SubscriberHandlers handlers, Overflow overflow,
                                       const Options& options) {
  const std::shared_ptr<internal::Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  const auto state = std::make_shared<internal::SubscriberState>(loop, address, std::move(handlers),
                                                                 overflow, options);
  const internal::Loop::Lock lock(*loop);
  loop->Tick();
  Status status = internal::MessageConnection::Check(options, *loop, loop->core().limits());
  if (status.ok()) status = loop->core().control().CheckAddress(address);
  if (status.ok()) status = state->Dial();
  if (!status.ok()) return status;
  Subscriber subscriber;
  subscriber.subscriber_ = state;
  return subscriber;
}

Subscriber& Subscriber::operator=(Subscriber&& other) noexcept {
  Subscriber old(std::move(other));
  std::swap(subscriber_, old.subscriber_);
  return *this;
}

Subscriber::~Subscriber() { internal::EndHandle(subscriber_); }

Status Subscriber::Subscribe(uint64_t tag) {
  return ChangeSubscription(subscriber_.get(), tag, true);
}
Status Subscriber::Unsubscribe(uint64_t tag) {
  return ChangeSubscription(subscriber_.get(), tag, false);
}
void Subscriber::Pause() { PauseOrResume(subscriber_.get(), true); }
void Subscriber::Resume() { PauseOrResume(subscriber_.get(), false); }

}  // namespace messaging
}  // namespace fenceline
