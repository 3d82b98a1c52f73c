// The one place that knows every back end.
#include "open.h"

#include <fenceline/fenceline.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "fault/decorate.h"
#include "hw/dc/dc_device.h"
#include "hw/fabric/efa.h"
#include "hw/fabric/fabric_device.h"
#include "hw/gpu/gpu_device.h"
#include "hw/gpu/locate.h"
#include "hw/memlock.h"
#include "hw/rails.h"
#include "hw/verbs/verbs_device.h"
#include "soft/fabric/profiles.h"
#include "soft/shm/shm_device.h"
#include "soft/sim/real_time.h"
#include "soft/tcp/tcp_device.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/control/tcp_control.h"
#include "transport/core/reporter.h"
#include "transport/runtime/system_host.h"

namespace fenceline {
namespace internal {
namespace {

Result<std::unique_ptr<Device>> OpenProfile(const Result<FabricProfile>& profile) {
  return profile.ok() ? OpenFabricDevice(*profile) : profile.status();
}

Result<std::unique_ptr<Device>> OpenProvider(const std::string& provider) {
  // These have profiles, without which they would not keep the contract.
  if (provider == "shm") return OpenProfile(ShmProfile());
  if (provider == "tcp") return OpenProfile(TcpProfile());
  if (provider == "net") return OpenProfile(TcpRdmProfile());
  if (provider == "efa") return OpenEfaDevice({});
  // One that we know nothing of: connected endpoints if it has them, as they fence alone.
  Result<std::unique_ptr<Device>> device =
      OpenFabricDevice({.model = FabricProfile::Model::kConnected, .providers = {provider}});
  if (device.ok()) return device;
  return OpenFabricDevice({.model = FabricProfile::Model::kShared, .providers = {provider}});
}

Result<std::unique_ptr<Device>> OpenRail(const RailName& name) {
  if (name.family == "tcp") return OpenTcpDevice();
  if (name.family == "shm") {
    return OpenShmDevice(name.detail.empty() ? Environment("FENCELINE_SHM_DIR")
                                             : name.detail.substr(kShmFolder.size()));
  }
  if (name.family == "verbs") return OpenVerbsDevice(VerbsSettings::Parse(name.detail).value());
  if (name.family == "dc") return OpenDcDevice(VerbsSettings::Parse(name.detail, true).value());
  if (name.family == "efa") return OpenEfaDevice(name.detail);
  return name.family == "fabric" ? OpenProvider(name.detail) : OpenProfile(TcpRdmProfile());
}

}  // namespace

Result<std::unique_ptr<Device>> OpenDevice(const DeviceName& name) {
  std::vector<std::unique_ptr<Device>> rails;
  for (const RailName& rail : name.rails) {
    Result<std::unique_ptr<Device>> device = OpenRail(rail);
    if (!device.ok()) return device;
    rails.push_back(std::move(*device));
  }
  return WithGpuMemory(JoinRails(std::move(rails)));
}

Result<Parts> OpenParts(const DeviceName& name, const EngineOptions& options) {
  Result<std::unique_ptr<Host>> host = MakeSystemHost();
  if (!host.ok()) return host.status();
  Parts parts{.device_name = name.ToString(),
              .host = std::move(*host),
              .device = {},
              .control = {},
              .locate = LocateMemory};
  if (name.simulated()) {
    const std::string& detail = name.rails.front().detail;
    const Result<SimProfile> profile = FindSimProfile(detail.empty() ? "rc" : detail);
    if (!profile.ok()) return profile.status();
    JoinRealTimeWorld(parts, *profile, name.rails.size(), options);
    parts.device = WithGpuMemory(std::move(parts.device));
    return parts;
  }
  Result<std::unique_ptr<ControlPlane>> control = MakeTcpControl(options);
  if (!control.ok()) return control.status();
  parts.control = std::move(*control);
  Result<std::unique_ptr<Device>> device = OpenDevice(name);
  if (!device.ok()) return device.status();
  parts.device = std::move(*device);
  return parts;
}

namespace {

Result<Plan> ChoosePlan(const EngineOptions& options) {
  if (options.faults) return LoadPlan(*options.faults);
  Result<Plan> plan = LoadPlan(Environment("FENCELINE_FAULTS"));
  if (plan.ok()) return plan;
  return Status(plan.status().code(), "FENCELINE_FAULTS: " + plan.status().message());
}

// Its lines are logged whatever the level. A variable that was left set must not pass for a failing
// network.
Result<Engine> AssembleWithFaults(Parts parts, const Plan& plan, const EngineOptions& options) {
  const auto log = std::make_shared<Reporter*>();
  Decorate(parts, plan,
           [log](const std::string& violation) { (*log)->Write(LogLevel::kError, violation); });
  Result<Engine> engine = Assemble(std::move(parts), options);
  if (!engine.ok()) return engine;
  *log = &Access::loop(*engine)->core().reporter();
  if (options.faults) return engine;
  std::string rules = ToString(plan.rules);
  rules.pop_back();
  std::ranges::replace(rules, '\n', ';');
  (*log)->Write(LogLevel::kWarning, "injecting faults from FENCELINE_FAULTS: " + Printable(rules));
  return engine;
}

Status OpenOneLink(Device& device) {
  device.OpenLink({.dials = false, .local_host = "127.0.0.1"});
  while (true) {
    for (const DeviceEvent& event : device.Poll(std::chrono::steady_clock::now(), false)) {
      if (event.kind == DeviceEvent::Kind::kLinkOpened) return event.result->status;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

// Opening a link opens the provider's endpoints and queues, which is where most set-ups fail.
Result<std::string> Probe(std::string_view text) {
  const DeviceName name = ParseDeviceName(text).value();
  if (name.simulated()) return std::string("simulated; engines must be in one process");
  const Result<std::unique_ptr<Device>> device = OpenDevice(name);
  if (!device.ok()) return device.status();
  if (Status status = OpenOneLink(**device); !status.ok()) return status;
  if (text == "auto") return name.choice;
  if (text == "tcp") return std::string("a connection for each link, through the listening port");
  if (text == "shm") return std::string("shared memory; peers must be on this machine");
  if (text == "dc") return std::string("mlx5's dynamically connected transport");
  std::string reason =
      fmt::format("libfabric {}, provider {}", *LibfabricVersion(), (*device)->limits().provider);
  if (text != "efa") return reason;
  const std::vector<std::string> nics = ListEfaNics();
  const std::string low = MemlockWarning(nics.size() * kComfortableMemlock);
  return fmt::format("{}; efa:all takes {}{}{}", reason, fmt::join(nics, ", "),
                     low.empty() ? "" : ", but ", low);
}

}  // namespace
}  // namespace internal

Result<Engine> Open(std::string_view device, EngineOptions options) {
  const Result<internal::DeviceName> name = internal::ParseDeviceName(device);
  if (!name.ok()) return name.status();
  if (const std::string text = internal::Environment("FENCELINE_LOG");
      !options.log_level && !text.empty()) {
    const Result<LogLevel> level = internal::ParseLogLevel(text);
    if (!level.ok()) {
      return Status(level.status().code(), "FENCELINE_LOG: " + level.status().message());
    }
    options.log_level = *level;
  }
  const Result<internal::Plan> plan = internal::ChoosePlan(options);
  if (!plan.ok()) return plan.status();
  Result<internal::Parts> parts = internal::OpenParts(*name, options);
  if (!parts.ok()) {
    // The NIC may be what the user wants to hear of, if the fallback fails too.
    std::string message = parts.status().message();
    for (const std::string& warning : name->warnings) message += ". Also, " + warning;
    return Status(parts.status().code(), message, parts.status().vendor_code());
  }
  Result<Engine> engine = plan->rules.empty()
                              ? internal::Assemble(std::move(*parts), options)
                              : internal::AssembleWithFaults(std::move(*parts), *plan, options);
  if (!engine.ok()) return engine;
  internal::Reporter& reporter = internal::Access::loop(*engine)->core().reporter();
  if (!name->choice.empty()) reporter.Log(LogLevel::kInfo, "{}", name->choice);
  for (const std::string& warning : name->warnings) reporter.Log(LogLevel::kWarning, "{}", warning);
  const std::string& warning = internal::Access::loop(*engine)->core().limits().warning;
  if (!warning.empty()) reporter.Log(LogLevel::kWarning, "{}", warning);
  return engine;
}

std::vector<DeviceInfo> ListDevices() {
  std::vector<DeviceInfo> devices;
  for (const char* name :
       {"auto", "sim", "tcp", "shm", "fabric:tcp", "tcp-rdm", "fabric:shm", "dc", "efa"}) {
    const Result<std::string> probe = internal::Probe(name);
    devices.push_back({.name = name,
                       .usable = probe.ok(),
                       .reason = probe.ok() ? *probe : probe.status().message()});
  }
  std::ranges::move(internal::ListVerbsDevices(), std::back_inserter(devices));
  return devices;
}

}  // namespace fenceline
