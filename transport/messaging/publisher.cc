#include <fenceline/pubsub.h>

#include <algorithm>
#include <deque>
#include <set>

#include "transport/base/errors.h"
#include "transport/core/handle.h"
#include "transport/messaging/pubsub_protocol.h"

namespace fenceline {
namespace internal {

// Its connections' handlers run with the lock released, as a user's would, and take it again. They
// only queue the user's callbacks, so one of those that throws takes no other with it.
class PublisherState final : private Task, public std::enable_shared_from_this<PublisherState> {
 public:
  PublisherState(std::shared_ptr<Loop> loop, messaging::PublisherHandlers handlers,
                 std::shared_ptr<TaskGroup> tasks)
      : Task(*tasks),
        loop_(std::move(loop)),
        handlers_(std::move(handlers)),
        tasks_(std::move(tasks)) {}

  Loop& loop() const { return *loop_; }

  Status Start(messaging::Options options, MessageListener::OnRequest& on_request) {
    auto pool = MessageConnection::Unshare(options);
    listener_ =
        std::make_shared<MessageListener>(loop_, std::move(options), std::move(pool), tasks_);
    Status status = listener_->Start(on_request);
    if (!status.ok()) listener_ = nullptr;
    return status;
  }

  void End() {
    ended_ = true;
    listener_->Shutdown();
    for (auto& entry : peers_) entry.second.connection->Shutdown();
    loop_->Finish(*tasks_, kNever, [&] { return open_keys_ == 0; });
    listener_->End();
  }

  void OnRequest(const std::shared_ptr<MessageConnection>& connection, std::string_view greeting) {
    const uint64_t id = ++last_peer_;
    MessageConnection::HandlersPtr handlers = HandlersFor(id);
    const Loop::Lock lock(*loop_);
    std::string_view kind;
    messaging::Overflow overflow{};
    if (ended_) {
      connection->Refuse("the publisher has ended");
    } else if (!Decode(greeting, kind, overflow) || kind != kSubscriberGreeting) {
      connection->Refuse("that service is a publisher; connect with a Subscriber");
    } else if (connection->Accept(handlers).ok()) {
      peers_[id] = {.connection = connection, .drops = overflow == messaging::Overflow::kDrop};
    }
  }

  // `send` queues the message on one connection.
  template <typename Send>
  Result<messaging::Reach> FanOut(uint64_t tag, size_t bytes, bool copied, const Send& send) {
    if (Status status = CheckOpen(); !status.ok()) return status;
    if (Status status = MessageConnection::CheckSize(bytes); !status.ok()) return status;
    messaging::Reach reach;
    const auto found = by_tag_.find(tag);
    if (found == by_tag_.end()) return reach;
    const auto has_room = [&](Peer& peer) {
      return peer.controls.SendTo(*peer.connection) && peer.connection->HasRoom(bytes, copied);
    };
    const auto pushes_back = [](const Peer* peer) {
      return !peer->drops && peer->connection->open();
    };
    for (Peer* peer : found->second) {
      if (!pushes_back(peer) || has_room(*peer)) continue;
      busy_ = true;
      return Status(Code::kBusy, "no room yet");
    }
    // All that can fail comes before the first send.
    std::vector<std::shared_ptr<BufferPool>> reserved;
    for (const Peer* peer : found->second) {
      if (!copied || !pushes_back(peer) || !peer->connection->outbox().IsLarge(bytes)) continue;
      const auto memory = peer->connection->outbox().Reserve(bytes);
      if (!memory.ok()) return memory.status();
      reserved.push_back(*memory);
    }
    for (Peer* peer : found->second) {
      if (!peer->connection->open()) continue;
      if (has_room(*peer) && send(*peer->connection).ok()) {
        ++reach.queued;
      } else {
        ++reach.dropped;
        ++loop_->core().counters().messaging_dropped;
        peer->controls.Push(PubSubControl::kDropped, 1);
        peer->controls.SendTo(*peer->connection);
      }
    }
    return reach;
  }

  Result<messaging::Reach> PublishZeroCopy(const messaging::Gather& message,
                                           Callback<void()>& on_released) {
    if (Status status = CheckOpen(); !status.ok()) return status;
    if (!on_released) return EmptyCallback("on_released");
    size_t bytes = 0;
    const Result<Registration*> memory = MessageConnection::CheckGather(message, *loop_, bytes);
    if (!memory.ok()) return memory.status();
    const Id<Lent> key = lent_.Insert({});
    Result<messaging::Reach> reach =
        FanOut(message.tag, bytes, false, [&](MessageConnection& connection) {
          return connection.SendZeroCopy(message, key.Pack());
        });
    if (reach.ok() && reach->queued > 0) {
      lent_[key] = {.holders = reach->queued, .on_released = std::move(on_released)};
      ++open_keys_;
    } else {
      lent_.Take(key);
      if (reach.ok()) Queue(std::move(on_released));
    }
    return reach;
  }

  void Flush() {
    for (auto& entry : peers_) entry.second.connection->Flush();
  }

  uint64_t backlog() const {
    uint64_t total = 0;
    for (const auto& entry : peers_) total += entry.second.connection->backlog();
    return total;
  }

 private:
  struct Peer {
    std::shared_ptr<MessageConnection> connection;
    bool drops = false;
    std::set<uint64_t> tags = {};
    ControlQueue controls = {};
  };
  struct Lent {
    size_t holders = 0;
    Callback<void()> on_released;
  };

  Status CheckOpen() const {
    if (loop_->closed()) return EngineClosed();
    return ended_ ? ConnectionClosed() : Status();
  }

  void Queue(Callback<void()> callback) {
    due_.push_back(std::move(callback));
    loop_->core().tasks().Push(*this);
  }

  // Only what is due now, as each may publish again. One that destroys the publisher finds the rest
  // queued.
  void Run(Loop& loop) override {
    const std::shared_ptr<PublisherState> self = shared_from_this();
    for (size_t left = due_.size(); left > 0 && !due_.empty(); --left) {
      Callback<void()> callback = std::move(due_.front());
      due_.pop_front();
      if (!due_.empty()) loop.core().tasks().Push(*this);
      loop.CallUser(*tasks_, [&] { std::exchange(callback, {})(); });
    }
  }

  MessageConnection::HandlersPtr HandlersFor(uint64_t id) {
    const std::shared_ptr<PublisherState> self = shared_from_this();
    AllHandlers handlers;
    handlers.on_control = [self, id](uint8_t control, uint64_t tag) {
      self->OnControl(id, static_cast<PubSubControl>(control), tag);
    };
    handlers.on_writable = [self, id] { self->OnRoom(id); };
    // It has ended, so it pushes back no more, although its keys may have to wait for a fence.
    handlers.on_gap = [self, id](const messaging::Gap& /*gap*/) { self->OnRoom(id); };
    handlers.on_sent = [self](uint64_t key, const Status& /*status*/) { self->OnSent(key); };
    handlers.on_closed = [self, id](const Status& /*status*/) { self->OnClosed(id); };
    return std::make_shared<AllHandlers>(std::move(handlers));
  }

  void Change(Peer& peer, uint64_t tag, bool subscribed) {
    if (subscribed ? !peer.tags.insert(tag).second : peer.tags.erase(tag) == 0) return;
    std::vector<Peer*>& peers = by_tag_[tag];
    subscribed ? peers.push_back(&peer) : void(std::erase(peers, &peer));
    const size_t count = peers.size();
    if (count == 0) by_tag_.erase(tag);
    if (!handlers_.on_subscription || ended_) return;
    Queue([this, tag, count] {
      if (!ended_) handlers_.on_subscription(tag, count);
    });
  }

  void AnnounceRoom() {
    if (!std::exchange(busy_, false) || !handlers_.on_writable || ended_) return;
    Queue([this] {
      if (!ended_) handlers_.on_writable();
    });
  }

  void OnControl(uint64_t id, PubSubControl control, uint64_t tag) {
    const Loop::Lock lock(*loop_);
    Peer& peer = peers_.at(id);
    if (control > PubSubControl::kUnsubscribe || peer.tags.size() > messaging::kMaxSubscriptions) {
      peer.connection->Abort({Code::kInterrupted, "the subscriber broke the protocol"});
      return;
    }
    Change(peer, tag, control == PubSubControl::kSubscribe);
    peer.controls.Push(control, tag);
    peer.controls.SendTo(*peer.connection);
    if (control == PubSubControl::kUnsubscribe) AnnounceRoom();
  }

  void OnRoom(uint64_t id) {
    const Loop::Lock lock(*loop_);
    Peer& peer = peers_.at(id);
    peer.controls.SendTo(*peer.connection);
    AnnounceRoom();
  }

  void OnSent(uint64_t packed) {
    const Loop::Lock lock(*loop_);
    const auto key = Id<Lent>::Unpack(packed);
    if (--lent_[key].holders > 0) return;
    Queue(lent_.Take(key).on_released);
    --open_keys_;
  }

  void OnClosed(uint64_t id) {
    const Loop::Lock lock(*loop_);
    Peer& peer = peers_.at(id);
    for (const uint64_t tag : std::set(peer.tags)) Change(peer, tag, false);
    peers_.erase(id);
    AnnounceRoom();
  }

  const std::shared_ptr<Loop> loop_;
  const messaging::PublisherHandlers handlers_;
  const std::shared_ptr<TaskGroup> tasks_;
  std::deque<Callback<void()>> due_;
  std::shared_ptr<MessageListener> listener_;
  std::map<uint64_t, Peer> peers_;
  std::map<uint64_t, std::vector<Peer*>> by_tag_;
  SlotMap<Id<Lent>, Lent> lent_;
  size_t open_keys_ = 0;
  uint64_t last_peer_ = 0;
  bool busy_ = false;
  std::atomic<bool> ended_ = false;
};

}  // namespace internal

namespace messaging {
namespace {

Result<Reach> PublishCopy(internal::PublisherState* publisher, const Message& message,
                          internal::MessageConnection::Urgency urgency) {
  if (publisher == nullptr) return internal::ConnectionClosed();
  const internal::Loop::Lock lock(publisher->loop());
  return publisher->FanOut(message.tag, message.data.size(), true,
                           [&](auto& connection) { return connection.Send(message, urgency); });
}

}  // namespace

Result<Publisher> Publisher::Start(Engine& engine, const Options& options,
                                   PublisherHandlers handlers) {
  const std::shared_ptr<internal::Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  const auto state = std::make_shared<internal::PublisherState>(
      loop, std::move(handlers), std::make_shared<internal::TaskGroup>());
  auto on_request = std::make_shared<const std::function<void(Request)>>([state](Request request) {
    state->OnRequest(std::exchange(request.connection_, nullptr), request.greeting());
  });
  const internal::Loop::Lock lock(*loop);
  Status status = internal::MessageConnection::Check(options, *loop, loop->core().limits());
  if (status.ok()) status = state->Start(options, on_request);
  if (!status.ok()) return status;
  Publisher publisher;
  publisher.publisher_ = state;
  return publisher;
}

Publisher& Publisher::operator=(Publisher&& other) noexcept {
  Publisher old(std::move(other));
  std::swap(publisher_, old.publisher_);
  return *this;
}

Publisher::~Publisher() {
  internal::EndHandle(publisher_, [&](auto& publisher) {
    publisher.loop().Tick();
    publisher.End();
  });
}

Result<Reach> Publisher::Publish(const Message& message) {
  return PublishCopy(publisher_.get(), message, internal::MessageConnection::Urgency::kSoon);
}

Result<Reach> Publisher::Coalesce(const Message& message) {
  return PublishCopy(publisher_.get(), message, internal::MessageConnection::Urgency::kCoalesced);
}

Result<Reach> Publisher::PublishZeroCopy(const Gather& message, Callback<void()> on_released) {
  if (publisher_ == nullptr) return internal::ConnectionClosed();
  const internal::Loop::Lock lock(publisher_->loop());
  return publisher_->PublishZeroCopy(message, on_released);
}

void Publisher::Flush() {
  if (publisher_ == nullptr || publisher_->loop().inherited()) return;
  const internal::Loop::Lock lock(publisher_->loop());
  publisher_->Flush();
}

uint64_t Publisher::backlog() const {
  if (publisher_ == nullptr || publisher_->loop().inherited()) return 0;
  const internal::Loop::QuietLock lock(publisher_->loop());
  return publisher_->backlog();
}

}  // namespace messaging
}  // namespace fenceline
