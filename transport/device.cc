#include "transport/device.h"

namespace fenceline::internal {

RailSet Limits::RailsOnNode(int numa_node) const {
  RailSet found = 0;
  for (size_t rail = 0; rail < rails() && numa_node >= 0; ++rail) {
    if (rail_attachments[rail].numa_node == numa_node) found |= RailSet{1} << rail;
  }
  return found;
}

std::string_view ToString(WorkError error) {
  switch (error) {
    case WorkError::kNone: return "success";
    case WorkError::kFlushed: return "flushed";
    case WorkError::kRetryExceeded: return "retry-exceeded";
    case WorkError::kReceiverNotReady: return "receiver-not-ready";
    case WorkError::kRemoteAccess: return "remote-access";
    case WorkError::kLocalProtection: return "local-protection";
    case WorkError::kLength: return "length";
    case WorkError::kUnreachable: return "unreachable";
    case WorkError::kOther: return "other";
  }
  return "unknown";
}

}  // namespace fenceline::internal
