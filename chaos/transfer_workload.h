#pragma once

#include <memory>

#include "chaos/workload.h"

namespace fenceline::internal {

inline constexpr size_t kTransferPoolPages = 16;

// Each node has a pool of pages. For each batch the target lends some, and they go back to the pool
// as soon as they are said to be safe. It checks that each batch is answered once, by its deadline
// and truthfully; that a notification comes once and after all bytes; and that nothing touches the
// memory of either side after it was said to be quiet.
std::unique_ptr<Workload> MakeTransferWorkload(Harness& harness, const Line& setup);

}  // namespace fenceline::internal
