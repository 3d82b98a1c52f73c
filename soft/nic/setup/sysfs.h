#pragma once

#include <filesystem>

#include "soft/nic/setup/settings.h"

namespace fenceline::nic {

// A folder that only this user can enter, made if it is missing.
Result<std::filesystem::path> PrivateFolder();

// What programs read about their NICs below SYSFS_PATH. The tree depends only on the profile and
// the count, so all runs share one and none has to remove it.
Result<std::filesystem::path> MakeSysfs(const Settings& settings);

}  // namespace fenceline::nic
