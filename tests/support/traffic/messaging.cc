#include <fenceline/messaging.h>

#include "tests/support/traffic/kinds.h"

namespace fenceline::test {
namespace {

class MessagingTraffic final : public Traffic {
 public:
  MessagingTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options) {
    awaited_ = 1 + static_cast<int>(held_.size());
    messaging::Options shared = MessagingOptions(options);
    shared.shared_buffers = messaging::ReceiveBuffers::Create(far, 2, size_ + 64).value();
    Keep(AddPart("ReceiveBuffers", far_), shared.shared_buffers);
    Keep(listener_part_, messaging::Listener::Start(far, shared, [this](auto request) {
                           Answer(std::move(request));
                         }).value());
    connection_ = Dial(connection_part_, "");
    for (size_t i = 0; i < held_.size(); ++i) Dial(waiting_part_, "wait");
    AddPart("Close()", near_).end = [this] {
      if (const auto use = Use({&connection_part_})) connection_->Close();
    };
  }

  void Submit() override {
    const auto use = Use({&connection_part_, near_.memory_part});
    if (!use) return;
    const Bytes all(payload());
    const size_t key = Promise(connection_part_, "on_sent");
    const Status status = connection_->SendZeroCopy({0, 0, near_.memory, {&all, 1}}, key);
    Made(key, status);
    Accepted(status);
    Accepted(connection_->Send({.data = std::string(size_, 'x')}));
    Accepted(connection_->Coalesce({.data = "xxx"}));
  }

  Status Exercise() override {
    far_end_.load()->Pause();
    connection_->Flush();
    const Status status = far_end_.load()->Send({.data = std::string(2 * size_, 'x')});
    Accepted(status);
    far_end_.load()->Resume();
    return status.code() == Code::kBusy ? Status() : status;
  }

  void CallInherited() override {
    const messaging::Message message{.data = "child"};
    FL_EXPECT_CLOSED(messaging::ReceiveBuffers::Create(near_.engine, 1, 64));
    FL_EXPECT_CLOSED(messaging::Listener::Start(near_.engine, {}, kIgnore));
    FL_EXPECT_CLOSED(messaging::Connection::Connect(near_.engine, far_.address, {}));
    FL_EXPECT_CLOSED(connection_->Send(message));
    FL_EXPECT_CLOSED(connection_->Coalesce(message));
    FL_EXPECT_CLOSED(connection_->Coalesce({&message, 1}));
    FL_EXPECT_CLOSED(connection_->SendZeroCopy({.memory = near_.memory}, 0));
    FL_EXPECT_CLOSED(held_[0]->Accept({}));
    held_[1]->Refuse("child");
    connection_->Flush();
    connection_->Pause();
    connection_->Resume();
    connection_->Close();
  }

 private:
  messaging::Handlers HandlersFor(Part& part, size_t last) {
    const auto on_message = [this, &part](const messaging::Message& message) {
      Heard(part, "on_message");
      CheckBytes(message.data.text());
      Answered({});
    };
    const auto on_last = [this, last](const Status& /*why*/) { Kept(last); };
    return {.on_established = [this, &part] { Heard(part, "on_established"); },
            .on_refused = on_last,
            .on_message = on_message,
            .on_sent = [this](uint64_t key, const Status& /*status*/) { Kept(key); },
            .on_writable = [this, &part] { Heard(part, "on_writable"); },
            .on_gap = [this, &part](const messaging::Gap& /*gap*/) { Heard(part, "on_gap"); },
            .on_closed = on_last};
  }

  messaging::Connection* Dial(Part& part, std::string_view greeting) {
    const size_t last = Promise(part, "on_closed or on_refused");
    Made(last, {});
    return Keep(part,
                messaging::Connection::Connect(near_.engine, far_.address, HandlersFor(part, last),
                                               MessagingOptions(options_), greeting)
                    .value());
  }

  void Answer(messaging::Request request) {
    Heard(listener_part_, "on_request");
    const bool waits = !request.greeting().empty();
    const auto use = Use({waits ? &requests_part_ : &accepted_part_});
    if (!use) return;
    if (waits) {
      held_[holds_++ % held_.size()] = Keep(requests_part_, std::move(request));
    } else {
      const size_t last = Promise(accepted_part_, "on_closed");
      Result<messaging::Connection> accepted = request.Accept(HandlersFor(accepted_part_, last));
      if (!Made(last, accepted.status())) return;
      far_end_ = Keep(accepted_part_, std::move(*accepted));
    }
    --awaited_;
  }

  Part& listener_part_ = AddPart("Listener", far_);
  Part& accepted_part_ = AddPart("far Connection", far_);
  Part& requests_part_ = AddPart("Requests", far_);
  Part& connection_part_ = AddPart("near Connection", near_, Frees::kMemory);
  Part& waiting_part_ = AddPart("unanswered Connections", near_);
  messaging::Connection* connection_ = nullptr;
  // Empty until there is one.
  messaging::Connection none_;
  std::atomic<messaging::Connection*> far_end_ = &none_;
  std::array<messaging::Request*, 2> held_{};
  size_t holds_ = 0;
};

}  // namespace

std::unique_ptr<Traffic> StartMessagingTraffic(Engine& near, Engine& far,
                                               const TrafficOptions& options) {
  return std::make_unique<MessagingTraffic>(near, far, options);
}

}  // namespace fenceline::test
