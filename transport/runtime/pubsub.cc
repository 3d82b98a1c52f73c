#include <fenceline/pubsub.h>

#include "transport/base/errors.h"
#include "transport/messaging/publisher.h"
#include "transport/messaging/subscriber.h"
#include "transport/runtime/messaging.h"

namespace fenceline {
namespace internal {

class PublisherDriver final : public Hosted<MessagePublisher, messaging::PublisherHandlers> {
 public:
  using Hosted::Hosted;

  // Takes `on_released` only if it succeeds.
  Result<messaging::Reach> Publish(const messaging::Gather& message,
                                   Callback<void()>& on_released) {
    Key key;
    Result<messaging::Reach> reach = SendZeroCopy(message, key);
    if (!reach.ok()) return reach;
    if (key.index >= on_released_.size()) on_released_.resize(key.index + 1);
    on_released_[key.index] = std::move(on_released);
    return reach;
  }

 private:
  // Only what is due now, as each callback may publish again. One that destroys the publisher finds
  // the rest queued.
  void Deliver(Output& output) override {
    Serve(output);
    for (size_t left = news.size(); left > 0 && !news.empty(); --left) {
      const News item = news.front();
      news.pop_front();
      if (!news.empty()) Emit();
      if (item.kind == News::Kind::kReleased) {
        Forget(item.key);
        CallOnce(*this, on_released_[item.key.index]);
      } else if (!closed()) {
        item.kind == News::Kind::kWritable
            ? Call(callbacks.on_writable)
            : Call(callbacks.on_subscription, item.tag, item.subscribers);
      }
    }
  }

  std::vector<Callback<void()>> on_released_;
};

class SubscriberDriver final : public Hosted<MessageSubscriber, messaging::SubscriberHandlers> {
 public:
  using Hosted::Hosted;

 private:
  void Deliver(Output& output) override {
    using Kind = ConnectionNews::Kind;
    const Shared<SubscriberDriver> self = *this;
    auto& emitted = static_cast<MessageConnection&>(output);
    const uint64_t end = emitted.received();
    while (const auto news = &emitted == &connection() ? Poll(end) : std::nullopt) {
      const auto control = static_cast<PubSubControl>(news->control);
      if (news->kind == Kind::kMessages) {
        DeliverMessages(*this, emitted, callbacks.on_message);
      } else if (news->kind == Kind::kGap) {
        Call(callbacks.on_gap);
      } else if (news->kind == Kind::kRefused) {
        Call(callbacks.on_refused, news->status);
      } else if (control == PubSubControl::kDropped) {
        Call(callbacks.on_dropped, news->value);
      } else {
        Call(callbacks.on_subscription, news->value, control == PubSubControl::kSubscribe);
      }
    }
  }
};

}  // namespace internal

namespace messaging {

using internal::Enter;
using internal::Entering;
using internal::Loop;
using internal::PublisherDriver;
using internal::SubscriberDriver;
using internal::Urgency;

Result<Publisher> Publisher::Start(Engine& engine, const Options& options,
                                   PublisherHandlers handlers) {
  return Enter(engine, [&](Loop& loop) -> Result<Publisher> {
    const auto own = OptionsFor(options, loop);
    if (!own.ok()) return own.status();
    auto& publisher = internal::New<PublisherDriver>(loop, *own);
    if (Status status = publisher.Start(); !status.ok()) return status;
    publisher.callbacks = std::move(handlers);
    return internal::Access::Wrap<Publisher>(loop, publisher, [](Loop&, PublisherDriver& ending) {
      ending.Shutdown();
      ending.WaitUntilEnded([&] { return !ending.has_keys(); });
    });
  });
}

Result<Reach> Publisher::Publish(const Message& message) {
  return Enter<Entering::kUntimed>(handle_, [&](PublisherDriver& publisher) {
    return SendCopy(publisher, message, Urgency::kSoon);
  });
}

Result<Reach> Publisher::Coalesce(const Message& message) {
  return Enter<Entering::kUntimed>(handle_, [&](PublisherDriver& publisher) {
    return SendCopy(publisher, message, Urgency::kCoalesced);
  });
}

Result<Reach> Publisher::PublishZeroCopy(const Gather& message, Callback<void()> on_released) {
  return Enter(handle_, [&](PublisherDriver& publisher) -> Result<Reach> {
    if (!on_released) return internal::EmptyCallback("on_released");
    return publisher.Publish(message, on_released);
  });
}

void Publisher::Flush() {
  Enter<Entering::kUntimed>(handle_, [](PublisherDriver& publisher) { publisher.Flush(); });
}

uint64_t Publisher::backlog() const {
  return Enter<Entering::kQuiet>(
      handle_, [](const PublisherDriver& publisher) { return publisher.backlog(); });
}

Result<Subscriber> Subscriber::Connect(Engine& engine, std::string_view address,
                                       SubscriberHandlers handlers, Overflow overflow,
                                       const Options& options) {
  return Enter(engine, [&](Loop& loop) -> Result<Subscriber> {
    const auto own = OptionsFor(options, loop);
    Status status = own.ok() ? loop.core().control().CheckAddress(address) : own.status();
    if (!status.ok()) return status;
    const internal::Shared subscriber =
        internal::New<SubscriberDriver>(loop, *own, address, overflow);
    status = AwaitBuffers(loop, *subscriber);
    if (status.ok()) status = subscriber->Dial();
    if (!status.ok()) return status;
    subscriber->callbacks = std::move(handlers);
    return internal::Access::Wrap<Subscriber>(
        loop, *subscriber, [](Loop&, SubscriberDriver& ending) {
          ending.Shutdown();
          ending.WaitUntilEnded([&] { return !ending.connection().reporting(); });
        });
  });
}

Status Subscriber::Subscribe(uint64_t tag) {
  return Enter(handle_, [&](SubscriberDriver& subscriber) { return subscriber.Change(tag, true); });
}

Status Subscriber::Unsubscribe(uint64_t tag) {
  return Enter(handle_,
               [&](SubscriberDriver& subscriber) { return subscriber.Change(tag, false); });
}

void Subscriber::Pause() {
  Enter(handle_, [](SubscriberDriver& subscriber) { subscriber.SetPaused(true); });
}

void Subscriber::Resume() {
  Enter(handle_, [](SubscriberDriver& subscriber) { subscriber.SetPaused(false); });
}

}  // namespace messaging
}  // namespace fenceline
