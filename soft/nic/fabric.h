// The wires between the processes of a fabric. Each process listens on the socket of a slot.
#pragma once

#include <poll.h>

#include <list>
#include <map>
#include <vector>

#include "soft/nic/setup/settings.h"
#include "soft/nic/shared_memory.h"
#include "soft/nic/sockets.h"
#include "soft/nic/tables.h"
#include "transport/base/clock.h"

namespace fenceline::nic {

using internal::Duration;
using internal::kNever;
using internal::TimePoint;

inline timespec ToTimespec(Duration time) {
  return {.tv_sec = time / std::chrono::seconds(1),
          .tv_nsec = (time % std::chrono::seconds(1)).count()};
}

// One end of a channel. The socket carries the greetings, and after them only wake-ups.
struct Wire {
  // Urgent is for what the other end's application is not polling for.
  void Wake(bool urgent) const;

  bool requests = false;  // Otherwise this end responds.
  Descriptor socket;
  Shared<Channel> channel;  // A responder has it once it was greeted.
  pid_t pid = 0;
  bool greeted = false;
  bool closed = false;
  uint32_t slot = 0;  // The other end's.

  // A requester's.
  TimePoint heard_at;
  Shared<Tables> tables;  // Null unless it may copy to and from the peer's memory.
  TimePoint full_since = kNever;

  // A responder's: each sender's refused attempt.
  std::map<uint32_t, uint64_t> refused;
};

class Fabric {
 public:
  explicit Fabric(const Settings& settings) : settings_(settings) {}
  Status Join();

  uint32_t slot() const { return slot_; }
  pid_t pid() const { return pid_; }
  Tables& tables() const { return *tables_; }
  std::list<Wire>& wires() { return wires_; }

  // Null if no process of this user has the slot.
  Wire* Reach(uint32_t slot);
  // Whether a wire was added since the last Watch().
  bool has_unwatched() const { return has_unwatched_; }

  // For the NIC thread: what to sleep on, and then what became of that.
  void Watch(std::vector<pollfd>& sockets);
  void Attend(std::span<const pollfd> sockets);
  void ListInboundRings(std::vector<const Ring*>& rings) const;
  void Remove(const Wire& wire);
  void Announce(Wakefulness state);

  // In the child of a fork: lets go of all that is the parent's.
  void Abandon();

 private:
  SocketName NameOf(uint32_t slot) const;
  void Accept();
  void Hear(Wire& wire);

  const Settings& settings_;
  pid_t pid_ = 0;
  uint32_t slot_ = 0;
  Descriptor listener_;
  Descriptor tables_file_;
  Shared<Tables> tables_;
  std::list<Wire> wires_;
  std::vector<Wire*> by_slot_;
  bool has_unwatched_ = false;
  bool cannot_accept_ = false;
};

}  // namespace fenceline::nic
