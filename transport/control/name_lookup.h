#pragma once

#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/base/clock.h"
#include "transport/control/address.h"

namespace fenceline::internal {

// Finds a host's addresses without blocking. It may be destroyed at any time.
class NameLookup {
 public:
  // If it needs a resolver, it writes to the eventfd `bell` when that has answered.
  NameLookup(const HostPort& address, std::shared_ptr<const Descriptor> bell);

  // One that has its answer already.
  explicit NameLookup(std::vector<SocketAddress> known);

  // Until it has returned something.
  std::optional<Addresses> Take();

 private:
  std::future<Addresses> result_;
};

// A server that is restarting is dialled many times a second. The resolver need not be asked so
// often.
class RecentNames {
 public:
  // Null unless that address was looked up a moment ago.
  const std::vector<SocketAddress>* Find(const std::string& address, TimePoint now) const;
  void Note(const std::string& address, std::vector<SocketAddress> found, TimePoint now);

 private:
  struct Entry {
    std::vector<SocketAddress> found;
    TimePoint until;
  };
  std::map<std::string, Entry> entries_;
  TimePoint next_clean_up_;
};

}  // namespace fenceline::internal
