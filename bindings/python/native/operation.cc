#include "bindings/python/native/operation.h"

#include "bindings/python/native/native.h"

namespace fenceline::python {

void Completion::Fail(const Status& status) {
  const std::scoped_lock lock(mutex_);
  failure_ = status;
}

void Completion::Finish(Later values) {
  owner_->queue->Retire(owner_->key, false);
  std::unique_lock lock(mutex_);
  values_ = std::move(values);
  const std::vector<PortPtr> listeners = std::exchange(listeners_, {});
  const bool awaited = waiters_ > 0;
  done_->Fire();
  lock.unlock();
  for (const PortPtr& port : listeners) Post(port);
  if (!awaited) owner_->queue->changed->Fire();
}

Operation::Operation(std::shared_ptr<Hub> hub, py::object finish, py::object kept)
    : hub_(std::move(hub)),
      finish_(std::move(finish)),
      completion_(std::make_shared<Completion>(hub_->Keep(std::move(kept), false))) {}

py::object Operation::Start(py::object pending,
                            const std::function<Canceller(const CompletionPtr&)>& start) {
  auto& self = pending.cast<Operation&>();
  self.hub_->CheckCanMove(false);
  const WithoutGil released;
  self.cancel_ = start(self.completion_);
  self.started_ = true;
  return pending;
}

py::object Operation::failure() const {
  hub_->CheckCanMove(false);
  std::unique_lock lock(completion_->mutex_);
  const Status status = completion_->failure_;
  lock.unlock();
  return ToPython(status);
}

bool Operation::Cancel() {
  if (!cancel_ || done() || hub_->queue()->origin.inherited()) return false;
  const WithoutGil released;
  return cancel_();
}

bool Operation::Wait(std::optional<double> timeout) {
  struct Waiter {
    ~Waiter() {
      --self.completion_->waiters_;
      self.hub_->Release(self.completion_->owner_->key);
    }
    Operation& self;
  };
  ++completion_->waiters_;
  const Waiter waiter{*this};
  return hub_->Wait(*signal(), 0, TimeoutOf(timeout));
}

py::object Operation::Result() {
  try {
    Wait(std::nullopt);
  } catch (const py::error_already_set&) {
    Abandon();
    throw;
  }
  if (!values_) values_ = std::exchange(completion_->values_, {})();
  return Call(finish_, values_);
}

void Operation::Abandon() {
  if (!started_) return;
  Cancel();
  hub_->WaitOut(*signal());
  hub_->Release(completion_->owner_->key);
}

bool Operation::PostWhenDone(const PortPtr& port) {
  if (done()) return false;
  hub_->CheckCanMove(false);
  const std::scoped_lock lock(completion_->mutex_);
  if (done()) return false;
  completion_->listeners_.push_back(port);
  return true;
}

namespace {

// Python drops what is on a frame's stack while the exception is still set.
void AbandonIfInterrupted(PyObject* self) {
  if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) == 0) return;
  const py::error_scope set_aside;
  if (auto* operation = py::cast<Operation*>(py::handle(self))) operation->Abandon();
}

}  // namespace

void DefineOperation(py::module_& module) {
  const py::custom_type_setup finalized(
      [](PyHeapTypeObject* type) { type->ht_type.tp_finalize = AbandonIfInterrupted; });
  py::class_<Operation>(module, "Operation", finalized)
      .def(py::init<std::shared_ptr<Hub>, py::object, py::object>())
      .def_property_readonly("_hub", &Operation::hub)
      .def_property_readonly("_signal", &Operation::signal)
      .def("_failure", &Operation::failure)
      .def("_abandon", &Operation::Abandon)
      .def("_post_when_done", &Operation::PostWhenDone)
      .def("done", &Operation::done)
      .def("cancel", &Operation::Cancel,
           "Whether it was in time. It is then done soon, and raises Cancelled.")
      .def("wait", &Operation::Wait, py::arg("timeout") = py::none(),
           "Whether it is done. Neither the timeout nor Ctrl-C cancels it.")
      .def("result", &Operation::Result);
}

}  // namespace fenceline::python
