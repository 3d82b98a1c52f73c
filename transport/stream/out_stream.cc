#include <algorithm>

#include "transport/base/errors.h"
#include "transport/stream/source.h"

namespace fenceline::internal {

OutStream::OutStream(std::shared_ptr<StreamSource> source, uint64_t number, std::string_view name)
    : Task(source->tasks_),
      source_(std::move(source)),
      number_(number),
      name_(name),
      timer_(source_->core().timers(), [this] { OnCloseTimer(); }) {}

Loop& OutStream::loop() const { return source_->loop(); }

Status OutStream::Usable() const {
  if (result_ && !result_->ok()) return *result_;
  return closing_ || loop().inherited() ? StreamClosed() : Status();
}

bool OutStream::HasRoom(uint64_t offset) const {
  return (open_ != nullptr && open_->offset + open_->bytes == offset) ||
         source_->pool_->available() > 0;
}

Status OutStream::AwaitRoom(uint64_t offset) {
  const TimePoint began = loop().Tick();
  const auto limit = [&] {
    return Later(std::max(began, source_->last_progress_), source_->options_.timeout);
  };
  while (Usable().ok() && !HasRoom(offset)) {
    if (loop().Tick() >= limit()) Finish(source_->Timeout());
    loop().Drive(limit(), [&] { return result_ || closing_ || HasRoom(offset); });
  }
  return Usable();
}

Result<uint64_t> OutStream::Write(std::optional<uint64_t> offset, uint64_t bytes, const Fill& fill,
                                  bool wait) {
  if (Status status = Usable(); !status.ok()) return status;
  const uint64_t start = offset.value_or(size_);
  if (start > stream::kMaxStreamBytes || bytes > stream::kMaxStreamBytes - start) {
    return Failure(Code::kInvalidArgument, "{} bytes at {} end beyond the limit of 2^63 - 1", bytes,
                   start);
  }
  if (bytes == 0) return 0;
  if (written_.Overlaps({.start = start, .end = start + bytes})) {
    return Failure(Code::kInvalidArgument,
                   "{} bytes at {} overlap an earlier write; write each byte only once", bytes,
                   start);
  }
  written_.Add({.start = start, .end = start + bytes});
  // All of it at once, so that appends of other threads come after it.
  if (wait) size_ = std::max(size_, start + bytes);
  uint64_t done = 0;
  ++writers_;
  while (done < bytes && Usable().ok()) {
    const uint64_t at = start + done;
    if (!HasRoom(at)) source_->SealAll();
    if (!HasRoom(at) && (!wait || !AwaitRoom(at).ok())) break;
    if (open_ != nullptr && open_->offset + open_->bytes != at) Seal();
    if (open_ == nullptr) open_ = &source_->NewChunk(*this, at);
    OutChunk& chunk = *open_;
    const size_t room = source_->options_.chunk_bytes - chunk.bytes;
    const std::span part(chunk.buffer.data() + chunk.bytes, std::min<uint64_t>(room, bytes - done));
    chunk.bytes += part.size();
    done += part.size();
    size_ = std::max(size_, start + done);
    ++chunk.fillers;
    if (part.size() == room) Seal();
    Status filled(Code::kHandlerFailed, "fill threw");
    TaskGroup own;
    loop().Rouse();
    loop().CallUser(own, [&] { filled = fill(at, part); });
    if (!filled.ok()) Finish(filled);
    if (--chunk.fillers == 0 && open_ != &chunk) source_->Complete(chunk);
  }
  --writers_;
  if (done < bytes) written_.Remove({.start = start + done, .end = start + bytes});
  if (closing_ && done < bytes) Finish({Code::kInvalidArgument, "it was closed during a write"});
  if (closing_) source_->Review(*this);
  if (result_) return *result_;
  return done;
}

void OutStream::Seal() {
  OutChunk* chunk = std::exchange(open_, nullptr);
  if (chunk != nullptr && chunk->fillers == 0) source_->Complete(*chunk);
}

Status OutStream::Close(Callback<void(const Status&)>& on_closed) {
  if (Status status = Usable(); !status.ok()) return status;
  closing_ = true;
  on_closed_ = std::move(on_closed);
  timer_.Set(Later(loop().Tick(), source_->options_.timeout));
  Seal();
  source_->Review(*this);
  return {};
}

void OutStream::OnCloseTimer() {
  const TimePoint due = Later(source_->last_progress_, source_->options_.timeout);
  source_->core().now() < due ? timer_.Set(due) : Finish(source_->Timeout());
}

Status OutStream::AwaitResult() {
  // Closing the engine gives the stream its result, so this cannot end early.
  FL_CHECK(loop().Drive(kNever, [&] { return result_.has_value(); }));
  return *result_;
}

void OutStream::Finish(const Status& result) {
  if (result_) return;
  result_ = result;
  timer_.Cancel();
  Seal();
  source_->Review(*this);
  if (!on_closed_) return;
  self_ = shared_from_this();
  source_->core().tasks().Push(*this);
}

void OutStream::Run(Loop& loop) {
  const std::shared_ptr<OutStream> self = std::move(self_);
  loop.CallUser(source_->tasks_, [&] { std::exchange(on_closed_, {})(*result_); });
}

}  // namespace fenceline::internal
