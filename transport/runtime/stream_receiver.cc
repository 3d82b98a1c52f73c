#include <fenceline/stream.h>

#include <deque>
#include <set>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/workers.h"
#include "transport/runtime/driver.h"
#include "transport/stream/receiver.h"

namespace fenceline {
namespace internal {

class ReceiverDriver final : public Hosted<StreamReceiver, std::function<void(stream::Incoming)>> {
 public:
  ReceiverDriver(Loop& loop, stream::ReceiverOptions options)
      : Hosted(loop, std::move(options)),
        stuck_timer_(core().timers(), [this] { OnStuckTimer(); }) {
    if (this->options().io_threads > 0 && !loop.host().has_virtual_time())
      threads_ =
          std::make_shared<Workers>(this->options().io_threads + kExtraThreads, "fenceline-io");
  }

  // Takes `sink` only if it succeeds.
  Status Consume(InStream& stream, stream::Sink& sink) {
    Status status = stream.StartSinking(threads_ ? static_cast<Driver&>(dispatcher_) : *this);
    if (status.ok()) sinks_[&stream].sink = std::move(sink);
    return status;
  }

  void End() {
    // The sinks are waited for in any case, so their time does not count against the source's.
    GiveUpOpenStreams();
    loop().Finish(*this, [&] { return sinks_.empty(); });
    stuck_timer_.Cancel();
    loop().Tick();
    Shutdown();
    WaitUntilEnded([&] { return stopped(); });
    std::shared_ptr<Workers> last = std::move(threads_);
    const Loop::Unlock unlock(loop());
    last = nullptr;
  }

 private:
  // For streams that find every thread stuck in the sinks of others.
  static constexpr size_t kExtraThreads = 64;

  struct Sinking {
    stream::Sink sink;
    size_t running = 0;
    bool waits = false;
  };

  // Handing a job to a thread needs no callback, so any thread that moves the network can do it.
  struct Dispatcher final : Driver {
    explicit Dispatcher(ReceiverDriver& receiver)
        : Driver(receiver.loop(), Runs::kChores), receiver(receiver) {}

    void Deliver(Output& output) override {
      receiver.Queue(static_cast<InStream&>(output.owner));
      std::optional<SinkJob> job = receiver.TakeJob();
      if (!job) return;
      Callback<void()> work = receiver.WorkOn(std::move(*job));
      std::shared_ptr<Workers> threads = receiver.threads_;
      const Loop::Unlock unlock(loop());
      std::exchange(threads, nullptr)->Run(std::move(work));
    }

    ReceiverDriver& receiver;
  };

  void Queue(InStream& stream) {
    if (stream.has_jobs() && !std::exchange(sinks_.at(&stream).waits, true))
      waiting_.emplace_back(stream);
  }

  // Streams take turns. In place of a thread that is stuck, another serves those that have none;
  // but whoever asks for one thread may be counting on needing no lock.
  std::optional<SinkJob> TakeJob() {
    const size_t threads = options().io_threads;
    const TimePoint stuck_since = core().now() - core().settings().stall_timeout;
    const size_t moving = std::distance(jobs_began_.upper_bound(stuck_since), jobs_began_.end());
    const bool is_extra = jobs_began_.size() >= threads;
    const bool has_thread = !is_extra || (threads > 1 && moving < threads &&
                                          jobs_began_.size() < threads + kExtraThreads);
    const auto next = !has_thread
                          ? waiting_.end()
                          : std::ranges::find_if(waiting_, [&](const Shared<InStream>& stream) {
                              return !is_extra || sinks_.at(stream.get()).running == 0;
                            });
    if (next == waiting_.end()) {
      WatchThreads();
      return std::nullopt;
    }
    const Shared<InStream> stream = std::move(*next);
    waiting_.erase(next);
    Sinking& sinking = sinks_.at(stream.get());
    sinking.waits = false;
    ++sinking.running;
    jobs_began_.insert(core().now());
    std::optional<SinkJob> job = stream->NextJob();
    Queue(*stream);
    WatchThreads();
    return job;
  }

  void WatchThreads() {
    if (waiting_.empty() || stuck_timer_.pending()) return;
    stuck_timer_.Set(core().After(core().settings().max_backoff));
  }

  // There are threads, so no job can run in this call.
  void OnStuckTimer() {
    while (std::optional<SinkJob> job = TakeJob()) threads_->Run(WorkOn(std::move(*job)));
  }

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

  // For an I/O thread. It takes the next job itself, as the loop may not be driven.
  Callback<void()> WorkOn(SinkJob first) {
    stream::Sink* sink = &sinks_.at(first.stream.get()).sink;
    return [this, sink, began = core().now(), job = std::optional(std::move(first))]() mutable {
      while (job) {
        const Status status = Perform(*sink, *job);
        const Entry entry(loop());
        InStream& stream = *job->stream;
        --sinks_.at(&stream).running;
        jobs_began_.erase(jobs_began_.find(std::exchange(began, core().now())));
        OnJobDone(std::move(*job), status);
        Queue(stream);
        job = TakeJob();
        if (job) sink = &sinks_.at(job->stream.get()).sink;
      }
    };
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
      CallUser([&, &sink = sinks_.at(&stream).sink] { status = Perform(sink, *job); });
      OnJobDone(std::move(*job), status);
    }
  }

  std::map<const InStream*, Sinking> sinks_;  // Until they have finished.
  std::deque<Shared<InStream>> waiting_;      // They have jobs.
  std::multiset<TimePoint> jobs_began_;       // Those that are running.
  Timer stuck_timer_;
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
                             stream.waiting()->position(), internal::RoundDuration(timeout));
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
