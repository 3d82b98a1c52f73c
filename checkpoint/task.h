// What stands behind a Sender, a Receiver or a Fetcher: a body that runs on a thread of its own.
#pragma once

#include <fenceline/runner.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stop_token>

#include "checkpoint/entry.h"
#include "transport/base/clock.h"
#include "transport/base/workers.h"

namespace fenceline::internal {
class Loop;
}  // namespace fenceline::internal

namespace fenceline::internal::checkpoint {

inline TimePoint Now() noexcept { return std::chrono::steady_clock::now(); }

// Any thread may call it.
class Task {
 public:
  // Makes a `Made` of the arguments, and starts it.
  template <typename Public, typename Made, typename... Arguments>
  static Result<Public> Launch(Arguments&&... arguments) {
    Public started;
    const Status status = Caught([&] {
      started.task_.reset(new Made(std::forward<Arguments>(arguments)...));
      started.task_->Begin();
    });
    return status.ok() ? Result<Public>(std::move(started)) : status;
  }
  // Null if it is empty, or is the parent's after a fork.
  static Task* Of(const api::Background& handle);

  Task(Engine& engine, std::function<void(const Status&)> on_done);
  virtual ~Task() = default;

  // Asks the body to end with that. The first reason stands.
  void Stop(const Status& reason);
  // Throws the reason, if there is one.
  void CheckNotStopped() const;
  std::stop_token stop_token() const { return stop_.get_token(); }
  // Sleeps, or throws the reason.
  void Pause(Duration duration);
  std::optional<Status> Await(Duration timeout);
  void Join() { thread_.reset(); }
  bool inherited() const;

  // Until it has ended, waiting for it would never end.
  virtual bool needs_commit() const { return false; }
  api::Progress progress() const;
  // For the body.
  template <typename Change>
  void Update(const Change& change) {
    const std::scoped_lock lock(mutex_);
    change(progress_);
  }

  // These are of the engine, which may have closed.
  void Warn(std::string_view warning) const;
  uint64_t incarnation() const;
  // The incarnations of its connected peers. Throws if it has closed.
  std::set<uint64_t> ConnectedPeers() const;

 private:
  virtual Status Run() = 0;
  void Begin();

  const std::shared_ptr<Loop> loop_;
  const std::function<void(const Status&)> on_done_;
  std::optional<Runner> runner_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::stop_source stop_;
  Status reason_;
  std::optional<Status> result_;
  api::Progress progress_;
  std::optional<Workers> thread_{std::in_place, 1, "fenceline-ckpt"};
};

// Throws if the system gives no thread.
void RunOn(Workers& workers, Callback<void()> job);
// Throws kInvalidArgument unless it is above zero.
void RequirePositive(std::string_view option, Duration timeout);

}  // namespace fenceline::internal::checkpoint
