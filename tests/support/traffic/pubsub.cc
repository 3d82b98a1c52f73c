#include <fenceline/pubsub.h>

#include "tests/support/traffic/kinds.h"

namespace fenceline::test {
namespace {

class PubSubTraffic final : public Traffic {
 public:
  PubSubTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options) {
    awaited_ = 2;
    const messaging::PublisherHandlers handlers{
        .on_writable = [this] { Heard(publisher_part_, "on_writable"); },
        .on_subscription = [this](auto... /*news*/) { Heard(publisher_part_, "on_subscription"); }};
    publisher_ =
        Keep(publisher_part_,
             messaging::Publisher::Start(near, MessagingOptions(options), handlers).value());
    subscriber_ = Subscribe(AddPart("Subscriber", far_), messaging::Overflow::kPushBack);
    Subscribe(AddPart("dropping Subscriber", far_), messaging::Overflow::kDrop);
  }

  void Submit() override {
    const auto use = Use({&publisher_part_, near_.memory_part});
    if (!use) return;
    const Bytes all(payload());
    for (const uint64_t tag : {kTag, kNobodysTag}) {
      const size_t release = Promise(publisher_part_, "on_released");
      Made(release,
           Count(publisher_->PublishZeroCopy({tag, 0, near_.memory, {&all, 1}}, [this, release] {
             Kept(release);
           })).status());
    }
    (void)Count(publisher_->Publish({kTag, 0, std::string(size_, 'x')}));
    (void)Count(publisher_->Coalesce({kTag, 0, "xxx"}));
  }

  Status Exercise() override {
    subscriber_->Pause();
    publisher_->Flush();
    const Status status = subscriber_->Subscribe(kNobodysTag + 1 + publisher_->backlog() % 2);
    subscriber_->Resume();
    return status.ok() ? subscriber_->Unsubscribe(kNobodysTag + 1) : status;
  }

  void CallInherited() override {
    FL_EXPECT_CLOSED(messaging::Publisher::Start(far_.engine));
    FL_EXPECT_CLOSED(messaging::Subscriber::Connect(far_.engine, near_.address, {}));
    FL_EXPECT_CLOSED(publisher_->Publish({kTag, 0, "child"}));
    FL_EXPECT_CLOSED(publisher_->Coalesce({kTag, 0, "child"}));
    FL_EXPECT_CLOSED(publisher_->PublishZeroCopy({kNobodysTag, 0, near_.memory}, kIgnore));
    FL_EXPECT_CLOSED(subscriber_->Subscribe(kNobodysTag));
    FL_EXPECT_CLOSED(subscriber_->Unsubscribe(kTag));
    if (publisher_->backlog() != 0) Violate("a child has a backlog, which would never shrink");
    publisher_->Flush();
    subscriber_->Pause();
    subscriber_->Resume();
  }

 private:
  static constexpr uint64_t kTag = 1;
  static constexpr uint64_t kNobodysTag = 2;

  Result<messaging::Reach> Count(Result<messaging::Reach> reach) {
    for (size_t i = 0; reach.ok() && i < reach->queued + reach->dropped; ++i) Accepted({});
    return reach;
  }

  messaging::Subscriber* Subscribe(Part& part, messaging::Overflow overflow) {
    const messaging::SubscriberHandlers handlers{
        .on_message =
            [this, &part](const messaging::Message& message) {
              Heard(part, "on_message");
              CheckBytes(message.data.text());
              Answered({});
            },
        .on_subscription =
            [this, &part](uint64_t tag, bool /*subscribed*/) {
              Heard(part, "on_subscription");
              if (tag == kTag) --awaited_;
            },
        .on_dropped =
            [this, &part](uint64_t count) {
              Heard(part, "on_dropped");
              while (options_.peers_are_honest && count-- > 0) Answered({});
            },
        .on_gap = [this, &part] { Heard(part, "on_gap"); },
        .on_refused = [this, &part](const Status& /*why*/) { Heard(part, "on_refused"); }};
    messaging::Subscriber* subscriber =
        Keep(part, messaging::Subscriber::Connect(far_.engine, near_.address, handlers, overflow,
                                                  MessagingOptions(options_))
                       .value());
    if (const Status status = subscriber->Subscribe(kTag); !status.ok()) throw Error(status);
    return subscriber;
  }

  Part& publisher_part_ = AddPart("Publisher", near_, Frees::kMemory);
  messaging::Publisher* publisher_ = nullptr;
  messaging::Subscriber* subscriber_ = nullptr;
};

}  // namespace

std::unique_ptr<Traffic> StartPubSubTraffic(Engine& near, Engine& far,
                                            const TrafficOptions& options) {
  return std::make_unique<PubSubTraffic>(near, far, options);
}

}  // namespace fenceline::test
