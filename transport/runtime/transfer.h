// What token access needs of batch transfer, beyond its public classes.
#pragma once

#include <fenceline/transfer.h>

namespace fenceline::internal {

// As Agent::Lend(), with pages that count from the start of `part`.
Result<transfer::Exposure> LendPagesOf(transfer::Agent& agent, const Memory& memory,
                                       std::optional<Bytes> part, size_t page_bytes,
                                       std::span<const uint32_t> pages, transfer::Access access);

}  // namespace fenceline::internal
