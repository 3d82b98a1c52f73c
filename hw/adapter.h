// What all adapters share: the books on commands and operations, and the order of a fence.
//
// A back end supplies endpoints. An endpoint is the smallest thing that the back end can close so
// that no byte moves any more: a connection, a queue pair, or an endpoint that many links share.
// To fence one link of a shared endpoint, the adapter withdraws its keys and waits for its own
// operations, if the back end says that this will do. Otherwise it retires the endpoint, lets its
// other links finish, and closes it when they have. New links meanwhile get a new endpoint, so
// traffic goes on.
//
// The adapter calls a back end only on the loop, but to withdraw a key. The back end gives what
// is slow to RunAside(), and calls the `done` that it was handed once, on the loop, now or later.
#pragma once

#include <cstddef>
#include <forward_list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hw/executor.h"
#include "hw/key.h"
#include "hw/pool_keys.h"
#include "transport/device.h"

namespace fenceline::internal {

using OpId = Id<struct OpTag>;

class Endpoint;
using EndpointCallback = Callback<void(Result<std::shared_ptr<Endpoint>>)>;

inline Status LinkIsDown() { return {Code::kUnavailable, "the link is down"}; }

class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  virtual ~Endpoint() = default;

  // Returns the link's address.
  virtual Result<std::string> Attach(LinkId link, const LinkOptions& options) = 0;
  virtual Status Connect(LinkId link, std::string_view remote_address) = 0;
  virtual bool comes_up_alone() const { return false; }
  // For a link that has connected: whether withdrawing a key stops its peer even within a write,
  // and a failed operation has let go of its buffer. Its fence then spares a shared endpoint.
  virtual bool FencesByKey(LinkId /*link*/) const { return false; }
  // Forgets a link that has nothing in flight.
  virtual void Detach(LinkId link) = 0;
  // Not for a pool that shares a key. The endpoint may be closed before `done`, and lives until
  // then.
  virtual void Expose(RegionId region, std::span<std::byte> bytes, Rights rights,
                      KeyCallback done) = 0;
  // As Device::Post(), for work of one link that is up. `ops` names each for Adapter::Complete().
  virtual size_t Post(std::span<const Work> batch, std::span<const OpId> ops) = 0;
  // As Device::IdleTime().
  virtual Duration IdleTime(LinkId /*link*/) { return Duration::max(); }
  // The fence. It is called until it returns true, which says that neither the endpoint nor its
  // peers will touch our memory again. Completions may be dropped. kNever means: now, at any cost;
  // no job is running then, and a new one ends at once.
  virtual bool Close(TimePoint now) = 0;

  // It takes no new links.
  bool retired() const { return retired_; }

 private:
  friend class Adapter;
  // The links, and for each whether the fence no longer waits for it.
  std::map<LinkId, bool> links_;
  size_t links_at_work_ = 0;
  uint64_t posts_ = 0;
  std::vector<GrantId> revoking_;
  bool retired_ = false;
  bool close_was_tried_ = false;
  bool closed_ = false;
};

class Adapter : public Device {
 public:
  const Limits& limits() const final { return limits_; }
  RegionId Register(const MemoryRange& memory) final;
  void Deregister(RegionId region) final;
  GrantId Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) final;
  void Revoke(GrantId id, Quiet quiet) final;
  LinkId OpenLink(const LinkOptions& options) final;
  Status Connect(LinkId id, std::string_view remote_address) final;
  // A back end that runs over the control plane's port overrides it.
  bool AdoptSocket(Descriptor& /*socket*/, std::string_view /*token*/) override { return false; }
  void CloseLink(LinkId id, Quiet quiet) final;
  void HurryClose(LinkId id, Duration limit) final;
  size_t Post(std::span<const Work> batch) final;
  Duration IdleTime(LinkId id) final;
  bool IsPinning() const final { return pinning_jobs_ > 0; }
  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) final;
  Duration Arm(TimePoint now, Waits& descriptors) final;

  // For the back end, at any time. What comes late or twice is ignored.
  void Complete(OpId id, WorkError error, int vendor_code = 0);
  // The same, with the provider's words for the error.
  void CompleteWithText(OpId id, WorkError error, int vendor_code, std::string text);
  void Received(std::span<const std::byte> message);
  void Written(uint32_t immediate);
  void Moved() { has_moved_ = true; }
  void LinkUp(LinkId id);
  void LinkDown(LinkId id, WorkError error, int vendor_code = 0);
  // The same, because of another link.
  void Displace(LinkId id, WorkError error);
  // The endpoint works, but should be replaced when its links have finished.
  void RetireEndpoint(Endpoint& endpoint);
  // The endpoint cannot go on, and displaces its links.
  void Fail(Endpoint& endpoint, WorkError error);

  // Runs `work` off the loop, and then `then` on it, with what `work` returned. Where the back end
  // has no executor, both run in this call.
  template <typename Function, typename Then>
  void RunAside(JobCost cost, Function work, Then then);

  bool IsRegistered(RegionId id) {
    const Region* region = regions_.Find(id);
    return region != nullptr && region->registered;
  }
  const MemoryRange& memory(RegionId region) { return regions_[region].memory; }

 protected:
  // `executor` is null for a back end whose commands are all quick.
  Adapter(Limits limits, std::unique_ptr<Executor> executor)
      : limits_(std::move(limits)), executor_(std::move(executor)) {}
  // The back end's destructor calls this first, while jobs and endpoints can still refer to it.
  void CloseEverything();
  // Whether this poll has something to report already.
  bool has_events() const { return !events_.empty(); }

  // Gives an endpoint that is not retired, old or new. `options` last until `done`.
  virtual void FindEndpoint(const LinkOptions& options, EndpointCallback done) = 0;
  virtual void Pin(RegionId region, const MemoryRange& memory, StatusCallback done) = 0;
  virtual void Unpin(RegionId region, Callback<void()> done) = 0;

  // With Limits::rotates_keys: the most that one key covers, if the grants of this pool are to
  // share keys through PoolKeys. A public link's grants never do.
  virtual std::optional<size_t> SharedKeyBytes(const MemoryRange& /*pool*/) const { return {}; }
  // For such a pool, or a window of it: a key of 32 bits, with every right that the memory allows.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): back ends keep it.
  virtual void MakeSharedKey(const MemoryRange& /*memory*/, KeyCallback /*done*/) {
    FL_CHECK(false);
  }
  void ExpireSharedKeys() { pool_keys_.ExpireAll(); }

  enum class Effort : uint8_t {
    kQuick,
    kSweep,  // Connection events too.
    kDrain,  // Until every queue is empty, so that nothing of a closed endpoint surfaces later.
  };
  // Starts each poll, for a back end whose Endpoint::Close() may report arrivals.
  virtual void TakeBackBuffers() {}
  // Takes back the receive buffers that the last poll reported, and reports what has happened.
  virtual void Reap(TimePoint now, Effort effort) = 0;
  virtual Duration ArmBackEnd(TimePoint now, Waits& descriptors) = 0;

 private:
  friend class PoolKeys;

  struct Region {
    MemoryRange memory;
    bool registered = false;
  };
  struct Link {
    std::shared_ptr<Endpoint> endpoint;  // Null until it has opened.
    bool is_public = false;
    Duration longest_close{};
    // Endpoint::FencesByKey(). Its grants may outlive it.
    std::shared_ptr<bool> by_key = std::make_shared<bool>();
    size_t outstanding = 0;
    uint64_t refused_at = UINT64_MAX;  // The endpoint's count of posts.
    bool up = false;
    bool down = false;
    bool closing = false;
  };
  struct GrantRecord {
    std::shared_ptr<Endpoint> endpoint;
    LinkId link;
    std::shared_ptr<const bool> by_key;
    bool is_shared = false;
    std::shared_ptr<Key> key = nullptr;  // Its own, once it is granted.
    Quiet quiet = Quiet::kYes;
  };
  struct Withdrawal {
    std::shared_ptr<Key> key;
    Quiet quiet = Quiet::kYes;
    size_t pinned_bytes = 0;
    Callback<void(bool)> after_each_try;
  };
  struct Op {
    LinkId link;
    uint64_t id = 0;
  };

  void StartJob(Job job);
  void EndRegistration(RegionId id, const Status& status);
  // Of its shared keys, and then of its pages.
  void LetGo(RegionId id, Callback<void()> done);
  void EndGrant(GrantId id, const Result<RemoteKey>& key);
  void KeyExpiring(GrantId id);
  void EndRevoke(GrantId id);
  // It tries until the key is gone, and each time says whether it is.
  void Withdraw(std::shared_ptr<Key> key, Quiet quiet, size_t pinned_bytes,
                Callback<void(bool)> after_each_try);
  void TryToWithdraw(const std::shared_ptr<Withdrawal>& withdrawal);
  void Leave(LinkId id);
  void AdvanceDrainingLinks(TimePoint now);
  Result<std::string> Attach(LinkId id, const std::shared_ptr<Endpoint>& endpoint,
                             const LinkOptions& options);
  void Report(DeviceEvent event, CommandResult result);
  size_t PostToLink(std::span<const Work> batch);
  // The fence stops waiting for this link.
  static void Release(Endpoint& endpoint, LinkId link);
  bool has_teardown_to_finish() const {
    return !finished_links_.empty() || !fenced_grants_.empty() || !withdrawn_grants_.empty() ||
           pool_keys_.can_advance();
  }
  void TearDown(TimePoint now, bool sweep);
  void DetachQuietLinks();
  // Returns whether any has closed.
  bool CloseRetiredEndpoints(TimePoint now);
  void WithdrawKeys();
  void FlushClosedEndpoints();

  const Limits limits_;
  std::unique_ptr<Executor> executor_;
  size_t pinning_jobs_ = 0;
  SlotMap<RegionId, Region> regions_;
  SlotMap<LinkId, Link> links_;
  SlotMap<GrantId, GrantRecord> grants_;
  SlotMap<OpId, Op> ops_;

  PoolKeys pool_keys_{*this};

  std::vector<std::shared_ptr<Endpoint>> retired_;
  // Closed links that are fenced by key, and wait for their own operations: until when. The next
  // poll fills in what is empty.
  std::map<LinkId, std::optional<TimePoint>> draining_links_;
  // These need no fence, or have had it. Their keys are still to be withdrawn.
  std::vector<GrantId> fenced_grants_;
  // Their events go out after the next drain.
  std::vector<LinkId> finished_links_;
  std::vector<GrantId> withdrawn_grants_;
  bool has_work_to_flush_ = false;  // An endpoint closed while it owed completions.
  bool fence_is_waiting_ = false;   // An endpoint's Close() said no.
  // The device would not withdraw these keys, so their memory stays in quarantine.
  std::vector<std::shared_ptr<Withdrawal>> refused_;
  TimePoint withdraw_again_at_;

  bool has_moved_ = false;
  std::vector<DeviceEvent> events_;
  std::vector<DeviceEvent> delivered_;
  // What those two point to.
  std::forward_list<CommandResult> results_;
  std::forward_list<CommandResult> delivered_results_;
  std::vector<OpId> batch_ops_;
};

inline void Adapter::Complete(OpId id, WorkError error, int vendor_code) {
  if (ops_.Find(id) == nullptr) return;
  const Op op = ops_.Take(id);
  --links_[op.link].outstanding;
  events_.push_back({.kind = DeviceEvent::Kind::kCompleted,
                     .error = error,
                     .vendor_code = vendor_code,
                     .link = op.link,
                     .id = op.id});
}

inline void Adapter::Received(std::span<const std::byte> message) {
  events_.push_back({.kind = DeviceEvent::Kind::kReceived, .message = message});
}

template <typename Function, typename Then>
void Adapter::RunAside(JobCost cost, Function work, Then then) {
  using Value = std::invoke_result_t<Function&>;
  if constexpr (std::is_void_v<Value>) {
    StartJob({.cost = cost, .work = std::move(work), .then = std::move(then)});
  } else {
    const auto value = std::make_shared<std::optional<Value>>();
    StartJob({.cost = cost,
              .work = [value, work = std::move(work)]() mutable { value->emplace(work()); },
              .then = [value, then = std::move(then)]() mutable { then(std::move(**value)); }});
  }
}

}  // namespace fenceline::internal
