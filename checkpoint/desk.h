// How a receiver's decisions stay on one thread, which needs no lock and never waits long for a
// disk. Calls come to it as events, and slow work goes aside and ends in one.
#pragma once

#include <fenceline/rpc.h>

#include <deque>

#include "checkpoint/protocol.h"
#include "checkpoint/task.h"

namespace fenceline::internal::checkpoint {

class Desk {
 public:
  // From any thread.
  void Post(Callback<void()> event);

  // The rest is for the desk's own thread.

  // Runs the events that have come, after waiting up to `longest` for the first.
  void Work(Duration longest);
  // When the running event was posted, or else when the last were taken, less the times for which
  // this thread or process stood still. So nobody seems silent because we were slow.
  TimePoint now() const { return now_; }
  // `then` is an event, and gets what `work` has thrown.
  void Aside(Callback<void()> work, Callback<void(const Status&)> then);
  bool is_idle() const { return aside_ == 0; }

 private:
  void Advance(TimePoint real);

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::pair<TimePoint, Callback<void()>>> events_;
  TimePoint real_ = Now();
  TimePoint now_ = real_;
  size_t aside_ = 0;
  Workers workers_{64, "fenceline-disk"};
};

// A caller that misses an answer asks again.
void Answer(rpc::Request& request, Verdict verdict, std::string_view rest = {});
void Answer(rpc::Request& request, const Status& failure);

// A sender or a fetcher, from its Hello until it has left. It has one call under way at most.
class Visitor {
 public:
  Visitor(uint64_t name, Hello hello, TimePoint now)
      : name_(name), hello_(std::move(hello)), heard_at_(now) {}

  uint64_t name() const { return name_; }
  const Hello& hello() const { return hello_; }

  void Hear(TimePoint now) { heard_at_ = now; }
  TimePoint heard_at() const { return heard_at_; }
  // `connected` has the engine's peers as of `time`.
  void NotePeers(const std::set<uint64_t>& connected, TimePoint time);
  void Leave();
  bool has_left() const { return has_left_; }
  bool is_silent(TimePoint now) const;
  // Silent, or not connected. Unless it has left, it may yet be heard again.
  bool is_gone(TimePoint now) const;

  // Returns whether that is a new call, which is now the one under way. A repeated one gets its
  // answer, now or when there is one.
  bool Take(rpc::Request request, uint64_t serial, std::string_view body, TimePoint now);
  bool is_asking(Call call) const { return call_ == call && !answer_; }
  Call call() const { return call_; }
  uint64_t serial() const { return serial_; }
  const std::string& body() const { return body_; }
  void Done(std::string_view answer = {});
  // It has been waiting for so long that it should hear of us.
  bool is_restless(TimePoint now) const;
  // Tells it to ask again, and what it waits for.
  void PutOff(std::string_view waiting_for);

  // All its calls fail with that from now on.
  void Fail(const Status& failure);
  const Status& failure() const { return failure_; }

  uint64_t part_stamp = 0;  // Once a sender has asked for the switch.
  bool knows_of_success = false;
  bool is_busy = false;  // Work of its own is being done aside.

 private:
  const uint64_t name_;
  const Hello hello_;
  TimePoint heard_at_;
  TimePoint unconnected_at_ = TimePoint::min();
  bool has_left_ = false;
  Status failure_;

  uint64_t serial_ = 0;
  Call call_ = Call::kHello;
  std::string body_;
  std::optional<std::string> answer_{std::in_place};
  std::optional<rpc::Request> held_;
  TimePoint held_since_;
};

}  // namespace fenceline::internal::checkpoint
