// What each transport does as a Traffic.
#include <fenceline/pubsub.h>
#include <fenceline/rpc.h>
#include <fenceline/stream.h>
#include <fenceline/token.h>

#include <stdexcept>

#include "tests/support/traffic.h"

#define FL_EXPECT_CLOSED(...) ExpectClosed(#__VA_ARGS__, StatusOf(__VA_ARGS__))

namespace fenceline::test {
namespace {

Status StatusOf(const Status& status) { return status; }
Status StatusOf(const auto& result) { return result.status(); }

constexpr auto kIgnore = [](const auto&... /*args*/) {};

class RpcTraffic final : public Traffic {
 public:
  RpcTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options) {
    awaited_ = static_cast<int>(held_.size());
    server_ = Keep(server_part_, rpc::Server::Start(far, {}, [this](rpc::Request request) {
                                   Serve(std::move(request));
                                 }).value());
    client_ = Keep(client_part_, rpc::Client::Connect(near, {.shards = {far_.address},
                                                             .lanes = 1,
                                                             .slots_per_lane = 6,
                                                             .request_bytes = size_,
                                                             .response_bytes = size_})
                                     .value());
    for (uint32_t method = 1; method <= held_.size(); ++method)
      held_id_ = client_->Start({.method = method, .timeout = kForever}, kIgnore).value();
  }

  void Submit() override {
    const auto use = Use({&client_part_, near_.memory_part});
    if (!use) return;
    const size_t answer = Promise(client_part_, "on_response");
    const size_t release = Promise(client_part_, "on_released", Due::kInTheEnd);
    const auto on_response = [this, answer](const rpc::Response& response) {
      Kept(answer);
      CheckBytes(response.data.text());
      Answered(response.status);
    };
    const Status status =
        client_->Start(Call(), on_response, [this, release] { Kept(release); }).status();
    Made(answer, status);
    Made(release, status);
    Accepted(status);
  }

  Status Exercise() override {
    rpc::Future future = client_->Submit(Call());
    const Status invoked = client_->Invoke(Call()).status;
    const Status submitted = future.get().status;
    return invoked.ok() ? submitted : invoked;
  }

  void CallInherited() override {
    FL_EXPECT_CLOSED(rpc::Client::Connect(near_.engine, {.shards = {far_.address}}));
    FL_EXPECT_CLOSED(rpc::Server::Start(near_.engine, {}, kIgnore));
    FL_EXPECT_CLOSED(client_->Start(Call(), kIgnore));
    FL_EXPECT_CLOSED(client_->Invoke(Call()).status);
    FL_EXPECT_CLOSED(client_->Submit(Call()).get().status);
    FL_EXPECT_CLOSED(client_->WaitUntilReady(kForever));
    if (client_->Cancel(held_id_)) Violate("a child cancelled its parent's call");
    FL_EXPECT_CLOSED(server_->Drain(kForever));
    FL_EXPECT_CLOSED(held_[0]->Reply("child"));
    FL_EXPECT_CLOSED(held_[1]->Gather(*far_.memory, {}));
    FL_EXPECT_CLOSED(held_[2]->Fail("child"));
  }

 private:
  rpc::Call Call() const {
    return {.request = payload(), .timeout = options_.timeout, .memory = near_.memory};
  }

  void Serve(rpc::Request request) {
    Heard(server_part_, "the handler");
    const size_t index = request.method() - 1;
    if (index >= held_.size()) {
      // It is refused if the caller has gone.
      (void)request.Reply(request.data());
    } else if (const auto use = Use({&requests_part_})) {
      held_[index] = Keep(requests_part_, std::move(request));
      --awaited_;
    }
  }

  Part& server_part_ = AddPart("Server", far_);
  Part& requests_part_ = AddPart("Requests", far_);
  Part& client_part_ = AddPart("Client", near_, Frees::kMemory);
  rpc::Server* server_ = nullptr;
  rpc::Client* client_ = nullptr;
  std::array<rpc::Request*, 4> held_{};
  rpc::CallId held_id_{};
};

class TransferTraffic final : public Traffic {
 public:
  TransferTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options), halves_{{{0, 0, size_}, {size_, size_, size_}}} {
    const auto on_notification = [this](const transfer::Notification& notification) {
      Heard(target_part_, "on_notification");
      CheckBytes(notification.payload.text());
    };
    target_ = Keep(target_part_,
                   transfer::Agent::Start(far, {.on_notification = on_notification}).value());
    exposure_ = Keep(exposure_part_, target_->Expose("all", *far_.memory).value());
    const auto on_word_back = [this](const transfer::Notification& notification) {
      Heard(agent_part_, "on_notification");
      if (const auto use = Use({&receipt_part_}))
        receipt_ = Keep(receipt_part_, notification.Defer());
      --awaited_;
    };
    agent_ = Keep(agent_part_, transfer::Agent::Start(near, {.slice_bytes = size_ / 2,
                                                             .on_notification = on_word_back})
                                   .value());
    NotifyBack();
    segment_ = Keep(segment_part_, agent_->Open(far_.address, "all").value());
    prepared_ = Keep(prepared_part_, agent_->Prepare(Batch(transfer::Op::kRead)).value());
    AddPart("TakeBack()", far_).end = [this] {
      const auto use = Use({&exposure_part_});
      if (!use) return;
      const size_t safe = Promise(target_part_, "on_safe");
      Made(safe, exposure_->TakeBack([this, safe] { Reclaim(far_), Kept(safe); }));
    };
  }

  void Submit() override {
    const auto use = Use({&agent_part_, &segment_part_, &prepared_part_, near_.memory_part});
    if (!use) return;
    for (const bool writes : {true, false}) {
      const size_t done = Promise(agent_part_, "on_done");
      const auto on_done = [this, done](const transfer::Report& report) {
        Kept(done);
        Answered(report.status);
      };
      const auto on_failure = [this](const Status& /*why*/) { Heard(agent_part_, "on_failure"); };
      const Result<transfer::BatchId> id =
          writes ? agent_->Submit(Batch(transfer::Op::kWrite), on_done, on_failure)
                 : agent_->Submit(*prepared_, on_done, on_failure);
      if (Made(done, id.status())) newest_ = *id;
      Accepted(id.status());
    }
  }

  Status Exercise() override {
    constexpr std::array<uint32_t, 2> kPages{1, 0};
    const Result<transfer::Exposure> loan = target_->Lend(*far_.memory, size_ / 2, kPages);
    if (!loan.ok()) return loan.status();
    Result<transfer::Segment> pages = agent_->Open(far_.address, loan->name());
    if (!pages.ok()) return pages.status();
    transfer::Batch batch = Batch(transfer::Op::kWrite);
    batch.segment = &*pages;
    const Status ready = pages->WaitUntilReady(options_.timeout);
    return ready.ok() ? agent_->Run(batch).status : ready;
  }

  void CallInherited() override {
    constexpr uint32_t kPage = 0;
    const transfer::Batch batch = Batch(transfer::Op::kWrite);
    FL_EXPECT_CLOSED(transfer::Agent::Start(near_.engine, {.service = "other"}));
    FL_EXPECT_CLOSED(target_->Expose("other", *far_.memory));
    FL_EXPECT_CLOSED(target_->Lend(*far_.memory, size_, {&kPage, 1}));
    FL_EXPECT_CLOSED(exposure_->TakeBack(kIgnore));
    FL_EXPECT_CLOSED(agent_->Open(far_.address, exposure_->name()));
    FL_EXPECT_CLOSED(segment_->WaitUntilReady(kForever));
    FL_EXPECT_CLOSED(agent_->Prepare(batch));
    FL_EXPECT_CLOSED(agent_->Submit(batch, kIgnore));
    FL_EXPECT_CLOSED(agent_->Submit(*prepared_, kIgnore));
    FL_EXPECT_CLOSED(agent_->Run(batch).status);
    receipt_->Confirm();
    if (agent_->Cancel(newest_)) Violate("a child cancelled its parent's batch");
    if (segment_->size() != 2 * size_) Violate("a child does not know the segment's size");
  }

 private:
  // A batch the other way, whose Receipt is kept.
  void NotifyBack() {
    awaited_ = 1;
    Keep(AddPart("near Exposure", near_), agent_->Expose("back", *near_.memory).value());
    const transfer::Segment* back =
        Keep(AddPart("far Segment", far_), target_->Open(near_.address, "back").value());
    const size_t done = Promise(target_part_, "on_done");
    const transfer::Batch batch{
        .memory = far_.memory, .segment = back, .timeout = kForever, .notify = "back"};
    Made(done,
         target_->Submit(batch, [this, done](const auto& /*report*/) { Kept(done); }).status());
  }

  transfer::Batch Batch(transfer::Op op) const {
    const bool writes = op == transfer::Op::kWrite;
    return {.op = op,
            .memory = near_.memory,
            .segment = segment_,
            .blocks = {&halves_[writes ? 0 : 1], 1},
            .timeout = options_.timeout,
            .notify = writes ? std::optional<Bytes>("xxx") : std::nullopt};
  }

  const std::array<transfer::Block, 2> halves_;
  Part& target_part_ = AddPart("far Agent", far_, Frees::kMemory);
  Part& exposure_part_ = AddPart("Exposure", far_, Frees::kMemory);
  Part& agent_part_ = AddPart("near Agent", near_, Frees::kMemory);
  Part& segment_part_ = AddPart("Segment", near_);
  Part& prepared_part_ = AddPart("Prepared", near_);
  Part& receipt_part_ = AddPart("Receipt", near_);
  transfer::Receipt* receipt_ = nullptr;
  transfer::Agent* target_ = nullptr;
  transfer::Exposure* exposure_ = nullptr;
  transfer::Agent* agent_ = nullptr;
  transfer::Segment* segment_ = nullptr;
  transfer::Prepared* prepared_ = nullptr;
  std::atomic<transfer::BatchId> newest_{};
};

messaging::Options MessagingOptions(const TrafficOptions& options) {
  return {.buffers = 3,
          .buffer_bytes = options.bytes + 64,
          .connect_timeout = options.timeout,
          .send_timeout = options.timeout};
}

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

class PubSubTraffic final : public Traffic {
 public:
  PubSubTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options) {
    awaited_ = 2;
    const messaging::PublisherHandlers handlers{
        .on_writable = [this] { Heard(publisher_part_, "on_writable"); },
        .on_subscription = [this](auto... /*news*/) { Heard(publisher_part_, "on_subscription"); }};
    publisher_ =
        Keep(publisher_part_,
             messaging::Publisher::Start(near, MessagingOptions(options), handlers).value());
    subscriber_ = Subscribe(AddPart("Subscriber", far_), messaging::Overflow::kPushBack);
    Subscribe(AddPart("dropping Subscriber", far_), messaging::Overflow::kDrop);
  }

  void Submit() override {
    const auto use = Use({&publisher_part_, near_.memory_part});
    if (!use) return;
    const Bytes all(payload());
    for (const uint64_t tag : {kTag, kNobodysTag}) {
      const size_t release = Promise(publisher_part_, "on_released");
      Made(release,
           Count(publisher_->PublishZeroCopy({tag, 0, near_.memory, {&all, 1}}, [this, release] {
             Kept(release);
           })).status());
    }
    (void)Count(publisher_->Publish({kTag, 0, std::string(size_, 'x')}));
    (void)Count(publisher_->Coalesce({kTag, 0, "xxx"}));
  }

  Status Exercise() override {
    subscriber_->Pause();
    publisher_->Flush();
    const Status status = subscriber_->Subscribe(kNobodysTag + 1 + publisher_->backlog() % 2);
    subscriber_->Resume();
    return status.ok() ? subscriber_->Unsubscribe(kNobodysTag + 1) : status;
  }

  void CallInherited() override {
    FL_EXPECT_CLOSED(messaging::Publisher::Start(far_.engine));
    FL_EXPECT_CLOSED(messaging::Subscriber::Connect(far_.engine, near_.address, {}));
    FL_EXPECT_CLOSED(publisher_->Publish({kTag, 0, "child"}));
    FL_EXPECT_CLOSED(publisher_->Coalesce({kTag, 0, "child"}));
    FL_EXPECT_CLOSED(publisher_->PublishZeroCopy({kNobodysTag, 0, near_.memory}, kIgnore));
    FL_EXPECT_CLOSED(subscriber_->Subscribe(kNobodysTag));
    FL_EXPECT_CLOSED(subscriber_->Unsubscribe(kTag));
    if (publisher_->backlog() != 0) Violate("a child has a backlog, which would never shrink");
    publisher_->Flush();
    subscriber_->Pause();
    subscriber_->Resume();
  }

 private:
  static constexpr uint64_t kTag = 1;
  static constexpr uint64_t kNobodysTag = 2;

  Result<messaging::Reach> Count(Result<messaging::Reach> reach) {
    for (size_t i = 0; reach.ok() && i < reach->queued + reach->dropped; ++i) Accepted({});
    return reach;
  }

  messaging::Subscriber* Subscribe(Part& part, messaging::Overflow overflow) {
    const messaging::SubscriberHandlers handlers{
        .on_message =
            [this, &part](const messaging::Message& message) {
              Heard(part, "on_message");
              CheckBytes(message.data.text());
              Answered({});
            },
        .on_subscription =
            [this, &part](uint64_t tag, bool /*subscribed*/) {
              Heard(part, "on_subscription");
              if (tag == kTag) --awaited_;
            },
        .on_dropped =
            [this, &part](uint64_t count) {
              Heard(part, "on_dropped");
              while (options_.peers_are_honest && count-- > 0) Answered({});
            },
        .on_gap = [this, &part] { Heard(part, "on_gap"); },
        .on_refused = [this, &part](const Status& /*why*/) { Heard(part, "on_refused"); }};
    messaging::Subscriber* subscriber =
        Keep(part, messaging::Subscriber::Connect(far_.engine, near_.address, handlers, overflow,
                                                  MessagingOptions(options_))
                       .value());
    if (const Status status = subscriber->Subscribe(kTag); !status.ok()) throw Error(status);
    return subscriber;
  }

  Part& publisher_part_ = AddPart("Publisher", near_, Frees::kMemory);
  messaging::Publisher* publisher_ = nullptr;
  messaging::Subscriber* subscriber_ = nullptr;
};

class StreamTraffic final : public Traffic {
 public:
  StreamTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options), bytes_(size_, 'x') {
    awaited_ = 1 + static_cast<int>(held_.size());
    Keep(receiver_part_,
         stream::Receiver::Start(far, {.chunks = 3, .timeout = options.timeout},
                                 [this](stream::Incoming incoming) { Answer(std::move(incoming)); })
             .value());
    source_ = Keep(
        source_part_,
        stream::Source::Connect(near, far_.address,
                                {.chunks = 8, .chunk_bytes = size_ / 2, .timeout = options.timeout})
            .value());
    endless_ = Keep(writers_part_, source_->Open("read").value());
    for (size_t i = 0; i < held_.size(); ++i) Keep(writers_part_, source_->Open("wait").value());
  }

  void Submit() override {
    const auto use = Use({&source_part_, &writers_part_});
    if (!use) return;
    Result<stream::Writer> writer = source_->Open("sink");
    const Result<size_t> taken = writer.ok() ? writer->TryWriteAt(0, bytes_) : writer.status();
    if (!taken.ok() || *taken < size_) return;
    const size_t closed = Promise(source_part_, "on_closed");
    const Status status =
        writer->Close([this, closed](const Status& result) { Kept(closed), Answered(result); });
    Made(closed, status);
    Accepted(status);
    Keep(writers_part_, std::move(*writer));
  }

  Status Exercise() override {
    Result<stream::Writer> writer = source_->Open("sink");
    Status status = writer.ok() ? writer->Append(bytes_) : writer.status();
    if (status.ok()) status = writer->Close();
    if (status.ok()) status = endless_->Append(bytes_);
    const std::scoped_lock lock(reading_);
    std::string into(size_, '\0');
    for (size_t left = size_; status.ok() && left > 0;) {
      const Result<size_t> count = reader_.load()->Read(
          std::as_writable_bytes(std::span(into).first(left)), options_.timeout);
      if (!count.ok() || *count == 0) return count.status();
      CheckBytes(std::string_view(into).substr(0, *count));
      left -= *count;
    }
    return status;
  }

  void CallInherited() override {
    std::array<std::byte, 8> into{};
    FL_EXPECT_CLOSED(stream::Receiver::Start(near_.engine, {}, kIgnore));
    FL_EXPECT_CLOSED(stream::Source::Connect(near_.engine, far_.address));
    FL_EXPECT_CLOSED(source_->Open("child"));
    FL_EXPECT_CLOSED(endless_->Append("child"));
    FL_EXPECT_CLOSED(endless_->WriteAt(0, "child"));
    FL_EXPECT_CLOSED(endless_->WriteAt(0, 1, [](auto... /*part*/) { return Status(); }));
    FL_EXPECT_CLOSED(endless_->TryWriteAt(0, "child"));
    FL_EXPECT_CLOSED(endless_->Close());
    FL_EXPECT_CLOSED(endless_->Close(kIgnore));
    endless_->Abort({Code::kCancelled, "child"});
    FL_EXPECT_CLOSED(reader_.load()->Read(into));
    FL_EXPECT_CLOSED(held_[0]->Consume(SinkFor(Promise(receiver_part_, "finish"))));
    FL_EXPECT_CLOSED(held_[0]->Read());
    FL_EXPECT_CLOSED(held_[0]->SaveTo("/proc/none/child"));
    held_[1]->Refuse("child");
  }

 private:
  stream::Sink SinkFor(size_t finish) {
    return {.write = [this](uint64_t /*at*/,
                            Bytes bytes) { return CheckBytes(bytes.text()), Status(); },
            .finish = [this, finish](
                          const Result<uint64_t>& /*size*/) { return Kept(finish), Status(); }};
  }

  void Answer(stream::Incoming incoming) {
    Heard(receiver_part_, "on_stream");
    if (incoming.name() == "sink") {
      const size_t finish = Promise(receiver_part_, "finish", Due::kWithPart);
      Made(finish, incoming.Consume(SinkFor(finish)));
      return;
    }
    const bool waits = incoming.name() == "wait";
    const auto use = Use({waits ? &incoming_part_ : &reader_part_});
    if (!use) return;
    if (waits) {
      held_[holds_++ % held_.size()] = Keep(incoming_part_, std::move(incoming));
    } else if (Result<stream::Reader> reader = incoming.Read(); reader.ok()) {
      reader_ = Keep(reader_part_, std::move(*reader));
    }
    --awaited_;
  }

  const std::string bytes_;
  Part& receiver_part_ = AddPart("Receiver", far_);
  Part& incoming_part_ = AddPart("Incomings", far_);
  Part& reader_part_ = AddPart("Reader", far_);
  Part& source_part_ = AddPart("Source", near_);
  Part& writers_part_ = AddPart("Writers", near_);
  stream::Source* source_ = nullptr;
  stream::Writer* endless_ = nullptr;
  std::mutex reading_;
  // Empty until there is one.
  stream::Reader none_;
  std::atomic<stream::Reader*> reader_ = &none_;
  std::array<stream::Incoming*, 2> held_{};
  size_t holds_ = 0;
};

class TokenTraffic final : public Traffic {
 public:
  TokenTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options) {
    issuer_ = Keep(issuer_part_, token::Agent::Start(far).value());
    token_ = Keep(token_part_, issuer_->Issue(*far_.memory, token::Access::kReadWrite).value());
    text_ = token_->text();
    buffer_ = Keep(AddPart("Buffer", far_), issuer_->Allocate(size_).value());
    agent_ = Keep(agent_part_, token::Agent::Start(near).value());
    AddPart("Revoke()", far_).end = [this] {
      const auto use = Use({&token_part_});
      if (!use) return;
      const size_t safe = Promise(issuer_part_, "on_safe");
      Made(safe, token_->Revoke([this, safe] { Reclaim(far_), Kept(safe); }));
    };
  }

  void Submit() override {
    const auto use = Use({&agent_part_, near_.memory_part});
    if (!use) return;
    for (const token::Op op : {token::Op::kWrite, token::Op::kRead}) {
      const size_t done = Promise(agent_part_, "on_done");
      const Status status = agent_->Submit(
          Request(op, text_), [this, done](const Status& result) { Kept(done), Answered(result); },
          [this](const Status& /*why*/) { Heard(agent_part_, "on_failure"); });
      Made(done, status);
      Accepted(status);
    }
  }

  Status Exercise() override {
    const Result<token::Token> token = issuer_->Issue(buffer_->memory(), token::Access::kWrite);
    return token.ok() ? agent_->Run(Request(token::Op::kWrite, token->text())) : token.status();
  }

  void CallInherited() override {
    token::Request request = Request(token::Op::kWrite, text_);
    FL_EXPECT_CLOSED(token::Agent::Start(near_.engine));
    FL_EXPECT_CLOSED(issuer_->Allocate(1));
    FL_EXPECT_CLOSED(issuer_->Issue(buffer_->memory(), token::Access::kRead));
    FL_EXPECT_CLOSED(token_->Revoke(kIgnore));
    for (const size_t bytes : {size_, size_t{0}}) {
      request.bytes = bytes;
      FL_EXPECT_CLOSED(agent_->Submit(request, kIgnore));
      FL_EXPECT_CLOSED(agent_->Run(request));
    }
  }

 private:
  token::Request Request(token::Op op, std::string_view text) const {
    const uint64_t offset = op == token::Op::kWrite ? 0 : size_;
    return {op, text, near_.memory, offset, offset, size_, options_.timeout};
  }

  Part& issuer_part_ = AddPart("far Agent", far_, Frees::kMemory);
  Part& token_part_ = AddPart("Token", far_, Frees::kMemory);
  Part& agent_part_ = AddPart("near Agent", near_, Frees::kMemory);
  token::Agent* issuer_ = nullptr;
  token::Token* token_ = nullptr;
  token::Buffer* buffer_ = nullptr;
  token::Agent* agent_ = nullptr;
  std::string text_;
};

}  // namespace

std::unique_ptr<Traffic> Traffic::Start(std::string_view transport, Engine& near, Engine& far,
                                        const TrafficOptions& options) {
  if (transport == "rpc") return std::make_unique<RpcTraffic>(near, far, options);
  if (transport == "transfer") return std::make_unique<TransferTraffic>(near, far, options);
  if (transport == "messaging") return std::make_unique<MessagingTraffic>(near, far, options);
  if (transport == "pubsub") return std::make_unique<PubSubTraffic>(near, far, options);
  if (transport == "stream") return std::make_unique<StreamTraffic>(near, far, options);
  if (transport == "token") return std::make_unique<TokenTraffic>(near, far, options);
  throw std::invalid_argument("there is no transport '" + std::string(transport) + "'");
}

}  // namespace fenceline::test
