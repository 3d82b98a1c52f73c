// How the two ends of an shm link find each other. The end that does not dial has a mailbox, a Unix
// datagram socket, until the dialler has sent it the link's descriptors. No process id is involved.
#pragma once

#include <fenceline/status.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "transport/base/descriptor.h"

namespace fenceline::internal {

// What the dialler sends.
struct Offer {
  std::string token;  // The acceptor's own. Anyone can reach a mailbox.
  Descriptor memory;
  // One end of a stream. A byte wakes its reader, and its end says that the peer has closed or
  // died.
  Descriptor bell;
};

// Where mailboxes are: in a folder, or else among the network namespace's abstract sockets.
class Rendezvous {
 public:
  // It removes the sockets that killed processes left in `folder`, which may be empty.
  static Result<Rendezvous> Open(const std::string& folder);

  bool has_folder() const { return !folder_.empty(); }
  Result<Descriptor> OpenMailbox(uint64_t name, std::string_view token) const;
  // Once its descriptor is closed.
  void RemoveMailbox(uint64_t name) const;
  // `in_folder` is the other end's has_folder().
  Status Send(uint64_t name, bool in_folder, const Offer& offer) const;
  // Nothing if the mailbox is empty. Descriptors that did not come, or found no room, are empty.
  static std::optional<Offer> Receive(const Descriptor& mailbox);

 private:
  // Anew for each use, as a folder may be removed and made again. Empty unless it is `wanted`.
  Result<Descriptor> OpenFolder(bool wanted) const;

  std::filesystem::path folder_;
};

}  // namespace fenceline::internal
