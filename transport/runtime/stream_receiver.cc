#include <fenceline/stream.h>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/workers.h"
#include "transport/runtime/driver.h"
#include "transport/stream/receiver.h"

namespace fenceline {
namespace internal {

class ReceiverDriver final : public Hosted<StreamReceiver, std::function<void(stream::Incoming)>> {
 public:
  ReceiverDriver(Loop& loop, stream::ReceiverOptions options) : Hosted(loop, std::move(options)) {
    if (this->options().io_threads > 0 && !loop.host().has_virtual_time())
      threads_ = std::make_shared<Workers>(this->options().io_threads, "fenceline-io");
  }

  // Takes `sink` only if it succeeds.
  Status Consume(InStream& stream, stream::Sink& sink) {
    Status status = stream.StartSinking(threads_ ? static_cast<Driver&>(dispatcher_) : *this);
    if (status.ok()) sinks_[&stream] = std::move(sink);
    return status;
  }

  void End() {
    // The sinks are waited for in any case, so their time does not count against the source's.
    GiveUpOpenStreams();
    loop().Finish(*this, [&] { return sinks_.empty(); });
    loop().Tick();
    Shutdown();
    WaitUntilEnded([&] { return stopped(); });
    std::shared_ptr<Workers> last = std::move(threads_);
    const Loop::Unlock unlock(loop());
    last = nullptr;
  }

 private:
  // Handing a job to a thread needs no callback, so any thread that moves the network can do it.
  struct Dispatcher final : Driver {
    explicit Dispatcher(ReceiverDriver& receiver)
        : Driver(receiver.loop(), Runs::kChores), receiver(receiver) {}

    void Deliver(Output& output) override {
      auto& stream = static_cast<InStream&>(output.owner);
      std::optional<SinkJob> job = stream.NextJob();
      if (!job) return;
      Callback<void()> work = [self = &receiver, sink = &receiver.sinks_.at(&stream),
                               job = std::move(job)]() mutable { self->Work(*sink, job); };
      std::shared_ptr<Workers> threads = receiver.threads_;
      const Loop::Unlock unlock(loop());
      std::exchange(threads, nullptr)->Run(std::move(work));
    }

    ReceiverDriver& receiver;
  };

  // Without the lock.
  static Status Perform(stream::Sink& sink, const SinkJob& job) try {
    if (!job.size) return sink.write(job.offset, Bytes(job.buffer->data(), job.bytes));
    const stream::Sink last = std::exchange(sink, {});
    return last.finish ? last.finish(*job.size) : Status();
  } catch (const std::exception& error) {
    return {Code::kHandlerFailed, std::string("the sink threw: ") + error.what()};
  } catch (...) {
    return {Code::kHandlerFailed, "the sink threw something that is not an exception"};
  }

  void OnJobDone(SinkJob job, const Status& status) {
    InStream& stream = *job.stream;
    if (job.size) sinks_.erase(&stream);
    stream.OnJobDone(std::move(job), status);
  }

  // On an I/O thread. It takes the stream's next job itself, as the loop may not be driven.
  void Work(stream::Sink& sink, std::optional<SinkJob>& job) {
    while (job) {
      const Status status = Perform(sink, *job);
      const Entry entry(loop());
      InStream& stream = *job->stream;
      OnJobDone(std::move(*job), status);
      job = stream.NextJob();
    }
  }

  void Deliver(Output& output) override {
    auto& stream = static_cast<InStream&>(output.owner);
    if (output.kind == InStream::kAnnouncement) {
      auto incoming = Access::Wrap<stream::Incoming>(loop(), stream, [](Loop&, InStream& dropped) {
        dropped.Fail({Code::kHandlerFailed, "the receiver dropped the stream unanswered"});
      });
      incoming.name_ = stream.name();
      CallUser([&] { callbacks(std::move(incoming)); });
    } else if (std::optional<SinkJob> job = stream.NextJob()) {
      Status status;
      CallUser([&, &sink = sinks_.at(&stream)] { status = Perform(sink, *job); });
      OnJobDone(std::move(*job), status);
    }
  }

  std::map<const InStream*, stream::Sink> sinks_;  // Until they have finished.
  std::shared_ptr<Workers> threads_;
  Dispatcher dispatcher_{*this};
};

}  // namespace internal

namespace stream {

using internal::Enter;
using internal::InStream;
using internal::Loop;
using internal::ReceiverDriver;

Result<size_t> Reader::Read(std::span<std::byte> into, Duration timeout) {
  return Enter(handle_, [&](InStream& stream, Loop& loop) -> Result<size_t> {
    if (into.empty())
      return Status(Code::kInvalidArgument, "there is no room to read into; give some");
    if (loop.Drive(loop.core().After(timeout), [&] { return stream.CanRead(); }))
      return stream.Read(into);
    return internal::Failure(Code::kTimeout, "byte {} of the stream did not come within {}",
                             stream.waiting()->position(), internal::FormatDuration(timeout));
  });
}

void Incoming::Refuse(std::string_view reason) {
  Enter(handle_, [&](InStream& stream) {
    stream.Fail({Code::kHandlerFailed, std::string(reason)});
    internal::Access::Unbind(handle_);
  });
}

Status Incoming::Consume(Sink sink) {
  return Enter(handle_, [&](InStream& stream) {
    if (!sink.write) return internal::EmptyCallback("sink.write");
    internal::Access::Unbind(handle_);
    return static_cast<ReceiverDriver&>(stream.receiver()).Consume(stream, sink);
  });
}

Result<Reader> Incoming::Read() {
  return Enter(handle_, [&](InStream& stream, Loop& loop) -> Result<Reader> {
    internal::Access::Unbind(handle_);
    if (Status status = stream.StartReading(); !status.ok()) return status;
    return internal::Access::Wrap<Reader>(loop, stream, [](Loop&, InStream& dropped) {
      dropped.Fail({Code::kHandlerFailed, "the reader stopped before the end"});
    });
  });
}

Result<Receiver> Receiver::Start(Engine& engine, ReceiverOptions options,
                                 std::function<void(Incoming)> on_stream) {
  return Enter(engine, [&](Loop& loop) -> Result<Receiver> {
    if (!on_stream) return internal::EmptyCallback("on_stream");
    auto& receiver = internal::New<ReceiverDriver>(loop, std::move(options));
    if (Status status = receiver.Start(); !status.ok()) return status;
    receiver.callbacks = std::move(on_stream);
    return internal::Access::Wrap<Receiver>(loop, receiver,
                                            [](Loop&, ReceiverDriver& ending) { ending.End(); });
  });
}

}  // namespace stream
}  // namespace fenceline
