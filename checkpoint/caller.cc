#include "checkpoint/caller.h"

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal::checkpoint {
namespace {

using namespace std::chrono_literals;

// How long a wait goes without a look at whether it should end.
constexpr Duration kGlance = 20ms;

const TimePoint kLoadedAt = Now();

rpc::ClientOptions ClientOptionsFor(std::string_view address, Role role) {
  const bool reads = role == Role::kFetcher;
  return {.shards = {std::string(address)},
          .service = kCheckpointService,
          .lanes = 1,
          .slots_per_lane = static_cast<uint32_t>(3 + (reads ? Caller::kReadsInFlight : 0)),
          .request_bytes = kCallBytes,
          .response_bytes = reads ? kReadResponseBytes : kCallBytes};
}

Status FailureIn(std::string_view body) {
  Code code{};
  std::string_view message;
  if (!Decode(body, code, message) || code == Code::kOk || code > Code::kStale) ProtocolError();
  return {code, "the receiver: " + Printable(message, 4 * kMaxPathBytes)};
}

}  // namespace

Caller::Caller(Task& task, Engine& engine, std::string_view address, Hello hello)
    : task_(task),
      hello_(std::move(hello)),
      client_(rpc::Client::Connect(engine, ClientOptionsFor(address, hello_.role)).value()) {
  RequirePositive("timeout", hello_.timeout);
  hello_.incarnation = task.incarnation();
}

std::string Caller::Greeting() {
  hello_.age = Now() - kLoadedAt;
  return EncodeHello(hello_);
}

void Caller::Greet() {
  Leave();
  name_ = SystemRandom();
  CheckVersion(Ask(Call::kHello, Greeting()), "receiver");
  is_answered_ = true;
  if (!std::exchange(has_greeted_, true)) RunOn(heart_, [this] { KeepAlive(); });
}

std::string Caller::Ask(Call call, std::string_view body) {
  return std::string(Finish(Start(call, body)).text());
}

std::string Caller::Request(Call call, std::string_view body) {
  return Encode(name(), call < Call::kAlive ? ++serial_ : 0).append(body);
}

Caller::Asked Caller::Start(Call call, std::string_view body) {
  Asked asked{call, Request(call, body), Later(Now(), hello_.timeout)};
  Submit(asked);
  return asked;
}

void Caller::Submit(Asked& asked) {
  asked.future = client_.Submit({.method = static_cast<uint32_t>(asked.call),
                                 .request = asked.request,
                                 .timeout = Until(Now(), asked.deadline)});
}

Caller::Reply Caller::Finish(Asked asked) {
  // We may have been busy with other things since it was started.
  asked.deadline = Later(Now(), hello_.timeout);
  for (std::string busy;; Submit(asked)) {
    do {
      task_.CheckNotStopped();
    } while (asked.future.wait_for(kGlance) != std::future_status::ready);
    Reply reply{asked.future.get()};
    const Status& status = reply.answer.status;
    if (status.code() == Code::kInterrupted) {
      task_.Pause(kGlance);
      continue;
    }
    if (status.code() == Code::kTimeout) {
      is_answered_ = false;
      if (!busy.empty()) throw Error({Code::kBusy, busy});
      throw Error(Failure(Code::kTimeout,
                          "no answer for {}; start `fenceline receive`, or raise the deadline ({})",
                          RoundDuration(hello_.timeout), status.message()));
    }
    if (status.code() == Code::kHandlerFailed)
      throw Error({Code::kRefused, "the receiver: " + status.message()});
    Must(status);
    if (reply.answer.data.empty()) ProtocolError();
    const auto verdict = static_cast<Verdict>(reply.answer.data.front());
    const bool waits = verdict == Verdict::kBusy || verdict == Verdict::kWorking;
    const std::string waiting_for = waits ? Printable(reply.text()) : "";
    task_.Update([&](api::Progress& progress) { progress.waiting_for = waiting_for; });
    if (verdict == Verdict::kDone) return reply;
    if (verdict == Verdict::kStartOver) throw StartOver();
    if (!waits) throw Error(FailureIn(reply.text()));
    if (verdict == Verdict::kWorking) {
      busy.clear();
      asked.deadline = Later(Now(), hello_.timeout);
    } else {
      busy = fmt::format("waited {} for {}", RoundDuration(hello_.timeout), waiting_for);
      task_.Pause(5 * kGlance);
    }
  }
}

// So that we keep our place while we read, or wait for input.
void Caller::KeepAlive() {
  const std::stop_token stop = keeping_alive_.get_token();
  std::mutex mutex;
  std::condition_variable_any never;
  for (std::unique_lock lock(mutex);;) {
    never.wait_for(lock, stop, kAliveInterval, [] { return false; });
    if (stop.stop_requested()) return;
    const std::string request = Encode(name(), uint64_t{0});
    rpc::Future future = client_.Submit(
        {.method = static_cast<uint32_t>(Call::kAlive), .request = request, .timeout = kForever});
    while (future.wait_for(kGlance) != std::future_status::ready) {
      if (stop.stop_requested()) return;
    }
    const rpc::Answer answer = future.get();
    const Status failure = Caught([&] {
      if (answer.status.code() == Code::kClosed) Must(answer.status);
      if (hello_.role != Role::kFetcher && answer.text().starts_with(Encode(Verdict::kFailed)))
        Must(FailureIn(answer.text().substr(sizeof(Verdict))));
    });
    if (!failure.ok()) return task_.Stop(failure);
  }
}

bool Caller::Tell(Call call, std::string_view body, TimePoint deadline) {
  const std::string request = Request(call, body);
  for (;;) {
    const rpc::Answer answer = client_
                                   .Submit({.method = static_cast<uint32_t>(call),
                                            .request = request,
                                            .timeout = Until(Now(), deadline)})
                                   .get();
    if (answer.status.code() != Code::kInterrupted)
      return answer.text().starts_with(Encode(Verdict::kDone));
  }
}

// It does no harm if this is lost: the receiver then finds that we have gone.
void Caller::Leave(Leaving how) {
  if (std::exchange(is_answered_, false))
    Tell(Call::kLeave, Encode(how, std::string_view()), Now() + 1s);
}

void Caller::Abort(std::string_view reason, bool greets_first) {
  const TimePoint deadline = Now() + 2s;
  if (std::exchange(is_answered_, false) ||
      (greets_first && Tell(Call::kHello, Greeting(), deadline))) {
    Tell(Call::kLeave, Encode(Leaving::kAborts, reason.substr(0, 4 * kMaxPathBytes)), deadline);
  }
}

}  // namespace fenceline::internal::checkpoint
