// The kinds of mistake that the NIC finds in programs. docs/nic.md has the table.
#pragma once

#include <fenceline/status.h>

#include <cstdint>
#include <string_view>

namespace fenceline::nic {

enum class Bug : uint8_t {
  kNone,
  kBufferReuse,
  kFreedMemory,
  kLocalKey,
  kRemoteKey,
  kOverrun,
  kState,
  kRequest,
};

constexpr unsigned BitOf(Bug bug) { return 1U << static_cast<unsigned>(bug); }
std::string_view NameOf(Bug bug);
// A bit for each name. Commas or spaces separate them.
Result<unsigned> ParseBugs(std::string_view names);

}  // namespace fenceline::nic
