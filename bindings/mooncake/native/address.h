// Mooncake's host names and session ids, as Fenceline's addresses.
#pragma once

#include <fenceline/engine.h>

#include <string>
#include <string_view>

#include "bindings/mooncake/native/settings.h"

namespace fenceline::mooncake {

// Listens on that host alone, and returns the port. That is the one in `local_hostname`, or else a
// random free one of the settings' range, so that a restarted process seldom gets its old one.
int ListenAs(Engine& engine, std::string_view local_hostname, const Settings& settings);

// Callers join host and port with a colon, and not all put IPv6 in brackets.
std::string PeerAddress(std::string_view session_id);

}  // namespace fenceline::mooncake
