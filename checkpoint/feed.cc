#include "checkpoint/feed.h"

#include <unistd.h>

#include "transport/base/errors.h"
#include "transport/runtime/entry.h"

namespace fenceline {
namespace internal::checkpoint {

void Backlog::End(const Status& reason) {
  const std::scoped_lock lock(mutex_);
  ended_ = reason.ok() ? HandleClosed() : reason;
  on_dropped_ = nullptr;
  changed_.notify_all();
}

size_t Backlog::open_feeds() const {
  const std::scoped_lock lock(mutex_);
  return open_feeds_;
}

Feed::Feed(std::shared_ptr<Backlog> backlog, std::string path)
    : backlog_(std::move(backlog)), path_(std::move(path)) {
  const std::scoped_lock lock(backlog_->mutex_);
  ++backlog_->open_feeds_;
}

Status Feed::CheckWritable() const {
  if (!is_closed_) return backlog_->ended_;
  return Failure(Code::kClosed, "{} is closed; write all of a file before that", Quoted(path_));
}

void Feed::Hand() {
  size_ += filling_.size();
  backlog_->bytes_ += filling_.capacity();
  blocks_.push_back(std::exchange(filling_, {}));
  backlog_->changed_.notify_all();
}

// One that is closed by then shares a batch, and so a sync, with its neighbours.
uint64_t Feed::ListedSize() {
  const std::scoped_lock lock(backlog_->mutex_);
  if (!listed_size_) listed_size_ = is_closed_ ? size_ : kUnknownSize;
  return *listed_size_;
}

Result<size_t> Feed::Write(Bytes bytes, TimePoint deadline) {
  Backlog& backlog = *backlog_;
  if (backlog.process_ != getpid()) return HandleClosed();
  const auto has_room = [&] {
    return backlog.bytes_ <= backlog.limit_ || backlog.is_starved_ || !backlog.ended_.ok();
  };
  for (size_t taken = 0;;) {
    {
      std::unique_lock lock(backlog.mutex_);
      const bool is_full = filling_.size() == kBlockBytes;
      // A file of less than a block waits at its start.
      const bool waits = is_full || filling_.empty();
      if (waits && !backlog.changed_.wait_until(lock, deadline, has_room)) return taken;
      if (Status status = CheckWritable(); !status.ok()) return status;
      if (is_full) {
        Hand();
      }
    }
    const Bytes part =
        bytes.subspan(taken, std::min(bytes.size() - taken, kBlockBytes - filling_.size()));
    if (size_ > 0) filling_.reserve(kBlockBytes);
    filling_.insert(filling_.end(), part.begin(), part.end());
    taken += part.size();
    if (taken == bytes.size()) return taken;
  }
}

Status Feed::Close() {
  if (backlog_->process_ != getpid()) return HandleClosed();
  const std::scoped_lock lock(backlog_->mutex_);
  if (is_closed_) return {};
  if (Status status = CheckWritable(); !status.ok()) return status;
  is_closed_ = true;
  --backlog_->open_feeds_;
  Hand();
  return {};
}

void Feed::Drop() {
  if (backlog_->process_ != getpid()) return;
  const std::scoped_lock lock(backlog_->mutex_);
  if (is_closed_ || !backlog_->on_dropped_) return;
  backlog_->on_dropped_(Failure(Code::kCancelled,
                                "the writer of {} was dropped before it was closed; close it",
                                Quoted(path_)));
}

std::vector<std::byte> Feed::Next(const Task& task) {
  Backlog& backlog = *backlog_;
  std::unique_lock lock(backlog.mutex_);
  while (blocks_.empty() && !is_closed_) {
    if (!std::exchange(backlog.is_starved_, true)) backlog.changed_.notify_all();
    backlog.changed_.wait_for(lock, std::chrono::milliseconds(20));
    task.CheckNotStopped();
  }
  backlog.is_starved_ = false;
  if (blocks_.empty()) return {};
  std::vector<std::byte> block = std::move(blocks_.front());
  blocks_.pop_front();
  backlog.bytes_ -= block.capacity();
  backlog.changed_.notify_all();
  return block;
}

}  // namespace internal::checkpoint

namespace checkpoint {

Writer& Writer::operator=(Writer&& other) noexcept {
  Writer old(std::move(other));
  std::swap(feed_, old.feed_);
  return *this;
}

Writer::~Writer() {
  if (feed_ != nullptr) feed_->Drop();
}

Status Writer::Write(Bytes bytes) { return WriteFor(bytes, kForever).status(); }

Result<size_t> Writer::WriteFor(Bytes bytes, Duration timeout) {
  if (feed_ == nullptr) return internal::HandleClosed();
  return feed_->Write(bytes, internal::Later(internal::checkpoint::Now(), timeout));
}

Status Writer::Close() { return feed_ != nullptr ? feed_->Close() : internal::HandleClosed(); }

}  // namespace checkpoint
}  // namespace fenceline
