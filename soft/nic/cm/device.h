// /dev/infiniband/rdma_cm, as the real librdmacm uses it. A command is one write, and its answer
// goes to a pointer within it.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <span>

namespace fenceline::nic {

// As open() and write() return.
int OpenConnectionManager(int flags);
ssize_t CommandConnectionManager(int file, std::span<const std::byte> command);

// For every write of a process. It makes a system call only for what looks like a command.
bool IsForConnectionManager(int file, std::span<const std::byte> bytes);

}  // namespace fenceline::nic
