#include <list>

#include "bindings/python/native/inbox.h"
#include "bindings/python/native/operation.h"

namespace fenceline::python {
namespace {

using messaging::Connection;
using messaging::Message;
using messaging::Subscriber;
using Kind = Inbox::Kind;
using Pieces = std::vector<py::object>;

// Nothing for back-pressure.
template <typename Value>
std::optional<Value> IfTaken(const Status& status, Value value) {
  if (status.code() == Code::kBusy) return std::nullopt;
  Check(status);
  return value;
}

std::function<void(const Message&)> IntoInbox(const InboxPtr& inbox) {
  return [inbox](const Message& message) {
    inbox->Add(message.data.size(), Kind::kMessage, std::string(message.data.text()), message.tag,
               message.status);
  };
}

// A zero-copy send's key is the address of its own reference to the Completion.
uint64_t KeyOf(const std::unique_ptr<CompletionPtr>& sent) {
  return reinterpret_cast<uintptr_t>(sent.get());
}

void OnSent(uint64_t key, const Status& status) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const std::unique_ptr<CompletionPtr> sent(reinterpret_cast<CompletionPtr*>(key));
  (*sent)->Fail(status);
  (*sent)->Finish(Pack(status));
}

messaging::Handlers HandlersOf(const InboxPtr& inbox) {
  const auto on_end = [inbox](const Status& status) { inbox->End(status); };
  return {.on_refused = on_end,
          .on_message = IntoInbox(inbox),
          .on_sent = OnSent,
          .on_writable = [inbox] { inbox->news->Fire(); },
          .on_gap = [inbox](const messaging::Gap& gap) { inbox->Add(gap); },
          .on_closed = on_end};
}

template <typename Source>
Shared<Source> Attached(const InboxPtr& inbox, Result<Source> made) {
  Shared<Source> source = Share(std::move(made), {.after = [inbox] { inbox->End({}); }});
  inbox->Attach(source);
  return source;
}

std::optional<bool> SendCopy(Handle<Connection>& self, const py::handle& data, uint64_t tag,
                             uint8_t status, bool coalesce) {
  const View view(data);
  const WithoutGil released;
  const Message message{tag, status, view.bytes()};
  return IfTaken(coalesce ? self.Use()->Coalesce(message) : self.Use()->Send(message), true);
}

py::object SendLent(Handle<Connection>& self, py::object pending, const Pinned& pinned,
                    const Pieces& objects, uint64_t tag, uint8_t status) {
  std::list<View> views;
  std::vector<Bytes> pieces;
  pieces.reserve(objects.size());
  for (const py::object& object : objects) pieces.push_back(views.emplace_back(object).bytes());
  return Operation::Start(std::move(pending), [&](const CompletionPtr& completion) {
    const auto memory = pinned.memory->Use();
    auto sent = std::make_unique<CompletionPtr>(completion);
    Check(self.Use()->SendZeroCopy({tag, status, memory.object, pieces}, KeyOf(sent)));
    std::ignore = sent.release();
    return Operation::Canceller();
  });
}

// A peer that wants to connect.
struct Caller {
  messaging::Request request;
  bool admitted = false;
};

// The oldest are the likeliest to have given up. One that is dropped is refused.
void Admit(Inbox& inbox, const std::shared_ptr<Caller>& caller) {
  constexpr size_t kMostCallers = 4096;
  if (std::exchange(caller->admitted, true)) return;
  inbox.Add(0, Kind::kMessage, caller, caller->request.peer(), caller->request.greeting());
  inbox.Trim(kMostCallers);
}

// With a port, Python screens the callers and admits them.
Shared<messaging::Listener> Listen(Handle<Engine>& engine, const InboxPtr& inbox,
                                   const PortPtr& port, const messaging::Options& options) {
  const auto on_request = [inbox, port](messaging::Request request) {
    const auto caller = std::make_shared<Caller>(Caller{std::move(request)});
    if (port == nullptr) return Admit(*inbox, caller);
    port->queue->Push({port, Pack(caller, caller->request.peer(), caller->request.greeting()),
                       2 * caller->request.greeting().size()});
  };
  Ending ending = EndingOf(CallbacksOf(port));
  ending.after = [inbox, withdraw = std::move(ending.after)] {
    if (withdraw) withdraw();
    inbox->End({});
    inbox->Trim(0);
  };
  return Share(messaging::Listener::Start(*engine.Use(), options, on_request), std::move(ending));
}

void DefineConnections(py::module_& module) {
  Class<Connection>(module, "Connection")
      .def("send", SendCopy)
      .def("send_zero_copy", SendLent)
      .def(
          "flush", [](Handle<Connection>& self) { self.Use()->Flush(); }, kUnlocked)
      .def("finish", [](Handle<Connection>& self) { self.Use()->Close(); }, kUnlocked);
  module.def(
      "dial",
      [](Handle<Engine>& engine, const messaging::Options& options, const std::string& address,
         const std::string& greeting, const InboxPtr& inbox) {
        return Attached(inbox, Connection::Connect(*engine.Use(), address, HandlersOf(inbox),
                                                   options, greeting));
      },
      kUnlocked);
  py::class_<Caller, std::shared_ptr<Caller>>(module, "Caller")
      .def(
          "accept",
          [](Caller& self, const InboxPtr& inbox) {
            return Attached(inbox, self.request.Accept(HandlersOf(inbox)));
          },
          kUnlocked)
      .def(
          "admit", [](const std::shared_ptr<Caller>& self, Inbox& inbox) { Admit(inbox, self); },
          kUnlocked)
      .def(
          "refuse", [](Caller& self, const std::string& reason) { self.request.Refuse(reason); },
          kUnlocked);
  Class<messaging::Listener>(module, "Listener");
  module.def("start_listener", Listen, kUnlocked);
}

// How many subscribers each tag has.
struct SubscriberCounts {
  std::mutex mutex;
  std::map<uint64_t, size_t> by_tag;
};

struct Publishing {
  messaging::Publisher publisher;
  std::shared_ptr<SubscriberCounts> counts;
};

Shared<Publishing> StartPublisher(Handle<Engine>& engine, const SignalPtr& room,
                                  const messaging::Options& options) {
  const auto counts = std::make_shared<SubscriberCounts>();
  const auto wake = [room] { room->Fire(); };
  const auto count = [counts](uint64_t tag, size_t subscribers) {
    const std::scoped_lock lock(counts->mutex);
    counts->by_tag[tag] = subscribers;
    if (subscribers == 0) counts->by_tag.erase(tag);
  };
  auto publisher = messaging::Publisher::Start(*engine.Use(), options,
                                               {.on_writable = wake, .on_subscription = count});
  return Share<Publishing>(Publishing{std::move(publisher).value(), counts}, {.after = wake});
}

size_t CountSubscribers(Handle<Publishing>& self, uint64_t tag) {
  const std::shared_ptr<SubscriberCounts> counts = self.Use()->counts;
  const std::scoped_lock lock(counts->mutex);
  const auto found = counts->by_tag.find(tag);
  return found != counts->by_tag.end() ? found->second : 0;
}

std::optional<size_t> Publish(Handle<Publishing>& self, const py::handle& data, uint64_t tag,
                              uint8_t status, bool coalesce) {
  const View view(data);
  const WithoutGil released;
  const Message message{tag, status, view.bytes()};
  const Result<messaging::Reach> reach =
      coalesce ? self.Use()->publisher.Coalesce(message) : self.Use()->publisher.Publish(message);
  return IfTaken(reach.status(), reach.ok() ? reach->queued : 0);
}

Shared<Subscriber> Subscribe(Handle<Engine>& engine, const InboxPtr& inbox,
                             const messaging::Options& options, const std::string& address,
                             bool drops) {
  messaging::SubscriberHandlers handlers{
      .on_message = IntoInbox(inbox),
      .on_subscription =
          [inbox](uint64_t tag, bool subscribed) {
            inbox->Add(0, Kind::kSubscription, tag, subscribed);
          },
      .on_dropped = [inbox](uint64_t count) { inbox->Add(0, Kind::kDropped, count); },
      .on_gap = [inbox] { inbox->Add(messaging::Gap()); },
      .on_refused = [inbox](const Status& status) { inbox->Add(0, Kind::kRefusal, status); }};
  return Attached(
      inbox, Subscriber::Connect(
                 *engine.Use(), address, std::move(handlers),
                 drops ? messaging::Overflow::kDrop : messaging::Overflow::kPushBack, options));
}

}  // namespace

void DefineMessaging(py::module_& module) {
  py::class_<Inbox, InboxPtr>(module, "Inbox")
      .def(py::init())
      .def_readonly("news", &Inbox::news)
      .def("take", &Inbox::Take)
      .def("unreported_end", &Inbox::UnreportedEnd);
  py::class_<messaging::Options>(module, "MessagingOptions")
      .def(py::init([](const std::string& service, size_t buffers, size_t buffer_bytes,
                       double flush_after, double connect_timeout, double send_timeout) {
        return messaging::Options{.service = service,
                                  .buffers = buffers,
                                  .buffer_bytes = buffer_bytes,
                                  .flush_after = Seconds(flush_after),
                                  .connect_timeout = Seconds(connect_timeout),
                                  .send_timeout = Seconds(send_timeout)};
      }));
  DefineConnections(module);
  using Self = Handle<Publishing>&;
  Class<Publishing>(module, "Publisher")
      .def("publish", Publish)
      .def("subscribers", CountSubscribers, kUnlocked)
      .def(
          "flush", [](Self self) { self.Use()->publisher.Flush(); }, kUnlocked)
      .def("backlog", [](Self self) { return self.Use()->publisher.backlog(); }, kUnlocked);
  module.def("start_publisher", StartPublisher, kUnlocked);
  Class<Subscriber>(module, "Subscriber")
      .def(
          "subscribe",
          [](Handle<Subscriber>& self, uint64_t tag) { Check(self.Use()->Subscribe(tag)); },
          kUnlocked)
      .def(
          "unsubscribe",
          [](Handle<Subscriber>& self, uint64_t tag) { Check(self.Use()->Unsubscribe(tag)); },
          kUnlocked);
  module.def("connect_subscriber", Subscribe, kUnlocked);
}

}  // namespace fenceline::python
