// The program's own mistakes. Unlike the NIC's other reasons, they are said by default.
#pragma once

#include <string_view>

#include "soft/nic/log.h"
#include "soft/nic/setup/bugs.h"

namespace fenceline::nic {

// False if the user or the program has asked to ignore it.
bool LooksFor(Bug bug);
// Lines that differ only in their numbers are said once in a process. Bug::kNone, and a bug that is
// ignored, are only explained.
void ReportLine(Bug bug, std::string_view line);

template <typename... Args>
void Report(Bug bug, fmt::format_string<Args...> format, Args&&... args) {
  if (LooksFor(bug) || Explains())
    ReportLine(bug, StackText(format, std::forward<Args>(args)...).view());
}

template <typename... Args>
Refused Refuse(Bug bug, int error, fmt::format_string<Args...> format, Args&&... args) {
  Report(bug, format, std::forward<Args>(args)...);
  return {error};
}

}  // namespace fenceline::nic
