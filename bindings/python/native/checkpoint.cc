#include "bindings/python/native/interruptibly.h"

namespace fenceline::python {
namespace {

using checkpoint::Fetcher;
using checkpoint::Sender;

py::tuple TupleOf(const checkpoint::Progress& progress) {
  return Pack(progress.files, progress.bytes, progress.total_bytes, progress.bytes_sent,
              progress.name, progress.waiting_for)();
}

// A file that was fetched into memory.
struct Loaded {
  std::unique_ptr<std::byte[]> data;
  size_t bytes = 0;
};

// What its threads leave for Python, which reads it once it has ended.
struct Findings {
  const SignalPtr done = std::make_shared<Signal>();
  Status result;
  std::vector<checkpoint::Change> changes;
  std::map<std::string, std::shared_ptr<Loaded>> files;
};

template <typename Options>
std::shared_ptr<Findings> Observe(Options& options) {
  auto findings = std::make_shared<Findings>();
  options.on_done = [findings](const Status& status) {
    findings->result = status;
    findings->done->Fire();
  };
  return findings;
}

auto CollectChanges(const std::shared_ptr<Findings>& findings) {
  return [findings](const checkpoint::Change& change) { findings->changes.push_back(change); };
}

// A Sender, a Receiver or a Fetcher. Its own fields are guarded by the GIL.
template <typename Kind>
class Work {
 public:
  // Without the GIL.
  Work(Result<Kind> started, std::shared_ptr<Findings> findings, Ending ending = {})
      : findings_(std::move(findings)), handle_(std::move(started).value(), std::move(ending)) {}

  static auto Define(py::module_& module, const char* name) {
    return py::class_<Work>(module, name)
        .def("close", &Work::Close)
        .def("cancel", &Work::Cancel, kUnlocked)
        .def("progress", [](Work& self) { return TupleOf(self.progress()); })
        .def_property_readonly("done", [](const Work& self) { return self.findings_->done; })
        .def("status", [](const Work& self) { return ToPython(self.ended().result); })
        .def("changes", &Work::changes)
        .def("files", &Work::files);
  }

  template <typename Action>
  auto Do(const Action& action) {
    const WithoutGil released;
    return action(*handle_.Use());
  }

  // Until it closes.
  Bytes Borrow(const py::handle& data) { return views_.emplace_back(data).bytes(); }

 private:
  void Cancel() {
    if (const auto open = handle_.TryToUse(); open.object != nullptr) open->Cancel();
  }

  void Close() {
    progress();
    handle_.Close();
    views_.clear();
  }

  const checkpoint::Progress& progress() {
    std::optional<checkpoint::Progress> now;
    {
      const WithoutGil released;
      if (const auto open = handle_.TryToUse(); open.object != nullptr) now = open->progress();
    }
    if (now) progress_ = std::move(*now);
    return progress_;
  }

  const Findings& ended() const {
    if (findings_->done->count() > 0) return *findings_;
    throw Error({Code::kBusy, "it has not ended; wait for its result() first"});
  }

  py::list changes() const {
    py::list all;
    for (const auto& [path, is_deletion, bytes] : ended().changes)
      all.append(Pack(path, is_deletion, bytes)());
    return all;
  }

  py::dict files() const {
    py::dict all;
    for (const auto& [path, loaded] : ended().files) all[py::bytes(path)] = loaded;
    return all;
  }

  const std::shared_ptr<Findings> findings_;
  checkpoint::Progress progress_;
  std::list<View> views_;
  Handle<Kind> handle_;
};

// Python's threads may share a file object, and the library's is for one at a time.
class FileWriting {
 public:
  explicit FileWriting(checkpoint::Writer writer) : writer_(std::move(writer)) {}

  size_t Write(const py::handle& data) {
    const View view(data);
    std::unique_lock lock(mutex_, std::defer_lock);
    for (Bytes rest = view.bytes();; CheckSignals()) {
      const WithoutGil released;
      if (!lock && !lock.try_lock_for(kNap)) continue;
      rest = rest.subspan(writer_.WriteFor(rest, kNap).value());
      if (rest.empty()) return view.bytes().size();
    }
  }

  void Close() {
    const std::scoped_lock lock(mutex_);
    Check(writer_.Close());
  }

 private:
  std::timed_mutex mutex_;
  checkpoint::Writer writer_;
};

auto StartSender(Handle<Engine>& engine, const std::string& address, const std::string& name,
                 std::optional<uint32_t> rank, uint8_t links,
                 const std::vector<std::string>& exclude, double timeout,
                 std::optional<double> rank_timeout, size_t buffer_bytes, bool dry_run) {
  checkpoint::SendOptions options{name,
                                  rank,
                                  static_cast<checkpoint::Links>(links),
                                  exclude,
                                  Seconds(timeout),
                                  TimeoutOf(rank_timeout),
                                  buffer_bytes};
  const std::shared_ptr<Findings> findings = Observe(options);
  if (dry_run) options.on_change = CollectChanges(findings);
  return std::make_unique<Work<Sender>>(Sender::Start(*engine.Use(), address, std::move(options)),
                                        findings);
}

auto StartCheckpointReceiver(Handle<Engine>& engine, const PortPtr& news, const std::string& folder,
                             uint32_t senders, uint8_t extras, bool keep_listening, uint32_t keep,
                             double timeout) {
  checkpoint::ReceiveOptions options{senders, static_cast<checkpoint::Extras>(extras),
                                     keep_listening, keep, Seconds(timeout)};
  const std::shared_ptr<Findings> findings = Observe(options);
  if (news != nullptr) {
    options.on_checkpoint = [news](const Status& status, const checkpoint::Progress& progress) {
      Post(news, status, progress.files, progress.bytes, progress.total_bytes, progress.bytes_sent,
           progress.name, progress.waiting_for);
    };
  }
  return std::make_unique<Work<checkpoint::Receiver>>(
      checkpoint::Receiver::Start(*engine.Use(), folder, std::move(options)), findings,
      EndingOf(CallbacksOf(news)));
}

auto StartFetcher(Handle<Engine>& engine, const std::string& address,
                  const std::optional<std::string>& folder, const std::string& name,
                  std::optional<uint32_t> rank, const std::vector<std::string>& paths,
                  const std::vector<std::string>& exclude, uint8_t extras, double timeout,
                  bool dry_run) {
  checkpoint::FetchOptions options{
      name, rank, paths, exclude, static_cast<checkpoint::Extras>(extras), Seconds(timeout)};
  const std::shared_ptr<Findings> findings = Observe(options);
  if (dry_run) options.on_change = CollectChanges(findings);
  const auto place = [findings](const std::string& path, uint64_t size) {
    const auto loaded = findings->files[path] =
        std::make_shared<Loaded>(Loaded{std::make_unique_for_overwrite<std::byte[]>(size), size});
    return std::span(loaded->data.get(), size);
  };
  const Fetcher::Memory memory{place, [findings] { findings->files.clear(); }};
  return std::make_unique<Work<Fetcher>>(
      folder ? Fetcher::Start(*engine.Use(), address, *folder, std::move(options))
             : Fetcher::Start(*engine.Use(), address, memory, std::move(options)),
      findings);
}

py::list ListCheckpoints(Handle<Engine>& engine, const std::string& address, double timeout) {
  using All = std::vector<checkpoint::Stored>;
  py::list list;
  for (const checkpoint::Stored& each :
       Interruptibly<All>(engine, [&](Engine& open, const std::stop_token& stop) {
         return checkpoint::List(open, address, Seconds(timeout), stop);
       })) {
    const double time = std::chrono::duration<double>(each.time.time_since_epoch()).count();
    list.append(Pack(each.name, each.senders, each.files, each.bytes, time)());
  }
  return list;
}

void DefineSender(py::module_& module) {
  using Self = Work<Sender>&;
  using Text = const std::string&;
  Work<Sender>::Define(module, "Sender")
      .def("add_path",
           [](Self self, Text source, Text path) {
             Check(self.Do([&](Sender& sender) { return sender.AddPath(source, path); }));
           })
      .def("add_paths",
           [](Self self, const std::vector<std::string>& sources) {
             Check(self.Do([&](Sender& sender) { return sender.AddPaths(sources); }));
           })
      .def("add_buffer",
           [](Self self, Text path, const py::handle& data) {
             const Bytes bytes = self.Borrow(data);
             Check(self.Do([&](Sender& sender) { return sender.AddMemory(path, bytes); }));
           })
      .def("open",
           [](Self self, Text path) {
             return std::make_unique<FileWriting>(
                 self.Do([&](Sender& sender) { return sender.Open(path); }).value());
           })
      .def("commit", [](Self self) { Check(self.Do(std::mem_fn(&Sender::Commit))); })
      .def("abort",
           [](Self self, Text reason) { self.Do([&](Sender& sender) { sender.Abort(reason); }); });
  py::class_<FileWriting>(module, "FileWriter")
      .def("write", &FileWriting::Write)
      .def("close", &FileWriting::Close, kUnlocked);
  module.def("start_sender", StartSender, kUnlocked);
}

}  // namespace

void DefineCheckpoint(py::module_& module) {
  DefineSender(module);
  Work<checkpoint::Receiver>::Define(module, "CheckpointReceiver");
  module.def("start_checkpoint_receiver", StartCheckpointReceiver, kUnlocked);
  py::class_<Loaded, std::shared_ptr<Loaded>>(module, "Loaded", py::buffer_protocol())
      .def_buffer([](Loaded& self) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(self.data.get()),
                               static_cast<py::ssize_t>(self.bytes));
      });
  Work<Fetcher>::Define(module, "Fetcher");
  module.def("start_fetcher", StartFetcher, kUnlocked);
  module.def("list_checkpoints", ListCheckpoints);
}

}  // namespace fenceline::python
