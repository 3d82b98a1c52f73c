// All the virtual NICs of one process. One lock guards them and every object made on them.
//
// Whoever posts or polls does the NICs' work. A thread does it when the application does not.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <vector>

#include "soft/nic/buffer_watch.h"
#include "soft/nic/fabric.h"
#include "soft/nic/faults.h"
#include "soft/nic/keys.h"
#include "soft/nic/log.h"
#include "soft/nic/multicast.h"
#include "soft/nic/objects.h"
#include "soft/nic/pins.h"
#include "soft/nic/rally.h"
#include "soft/nic/region_watch.h"
#include "soft/nic/reports.h"
#include "soft/nic/stragglers.h"

namespace fenceline::nic {

class QueuePair;

// From the environment, once. A problem is said then.
const Result<Settings>& ProcessSettings();

// What the NICs tell the connection manager.
class Connections {
 public:
  virtual ~Connections() = default;
  // For a fault: ends the connection to that queue pair.
  virtual void Sever(uint32_t peer_pair) = 0;
  virtual void OnNicRemoved(int nic) = 0;
  // In the child of a fork.
  virtual void Abandon() = 0;
};

class Machine {
 public:
  // Starts it at the first call. It is never destroyed, because a program may exit at any time.
  // Null, with errno set and the reason said, if it cannot start.
  static Machine* OfProcess();
  static Machine* IfRunning();
  static TimePoint Now() { return std::chrono::steady_clock::now(); }

  const Settings& settings() const { return settings_; }
  const Profile& profile() const { return settings_.profile; }
  Fabric& fabric() { return fabric_; }
  Tables& tables() const { return fabric_.tables(); }
  Keys& keys() { return keys_; }
  Pins& pins() { return pins_; }
  Stragglers& stragglers() { return stragglers_; }
  Faults& faults() { return faults_; }
  BufferWatch& buffers() { return buffers_; }
  Multicast& multicast() { return multicast_; }
  // Null until the program uses it.
  Connections* connections() const { return connections_.get(); }
  void set_connections(std::unique_ptr<Connections> connections) {
    connections_ = std::move(connections);
  }
  internal::Random& random() { return random_; }
  uint64_t NextSerial() { return ++serial_; }
  uint32_t VendorCode(ibv_wc_status status) const;

  // It came through a fork. Its objects can only be destroyed.
  bool abandoned() const { return abandoned_; }
  static Refused RefuseInChild();
  // Returns an error number, or zero.
  int RefuseCreation(internal::Fault kind);

  std::set<Context*>& contexts() { return contexts_; }
  void Raise(ibv_context* context, const ibv_async_event& event) const;
  // Those that were not fetched yet.
  void DropEvents(ibv_context* context, const void* object) const;
  bool IsDown(int nic) const { return (tables().ports_down >> nic & 1) != 0; }
  void SetPort(int nic, bool up);
  const GidTable& gids(int nic) const { return gids_[nic]; }
  void AddAddress(int nic, AddressKind kind);
  void RemoveRoutableAddresses(int nic);
  // A removed NIC is not listed, and its contexts are gone for good.
  bool HasRemoved(int nic) const { return (removed_nics_ >> nic & 1) != 0; }
  // It comes back as a new device, with another index. This and the last need no lock.
  int DeviceIndex(int nic) const { return nic + kMaxNics * removals_[nic]; }
  // Of those that are not removed. It does not start the machine.
  static std::vector<int> ListedIndexes(const Settings& settings);
  void RemoveNic(int nic);
  void RestoreNic(int nic) { removed_nics_ &= ~(uint64_t{1} << nic); }
  // Stops all that was made on the context, and unpins its memory. The objects stay allocated.
  void Stop(Context& context);
  // The program cannot free it, so a leak checker should not blame the program.
  void KeepUndestroyed(const void* object) { undestroyed_.insert(object); }
  // Zero if there is none left.
  uint32_t NewDomain();
  void FreeDomain(uint32_t domain) { free_domains_.push_back(domain); }

  // Returns its number, or zero if there is none left.
  uint32_t Enlist(QueuePair& pair);
  void Dismiss(QueuePair& pair);
  QueuePair* FindPair(uint32_t number) const;
  const std::vector<QueuePair*>& Pairs() const { return enlisted_; }
  uint32_t SlotOf(uint32_t number) const { return number >> profile().index_bits; }
  PairRecord& RecordIn(Tables& tables, uint32_t number) const {
    return tables.pairs[number & (profile().max_pairs() - 1)];
  }
  // Greets the peer early, so that the first write need not wait for that.
  void Connect(QueuePair& pair);
  // It may have work. The caller goes on to Work().
  void Activate(QueuePair& pair);

  // For the application's threads.
  void Work();
  // The same at the end of a post.
  void WorkAfterPost();
  void Poll() {
    polled_ = true;
    Work();
  }
  // Whether a poll that found nothing should give up its processor.
  bool ShouldYield() { return waiters_ > 0 || ++empty_polls_ % 256 == 0; }
  void NoteArmed();
  void NoteDisarmed() { --armed_; }
  void NoteOverrun() { overran_ = true; }
  void NoteDelivered() { delivered_ = true; }
  void NoteWriteArrived() { rally_.OnWriteArrived(thread_is_working_); }
  // Without the lock: returns once whoever holds it now has let go.
  void AwaitOwnCopies();

 private:
  friend class Locked;
  friend class Entered;

  explicit Machine(const Settings& settings);
  Status Start();
  void Lock();
  [[noreturn]] void RunThread();
  // Returns how long the thread may sleep.
  Duration WorkAsThread(TimePoint now, TimePoint& spins_until);
  // Returns when it must run again.
  TimePoint Progress(TimePoint now);
  void TakeResponses(Wire& wire, TimePoint now);
  void DropClosedWires(TimePoint now);
  void BreakOverrunPairs();
  void RaiseOnPort(int nic, ibv_event_type type) const;
  void PublishAddresses(int nic);
  static void HandleForks();

  const Settings& settings_;
  std::mutex lock_;
  std::atomic<int> waiters_ = 0;
  std::condition_variable acknowledged_;
  Fabric fabric_;
  Keys keys_;
  Pins pins_;
  Stragglers stragglers_{*this};
  Faults faults_;
  BufferWatch buffers_{*this};
  Multicast multicast_{settings_, fabric_};
  std::unique_ptr<Connections> connections_;
  internal::Random random_;
  uint64_t serial_ = 0;
  bool abandoned_ = false;
  Machine* older_ = nullptr;  // The one that was abandoned before it.

  std::vector<GidTable> gids_;
  std::atomic<uint64_t> removed_nics_ = 0;
  std::array<std::atomic<int>, kMaxNics> removals_{};
  std::set<const void*> undestroyed_;
  std::set<Context*> contexts_;
  uint32_t last_domain_ = 0;
  std::deque<uint32_t> free_domains_;
  std::vector<QueuePair*> by_index_;
  std::vector<QueuePair*> enlisted_;
  std::vector<QueuePair*> active_;
  uint32_t last_index_ = 0;
  bool overran_ = false;

  Descriptor kick_;
  // The thread's, which it uses without the lock.
  std::vector<pollfd> sockets_;
  std::vector<const Ring*> rings_;
  TimePoint thread_wakes_at_ = TimePoint::min();  // That value while it is awake.
  bool dozing_ = false;
  // Since the thread last looked.
  bool polled_ = false;
  bool posted_ = false;
  bool moved_ = false;
  bool served_ = false;
  bool delivered_ = false;
  bool thread_is_working_ = false;
  Rally rally_;
  size_t armed_ = 0;
  uint32_t empty_polls_ = 0;
};

// A thread for life, which takes none of the program's signals. Returns an error number. Unlike
// std::thread it allocates nothing, which a leak checker would find lost in a forked child.
int StartThread(const char* name, void* (*run)(void*), void* with);

// For a call that goes to the kernel. Returns an error number.
int RefuseIfGone(ibv_context* context);
// Whether the event is of a port or a NIC, and so names no object.
bool IsOfPort(ibv_event_type type);

class Locked {
 public:
  explicit Locked(Machine& machine) : machine_(machine) {
    machine_.Lock();
    lock_ = {machine_.lock_, std::adopt_lock};
  }

  Machine* operator->() const { return &machine_; }
  Machine& operator*() const { return machine_; }

 protected:
  const Uncancellable whole_;
  Machine& machine_;
  std::unique_lock<std::mutex> lock_;
};

// Holds the lock for one call of the application.
class Entered : public Locked {
 public:
  explicit Entered(ibv_context* context)
      : Locked(*Context::Of(context).machine), context_(context) {
    if (!machine_.abandoned()) RegionWatch::OnNicUsed();
  }

  // EIO if the context is gone, and otherwise zero.
  int RefuseIfGone() const { return nic::RefuseIfGone(context_); }
  // The same for a call that destroys `object`, unless the program has asked for success then.
  int RefuseDestruction(const void* object) const;
  bool is_gone() const { return Context::Of(context_).is_gone; }

  // An object is destroyed only once the events that were fetched for it are acknowledged.
  void AwaitAcknowledgements(std::string_view call, uint32_t given, const uint32_t& acknowledged);
  void Acknowledge(uint32_t& acknowledged, unsigned count);

 private:
  ibv_context* const context_;
};

// The same for a call that waits for the firmware. Its time passes first and without the lock, so
// traffic goes on, and what the call withdraws works until the last moment.
class Command : public Entered {
 public:
  explicit Command(ibv_context* context, uint64_t pinned_bytes = 0)
      : Entered(Wait(context, pinned_bytes)) {}

  // Takes a command's time, and returns `context`.
  static ibv_context* Wait(ibv_context* context, uint64_t pinned_bytes = 0);
};

}  // namespace fenceline::nic
