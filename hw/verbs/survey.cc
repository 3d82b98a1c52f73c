#include "hw/verbs/survey.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>

#include "hw/topology.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr uint32_t kAmazon = 0x1d0f;
constexpr uint32_t kMellanox = 0x02c9;

std::string_view StateName(ibv_port_state state) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"unknown", "down", "initializing", "armed", "active"});
  return state <= IBV_PORT_ACTIVE ? kNames[state] : "deferring";
}

bool IsEthernet(const ibv_port_attr& port) { return port.link_layer == IBV_LINK_LAYER_ETHERNET; }

double GigabitsPerSecond(const ibv_port_attr& port) {
  static const std::map<int, double> speeds{{1, 2.5}, {2, 5},   {4, 10},  {8, 10},
                                            {16, 14}, {32, 25}, {64, 50}, {128, 100}};
  static const std::map<int, int> widths{{1, 1}, {2, 4}, {4, 8}, {8, 12}, {16, 2}};
  const auto speed = speeds.find(port.active_speed);
  const auto width = widths.find(port.active_width);
  return speed == speeds.end() || width == widths.end() ? 0 : speed->second * width->second;
}

Result<std::vector<Gid>> ReadGids(ibv_context& context, uint8_t port) {
  // The table is that of all ports, and the call fails if it is given too little room.
  std::vector<ibv_gid_entry> entries;
  ssize_t count = -EINVAL;
  for (size_t room = 64; count == -EINVAL && room <= 16384; room *= 4) {
    entries.resize(room);
    count = Ibv().query_gid_table(&context, entries.data(), room, 0, sizeof(ibv_gid_entry));
  }
  if (count < 0) return SystemFailure("cannot read the GID table", static_cast<int>(-count));
  std::vector<Gid> table;
  for (const ibv_gid_entry& entry : std::span(entries).first(count)) {
    if (entry.port_num != port) continue;
    table.push_back({.index = entry.gid_index, .type = static_cast<GidType>(entry.gid_type)});
    std::memcpy(table.back().bytes.data(), entry.gid.raw, sizeof entry.gid.raw);
  }
  return table;
}

// The kernel's NICs, each with the name of its device node. libibverbs passes over a NIC whose node
// or provider is missing, and says nothing.
std::map<std::string, std::string> NicsInSysfs() {
  std::map<std::string, std::string> nics;
  std::error_code error;
  using Folder = std::filesystem::directory_iterator;
  for (const auto& entry : Folder(SysfsRoot() + "/class/infiniband", error)) {
    nics.try_emplace(entry.path().filename());
  }
  for (const auto& entry : Folder(SysfsRoot() + "/class/infiniband_verbs", error)) {
    const Result<std::string> nic = ReadFile(entry.path() / "ibdev", 256);
    if (nic.ok()) nics[std::string(Trim(*nic))] = entry.path().filename();
  }
  return nics;
}

Status WhyNotOpened(const std::string& nic) {
  const std::map<std::string, std::string> nics = NicsInSysfs();
  const auto found = nics.find(nic);
  if (found == nics.end()) {
    return Failure(Code::kUnsupported, "there is no NIC '{}'; `fenceline devices` lists them",
                   Printable(nic, 64));
  }
  if (found->second.empty()) {
    return {Code::kUnsupported, "it has no device node; load the module with `modprobe ib_uverbs`"};
  }
  const std::string node = "/dev/infiniband/" + found->second;
  if (access(node.c_str(), R_OK | W_OK) == 0) {
    return {Code::kUnsupported,
            "libibverbs has no provider for it; install one (Debian: ibverbs-providers)"};
  }
  return Failure(Code::kUnsupported,
                 errno == ENOENT ? fmt::runtime("its device node {0} is missing; in a container, "
                                                "pass it in, as with `docker run --device {0}`")
                                 : fmt::runtime("this user may not open {0}; `chmod a+rw {0}`"),
                 node);
}

std::vector<ibv_device*> Listed(const Owned<ibv_device*>& list) {
  std::vector<ibv_device*> devices;
  for (ibv_device** at = list.get(); at != nullptr && *at != nullptr; ++at) devices.push_back(*at);
  return devices;
}

void SurveyNic(const std::string& nic, const VerbsSettings& settings,
               std::vector<SurveyedPort>& ports) {
  SurveyedPort found{.nic = nic, .attachment = AttachmentOfNic(nic)};
  const Result<Owned<ibv_context>> context = OpenNic(nic);
  ibv_device_attr device{};
  Status problem = context.status();
  if (const int error = problem.ok() ? Ibv().query_device(context->get(), &device) : 0) {
    problem = SystemFailure("cannot query it", error);
  } else if (problem.ok() && settings.port > device.phys_port_cnt) {
    problem = Failure(Code::kUnsupported, "it has no port {}; give 1 to {}", *settings.port,
                      device.phys_port_cnt);
  }
  if (!problem.ok()) {
    found.state = problem;
    ports.push_back(found);
    return;
  }
  found.is_efa = device.vendor_id == kAmazon;
  found.has_shared_receives = device.max_srq > 0;
  found.is_mellanox = device.vendor_id == kMellanox;
  for (int port = settings.port.value_or(1); port <= settings.port.value_or(device.phys_port_cnt);
       ++port) {
    found.port = static_cast<uint8_t>(port);
    Ibv().query_port(context->get(), found.port, &found.attributes);
    found.state = QueryPort(**context, found.port, settings);
    // EFA has none, and iWARP connects only through librdmacm.
    if ((*context)->device->transport_type != IBV_TRANSPORT_IB) {
      found.state = Status(Code::kUnsupported,
                           "it lacks InfiniBand's reliable connections (RC); on EFA use the device "
                           "efa, and put an iWARP NIC in RoCE mode if it has one");
    }
    ports.push_back(found);
  }
}

}  // namespace

Result<PortState> QueryPort(ibv_context& context, uint8_t port, const VerbsSettings& settings,
                            GidKeeper* keeper) {
  PortState state;
  if (const int error = Ibv().query_port(&context, port, &state.attributes); error != 0) {
    return SystemFailure(fmt::format("cannot query port {}", port), error);
  }
  if (state.attributes.state != IBV_PORT_ACTIVE) {
    const char* remedy =
        IsEthernet(state.attributes) ? "check its cable, and bring its interface up with `ip link`"
        : state.attributes.state == IBV_PORT_DOWN ? "check its cable and its switch"
                                                  : "start a subnet manager, such as opensm";
    return Failure(Code::kUnavailable, "port {} is {}; {}", port, StateName(state.attributes.state),
                   remedy);
  }
  state.attributes.active_mtu = std::min(state.attributes.active_mtu,
                                         static_cast<ibv_mtu>(settings.mtu.value_or(IBV_MTU_4096)));
  const Result<std::vector<Gid>> table = ReadGids(context, port);
  if (!table.ok()) return table.status();
  const Result<GidChoice> chosen =
      keeper != nullptr ? keeper->Choose(*table, settings.gid_index, settings.gid_order())
                        : ChooseGid(*table, settings.gid_index, settings.gid_order());
  if (!chosen.ok()) return chosen.status();
  state.chosen = *chosen;
  state.gids = *table;
  state.offered =
      settings.gid_index ? std::vector{chosen->gid} : OneGidOfEachKind(*table, chosen->gid);
  return state;
}

Result<Owned<ibv_context>> OpenNic(const std::string& name) {
  if (!LoadLibibverbs().ok()) return LoadLibibverbs().status();
  const Owned<ibv_device*> list(Ibv().get_device_list(nullptr));
  for (ibv_device* device : Listed(list)) {
    if (device->name != name) continue;
    Owned<ibv_context> context = OpenContext(*device);
    if (context != nullptr) return context;
    if (errno != ENOENT && errno != EACCES) return SystemFailure("cannot open it", errno);
  }
  return WhyNotOpened(name);
}

std::string SurveyedPort::name(std::string_view family) const {
  return fmt::format("{}:{}{}", family, nic, port == 1 ? "" : fmt::format(":port={}", port));
}

Result<std::vector<SurveyedPort>> SurveyPorts(const VerbsSettings& settings) {
  const Result<Libibverbs>& library = LoadLibibverbs();
  std::map<std::string, std::string> nics{{settings.nic, ""}};
  if (settings.nic.empty()) {
    nics = NicsInSysfs();
    const Owned<ibv_device*> list(library.ok() ? library->get_device_list(nullptr) : nullptr);
    for (const ibv_device* device : Listed(list)) nics.try_emplace(device->name);
  }
  if (nics.empty()) {
    if (!library.ok()) return library.status();
    return Status(Code::kUnsupported,
                  "there is no RDMA NIC; load its driver, or get a virtual one with `fenceline "
                  "exec`, or soft-RoCE with `ci/with-rxe`");
  }
  std::vector<SurveyedPort> ports;
  for (const auto& entry : nics) SurveyNic(entry.first, settings, ports);
  // Equals keep the order of their names.
  std::multimap<std::tuple<bool, bool, double>, SurveyedPort, std::greater<>> ranked;
  for (SurveyedPort& port : ports) {
    const bool usable = port.state.ok();
    const bool routable =
        usable && !(IsEthernet(port.attributes) && port.state->chosen.gid.is_link_local());
    const double rate = usable ? GigabitsPerSecond(port.attributes) : 0;
    ranked.emplace(std::tuple(usable, routable, rate), std::move(port));
  }
  ports.clear();
  for (auto& entry : ranked) ports.push_back(std::move(entry.second));
  return ports;
}

DeviceInfo Describe(const SurveyedPort& port) {
  DeviceInfo info{.name = port.name(), .usable = port.state.ok(), .reason = {}};
  info.reason = info.usable ? "reliable connections" : port.state.status().message();
  const ibv_port_attr& attributes = port.attributes;
  if (attributes.state != IBV_PORT_NOP) {
    info.details = {{"state", std::string(StateName(attributes.state))},
                    {"link_layer", IsEthernet(attributes) ? "Ethernet" : "InfiniBand"},
                    {"rate", fmt::format("{:g} Gb/s", GigabitsPerSecond(attributes))},
                    {"mtu", std::to_string(128 << attributes.active_mtu)}};
  }
  const int node = port.attachment.numa_node;
  info.details.emplace_back("numa_node", node < 0 ? "none" : std::to_string(node));
  if (!info.usable) return info;
  info.details.emplace_back("receive_queue", port.has_shared_receives ? "shared" : "for each link");
  const GidChoice& chosen = port.state->chosen;
  if (!IsEthernet(attributes)) info.details.emplace_back("lid", std::to_string(attributes.lid));
  info.details.emplace_back("gid", chosen.gid.ToString());
  info.details.emplace_back("gid_index", std::to_string(chosen.gid.index));
  info.details.emplace_back("gid_reason", chosen.reason);
  return info;
}

}  // namespace fenceline::internal
