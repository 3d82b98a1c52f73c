// Publish and subscribe under chaos: its steps, and its workload.
//
// Node 1 publishes, and any node may have a subscriber of each Overflow. A message's bytes hold its
// number in the run. It checks that messages come whole, in order and once; that each of a
// subscribed tag comes or is accounted for, and none of another tag; that a publish which failed
// reaches nobody; and that lent memory is released once, and is safe then.
#include <fenceline/pubsub.h>

#include <algorithm>

#include "chaos/harness.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"

namespace fenceline::internal {
namespace {

constexpr auto kPublishModes =
    std::to_array<std::string_view>({"copied", "coalesced", "zero-copy"});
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
struct Interest {
  enum class Word : uint8_t { kNo, kYes, kLapsed };

  bool wanted = false;
  Word word = Word::kNo;
  // For each request to leave that may be unanswered, how many messages there were by then.
  std::deque<size_t> leavings;
  std::optional<size_t> last;  // Since the word.
};

struct Follower {
  Node* node = nullptr;
  bool drops = false;
  messaging::Subscriber subscriber;
  std::array<Interest, kPubSubTags> tags;
  // Published between the word and any request to leave, and not come yet.
  std::deque<size_t> owed;
  uint64_t excused = 0;  // Drops that it was told of since its last message.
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
      Follower* follower = FollowerOf(node, drops);
      if (follower == nullptr) continue;
      Want(*follower, 0, true);
      Want(*follower, 1 + (node.number + (drops ? 1 : 0)) % 2, true);
    }
  }

  void OnStop(Node& node) override { Disconnect(node); }

  void Disconnect(Node& node) override {
    for (Follower& follower : followers_) {
      if (follower.node == &node) End(follower);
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
    Follower* follower = FollowerOf(node, step.Word("overflow") == "drop");
    if (follower == nullptr) return;
    if (step.Is("end-subscriber")) {
      End(*follower);
    } else if (step.Is("hold-subscriber")) {
      follower->paused = !follower->paused;
      follower->paused ? follower->subscriber.Pause() : follower->subscriber.Resume();
    } else {
      Want(*follower, step.Get("tag"), step.Is("subscribe"));
    }
  }

  bool FinishWork(Duration limit) override {
    if (harness_.nodes().front().alive) StartPublisher();
    for (Follower& follower : followers_) follower.subscriber.Resume();
    return harness_.cluster().RunUntil([&] { return harness_.failed() || IsSettled(); }, limit);
  }

  bool UseEverything(Duration limit) override {
    const TimePoint give_up = Later(harness_.cluster().now(), limit);
    while (!harness_.failed() && harness_.nodes().front().alive && !ReachEverybody(limit)) {
      if (harness_.cluster().now() > give_up) return false;
      harness_.cluster().RunFor(harness_.Scaled(kScenarioPeerTimeout / 24));
    }
    return true;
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

  messaging::Options Options() const {
    return {.buffers = setup_.Get("buffers"),
            .buffer_bytes = setup_.Get("buffer-size"),
            .flush_after = harness_.Scaled(std::chrono::microseconds(50)),
            .connect_timeout = harness_.Scaled(kScenarioPeerTimeout * 2),
            .send_timeout = harness_.Scaled(kScenarioPeerTimeout * 3)};
  }

  // The publisher.

  void StartPublisher() {
    if (publisher_) return;
    const auto on_subscription = [this](uint64_t tag, size_t subscribers) {
      const size_t before = std::exchange(audience_.at(tag), subscribers);
      if (subscribers != before + 1 && subscribers + 1 != before)
        harness_.Violate("the publisher missed a change of subscribers");
    };
    publisher_ = messaging::Publisher::Start(harness_.nodes().front().engine, Options(),
                                             {.on_writable = [this] { awaits_room_ = false; },
                                              .on_subscription = on_subscription})
                     .value();
  }

  void EndPublisher() {
    publisher_.reset();
    awaits_room_ = false;
    audience_ = {};
    undisturbed_ = false;
    if (loans_ > 0) harness_.Violate("a publisher ended before it had released all memory");
  }

  void EndNewestLoan() {
    const auto newest =
        std::ranges::find_if(publications_.rbegin(), publications_.rend(),
                             [](const Publication& publication) { return publication.lent; });
    if (newest == publications_.rend()) return;
    newest->memory = {};
    harness_.cluster().oracle().Forbid(newest->bytes);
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
    unheard_messages_ += reach->queued;
    unheard_drops_ += reach->dropped;
    for (Follower& follower : followers_) {
      const Interest& interest = follower.tags.at(tag);
      if (interest.wanted && interest.word == Interest::Word::kYes) follower.owed.push_back(number);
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
    harness_.cluster().oracle().Forbid(publication.bytes);
    publication.memory = {};
  }

  // The subscribers.

  // Null if an injected fault keeps it from starting.
  Follower* FollowerOf(Node& node, bool drops) {
    for (Follower& follower : followers_) {
      if (follower.node == &node && follower.drops == drops && !follower.ended) return &follower;
    }
    Follower& follower = followers_.emplace_back(Follower{.node = &node, .drops = drops});
    const auto calling = [this, &follower](auto handler) {
      return [this, &follower, handler](const auto&... args) {
        if (follower.ended) return harness_.Violate("a subscriber was called after its end");
        (this->*handler)(follower, args...);
      };
    };
    Result<messaging::Subscriber> subscriber = messaging::Subscriber::Connect(
        node.engine, harness_.nodes().front().address,
        {.on_message = calling(&PubSubWorkload::OnMessage),
         .on_subscription = calling(&PubSubWorkload::OnWord),
         .on_dropped = calling(&PubSubWorkload::OnDropped),
         .on_gap = calling(&PubSubWorkload::OnGap)},
        drops ? messaging::Overflow::kDrop : messaging::Overflow::kPushBack, Options());
    follower.ended = !subscriber.ok();
    if (follower.ended) return nullptr;
    follower.subscriber = std::move(*subscriber);
    return &follower;
  }

  void End(Follower& follower) {
    follower.subscriber = {};
    follower.ended = true;
    follower.tags = {};
    follower.owed.clear();
    undisturbed_ = false;
  }

  void Want(Follower& follower, uint64_t tag, bool wanted) {
    Interest& interest = follower.tags.at(tag);
    if (std::exchange(interest.wanted, wanted) && !wanted)
      interest.leavings.push_back(publications_.size());
    const Status status =
        wanted ? follower.subscriber.Subscribe(tag) : follower.subscriber.Unsubscribe(tag);
    if (!status.ok()) harness_.Violate("a subscription could not be changed: " + status.message());
  }

  void Miss(Follower& follower, size_t number) {
    if (follower.excused == 0) return Violate(number, "was lost with no word");
    --follower.excused;
  }

  void OnMessage(Follower& follower, const messaging::Message& got) {
    const uint64_t number = got.data.size() >= 8 ? Load<uint64_t>(got.data.data()) : UINT64_MAX;
    Note(*follower.node, "gets {}, with drops={}", number, follower.drops);
    if (number >= publications_.size() || got.data.size() != publications_[number].bytes.size() ||
        !HasPattern(got.data, number) || got.tag != publications_[number].tag ||
        got.status != static_cast<uint8_t>(number)) {
      return harness_.Violate("a publication came with the wrong bytes");
    }
    Publication& publication = publications_[number];
    Interest& interest = follower.tags.at(got.tag);
    if (++publication.arrivals > publication.queued)
      Violate(number, "reached more subscribers than its publish had said");
    if (std::exchange(follower.next, number + 1) > number)
      Violate(number, "came twice, or out of order");
    if (interest.word != Interest::Word::kYes) Violate(number, "came outside a subscription");
    if (interest.last && interest.last != publication.previous && !follower.drops)
      Violate(number, "came after a loss that was not reported");
    interest.last = number;
    for (; !follower.owed.empty() && follower.owed.front() <= number; follower.owed.pop_front()) {
      if (follower.owed.front() < number) Miss(follower, follower.owed.front());
    }
    follower.excused = 0;
    --unheard_messages_;
  }

  void OnWord(Follower& follower, uint64_t tag, bool subscribed) {
    Note(*follower.node, "is told of tag {}: {}, with drops={}", tag, subscribed, follower.drops);
    Interest& interest = follower.tags.at(tag);
    interest.word = subscribed ? Interest::Word::kYes : Interest::Word::kNo;
    if (subscribed) return;
    if (interest.leavings.empty()) return harness_.Violate("a subscription ended unasked");
    interest.last.reset();
    std::erase_if(follower.owed, [&](size_t number) {
      if (publications_[number].tag != tag) return false;
      if (number < interest.leavings.front()) Miss(follower, number);
      return true;
    });
    // Requests are repeated after a gap, so a word may then answer any of them.
    if (!follower.had_gap) interest.leavings.pop_front();
  }

  void OnDropped(Follower& follower, uint64_t count) {
    Note(*follower.node, "is told of {} drops", count);
    if (!follower.drops) harness_.Violate("a subscriber that pushes back had a message dropped");
    if (count == 0 || count > unheard_drops_)
      return harness_.Violate("a subscriber was told of drops that there were not");
    follower.excused += count;
    unheard_drops_ -= count;
  }

  void OnGap(Follower& follower) {
    Note(*follower.node, "is told of a gap, with drops={}", follower.drops);
    follower.had_gap = true;
    follower.owed.clear();
    follower.excused = 0;
    undisturbed_ = false;
    for (Interest& interest : follower.tags) {
      if (interest.word == Interest::Word::kYes) interest.word = Interest::Word::kLapsed;
      interest.last.reset();
    }
  }

  // After healing.

  bool IsSettled() const {
    const auto is_answered = [&](const Interest& interest) {
      if (!publisher_) return interest.word != Interest::Word::kYes;
      return interest.word == (interest.wanted ? Interest::Word::kYes : Interest::Word::kNo);
    };
    const auto is_served = [&](const Follower& follower) {
      return follower.owed.size() <= follower.excused &&
             std::ranges::all_of(follower.tags, is_answered);
    };
    return loans_ == 0 && !awaits_room_ && std::ranges::all_of(followers_, is_served) &&
           (!publisher_ || publisher_->backlog() == 0) &&
           (!undisturbed_ || unheard_messages_ + unheard_drops_ == 0);
  }

  // Whether the publisher knows just the living subscribers, and fills every buffer of each.
  bool ReachEverybody(Duration limit) {
    for (uint64_t tag = 0; tag < kPubSubTags; ++tag) {
      const size_t wanting = std::ranges::count_if(
          followers_, [&](const Follower& follower) { return follower.tags.at(tag).wanted; });
      if (audience_.at(tag) != wanting || !FinishWork(limit)) return false;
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
  std::array<size_t, kPubSubTags> audience_{};
  size_t loans_ = 0;
  bool awaits_room_ = false;
  // Until a gap or an end, all that the publishes report must reach the subscribers.
  bool undisturbed_ = true;
  size_t unheard_messages_ = 0;
  size_t unheard_drops_ = 0;
  std::deque<Follower> followers_;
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
  // Mostly the same node, so that one subscriber changes its mind while it awaits a word.
  step.Set("node", random.Chance(0.5) ? 2 : 2 + random.Below(nodes - 1))
      .Set("overflow", random.Below(2));
  return step.Is("subscribe") || step.Is("unsubscribe") ? step.Set("tag", tag) : step;
}

TransportSpec MakePubSubTransport() {
  using enum KeySpec::Type;
  const KeySpec node{.name = "node", .fallback = 1, .min = 1};
  const KeySpec tag{.name = "tag", .max = kPubSubTags - 1};
  const KeySpec overflow{.name = "overflow", .type = kWord, .words = kOverflows};
  return {
      .name = "pubsub",
      .setup =
          {"pubsub",
           {{.name = "buffers", .fallback = 2, .min = 1, .max = 32},
            {.name = "buffer-size", .type = kSize, .fallback = 4608, .min = 64, .max = 1 << 20},
            {.name = "subscribed", .type = kWord, .words = kNoOrYes}}},
      .steps = {{"publish",
                 {node,
                  tag,
                  {.name = "size", .type = kSize, .fallback = 16, .min = 8, .max = 1 << 20},
                  {.name = "mode", .type = kWord, .words = kPublishModes}}},
                {"subscribe", {node, overflow, tag}},
                {"unsubscribe", {node, overflow, tag}},
                {"hold-subscriber", {node, overflow}},
                {"end-subscriber", {node, overflow}},
                {"end-publisher", {node, {.name = "by", .type = kWord, .words = kEndPublisherBy}}}},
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
