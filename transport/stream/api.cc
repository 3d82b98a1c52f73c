// The public classes of streaming: each takes the lock, and passes on.
#include <fenceline/stream.h>

#include <utility>

#include "transport/base/errors.h"
#include "transport/core/handle.h"
#include "transport/stream/receiver.h"
#include "transport/stream/source.h"

// Each method that may run callbacks holds its own reference, as one may destroy the handle.

namespace fenceline::stream {
namespace {

using internal::Loop;
using internal::StreamClosed;

Result<uint64_t> WriteFilled(std::shared_ptr<internal::OutStream> stream,  // NOLINT(*-value-param)
                             std::optional<uint64_t> offset, uint64_t bytes,
                             const Writer::Fill& fill, bool wait) {
  if (stream == nullptr) return StreamClosed();
  if (!fill) return internal::EmptyCallback("fill");
  const Loop::Lock lock(stream->loop());
  return stream->Write(offset, bytes, fill, wait);
}

Result<uint64_t> WriteCopy(const std::shared_ptr<internal::OutStream>& stream,
                           std::optional<uint64_t> offset, Bytes bytes, bool wait) {
  const auto copy = [&bytes](uint64_t /*at*/, std::span<std::byte> part) {
    internal::CopyBytes(bytes.first(part.size()), part.data());
    bytes = bytes.subspan(part.size());
    return Status();
  };
  return WriteFilled(stream, offset, bytes.size(), copy, wait);
}

void FailStream(const std::shared_ptr<internal::InStream>& stream, const Status& reason) {
  internal::EndHandle(stream, [&](auto& state) { state.Fail(reason); });
}

}  // namespace

Writer& Writer::operator=(Writer&& other) noexcept {
  Writer old(std::move(other));
  std::swap(stream_, old.stream_);
  return *this;
}

Writer::~Writer() {
  internal::EndHandle(stream_, [&](auto& stream) {
    if (!stream.closing())
      stream.Finish({Code::kCancelled, "the writer was destroyed before it closed"});
  });
}

Status Writer::Append(Bytes bytes) {
  return WriteCopy(stream_, std::nullopt, bytes, true).status();
}

Status Writer::WriteAt(uint64_t offset, Bytes bytes) {
  return WriteCopy(stream_, offset, bytes, true).status();
}

Result<size_t> Writer::TryWriteAt(uint64_t offset, Bytes bytes) {
  return WriteCopy(stream_, offset, bytes, false);
}

Status Writer::WriteAt(uint64_t offset, uint64_t bytes, const Fill& fill) {
  return WriteFilled(stream_, offset, bytes, fill, true).status();
}

Result<uint64_t> Writer::TryWriteAt(uint64_t offset, uint64_t bytes, const Fill& fill) {
  return WriteFilled(stream_, offset, bytes, fill, false);
}

Status Writer::Close() {
  const auto stream = stream_;
  if (stream == nullptr) return StreamClosed();
  Callback<void(const Status&)> none;
  const Loop::Lock lock(stream->loop());
  const Status status = stream->Close(none);
  return status.ok() ? stream->AwaitResult() : status;
}

Status Writer::Close(Callback<void(const Status&)> on_closed) {
  if (stream_ == nullptr) return StreamClosed();
  if (!on_closed) return internal::EmptyCallback("on_closed");
  const Loop::Lock lock(stream_->loop());
  return stream_->Close(on_closed);
}

void Writer::Abort(const Status& reason) {
  if (stream_ == nullptr || stream_->loop().inherited()) return;
  const Loop::Lock lock(stream_->loop());
  stream_->Finish(reason.ok() ? Status(Code::kCancelled, "aborted") : reason);
}

Result<Source> Source::Connect(Engine& engine, std::string_view address, SourceOptions options) {
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  const Loop::Lock lock(*loop);
  auto state = std::make_shared<internal::StreamSource>(loop, address, std::move(options));
  if (Status status = state->Start(); !status.ok()) return status;
  Source source;
  source.source_ = std::move(state);
  return source;
}

Source& Source::operator=(Source&& other) noexcept {
  Source old(std::move(other));
  std::swap(source_, old.source_);
  return *this;
}

Source::~Source() { internal::EndHandle(source_); }

Result<Writer> Source::Open(std::string_view name) {
  if (source_ == nullptr) return StreamClosed();
  const Loop::Lock lock(source_->loop());
  auto stream = source_->Open(name);
  if (!stream.ok()) return stream.status();
  Writer writer;
  writer.stream_ = std::move(*stream);
  return writer;
}

Reader& Reader::operator=(Reader&& other) noexcept {
  Reader old(std::move(other));
  std::swap(stream_, old.stream_);
  return *this;
}

Reader::~Reader() {
  FailStream(stream_, {Code::kHandlerFailed, "the reader stopped before the end"});
}

Result<size_t> Reader::Read(std::span<std::byte> into, Duration timeout) {
  const auto stream = stream_;
  if (stream == nullptr) return StreamClosed();
  const Loop::Lock lock(stream->loop());
  return stream->Read(into, timeout);
}

Incoming& Incoming::operator=(Incoming&& other) noexcept {
  Incoming old(std::move(other));
  std::swap(stream_, old.stream_);
  name_ = old.name_;
  return *this;
}

Incoming::~Incoming() { Refuse("the receiver dropped the stream unanswered"); }

void Incoming::Refuse(std::string_view reason) {
  if (stream_ != nullptr)
    FailStream(std::exchange(stream_, nullptr), {Code::kHandlerFailed, std::string(reason)});
}

Status Incoming::Consume(Sink sink) {
  if (stream_ == nullptr || stream_->loop().inherited()) return StreamClosed();
  if (!sink.write) return internal::EmptyCallback("sink.write");
  const auto stream = std::move(stream_);
  auto shared = std::make_shared<const Sink>(std::move(sink));
  const Loop::Lock lock(stream->loop());
  return stream->Consume(shared);
}

Result<Reader> Incoming::Read() {
  if (stream_ == nullptr || stream_->loop().inherited()) return StreamClosed();
  const auto stream = std::move(stream_);
  const Loop::Lock lock(stream->loop());
  if (Status status = stream->StartReading(); !status.ok()) return status;
  Reader reader;
  reader.stream_ = stream;
  return reader;
}

Result<Receiver> Receiver::Start(Engine& engine, ReceiverOptions options,
                                 std::function<void(Incoming)> on_stream) {
  const std::shared_ptr<Loop>& loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  if (!on_stream) return internal::EmptyCallback("on_stream");
  auto shared = std::make_shared<const std::function<void(Incoming)>>(std::move(on_stream));
  const Loop::Lock lock(*loop);
  auto state = std::make_shared<internal::StreamReceiver>(loop, std::move(options));
  if (Status status = state->Start(shared); !status.ok()) return status;
  Receiver receiver;
  receiver.receiver_ = std::move(state);
  return receiver;
}

Receiver& Receiver::operator=(Receiver&& other) noexcept {
  Receiver old(std::move(other));
  std::swap(receiver_, old.receiver_);
  return *this;
}

Receiver::~Receiver() { internal::EndHandle(receiver_); }

}  // namespace fenceline::stream
