#pragma once

#include <memory>

#include "fault/checker.h"
#include "fault/injector.h"
#include "transport/runtime/loop.h"

namespace fenceline::internal {

// Both live as long as the engine is open, and are guarded by its lock.
struct Decorators {
  std::shared_ptr<Injector> injector;
  Checker* checker = nullptr;
};

// Makes the stack transport, contract checker, fault decorator, device, and puts the lossy sibling
// on the control plane. The plan's times count from now.
Decorators Decorate(Parts& parts, const Plan& plan, Checker::Report report);

}  // namespace fenceline::internal
