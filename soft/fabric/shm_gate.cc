#include "soft/fabric/shm_gate.h"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>

#include "soft/fabric/shm_files.h"

namespace fenceline::internal {
namespace {

using namespace std::chrono_literals;

constexpr uint64_t kHolder = UINT32_MAX;
constexpr uint64_t kNews = uint64_t{1} << 32;      // The provider has something to do.
constexpr uint64_t kAnswer = uint64_t{1} << 33;    // A peer waits to hear that it was done.
constexpr uint64_t kSleeping = uint64_t{1} << 34;  // Ring the bell with the news.
constexpr uint64_t kEnded = uint64_t{1} << 35;     // Closed or poisoned: nobody enters again.

// How often to look whether a peer that holds us up is halted.
constexpr Duration kCheckInterval = 10ms;
// A holder is inside for microseconds, or for one copy. /proc does not show every kind of halt.
constexpr Duration kLongestHold = 5s;
// How long a healthy target gets to execute our last work, before the fence costs it its endpoint.
constexpr Duration kGraceBeforePoison = 10ms;
// How long a peer may leave our work lying while that holds up work for others.
constexpr Duration kLongestNeglect = 100ms;
// Half of the operations that the provider takes, for all peers together.
constexpr size_t kLargeShare = 512;
// How long progress waits to pin a peer, before it looks whether the holder is halted.
constexpr Duration kPinTimeout = 200us;

// The endpoints of this process, by name. Never destroyed, as engines may close during exit.
struct Neighbours {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<void>, std::less<>> endpoints;

  static Neighbours& Get() {
    static auto* const neighbours = new Neighbours;
    return *neighbours;
  }
};

// Sets and clears flags in one step, and wakes the owner if there is news for it.
void Signal(const GateFiles& files, uint64_t set, uint64_t clear, uint64_t expected = 0) {
  while (!files.page().word.compare_exchange_weak(
      expected, (expected & ~clear) | set, std::memory_order_acq_rel, std::memory_order_relaxed)) {
  }
  // Only the owner clears kSleeping: we could be halted just here, and the next peer must still
  // ring.
  if (set != 0 && (expected & kSleeping) != 0) files.Ring();
}

class ShmGate final : public Gate {
 public:
  ShmGate(GateFiles files, unsigned libfabric_major)
      : files_(std::move(files)),
        self_(files_.page().owner),
        is_libfabric_1_(libfabric_major < 2) {}

  ~ShmGate() override { End(); }

  const std::string& name() const override { return files_.name(); }

  Status Publish(const std::shared_ptr<void>& endpoint) override {
    if (Status status = files_.ReserveEndpoint(); !status.ok()) return status;
    Neighbours& neighbours = Neighbours::Get();
    const std::scoped_lock lock(neighbours.mutex);
    std::erase_if(neighbours.endpoints, [](const auto& entry) { return entry.second.expired(); });
    neighbours.endpoints[name()] = endpoint;
    return {};
  }

  Result<Peer*> Add(std::string_view name) override {
    Result<GateFiles> files = GateFiles::Open(name);
    if (!files.ok()) return files.status();
    Neighbours& neighbours = Neighbours::Get();
    const std::scoped_lock lock(neighbours.mutex);
    const auto neighbour = neighbours.endpoints.find(name);
    const bool is_neighbour = neighbour != neighbours.endpoints.end();
    if (is_neighbour) kept_open_.try_emplace(neighbour->first, neighbour->second.lock());
    if ((files->page().word.load() & kEnded) != 0) {
      return Status(Code::kUnavailable, "the peer's endpoint has closed");
    }
    ShmPeer& peer = peers_.emplace_back(std::move(*files));
    // 2.x takes a short cut to a name of its own process, and then crashes on that peer's first
    // write. With a slash the name is the same file, and not one that it knows.
    peer.address = (is_neighbour && !is_libfabric_1_ ? "/" : "") + std::string(name);
    return &peer;
  }

  void Remove(Peer& peer) override {
    std::erase(awaited_, &peer);
    peers_.remove_if([&](const ShmPeer& other) { return &other == &peer; });
  }

  bool IsOpen(const Peer& peer) const override {
    const GateFiles& files = static_cast<const ShmPeer&>(peer).files;
    return (files.page().word.load() & kEnded) == 0 && !files.OwnerIsGone();
  }

  Entry EnterPeer(Peer& peer) override {
    std::atomic<uint64_t>& word = static_cast<ShmPeer&>(peer).files.page().word;
    // A short spin: the holder is usually about to leave, and a retry costs a round of the loop.
    uint64_t seen = 0;
    for (int tries = 0; tries < 256; ++tries) {
      if ((seen & kEnded) != 0) return Entry::kNever;
      if ((seen & kHolder) != 0) {
        seen = word.load(std::memory_order_relaxed);
      } else if (word.compare_exchange_strong(seen, seen | self_, std::memory_order_acquire)) {
        return Entry::kEntered;
      }
    }
    return Entry::kNotNow;
  }

  void LeavePeer(Peer& any, size_t newly_lent) override {
    auto& peer = static_cast<ShmPeer&>(any);
    const bool lent_more = newly_lent > 0;
    if (lent_more) {
      peer.files.page().queued += static_cast<uint32_t>(newly_lent);
      peer.passes_at_last_loan = peer.files.page().passes.load(std::memory_order_relaxed);
      if (awaited_.empty()) files_.page().waiting.store(1);
      if (std::ranges::count(awaited_, &peer) == 0) {
        awaited_.push_back(&peer);
        peer.passes_at_check = peer.passes_at_last_loan;
        peer.still_since = kNever;
        peer.neglects = false;
      }
    }
    wants_another_ = wants_another_ || peer.lent == 0 || !peer.neglects;
    Signal(peer.files, kNews | (lent_more ? kAnswer : 0), kHolder, self_);
  }

  Entry Enter(TimePoint now, bool insist) override {
    std::atomic<uint64_t>& word = files_.page().word;
    if (armed_) Disarm();
    // The usual case, tried blind: a look first would fetch the cache line once to read it and then
    // again to write it.
    uint64_t seen = kNews;
    const bool entered = word.compare_exchange_strong(seen, self_, std::memory_order_acquire);
    if (!entered) {
      if ((seen & kEnded) != 0) return Entry::kNever;
      insist = insist || (seen & kNews) != 0;
    }
    if ((!awaited_.empty() || (seen & kHolder) != 0) && now >= next_check_) {
      if (IsStuck(now, seen)) {
        if (entered) word.fetch_and(~kHolder);
        return Entry::kNever;
      }
      insist = true;
    }
    if (!entered && (!insist || (seen & kHolder) != 0 ||
                     !word.compare_exchange_strong(seen, self_, std::memory_order_acquire))) {
      return Entry::kNotNow;
    }
    held_since_ = kNever;
    if (is_libfabric_1_ && !awaited_.empty() && !PinAwaitedPeers(now)) {
      Signal(files_, kNews | (seen & kAnswer), kHolder, self_);
      return Entry::kNotNow;
    }
    must_answer_ = (seen & kAnswer) != 0;
    queued_ = must_answer_ ? files_.page().queued.exchange(0) : 0;
    return Entry::kEntered;
  }

  // A round stops, and says nothing, after an operation whose key or range is wrong.
  size_t looks_needed() const override { return queued_ + (awaited_.empty() ? 0 : 1); }

  void Leave(bool emptied) override {
    GatePage& page = files_.page();
    if (emptied) {
      page.passes.store(page.passes.load(std::memory_order_relaxed) + 1, std::memory_order_release);
    }
    page.word.fetch_and(~kHolder, std::memory_order_release);
    if (!awaited_.empty()) ReviewAwaitedPeers();
    if (!must_answer_ && emptied) return;
    if (!emptied) page.word.fetch_or(kNews | kAnswer);
    for (const ShmPeer& peer : peers_) {
      if (peer.files.page().waiting.load() != 0) Signal(peer.files, kNews, 0);
    }
  }

  Duration Arm(Waits& descriptors) override {
    armed_ = true;
    const uint64_t seen = files_.page().word.fetch_or(kSleeping);
    const bool held = (seen & kHolder) != 0;
    if ((seen & kEnded) != 0 || ((seen & kNews) != 0 && !held)) return {};
    descriptors.push_back(Readable(files_.bell()));
    // A holder that only pinned us brings no news, and so does not ring.
    if (held) return (seen & kNews) != 0 ? 200us : kCheckInterval;
    return awaited_.empty() ? Duration::max() : kCheckInterval;
  }

  bool Close(TimePoint now) override {
    End();
    if (poison_at_ == kNever) poison_at_ = Later(now, kGraceBeforePoison);
    std::erase_if(awaited_,
                  [&](const ShmPeer* peer) { return !MayTouchUs(*peer, now >= poison_at_); });
    return awaited_.empty();
  }

 private:
  struct ShmPeer final : Peer {
    explicit ShmPeer(GateFiles files) : files(std::move(files)) {}
    GateFiles files;
    uint64_t passes_at_last_loan = 0;
    uint64_t passes_at_check = 0;
    TimePoint still_since = kNever;
    bool neglects = false;  // It has made no pass for long, as its application is busy.
    bool pinned = false;
  };

  void End() const { files_.page().word.fetch_or(kEnded); }

  // A ring that comes after this wakes the next sleep for nothing, and is silenced then.
  void Disarm() {
    armed_ = false;
    files_.SilenceBell();
    files_.page().word.fetch_and(~kSleeping);
  }

  bool IsStuck(TimePoint now, uint64_t seen) {
    const bool was_checked = next_check_ + kCheckInterval * 4 > now;
    next_check_ = now + kCheckInterval;
    const auto holder = static_cast<pid_t>(seen & kHolder);
    if (holder == 0 || !was_checked) held_since_ = kNever;
    if (holder != 0 && held_since_ == kNever) {
      held_since_ = now;
    } else if (holder != 0 && (IsHalted(holder) || now - held_since_ > kLongestHold)) {
      // Unless it left just before it halted.
      return (files_.page().word.load() & kHolder) == (seen & kHolder);
    }
    // 1.x completes in posting order across all peers, so one that is halted holds up the rest. A
    // pass follows each check, and collects what that peer finished before it halted.
    const bool held_up = is_libfabric_1_ && awaited_.size() > 1 &&
                         std::ranges::any_of(awaited_, [](const ShmPeer* peer) {
                           const GatePage& page = peer->files.page();
                           return (page.word.load() & kEnded) != 0 || IsHalted(page.owner);
                         });
    checks_held_up_ = IsHeldUpByBusyPeers(now) || held_up ? checks_held_up_ + 1 : 0;
    return checks_held_up_ >= 2;
  }

  bool IsHeldUpByBusyPeers(TimePoint now) {
    size_t neglected = 0;
    bool another_has_passed = false;
    for (ShmPeer* peer : awaited_) {
      const GatePage& page = peer->files.page();
      const uint64_t passes = page.passes.load();
      const bool has_passed = passes != peer->passes_at_last_loan;
      // One long copy is work too.
      const bool works = std::exchange(peer->passes_at_check, passes) != passes ||
                         static_cast<pid_t>(page.word.load() & kHolder) == page.owner;
      peer->still_since = works ? now : std::min(peer->still_since, now);
      peer->neglects = now - peer->still_since >= kLongestNeglect;
      if (peer->neglects) neglected += peer->lent;
      another_has_passed = another_has_passed || (!peer->neglects && (has_passed || works));
    }
    const bool is_crowded_out = std::exchange(wants_another_, false) && neglected >= kLargeShare;
    return is_crowded_out || (is_libfabric_1_ && neglected > 0 && another_has_passed);
  }

  // To complete an operation, 1.x tries the target's lock. Were we halted while we had it, the
  // target would spin on it, so we hold its gate too, unless whoever has that gate is halted.
  bool PinAwaitedPeers(TimePoint now) {
    const bool timed_out = Until(pinning_since_, now) > kPinTimeout;
    bool all = true;
    for (ShmPeer* peer : awaited_) {
      if (peer->files.name() == name()) continue;  // Ourselves, and we are inside.
      const Entry entry = EnterPeer(*peer);
      peer->pinned = entry == Entry::kEntered;
      if (entry != Entry::kNotNow) continue;
      const auto holder = static_cast<pid_t>(peer->files.page().word.load() & kHolder);
      all = all && timed_out && holder != 0 && IsHalted(holder);
    }
    if (std::ranges::all_of(awaited_, &ShmPeer::pinned)) pinning_since_ = kNever;
    if (all) return true;
    pinning_since_ = timed_out ? now : std::min(pinning_since_, now);
    for (ShmPeer* peer : awaited_) {
      if (std::exchange(peer->pinned, false)) Signal(peer->files, 0, kHolder, self_);
    }
    return false;
  }

  // Without cross-memory attach, data moves through bounce buffers and the two ends take turns.
  void ReviewAwaitedPeers() {
    std::erase_if(awaited_, [&](ShmPeer* peer) {
      const uint64_t unpin = std::exchange(peer->pinned, false) ? kHolder : 0;
      const uint64_t news = peer->lent > 0 ? kNews | kAnswer : 0;
      if ((unpin | news) != 0) Signal(peer->files, news, unpin, unpin & self_);
      return peer->lent == 0;
    });
    if (awaited_.empty()) files_.page().waiting.store(0);
  }

  // The target copies during the pass that finds the command, and never later.
  static bool MayTouchUs(const ShmPeer& peer, bool poison) {
    const GatePage& page = peer.files.page();
    if (page.passes.load() != peer.passes_at_last_loan || peer.files.OwnerIsGone()) return false;
    if (poison) Signal(peer.files, kEnded | kNews, 0);
    const uint64_t seen = page.word.load();
    return (seen & kEnded) == 0 || static_cast<pid_t>(seen & kHolder) == page.owner;
  }

  const GateFiles files_;
  const uint64_t self_;
  const bool is_libfabric_1_;
  std::list<ShmPeer> peers_;
  std::vector<ShmPeer*> awaited_;  // Those that have been lent something.
  std::map<std::string, std::shared_ptr<void>> kept_open_;
  bool armed_ = false;
  bool must_answer_ = false;
  uint32_t queued_ = 0;
  int checks_held_up_ = 0;
  bool wants_another_ = false;  // Since the last check, we have posted to a peer that is not busy.
  TimePoint next_check_;
  TimePoint held_since_ = kNever;
  TimePoint pinning_since_ = kNever;
  TimePoint poison_at_ = kNever;
};

}  // namespace

Result<std::unique_ptr<Gate>> MakeShmGate(unsigned libfabric_major) {
  GateFiles::RemoveLeftovers();
  Result<GateFiles> files = GateFiles::Create();
  if (!files.ok()) return files.status();
  return {std::make_unique<ShmGate>(std::move(*files), libfabric_major)};
}

}  // namespace fenceline::internal
