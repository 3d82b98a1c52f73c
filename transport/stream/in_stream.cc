#include "transport/stream/receiver.h"

namespace fenceline::internal {

InStream::InStream(StreamReceiver& receiver, Inflow& inflow, uint64_t number, std::string_view name)
    : Counted(receiver.core()),
      receiver_(receiver),
      inflow_(&inflow),
      number_(number),
      name_(name),
      announcement_(receiver.consumer(), *this, kAnnouncement),
      has_jobs_(nullptr, *this, kSinkJobs) {}

Status InStream::Answer() {
  if (result_) return *result_;
  answered_ = true;
  inflow_->TellAccepted(number_);
  return {};
}

Status InStream::StartSinking(Consumer& consumer) {
  if (Status status = Answer(); !status.ok()) return status;
  sink_ = Sink::kWriting;
  has_jobs_.consumer = &consumer;
  MaybeFinishSink();
  return {};
}

Status InStream::StartReading() {
  Status status = Answer();
  if (status.ok()) waiting_.emplace(inflow_->spill_file());
  return status;
}

void InStream::OnChunk(uint64_t offset, size_t bytes, Buffer buffer) {
  ++chunks_;
  if (waiting_) {
    if (!waiting_->Add(offset, bytes, std::move(buffer)))
      Fail({Code::kInvalidArgument, "the source wrote a byte twice; write each only once"});
    return;
  }
  ++writes_;
  jobs_.push_back({.stream = *this, .buffer = std::move(buffer), .offset = offset, .bytes = bytes});
  has_jobs_.Emit();
}

std::optional<SinkJob> InStream::NextJob() {
  if (jobs_.empty()) return std::nullopt;
  SinkJob job = std::move(jobs_.front());
  jobs_.pop_front();
  if (!jobs_.empty()) has_jobs_.Emit();
  return job;
}

void InStream::OnJobDone(SinkJob job, const Status& status) {
  if (job.size) {
    if (!result_) SetResult(status);
    return;
  }
  job.buffer = nullptr;
  --writes_;
  if (inflow_ != nullptr) inflow_->PumpSoon();
  status.ok() ? MaybeFinishSink() : Fail(status);
}

void InStream::OnEnd(uint64_t chunks, uint64_t size, const Status& status) {
  // Once it is whole, the sink decides, also if the source has stopped waiting for it.
  if (size_) return;
  if (!status.ok()) {
    Fail(status);
  } else if (chunks != chunks_) {
    Fail({Code::kStale, "the receiver has restarted, and lacks the stream's start; send it again"});
  } else {
    size_ = size;
    MaybeFinishSink();
  }
}

void InStream::Fail(const Status& reason) {
  if (!result_ && sink_ != Sink::kFinishing) SetResult(reason);
  MaybeFinishSink();
}

void InStream::SetResult(const Status& result) {
  result_ = result;
  waiting_.reset();
  if (inflow_ != nullptr) inflow_->TellResult(number_, result);
}

void InStream::MaybeFinishSink() {
  if (sink_ != Sink::kWriting || writes_ > 0 || (!size_ && !result_)) return;
  sink_ = Sink::kFinishing;
  jobs_.push_back({.stream = *this, .size = result_ ? Result<uint64_t>(*result_) : *size_});
  has_jobs_.Emit();
}

void InStream::Spill() {
  if (const Status status = waiting_ ? waiting_->Spill() : Status(); !status.ok()) Fail(status);
}

bool InStream::CanRead() {
  if (result_ || size_ || waiting_->has_next_byte()) return true;
  inflow_->Unblock();
  return result_.has_value();
}

Result<size_t> InStream::Read(std::span<std::byte> into) {
  if (result_) return result_->ok() ? Result<size_t>(0) : *result_;
  Result<size_t> count = waiting_->Read(into, size_);
  if (!count.ok() || *count == 0) SetResult(count.status());
  if (inflow_ != nullptr) inflow_->OnRead();
  return count;
}

}  // namespace fenceline::internal
