#pragma once

#include <algorithm>
#include <iterator>
#include <memory>
#include <vector>

#include "hw/adapter.h"
#include "hw/fabric/domain.h"

namespace fenceline::internal {

struct RegionRemains {
  void Take(Domain& domain, RegionId region) {
    std::ranges::move(domain.Take(region), std::back_inserter(local_keys));
  }

  std::vector<std::unique_ptr<Key>> pool_keys;
  Domain::LocalKeys local_keys;
};

// One domain of a device, on one local address, in one of the two endpoint models.
class Port {
 public:
  virtual ~Port() = default;

  // Null if the port takes no more links.
  virtual std::shared_ptr<Endpoint> EndpointForNewLink() = 0;
  // It has closed, holds no keys, and needs no more polling.
  virtual bool finished() const = 0;
  // It has links that are not about to leave.
  virtual bool is_in_use() const = 0;
  // Once it has finished: what is slow to destroy, and may be destroyed on any thread.
  virtual std::shared_ptr<void> TakeRemains() { return nullptr; }
  // Hands over what the port holds of the region, which is slow to destroy on a NIC.
  virtual void ForgetRegion(RegionId region, RegionRemains& remains) = 0;
  // A job has taken keys to the region, which ForgetRegion() therefore cannot hand over.
  virtual bool IsWithdrawingKeysTo(RegionId /*region*/) const { return false; }

  virtual void Reap(TimePoint now, bool sweep, bool drain) = 0;
  virtual Duration Arm(TimePoint now, Waits& descriptors) = 0;
};

// These two only keep `adapter` for later, so a job may call them.

// An endpoint for each link; one event queue, listener and receive context for all.
Result<std::shared_ptr<Port>> OpenConnectedPort(Adapter& adapter, std::shared_ptr<Domain> domain,
                                                const FabricProfile& profile);

// One endpoint and an address vector.
Result<std::shared_ptr<Port>> OpenSharedPort(Adapter& adapter, std::shared_ptr<Domain> domain,
                                             const FabricProfile& profile);

}  // namespace fenceline::internal
