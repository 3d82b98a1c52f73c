#include "checkpoint/desk.h"

#include <algorithm>

namespace fenceline::internal::checkpoint {
namespace {

constexpr Duration kLongestSilence = 6 * kAliveInterval;

}  // namespace

void Desk::Post(Callback<void()> event) {
  {
    const std::scoped_lock lock(mutex_);
    events_.emplace_back(Now(), std::move(event));
  }
  posted_.notify_one();
}

void Desk::Work(Duration longest) {
  std::unique_lock lock(mutex_);
  posted_.wait_for(lock, longest, [&] { return !events_.empty(); });
  auto events = std::exchange(events_, {});
  const TimePoint taken_at = Now();
  lock.unlock();
  for (auto& [time, event] : events) {
    Advance(time);
    event();
  }
  Advance(taken_at);
}

void Desk::Advance(TimePoint real) {
  now_ += std::min(real - std::exchange(real_, real), kAliveInterval);
}

void Desk::Aside(Callback<void()> work, Callback<void(const Status&)> then) {
  ++aside_;
  workers_.Run([this, work = std::move(work), then = std::move(then)]() mutable {
    const Status status = Caught([&] { work(); });
    work = {};
    Post([this, status, then = std::move(then)]() mutable {
      --aside_;
      then(status);
    });
  });
}

void Answer(rpc::Request& request, Verdict verdict, std::string_view rest) {
  static_cast<void>(request.Reply(Encode(verdict).append(rest)));
}

void Answer(rpc::Request& request, const Status& failure) {
  Answer(request, Verdict::kFailed, Encode(failure.code(), failure.message()));
}

void Visitor::NotePeers(const std::set<uint64_t>& connected, TimePoint time) {
  unconnected_at_ = connected.contains(hello_.incarnation) ? TimePoint::min() : time;
}

void Visitor::Leave() {
  has_left_ = true;
  PutOff({});
}

bool Visitor::is_gone(TimePoint now) const {
  return has_left_ || heard_at_ < unconnected_at_ || is_silent(now);
}

bool Visitor::is_silent(TimePoint now) const { return now - heard_at_ > kLongestSilence; }

bool Visitor::Take(rpc::Request request, uint64_t serial, std::string_view body, TimePoint now) {
  const bool is_new = serial > serial_;
  if (!failure_.ok()) {
    Answer(request, failure_);
  } else if (serial < serial_ || (is_new && !answer_)) {
    // Its caller has given it up.
    Answer(request, Verdict::kStartOver);
  } else if (!is_new && answer_) {
    Answer(request, Verdict::kDone, *answer_);
  } else {
    if (is_new) {
      serial_ = serial;
      call_ = static_cast<Call>(request.method());
      body_ = body;
      answer_.reset();
    }
    PutOff({});
    held_ = std::move(request);
    held_since_ = now;
    return is_new;
  }
  return false;
}

void Visitor::Done(std::string_view answer) {
  answer_ = answer;
  body_ = std::string();
  if (held_) Answer(*held_, Verdict::kDone, answer);
  held_.reset();
}

bool Visitor::is_restless(TimePoint now) const {
  return held_ && now - held_since_ >= std::min(kAliveInterval, hello_.timeout / 4);
}

void Visitor::PutOff(std::string_view waiting_for) {
  if (held_) Answer(*held_, Verdict::kWorking, waiting_for);
  held_.reset();
}

void Visitor::Fail(const Status& failure) {
  if (failure_.ok()) failure_ = failure;
  answer_.emplace();
  if (held_) Answer(*held_, failure_);
  held_.reset();
}

}  // namespace fenceline::internal::checkpoint
