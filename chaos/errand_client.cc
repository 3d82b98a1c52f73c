#include <algorithm>

#include "chaos/errands.h"
#include "transport/base/errors.h"
#include "transport/base/wire.h"

namespace fenceline::internal {

using enum Errand::Kind;

ErrandClient::ErrandClient(Engine& engine, std::string server, uint32_t first_number,
                           ErrandOptions options)
    : ErrandParty(engine, std::move(options)),
      server_(std::move(server)),
      next_number_(first_number) {}

ErrandClient::~ErrandClient() { *alive_ = false; }

Status ErrandClient::Prepare(Errand::Kind kind) try {
  if (Status status = Register(); !status.ok()) return status;
  if (kind != kMessage && kind != kStream && !client_) {
    client_ = rpc::Client::Connect(engine_, {.shards = {server_},
                                             .service = kCalls,
                                             .lanes = 1,
                                             .slots_per_lane = 4,
                                             .request_bytes = options_.most_bytes,
                                             .response_bytes = options_.most_bytes})
                  .value();
  }
  if (kind == kBatch && !agent_) {
    agent_ = transfer::Agent::Start(
                 engine_, {.service = "errand-batches", .slice_bytes = options_.piece_bytes})
                 .value();
  } else if (kind == kToken && !tokens_) {
    tokens_ = token::Agent::Start(engine_).value();
  } else if (kind == kMessage && !connection_) {
    const auto on_sent = [this](uint64_t key, const Status& status) {
      Finish(static_cast<uint32_t>(key), status);
    };
    connection_ =
        messaging::Connection::Connect(engine_, server_, {.on_sent = on_sent}, MessagingOptions())
            .value();
  } else if (kind == kStream && !source_) {
    source_ = stream::Source::Connect(engine_, server_,
                                      {.service = "errand-streams",
                                       .chunks = 3,
                                       .chunk_bytes = options_.piece_bytes,
                                       .lanes = 1,
                                       .timeout = options_.timeout})
                  .value();
  }
  return {};
} catch (const Error& error) {
  return {error.code(), error.what()};
}

void ErrandClient::Start(const Errand& errand, Done done) {
  Status status = Prepare(errand.kind);
  if (!status.ok()) return done(status);
  const uint32_t number = next_number_++;
  Run& run = runs_[number] = {.errand = errand,
                              .number = number,
                              .done = std::move(done),
                              .deadline = engine_.now() + options_.timeout};
  const uint32_t method = number << kMethodBits | (errand.other_way ? kOtherWay : 0) |
                          (errand.slow ? kSlow : 0) | (errand.doomed ? kDoomed : 0);
  if (errand.kind == kCall) {
    status = Call(run, method, PatternOf(number, errand.bytes), [this](Run& call, Bytes response) {
      if (response.size() != call.errand.bytes) options_.on_violation("a response was cut");
      Check("the response of call", call.number + 1, response);
      Finish(call.number, {});
    });
  } else if (errand.kind == kMessage) {
    Try(number, &ErrandClient::Send);
  } else if (errand.kind == kStream) {
    Result<stream::Writer> writer = source_->Open(Encode(method, uint64_t{errand.bytes}));
    status = writer.status();
    if (writer.ok()) run.writer = std::move(*writer);
    if (writer.ok()) Try(number, &ErrandClient::Write);
  } else {
    status = Call(run, method | (errand.kind == kBatch ? kLend : kIssue),
                  Encode(uint64_t{errand.bytes}), [this](Run& loan, Bytes name) {
                    const Status moved = Move(loan, std::string(name.text()));
                    if (!moved.ok()) Finish(loan.number, moved);
                  });
  }
  if (!status.ok()) Finish(number, status);
}

// Its objects are destroyed from the loop, as that waits for their callbacks.
void ErrandClient::Finish(uint32_t number, const Status& status) {
  if (!*alive_) return;
  After({}, [this, number] { runs_.extract(number); });
  std::exchange(runs_.at(number).done, {})(status);
}

Status ErrandClient::Call(Run& run, uint32_t method, Bytes request,
                          Callback<void(Run&, Bytes)> then) {
  const bool is_plain = run.errand.kind == kCall;
  auto on_response = [this, &run, then = std::move(then)](const rpc::Response& response) mutable {
    if (!*alive_) return;
    response.status.ok() ? then(run, response.data) : Finish(run.number, response.status);
  };
  return client_
      ->Start({.method = method,
               .request = request,
               .timeout = is_plain && run.errand.doomed ? options_.doomed_time : options_.timeout,
               .memory = is_plain && run.errand.other_way ? &pattern_memory_ : nullptr},
              std::move(on_response))
      .status();
}

Status ErrandClient::Move(Run& run, std::string_view name) try {
  const size_t bytes = run.errand.bytes;
  const bool reads = run.errand.other_way || run.errand.kind == kToken;
  const auto on_done = [this, &run, reads](const Status& status) {
    if (!*alive_) return;
    if (reads && status.ok()) Check("read", run.number, run.bytes);
    const uint32_t method = run.number << kMethodBits | kLend | kIssue;
    if (reads) (void)client_->Start({.method = method, .timeout = options_.timeout}, [](auto&) {});
    Finish(run.number, status);
  };
  if (reads) {
    run.bytes.resize(bytes);
    run.memory = engine_.Register(run.bytes.data(), bytes).value();
  }
  if (run.errand.kind == kToken) {
    return tokens_->Submit({.op = token::Op::kRead,
                            .token = name,
                            .memory = &run.memory,
                            .bytes = bytes,
                            .timeout = options_.timeout},
                           on_done);
  }
  run.segment = agent_->Open(server_, name).value();
  const transfer::Block block{.local = reads ? 0 : OffsetOf(run.number), .bytes = bytes};
  transfer::Batch batch{.op = reads ? transfer::Op::kRead : transfer::Op::kWrite,
                        .memory = reads ? &run.memory : &pattern_memory_,
                        .segment = &run.segment,
                        .blocks = {&block, 1},
                        .timeout = options_.timeout};
  if (!reads) batch.notify = Bytes(&run.number, sizeof run.number);
  return agent_
      ->Submit(batch, [on_done](const transfer::Report& report) { on_done(report.status); })
      .status();
} catch (const Error& error) {
  return {error.code(), error.what()};
}

void ErrandClient::Try(uint32_t number, Status (ErrandClient::*step)(Run&)) {
  Run& run = runs_.at(number);
  const Status status = (this->*step)(run);
  if (status.code() == Code::kBusy && engine_.now() < run.deadline) {
    After(options_.doomed_time, [this, number, step] { Try(number, step); });
  } else if (!status.ok()) {
    Finish(number, status);
  }
}

// Only a zero-copy message tells that it was delivered, and so vouches for the one before it.
Status ErrandClient::Send(Run& run) {
  if (run.errand.other_way && run.sent == 0) {
    Status status = connection_->Send(
        {.tag = messages_ + 1, .data = PatternOf(messages_ + 1, run.errand.bytes)});
    if (!status.ok()) return status;
    ++messages_;
    ++run.sent;
  }
  const Bytes piece = PatternOf(messages_ + 1, run.errand.bytes);
  Status status = connection_->SendZeroCopy(
      {.tag = messages_ + 1, .memory = &pattern_memory_, .pieces = {&piece, 1}}, run.number);
  if (status.ok()) ++messages_;
  return status;
}

Status ErrandClient::Write(Run& run) {
  const Result<size_t> written =
      run.writer.TryWriteAt(run.sent, PatternOf(run.number, run.errand.bytes).subspan(run.sent));
  if (!written.ok()) return written.status();
  run.sent += *written;
  if (run.sent < run.errand.bytes) return {Code::kBusy, "the stream has had no room"};
  return run.writer.Close(
      [this, number = run.number](const Status& status) { Finish(number, status); });
}

}  // namespace fenceline::internal
