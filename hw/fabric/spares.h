// A provider opens a link's descriptors late, where it can report no failure: it spins on a
// connection that it cannot accept, or crashes on a peer that it cannot map. So a port takes them
// when the link opens, and gives them up when the provider finds no other.
#pragma once

#include <fenceline/status.h>

#include <cstddef>
#include <map>
#include <utility>

#include "transport/base/descriptor.h"
#include "transport/device.h"

namespace fenceline::internal {

class Spares {
 public:
  Status Reserve(LinkId link, size_t count);
  void Release(LinkId link) { of_links_.erase(link); }
  template <typename Predicate>
  void ReleaseIf(Predicate is_served) {
    std::erase_if(of_links_, [&](const auto& entry) { return is_served(entry.first); });
  }

  // These close one, if there is one. The last resort is for a descriptor that is soon closed.
  bool GiveUpALinks();
  bool GiveUpLastResort() { return static_cast<bool>(std::exchange(last_resort_, {})); }
  void RestoreLastResort();

  // A connection waits that could be neither accepted nor turned away, so a sleep on the provider's
  // descriptors would end at once.
  bool is_stuck = false;

 private:
  std::multimap<LinkId, Descriptor> of_links_;
  Descriptor last_resort_;
};

}  // namespace fenceline::internal
