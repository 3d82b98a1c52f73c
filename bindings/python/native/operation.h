// An operation under way: the base of Python's Pending.
#pragma once

#include "bindings/python/native/hub.h"

namespace fenceline::python {

// What the engine's callbacks fill in. It needs no GIL, so no Python callback can delay an answer.
class Completion {
 public:
  explicit Completion(PortPtr owner) : owner_(std::move(owner)) {}

  // The operation has failed, and its memory has yet to be safe.
  void Fail(const Status& status);
  void Finish(Later values);

 private:
  friend class Operation;

  const PortPtr owner_;
  const SignalPtr done_ = std::make_shared<Signal>();
  // One that waits lets go of what is kept, which saves waking the engine's Python thread.
  std::atomic<int> waiters_ = 0;
  std::mutex mutex_;
  Status failure_;
  Later values_;
  std::vector<PortPtr> listeners_;
};

using CompletionPtr = std::shared_ptr<Completion>;

// The functions that start one take it as an argument and return it, and no Python variable holds
// it on its way to the user. So a KeyboardInterrupt on that way discards it, which abandons it.
class Operation {
 public:
  // `finish` makes the result from the values. `kept` lives until the operation is done.
  Operation(std::shared_ptr<Hub> hub, py::object finish, py::object kept);

  // `start` takes the Completion and runs without the GIL. It returns what cancels the operation,
  // if anything can.
  using Canceller = std::function<bool()>;
  static py::object Start(py::object pending,
                          const std::function<Canceller(const CompletionPtr&)>& start);

  const std::shared_ptr<Hub>& hub() const { return hub_; }
  const SignalPtr& signal() const { return completion_->done_; }
  bool done() const { return signal()->count() > 0; }
  py::object failure() const;

  bool Cancel();
  bool Wait(std::optional<double> timeout);
  py::object Result();
  // Cancels it, and returns once its memory is safe.
  void Abandon();
  // Returns false, and posts nothing, if it is done already.
  bool PostWhenDone(const PortPtr& port);

 private:
  const std::shared_ptr<Hub> hub_;
  const py::object finish_;
  const CompletionPtr completion_;
  bool started_ = false;
  Canceller cancel_;
  py::object values_;
};

}  // namespace fenceline::python
