#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/stream/receiver.h"

namespace fenceline::internal {
namespace {

template <typename Function, typename... Args>
Status CallSink(const Function& function, const Args&... args) try {
  return function ? function(args...) : Status();
} catch (const std::exception& error) {
  return {Code::kHandlerFailed, std::string("the sink threw: ") + error.what()};
} catch (...) {
  return {Code::kHandlerFailed, "the sink threw something that is not an exception"};
}

}  // namespace

InStream::InStream(std::shared_ptr<StreamReceiver> receiver, Inflow& inflow, uint64_t number)
    : receiver_(std::move(receiver)), inflow_(&inflow), number_(number) {}

Loop& InStream::loop() const { return receiver_->loop(); }

Status InStream::Answer() {
  if (result_) return *result_;
  answered_ = true;
  inflow_->PumpSoon();
  return {};
}

Status InStream::Consume(std::shared_ptr<const stream::Sink>& sink) {
  if (Status status = Answer(); !status.ok()) return status;
  sink_ = std::move(sink);
  ++receiver_->unfinished_sinks;
  MaybeFinishSink();
  return {};
}

Status InStream::StartReading() {
  Status status = Answer();
  if (status.ok()) waiting_.emplace(inflow_->spill_file());
  return status;
}

void InStream::OnChunk(uint64_t offset, size_t bytes, BufferPool::Buffer buffer) {
  ++chunks_;
  if (waiting_) {
    if (!waiting_->Add(offset, bytes, std::move(buffer)))
      Fail({Code::kInvalidArgument, "the source wrote a byte twice; write each only once"});
    return;
  }
  ++writes_;
  // The sink stays until every write has ended.
  receiver_->RunIo([self = shared_from_this(), sink = sink_.get(), offset, bytes,
                    buffer = std::move(buffer)]() mutable {
    const Status status = CallSink(sink->write, offset, Bytes(buffer.data(), bytes));
    const Loop::Lock lock(self->loop());
    buffer = {};
    --self->writes_;
    if (self->inflow_ != nullptr) self->inflow_->PumpSoon();
    status.ok() ? self->MaybeFinishSink() : self->Fail(status);
  });
}

void InStream::OnEnd(uint64_t chunks, uint64_t size, const Status& status) {
  // Once it is whole, the sink has the last word, also if the source has stopped waiting for it.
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
  const bool finishing = answered_ && !waiting_ && sink_ == nullptr;
  if (!result_ && !finishing) SetResult(reason);
  MaybeFinishSink();
}

void InStream::SetResult(const Status& result) {
  result_ = result;
  waiting_.reset();
  if (inflow_ != nullptr) inflow_->TellResult(number_, result);
}

void InStream::MaybeFinishSink() {
  if (sink_ == nullptr || writes_ > 0 || (!size_ && !result_)) return;
  const Result<uint64_t> size = result_ ? Result<uint64_t>(*result_) : *size_;
  receiver_->RunIo([self = shared_from_this(), sink = std::move(sink_), size]() mutable {
    const Status status = CallSink(std::exchange(sink, nullptr)->finish, size);
    const Loop::Lock lock(self->loop());
    if (!self->result_) self->SetResult(status);
    --self->receiver_->unfinished_sinks;
  });
}

void InStream::Spill() {
  if (const Status status = waiting_ ? waiting_->Spill() : Status(); !status.ok()) Fail(status);
}

Result<size_t> InStream::Read(std::span<std::byte> into, Duration timeout) {
  if (loop().inherited()) return StreamClosed();
  if (into.empty())
    return Status(Code::kInvalidArgument, "there is no room to read into; give some");
  const auto can_answer = [&] {
    if (!result_ && !size_ && !waiting_->has_next_byte()) inflow_->Unblock();
    return result_ || size_ || waiting_->has_next_byte();
  };
  if (!loop().Drive(Later(loop().Tick(), timeout), can_answer)) {
    return Failure(Code::kTimeout, "byte {} of the stream did not come within {}",
                   waiting_->position(), FormatDuration(timeout));
  }
  if (result_) return result_->ok() ? Result<size_t>(0) : *result_;
  Result<size_t> count = waiting_->Read(into, size_);
  if (!count.ok() || *count == 0) SetResult(count.status());
  if (inflow_ != nullptr) inflow_->OnRead();
  return count;
}

}  // namespace fenceline::internal
