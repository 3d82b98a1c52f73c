// Publish and subscribe by tag, over the connections of <fenceline/messaging.h>.
#pragma once

#include <fenceline/messaging.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

namespace fenceline::internal {
class PublisherDriver;
class SubscriberDriver;
}  // namespace fenceline::internal

namespace fenceline::messaging {

inline constexpr size_t kMaxSubscriptions = size_t{1} << 20;  // Of one subscriber.

// What happens to a message for a subscriber that has no room.
enum class Overflow : uint8_t { kPushBack, kDrop };

// How many subscribers a message was queued for, and how many had no room.
struct Reach {
  size_t queued = 0;
  size_t dropped = 0;
};

struct PublisherHandlers {
  // After kBusy, when there may be room again.
  std::function<void()> on_writable = {};
  // A tag has gained or lost a subscriber.
  std::function<void(uint64_t tag, size_t subscribers)> on_subscription = {};
};

// A message is queued for all subscribers of its tag that push back, or the publish fails and it is
// queued for nobody. So a publish that failed can be repeated, and reaches nobody twice.
//
// Once it is destroyed, every on_released has run. The loop goes on delivering what was queued,
// within EngineOptions::linger.
class Publisher {
 public:
  // Serves the peers that reach `engine`. Each subscriber's connection has `options`.
  static Result<Publisher> Start(Engine& engine, const Options& options = {},
                                 PublisherHandlers handlers = {});

  // As Connection's Send(), Coalesce() and Flush().
  Result<Reach> Publish(const Message& message);
  Result<Reach> Coalesce(const Message& message);
  void Flush();
  // Leave the pieces unchanged until `on_released` runs. If this succeeds it does so exactly once,
  // from the loop, also for a message that was queued for nobody. If this fails it is not called.
  Result<Reach> PublishZeroCopy(const Gather& message, Callback<void()> on_released);

  // Messages that are queued and have not reached their subscribers' callbacks, summed over them.
  uint64_t backlog() const;

 private:
  friend struct internal::Access;
  detail::Handle<internal::PublisherDriver> handle_;
};

struct SubscriberHandlers {
  std::function<void(const Message&)> on_message = {};
  // The publisher's answer. From true on, every message of the tag comes or is accounted for; from
  // false on, none comes. True comes again after a gap.
  std::function<void(uint64_t tag, bool subscribed)> on_subscription = {};
  // This many messages were dropped here.
  std::function<void(uint64_t count)> on_dropped = {};
  // Any number may be missing here: the publisher has restarted, ended, given us up, or been out of
  // reach for `connect_timeout`.
  std::function<void()> on_gap = {};
  // The publisher's engine or service refuses us. The subscriber goes on trying.
  std::function<void(const Status&)> on_refused = {};
};

// No callback runs once it is destroyed.
class Subscriber {
 public:
  // It does not wait for the peer. It dials the publisher for as long as it exists, and subscribes
  // again whenever that is needed.
  static Result<Subscriber> Connect(Engine& engine, std::string_view address,
                                    SubscriberHandlers handlers,
                                    Overflow overflow = Overflow::kPushBack,
                                    const Options& options = {});

  Status Subscribe(uint64_t tag);
  Status Unsubscribe(uint64_t tag);
  void Pause();
  void Resume();

 private:
  friend struct internal::Access;
  detail::Handle<internal::SubscriberDriver> handle_;
};

}  // namespace fenceline::messaging
