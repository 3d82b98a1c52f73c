// The simulated world: a clock, a queue of things that will happen, processes, and the paths
// between their machines. Given a seed and the same calls, it does the same every time.
#pragma once

#include <fenceline/callback.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "transport/base/clock.h"
#include "transport/base/pool.h"
#include "transport/base/random.h"
#include "transport/core/control_plane.h"

namespace fenceline::internal {

class Nic;
class SimControl;

struct Process {
  uint32_t machine = 0;
  bool paused = false;
  bool dead = false;
  // Its application does not drive its loop until then. Unlike a paused one, it is seen to live.
  TimePoint busy_until = {};
  // Added to each name look-up, and to each pinning or unpinning.
  Duration lookup_time = {};
  Duration pinning_time = {};
  // Its loop has something to do.
  Callback<void()> wake;
  std::vector<Nic*> nics = {};
  SimControl* control = nullptr;
};

// What one control plane tells another.
struct ControlNews {
  enum class Kind : uint8_t {
    kLookingUp,
    kConnecting,
    kDialled,
    kAccepted,
    kFrame,
    kBusy,
    kClosed,
    kUnreachable,
    kRefused
  };
  Kind kind = Kind::kFrame;
  ChannelId channel{};
  std::string text = {};
};

struct MemoryAccess {
  const Process& owner;
  std::span<const std::byte> bytes;
  bool is_write = false;
  // The link address of the peer that comes through a key. Empty for the owner's own operation.
  std::string_view initiator;
  TimePoint posted;
};

class World {
 public:
  // Asked before the simulated network reads or writes a process's memory. If it says no, the
  // access is left out, so that a broken fence is reported and does not crash the test.
  using Observer = std::function<bool(const MemoryAccess&)>;

  // In real time the engines' own threads move the world, one at a time, under its lock.
  enum class Time : bool { kVirtual, kReal };

  World(uint64_t seed, Time time) : random_(seed), real_time_(time == Time::kReal) {}

  // Held by every entry from an engine. In real time it also catches up with the clock.
  std::unique_lock<std::mutex> Enter() {
    return real_time_ ? CatchUp() : std::unique_lock<std::mutex>();
  }
  // The longest that an engine may sleep and still move the world in time.
  Duration LongestSleep() const { return real_time_ ? Until(now_, next_event()) : Duration::max(); }

  TimePoint now() const { return now_; }
  TimePoint next_event() const { return queue_.empty() ? kNever : queue_.front().when; }
  // How many there have been.
  uint64_t events() const { return next_order_; }
  Random& random() { return random_; }
  // Runs the next event, or moves the clock to `limit` if that comes first.
  void Advance(TimePoint limit) {
    queue_.empty() || queue_.front().when > limit ? void(now_ = std::max(now_, limit)) : RunNext();
  }

  void At(TimePoint when, Callback<void()>&& event) { Schedule(when, event).travels = false; }
  // Runs `arrival` at `when`, or once the path is open again. Held arrivals keep their order.
  void Carry(uint32_t from, uint32_t to, TimePoint when, Callback<void()>&& arrival) {
    Happening& happening = Schedule(when, arrival);
    happening.travels = true;
    happening.path = {from, to};
  }
  // One direction only.
  void Cut(uint32_t from, uint32_t to) { cut_.try_emplace({from, to}); }
  void Mend(uint32_t from, uint32_t to);
  void MendAll();
  bool IsCut(uint32_t from, uint32_t to) const { return cut_.contains({from, to}); }

  // Each link from one machine to the other moves only so many bytes a second. Zero ends that.
  void Throttle(uint32_t from, uint32_t to, double rate) { rates_[{from, to}] = rate; }
  double Rate(uint32_t from, uint32_t to) const {
    const auto found = rates_.find({from, to});
    return found == rates_.end() ? 0 : found->second;
  }

  // Processes are never freed, so that late events can still ask whether one is dead.
  Process& NewProcess(uint32_t machine) {
    return processes_.emplace_back(Process{.machine = machine, .wake = {}});
  }

  void set_observer(Observer observer) { observer_ = std::move(observer); }
  bool MayTouch(const MemoryAccess& access) const {
    return !observer_ || access.bytes.empty() || observer_(access);
  }

  // The numbers of endpoints, for each machine. The lowest free one is given out again at once.
  std::map<std::pair<uint32_t, uint32_t>, struct QueuePair*> queue_pairs;
  // For each machine, a number below which none is free.
  std::map<uint32_t, uint32_t> lowest_free_number;
  // Control-plane listeners by address.
  std::map<std::string, Process*, std::less<>> listeners;
  Pool<ControlNews> news;
  uint64_t last_address_space = 0;
  uint64_t last_channel = 0;
  uint32_t last_port = 32767;

 private:
  struct Happening {
    Callback<void()> run;
    bool travels = false;
    std::pair<uint32_t, uint32_t> path;
  };
  struct Scheduled {
    // As one number, so that comparing takes no branch.
    __uint128_t rank() const {
      return static_cast<__uint128_t>(when.time_since_epoch().count()) << 64 | order;
    }

    TimePoint when;
    uint64_t order = 0;
    Happening* happening = nullptr;
  };
  struct IsLater {
    bool operator()(const Scheduled& one, const Scheduled& other) const {
      return one.rank() > other.rank();
    }
  };

  std::unique_lock<std::mutex> CatchUp();
  Happening& Schedule(TimePoint when, Callback<void()>& event);
  void RunNext();

  Random random_;
  const bool real_time_;
  std::mutex mutex_;
  TimePoint now_ = TimePoint(std::chrono::seconds(0));
  uint64_t next_order_ = 0;
  std::vector<Scheduled> queue_;
  Pool<Happening> happenings_;
  std::map<std::pair<uint32_t, uint32_t>, std::vector<Callback<void()>>> cut_;
  std::map<std::pair<uint32_t, uint32_t>, double> rates_;
  std::deque<Process> processes_;
  Observer observer_;
};

}  // namespace fenceline::internal
