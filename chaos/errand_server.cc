#include <algorithm>

#include "chaos/errands.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"
#include "transport/base/wire.h"

namespace fenceline::internal {

ErrandParty::ErrandParty(Engine& engine, ErrandOptions options)
    : engine_(engine), options_(std::move(options)), pattern_(options_.most_bytes + 512) {
  FillPattern(pattern_, 0x9e3779b97f4a7c15);
}

void ErrandParty::Check(std::string_view what, uint64_t number, Bytes bytes,
                        uint64_t offset) const {
  if (offset + bytes.size() > options_.most_bytes ||
      bytes.text() != Bytes(PatternOf(number, offset + bytes.size()).subspan(offset)).text()) {
    options_.on_violation(fmt::format("{} {} has the wrong bytes", what, number));
  }
}

Status ErrandParty::Register() {
  if (!pattern_memory_.bytes().empty()) return {};
  Result<Memory> memory = engine_.Register(pattern_.data(), pattern_.size());
  if (memory.ok()) pattern_memory_ = std::move(*memory);
  return memory.status();
}

void ErrandParty::After(Duration delay, Callback<void()> callback) {
  engine_.After(delay, [alive = alive_, callback = std::move(callback)]() mutable {
    if (*alive) callback();
  });
}

messaging::Options ErrandParty::MessagingOptions() const {
  return {.service = "errand-messages",
          .buffers = 4,
          .buffer_bytes = options_.piece_bytes * 4,
          .connect_timeout = options_.timeout,
          .send_timeout = options_.timeout};
}

ErrandServer::ErrandServer(Engine& engine, ErrandOptions options)
    : ErrandParty(engine, std::move(options)) {}

ErrandServer::~ErrandServer() { *alive_ = false; }

Status ErrandServer::Serve(Errand::Kind kind) try {
  using enum Errand::Kind;
  if (served_.contains(kind)) return {};
  if (Status status = Register(); !status.ok()) return status;
  if (kind == kBatch || kind == kToken) {
    if (Status status = Serve(kCall); !status.ok()) return status;
  }
  if (kind == kCall) {
    server_ = rpc::Server::Start(engine_, {.service = kCalls, .copy_below_bytes = 100},
                                 [this](rpc::Request request) { OnCall(std::move(request)); })
                  .value();
  } else if (kind == kBatch) {
    const auto on_notification = [this](const transfer::Notification& news) {
      const auto number = Load<uint32_t>(news.payload.data());
      if (!*alive_ || !loans_.contains(number)) return;
      if (!loans_.at(number).ending) Check("batch", number, loans_.at(number).bytes);
      TakeBack(number);
    };
    agent_ = transfer::Agent::Start(
                 engine_, {.service = "errand-batches", .on_notification = on_notification})
                 .value();
  } else if (kind == kToken) {
    tokens_ = token::Agent::Start(engine_).value();
  } else if (kind == kMessage) {
    listener_ = messaging::Listener::Start(engine_, MessagingOptions(), [this](auto request) {
                  OnConnection(std::move(request));
                }).value();
  } else {
    receiver_ = stream::Receiver::Start(
                    engine_,
                    {.service = "errand-streams",
                     .chunks = 4,
                     .io_threads = 0,
                     .timeout = options_.timeout},
                    [this](stream::Incoming incoming) { OnStream(std::move(incoming)); })
                    .value();
  }
  served_.insert(kind);
  return {};
} catch (const Error& error) {
  return {error.code(), error.what()};
}

void ErrandServer::OnCall(rpc::Request request) {
  constexpr size_t kRemembered = 1 << 14;
  const uint32_t method = request.method();
  if (!*alive_) return;
  if (calls_seen_.size() == kRemembered) calls_seen_.clear();
  if (!calls_seen_.insert(method).second) {
    options_.on_violation(fmt::format("errand {} ran twice", method >> kMethodBits));
  }
  if ((method & (kLend | kIssue)) == 0) {
    if ((method & kSlow) == 0) return Reply(request);
    After(options_.slow_time, [this, request = std::move(request)]() mutable { Reply(request); });
  } else if (request.data().empty()) {
    TakeBack(method >> kMethodBits);
    (void)request.Reply();
  } else {
    const Result<std::string> name = Lend(method, Load<uint64_t>(request.data().data()));
    (void)(name.ok() ? request.Reply(*name) : request.Fail(name.status().message()));
  }
}

void ErrandServer::Reply(rpc::Request& request) {
  const uint32_t number = request.method() >> kMethodBits;
  Check("the request of call", number, request.data());
  const Bytes response = PatternOf(number + 1, request.data().size());
  const std::array<Bytes, 2> pieces{response.first(response.size() / 3),
                                    response.subspan(response.size() / 3)};
  (void)((request.method() & kOtherWay) != 0 ? request.Gather(pattern_memory_, pieces)
                                             : request.Reply(response));
}

Result<std::string> ErrandServer::Lend(uint32_t method, size_t bytes) try {
  const uint32_t number = method >> kMethodBits;
  std::vector<std::byte> page(bytes);
  if ((method & kOtherWay) != 0 || (method & kIssue) != 0) {
    std::ranges::copy(PatternOf(number, bytes), page.begin());
  }
  Memory memory = engine_.Register(page.data(), bytes).value();
  Loan loan{.bytes = std::move(page), .memory = std::move(memory), .exposure = {}, .token = {}};
  if ((method & kIssue) != 0) {
    loan.token = tokens_.Issue(loan.memory, token::Access::kRead).value();
  } else {
    const std::array<uint32_t, 1> pages{0};
    loan.exposure = agent_.Lend(loan.memory, bytes, pages, transfer::Access::kReadWrite).value();
  }
  const std::string name = loan.exposure.name() + loan.token.text();
  loans_.emplace(number, std::move(loan));
  After((method & kDoomed) != 0 ? options_.doomed_time : options_.timeout,
        [this, number] { TakeBack(number); });
  return name;
} catch (const Error& error) {
  return Status(error.code(), error.what());
}

void ErrandServer::TakeBack(uint64_t number) {
  const auto found = loans_.find(number);
  if (found == loans_.end() || std::exchange(found->second.ending, true)) return;
  Loan& loan = found->second;
  const auto on_safe = [this, alive = alive_, number] {
    if (*alive) After({}, [this, number] { loans_.extract(number); });
  };
  (void)(loan.token.text().empty() ? loan.exposure.TakeBack(on_safe) : loan.token.Revoke(on_safe));
}

void ErrandServer::OnConnection(messaging::Request request) {
  if (!*alive_) return;
  const uint64_t id = ++last_connection_;
  const auto on_message = [this, last = uint64_t{0}](const messaging::Message& message) mutable {
    // A client that has lost this server finds a successor, which takes up its numbers.
    if (const uint64_t before = std::exchange(last, message.tag);
        before != 0 && before + 1 != last) {
      options_.on_violation(fmt::format("message {} came out of order", message.tag));
    }
    Check("message", message.tag, message.data);
  };
  const auto on_closed = [this, alive = alive_, id](const Status& /*status*/) {
    if (*alive) After({}, [this, id] { connections_.extract(id); });
  };
  Result<messaging::Connection> connection =
      request.Accept({.on_message = on_message, .on_closed = on_closed});
  if (connection.ok()) connections_[id] = std::move(*connection);
}

// Its name is its method and its size. One that is doomed is never answered.
void ErrandServer::OnStream(stream::Incoming incoming) {
  uint32_t method = 0;
  uint64_t size = 0;
  if (!*alive_ || !Decode(incoming.name(), method, size)) return;
  const Duration delay = (method & (kSlow | kDoomed)) != 0 ? options_.slow_time : Duration();
  After(delay, [this, method, size, incoming = std::move(incoming)]() mutable {
    if ((method & kDoomed) != 0) return;
    const auto left = std::make_shared<uint64_t>(size);
    (void)incoming.Consume({.write =
                                [this, method, left](uint64_t offset, Bytes bytes) {
                                  Check("stream", method >> kMethodBits, bytes, offset);
                                  *left -= bytes.size();
                                  return Status();
                                },
                            .finish =
                                [this, left](const Result<uint64_t>& whole) {
                                  if (whole.ok() && *left != 0)
                                    options_.on_violation("a stream succeeded in part");
                                  return Status();
                                }});
  });
}

}  // namespace fenceline::internal
