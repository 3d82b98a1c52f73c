#include "soft/nic/setup/sysfs.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "transport/base/errors.h"
#include "transport/base/files.h"

namespace fenceline::nic {
namespace {

namespace fs = std::filesystem;

// Each PCI switch also has a place for a GPU, from this bus on.
constexpr int kNicsPerSwitch = 2;
constexpr int kFirstGpuBus = 0x4a;

void PutFile(const fs::path& path, const std::string& line) {
  fs::create_directories(path.parent_path());
  if (const Status status = internal::WriteFile(path, line + "\n"); !status.ok()) {
    throw Error(status);
  }
}

// Returns its folder, below `root`.
fs::path AddPciDevice(const fs::path& root, int its_switch, int bus) {
  const std::string address = fmt::format("0000:{:02x}:00.0", bus);
  fs::path folder = fmt::format("devices/pci0000:00/0000:00:{:02x}.0/{}", its_switch, address);
  PutFile(root / folder / "numa_node", "-1");
  fs::create_directories(root / "bus/pci/devices");
  fs::create_directory_symlink("../../.." / folder, root / "bus/pci/devices" / address);
  return folder;
}

void FillSysfs(const fs::path& root, const Settings& settings) {
  const Profile& profile = settings.profile;
  const fs::path driver = fs::path("bus/pci/drivers") / profile.driver;
  fs::create_directories(root / driver);
  PutFile(root / "class/infiniband_verbs/abi_version", "6");
  for (int nic = 0; nic < settings.nics; ++nic) {
    const fs::path pci = AddPciDevice(root, nic / kNicsPerSwitch, 0x80 + nic);
    if (nic % kNicsPerSwitch == 0) {
      AddPciDevice(root, nic / kNicsPerSwitch, kFirstGpuBus + nic / kNicsPerSwitch);
    }
    PutFile(root / pci / "vendor", fmt::format("{:#06x}", profile.vendor_id & 0xffff));
    PutFile(root / pci / "device", fmt::format("{:#06x}", profile.part_id));
    fs::create_directory_symlink("../../../.." / driver, root / pci / "driver");
    const fs::path folder = root / "class/infiniband" / profile.NicName(nic);
    PutFile(folder / "board_id", "fenceline-virtual");
    fs::create_directory_symlink("../../.." / pci, folder / "device");
    PutFile(root / fmt::format("class/infiniband_verbs/uverbs{}/ibdev", nic), profile.NicName(nic));
  }
}

}  // namespace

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

Result<fs::path> MakeSysfs(const Settings& settings) {
  Result<fs::path> folder = PrivateFolder();
  if (!folder.ok()) return folder;
  const fs::path root = *folder / fmt::format("sysfs2-{}-{:x}-{}", settings.profile.name,
                                              settings.profile.part_id, settings.nics);
  std::error_code error;
  if (fs::exists(root / "class/infiniband_verbs/abi_version", error)) return root;
  // A cleaner of old files may have left the folders.
  if (fs::exists(root, error) && !fs::exists(root / "class/infiniband_verbs/abi_version", error)) {
    fs::remove_all(root, error);
  }
  // Others may be doing the same, so it appears whole or not at all.
  std::string draft = *folder / "draft-XXXXXX";
  if (mkdtemp(draft.data()) == nullptr)
    return internal::SystemFailure("cannot make " + draft, errno);
  Status status;
  try {
    FillSysfs(draft, settings);
    fs::rename(draft, root, error);
  } catch (const std::exception& problem) {
    status = {Code::kUnavailable, problem.what()};
  }
  fs::remove_all(draft, error);
  if (!status.ok()) return status;
  return root;
}

}  // namespace fenceline::nic
