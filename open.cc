// The one place that knows every back end.
#include "open.h"

#include <fenceline/fenceline.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>
#include <utility>

#include "fault/decorate.h"
#include "hw/dc/dc_device.h"
#include "hw/fabric/efa.h"
#include "hw/fabric/fabric_device.h"
#include "hw/gpu/gpu_device.h"
#include "hw/gpu/locate.h"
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

constexpr auto kFamilies = std::to_array<std::string_view>(
    {"sim", "tcp", "tcp-rdm", "shm", "verbs", "dc", "efa", "fabric", "auto"});

constexpr std::string_view kShmFolder = "dir=";

std::string Environment(const char* name) {
  const char* value = secure_getenv(name);
  return std::string(Trim(value != nullptr ? value : ""));
}

Result<std::unique_ptr<Device>> OpenProfile(const Result<FabricProfile>& profile) {
  return profile.ok() ? OpenFabricDevice(*profile) : profile.status();
}

Result<std::unique_ptr<Device>> OpenProvider(const std::string& provider) {
  // These have profiles, without which they would not keep the contract.
  if (provider == "shm") return OpenProfile(ShmProfile());
  if (provider == "tcp") return OpenProfile(TcpProfile());
  if (provider == "net") return OpenProfile(TcpRdmProfile());
  if (provider == "efa") return OpenProfile(EfaProfile({}));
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
  if (name.family == "efa") return OpenProfile(EfaProfile(name.detail));
  return name.family == "fabric" ? OpenProvider(name.detail) : OpenProfile(TcpRdmProfile());
}

// shm is faster than tcp, but reaches no other machine.
std::string BestDevice(DeviceName& told) {
  const Result<std::vector<TriedPort>> tried = TryVerbsPorts();
  const std::vector<TriedPort> ports = tried.ok() ? *tried : std::vector<TriedPort>();
  const auto usable =
      std::ranges::find_if(ports, [](const auto& port) { return port.info.usable; });
  const bool on_verbs = usable != ports.end();
  // An EFA NIC is among the ports even if libibverbs cannot open it. Loading libfabric is slow.
  const bool tries_efa = !on_verbs && !ports.empty();
  const Status efa = tries_efa ? OpenRail({.family = "efa", .detail = {}}).status() : Status();
  std::string best = on_verbs ? usable->info.name : tries_efa && efa.ok() ? "efa" : "tcp";
  told.choice = fmt::format("auto uses {}: {}", best,
                            on_verbs        ? "it is the best usable InfiniBand or RoCE port"
                            : best == "efa" ? "EFA works here, and no InfiniBand or RoCE port does"
                            : ports.empty()
                                ? "this machine has no RDMA NIC. Within one machine, shm is faster"
                                : "no RDMA NIC of this machine is usable");
  told.warnings.clear();
  for (const auto& [info, is_efa] : ports) {
    if (info.usable || (is_efa && best == "efa")) continue;
    told.warnings.push_back(fmt::format(
        "auto uses {}, and passes over the RDMA NIC {}: {}. Mend that and check with `fenceline "
        "devices`, or name the device that you want",
        best, Printable(info.name.substr(info.name.find(':') + 1)),
        is_efa && !efa.ok() ? efa.message() : info.reason));
  }
  return best;
}

Result<RailName> ParseRailName(std::string_view text, DeviceName& told) {
  const size_t colon = text.find(':');
  RailName name{.family = Lowercase(text.substr(0, colon)),
                .detail = std::string(colon == std::string::npos ? "" : text.substr(colon + 1))};
  std::ranges::replace(name.family, '_', '-');
  const bool means_verbs = name.family == "rdma" || name.family == "ib" || name.family == "roce";
  const std::string_view nearest = means_verbs ? "verbs" : Nearest(name.family, kFamilies);
  if (nearest != name.family) {
    return Failure(Code::kInvalidArgument,
                   "there is no device '{}'; did you mean '{}'? `fenceline devices` lists them",
                   Printable(text, 64), nearest);
  }
  if (name.family == "shm" && !name.detail.empty() &&
      (!name.detail.starts_with(kShmFolder) || name.detail == kShmFolder)) {
    return Failure(Code::kInvalidArgument, "'{}' is not a device; write 'shm' or 'shm:dir=FOLDER'",
                   Printable(text, 64));
  }
  const bool plain = name.family == "auto" || name.family.starts_with("tcp");
  if (plain ? !name.detail.empty() : name.family == "fabric" && name.detail.empty()) {
    return Failure(Code::kInvalidArgument, "'{}' is not a device; write '{}'", Printable(text, 64),
                   plain ? name.family : "fabric:PROVIDER");
  }
  if (name.family == "auto") return ParseRailName(BestDevice(told), told);
  Status status;
  if (name.family == "verbs" || name.family == "dc") {
    status = VerbsSettings::Parse(name.detail, name.family == "dc").status();
  }
  if (name.family == "efa") status = EfaProfile(name.detail).status();
  if (status.ok()) return name;
  return Failure(status.code(), "{}: {}", name.family, status.message());
}

Result<DeviceName> ParseRails(std::string_view text) {
  const std::vector<std::string_view> words = Split(text, ',');
  if (words.size() > kMaxRails) {
    return Failure(Code::kInvalidArgument, "{} rails are named; give at most {}", words.size(),
                   kMaxRails);
  }
  DeviceName name;
  for (const std::string_view word : words) {
    Result<RailName> rail = ParseRailName(Trim(word), name);
    if (!rail.ok() && !name.rails.empty() && name.rails.back().detail.starts_with(kShmFolder)) {
      return Failure(
          Code::kInvalidArgument,
          "a comma starts another rail, and '{}' is none; give a folder that has a comma "
          "in FENCELINE_SHM_DIR",
          Printable(word, 64));
    }
    if (!rail.ok()) return rail.status();
    name.rails.push_back(*rail);
    if ((name.simulated() || rail->family == "sim") && name.rails.front() != *rail) {
      return Status(Code::kInvalidArgument,
                    "a simulated rail goes only with its like; write it as 'sim,sim'");
    }
  }
  return name;
}

}  // namespace

std::string DeviceName::ToString() const {
  std::string text;
  for (const RailName& rail : rails) {
    text +=
        (text.empty() ? "" : ",") + rail.family + (rail.detail.empty() ? "" : ":") + rail.detail;
  }
  return text;
}

Result<DeviceName> ParseDeviceName(std::string_view typed) {
  if (!Trim(typed).empty()) return ParseRails(typed);
  const std::string text = Environment("FENCELINE_DEVICE");
  Result<DeviceName> name = ParseRails(text.empty() ? "tcp" : text);
  if (name.ok()) return name;
  return Status(name.status().code(), "FENCELINE_DEVICE: " + name.status().message());
}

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
  return fmt::format("libfabric {}, provider {}", *LibfabricVersion(),
                     (*device)->limits().provider);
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
