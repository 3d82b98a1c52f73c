// The plain objects behind the pointers that verbs hands out. Each extends the public structure.
#pragma once

#include <infiniband/verbs.h>
#include <sys/eventfd.h>
#include <sys/uio.h>

#include <atomic>
#include <deque>
#include <list>
#include <map>
#include <set>
#include <vector>

#include "soft/nic/path.h"
#include "soft/nic/pins.h"
#include "soft/nic/setup/bugs.h"
#include "transport/base/descriptor.h"

namespace fenceline::nic {

class Machine;
using internal::Descriptor;

// Its descriptor counts the events, so it blocks, polls and takes O_NONBLOCK as the kernel's does.
template <typename Event>
struct EventQueue {
  void Push(const Event& event) {
    events.push_back(event);
    eventfd_write(counter.get(), 1);
  }

  // A reader may have taken a count already, and then finds no event and reads again.
  template <typename Predicate>
  void Drop(const Predicate& predicate) {
    for (size_t count = std::erase_if(events, predicate); count > 0; --count) {
      eventfd_t one = 0;
      const iovec part{&one, sizeof one};
      if (preadv2(counter.get(), &part, 1, -1, RWF_NOWAIT) < 0) return;
    }
  }

  internal::Descriptor counter{eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)};
  std::deque<Event> events;
};

// NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): aggregates, which braces fill with zeroes.
struct Nic : ibv_device {
  int number() const { return index % kMaxNics; }

  int index = 0;  // As Machine::DeviceIndex().
  Nic* older = nullptr;
};

struct Domain;

struct Context : verbs_context {
  static Context& Of(ibv_context* context) {
    return *static_cast<Context*>(verbs_get_ctx(context));
  }

  Machine* machine = nullptr;
  int nic = 0;
  Descriptor commands;  // Programs pass cmd_fd around.
  EventQueue<ibv_async_event> async;
  std::set<Domain*> domains;
  size_t queues = 0;  // Completion queues and channels.
  // Its NIC was removed under it. It stays so when the NIC comes back.
  std::atomic<bool> is_gone = false;
  Charge pinned;  // By all its regions.
};

// The program may garble `handle` and the other public fields, so what matters is kept again.
struct Domain : ibv_pd {
  uint32_t number = 0;
  size_t users = 0;
  size_t pairs = 0;
  bool is_of_middleware = false;
  // It has posted a request, or destroyed a queue pair.
  std::atomic<bool> may_be_done = false;
  std::map<int, size_t> handles = {};  // Address handles, by NIC.
};

inline uint32_t NumberOf(const ibv_pd* domain) {
  return static_cast<const Domain*>(domain)->number;
}

// libfabric posts until a queue is full, and then waits.
inline Bug BugOfFullQueue(const ibv_pd* domain) {
  return static_cast<const Domain*>(domain)->is_of_middleware ? Bug::kNone : Bug::kOverrun;
}

struct Region : ibv_mr {
  uint32_t key = 0;
  uint64_t first = 0;
  unsigned access = 0;
  // Of a dma-buf.
  void* mapping = nullptr;
  size_t mapped_bytes = 0;
  Charge charge = {};
  bool is_watched = false;
};

struct AddressHandle : ibv_ah {
  Path path;
};

struct CompletionChannel : ibv_comp_channel {
  EventQueue<ibv_cq*> queue;
};

struct Receive {
  uint64_t capacity() const;

  uint64_t id = 0;
  std::vector<ibv_sge> list;
};

// Its nodes are used again, so that a steady flow allocates nothing.
struct ReceiveQueue {
  int Post(const ibv_pd* domain, const ibv_recv_wr& request);

  uint32_t max_requests = 0;
  uint32_t max_segments = 0;
  std::list<Receive> posted;
  std::list<Receive> spare;
};

struct SharedReceiveQueue : ibv_srq {
  ReceiveQueue queue;
  uint32_t limit = 0;
  size_t users = 0;
  uint32_t events_given = 0;
};
// NOLINTEND(cppcoreguidelines-pro-type-member-init)

// For a function that a newer header could look for beyond the end of the structure that we know.
using NewerFunctions = std::array<void*, 32>;

// A vendor's view of one of our objects.
template <typename Public, typename Owner>
struct VendorView : Public {
  NewerFunctions newer{};
  Owner* owner = nullptr;
};

}  // namespace fenceline::nic
