// What turns one machine's outputs into calls of the user's code.
#pragma once

#include <fenceline/callback.h>

#include <utility>
#include <variant>

#include "transport/base/pool.h"
#include "transport/core/lease.h"
#include "transport/runtime/entry.h"

namespace fenceline::internal {

// A machine, and the driver that consumes its outputs. `Callbacks` are the user's, and are never
// destroyed under the lock, nor while one of them runs.
template <typename MachineType, typename Callbacks = std::monostate>
class Hosted : public Driver, public MachineType {
 public:
  template <typename... Args>
  explicit Hosted(Loop& loop, Args&&... args)
      : Driver(loop), MachineType(loop.core(), this, std::forward<Args>(args)...) {}

  // For its handle: ends its work, and waits until its memory is safe and its callbacks have run.
  void ShutDownAndWait() {
    this->Shutdown();
    WaitUntilEnded([] { return true; });
  }
  template <typename Done>
  void WaitUntilEnded(const Done& done) {
    loop().Finish(*this, [&] { return !this->has_leases() && done(); });
    DropCallbacksOnceIdle();
  }

  // For a callback that may be empty.
  template <typename Function, typename... Args>
  void Call(const Function& callback, const Args&... args) {
    if (callback) CallUser([&] { callback(args...); });
  }

  // Move them in only once the machine has started.
  Callbacks callbacks;

 private:
  void DropCallbacks() override {
    Callbacks last = std::exchange(callbacks, {});
    CallUser([&] { last = {}; });
  }
};

inline constexpr auto kShutDown = [](Loop& /*loop*/, auto& state) { state.ShutDownAndWait(); };

// Calls a callback that runs once, and destroys it, with the lock released.
template <typename Signature, typename... Args>
void CallOnce(Driver& driver, Callback<Signature>& callback, const Args&... args) {
  Callback<Signature> taken = std::move(callback);
  if (taken) driver.CallUser([&] { taken.CallAndReset(args...); });
}

// The callbacks of a batch or a token request.
template <typename Report>
struct Completion {
  // Returns whether the operation has had its last callback. on_failure may destroy the agent,
  // which must then find on_done queued.
  template <typename Operation>
  bool Deliver(Driver& driver, Operation& operation, const Report& report) {
    if (on_failure && operation.failed()) {
      if (operation.released()) operation.Emit();
      CallOnce(driver, on_failure, Status(operation.answer.status));
      return false;
    }
    if (!operation.released()) return false;
    driver.CallUser([&] {
      on_failure = {};
      on_done.CallAndReset(report);
    });
    return true;
  }

  Callback<void(const Report&)> on_done;
  Callback<void(const Status&)> on_failure;
};

}  // namespace fenceline::internal
