#pragma once

#include <memory>

#include "transport/device.h"

namespace fenceline::internal {

// Makes any device take GPU memory, under the same contract. Where its NIC can reach the memory it
// is given it, and the GPU is flushed before anything says that bytes are there. Elsewhere the
// bytes are staged through pinned buffers, and a fence waits for the copies that are queued.
//
// Both ends of a link need it, also one that has no GPU. It does nothing until it meets such
// memory, here or at a peer. A send, or a write with immediate data, cannot be staged.
std::unique_ptr<Device> WithGpuMemory(std::unique_ptr<Device> device);

}  // namespace fenceline::internal
