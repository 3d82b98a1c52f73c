#include "transport/control/name_lookup.h"

#include <sys/eventfd.h>

#include <system_error>
#include <thread>
#include <utility>

#include "transport/base/errors.h"
#include "transport/base/signals.h"

namespace fenceline::internal {

// getaddrinfo cannot be cancelled, so nothing ever waits for its thread.
NameLookup::NameLookup(const HostPort& address, std::shared_ptr<const Descriptor> bell) {
  const auto promise = std::make_shared<std::promise<Addresses>>();
  result_ = promise->get_future();
  if (Addresses numeric = Resolve(address, Lookup::kNumericOnly); numeric.ok()) {
    promise->set_value(std::move(numeric));
    return;
  }
  try {
    const SignalsBlocked blocked;
    std::thread([address, promise, bell = std::move(bell)] {
      promise->set_value(Resolve(address, Lookup::kMayBlock));
      eventfd_write(bell->get(), 1);
    }).detach();
  } catch (const std::system_error& error) {
    promise->set_value(SystemFailure("cannot start a name look-up", error.code().value()));
  }
}

NameLookup::NameLookup(std::vector<SocketAddress> known) {
  std::promise<Addresses> promise;
  promise.set_value(std::move(known));
  result_ = promise.get_future();
}

std::optional<Addresses> NameLookup::Take() {
  if (result_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return std::nullopt;
  return result_.get();
}

const std::vector<SocketAddress>* RecentNames::Find(const std::string& address,
                                                    TimePoint now) const {
  const auto entry = entries_.find(address);
  return entry != entries_.end() && now < entry->second.until ? &entry->second.found : nullptr;
}

void RecentNames::Note(const std::string& address, std::vector<SocketAddress> found,
                       TimePoint now) {
  constexpr Duration kLifetime = std::chrono::milliseconds(200);
  if (now >= next_clean_up_) {
    std::erase_if(entries_, [&](const auto& entry) { return now >= entry.second.until; });
    next_clean_up_ = now + kLifetime;
  }
  entries_[address] = {.found = std::move(found), .until = now + kLifetime};
}

}  // namespace fenceline::internal
