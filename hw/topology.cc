#include "hw/topology.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

Attachment AttachmentAt(const std::string& folder) {
  const Result<std::string> text = ReadFile(folder + "/numa_node", 64);
  const Result<uint64_t> node = text.ok() ? ParseCount(Trim(*text)) : text.status();
  std::error_code unknown;
  return {.numa_node = node.ok() ? static_cast<int>(*node) : -1,
          .pci_path = std::filesystem::canonical(folder, unknown)};
}

// The levels from the host bridge on, which is named as in "pci0000:00".
size_t SharedBridges(const std::filesystem::path& one, const std::filesystem::path& other) {
  const auto end = std::mismatch(one.begin(), one.end(), other.begin(), other.end()).first;
  const auto is_host_bridge = [](const auto& level) { return level.native().starts_with("pci"); };
  return std::distance(std::find_if(one.begin(), end, is_host_bridge), end);
}

}  // namespace

std::string SysfsRoot() {
  const char* root = secure_getenv("SYSFS_PATH");
  return root != nullptr && *root != '\0' ? root : "/sys";
}

Attachment AttachmentOfNic(const std::string& name) {
  return AttachmentAt(SysfsRoot() + "/class/infiniband/" + name + "/device");
}

Attachment AttachmentOfPciDevice(const std::string& address) {
  return AttachmentAt(SysfsRoot() + "/bus/pci/devices/" + Lowercase(address));
}

RailSet NearestRails(const Limits& limits, const Attachment& device) {
  // A virtual machine may show one flat bus for all of its nodes.
  const RailSet on_node = limits.RailsOnNode(device.numa_node);
  RailSet nearest = on_node;
  size_t most = 0;
  for (size_t rail = 0; rail < limits.rails(); ++rail) {
    const size_t shared = SharedBridges(limits.rail_attachments[rail].pci_path, device.pci_path);
    if (shared == 0 || shared < most || (on_node != 0 && (on_node >> rail & 1) == 0)) continue;
    if (std::exchange(most, shared) < shared) nearest = 0;
    nearest |= RailSet{1} << rail;
  }
  return nearest;
}

}  // namespace fenceline::internal
