#include "bindings/python/native/inbox.h"
#include "bindings/python/native/operation.h"

namespace fenceline::python {
namespace {

using stream::Incoming;

// The library's blocking write cannot be interrupted, so this one tries again until all has fitted.
// Its fields are guarded by the GIL.
class Writing {
 public:
  Writing(Handle<stream::Source>& source, const std::string& name, double timeout)
      : timeout_(Seconds(timeout)), writer_(Share(source.Use()->Open(name))) {}

  size_t Write(Hub& hub, const py::handle& data, std::optional<uint64_t> offset) {
    const View view(data);
    if (ended_) throw Error({Code::kClosed, "the stream is closed; open a new one"});
    const uint64_t start = offset.value_or(size_);
    const uint64_t end = start + view.bytes().size();
    // All of it at once, so that appends of other threads come after it.
    if (!offset) size_ = end;
    struct UnderWay {
      ~UnderWay() { --writes; }
      int& writes;
    } const under_way{++writes_};
    // One that is refused here has written nothing, and leaves the stream as it was.
    const size_t written = TryToWrite(start, view.bytes());
    size_ = std::max(size_, end);
    try {
      WriteRest(hub, start + written, view.bytes().subspan(written));
    } catch (const Error& error) {
      Abort({error.code(), error.what()});
      throw;
    } catch (const py::error_already_set&) {
      Abort({Code::kCancelled, "a write was interrupted, as by Ctrl-C"});
      throw;
    }
    return view.bytes().size();
  }

  py::object Finish(py::object pending) {
    ended_ = true;
    if (writes_ > 0) Abort({Code::kInvalidArgument, "the stream was closed during a write"});
    return Operation::Start(std::move(pending), [&](const CompletionPtr& completion) {
      Check(writer_->Use()->Close([completion](const Status& status) {
        completion->Fail(status);
        completion->Finish(Pack(status));
      }));
      return Operation::Canceller([weak = std::weak_ptr(writer_)] {
        const Shared<stream::Writer> alive = weak.lock();
        return alive != nullptr && AbortIfOpen(*alive, {Code::kCancelled, "it was cancelled"});
      });
    });
  }

  void GiveUp(const std::string& reason) {
    ended_ = true;
    Abort({Code::kCancelled, reason});
  }

  void Close() { writer_->Close(); }
  bool ended() const { return ended_; }

 private:
  static bool AbortIfOpen(Handle<stream::Writer>& writer, const Status& reason) {
    const auto open = writer.TryToUse();
    if (open.object != nullptr) open->Abort(reason);
    return open.object != nullptr;
  }

  void Abort(const Status& reason) {
    const WithoutGil released;
    AbortIfOpen(*writer_, reason);
  }

  size_t TryToWrite(uint64_t offset, Bytes bytes) {
    const WithoutGil released;
    return writer_->Use()->TryWriteAt(offset, bytes).value();
  }

  void WriteRest(Hub& hub, uint64_t offset, Bytes rest) {
    Signal never;
    for (Duration deadline = hub.Deadline(timeout_); !rest.empty();) {
      hub.Wait(never, 0, std::chrono::milliseconds(1));
      const size_t written = TryToWrite(offset, rest);
      offset += written;
      rest = rest.subspan(written);
      if (written > 0) {
        deadline = hub.Deadline(timeout_);
      } else if (hub.now() >= deadline) {
        throw Error({Code::kTimeout,
                     "the receiver took nothing within the source's timeout; check that it runs, "
                     "and that it answers and reads the stream"});
      }
    }
  }

  const Duration timeout_;
  const Shared<stream::Writer> writer_;
  uint64_t size_ = 0;
  int writes_ = 0;
  bool ended_ = false;
};

size_t ReadInto(Handle<stream::Reader>& self, Hub& hub, const py::handle& into,
                std::optional<double> timeout) {
  const View view(into, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
  const std::span room(static_cast<std::byte*>(view.buffer().buf), view.bytes().size());
  const Duration deadline = hub.Deadline(TimeoutOf(timeout));
  for (Signal never;;) {
    hub.Wait(never, 0, Duration::zero());  // For Ctrl-C, and a simulation's callbacks.
    hub.CheckCanMove(deadline == kForever);
    const Duration began = hub.now();
    const Duration nap = std::clamp(deadline - began, Duration::zero(), kNap);
    const WithoutGil released;
    const Result<size_t> count = self.Use()->Read(room, nap);
    if (count.status().code() != Code::kTimeout) return count.value();
    // A stream that has itself timed out says so at once.
    if (hub.now() - began < nap / 2) throw Error(count.status());
    if (hub.now() >= deadline)
      throw Error({Code::kTimeout, "no byte of the stream came within the timeout; read again"});
  }
}

Shared<stream::Receiver> StartReceiver(Handle<Engine>& engine, const InboxPtr& inbox,
                                       const std::string& service, size_t chunks,
                                       const std::string& spill_folder, uint64_t max_spill_bytes,
                                       double timeout) {
  const stream::ReceiverOptions options{.service = service,
                                        .chunks = chunks,
                                        .spill_folder = spill_folder,
                                        .timeout = Seconds(timeout),
                                        .max_spill_bytes = max_spill_bytes};
  const auto on_stream = [inbox](Incoming incoming) {
    const std::string name = incoming.name();
    inbox->Add(0, Inbox::Kind::kMessage, std::make_shared<Incoming>(std::move(incoming)), name);
    inbox->Trim(stream::kMaxOpenStreams);  // One that is dropped is refused.
  };
  const auto end = [inbox] {
    inbox->End({});
    inbox->Trim(0);
  };
  return Share(stream::Receiver::Start(*engine.Use(), options, on_stream), {.after = end});
}

// It is taken with the GIL, so that only one thread answers it.
template <typename Answer>
auto AnswerOnce(Incoming& self, const Answer& answer) {
  Incoming taken = std::move(self);
  const WithoutGil released;
  return answer(taken);
}

void DefineIncoming(py::module_& module) {
  py::class_<Incoming, std::shared_ptr<Incoming>>(module, "Incoming")
      .def("read",
           [](Incoming& self) {
             return AnswerOnce(self, [](Incoming& taken) { return Share(taken.Read()); });
           })
      .def("save_to",
           [](Incoming& self, const std::string& path, const InboxPtr& result) {
             const auto on_done = [result](const Status& status) { result->End(status); };
             AnswerOnce(self, [&](Incoming& taken) { Check(taken.SaveTo(path, on_done)); });
           })
      .def("refuse", [](Incoming& self, const std::string& reason) {
        AnswerOnce(self, [&](Incoming& taken) { taken.Refuse(reason); });
      });
}

}  // namespace

void DefineStream(py::module_& module) {
  py::class_<Writing>(module, "Writer")
      .def("write", &Writing::Write)
      .def("finish", &Writing::Finish)
      .def("ended", &Writing::ended)
      .def("abort", &Writing::GiveUp)
      .def("close", &Writing::Close);
  Class<stream::Source>(module, "Source")
      .def(
          "open",
          [](Handle<stream::Source>& self, const std::string& name, double timeout) {
            return std::make_unique<Writing>(self, name, timeout);
          },
          kUnlocked);
  module.def(
      "connect_source",
      [](Handle<Engine>& engine, const std::string& address, const std::string& service,
         size_t chunks, size_t chunk_bytes, uint32_t lanes, double timeout) {
        return Share(stream::Source::Connect(
            *engine.Use(), address, {service, chunks, chunk_bytes, lanes, Seconds(timeout)}));
      },
      kUnlocked);
  DefineIncoming(module);
  Class<stream::Reader>(module, "Reader").def("read_into", ReadInto);
  Class<stream::Receiver>(module, "Receiver");
  module.def("start_receiver", StartReceiver, kUnlocked);
}

}  // namespace fenceline::python
