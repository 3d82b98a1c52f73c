// Writes and reads that the requester carries out itself, where the kernel lets it into the peer's
// memory. They need no processor at the target, which may even be stopped.
//
// The owner must be able to fence a requester that is stopped between its check and its copy. So
// the range that the system call reads lies in the channel. The owner withdraws the key, empties
// that range, and waits only while the requester's thread may be inside the call. A stopped thread
// is not, and finds nothing to copy when it goes on.
#pragma once

#include <sys/uio.h>

#include <span>

#include "soft/nic/fabric.h"

namespace fenceline::nic {

enum class Copied : uint8_t {
  kAll,
  kNotNow,    // The peer was withdrawing something. Try again.
  kNotAtAll,  // Send it as a packet, so that the responder says why.
  kUnmapped,  // One side has unmapped memory that is still registered.
};

// `packet` describes the fragment, of any length, and `local` has as many bytes. `host` is set
// to where the message starts in the peer's memory.
Copied CopyDirectly(const Fabric& fabric, Wire& wire, const PairRecord& record,
                    const Packet& packet, std::span<const iovec> local, uint64_t& host);
// For a flawed NIC: the same with a `host` from before, and with no check.
bool CopyUnchecked(const Wire& wire, const Packet& packet, std::span<const iovec> local,
                   uint64_t host);

// After a change to the tables: returns when no peer copies on the strength of what they said
// before about this queue pair or this key.
void FenceCopies(Fabric& fabric, uint32_t pair, uint32_t key);

}  // namespace fenceline::nic
