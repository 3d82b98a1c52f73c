#include "hw/fabric/fabric_device.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <utility>

#include "hw/adapter.h"
#include "hw/fabric/domain.h"
#include "hw/fabric/port.h"
#include "hw/fabric/queues.h"
#include "hw/fabric/spares.h"
#include "hw/topology.h"
#include "hw/windows.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// Larger single operations gain nothing, and some providers count their bytes in an int.
constexpr size_t kMaxTransferBytes = size_t{1} << 30;
// Providers hide a lack of descriptors behind other errors, and not all of them survive it.
Status CheckRoomForPort() {
  constexpr size_t kMostDescriptors = 14;
  return CheckRoomForDescriptors(kMostDescriptors, "cannot open a data endpoint");
}

// It rises before and after each, so a count that is read during one is out of date too.
uint64_t ForksSoFar() {
  static std::atomic<uint64_t> forks = 0;
  [[maybe_unused]] static const int once =
      pthread_atfork([] { ++forks; }, [] { ++forks; }, nullptr);
  return forks;
}

// Calling ibv_fork_init() for the user would not do: EFA would go on using huge pages, which that
// corrupts. Only these variables turn on the one and turn off the other.
std::string ForkWarning() {
  constexpr int kUnneeded = 2;
  const auto status = LoadLibfabric()->ibv_is_fork_initialized;
  const auto is_set = [](const char* name) { return secure_getenv(name) != nullptr; };
  if ((status != nullptr && status() == kUnneeded) ||
      std::ranges::any_of(std::array{"FI_EFA_FORK_SAFE", "RDMAV_FORK_SAFE", "IBV_FORK_SAFE"},
                          is_set)) {
    return {};
  }
  return "this kernel does not copy registered pages for a child, so EFA does not survive a fork "
         "of this process; set FI_EFA_FORK_SAFE=1, or use Linux 5.13 or later";
}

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
  if (!profile.nic) provider += " of libfabric";  // Our own tcp and shm have the plain names.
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
          .rotates_keys = profile.nic.has_value(),
          .reaches_gpu_memory = (info.caps & FI_HMEM) != 0 && profile.nic,
          .rail_attachments = {profile.nic ? AttachmentOfNic(
                                                 std::string(domain.substr(0, domain.rfind('-'))))
                                           : Attachment()},
          .warning = profile.nic ? ForkWarning() : ""};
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

  ~FabricDevice() override {
    if (port_jobs_ != nullptr) port_jobs_->Finish();
    CloseEverything();
  }

 private:
  // Links share a port only if theirs are equal.
  struct Group {
    auto operator<=>(const Group&) const = default;

    std::string host;
    bool troubled = false;
  };

  struct OpenPort {
    Group group;
    uint64_t forks = 0;  // Before it was opened.
    std::shared_ptr<Port> port;
  };

  void FindEndpoint(const LinkOptions& options, EndpointCallback done) override {
    const bool shares = profile_.model == FabricProfile::Model::kShared;
    FindEndpointIn({.host = std::string(binds_to_host_ ? options.local_host : ""),
                    .troubled = shares && options.troubled},
                   options.peer, profile_.hides_from_children ? ForksSoFar() : 0, std::move(done));
  }

  void FindEndpointIn(const Group& group, uint64_t peer, uint64_t forks, EndpointCallback done) {
    bool is_first = true;
    for (const OpenPort& open : ports_) {
      if (open.group != group || open.forks < forks) continue;
      is_first = false;
      if (const std::shared_ptr<Endpoint> found = open.port->EndpointForNewLink(peer))
        return done(found);
    }
    std::vector<StatusCallback>& waiting = awaiting_port_[group];
    waiting.emplace_back(
        [this, group, peer, forks, done = std::move(done)](const Status& status) mutable {
          status.ok() ? FindEndpointIn(group, peer, forks, std::move(done)) : done(status);
        });
    if (waiting.size() == 1) AddPort(group, is_first ? profile_ : for_many_links_);
  }

  void AddPort(const Group& group, const FabricProfile& profile) {
    const auto add = [this, group,
                      forks = ForksSoFar()](const Result<std::shared_ptr<Port>>& port) {
      if (port.ok()) ports_.push_back({.group = group, .forks = forks, .port = *port});
      auto waiting = awaiting_port_.extract(group);
      for (StatusCallback& done : waiting.mapped()) done(port.status());
    };
    if (nic_domain_ != nullptr) {
      const auto open = [this, &profile]() -> Result<std::shared_ptr<Port>> {
        if (Status room = CheckRoomForPort(); !room.ok()) return room;
        return OpenSharedPort(*this, nic_domain_, profile);
      };
      return profile.endpoints_on_loop() ? add(open()) : RunAside(kCommandJob, open, add);
    }
    const Result<const fi_info*> info = InfoFor(group.host);
    if (!info.ok()) return add(info.status());
    const auto port = std::make_shared<std::optional<Result<std::shared_ptr<Port>>>>();
    RunBesideTraffic({.cost = kCommandJob,
                      .work = [this, port, info = *info,
                               &profile] { port->emplace(OpenSoftPort(*info, profile)); },
                      .then = [port, add] { add(**port); }});
  }

  // Each has a domain of its own, so that its keys end with it, and so that a job may open it.
  Result<std::shared_ptr<Port>> OpenSoftPort(const fi_info& info, const FabricProfile& profile) {
    if (Status room = CheckRoomForPort(); !room.ok()) return room;
    Result<std::shared_ptr<Domain>> domain =
        Domain::Open(Info(LoadLibfabric()->dupinfo(&info)), profile);
    if (!domain.ok()) return domain.status();
    const bool connected = profile.model == FabricProfile::Model::kConnected;
    return (connected ? OpenConnectedPort : OpenSharedPort)(*this, std::move(*domain), profile);
  }

  // A soft provider's shared endpoint takes milliseconds to open and to destroy. That gets a thread
  // only if it would hold up the links of another.
  void RunBesideTraffic(Job job) {
    const bool holds_up =
        profile_.model == FabricProfile::Model::kShared &&
        std::ranges::any_of(ports_, [](const OpenPort& open) { return open.port->is_in_use(); });
    if (holds_up && port_jobs_ == nullptr) {
      Result<std::unique_ptr<Executor>> made = MakeThreadedExecutor();
      if (made.ok()) port_jobs_ = std::move(*made);
    }
    if (holds_up && port_jobs_ != nullptr) return port_jobs_->Start(std::move(job));
    job.work();
    job.then();
  }

  void RemoveFinishedPorts() {
    std::vector<std::shared_ptr<void>> remains;
    std::erase_if(ports_, [&](const OpenPort& open) {
      if (!open.port->finished()) return false;
      if (std::shared_ptr<void> more = open.port->TakeRemains()) remains.push_back(std::move(more));
      return true;
    });
    if (remains.empty()) return;
    RunBesideTraffic({.cost = kFenceJob,
                      .work = [remains = std::move(remains)]() mutable { remains.clear(); },
                      .then = [] {}});
  }

  // Asking takes milliseconds, which every rebuild of a shared endpoint would pay.
  Result<const fi_info*> InfoFor(std::string_view host) {
    Info& cached = infos_[std::string(host)];
    if (cached == nullptr) {
      if (Status room = CheckRoomForPort(); !room.ok()) return room;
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
    if (nic_domain_ == nullptr) {
      for (const OpenPort& open : ports_) open.port->ForgetRegion(region);
      return done();
    }
    RunAside(
        PinningJob(memory(region).bytes.size()),
        [keys = nic_domain_->Take(region)]() mutable { keys.clear(); }, std::move(done));
  }

  // A soft provider's keys cost nothing, so each grant has its own.
  std::optional<size_t> SharedKeyBytes(const MemoryRange& /*pool*/) const override {
    return profile_.nic ? std::optional(profile_.nic->max_region_bytes) : std::nullopt;
  }

  void MakeSharedKey(const MemoryRange& memory, KeyCallback done) override {
    RunAside(
        PinningJob(memory.bytes.size()),
        [this, memory] { return nic_domain_->Expose(memory, memory.all_rights()); },
        std::move(done));
  }

  void Reap(TimePoint now, Effort effort) override {
    if (port_jobs_ != nullptr) port_jobs_->Poll(now);
    if (effort != Effort::kQuick) RemoveFinishedPorts();
    for (const OpenPort& open : ports_) {
      open.port->Reap(now, effort != Effort::kQuick, effort == Effort::kDrain);
    }
  }

  Duration ArmBackEnd(TimePoint now, Waits& descriptors) override {
    Duration sleep = port_jobs_ != nullptr ? port_jobs_->Arm(now, descriptors) : Duration::max();
    for (const OpenPort& open : ports_) sleep = std::min(sleep, open.port->Arm(now, descriptors));
    return sleep;
  }

  const FabricProfile profile_;
  const FabricProfile for_many_links_;
  const std::string provider_;
  const bool binds_to_host_;
  const std::shared_ptr<Domain> nic_domain_;  // Null for a soft provider.
  std::map<std::string, Info> infos_;         // A soft provider's, by local host.
  std::map<Group, std::vector<StatusCallback>> awaiting_port_;
  std::vector<OpenPort> ports_;
  std::unique_ptr<Executor> port_jobs_;  // A soft provider's, from its first job on.
};

Result<std::unique_ptr<Device>> MakeFabricDevice(FabricProfile profile, const fi_info& info) {
  // A soft provider's commands are quick, but for its shared endpoints.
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
  const Result<std::shared_ptr<Domain>> domain =
      Domain::Open(Info(LoadLibfabric()->dupinfo(&info)), profile);
  if (!domain.ok()) return domain.status();
  Result<std::unique_ptr<Executor>> executor = MakeThreadedExecutor();
  if (!executor.ok()) return executor.status();
  return {std::make_unique<FabricDevice>(std::move(profile), info, *domain, std::move(*executor))};
}

}  // namespace

Result<std::unique_ptr<Device>> OpenFabricDevice(FabricProfile profile) {
  const Result<Libfabric>& library = LoadLibfabric();
  if (!library.ok()) return library.status();
  for (const std::string& provider : profile.providers) {
    // Providers start on first use.
    const SignalKeeper keeper;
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
