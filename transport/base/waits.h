#pragma once

#include <poll.h>

#include <vector>

namespace fenceline::internal {

// The descriptors that end a sleep.
using Waits = std::vector<pollfd>;

inline pollfd Readable(int fd) { return {.fd = fd, .events = POLLIN, .revents = 0}; }

}  // namespace fenceline::internal
