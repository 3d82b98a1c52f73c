#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/stream/source.h"

namespace fenceline::internal {

OutStream::OutStream(StreamSource& source, std::string_view name)
    : Counted(source.core()),
      Output(source.consumer(), *this),
      source_(source),
      name_(name),
      close_timer_(core().timers(), [this] {
        core().now() < StallsAt({}) ? close_timer_.Set(StallsAt({})) : TimeOut();
      }) {}

Status OutStream::Usable() const {
  if (result_ && !result_->ok()) return *result_;
  return closing_ ? Status(Code::kClosed, "the stream is closed; open a new one") : Status();
}

Result<OutStream::Write> OutStream::BeginWrite(std::optional<uint64_t> offset, uint64_t bytes,
                                               bool waits) {
  if (Status status = Usable(); !status.ok()) return status;
  const uint64_t start = offset.value_or(size_);
  if (start > stream::kMaxStreamBytes || bytes > stream::kMaxStreamBytes - start) {
    return Failure(Code::kInvalidArgument, "{} bytes at {} end beyond the limit of 2^63 - 1", bytes,
                   start);
  }
  const Write write{.start = start, .end = start + bytes};
  if (bytes > 0) {
    if (written_.Overlaps(write)) {
      return Failure(Code::kInvalidArgument,
                     "{} bytes at {} overlap an earlier write; write each byte only once", bytes,
                     start);
    }
    written_.Add(write);
    if (waits) size_ = std::max(size_, write.end);
  }
  ++writers_;
  return write;
}

bool OutStream::Continues(const Write& write) const {
  return open_ != nullptr && open_->offset + open_->bytes == write.start;
}

bool OutStream::HasRoom(const Write& write) {
  StreamSource& source = *source_;
  if (Continues(write) || source.pool_->available() > 0) return true;
  return accepted_ && chunks_taken_ == chunks_made_ &&
         source.reserve_.HasBuffer(source, *source.pool_);
}

std::optional<OutStream::Part> OutStream::Claim(Write& write) {
  if (!HasRoom(write)) source_->SealAll();
  if (!HasRoom(write)) return std::nullopt;
  if (!Continues(write)) {
    Seal();
    open_ = &source_->NewChunk(*this, write.start);
  }
  const size_t room = source_->options_.chunk_bytes - open_->bytes;
  const size_t bytes = std::min<uint64_t>(room, write.end - write.start);
  const Part part{*open_, write.start, {open_->buffer->data() + open_->bytes, bytes}};
  open_->bytes += bytes;
  ++open_->fillers;
  size_ = std::max(size_, write.start += bytes);
  if (bytes == room) Seal();
  return part;
}

void OutStream::OnFilled(const Part& part, const Status& status) {
  if (!status.ok()) Fail(status);
  if (--part.chunk.fillers == 0 && open_ != &part.chunk) source_->Complete(part.chunk);
}

Status OutStream::EndWrite(const Write& write) {
  --writers_;
  if (write.start < write.end) {
    written_.Remove(write);
    if (closing_) Fail({Code::kInvalidArgument, "it was closed during a write"});
  }
  if (closing_) source_->Review(*this);
  return result_.value_or(Status());
}

void OutStream::Seal() {
  OutChunk* chunk = std::exchange(open_, nullptr);
  if (chunk != nullptr && chunk->fillers == 0) source_->Complete(*chunk);
}

Status OutStream::Close() {
  if (Status status = Usable(); !status.ok())
    return {std::move(status), result_ ? result_->outcome() : Outcome::kUnknown};
  closing_ = true;
  closed_at_ = core().now();
  close_timer_.Set(StallsAt(core().now()));
  Seal();
  source_->Review(*this);
  return {};
}

TimePoint OutStream::StallsAt(TimePoint began) const {
  return Later(std::max(began, source_->last_progress_), source_->options_.timeout);
}

void OutStream::TimeOut() {
  Fail(Failure(source_->sessions_.empty() ? source_->outage_.code_at_deadline() : Code::kTimeout,
               "{}: nothing moved for {}: {}", source_->address_,
               RoundDuration(source_->options_.timeout),
               source_->sessions_.empty() ? source_->outage_.reason.message()
                                          : "the receiver is not taking or finishing it"));
}

void OutStream::Fail(const Status& reason) {
  Finish(reason, started_ ? Outcome::kUnknown : Outcome::kNotStarted);
}

void OutStream::Finish(const Status& result, Outcome outcome) {
  if (result_) return;
  result_ = {result, outcome};
  close_timer_.Cancel();
  Seal();
  source_->Review(*this);
  if (closing_) Emit();
}

}  // namespace fenceline::internal
