#pragma once

#include <string>

namespace fenceline::internal {

// "/sys", or SYSFS_PATH as libibverbs has it.
std::string SysfsRoot();

// Of an RDMA device. A virtual one has none, which is -1.
int NumaNodeOfNic(const std::string& name);

}  // namespace fenceline::internal
