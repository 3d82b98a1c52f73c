#pragma once

#include <memory>

#include "chaos/workload.h"

namespace fenceline::internal {

// Nodes 1 to `shards` serve, and any node may call. It checks that each call is answered once, by
// its deadline and truthfully, runs at most once and only under current identities, and carries the
// right bytes; and that no buffer changes, or is read, once it is back.
std::unique_ptr<Workload> MakeRpcWorkload(Harness& harness, const Line& setup);

}  // namespace fenceline::internal
