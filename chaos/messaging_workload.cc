// Messaging under chaos: its steps, and its workload.
//
// Every other node keeps a connection to node 1, and either end sends. Each message's tag is its
// number in the run. It checks that messages arrive whole, in order and once; that each missing one
// was reported to its sender and its receiver; and that a key comes back once, with its memory
// safe.
#include <fenceline/messaging.h>

#include <algorithm>

#include "chaos/harness.h"
#include "chaos/messaging_common.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"

namespace fenceline::internal {
namespace {

constexpr auto kHangUpBy = std::to_array<std::string_view>({"close", "destroy", "memory"});
enum MessagingStep : uint8_t { kMessage, kHoldBack, kHangUp };

// One end of one connection.
struct ConnectionEnd {
  Node* node = nullptr;
  ConnectionEnd* dialler = nullptr;  // Of an accepted end.
  messaging::Connection connection;
  std::vector<uint32_t> sent;
  size_t next_index = 0;  // Of the messages from the end that was heard last.
  const ConnectionEnd* heard = nullptr;
  uint64_t received = 0;
  bool gap_is_open = false;
  bool paused = false;
  bool closing = false;
  int endings = 0;
};

struct MessageState {
  ConnectionEnd* from = nullptr;
  size_t index = 0;
  std::vector<std::byte> bytes;
  Memory memory;
  bool lent = false;
  int failures = 0;
  int returns = 0;
  int arrivals = 0;
  bool unsure = false;
  bool not_started = false;
};

class MessagingWorkload final : public Workload {
 public:
  MessagingWorkload(Harness& harness, const Line& setup)
      : harness_(harness),
        setup_(setup),
        dialled_(harness.nodes().size()),
        accepted_(harness.nodes().size()) {}

  void OnStart(Node& node) override {
    if (node.number != 1) return;
    messaging::Options options = MessagingOptionsOf(harness_, setup_);
    if (setup_.Word("shared") == "yes") {
      const auto shared = messaging::ReceiveBuffers::Create(node.engine, 2, options.buffer_bytes);
      if (shared.ok()) options.shared_buffers = *shared;
    }
    listener_ = messaging::Listener::Start(node.engine, options, [this, &node](auto request) {
                  Accept(node, request);
                }).value();
  }

  void OnStop(Node& node) override { Disconnect(node); }

  void Disconnect(Node& node) override {
    if (node.number == 1) listener_ = {};
    for (ConnectionEnd& end : ends_) {
      if (end.node != &node) continue;
      end.connection = {};
      if (end.endings != 1) harness_.Violate("a connection did not end exactly once");
    }
  }

  void Apply(Node& node, const Line& step) override {
    ConnectionEnd* end = node.number == 1 ? accepted_[step.Get("to") - 1] : Dial(node);
    if (end == nullptr || end->endings > 0) return;
    if (step.Is("message")) {
      Send(*end, step.Get("size"), step.Word("mode"));
      return;
    }
    harness_.Note(node.number, Trace::Sort::kStep, 0, {}, [&] { return step.ToString(); });
    if (step.Is("hold-back")) {
      (end->paused = !end->paused) ? end->connection.Pause() : end->connection.Resume();
    } else if (step.Word("by") == "close") {
      end->closing = true;
      end->connection.Close();
    } else if (step.Word("by") == "destroy") {
      end->connection = {};
    } else if (!end->sent.empty() && messages_[end->sent.back()].lent) {
      MessageState& message = messages_[end->sent.back()];
      message.memory = {};
      harness_.driver().oracle().Forbid(message.bytes);
    }
  }

  bool FinishWork(Duration limit) override {
    for (ConnectionEnd& end : ends_) end.connection.Resume();
    size_t settled = 0;
    return harness_.cluster().RunUntil(
        [&] {
          while (settled < messages_.size() && IsSettled(messages_[settled])) ++settled;
          return settled == messages_.size();
        },
        limit);
  }

  bool UseEverything(Duration limit) override {
    return !harness_.nodes().front().alive || FillEveryBuffer(limit);
  }

  void CheckAtEnd() override {
    for (uint32_t tag = 0; tag < messages_.size(); ++tag) {
      if (!IsSettled(messages_[tag])) Violate(tag, "was lost unreported, or its key was");
      if (messages_[tag].not_started && messages_[tag].arrivals > 0)
        Violate(tag, "was said not to have started, and arrived");
    }
  }

 private:
  static bool IsSettled(const MessageState& message) {
    return (message.arrivals > 0 || message.unsure) && (!message.lent || message.returns > 0);
  }

  void Violate(uint64_t tag, std::string_view what) {
    harness_.Violate(fmt::format("message {} {}", tag, what));
  }

  messaging::Handlers HandlersFor(ConnectionEnd& end) {
    const auto on_ended = [this, &end](const Status& status) {
      ++end.endings;
      harness_.Note(end.node->number, Trace::Sort::kWork, 0, {static_cast<uint64_t>(status.code())},
                    [&] { return "has a connection end: " + status.message(); });
      for (const uint32_t tag : end.sent) {
        if (!IsSettled(messages_[tag]))
          Violate(tag, "was not accounted for when its connection ended");
      }
    };
    return {.on_refused = on_ended,
            .on_message = [this, &end](const auto& message) { OnMessage(end, message); },
            .on_sent = [this](uint64_t key, const Status& status) { OnSent(key, status); },
            .on_gap = [this, &end](const messaging::Gap& gap) { OnGap(end, gap); },
            .on_closed = on_ended,
            .on_failure = [this](uint64_t key,
                                 const Status& /*status*/) { ++messages_.at(key).failures; }};
  }

  ConnectionEnd* Dial(Node& node) {
    ConnectionEnd*& current = dialled_[node.number - 1];
    if (current != nullptr && current->endings == 0 && !current->closing) return current;
    ConnectionEnd& end = ends_.emplace_back(ConnectionEnd{.node = &node});
    Result<messaging::Connection> connection = messaging::Connection::Connect(
        node.engine, harness_.nodes().front().address, HandlersFor(end),
        MessagingOptionsOf(harness_, setup_), Encode(ends_.size() - 1));
    return current = Keep(end, connection);
  }

  void Accept(Node& node, messaging::Request& request) {
    ConnectionEnd& dialler = ends_.at(Load<size_t>(request.greeting().data()));
    ConnectionEnd& end = ends_.emplace_back(ConnectionEnd{.node = &node, .dialler = &dialler});
    Result<messaging::Connection> connection = request.Accept(HandlersFor(end));
    accepted_[dialler.node->number - 1] = Keep(end, connection);
  }

  // Registration may fail, by an injected fault.
  static ConnectionEnd* Keep(ConnectionEnd& end, Result<messaging::Connection>& connection) {
    if (connection.ok()) end.connection = std::move(*connection);
    end.endings = connection.ok() ? 0 : 1;
    return connection.ok() ? &end : nullptr;
  }

  bool Send(ConnectionEnd& end, size_t size, std::string_view mode) {
    const auto tag = static_cast<uint32_t>(messages_.size());
    MessageState message{
        .from = &end, .index = end.sent.size(), .bytes = std::vector<std::byte>(size)};
    FillPattern(message.bytes, tag);
    const Bytes all(message.bytes);
    const messaging::Message copy{.tag = tag, .status = static_cast<uint8_t>(tag), .data = all};
    Status status;
    if (mode == "zero-copy") {
      Result<Memory> memory = end.node->engine.Register(message.bytes.data(), size);
      if (!memory.ok()) return false;
      message.memory = std::move(*memory);
      message.lent = true;
      const std::array<Bytes, 2> pieces{all.first(size / 3), all.subspan(size / 3)};
      status = end.connection.SendZeroCopy({tag, copy.status, &message.memory, pieces}, tag);
    } else {
      status = mode == "copied" ? end.connection.Send(copy) : end.connection.Coalesce(copy);
      FillPattern(message.bytes, kPoisonSeed);
    }
    if (!status.ok()) return false;
    harness_.Note(end.node->number, Trace::Sort::kWork, 0, {tag, size}, [&] {
      return fmt::format("sends message {}, of {} bytes, {}", tag, size, mode);
    });
    end.sent.push_back(tag);
    messages_.push_back(std::move(message));
    return true;
  }

  void OnMessage(ConnectionEnd& end, const messaging::Message& got) {
    harness_.Note(end.node->number, Trace::Sort::kWork, 0, {got.tag},
                  [&] { return fmt::format("gets message {}", got.tag); });
    if (got.tag >= messages_.size()) {
      harness_.Violate("a message came that nobody sent");
      return;
    }
    MessageState& message = messages_[got.tag];
    if (++message.arrivals > 1) Violate(got.tag, "came twice");
    if (got.data.size() != message.bytes.size() || !HasPattern(got.data, got.tag) ||
        got.status != static_cast<uint8_t>(got.tag)) {
      Violate(got.tag, "came with the wrong bytes");
    }
    if (end.dialler != message.from && message.from->dialler != &end)
      Violate(got.tag, "arrived on the wrong connection");
    const bool same_sender = end.heard == message.from;
    const size_t expected = same_sender ? end.next_index : 0;
    const bool skips = message.index > expected || (!same_sender && end.heard != nullptr);
    if (message.index < expected || (skips && !end.gap_is_open)) {
      Violate(got.tag, "came out of order, or after a loss that was not reported");
    }
    end.heard = message.from;
    end.next_index = message.index + 1;
    end.gap_is_open = false;
    ++end.received;
  }

  void OnSent(uint64_t tag, const Status& status) {
    MessageState& message = messages_.at(tag);
    message.not_started = status.outcome() == Status::Outcome::kNotStarted;
    if (message.failures != (status.ok() ? 0 : 1)) Violate(tag, "was not answered exactly once");
    if (++message.returns > 1) Violate(tag, "had its key returned twice");
    if (status.ok() && message.arrivals == 0) Violate(tag, "was said to have arrived, and had not");
    FillPattern(message.bytes, kPoisonSeed);
    harness_.driver().oracle().Forbid(message.bytes);
    message.memory = {};
  }

  void OnGap(ConnectionEnd& end, const messaging::Gap& gap) {
    harness_.Note(end.node->number, Trace::Sort::kWork, 0, {gap.first_unsure, gap.end_unsure},
                  [] { return std::string("is told of a gap"); });
    if (gap.received != end.received || gap.end_unsure > end.sent.size()) {
      harness_.Violate("a gap was reported in the wrong place");
      return;
    }
    end.gap_is_open = true;
    for (uint64_t index = gap.first_unsure; index < gap.end_unsure; ++index) {
      messages_[end.sent[index]].unsure = true;
    }
  }

  bool FillEveryBuffer(Duration limit) {
    if (!FinishWork(limit)) return false;
    const size_t first = messages_.size();
    bool all_taken = true;
    for (Node& node : harness_.nodes()) {
      if (node.number == 1 || !node.alive) continue;
      ConnectionEnd* end = Dial(node);
      for (size_t i = 0; i < setup_.Get("buffers"); ++i) {
        all_taken =
            all_taken && end != nullptr && Send(*end, setup_.Get("buffer-size") - 24, "copied");
      }
    }
    return FinishWork(limit) && all_taken &&
           std::all_of(messages_.begin() + static_cast<ptrdiff_t>(first), messages_.end(),
                       [](const MessageState& message) { return message.arrivals == 1; });
  }

  Harness& harness_;
  const Line setup_;
  std::deque<MessageState> messages_;
  std::deque<ConnectionEnd> ends_;
  // The newest, by the node that dials.
  std::vector<ConnectionEnd*> dialled_;
  std::vector<ConnectionEnd*> accepted_;
  messaging::Listener listener_;
};

Line DrawMessagingSetup(Random& random, uint32_t /*nodes*/) {
  return Line(MessagingTransport().setup)
      .Set("buffers", 1 + random.Below(4))
      .Set("shared", random.Below(2));
}

Line DrawMessagingStep(Random& random, uint32_t nodes, const Line& /*setup*/) {
  const std::vector<KindSpec>& kinds = MessagingTransport().steps;
  const uint64_t pick = random.Below(100);
  Line step(kinds[pick < 5 ? kHoldBack : pick < 9 ? kHangUp : kMessage]);
  const uint64_t dialler = 2 + random.Below(nodes - 1);
  random.Chance(0.35) ? step.Set("to", dialler) : step.Set("node", dialler);
  if (step.Is("hang-up")) step.Set("by", random.Below(3));
  if (!step.Is("message")) return step;
  return step.Set("mode", random.Below(3))
      .Set("size", random.Chance(0.5) ? random.Below(200) : 3000 + random.Below(2000));
}

TransportSpec MakeMessagingTransport() {
  using enum KeySpec::Type;
  return {
      .name = "messaging",
      .setup = {"messaging",
                {kBuffersKey,
                 kBufferSizeKey,
                 {.name = "shared", .type = kWord, .words = kNoOrYes}}},
      .steps = {{"message", {kNodeKey, kToKey, MessageSizeKey(0), kSendModeKey}},
                {"hold-back", {kNodeKey, kToKey}},
                {"hang-up", {kNodeKey, kToKey, {.name = "by", .type = kWord, .words = kHangUpBy}}}},
      .draw_setup = DrawMessagingSetup,
      .draw_step = DrawMessagingStep,
      .make = [](Harness& harness, const Line& setup) -> std::unique_ptr<Workload> {
        return std::make_unique<MessagingWorkload>(harness, setup);
      }};
}

}  // namespace

const TransportSpec& MessagingTransport() {
  static const TransportSpec transport = MakeMessagingTransport();
  return transport;
}

}  // namespace fenceline::internal
