// Publish and subscribe under chaos: its steps, and its workload.
//
// Node 1 publishes, and any node may have a subscriber of each Overflow. A message's bytes hold its
// number in the run. It checks that messages come whole, in order and once; that each of a
// subscribed tag comes or is accounted for, and none of another tag; that a publish which failed
// reaches nobody; and that lent memory is released once, and is safe then.
#include <fenceline/pubsub.h>

#include <algorithm>

#include "chaos/harness.h"
#include "chaos/messaging_common.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"

namespace fenceline::internal {
namespace {

constexpr auto kOverflows = std::to_array<std::string_view>({"push-back", "drop"});
constexpr auto kEndPublisherBy = std::to_array<std::string_view>({"destroy", "memory"});
constexpr size_t kPubSubTags = 3;
enum PubSubStep : uint8_t {
  kPublish,
  kSubscribe,
  kUnsubscribe,
  kHoldSubscriber,
  kEndSubscriber,
  kEndPublisher
};

struct Publication {
  uint64_t tag = 0;
  std::vector<std::byte> bytes;
  Memory memory;
  bool lent = false;
  int releases = 0;
  size_t queued = 0;  // None if the publish failed.
  size_t arrivals = 0;
  std::optional<size_t> previous;  // Of the same tag, among those that succeeded.
};

// What one subscriber has asked and been told of one tag.
struct SubscriptionState {
  enum class Reply : uint8_t { kNo, kYes, kLostInGap };

  bool wanted = false;
  Reply reply = Reply::kNo;
  // For each request to leave that may be unanswered, how many messages there were by then.
  std::deque<size_t> unsubscribes;
  std::optional<size_t> last;  // Since the reply.
};

struct SubscriberState {
  Node* node = nullptr;
  bool drops = false;
  messaging::Subscriber handle;
  std::array<SubscriptionState, kPubSubTags> tags;
  // Published between the reply and any request to leave, and not come yet.
  std::deque<size_t> owed;
  uint64_t reported_drops = 0;  // Drops that it was told of since its last message.
  size_t next = 0;
  bool had_gap = false;
  bool paused = false;
  bool ended = false;
};

class PubSubWorkload final : public Workload {
 public:
  PubSubWorkload(Harness& harness, const Line& setup) : harness_(harness), setup_(setup) {}

  void OnStart(Node& node) override {
    if (node.number == 1) return StartPublisher();
    if (setup_.Word("subscribed") == "no") return;
    for (const bool drops : {false, true}) {
      SubscriberState* subscriber = SubscriberOf(node, drops);
      if (subscriber == nullptr) continue;
      Want(*subscriber, 0, true);
      Want(*subscriber, 1 + (node.number + (drops ? 1 : 0)) % 2, true);
    }
  }

  void OnStop(Node& node) override { Disconnect(node); }

  void Disconnect(Node& node) override {
    for (SubscriberState& subscriber : subscribers_) {
      if (subscriber.node == &node) End(subscriber);
    }
    if (node.number == 1) EndPublisher();
  }

  void Apply(Node& node, const Line& step) override {
    if (step.Is("publish")) {
      if (node.number == 1) Publish(step.Get("tag"), step.Get("size"), step.Word("mode"));
      return;
    }
    harness_.Note(node.number, Trace::Sort::kStep, 0, {}, [&] { return step.ToString(); });
    if (step.Is("end-publisher")) {
      if (node.number == 1) step.Word("by") == "destroy" ? EndPublisher() : EndNewestLoan();
      return;
    }
    SubscriberState* subscriber = SubscriberOf(node, step.Word("overflow") == "drop");
    if (subscriber == nullptr) return;
    if (step.Is("end-subscriber")) {
      End(*subscriber);
    } else if (step.Is("hold-subscriber")) {
      subscriber->paused = !subscriber->paused;
      subscriber->paused ? subscriber->handle.Pause() : subscriber->handle.Resume();
    } else {
      Want(*subscriber, step.Get("tag"), step.Is("subscribe"));
    }
  }

  bool FinishWork(Duration limit) override {
    if (harness_.nodes().front().alive) StartPublisher();
    for (SubscriberState& subscriber : subscribers_) subscriber.handle.Resume();
    return harness_.cluster().RunUntil([&] { return harness_.failed() || IsSettled(); }, limit);
  }

  bool UseEverything(Duration limit) override {
    return !harness_.nodes().front().alive || ReachEverybody(limit);
  }

  void CheckAtEnd() override {}

 private:
  void Violate(size_t number, std::string_view what) {
    harness_.Violate(fmt::format("publication {} {}", number, what));
  }

  template <typename... Facts>
  void Note(const Node& node, fmt::format_string<Facts&...> text, Facts... facts) {
    harness_.Note(node.number, Trace::Sort::kWork, 0, {static_cast<uint64_t>(facts)...},
                  [&] { return fmt::format(text, facts...); });
  }

  // The publisher.

  void StartPublisher() {
    if (publisher_) return;
    const auto on_subscription = [this](uint64_t tag, size_t subscribers) {
      const size_t before = std::exchange(subscriber_counts_.at(tag), subscribers);
      if (subscribers != before + 1 && subscribers + 1 != before)
        harness_.Violate("the publisher missed a change of subscribers");
    };
    publisher_ =
        messaging::Publisher::Start(
            harness_.nodes().front().engine, MessagingOptionsOf(harness_, setup_),
            {.on_writable = [this] { awaits_room_ = false; }, .on_subscription = on_subscription})
            .value();
  }

  void EndPublisher() {
    publisher_.reset();
    awaits_room_ = false;
    subscriber_counts_ = {};
    undisturbed_ = false;
    if (loans_ > 0) harness_.Violate("a publisher ended before it had released all memory");
  }

  void EndNewestLoan() {
    const auto newest =
        std::ranges::find_if(publications_.rbegin(), publications_.rend(),
                             [](const Publication& publication) { return publication.lent; });
    if (newest == publications_.rend()) return;
    newest->memory = {};
    harness_.driver().oracle().Forbid(newest->bytes);
  }

  void Publish(uint64_t tag, size_t size, std::string_view mode) {
    StartPublisher();
    const size_t number = publications_.size();
    Publication& publication =
        publications_.emplace_back(Publication{.tag = tag, .bytes = std::vector<std::byte>(size)});
    FillPattern(publication.bytes, number);
    const messaging::Message copy{tag, static_cast<uint8_t>(number), publication.bytes};
    const Result<messaging::Reach> reach = mode == "zero-copy" ? Lend(copy, number)
                                           : mode == "copied"  ? publisher_->Publish(copy)
                                                               : publisher_->Coalesce(copy);
    const Node& node = harness_.nodes().front();
    if (!publication.lent) TakeBack(publication);
    if (!reach.ok()) {
      awaits_room_ = awaits_room_ || reach.status().code() == Code::kBusy;
      return Note(node, "fails to publish {}", number);
    }
    Note(node, "publishes {}, with tag {} and {} bytes: {} queued, {} dropped", number, tag, size,
         reach->queued, reach->dropped);
    publication.queued = reach->queued;
    publication.previous = std::exchange(newest_.at(tag), number);
    undelivered_messages_ += reach->queued;
    undelivered_drops_ += reach->dropped;
    for (SubscriberState& subscriber : subscribers_) {
      const SubscriptionState& subscription = subscriber.tags.at(tag);
      if (subscription.wanted && subscription.reply == SubscriptionState::Reply::kYes)
        subscriber.owed.push_back(number);
    }
  }

  Result<messaging::Reach> Lend(const messaging::Message& message, size_t number) {
    Publication& publication = publications_[number];
    const size_t size = message.data.size();
    Result<Memory> memory =
        harness_.nodes().front().engine.Register(publication.bytes.data(), size);
    if (!memory.ok()) return memory.status();
    publication.memory = std::move(*memory);
    const std::array<Bytes, 2> pieces{message.data.first(size / 3), message.data.subspan(size / 3)};
    Result<messaging::Reach> reach =
        publisher_->PublishZeroCopy({message.tag, message.status, &publication.memory, pieces},
                                    [this, number] { OnReleased(number); });
    publication.lent = reach.ok();
    loans_ += reach.ok() ? 1 : 0;
    return reach;
  }

  void OnReleased(size_t number) {
    Publication& publication = publications_[number];
    if (!publication.lent || ++publication.releases > 1)
      return Violate(number, "was released twice, inside its call, or after a failure");
    --loans_;
    TakeBack(publication);
  }

  void TakeBack(Publication& publication) {
    FillPattern(publication.bytes, kPoisonSeed);
    harness_.driver().oracle().Forbid(publication.bytes);
    publication.memory = {};
  }

  // The subscribers.

  // Null if an injected fault keeps it from starting.
  SubscriberState* SubscriberOf(Node& node, bool drops) {
    for (SubscriberState& subscriber : subscribers_) {
      if (subscriber.node == &node && subscriber.drops == drops && !subscriber.ended)
        return &subscriber;
    }
    SubscriberState& subscriber =
        subscribers_.emplace_back(SubscriberState{.node = &node, .drops = drops});
    const auto calling = [this, &subscriber](auto handler) {
      return [this, &subscriber, handler](const auto&... args) {
        if (subscriber.ended) return harness_.Violate("a subscriber was called after its end");
        (this->*handler)(subscriber, args...);
      };
    };
    Result<messaging::Subscriber> connected = messaging::Subscriber::Connect(
        node.engine, harness_.nodes().front().address,
        {.on_message = calling(&PubSubWorkload::OnMessage),
         .on_subscription = calling(&PubSubWorkload::OnSubscription),
         .on_dropped = calling(&PubSubWorkload::OnDropped),
         .on_gap = calling(&PubSubWorkload::OnGap)},
        drops ? messaging::Overflow::kDrop : messaging::Overflow::kPushBack,
        MessagingOptionsOf(harness_, setup_));
    subscriber.ended = !connected.ok();
    if (subscriber.ended) return nullptr;
    subscriber.handle = std::move(*connected);
    return &subscriber;
  }

  void End(SubscriberState& subscriber) {
    subscriber.handle = {};
    subscriber.ended = true;
    subscriber.tags = {};
    subscriber.owed.clear();
    undisturbed_ = false;
  }

  void Want(SubscriberState& subscriber, uint64_t tag, bool wanted) {
    SubscriptionState& subscription = subscriber.tags.at(tag);
    if (std::exchange(subscription.wanted, wanted) && !wanted)
      subscription.unsubscribes.push_back(publications_.size());
    const Status status =
        wanted ? subscriber.handle.Subscribe(tag) : subscriber.handle.Unsubscribe(tag);
    if (!status.ok()) harness_.Violate("a subscription could not be changed: " + status.message());
  }

  void Miss(SubscriberState& subscriber, size_t number) {
    if (subscriber.reported_drops == 0) return Violate(number, "was lost unreported");
    --subscriber.reported_drops;
  }

  void OnMessage(SubscriberState& subscriber, const messaging::Message& got) {
    const uint64_t number = got.data.size() >= 8 ? Load<uint64_t>(got.data.data()) : UINT64_MAX;
    Note(*subscriber.node, "gets {}, with drops={}", number, subscriber.drops);
    if (number >= publications_.size() || got.data.size() != publications_[number].bytes.size() ||
        !HasPattern(got.data, number) || got.tag != publications_[number].tag ||
        got.status != static_cast<uint8_t>(number)) {
      return harness_.Violate("a publication came with the wrong bytes");
    }
    Publication& publication = publications_[number];
    SubscriptionState& subscription = subscriber.tags.at(got.tag);
    if (++publication.arrivals > publication.queued)
      Violate(number, "reached more subscribers than its publish had said");
    if (std::exchange(subscriber.next, number + 1) > number)
      Violate(number, "came twice, or out of order");
    if (subscription.reply != SubscriptionState::Reply::kYes)
      Violate(number, "came outside a subscription");
    if (subscription.last && subscription.last != publication.previous && !subscriber.drops)
      Violate(number, "came after a loss that was not reported");
    subscription.last = number;
    for (; !subscriber.owed.empty() && subscriber.owed.front() <= number;
         subscriber.owed.pop_front()) {
      if (subscriber.owed.front() < number) Miss(subscriber, subscriber.owed.front());
    }
    subscriber.reported_drops = 0;
    --undelivered_messages_;
  }

  void OnSubscription(SubscriberState& subscriber, uint64_t tag, bool subscribed) {
    Note(*subscriber.node, "is told of tag {}: {}, with drops={}", tag, subscribed,
         subscriber.drops);
    SubscriptionState& subscription = subscriber.tags.at(tag);
    subscription.reply =
        subscribed ? SubscriptionState::Reply::kYes : SubscriptionState::Reply::kNo;
    if (subscribed) return;
    if (subscription.unsubscribes.empty()) return harness_.Violate("a subscription ended unasked");
    subscription.last.reset();
    std::erase_if(subscriber.owed, [&](size_t number) {
      if (publications_[number].tag != tag) return false;
      if (number < subscription.unsubscribes.front()) Miss(subscriber, number);
      return true;
    });
    // Requests are repeated after a gap, so a reply may then answer any of them.
    if (!subscriber.had_gap) subscription.unsubscribes.pop_front();
  }

  void OnDropped(SubscriberState& subscriber, uint64_t count) {
    Note(*subscriber.node, "is told of {} drops", count);
    if (!subscriber.drops) harness_.Violate("a subscriber that pushes back had a message dropped");
    if (count == 0 || count > undelivered_drops_)
      return harness_.Violate("a subscriber was told of drops that there were not");
    subscriber.reported_drops += count;
    undelivered_drops_ -= count;
  }

  void OnGap(SubscriberState& subscriber) {
    Note(*subscriber.node, "is told of a gap, with drops={}", subscriber.drops);
    subscriber.had_gap = true;
    subscriber.owed.clear();
    subscriber.reported_drops = 0;
    undisturbed_ = false;
    for (SubscriptionState& subscription : subscriber.tags) {
      if (subscription.reply == SubscriptionState::Reply::kYes)
        subscription.reply = SubscriptionState::Reply::kLostInGap;
      subscription.last.reset();
    }
  }

  // After healing.

  bool IsSettled() const {
    const auto is_answered = [&](const SubscriptionState& subscription) {
      if (!publisher_) return subscription.reply != SubscriptionState::Reply::kYes;
      return subscription.reply ==
             (subscription.wanted ? SubscriptionState::Reply::kYes : SubscriptionState::Reply::kNo);
    };
    const auto is_served = [&](const SubscriberState& subscriber) {
      return subscriber.owed.size() <= subscriber.reported_drops &&
             std::ranges::all_of(subscriber.tags, is_answered);
    };
    return loans_ == 0 && !awaits_room_ && std::ranges::all_of(subscribers_, is_served) &&
           (!publisher_ || publisher_->backlog() == 0) &&
           (!undisturbed_ || undelivered_messages_ + undelivered_drops_ == 0);
  }

  // Whether the publisher knows just the living subscribers, and fills every buffer of each.
  bool ReachEverybody(Duration limit) {
    for (uint64_t tag = 0; tag < kPubSubTags; ++tag) {
      const size_t wanting = std::ranges::count_if(
          subscribers_,
          [&](const SubscriberState& subscriber) { return subscriber.tags.at(tag).wanted; });
      if (subscriber_counts_.at(tag) != wanting || !FinishWork(limit)) return false;
      const size_t first = publications_.size();
      for (size_t i = 0; i < setup_.Get("buffers"); ++i)
        Publish(tag, setup_.Get("buffer-size") - 24, "copied");
      if (!FinishWork(limit)) return false;
      for (size_t number = first; number < publications_.size(); ++number) {
        if (publications_[number].arrivals != wanting) return false;
      }
    }
    return true;
  }

  Harness& harness_;
  const Line setup_;
  std::deque<Publication> publications_;
  std::array<std::optional<size_t>, kPubSubTags> newest_;
  std::array<size_t, kPubSubTags> subscriber_counts_{};
  size_t loans_ = 0;
  bool awaits_room_ = false;
  // Until a gap or an end, all that the publishes report must reach the subscribers.
  bool undisturbed_ = true;
  size_t undelivered_messages_ = 0;
  size_t undelivered_drops_ = 0;
  std::deque<SubscriberState> subscribers_;
  std::optional<messaging::Publisher> publisher_;
};

Line DrawPubSubSetup(Random& random, uint32_t /*nodes*/) {
  return Line(PubSubTransport().setup)
      .Set("buffers", 1 + random.Below(4))
      .Set("subscribed", random.Chance(0.85) ? 1 : 0);
}

Line DrawPubSubStep(Random& random, uint32_t nodes, const Line& /*setup*/) {
  const uint64_t pick = random.Below(200);
  Line step(PubSubTransport().steps[pick < 2    ? kEndPublisher
                                    : pick < 4  ? kEndSubscriber
                                    : pick < 16 ? kHoldSubscriber
                                    : pick < 40 ? kUnsubscribe
                                    : pick < 70 ? kSubscribe
                                                : kPublish]);
  if (step.Is("end-publisher")) return step.Set("by", random.Below(2));
  const uint64_t tag = random.Chance(0.5) ? 0 : random.Below(kPubSubTags);
  if (step.Is("publish")) {
    return step.Set("tag", tag)
        .Set("mode", random.Below(3))
        .Set("size", random.Chance(0.5) ? 8 + random.Below(200) : 3000 + random.Below(2000));
  }
  // Mostly the same node, so that one subscriber changes its mind while it awaits a reply.
  step.Set("node", random.Chance(0.5) ? 2 : 2 + random.Below(nodes - 1))
      .Set("overflow", random.Below(2));
  return step.Is("subscribe") || step.Is("unsubscribe") ? step.Set("tag", tag) : step;
}

TransportSpec MakePubSubTransport() {
  using enum KeySpec::Type;
  const KeySpec tag{.name = "tag", .max = kPubSubTags - 1};
  const KeySpec overflow{.name = "overflow", .type = kWord, .words = kOverflows};
  return {.name = "pubsub",
          .setup = {"pubsub",
                    {kBuffersKey,
                     kBufferSizeKey,
                     {.name = "subscribed", .type = kWord, .words = kNoOrYes}}},
          .steps = {{"publish", {kNodeKey, tag, MessageSizeKey(8), kSendModeKey}},
                    {"subscribe", {kNodeKey, overflow, tag}},
                    {"unsubscribe", {kNodeKey, overflow, tag}},
                    {"hold-subscriber", {kNodeKey, overflow}},
                    {"end-subscriber", {kNodeKey, overflow}},
                    {"end-publisher",
                     {kNodeKey, {.name = "by", .type = kWord, .words = kEndPublisherBy}}}},
          .draw_setup = DrawPubSubSetup,
          .draw_step = DrawPubSubStep,
          .make = [](Harness& harness, const Line& setup) -> std::unique_ptr<Workload> {
            return std::make_unique<PubSubWorkload>(harness, setup);
          }};
}

}  // namespace

const TransportSpec& PubSubTransport() {
  static const TransportSpec transport = MakePubSubTransport();
  return transport;
}

}  // namespace fenceline::internal
