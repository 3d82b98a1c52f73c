#include "soft/sim/sim_device.h"

#include <algorithm>
#include <optional>

#include "hw/adapter.h"
#include "hw/rails.h"
#include "soft/sim/nic.h"
#include "soft/sim/sim_executor.h"
#include "soft/sim/sim_keys.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"
#include "transport/public_target.h"

namespace fenceline::internal {
namespace {

class SimEndpoint final : public Endpoint {
 public:
  SimEndpoint(Adapter& adapter, SimKeys& keys, World& world, Nic& nic,
              std::shared_ptr<QueuePair> queue_pair, bool shared)
      : adapter_(adapter),
        keys_(keys),
        world_(world),
        nic_(nic),
        queue_pair_(std::move(queue_pair)),
        shared_(shared) {}

  const QueuePair* queue_pair() const { return queue_pair_.get(); }

  Result<std::string> Attach(LinkId link, const LinkOptions& options) override {
    const auto lock = world_.Enter();
    if (!shared_) queue_pair_->link = link;
    public_key_ = options.public_key;
    queue_pair_->is_public = public_key_.has_value();
    if (!public_key_) return queue_pair_->name;
    PublicTarget target{.number = queue_pair_->address.number, .has_gid = true};
    Store(target.gid.data(), queue_pair_->address.machine);
    return target.ToAddress();
  }

  Status Connect(LinkId link, std::string_view remote_address) override {
    SimAddress to;
    if (public_key_) {
      if (const std::optional<PublicTarget> target = PublicTarget::FromAddress(remote_address)) {
        to = {.machine = Load<uint32_t>(target->gid.data()),
              .number = target->number,
              .nonce = *public_key_,
              .mtu_bytes = queue_pair_->address.mtu_bytes};
      }
    } else if (!Decode(remote_address, to.machine, to.number, to.nonce, to.mtu_bytes,
                       to.fences_by_key)) {
      to = {};
    }
    if (to.mtu_bytes == 0 || to.fences_by_key > 1)
      return {Code::kUnavailable, "the peer's data address is malformed"};
    const auto lock = world_.Enter();
    if (!shared_) queue_pair_->peer = to;
    peers_[link] = to;
    adapter_.LinkUp(link);
    return {};
  }

  bool FencesByKey(LinkId link) const override {
    return queue_pair_->address.fences_by_key != 0 && peers_.at(link).fences_by_key != 0;
  }

  void Detach(LinkId link) override {
    const auto lock = world_.Enter();
    if (const auto peer = peers_.extract(link)) queue_pair_->ShowWritesFrom(peer.mapped());
  }

  void Expose(RegionId region, std::span<std::byte> bytes, Rights rights,
              KeyCallback done) override {
    const bool borrows = adapter_.memory(region).is_pool && !public_key_;
    adapter_.RunAside(
        PinningJob(adapter_.memory(region).is_pool ? 0 : bytes.size()),
        [=, this]() -> Result<std::unique_ptr<Key>> {
          if (borrows) return keys_.Borrow(region, adapter_.memory(region), bytes.data());
          return keys_.Make(bytes, rights);
        },
        std::move(done));
  }

  size_t Post(std::span<const Work> batch, std::span<const OpId> ops) override {
    const auto lock = world_.Enter();
    if (queue_pair_->nic == nullptr) return 0;  // The process has crashed.
    const SimAddress& to = peers_.at(batch.front().link);
    const auto is_registered = [&](const Segment& segment) {
      return adapter_.IsRegistered(segment.region);
    };
    size_t accepted = 0;
    for (; accepted < batch.size(); ++accepted) {
      if (!std::ranges::all_of(batch[accepted].local, is_registered)) {
        adapter_.Complete(ops[accepted], WorkError::kLocalProtection);
      } else if (!nic_.Post(queue_pair_, to, batch[accepted], ops[accepted])) {
        break;
      }
    }
    return accepted;
  }

  Duration IdleTime(LinkId link) override {
    const auto lock = world_.Enter();
    return nic_.IdleTime(*queue_pair_, peers_.at(link));
  }

  // Until the job ends, the queue pair goes on sending and taking writes.
  bool Close(TimePoint /*now*/) override {
    if (std::exchange(is_closing_, true)) return is_destroyed_;
    adapter_.RunAside(
        kFenceJob,
        [this] {
          const auto lock = world_.Enter();
          nic_.Destroy(*queue_pair_);
        },
        [this] { is_destroyed_ = true; });
    return is_destroyed_;
  }

 private:
  Adapter& adapter_;
  SimKeys& keys_;
  World& world_;
  Nic& nic_;
  const std::shared_ptr<QueuePair> queue_pair_;
  const bool shared_;
  std::optional<uint64_t> public_key_;
  std::map<LinkId, SimAddress> peers_;
  bool is_closing_ = false;
  bool is_destroyed_ = false;
};

class SimDevice final : public Adapter {
 public:
  SimDevice(std::shared_ptr<World> world, Process& process, const SimProfile& profile,
            const SimHardware& hardware, int numa_node)
      : Adapter({.provider = fmt::format("sim {}", profile.name),
                 .max_send_bytes = std::min(profile.max_send_bytes, hardware.mtu_bytes),
                 .max_transfer_bytes = hardware.max_transfer_bytes,
                 .max_segments = profile.max_segments,
                 .max_grant_bytes = hardware.max_region_bytes,
                 .can_write = hardware.can_write,
                 .can_read = hardware.can_read,
                 .passive_target = profile.passive_target,
                 .fences_alone = !profile.shared_endpoint,
                 .rotates_keys = profile.shares_keys || profile.has_public_links,
                 .has_public_links = profile.has_public_links && hardware.can_read,
                 .rail_attachments = {{.numa_node = numa_node}}},
                MakeSimExecutor(*world, process, hardware)),
        world_(std::move(world)),
        profile_(profile.On(hardware)),
        hardware_(hardware) {
    const auto lock = world_->Enter();
    nic_ = std::make_unique<Nic>(*world_, process, profile_, hardware);
    keys_.emplace(*world_, *nic_, profile.shares_keys);
  }

  ~SimDevice() override {
    CloseEverything();
    keys_.reset();
    const auto lock = world_->Enter();
    nic_.reset();
  }

 private:
  void FindEndpoint(const LinkOptions& options, EndpointCallback done) override {
    RunAside(
        kCommandJob, [this, &options] { return SharedOrNewEndpoint(options); }, std::move(done));
  }

  void Pin(RegionId /*region*/, const MemoryRange& memory, StatusCallback done) override {
    RunAside(
        PinningJob(memory.bytes.size()), [this, memory] { return Charge(memory); },
        std::move(done));
  }

  void Unpin(RegionId region, Callback<void()> done) override {
    RunAside(
        PinningJob(memory(region).bytes.size()), [this, region] { Forget(region); },
        std::move(done));
  }

  std::optional<size_t> SharedKeyBytes(const MemoryRange& pool) const override {
    const bool shares = profile_.shares_keys || (profile_.has_public_links && pool.read_only);
    return shares ? std::optional(SIZE_MAX) : std::nullopt;
  }

  void MakeSharedKey(const MemoryRange& memory, KeyCallback done) override {
    RunAside(
        PinningJob(memory.bytes.size()),
        [this, memory] { return keys_->Make(memory.bytes, memory.all_rights()); }, std::move(done));
  }

  Result<std::shared_ptr<Endpoint>> SharedOrNewEndpoint(const LinkOptions& options) {
    std::erase_if(shared_,
                  [](const std::weak_ptr<SimEndpoint>& endpoint) { return endpoint.expired(); });
    std::weak_ptr<SimEndpoint>& current = options.troubled ? for_troubled_ : for_others_;
    if (const auto endpoint = current.lock(); endpoint && !endpoint->retired()) return {endpoint};
    const auto lock = world_->Enter();
    const Result<std::shared_ptr<QueuePair>> queue_pair =
        nic_->CreateQueuePair(options.dials ? std::nullopt : options.public_key);
    if (!queue_pair.ok()) return queue_pair.status();
    const bool shared = !limits().fences_alone;
    const auto endpoint =
        std::make_shared<SimEndpoint>(*this, *keys_, *world_, *nic_, *queue_pair, shared);
    if (shared) shared_.push_back(current = endpoint);
    return {endpoint};
  }

  Status Charge(const MemoryRange& memory) {
    const size_t bytes = memory.bytes.size();
    if (!memory.is_host()) {
      return {Code::kUnsupported,
              "a simulated cluster cannot use GPU or dma-buf memory; register host memory"};
    }
    if (bytes > hardware_.max_pinned_bytes - pinned_bytes_) {
      return Failure(Code::kUnavailable,
                     "cannot pin {} more: {} of the limit of {} are in use; raise the limit or use "
                     "smaller slots",
                     FormatSize(bytes), FormatSize(pinned_bytes_),
                     FormatSize(hardware_.max_pinned_bytes));
    }
    pinned_bytes_ += bytes;
    return {};
  }

  void Forget(RegionId region) {
    pinned_bytes_ -= memory(region).bytes.size();
    keys_->Forget(region);
  }

  void Reap(TimePoint /*now*/, Effort /*effort*/) override {
    const auto lock = world_->Enter();
    if (nic_->has_news()) TakeNews();
  }

  [[gnu::noinline]] void TakeNews() {
    nic_->Poll(entries_);
    for (const NicEntry& entry : entries_) {
      switch (entry.kind) {
        case NicEntry::Kind::kCompleted: Complete(entry.op, entry.error); break;
        case NicEntry::Kind::kReceived: Received(entry.message); break;
        case NicEntry::Kind::kWritten: Written(entry.immediate); break;
        case NicEntry::Kind::kLinkDown:
          entry.displaced ? Displace(entry.queue_pair->link, entry.error)
                          : LinkDown(entry.queue_pair->link, entry.error);
          break;
        case NicEntry::Kind::kEndpointFailed: OnEndpointFailed(entry); break;
      }
    }
  }

  void OnEndpointFailed(const NicEntry& entry) {
    for (const std::weak_ptr<SimEndpoint>& weak : shared_) {
      const std::shared_ptr<SimEndpoint> endpoint = weak.lock();
      if (endpoint != nullptr && endpoint->queue_pair() == entry.queue_pair.get()) {
        Fail(*endpoint, entry.error);
      }
    }
  }

  Duration ArmBackEnd(TimePoint /*now*/, Waits& /*descriptors*/) override {
    const auto lock = world_->Enter();
    return nic_->has_news() ? Duration::zero() : world_->LongestSleep();
  }

  const std::shared_ptr<World> world_;
  const SimProfile profile_;
  const SimHardware hardware_;
  std::unique_ptr<Nic> nic_;
  std::optional<SimKeys> keys_;
  std::vector<std::weak_ptr<SimEndpoint>> shared_;
  std::weak_ptr<SimEndpoint> for_troubled_;
  std::weak_ptr<SimEndpoint> for_others_;
  std::vector<NicEntry> entries_;  // They own the messages until the next poll.
  size_t pinned_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Device> MakeSimDevice(const std::shared_ptr<World>& world, Process& process,
                                      const SimProfile& profile, const SimHardware& hardware) {
  std::vector<std::unique_ptr<Device>> rails;
  rails.reserve(hardware.rails);
  for (size_t rail = 0; rail < hardware.rails; ++rail) {
    const auto node = static_cast<int>(rail * hardware.numa_nodes / hardware.rails);
    rails.push_back(std::make_unique<SimDevice>(world, process, profile, hardware, node));
  }
  return JoinRails(std::move(rails));
}

}  // namespace fenceline::internal
