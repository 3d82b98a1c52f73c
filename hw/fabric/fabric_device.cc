#include "hw/fabric/fabric_device.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "hw/adapter.h"
#include "hw/fabric/domain.h"
#include "hw/fabric/port.h"
#include "hw/fabric/queues.h"
#include "hw/numa.h"
#include "hw/windows.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// Larger single operations gain nothing, and some providers count their bytes in an int.
constexpr size_t kMaxTransferBytes = size_t{1} << 30;

Limits LimitsOf(const fi_info& info, const FabricProfile& profile) {
  const bool connected = profile.model == FabricProfile::Model::kConnected;
  std::string provider =
      fmt::format("{} {}", profile.nic ? profile.nic->fabric : info.fabric_attr->prov_name,
                  connected ? "msg" : "rdm");
  const size_t reach = profile.nic ? Windows::Reach(profile.nic->max_region_bytes) : SIZE_MAX;
  // EFA may refuse a gathered write after it has posted a part, which then has no completion.
  const size_t width = profile.nic ? 1 : kFabricMaxSegments;
  const std::string_view domain = profile.nic ? info.domain_attr->name : "";
  if (profile.release_is_protocol) provider += " " + LoadLibfabric()->VersionText();
  return {.provider = provider,
          .max_send_bytes = std::min(kFabricSendBytes, info.ep_attr->max_msg_size),
          .max_transfer_bytes = std::min({kMaxTransferBytes, info.ep_attr->max_msg_size, reach}),
          .max_segments = std::clamp<size_t>(info.tx_attr->iov_limit, 1, width),
          .max_grant_bytes = reach,
          .can_write = (info.caps & FI_WRITE) != 0,
          .can_read = (info.caps & FI_READ) != 0 && !profile.reads_are_unsafe,
          .passive_target =
              !profile.manual_progress && info.domain_attr->data_progress == FI_PROGRESS_AUTO,
          .fences_alone = connected,
          .reaches_gpu_memory = (info.caps & FI_HMEM) != 0 && profile.nic,
          .rail_numa_nodes = {
              profile.nic ? NumaNodeOfNic(std::string(domain.substr(0, domain.rfind('-')))) : -1}};
}

FabricProfile ForManyLinks(FabricProfile profile) {
  using Sleep = FabricProfile::Sleep;
  if (profile.sleep == Sleep::kOnSockets) profile.sleep = Sleep::kOnDescriptor;
  return profile;
}

class FabricDevice final : public Adapter {
 public:
  FabricDevice(FabricProfile profile, const fi_info& info, std::shared_ptr<Domain> nic_domain,
               std::unique_ptr<Executor> executor)
      : Adapter(LimitsOf(info, profile), std::move(executor)),
        profile_(std::move(profile)),
        for_many_links_(ForManyLinks(profile_)),
        provider_(info.fabric_attr->prov_name),
        binds_to_host_(HasIpAddresses(info)),
        nic_domain_(std::move(nic_domain)) {}

  ~FabricDevice() override { CloseEverything(); }

 private:
  struct OpenPort {
    std::string host;
    std::shared_ptr<Port> port;
  };

  void FindEndpoint(const LinkOptions& options, EndpointCallback done) override {
    const std::string_view host = binds_to_host_ ? options.local_host : std::string_view();
    bool is_first = true;
    for (const OpenPort& open : ports_) {
      if (open.host != host) continue;
      is_first = false;
      if (const std::shared_ptr<Endpoint> found = open.port->EndpointForNewLink())
        return done(found);
    }
    awaiting_port_.emplace_back(
        [this, &options, done = std::move(done)](const Status& status) mutable {
          status.ok() ? FindEndpoint(options, std::move(done)) : done(status);
        });
    if (awaiting_port_.size() == 1)
      AddPort(std::string(host), is_first ? profile_ : for_many_links_);
  }

  void AddPort(const std::string& host, const FabricProfile& profile) {
    const auto open = [this, host, &profile]() -> Result<std::shared_ptr<Port>> {
      Result<std::shared_ptr<Domain>> domain = DomainFor(host);
      if (!domain.ok()) return domain.status();
      const bool connected = profile.model == FabricProfile::Model::kConnected;
      return (connected ? OpenConnectedPort : OpenSharedPort)(*this, std::move(*domain), profile);
    };
    const auto add = [this, host](const Result<std::shared_ptr<Port>>& port) {
      if (port.ok()) ports_.push_back({.host = host, .port = *port});
      for (StatusCallback& done : std::exchange(awaiting_port_, {})) done(port.status());
    };
    profile.endpoints_on_loop() ? add(open()) : RunAside(kCommandJob, open, add);
  }

  // A soft provider gives each port its own, so that a port's keys end with it.
  Result<std::shared_ptr<Domain>> DomainFor(std::string_view host) {
    if (nic_domain_ != nullptr) return nic_domain_;
    const Result<const fi_info*> info = InfoFor(host);
    if (!info.ok()) return info.status();
    return Domain::Open(Info(LoadLibfabric()->dupinfo(*info)), SIZE_MAX);
  }

  // Asking takes milliseconds, which every rebuild of a shared endpoint would pay.
  Result<const fi_info*> InfoFor(std::string_view host) {
    Info& cached = infos_[std::string(host)];
    if (cached == nullptr) {
      Result<Info> info = FindProvider(profile_, provider_, host);
      if (!info.ok()) return info.status();
      cached = std::move(*info);
    }
    return cached.get();
  }

  void Pin(RegionId region, const MemoryRange& memory, StatusCallback done) override {
    if (!memory.is_host() && !limits().reaches_gpu_memory) {
      return done(Failure(Code::kUnsupported,
                          "{} cannot use GPU or dma-buf memory here; register host memory",
                          provider_));
    }
    if (!profile_.nic) return done({});
    RunAside(
        PinningJob(memory.bytes.size()), [this, memory] { return nic_domain_->Pin(memory); },
        [this, region, done = std::move(done)](Result<Domain::LocalKeys> keys) mutable {
          if (keys.ok()) nic_domain_->Add(region, std::move(*keys));
          done(keys.status());
        });
  }

  void Unpin(RegionId region, Callback<void()> done) override {
    // A pool's key outlives its grants, so it may still admit a peer until that job has ended.
    const auto has_key = [&](const OpenPort& open) {
      return open.port->IsWithdrawingKeysTo(region);
    };
    if (std::ranges::any_of(ports_, has_key)) {
      held_unpinnings_.emplace_back(region, std::move(done));
      return;
    }
    RegionRemains remains;
    for (const OpenPort& open : ports_) open.port->ForgetRegion(region, remains);
    if (nic_domain_ != nullptr) remains.Take(*nic_domain_, region);
    RunAside(
        PinningJob(memory(region).bytes.size()),
        [remains = std::move(remains)]() mutable { remains = {}; }, std::move(done));
  }

  void Reap(TimePoint now, Effort effort) override {
    if (!held_unpinnings_.empty()) {
      for (auto& [region, done] : std::exchange(held_unpinnings_, {}))
        Unpin(region, std::move(done));
    }
    if (effort != Effort::kQuick) {
      std::erase_if(ports_, [](const OpenPort& open) { return open.port->finished(); });
    }
    for (const OpenPort& open : ports_) {
      open.port->Reap(now, effort != Effort::kQuick, effort == Effort::kDrain);
    }
  }

  Duration ArmBackEnd(TimePoint /*now*/, Waits& descriptors) override {
    Duration sleep = Duration::max();
    for (const OpenPort& open : ports_) sleep = std::min(sleep, open.port->Arm(descriptors));
    return sleep;
  }

  const FabricProfile profile_;
  const FabricProfile for_many_links_;
  const std::string provider_;
  const bool binds_to_host_;
  const std::shared_ptr<Domain> nic_domain_;  // Null for a soft provider.
  std::map<std::string, Info> infos_;         // A soft provider's, by local host.
  std::vector<StatusCallback> awaiting_port_;
  std::vector<std::pair<RegionId, Callback<void()>>> held_unpinnings_;
  std::vector<OpenPort> ports_;
};

Result<std::unique_ptr<Device>> MakeFabricDevice(FabricProfile profile, const fi_info& info) {
  // A soft provider's commands are quick.
  if (!profile.nic)
    return {std::make_unique<FabricDevice>(std::move(profile), info, nullptr, nullptr)};
  // The provider opens every NIC once, when the first of any provider is looked for. A child would
  // get its parent's verbs context.
  if (LoadLibfabric()->loaded_by != getpid()) {
    return Failure(
        Code::kUnsupported,
        "{} cannot be opened in a process that was forked after its parent had used "
        "libfabric, as the NIC stays the parent's; fork before the first engine opens, or "
        "start the child with exec, as Python's 'spawn' does",
        profile.nic->fabric);
  }
  // EFA's close of an endpoint races with a poll of another before 2.3, and with the start of
  // another before 2.5.
  profile.nic->endpoints_on_loop = LoadLibfabric()->version < FI_VERSION(2, 5);
  // On this thread, because before 2.0 EFA allocates on the thread's current GPU to probe it. In a
  // job, every process would make a context on GPU 0.
  const Result<std::shared_ptr<Domain>> domain =
      Domain::Open(Info(LoadLibfabric()->dupinfo(&info)), profile.nic->max_region_bytes);
  if (!domain.ok()) return domain.status();
  Result<std::unique_ptr<Executor>> executor = MakeThreadedExecutor();
  if (!executor.ok()) return executor.status();
  return {std::make_unique<FabricDevice>(std::move(profile), info, *domain, std::move(*executor))};
}

}  // namespace

Result<std::unique_ptr<Device>> OpenFabricDevice(FabricProfile profile) {
  const Result<Libfabric>& library = LoadLibfabric();
  if (!library.ok()) return library.status();
  if (profile.nic && library->version < FI_VERSION(1, 18)) {
    return Failure(
        Code::kUnsupported,
        "{} needs such a NIC and libfabric 1.18 or later, and this is {}; install a newer "
        "one, or give its path in FENCELINE_LIBFABRIC",
        profile.nic->fabric, library->VersionText());
  }
  for (const std::string& provider : profile.providers) {
    // Providers start on first use.
    const SignalKeeper keeper(SignalKeeper::Defaults::kRestore);
    const Result<Info> info = FindProvider(profile, provider, {});
    if (info.ok()) return MakeFabricDevice(std::move(profile), **info);
  }
  return Failure(
      Code::kUnsupported,
      "libfabric {} has no provider '{}' with messages, one-sided operations and completion "
      "data; {}check FI_PROVIDER, and list the providers with `fi_info -l`",
      library->VersionText(), Printable(profile.providers.front(), 64), profile.remedy);
}

Result<std::string> LibfabricVersion() {
  const Result<Libfabric>& library = LoadLibfabric();
  if (!library.ok()) return library.status();
  return library->VersionText();
}

}  // namespace fenceline::internal
