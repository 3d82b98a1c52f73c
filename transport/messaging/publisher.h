#pragma once

#include <fenceline/pubsub.h>

#include <deque>
#include <map>
#include <set>
#include <vector>

#include "transport/messaging/controls.h"
#include "transport/messaging/listener.h"

namespace fenceline::internal {

// A listener that accepts subscribers. Their connections are emitted to its own consumer, which
// passes every output to Serve() and then takes the `news`.
class MessagePublisher : public MessageListener {
 public:
  using Key = Id<MessagePublisher>;
  struct News {
    enum class Kind : uint8_t { kSubscription, kWritable, kReleased };
    Kind kind = Kind::kWritable;
    uint64_t tag = 0;
    size_t subscribers = 0;
    Key key = {};
  };

  using MessageListener::MessageListener;

  // As a connection's, for all subscribers of the tag.
  bool Fits(const messaging::Message& message) const;
  bool NeedsLargeCopy(const messaging::Message& message);
  Result<messaging::Reach> Send(const messaging::Message& message, Urgency urgency,
                                BufferPool* large_copy);
  // If it succeeds, kReleased follows for `key`, which is in use until Forget().
  Result<messaging::Reach> SendZeroCopy(const messaging::Gather& message, Key& key);
  void Forget(Key key) { holders_.Take(key); }
  bool has_keys() const { return !holders_.empty(); }
  void Flush();
  uint64_t backlog() const;

  void Serve(Output& output);
  std::deque<News> news;

 private:
  struct Subscription final : MessageConnection {
    using MessageConnection::MessageConnection;
    bool HasRoomBehindControls(size_t bytes, bool copied) {
      return open() && controls.SendTo(*this) && HasRoom(bytes, copied);
    }
    void OnRegistered(const Region& region) override {
      MessageConnection::OnRegistered(region);
      if (!registering()) Emit();
    }

    uint64_t number = 0;
    bool answered = false;
    bool drops = false;
    std::set<uint64_t> tags;
    ControlQueue controls;
  };

  MessageConnection& NewConnection(const ConnectionOptions& options) override {
    return New<Subscription>(core(), Machine::consumer(), options);
  }
  void OnShutdown() override;
  std::span<Subscription* const> Subscribers(uint64_t tag) const;
  Status CheckRoom(uint64_t tag, size_t bytes, bool copied);
  template <typename SendOne>
  Result<messaging::Reach> FanOut(uint64_t tag, size_t bytes, bool copied, const SendOne& send);
  void Admit(Subscription& peer);
  void OnNews(Subscription& peer, const ConnectionNews& item);
  void Change(Subscription& peer, uint64_t tag, bool subscribed);
  void AnnounceRoom();

  std::map<uint64_t, Shared<Subscription>> peers_;
  std::map<uint64_t, std::vector<Subscription*>> by_tag_;
  SlotMap<Key, size_t> holders_;
  uint64_t last_peer_ = 0;
  bool busy_ = false;
};

}  // namespace fenceline::internal
