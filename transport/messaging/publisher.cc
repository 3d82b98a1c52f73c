#include "transport/messaging/publisher.h"

#include <algorithm>

namespace fenceline::internal {

auto MessagePublisher::Subscribers(uint64_t tag) const -> std::span<Subscription* const> {
  const auto found = by_tag_.find(tag);
  if (found == by_tag_.end()) return {};
  return found->second;
}

bool MessagePublisher::Fits(const messaging::Message& message) const {
  return std::ranges::all_of(Subscribers(message.tag),
                             [&](const Subscription* peer) { return peer->Fits(message); });
}

bool MessagePublisher::NeedsLargeCopy(const messaging::Message& message) {
  return CheckRoom(message.tag, message.data.size(), true).ok() &&
         std::ranges::any_of(Subscribers(message.tag),
                             [&](Subscription* peer) { return peer->NeedsLargeCopy(message); });
}

Status MessagePublisher::CheckRoom(uint64_t tag, size_t bytes, bool copied) {
  if (Status status = MessageConnection::CheckSize(bytes); !status.ok()) return status;
  for (Subscription* peer : Subscribers(tag)) {
    if (peer->drops || !peer->open() || peer->HasRoomBehindControls(bytes, copied)) continue;
    busy_ = true;
    return {Code::kBusy, "no room yet"};
  }
  return {};
}

// All that can fail comes before the first send.
template <typename SendOne>
Result<messaging::Reach> MessagePublisher::FanOut(uint64_t tag, size_t bytes, bool copied,
                                                  const SendOne& send) {
  if (Status status = CheckRoom(tag, bytes, copied); !status.ok()) return status;
  messaging::Reach reach;
  for (Subscription* peer : Subscribers(tag)) {
    if (!peer->open()) continue;
    if (peer->HasRoomBehindControls(bytes, copied) && send(*peer).ok()) {
      ++reach.queued;
    } else {
      ++reach.dropped;
      ++core().counters().messaging_dropped;
      peer->controls.Push(PubSubControl::kDropped, 1);
      peer->controls.SendTo(*peer);
    }
  }
  return reach;
}

Result<messaging::Reach> MessagePublisher::Send(const messaging::Message& message, Urgency urgency,
                                                BufferPool* large_copy) {
  return FanOut(message.tag, message.data.size(), true,
                [&](Subscription& peer) { return peer.Send(message, urgency, large_copy); });
}

Result<messaging::Reach> MessagePublisher::SendZeroCopy(const messaging::Gather& message,
                                                        Key& key) {
  const Result<size_t> bytes = MessageConnection::Check(message, core());
  if (!bytes.ok()) return bytes.status();
  key = holders_.Insert(0);
  Result<messaging::Reach> reach = FanOut(message.tag, *bytes, false, [&](Subscription& peer) {
    return peer.SendZeroCopy(message, key.Pack());
  });
  if (!reach.ok()) {
    Forget(key);
  } else if (reach->queued > 0) {
    holders_[key] = reach->queued;
  } else {
    news.push_back({.kind = News::Kind::kReleased, .key = key});
    Emit();
  }
  return reach;
}

void MessagePublisher::Flush() {
  for (auto& entry : peers_) entry.second->Flush();
}

uint64_t MessagePublisher::backlog() const {
  uint64_t total = 0;
  for (const auto& entry : peers_) total += entry.second->backlog();
  return total;
}

void MessagePublisher::Serve(Output& output) {
  while (const Shared<MessageConnection> request = NextRequest())
    Admit(static_cast<Subscription&>(*request));
  if (&output == this) return;
  auto& peer = static_cast<Subscription&>(output);
  if (!std::exchange(peer.answered, true) && !peer.Accept().ok()) peers_.erase(peer.number);
  while (const std::optional<ConnectionNews> item = peer.Poll(peer.received())) OnNews(peer, *item);
}

// It is accepted when its buffers are registered.
void MessagePublisher::Admit(Subscription& peer) {
  std::string_view kind;
  messaging::Overflow overflow{};
  if (!Decode(peer.greeting(), kind, overflow) || kind != kSubscriberGreeting)
    return peer.Refuse("that service is a publisher; connect with a Subscriber");
  peer.drops = overflow == messaging::Overflow::kDrop;
  if (peer.Allocate().ok()) peers_[peer.number = ++last_peer_] = peer;
}

void MessagePublisher::OnNews(Subscription& peer, const ConnectionNews& item) {
  using Kind = ConnectionNews::Kind;
  const auto control = static_cast<PubSubControl>(item.control);
  if (item.kind == Kind::kControl) {
    if (control > PubSubControl::kUnsubscribe || peer.tags.size() > messaging::kMaxSubscriptions)
      return peer.Abort({Code::kInterrupted, "the subscriber broke the protocol"});
    Change(peer, item.value, control == PubSubControl::kSubscribe);
    peer.controls.Push(control, item.value);
    peer.controls.SendTo(peer);
    if (control == PubSubControl::kUnsubscribe) AnnounceRoom();
  } else if (item.kind == Kind::kMessages) {
    while (peer.reader().Next()) continue;
    peer.EndDelivery();
  } else if (item.kind == Kind::kSent) {
    const Key key = Key::Unpack(item.value);
    if (--holders_[key] == 0) news.push_back({.kind = News::Kind::kReleased, .key = key});
  } else if (item.kind == Kind::kClosed) {
    for (const uint64_t tag : std::set(peer.tags)) Change(peer, tag, false);
    peers_.erase(peer.number);
    AnnounceRoom();
  } else if (item.kind == Kind::kWritable || item.kind == Kind::kGap) {
    // One that has ended pushes back no more, although its keys may have to wait for a fence.
    peer.controls.SendTo(peer);
    AnnounceRoom();
  }
}

void MessagePublisher::Change(Subscription& peer, uint64_t tag, bool subscribed) {
  if (subscribed ? !peer.tags.insert(tag).second : peer.tags.erase(tag) == 0) return;
  std::vector<Subscription*>& peers = by_tag_[tag];
  subscribed ? peers.push_back(&peer) : void(std::erase(peers, &peer));
  news.push_back({.kind = News::Kind::kSubscription, .tag = tag, .subscribers = peers.size()});
  if (peers.empty()) by_tag_.erase(tag);
}

void MessagePublisher::AnnounceRoom() {
  if (std::exchange(busy_, false)) news.push_back({.kind = News::Kind::kWritable});
}

void MessagePublisher::OnShutdown() {
  MessageListener::OnShutdown();
  for (auto& [number, peer] : peers_) {
    peer->answered ? peer->Shutdown() : peer->Refuse("the publisher has ended");
  }
}

}  // namespace fenceline::internal
