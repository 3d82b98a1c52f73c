// The files that a machine with these NICs would have in /sys and /dev. `fenceline exec` writes
// them below a root of their own, and the stand-ins for libc lead programs there.
#pragma once

#include <sys/stat.h>

#include <array>
#include <filesystem>
#include <map>

#include "soft/nic/setup/gid_table.h"
#include "soft/nic/setup/settings.h"

namespace fenceline::nic {

inline constexpr const char* kRootVariable = "FENCELINE_NIC_FILES";

// What lies in these is ours. No machine has that PCI domain.
inline constexpr auto kVirtualFolders = std::to_array<std::string_view>(
    {"/dev/infiniband", "/sys/class/infiniband", "/sys/class/infiniband_verbs",
     "/sys/class/infiniband_mad", "/sys/class/misc/rdma_cm", "/sys/devices/pcife1c:00"});

// A user cannot make a character device. A file of this mode stands for one, and its size is the
// device's number. A socket of this mode is an open /dev/infiniband/rdma_cm.
inline constexpr mode_t kDeviceMark = S_ISVTX | 0666;
inline constexpr unsigned kVerbsMajor = 231;
inline constexpr unsigned kMiscMajor = 10;
inline constexpr unsigned kManagerMinor = 121;
inline constexpr unsigned kManagerAbi = 4;

// A folder that only this user can enter, made if it is missing.
Result<std::filesystem::path> PrivateFolder();

// The lines of the files in ports/1, by name.
std::map<std::string, std::string> PortFiles(const Profile& profile, int nic, const GidTable& gids,
                                             bool is_down);

// Returns the root. Its name depends only on what is in it, so all runs share one and none has to
// remove it.
Result<std::filesystem::path> MakeFiles(const Settings& settings);

}  // namespace fenceline::nic
