#include <list>

#include "bindings/python/native/native.h"

namespace fenceline::python {
namespace {

using messaging::Connection;
using messaging::Message;
using messaging::Publisher;
using messaging::Subscriber;
using Pieces = std::vector<py::object>;

// What has arrived and waits for Python. When that is much, its source is paused.
class Inbox {
 public:
  enum class Kind : uint8_t { kMessage, kGap, kDropped, kSubscription, kEnd };

  explicit Inbox(Port port) : port(std::move(port)) {}

  // The source must stay where it is until it is destroyed.
  template <typename Source>
  void Attach(Handle<Source>& source) {
    const std::scoped_lock lock(mutex_);
    pause_ = [object = source.Use().object] { object->Pause(); };
  }

  template <typename... Values>
  void Add(size_t bytes, Kind kind, Values... values) {
    constexpr size_t kOverheadBytes = 128;
    const std::scoped_lock lock(mutex_);
    if (items_.empty()) port();
    items_.emplace_back(bytes + kOverheadBytes, Pack(kind, std::move(values)...));
    bytes_ += items_.back().first;
    if (bytes_ <= kMostBytes || !pause_) return;
    paused_ = true;
    pause_();
  }

  void Add(const Message& message) {
    Add(message.data.size(), Kind::kMessage, std::string(message.data.text()), message.tag,
        message.status);
  }

  template <typename Source>
  py::object Take(Handle<Source>& source) {
    std::unique_lock lock(mutex_);
    if (items_.empty()) return py::none();
    const auto [bytes, item] = std::move(items_.front());
    items_.pop_front();
    bytes_ -= bytes;
    const bool resumes = bytes_ <= kMostBytes / 2 && std::exchange(paused_, false);
    lock.unlock();
    if (resumes) {
      const WithoutGil released;
      if (const auto open = source.TryToUse(); open.object != nullptr) open->Resume();
    }
    return item();
  }

  const Port port;  // With no values, it says that it is worth trying again.

 private:
  static constexpr size_t kMostBytes = size_t{4} << 20;

  std::mutex mutex_;
  std::deque<std::pair<size_t, Later>> items_;
  size_t bytes_ = 0;
  bool paused_ = false;
  std::function<void()> pause_;
};

using InboxPtr = std::shared_ptr<Inbox>;

messaging::Handlers HandlersOf(const InboxPtr& inbox) {
  const auto on_end = [inbox](const Status& status) {
    inbox->Add(0, Inbox::Kind::kEnd, status);
    inbox->port(status);
  };
  return {.on_refused = on_end,
          .on_message = [inbox](const Message& message) { inbox->Add(message); },
          .on_sent = [inbox](uint64_t key,
                             const Status& status) { inbox->port.queue->Push(key, status); },
          .on_writable = inbox->port,
          .on_gap =
              [inbox](const messaging::Gap& gap) {
                inbox->Add(0, Inbox::Kind::kGap, gap.first_unsure, gap.end_unsure);
              },
          .on_closed = on_end};
}

template <typename Source>
Shared<Source> Attached(Inbox& inbox, Result<Source> made) {
  Shared<Source> source = Share(std::move(made));
  inbox.Attach(*source);
  return source;
}

bool SendCopy(Handle<Connection>& self, const py::handle& data, uint64_t tag, uint8_t status,
              bool coalesce) {
  const View view(data);
  const WithoutGil released;
  const Message message{tag, status, view.bytes()};
  return Taken(coalesce ? self.Use()->Coalesce(message) : self.Use()->Send(message));
}

void SendLent(Handle<Connection>& self, Port& port, const Pinned& pinned, const Pieces& objects,
              uint64_t tag, uint8_t status) {
  std::list<View> views;
  std::vector<Bytes> pieces;
  pieces.reserve(objects.size());
  for (const py::object& object : objects) pieces.push_back(views.emplace_back(object).bytes());
  const WithoutGil released;
  const auto memory = pinned.memory->Use();
  Check(self.Use()->SendZeroCopy({tag, status, memory.object, pieces}, port.id));
  port.accepted = 0;
}

void DefineConnections(py::module_& module) {
  using messaging::Options;
  using messaging::Request;
  Class<Connection>(module, "Connection")
      .def("send", SendCopy)
      .def("send_zero_copy", SendLent)
      .def(
          "flush", [](Handle<Connection>& self) { self.Use()->Flush(); }, kUnlocked)
      .def(
          "finish", [](Handle<Connection>& self) { self.Use()->Close(); }, kUnlocked)
      .def("take", [](Handle<Connection>& self, Inbox& inbox) { return inbox.Take(self); });
  module.def(
      "dial",
      [](Handle<Engine>& engine, const InboxPtr& inbox, const Options& options,
         const std::string& address, const std::string& greeting) {
        return Attached(*inbox, Connection::Connect(*engine.Use(), address, HandlersOf(inbox),
                                                    options, greeting));
      },
      kUnlocked);
  py::class_<Request, std::shared_ptr<Request>>(module, "Caller")
      .def(
          "accept",
          [](Request& self, const InboxPtr& inbox) {
            return Attached(*inbox, self.Accept(HandlersOf(inbox)));
          },
          kUnlocked)
      .def("refuse", &Request::Refuse, kUnlocked);
  Class<messaging::Listener>(module, "Listener");
  module.def(
      "start_listener",
      [](Handle<Engine>& engine, const Port& port, const Options& options) {
        return Share(messaging::Listener::Start(*engine.Use(), options, [port](Request request) {
          const auto held = std::make_shared<Request>(std::move(request));
          port(held, held->peer(), held->greeting());
        }));
      },
      kUnlocked);
}

std::optional<size_t> Publish(Handle<Publisher>& self, const py::handle& data, uint64_t tag,
                              uint8_t status, bool coalesce) {
  const View view(data);
  const WithoutGil released;
  const Message message{tag, status, view.bytes()};
  const Result<messaging::Reach> reach =
      coalesce ? self.Use()->Coalesce(message) : self.Use()->Publish(message);
  return Taken(reach.status()) ? std::optional(reach->queued) : std::nullopt;
}

Shared<Subscriber> Subscribe(Handle<Engine>& engine, const InboxPtr& inbox,
                             const messaging::Options& options, const std::string& address,
                             bool drops) {
  using Kind = Inbox::Kind;
  messaging::SubscriberHandlers handlers{
      .on_message = [inbox](const Message& message) { inbox->Add(message); },
      .on_subscription =
          [inbox](uint64_t tag, bool subscribed) {
            inbox->Add(0, Kind::kSubscription, tag, subscribed);
          },
      .on_dropped = [inbox](uint64_t count) { inbox->Add(0, Kind::kDropped, count); },
      .on_gap = [inbox] { inbox->Add(0, Kind::kGap, 0, 0); }};
  return Attached(
      *inbox, Subscriber::Connect(
                  *engine.Use(), address, std::move(handlers),
                  drops ? messaging::Overflow::kDrop : messaging::Overflow::kPushBack, options));
}

}  // namespace

void DefineMessaging(py::module_& module) {
  py::class_<Inbox, InboxPtr>(module, "Inbox").def(py::init<Port>());
  py::class_<messaging::Options>(module, "MessagingOptions")
      .def(py::init([](const std::string& service, size_t buffers, size_t buffer_bytes,
                       double flush_after, double connect_timeout, double send_timeout) {
        return messaging::Options{service,
                                  buffers,
                                  buffer_bytes,
                                  {},
                                  Seconds(flush_after),
                                  Seconds(connect_timeout),
                                  Seconds(send_timeout)};
      }));
  DefineConnections(module);
  Class<Publisher>(module, "Publisher")
      .def("publish", Publish)
      .def(
          "flush", [](Handle<Publisher>& self) { self.Use()->Flush(); }, kUnlocked)
      .def("backlog", [](Handle<Publisher>& self) { return self.Use()->backlog(); }, kUnlocked);
  module.def(
      "start_publisher",
      [](Handle<Engine>& engine, const Port& port, const messaging::Options& options) {
        return Share(Publisher::Start(*engine.Use(), options, {.on_writable = port}));
      },
      kUnlocked);
  Class<Subscriber>(module, "Subscriber")
      .def(
          "subscribe",
          [](Handle<Subscriber>& self, uint64_t tag) { Check(self.Use()->Subscribe(tag)); },
          kUnlocked)
      .def(
          "unsubscribe",
          [](Handle<Subscriber>& self, uint64_t tag) { Check(self.Use()->Unsubscribe(tag)); },
          kUnlocked)
      .def("take", [](Handle<Subscriber>& self, Inbox& inbox) { return inbox.Take(self); });
  module.def("connect_subscriber", Subscribe, kUnlocked);
}

}  // namespace fenceline::python
