// The NICs' work, and who does it.
#include <sys/prctl.h>

#include <thread>

#include "soft/nic/machine.h"
#include "soft/nic/queue_pair.h"
#include "soft/nic/responder.h"

namespace fenceline::nic {
namespace {

// The longest that a message waits when its receiver has just stopped polling.
constexpr Duration kDoze = std::chrono::milliseconds(1);

void SleepOn(std::vector<pollfd>& sockets, Duration longest) {
  const timespec limit{.tv_sec = longest / std::chrono::seconds(1),
                       .tv_nsec = (longest % std::chrono::seconds(1)).count()};
  ppoll(sockets.data(), sockets.size(), longest == Duration::max() ? nullptr : &limit, nullptr);
}

}  // namespace

TimePoint Machine::Progress(TimePoint now) {
  TimePoint due = faults_.Run(now);
  if (now < faults_.paused_until()) return std::min(due, faults_.paused_until());
  for (Wire& wire : fabric_.wires()) {
    if (wire.requests) {
      TakeResponses(wire, now);
    } else if (wire.channel != nullptr && !wire.channel->requests.empty()) {
      moved_ = Respond(*this, wire, now, due) > 0 || moved_;
    }
  }
  std::erase_if(active_, [&](QueuePair* pair) {
    due = std::min(due, pair->sender().Run(now));
    pair->is_active = !pair->sender().idle();
    return !pair->is_active;
  });
  due = std::min(due, stragglers_.Run(now));
  while (std::exchange(overran_, false)) BreakOverrunPairs();
  moved_ = moved_ || due <= now + kDoze;
  return due;
}

void Machine::TakeResponses(Wire& wire, TimePoint now) {
  Ring& ring = wire.channel->responses;
  if (ring.empty()) return;
  do {
    Packet response;
    const std::span<const std::byte> payload = ring.Front(response);
    if (QueuePair* pair = FindPair(response.source))
      pair->sender().OnResponse(response, payload, now);
    ring.Pop();
  } while (!ring.empty());
  wire.heard_at = now;
  moved_ = true;
  // The responder may have been waiting for room.
  if (!wire.channel->requests.empty()) wire.Wake(false);
}

// Later, because a queue overruns in the middle of its pairs' work.
void Machine::BreakOverrunPairs() {
  for (QueuePair* pair : enlisted_) {
    if (pair->send_queue().ruined() || pair->receive_queue().ruined()) {
      pair->Break(IBV_EVENT_QP_FATAL);
    }
  }
}

// What a peer sent before it ended still arrives.
void Machine::DropClosedWires(TimePoint now) {
  std::list<Wire>& wires = fabric_.wires();
  for (auto next = wires.begin(); next != wires.end();) {
    Wire& wire = *next++;
    if (!wire.closed) continue;
    TimePoint unused = kNever;
    if (wire.requests) {
      TakeResponses(wire, now);
      for (QueuePair* pair : active_) pair->sender().OnWireLost(wire.slot, now);
    } else if (wire.channel != nullptr) {
      Respond(*this, wire, now, unused);
      ForgetSender(*this, wire.slot);
    }
    fabric_.Remove(wire);
  }
}

void Machine::Work() {
  if (abandoned_) return;
  const TimePoint due = Progress(Now());
  if (thread_wakes_at_ == TimePoint::min()) return;
  if (fabric_.has_unwatched() || (!dozing_ && due < thread_wakes_at_)) {
    thread_wakes_at_ = TimePoint::min();
    eventfd_write(kick_.get(), 1);
  }
}

// The application is about to sleep, so the thread must not doze.
void Machine::NoteArmed() {
  ++armed_;
  if (!std::exchange(dozing_, false)) return;
  fabric_.Announce(Wakefulness::kAsleep);
  Work();
}

void Machine::RunThread() {
  prctl(PR_SET_TIMERSLACK, 5000);
  std::vector<pollfd> sockets;
  while (true) {
    Lock();
    if (!sockets.empty()) {
      eventfd_t count = 0;
      if (sockets.front().revents != 0) eventfd_read(kick_.get(), &count);
      fabric_.Attend(std::span(sockets).subspan(1));
    }
    // Before the work: what comes after that then wakes it.
    dozing_ = armed_ == 0 && polled_ && moved_;
    polled_ = moved_ = false;
    fabric_.Announce(dozing_ ? Wakefulness::kDozing : Wakefulness::kAsleep);
    const TimePoint now = Now();
    DropClosedWires(now);
    const TimePoint due = Progress(now);
    thread_wakes_at_ = dozing_ ? now + kDoze : due;
    const Duration sleep = internal::Until(Now(), thread_wakes_at_);
    sockets.assign(1, {.fd = kick_.get(), .events = POLLIN, .revents = 0});
    fabric_.Watch(sockets);
    lock_.unlock();
    // A mutex is not fair, and a long transfer must not keep the application out.
    for (int turns = 0; sleep == Duration::zero() && waiters_ > 0 && turns < 100; ++turns) {
      std::this_thread::sleep_for(std::chrono::microseconds(10));
    }
    SleepOn(sockets, sleep);
  }
}

}  // namespace fenceline::nic
