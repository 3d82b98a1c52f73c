#include "device_name.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "hw/dc/dc_device.h"
#include "hw/fabric/efa.h"
#include "hw/verbs/verbs_device.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr auto kFamilies = std::to_array<std::string_view>(
    {"sim", "tcp", "tcp-rdm", "shm", "verbs", "dc", "efa", "fabric", "auto"});

// Mixed with a slower port, or one of another network, the best would lose more than it gained.
bool AreAlike(const DeviceInfo& one, const DeviceInfo& other) {
  return std::ranges::all_of(one.details, [&](const auto& detail) {
    return (detail.first != "link_layer" && detail.first != "rate") ||
           std::ranges::find(other.details, detail) != other.details.end();
  });
}

// shm is faster than tcp, but reaches no other machine.
std::string BestDevice(DeviceName& told) {
  const Result<std::vector<TriedPort>> tried = TryVerbsPorts();
  const std::vector<TriedPort> ports = tried.ok() ? *tried : std::vector<TriedPort>();
  std::vector<std::string_view> alike;
  const DeviceInfo* first = nullptr;
  for (const TriedPort& port : ports) {
    if (!port.info.usable || alike.size() == kMaxRails) continue;
    if (first == nullptr) first = &port.info;
    if (AreAlike(*first, port.info)) alike.push_back(port.info.name);
  }
  // An EFA NIC is among the ports even if libibverbs cannot open it. Loading libfabric is slow.
  const bool tries_efa = alike.empty() && !ports.empty();
  const Status efa = tries_efa ? OpenEfaDevice({}).status() : Status();
  const bool on_efa = tries_efa && efa.ok();
  std::string best = "tcp";
  std::string_view why = ports.empty()
                             ? "this machine has no RDMA NIC. Within one machine, shm is faster"
                             : "no RDMA NIC of this machine is usable";
  if (!alike.empty()) {
    best = fmt::format("{}", fmt::join(alike, ","));
    why = alike.size() == 1 ? "it is the best usable InfiniBand or RoCE port"
                            : "they are the best usable InfiniBand or RoCE ports";
  } else if (on_efa) {
    best = ListEfaNics().size() > 1 ? "efa:all" : "efa";
    why = "this machine has EFA, and no usable InfiniBand or RoCE port";
  }
  told.choice = fmt::format("auto uses {}: {}", best, why);
  told.warnings.clear();
  for (const TriedPort& port : ports) {
    const DeviceInfo& info = port.info;
    if (info.usable || (port.is_efa && on_efa)) continue;
    told.warnings.push_back(fmt::format(
        "auto uses {}, and passes over the RDMA NIC {}: {}. Mend that and check with `fenceline "
        "devices`, or name the device that you want",
        best, Printable(info.name.substr(info.name.find(':') + 1)),
        port.is_efa && !efa.ok() ? efa.message() : info.reason));
  }
  return best;
}

// What stands in place of "all", for each NIC or port that the family can use.
std::vector<std::string> EveryNic(std::string_view family) {
  if (family == "efa") return ListEfaNics();
  std::vector<std::string> nics;
  const Result<std::vector<TriedPort>> ports = TryVerbsPorts();
  for (const TriedPort& port : ports.ok() ? *ports : std::vector<TriedPort>()) {
    std::string nic = port.info.name.substr(port.info.name.find(':') + 1);
    if (port.info.usable &&
        (family != "dc" || OpenDcDevice(VerbsSettings::Parse(nic, true).value()).ok())) {
      nics.push_back(std::move(nic));
    }
  }
  return nics;
}

// With no NIC to be had it leaves the family, whose opening then says why.
Status AddEach(const RailName& rail, DeviceName& name) {
  std::vector<std::string_view> words = Split(rail.detail, ':');
  const auto is_all = [](std::string_view word) { return Lowercase(Trim(word)) == "all"; };
  const bool has_nics = rail.family == "verbs" || rail.family == "dc" || rail.family == "efa";
  if (!has_nics || std::erase_if(words, is_all) == 0) {
    name.rails.push_back(rail);
    return {};
  }
  if (rail.family != "efa" && VerbsSettings::Parse(rail.detail, rail.family == "dc")->port) {
    return Failure(Code::kInvalidArgument, "{}: 'all' takes every port; leave port= out",
                   rail.family);
  }
  const std::string settings = fmt::format("{}", fmt::join(words, ":"));
  const std::vector<std::string> nics = EveryNic(rail.family);
  if (nics.empty()) name.rails.push_back({rail.family, settings});
  for (const std::string& nic : nics) {
    name.rails.push_back(
        {rail.family, settings.empty() ? nic : fmt::format("{}:{}", nic, settings)});
  }
  return {};
}

Result<RailName> ParseRailName(std::string_view text) {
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
  if (name.family == "auto" && !name.detail.empty()) {
    return Failure(Code::kInvalidArgument,
                   "'{}' is not a device; write 'auto', or give the settings to 'verbs:all' or "
                   "'efa:all'",
                   Printable(text, 64));
  }
  const bool plain = name.family.starts_with("tcp");
  if (plain ? !name.detail.empty() : name.family == "fabric" && name.detail.empty()) {
    return Failure(Code::kInvalidArgument, "'{}' is not a device; write '{}'", Printable(text, 64),
                   plain ? name.family : "fabric:PROVIDER");
  }
  Status status;
  if (name.family == "verbs" || name.family == "dc") {
    status = VerbsSettings::Parse(name.detail, name.family == "dc").status();
  }
  if (name.family == "efa") status = CheckEfaSettings(name.detail);
  if (status.ok()) return name;
  return Failure(status.code(), "{}: {}", name.family, status.message());
}

Status CheckRailCount(size_t count) {
  if (count <= kMaxRails) return {};
  return Failure(Code::kInvalidArgument, "{} rails are named; give at most {}", count, kMaxRails);
}

Status AddRails(std::string_view text, DeviceName& name) {
  const std::vector<std::string_view> words = Split(text, ',');
  if (Status status = CheckRailCount(words.size()); !status.ok()) return status;
  for (const std::string_view word : words) {
    Result<RailName> rail = ParseRailName(Trim(word));
    if (!rail.ok() && !name.rails.empty() && name.rails.back().detail.starts_with(kShmFolder)) {
      return Failure(
          Code::kInvalidArgument,
          "a comma starts another rail, and '{}' is none; give a folder that has a comma "
          "in FENCELINE_SHM_DIR",
          Printable(word, 64));
    }
    if (!rail.ok()) return rail.status();
    Status status =
        rail->family == "auto" ? AddRails(BestDevice(name), name) : AddEach(*rail, name);
    if (!status.ok()) return status;
    if ((name.simulated() || rail->family == "sim") && name.rails.front() != *rail) {
      return {Code::kInvalidArgument,
              "a simulated rail goes only with its like; write it as 'sim,sim'"};
    }
  }
  return CheckRailCount(name.rails.size());
}

Result<DeviceName> ParseRails(std::string_view text) {
  DeviceName name;
  if (Status status = AddRails(text, name); !status.ok()) return status;
  return name;
}

}  // namespace

std::string Environment(const char* name) {
  const char* value = secure_getenv(name);
  return std::string(Trim(value != nullptr ? value : ""));
}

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

}  // namespace fenceline::internal
