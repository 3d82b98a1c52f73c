#include <fenceline/stream.h>

#include "transport/base/errors.h"
#include "transport/runtime/driver.h"
#include "transport/stream/source.h"

namespace fenceline {
namespace internal {

class HostedOutStream final : public OutStream {
 public:
  using OutStream::OutStream;
  Callback<void(const Status&)> on_closed;
};

class SourceDriver final : public Hosted<StreamSource> {
 public:
  using Hosted::Hosted;

 private:
  void Deliver(Output& output) override {
    auto& stream = static_cast<HostedOutStream&>(output);
    CallOnce(*this, stream.on_closed, *stream.result());
  }
};

}  // namespace internal

namespace stream {
namespace {

using internal::Enter;
using internal::HostedOutStream;
using internal::Loop;
using internal::OutStream;
using internal::SourceDriver;

// A fill belongs to its writer's call, so no destructor waits for it.
struct Filler final : internal::Driver {
  using Driver::Driver;
  void Deliver(internal::Output& /*output*/) override {}
};

void AwaitRoom(Loop& loop, OutStream& stream, const OutStream::Write& write) {
  const internal::TimePoint began = loop.Tick();
  const auto done = [&] { return !stream.Usable().ok() || stream.HasRoom(write); };
  while (!loop.Drive(stream.StallsAt(began), done)) {
    if (loop.Tick() >= stream.StallsAt(began)) stream.TimeOut();
  }
}

// Returns how much it wrote, which is all if it `waits`.
Result<uint64_t> WriteFilled(const detail::Handle<HostedOutStream>& handle,
                             std::optional<uint64_t> offset, uint64_t bytes,
                             const Writer::Fill& fill, bool waits) {
  return Enter<internal::Entering::kUntimed>(
      handle, [&](OutStream& stream, Loop& loop) -> Result<uint64_t> {
        if (!fill) return internal::EmptyCallback("fill");
        Result<OutStream::Write> write = stream.BeginWrite(offset, bytes, waits);
        if (!write.ok()) return write.status();
        while (write->start < write->end && stream.Usable().ok()) {
          if (!stream.Continues(*write)) loop.Tick();
          if (const std::optional<OutStream::Part> part = stream.Claim(*write)) {
            Status filled(Code::kHandlerFailed, "fill threw");
            loop.SettleAndWake();
            Filler(loop).CallUser([&] { filled = fill(part->offset, part->bytes); });
            stream.OnFilled(*part, filled);
          } else if (waits) {
            AwaitRoom(loop, stream, *write);
          } else {
            break;
          }
        }
        if (Status status = stream.EndWrite(*write); !status.ok()) return status;
        return bytes - (write->end - write->start);
      });
}

Result<uint64_t> WriteCopy(const detail::Handle<HostedOutStream>& handle,
                           std::optional<uint64_t> offset, Bytes bytes, bool waits) {
  const auto copy = [&bytes](uint64_t /*at*/, std::span<std::byte> part) {
    internal::CopyBytes(bytes.first(part.size()), part.data());
    bytes = bytes.subspan(part.size());
    return Status();
  };
  return WriteFilled(handle, offset, bytes.size(), copy, waits);
}

}  // namespace

Status Writer::Append(Bytes bytes) {
  return WriteCopy(handle_, std::nullopt, bytes, true).status();
}

Status Writer::WriteAt(uint64_t offset, Bytes bytes) {
  return WriteCopy(handle_, offset, bytes, true).status();
}

Result<size_t> Writer::TryWriteAt(uint64_t offset, Bytes bytes) {
  return WriteCopy(handle_, offset, bytes, false);
}

Status Writer::WriteAt(uint64_t offset, uint64_t bytes, const Fill& fill) {
  return WriteFilled(handle_, offset, bytes, fill, true).status();
}

Result<uint64_t> Writer::TryWriteAt(uint64_t offset, uint64_t bytes, const Fill& fill) {
  return WriteFilled(handle_, offset, bytes, fill, false);
}

Status Writer::Close() {
  return Enter(handle_, [](OutStream& stream, Loop& loop) {
    if (Status status = stream.Close(); !status.ok()) return status;
    // Closing the engine gives the stream its result, so this cannot end early.
    FL_CHECK(loop.Drive(internal::kNever, [&] { return stream.result().has_value(); }));
    return *stream.result();
  });
}

Status Writer::Close(Callback<void(const Status&)> on_closed) {
  return Enter(handle_, [&](HostedOutStream& stream) {
    Status status = on_closed ? stream.Close() : internal::EmptyCallback("on_closed");
    if (status.ok()) stream.on_closed = std::move(on_closed);
    return status;
  });
}

void Writer::Abort(const Status& reason) {
  Enter(handle_, [&](OutStream& stream) {
    stream.Fail(reason.ok() ? Status(Code::kCancelled, "aborted") : reason);
  });
}

Result<Source> Source::Connect(Engine& engine, std::string_view address, SourceOptions options) {
  return Enter(engine, [&](Loop& loop) -> Result<Source> {
    const internal::Shared source = internal::New<SourceDriver>(loop, address, std::move(options));
    const Result<internal::Region*> pool = source->Allocate();
    const Status status = pool.ok() ? AwaitRegistration(loop, **pool) : pool.status();
    if (!status.ok()) return status;
    source->Dial();
    return internal::Access::Wrap<Source>(loop, *source, [](Loop&, SourceDriver& ending) {
      ending.Shutdown();
      ending.WaitUntilEnded([&] { return ending.stopped(); });
    });
  });
}

Result<Writer> Source::Open(std::string_view name) {
  return Enter(handle_, [&](SourceDriver& source, Loop& loop) -> Result<Writer> {
    auto& stream = internal::New<HostedOutStream>(source, name);
    if (Status status = source.Open(stream); !status.ok()) return status;
    return internal::Access::Wrap<Writer>(loop, stream, [](Loop&, OutStream& dropped) {
      if (!dropped.closing())
        dropped.Fail({Code::kCancelled, "the writer was destroyed before it closed"});
    });
  });
}

}  // namespace stream
}  // namespace fenceline
