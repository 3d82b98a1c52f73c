#include "checkpoint/task.h"

#include "transport/base/errors.h"
#include "transport/runtime/entry.h"

namespace fenceline {
namespace internal::checkpoint {

void RunOn(Workers& workers, Callback<void()> job) {
  if (workers.TryRun(job)) return;
  throw Error({Code::kUnavailable, "cannot start a thread; raise the limit with `ulimit -u`"});
}

void RequirePositive(std::string_view option, Duration timeout) {
  if (timeout <= Duration::zero()) InvalidArgument(fmt::format("give a {} above 0", option));
}

Task* Task::Of(const api::Background& handle) {
  return handle.task_ != nullptr && !handle.task_->inherited() ? handle.task_.get() : nullptr;
}

Task::Task(Engine& engine, std::function<void(const Status&)> on_done)
    : loop_(Access::loop(engine)), on_done_(std::move(on_done)) {
  Must(Enter(engine, [](Loop& loop) {
    if (!loop.host().has_virtual_time()) return Status();
    return Status(Code::kUnsupported,
                  "checkpoints use real files and threads, which a simulated cluster cannot "
                  "replay; open an engine on \"sim\" or \"tcp\", with a fault plan");
  }));
  runner_.emplace(engine);
}

void Task::Begin() {
  RunOn(*thread_, [this] {
    Status result;
    if (Status thrown = Caught([&] { result = Run(); }); !thrown.ok()) result = std::move(thrown);
    {
      const std::scoped_lock lock(mutex_);
      result_ = result;
    }
    changed_.notify_all();
    const Status called = on_done_ ? Caught([&] { on_done_(result); }) : Status();
    if (!called.ok()) Warn("on_done threw: " + called.message());
  });
}

bool Task::inherited() const { return loop_->inherited(); }

void Task::Stop(const Status& reason) {
  {
    const std::scoped_lock lock(mutex_);
    if (!reason_.ok()) return;
    reason_ = reason;
  }
  changed_.notify_all();
  stop_.request_stop();
}

void Task::CheckNotStopped() const {
  if (!stop_.stop_requested()) return;
  const std::scoped_lock lock(mutex_);
  throw Error(reason_);
}

void Task::Pause(Duration duration) {
  std::unique_lock lock(mutex_);
  if (changed_.wait_for(lock, duration, [&] { return !reason_.ok(); })) throw Error(reason_);
}

std::optional<Status> Task::Await(Duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, Later(Now(), timeout), [&] { return result_.has_value(); });
  return result_;
}

api::Progress Task::progress() const {
  const std::scoped_lock lock(mutex_);
  return progress_;
}

void Task::Warn(std::string_view warning) const {
  Enter(loop_.get(),
        [&](Loop& loop) { loop.core().reporter().Log(LogLevel::kWarning, "{}", warning); });
}

uint64_t Task::incarnation() const { return Number(loop_->core().incarnation()); }

std::set<uint64_t> Task::ConnectedPeers() const {
  std::set<uint64_t> peers;
  Must(Enter<Entering::kQuiet>(loop_.get(), [&](Loop& loop) {
    for (const Incarnation peer : loop.core().ConnectedPeers()) peers.insert(Number(peer));
    return Status();
  }));
  return peers;
}

}  // namespace internal::checkpoint

namespace checkpoint {

using internal::checkpoint::Task;

void Background::Deleter::operator()(Task* task) const {
  // The threads, and any lock that they held, are the parent's.
  if (task->inherited()) return;
  task->Stop({Code::kCancelled, "it was destroyed before it had ended"});
  task->Join();
  delete task;
}

Status Background::Wait() {
  Task* task = Task::Of(*this);
  if (task == nullptr) return internal::HandleClosed();
  if (!task->needs_commit()) return *task->Await(kForever);
  return {Code::kInvalidArgument, "it would wait for ever; call Commit() first"};
}

bool Background::WaitFor(Duration timeout) {
  Task* task = Task::Of(*this);
  return task == nullptr || task->Await(timeout).has_value();
}

void Background::Cancel() {
  if (Task* task = Task::Of(*this))
    task->Stop({Code::kCancelled, "interrupted; run it again to move what is missing"});
}

Progress Background::progress() const {
  const Task* task = Task::Of(*this);
  return task != nullptr ? task->progress() : Progress();
}

}  // namespace checkpoint
}  // namespace fenceline
