// Protocol code never calls the user. It queues a task, which the loop runs afterwards.
#pragma once

#include <cstddef>

#include "transport/base/list.h"

namespace fenceline::internal {

class Loop;

// The tasks of one client or server, so that its destructor can wait for exactly those.
struct TaskGroup {
  size_t queued = 0;
  size_t running = 0;
};

class Task : public ListNode<Task> {
 public:
  explicit Task(TaskGroup& group) : group_(group) {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  // Called with the loop's lock held. It reaches user code through Loop::CallUser().
  virtual void Run(Loop& loop) = 0;

 protected:
  ~Task() = default;

 private:
  friend class TaskQueue;
  TaskGroup& group_;
};

class TaskQueue {
 public:
  size_t size() const { return tasks_.size(); }

  // A task that is already queued keeps its place.
  void Push(Task& task) {
    if (task.linked()) return;
    tasks_.PushBack(task);
    ++task.group_.queued;
  }

  // The oldest task of `group`, or of any group if that is null.
  Task* Pop(const TaskGroup* group) {
    Task* task = tasks_.front();
    while (task != nullptr && group != nullptr && &task->group_ != group) task = tasks_.Next(*task);
    if (task != nullptr) {
      tasks_.Remove(*task);
      --task->group_.queued;
    }
    return task;
  }

 private:
  List<Task> tasks_;
};

}  // namespace fenceline::internal
