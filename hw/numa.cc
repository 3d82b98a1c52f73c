#include "hw/numa.h"

#include <cstdlib>

#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::internal {

std::string SysfsRoot() {
  const char* root = secure_getenv("SYSFS_PATH");
  return root != nullptr && *root != '\0' ? root : "/sys";
}

int NumaNodeOfNic(const std::string& name) {
  const Result<std::string> text =
      ReadFile(SysfsRoot() + "/class/infiniband/" + name + "/device/numa_node", 64);
  const Result<uint64_t> node = text.ok() ? ParseCount(Trim(*text)) : text.status();
  return node.ok() ? static_cast<int>(*node) : -1;
}

}  // namespace fenceline::internal
