#pragma once

#include <memory>

#include "hw/adapter.h"
#include "hw/fabric/domain.h"

namespace fenceline::internal {

// One domain of a device, on one local address, in one of the two endpoint models.
class Port {
 public:
  virtual ~Port() = default;

  // Null if the port takes no more links, or none to that LinkOptions::peer.
  virtual std::shared_ptr<Endpoint> EndpointForNewLink(uint64_t peer) = 0;
  // It has closed, holds no keys, and needs no more polling.
  virtual bool finished() const = 0;
  // It has links that are not about to leave.
  virtual bool is_in_use() const = 0;
  // Once it has finished: what is slow to destroy, and may be destroyed on any thread.
  virtual std::shared_ptr<void> TakeRemains() { return nullptr; }
  // On a soft provider, whose ports each have a domain.
  virtual void ForgetRegion(RegionId region) = 0;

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
