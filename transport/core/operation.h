#pragma once

#include <fenceline/status.h>

#include "transport/core/lease.h"
#include "transport/core/machine.h"
#include "transport/core/output.h"

namespace fenceline::internal {

using Outcome = Status::Outcome;

// A call, a batch or a token request. It is answered once, by its deadline, and then released once,
// when its memory is safe. Each of the two emits it, so a consumer sees it once or twice, and asks
// which has happened. `Report` has a `status`.
//
// The runtime owns it, derives from it to add the user's callbacks, and uses it again.
template <typename Report>
class Operation : public Output, public Lease {
 public:
  bool answered() const { return answered_; }
  bool failed() const { return answered_ && !answer.status.ok(); }
  bool released() const { return answered_ && !lent() && !awaits_peer_; }
  TimePoint deadline() const { return timer_.when(); }

  Report answer;

 protected:
  Operation(Machine& machine, TimerQueue& timers, uint8_t kind = 0)
      : Output(machine.consumer(), machine, kind),
        Lease(machine.core()),
        timer_(timers, [this] { OnDeadline(); }) {}
  ~Operation() = default;

  // If it `awaits_peer`, it is not released before OnPeerSettled().
  void Begin(TimePoint deadline, bool awaits_peer = false) {
    answered_ = false;
    awaits_peer_ = awaits_peer;
    timer_.SetInOrder(deadline);
  }
  void Succeed() {
    if (!answer.status.ok()) ForgetFailure();
    Conclude();
  }
  void Fail(Status status, Outcome outcome) {
    answer.status = {std::move(status), outcome};
    Conclude();
  }
  void OnPeerSettled() {
    awaits_peer_ = false;
    Emit();
  }

  virtual void OnDeadline() = 0;

 private:
  [[gnu::noinline]] void ForgetFailure() { answer.status = {}; }
  void Conclude() {
    FL_CHECK(!answered_);
    answered_ = true;
    timer_.Cancel();
    if (lent()) Recall();
    Emit();
  }
  void OnReturned() final {
    if (released()) Emit();
  }

  bool answered_ = true;
  bool awaits_peer_ = false;
  Timer timer_;
};

}  // namespace fenceline::internal
