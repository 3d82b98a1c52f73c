// The messaging workload: a stream of messages one way. The server says how many it has had, and a
// message counts as a success only then.
#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <list>
#include <vector>

#include "tools/bench.h"
#include "transport/base/pages.h"
#include "transport/base/pattern.h"
#include "transport/base/random.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using namespace std::chrono_literals;
using messaging::Message;

constexpr const char* kMessagesService = "bench-messages";
// A message's tag is its number, and these are the bits of its status.
constexpr uint8_t kChecked = 1;
constexpr uint8_t kMark =
    2;  // The server answers with its tag, and with status 1 if any was wrong.

class MessagesServing {
 public:
  explicit MessagesServing(Engine& engine)
      : listener_(
            messaging::Listener::Start(engine, {.service = kMessagesService}, [this](auto request) {
              Accept(request);
            }).value()) {}

 private:
  struct Client {
    std::optional<uint64_t> next;  // Not known at first, nor after a gap.
    std::optional<uint64_t> unanswered_mark;
    bool wrong = false;
    bool closed = false;
    messaging::Connection connection;
  };

  void Accept(messaging::Request& request) {
    clients_.remove_if([](const Client& client) { return client.closed; });
    Client& client = clients_.emplace_back();
    Result<messaging::Connection> connection = request.Accept(
        {.on_message = [&client](const Message& message) { Check(client, message); },
         .on_writable = [&client] { Answer(client); },
         .on_closed = [&client](const Status& /*status*/) { client.closed = true; }});
    client.closed = !connection.ok();
    if (connection.ok()) client.connection = std::move(*connection);
  }

  static void Check(Client& client, const Message& message) {
    if (client.next.value_or(message.tag) != message.tag ||
        ((message.status & kChecked) != 0 && !internal::HasPattern(message.data, message.tag))) {
      client.wrong = true;
    }
    client.next = message.tag + 1;
    if ((message.status & kMark) == 0) return;
    client.unanswered_mark = message.tag;
    Answer(client);
  }

  static void Answer(Client& client) {
    if (!client.unanswered_mark) return;
    const Message answer{.tag = *client.unanswered_mark, .status = client.wrong};
    if (client.connection.Send(answer).ok()) client.unanswered_mark.reset();
  }

  std::list<Client> clients_;
  messaging::Listener listener_;
};

class MessagesDriver final : public Driver {
 public:
  MessagesDriver(Engine& engine, std::string address, const Load& load, Tally& tally)
      : engine_(engine),
        address_(std::move(address)),
        load_(load),
        tally_(tally),
        burst_(
            std::clamp<size_t>(std::min(load.depth / 4, kBurstBytes / (load.size + 1)), 1, 1024)),
        slots_(load.mode == SendMode::kZeroCopy ? std::min<size_t>(load.depth, 64) : burst_),
        pages_(internal::Pages::Allocate(slots_ * load.size + 1).value()),
        memory_(engine.Register(pages_.bytes().data(), pages_.bytes().size()).value()) {
    for (size_t slot = 0; slot < slots_; ++slot) internal::FillPattern(Slot(slot), kPoison);
    Connect();
  }

  ~MessagesDriver() override {
    *alive_ = false;
    connection_ = {};
  }

  Status WaitUntilReady(Duration timeout) override {
    engine_.RunUntil([&] { return established_ || !refusal_.ok(); }, timeout);
    if (established_ || !refusal_.ok()) return refusal_;
    return {Code::kTimeout, address_ + ": the server has not answered"};
  }

  void Start() override { Fill(); }
  bool idle() const override { return confirmed_ == next_ && lent_ == 0; }

  void CancelAll() override {
    Fail(next_, {Code::kCancelled, "cancelled"});
    connection_.Close();
  }

 private:
  static constexpr uint64_t kPoison = 0xdeaddeaddeaddead;
  static constexpr size_t kBurstBytes = size_t{128} << 10;

  std::span<std::byte> Slot(uint64_t index) const {
    return pages_.bytes().subspan(index % slots_ * load_.size, load_.size);
  }

  void Connect() {
    first_of_connection_ = next_;
    messaging::Handlers handlers{
        .on_established = [this] { established_ = true; },
        .on_refused =
            [this](const Status& status) {
              refusal_ = status;
              // A later connection ends like this if its first sends time out before it is made.
              if (established_) OnClosed(status);
            },
        .on_message = [this](const Message& answer) { OnAnswer(answer); },
        .on_sent = [this](uint64_t key, const Status& /*status*/) { OnReturned(key); },
        .on_writable = [this] { Fill(); },
        .on_gap =
            [this](const messaging::Gap& gap) {
              Fail(first_of_connection_ + gap.end_unsure,
                   {Code::kInterrupted, "the server restarted, or stalled beyond the deadline"});
              Fill();
            },
        .on_closed = [this](const Status& status) { OnClosed(status); }};
    const messaging::Options options{
        .service = kMessagesService, .connect_timeout = kForever, .send_timeout = load_.deadline};
    Result<messaging::Connection> connection =
        messaging::Connection::Connect(engine_, address_, std::move(handlers), options);
    if (connection.ok()) {
      connection_ = std::move(*connection);
    } else if (connection.status().code() == Code::kUnavailable) {
      OnClosed(connection.status());
    } else {
      throw Error(connection.status());
    }
  }

  void OnClosed(const Status& status) {
    Fail(next_, status);
    engine_.After(1ms, [this, alive = alive_] {
      if (!*alive) return;
      Connect();
      Fill();
    });
  }

  // The last message of each burst is a mark, and stands for the latency of all.
  void Fill() {
    while (*alive_) {
      const Tally::Clock::time_point now = Tally::Clock::now();
      if (unsent_.empty() && !(tally_.running(now) && PrepareBurst())) break;
      if (!SendBurst()) return;
      marks_.emplace_back(next_, now);
    }
    connection_.Flush();
  }

  bool PrepareBurst() {
    const size_t count = load_.mode == SendMode::kZeroCopy ? 1 : burst_;
    if (next_ - confirmed_ + count > load_.depth || lent_ == slots_) return false;
    burst_messages_.resize(count);
    const uint8_t status = load_.verify ? kChecked : 0;
    for (size_t i = 0; i < count; ++i) {
      const std::span<std::byte> bytes = Slot(load_.mode == SendMode::kZeroCopy ? loans_ : i);
      if (load_.verify && load_.mode == SendMode::kZeroCopy &&
          !internal::HasPattern(bytes, kPoison)) {
        tally_.Wrong("a released buffer changed");
      }
      if (load_.verify) internal::FillPattern(bytes, next_ + i);
      burst_messages_[i] = {.tag = next_ + i, .status = status, .data = bytes};
    }
    burst_messages_.back().status |= kMark;
    unsent_ = burst_messages_;
    return true;
  }

  bool SendBurst() {
    while (!unsent_.empty()) {
      const Message& first = unsent_.front();
      Result<size_t> taken = 1;
      Status status;
      if (load_.mode == SendMode::kCoalesced) {
        taken = connection_.Coalesce(unsent_);
      } else if (load_.mode == SendMode::kCopied) {
        status = connection_.Send(first);
      } else {
        status =
            connection_.SendZeroCopy({first.tag, first.status, &memory_, {&first.data, 1}}, loans_);
        lent_ += status.ok() ? 1 : 0;
        loans_ += status.ok() ? 1 : 0;
      }
      if (!status.ok() || !taken.ok()) return false;
      unsent_ = unsent_.subspan(*taken);
      next_ += *taken;
      tally_.started += *taken;
    }
    return true;
  }

  void OnAnswer(const Message& answer) {
    if (answer.status != 0) tally_.Wrong("the server had a message wrong, twice or out of order");
    const Tally::Clock::time_point now = Tally::Clock::now();
    for (; !marks_.empty() && marks_.front().first <= answer.tag + 1; marks_.pop_front()) {
      const auto [end, sent] = marks_.front();
      if (end > confirmed_)
        tally_.Succeeded(sent, now, load_.size, end - std::exchange(confirmed_, end));
    }
    Fill();
  }

  // A late read of the poison shows on the server.
  void OnReturned(uint64_t key) {
    if (key != loans_ - lent_--) tally_.Wrong("a key came back twice, or out of order");
    if (load_.verify) internal::FillPattern(Slot(key), kPoison);
    Fill();
  }

  void Fail(uint64_t end, const Status& status) {
    if (end <= confirmed_) return;
    tally_.Failed(status.ok() ? Status(Code::kClosed, "the server closed") : status,
                  end - confirmed_);
    confirmed_ = end;
  }

  Engine& engine_;
  const std::string address_;
  const Load load_;
  Tally& tally_;
  const size_t burst_;
  const size_t slots_;
  internal::Pages pages_;
  Memory memory_;
  messaging::Connection connection_;
  bool established_ = false;
  Status refusal_;
  std::vector<Message> burst_messages_;
  std::span<const Message> unsent_;
  uint64_t next_ = internal::SystemRandom() >> 1;
  uint64_t confirmed_ = next_;
  uint64_t first_of_connection_ = 0;
  std::deque<std::pair<uint64_t, Tally::Clock::time_point>> marks_;  // Where each burst ends.
  uint64_t loans_ = 0;
  size_t lent_ = 0;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>(true);
};

void ParseMessagesFlags(const BenchFlags& flags, Load& load) {
  constexpr auto kModes = std::to_array<std::string_view>({"coalesced", "copied", "zero-copy"});
  const auto* mode = std::ranges::find(kModes, internal::Lowercase(internal::Trim(flags.mode)));
  if (mode == kModes.end()) UsageError("--mode: give coalesced, copied or zero-copy");
  load.mode = static_cast<SendMode>(mode - kModes.begin());
  if (load.size > messaging::kMaxMessageBytes) {
    UsageError(fmt::format("--size: the limit is {}; give less",
                           internal::FormatSize(messaging::kMaxMessageBytes)));
  }
  if (flags.depth.empty())
    load.depth = std::clamp<size_t>((size_t{4} << 20) / (load.size + 1), 2, 65536);
}

}  // namespace

Workload MessagesWorkload() {
  return {.name = "messages",
          .parse = ParseMessagesFlags,
          .serve = [](Engine& engine) { return std::make_shared<MessagesServing>(engine); },
          .drive =
              [](Engine& engine, const std::string& address, const Load& load, Tally& tally) {
                return std::make_unique<MessagesDriver>(engine, address, load, tally);
              }};
}

}  // namespace fenceline::tools
