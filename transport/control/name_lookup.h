#pragma once

#include <future>
#include <memory>
#include <optional>

#include "transport/control/address.h"

namespace fenceline::internal {

// Finds a host's addresses without blocking. It may be destroyed at any time.
class NameLookup {
 public:
  // If it needs a resolver, it writes to the eventfd `bell` when that has answered.
  NameLookup(const HostPort& address, std::shared_ptr<const Descriptor> bell);

  // Until it has returned something.
  std::optional<Addresses> Take();

 private:
  std::future<Addresses> result_;
};

}  // namespace fenceline::internal
