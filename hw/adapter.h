// What all adapters share: the books on links, grants and operations, and the order of a fence.
//
// A back end supplies endpoints. An endpoint is the smallest thing that the back end can close so
// that no byte moves any more: a connection, a queue pair, or an endpoint that many links share.
// To fence one link of a shared endpoint, the adapter condemns the endpoint, lets its other links
// finish, and closes it when they have. New links meanwhile get a new endpoint, so traffic goes on.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/device.h"

namespace fenceline::internal {

using OpId = Id<struct OpTag>;

// A remote key. Destroying it withdraws it too, but does not tell whether that worked.
class Key {
 public:
  virtual ~Key() = default;
  virtual RemoteKey remote() const = 0;
  // It is called until it returns true, which says that the key admits nothing new. A write that
  // has begun may go on.
  [[nodiscard]] virtual bool Withdraw() { return true; }
};

// A key that something else keeps alive.
class BorrowedKey final : public Key {
 public:
  explicit BorrowedKey(RemoteKey remote) : remote_(remote) {}
  RemoteKey remote() const override { return remote_; }

 private:
  const RemoteKey remote_;
};

class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  virtual ~Endpoint() = default;

  // Returns the link's address.
  virtual Result<std::string> Attach(LinkId link, const LinkOptions& options) = 0;
  virtual Status Connect(LinkId link, std::string_view remote_address) = 0;
  virtual bool comes_up_alone() const { return false; }
  // Forgets a link that has nothing in flight.
  virtual void Detach(LinkId link) = 0;
  virtual Result<std::unique_ptr<Key>> Expose(RegionId region, std::span<std::byte> bytes,
                                              Rights rights) = 0;
  // As Device::Post(), for work of one link that is up. `ops` names each for Adapter::Complete().
  virtual size_t Post(std::span<const Work> batch, std::span<const OpId> ops) = 0;
  // The fence. It is called until it returns true, which says that neither the endpoint nor its
  // peers will touch our memory again. Completions may be dropped. kNever means: now, at any cost.
  virtual bool Close(TimePoint now) = 0;

  // It takes no new links.
  bool condemned() const { return condemned_; }

 private:
  friend class Adapter;
  // The links, and for each whether the fence no longer waits for it.
  std::map<LinkId, bool> links_;
  size_t links_at_work_ = 0;
  std::vector<GrantId> revoking_;
  bool condemned_ = false;
  bool close_was_tried_ = false;
  bool closed_ = false;
};

class Adapter : public Device {
 public:
  const Limits& limits() const final { return limits_; }
  Result<RegionId> Register(const MemoryRange& memory) final;
  void Deregister(RegionId region) final;
  Result<Granted> Grant(LinkId link, RegionId region, std::span<std::byte> bytes,
                        Rights rights) final;
  void Revoke(GrantId id, Quiet quiet) final;
  Result<OpenedLink> OpenLink(const LinkOptions& options) final;
  Status Connect(LinkId id, std::string_view remote_address) final;
  void CloseLink(LinkId id, Quiet quiet) final;
  size_t Post(std::span<const Work> batch) final;
  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) final;
  Duration Arm(TimePoint now, Waits& descriptors) final;

  // For the back end, at any time. What comes late or twice is ignored.
  void Complete(OpId id, WorkError error, int vendor_code = 0);
  void Received(std::span<const std::byte> message);
  void Written(uint32_t notice);
  void LinkUp(LinkId id);
  void LinkDown(LinkId id, WorkError error, int vendor_code = 0);
  // The endpoint works, but should be replaced when its links have finished.
  void Condemn(Endpoint& endpoint);
  // The endpoint cannot go on.
  void Fail(Endpoint& endpoint, WorkError error);

  const MemoryRange& memory(RegionId region) { return regions_[region]; }

 protected:
  explicit Adapter(Limits limits) : limits_(std::move(limits)) {}
  // The back end's destructor calls this first, while endpoints can still refer to it.
  void CloseEverything();

  // An endpoint that is not condemned, old or new.
  virtual Result<std::shared_ptr<Endpoint>> EndpointFor(const LinkOptions& options) = 0;
  virtual Status OnRegister(RegionId region, const MemoryRange& memory) = 0;
  virtual void OnDeregister(RegionId region) = 0;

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
  struct Link {
    std::shared_ptr<Endpoint> endpoint;
    bool is_public = false;
    size_t outstanding = 0;
    bool up = false;
    bool down = false;
    bool closing = false;
  };
  struct GrantRecord {
    std::shared_ptr<Endpoint> endpoint;
    LinkId link;
    std::unique_ptr<Key> key;
  };
  struct Op {
    LinkId link;
    uint64_t id = 0;
  };

  size_t PostToLink(std::span<const Work> batch);
  // The fence stops waiting for this link.
  static void Release(Endpoint& endpoint, LinkId link);
  void TearDown(TimePoint now, bool sweep);
  void DetachQuietLinks();
  void WithdrawKeys(TimePoint now);
  void FlushClosedEndpoints();

  const Limits limits_;
  SlotMap<RegionId, MemoryRange> regions_;
  SlotMap<LinkId, Link> links_;
  SlotMap<GrantId, GrantRecord> grants_;
  SlotMap<OpId, Op> ops_;

  std::vector<std::shared_ptr<Endpoint>> condemned_;
  // These need no fence, or have had it. Their events go out after the next drain.
  std::vector<LinkId> finished_links_;
  std::vector<GrantId> finished_grants_;
  bool fence_is_waiting_ = false;  // An endpoint's Close() said no.
  // The device would not withdraw their keys, so their memory stays in quarantine.
  std::vector<GrantId> refused_grants_;
  TimePoint withdraw_again_at_ = kNever;

  std::vector<DeviceEvent> events_;
  std::vector<DeviceEvent> delivered_;
  std::vector<OpId> batch_ops_;
};

}  // namespace fenceline::internal
