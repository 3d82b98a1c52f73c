// Where NICs and GPUs are attached, as sysfs tells it.
#pragma once

#include <string>

#include "transport/device.h"

namespace fenceline::internal {

// "/sys", or SYSFS_PATH as libibverbs has it.
std::string SysfsRoot();

// Of an RDMA device. Nothing is known of a virtual one.
Attachment AttachmentOfNic(const std::string& name);
// `address` is as in "0000:3B:00.0", in either case.
Attachment AttachmentOfPciDevice(const std::string& address);

// The rails that share the most PCI bridges with `device`, of those on its NUMA node if there are
// any. Empty if none shares a bridge or the node.
RailSet NearestRails(const Limits& limits, const Attachment& device);

}  // namespace fenceline::internal
