#include "soft/nic/setup/sysfs.h"

#include <fmt/format.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstdlib>
#include <span>

#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/random.h"

namespace fenceline::nic {
namespace {

namespace fs = std::filesystem;

// Each PCI switch also has a place for a GPU, from this bus on.
constexpr int kNicsPerSwitch = 2;
constexpr int kFirstGpuBus = 0x4a;
constexpr int kFirstNicBus = 0x80;
constexpr unsigned kFirstVerbsMinor = 192;

struct Entry {
  enum Type : uint8_t { kFile, kLink, kFolder, kDevice };

  Type type = kFile;
  std::string text = {};
  dev_t number = 0;
};

class Tree {
 public:
  void AddFiles(const fs::path& folder, const std::map<std::string, std::string>& lines) {
    for (const auto& [name, line] : lines) entries[folder / name] = {.text = line + "\n"};
  }
  void AddLink(const fs::path& from, const fs::path& to) {
    entries[from] = {Entry::kLink,
                     to.is_absolute() ? to : to.lexically_relative(from.parent_path())};
  }

  std::map<std::string, Entry> entries;
};

// As in fe80:0000:0000:0000.
std::string InGroups(std::span<const uint8_t> bytes) {
  std::string text;
  for (size_t i = 0; i < bytes.size(); i += 2) {
    text += fmt::format("{}{:02x}{:02x}", i == 0 ? "" : ":", bytes[i], bytes[i + 1]);
  }
  return text;
}

// The same as a list, and as a mask in words of 32.
std::map<std::string, std::string> AllProcessors() {
  const auto count = static_cast<int>(sysconf(_SC_NPROCESSORS_CONF));
  std::string mask = fmt::format("{:x}", (uint64_t{2} << (count - 1) % 32) - 1);
  for (int word = 0; word < (count - 1) / 32; ++word) mask += ",ffffffff";
  return {{"local_cpulist", fmt::format("0-{}", count - 1)}, {"local_cpus", mask}};
}

// Returns its folder.
fs::path AddPciDevice(Tree& tree, int its_switch, int bus, bool is_nic) {
  const std::string address = fmt::format("0000:{:02x}:00.0", bus);
  fs::path folder =
      fmt::format("{}/fe1c:00:{:02x}.0/{}", kVirtualFolders.back().substr(1), its_switch, address);
  // Programs look a NIC's address up among the machine's real devices, and MPICH crashes on any
  // that it does not find, unless that is all zeroes.
  if (is_nic) folder /= "0000:00:00.0";
  tree.AddFiles(folder, {{"numa_node", "-1"}});
  tree.AddFiles(folder, AllProcessors());
  tree.AddLink(folder / "subsystem", "sys/bus/pci");
  tree.AddLink("sys/bus/pci/devices/" + address, folder);
  return folder;
}

void AddNic(Tree& tree, const Profile& profile, int nic) {
  const fs::path pci = AddPciDevice(tree, nic / kNicsPerSwitch, kFirstNicBus + nic, true);
  const fs::path driver = fs::path("sys/bus/pci/drivers") / profile.driver;
  tree.entries[driver] = {Entry::kFolder};
  tree.AddLink(pci / "driver", driver);
  const uint32_t vendor = profile.family == Family::kMlx5 ? kMellanoxOnPci : profile.vendor_id;
  tree.AddFiles(pci, {{"vendor", fmt::format("{:#06x}", vendor & 0xffff)},
                      {"device", fmt::format("{:#06x}", profile.part_id)},
                      {"class", profile.is_infiniband ? "0x020700" : "0x020000"},
                      {"current_link_speed", "16.0 GT/s PCIe"},
                      {"current_link_width", "16"},
                      {"max_link_speed", "16.0 GT/s PCIe"},
                      {"max_link_width", "16"}});
  if (!profile.is_efa()) tree.AddLink(pci / "net/lo", "/sys/class/net/lo");

  const std::string name = profile.NicName(nic);
  const std::string guid = InGroups(std::bit_cast<std::array<uint8_t, 8>>(NicGuid(nic)));
  const fs::path folder = pci / "infiniband" / name;
  tree.AddFiles(folder, {{"board_id", "fenceline-virtual"},
                         {"fw_ver", std::string(kFirmwareVersion)},
                         {"hca_type", fmt::format("virtual {}", profile.name)},
                         {"hw_rev", "0x0"},
                         {"node_desc", "fenceline " + name},
                         {"node_guid", guid},
                         {"node_type", profile.is_efa() ? "7: unspecified" : "1: CA"},
                         {"sys_image_guid", guid}});
  tree.AddFiles(folder / "ports/1", PortFiles(profile, nic, GidTable(profile, nic), false));
  tree.AddLink(folder / "device", pci);
  tree.AddLink("sys/class/infiniband/" + name, folder);

  const std::string verbs_name = fmt::format("uverbs{}", nic);
  const fs::path verbs = pci / "infiniband_verbs" / verbs_name;
  tree.AddFiles(verbs, {{"abi_version", "1"},
                        {"dev", fmt::format("{}:{}", kVerbsMajor, kFirstVerbsMinor + nic)},
                        {"ibdev", name}});
  tree.AddLink(verbs / "device", pci);
  tree.AddLink("sys/class/infiniband_verbs/" + verbs_name, verbs);
  tree.entries["dev/infiniband/" + verbs_name] = {
      .type = Entry::kDevice, .number = makedev(kVerbsMajor, kFirstVerbsMinor + nic)};
}

Tree TreeFor(const Settings& settings) {
  Tree tree;
  tree.AddFiles("sys/class/infiniband_verbs", {{"abi_version", "6"}});
  tree.AddFiles("sys/class/misc/rdma_cm",
                {{"abi_version", std::to_string(kManagerAbi)},
                 {"dev", fmt::format("{}:{}", kMiscMajor, kManagerMinor)}});
  tree.entries["dev/infiniband/rdma_cm"] = {.type = Entry::kDevice,
                                            .number = makedev(kMiscMajor, kManagerMinor)};
  for (int nic = 0; nic < settings.nics; ++nic) {
    AddNic(tree, settings.profile, nic);
    AddPciDevice(tree, nic / kNicsPerSwitch, kFirstGpuBus + nic / kNicsPerSwitch, false);
  }
  return tree;
}

bool IsIntact(const fs::path& path, const Entry& entry) {
  if (entry.type != Entry::kFile) return fs::exists(fs::symlink_status(path));
  const Result<std::string> text = internal::ReadFile(path, entry.text.size());
  return text.ok() && *text == entry.text;
}

// Others may be doing the same, so it appears whole or not at all.
void Put(const fs::path& path, const Entry& entry, const fs::path& draft) {
  fs::create_directories(entry.type == Entry::kFolder ? path : path.parent_path());
  if (entry.type == Entry::kFolder) return;
  if (entry.type == Entry::kLink) {
    fs::create_symlink(entry.text, draft);
  } else {
    if (const Status status = internal::WriteFile(draft, entry.text); !status.ok()) {
      throw Error(status);
    }
    if (entry.type == Entry::kDevice) fs::resize_file(draft, entry.number);
    fs::permissions(draft,
                    static_cast<fs::perms>(entry.type == Entry::kDevice ? kDeviceMark : 0444));
  }
  fs::rename(draft, path);
}

}  // namespace

std::map<std::string, std::string> PortFiles(const Profile& profile, int nic, const GidTable& gids,
                                             bool is_down) {
  std::map<std::string, std::string> files{
      {"cap_mask", fmt::format("{:#010x}", profile.port_capabilities())},
      {"lid", fmt::format("{:#x}", profile.Lid(nic))},
      {"lid_mask_count", "0"},
      {"link_layer", profile.is_efa()        ? "Unknown"
                     : profile.is_ethernet() ? "Ethernet"
                                             : "InfiniBand"},
      {"phys_state", is_down ? "3: Disabled" : "5: LinkUp"},
      {"pkeys/0", "0xffff"},
      {"rate", "100 Gb/sec (4X EDR)"},
      {"sm_lid", fmt::format("{:#x}", profile.Lid(0))},
      {"sm_sl", "0"},
      {"state", is_down ? "1: DOWN" : "4: ACTIVE"}};
  for (size_t index = 0; index < gids.slots(); ++index) {
    const GidEntry* gid = gids.At(index);
    files[fmt::format("gids/{}", index)] = InGroups(gid != nullptr ? gid->bytes : GidBytes());
    if (gid == nullptr) continue;
    files[fmt::format("gid_attrs/types/{}", index)] =
        gid->type == GidEntry::kRoceV2 ? "RoCE v2" : "IB/RoCE v1";
    if (profile.is_ethernet()) files[fmt::format("gid_attrs/ndevs/{}", index)] = "lo";
  }
  return files;
}

Result<fs::path> PrivateFolder() {
  const char* chosen = secure_getenv("TMPDIR");
  Status problem;
  for (const char* parent : {chosen, "/tmp", "/dev/shm"}) {
    if (parent == nullptr || *parent != '/') continue;
    const fs::path folder = fs::path(parent) / fmt::format("fenceline-nic-{}", geteuid());
    struct stat found{};
    if ((mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) ||
        lstat(folder.c_str(), &found) != 0) {
      problem = internal::SystemFailure("cannot make " + folder.string(), errno);
    } else if (!S_ISDIR(found.st_mode) || found.st_uid != geteuid() || (found.st_mode & 077) != 0) {
      problem = {Code::kUnavailable, folder.string() + " is not this user's alone"};
    } else {
      return folder;
    }
  }
  return Status(problem.code(), problem.message() + "; set TMPDIR to a folder that you may write");
}

Result<fs::path> MakeFiles(const Settings& settings) {
  Result<fs::path> folder = PrivateFolder();
  if (!folder.ok()) return folder;
  const Tree tree = TreeFor(settings);
  std::string all;
  for (const auto& [path, entry] : tree.entries) all += path + entry.text;
  const fs::path draft = *folder / fmt::format("draft-{:x}", internal::SystemRandom());
  try {
    const fs::path root =
        fs::canonical(*folder) / fmt::format("files-{:x}", std::hash<std::string>()(all));
    // A cleaner of old files may have taken some, and a program may have written to one.
    for (const auto& [path, entry] : tree.entries) {
      if (!IsIntact(root / path, entry)) Put(root / path, entry, draft);
    }
    return root;
  } catch (const std::exception& problem) {
    unlink(draft.c_str());
    return internal::Failure(Code::kUnavailable, "{}; set TMPDIR to a folder that you may write",
                             problem.what());
  }
}

}  // namespace fenceline::nic
