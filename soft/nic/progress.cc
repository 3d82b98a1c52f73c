// The NICs' work, and who does it.
#include <sched.h>
#include <sys/prctl.h>

#include <algorithm>
#include <thread>

#include "soft/nic/machine.h"
#include "soft/nic/queue_pair.h"
#include "soft/nic/responder.h"

namespace fenceline::nic {
namespace {

// The longest that a message waits when its receiver has just stopped polling.
constexpr Duration kDoze = std::chrono::milliseconds(1);

// Longer than a wake-up takes, which it saves.
constexpr Duration kSpin = std::chrono::microseconds(50);
// Meanwhile new peers and dead ones go unnoticed.
constexpr Duration kLongestSpin = std::chrono::microseconds(500);

// With fewer, a thread that spins takes its processor from a busy application or its peer.
bool HasProcessors(int count) {
  cpu_set_t allowed{};
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 && CPU_COUNT(&allowed) >= count;
}

// Only the thread removes wires, so it needs no lock for this.
void SpinOn(std::span<const Ring* const> rings, TimePoint until) {
  while (std::ranges::all_of(rings, &Ring::empty) && Machine::Now() < until) {
  }
}

void SleepOn(std::vector<pollfd>& sockets, Duration longest) {
  const timespec limit = ToTimespec(longest);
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
      if (Respond(*this, wire, now, due) > 0) moved_ = served_ = true;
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

void Machine::WorkAfterPost() {
  if (abandoned_) return;
  posted_ = true;
  const bool waits = rally_.OnPost();
  const uint64_t arrivals = rally_.arrivals();
  // Before the write leaves, so that its answer wakes nobody.
  if (waits) fabric_.Announce(Wakefulness::kWoken);
  Work();
  buffers_.Seal();
  if (!waits) return;
  const TimePoint limit = Now() + kSpin;
  for (TimePoint now; rally_.arrivals() == arrivals && waiters_ == 0 && (now = Now()) < limit;) {
    Progress(now);
  }
  if (waiters_ == 0) rally_.OnWaited(rally_.arrivals() != arrivals);
  fabric_.Announce(dozing_ ? Wakefulness::kDozing : Wakefulness::kAsleep);
  Poll();
}

// The application is about to sleep, so the thread must not doze.
void Machine::NoteArmed() {
  ++armed_;
  if (!std::exchange(dozing_, false)) return;
  fabric_.Announce(Wakefulness::kAsleep);
  Work();
}

Duration Machine::WorkAsThread(TimePoint now, TimePoint& spins_until) {
  static const bool has_two = std::thread::hardware_concurrency() > 1;
  static const bool has_plenty = HasProcessors(4);
  const bool was_spinning = now < spins_until;
  const bool may_spin = has_two && !polled_ && (has_plenty || !posted_);
  // Before the work: what comes after that then wakes it.
  dozing_ = armed_ == 0 && polled_ && moved_;
  polled_ = posted_ = moved_ = served_ = delivered_ = false;
  if (!was_spinning) fabric_.Announce(dozing_ ? Wakefulness::kDozing : Wakefulness::kAsleep);
  DropClosedWires(now);
  thread_is_working_ = true;
  const TimePoint due = Progress(now);
  thread_is_working_ = false;
  if (delivered_ && !has_plenty) {
    // The application needs the processor now.
    spins_until = std::min(spins_until, now + Duration(1));
  } else if (served_ && may_spin) {
    spins_until = Now() + kSpin;
    if (!was_spinning) fabric_.Announce(Wakefulness::kWoken);
  }
  // After a spin it comes back at once, to announce its sleep.
  const bool spins = now < spins_until;
  thread_wakes_at_ = spins ? TimePoint::min() : dozing_ ? now + kDoze : due;
  return spins ? Duration::zero() : internal::Until(Now(), thread_wakes_at_);
}

void Machine::RunThread() {
  prctl(PR_SET_TIMERSLACK, 5000);
  TimePoint spins_until;
  TimePoint looked_at;
  while (true) {
    Lock();
    if (!sockets_.empty()) {
      eventfd_t count = 0;
      if (sockets_.front().revents != 0) eventfd_read(kick_.get(), &count);
      fabric_.Attend(std::span(sockets_).subspan(1));
    }
    const TimePoint now = Now();
    const Duration sleep = WorkAsThread(now, spins_until);
    const bool spins = now < spins_until && now < looked_at + kLongestSpin;
    sockets_.clear();
    rings_.clear();
    if (spins) {
      if (active_.empty()) fabric_.ListInboundRings(rings_);
    } else {
      sockets_.push_back({.fd = kick_.get(), .events = POLLIN, .revents = 0});
      fabric_.Watch(sockets_);
    }
    lock_.unlock();
    // A mutex is not fair, and a long transfer must not keep the application out.
    for (int turns = 0; sleep == Duration::zero() && waiters_ > 0 && turns < 100; ++turns) {
      std::this_thread::sleep_for(std::chrono::microseconds(10));
    }
    if (!rings_.empty()) SpinOn(rings_, spins_until);
    if (spins) continue;
    SleepOn(sockets_, sleep);
    looked_at = Now();
  }
}

}  // namespace fenceline::nic
