// Files whose bytes come while they are being sent.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "checkpoint/task.h"

namespace fenceline::internal::checkpoint {

class Input {
 public:
  // Waits for the next block. Only the last is short, and it may be empty. It throws once the task
  // is stopped.
  virtual std::vector<std::byte> Next(const Task& task) = 0;
  // It never changes.
  virtual uint64_t ListedSize() { return kUnknownSize; }

 protected:
  ~Input() = default;
};

// What the feeds of one sender share.
class Backlog {
 public:
  // `on_dropped` is told of a feed that will never be closed, until End().
  Backlog(size_t limit, std::function<void(const Status&)> on_dropped)
      : limit_(limit), on_dropped_(std::move(on_dropped)) {}

  // Writes fail with that from now on.
  void End(const Status& reason);
  size_t open_feeds() const;

 private:
  friend class Feed;

  const pid_t process_ = getpid();
  const size_t limit_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::function<void(const Status&)> on_dropped_;
  size_t bytes_ = 0;
  size_t open_feeds_ = 0;
  // The sender waits for a feed. If the others had to wait too, one thread could not write to two.
  bool is_starved_ = false;
  Status ended_;
};

// From a Writer to its sender.
class Feed final : public Input {
 public:
  Feed(std::shared_ptr<Backlog> backlog, std::string path);

  Result<size_t> Write(Bytes bytes, TimePoint deadline);
  Status Close();
  void Drop();
  std::vector<std::byte> Next(const Task& task) override;
  uint64_t ListedSize() override;

 private:
  // These two need the lock. The second passes `filling_` on.
  Status CheckWritable() const;
  void Hand();

  const std::shared_ptr<Backlog> backlog_;
  const std::string path_;
  std::vector<std::byte> filling_;  // The writer's alone.
  std::deque<std::vector<std::byte>> blocks_;
  uint64_t size_ = 0;  // Of all that were passed on.
  std::optional<uint64_t> listed_size_;
  bool is_closed_ = false;
};

}  // namespace fenceline::internal::checkpoint
