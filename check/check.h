// Tests, between two processes, what only hardware can settle. docs/check.md lists the checks.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "check/finding.h"
#include "open.h"

namespace fenceline::check {

enum class Role : bool { kListener, kConnector };

// Its text is fit for a terminal.
struct Row {
  std::string_view check;
  size_t rail = 0;
  std::optional<Role> target;  // The end that grants the memory, if the direction matters.
  Finding finding;
};

struct Options {
  Role role = Role::kListener;
  internal::DeviceName device;
  EngineOptions trust;  // Only `secret` and `allow_unauthenticated` count.
  Duration wait = {};   // For the other end to come.

  // All are needed, and are called on Run()'s thread.
  std::function<std::string()> address;  // The listener's. It is asked once all else is sound.
  std::function<void(const std::string& address)> on_listening;
  std::function<void(const std::string& note)> on_note;
  std::function<void(std::string_view check)> on_check;  // Empty after the last.
  // As each check ends. Both ends get the same.
  std::function<void(const std::vector<Row>& rows)> on_rows;
  // A call into a driver does not return, so nothing can be freed. It must end the process.
  std::function<void(const Status& reason)> on_stuck;
};

// Meets the other end and runs every check with it. It throws Error if no rail opens, or if the
// other end does not come, differs or is lost.
void Run(const Options& options);

}  // namespace fenceline::check
