// A simulated network card: queue pairs, keys and a completion queue, with no fence of its own
// making. Data moves in fragments, apart from its completion, and lands for as long as the target's
// queue pair and key let it, whatever the initiator has done meanwhile.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "hw/adapter.h"
#include "soft/sim/profile.h"
#include "soft/sim/world.h"

namespace fenceline::internal {

struct SimAddress {
  uint32_t machine = 0;
  uint32_t number = 0;
  // Drawn for each queue pair, as a first sequence number or a queue key is. Numbers alone recur.
  uint64_t nonce = 0;
  uint64_t mtu_bytes = 0;
  uint8_t fences_by_key = 0;
};

// A write that has been placed, and that the target's processor cannot see yet.
struct HiddenWrite {
  uint64_t source = 0;  // The nonce of the queue pair that sent it.
  uint64_t key = 0;
  TimePoint until;
  std::byte* at = nullptr;
  std::vector<std::byte> data;
};

struct QueuePair {
  template <typename Predicate>
  void ShowWrites(const Predicate& chosen) {
    if (hidden_writes.empty()) return;
    std::erase_if(hidden_writes, [&](const HiddenWrite& write) {
      if (chosen(write)) std::ranges::copy(write.data, write.at);
      return chosen(write);
    });
  }
  void ShowWritesFrom(const SimAddress& source) {
    ShowWrites([&](const HiddenWrite& write) { return write.source == source.nonce; });
  }
  void ShowWritesTo(std::span<const std::byte> bytes);

  Nic* nic = nullptr;  // Null once it is destroyed.
  SimAddress address;
  std::string name;  // The address, as links exchange it.
  bool is_public = false;
  bool failed = false;
  bool refused = false;  // By its peer. The news is on its way.
  size_t outstanding = 0;
  // Connected profiles only.
  LinkId link;
  SimAddress peer;
  // Keep the ordered profiles in order.
  TimePoint last_arrival;
  TimePoint last_answer;
  // By the machine at the other end of a slow path: when its last byte will have crossed.
  std::map<uint32_t, TimePoint> crossing_until;
  std::vector<HiddenWrite> hidden_writes;  // The oldest first.
  bool awaits_showing = false;
};

struct NicEntry {
  enum class Kind : uint8_t { kCompleted, kReceived, kWritten, kLinkDown, kEndpointFailed };
  Kind kind = Kind::kCompleted;
  std::shared_ptr<QueuePair> queue_pair;
  OpId op = {};
  WorkError error = WorkError::kNone;
  bool displaced = false;
  uint32_t immediate = 0;
  std::vector<std::byte> message = {};
};

// The caller holds World::Enter().
class Nic {
 public:
  Nic(World& world, Process& process, const SimProfile& profile, const SimHardware& hardware);
  Nic(const Nic&) = delete;
  Nic& operator=(const Nic&) = delete;
  ~Nic();

  // A public one has that key as its nonce.
  Result<std::shared_ptr<QueuePair>> CreateQueuePair(std::optional<uint64_t> public_key);
  // Each completion that is still owed then either arrives as a flush or vanishes.
  void Destroy(QueuePair& queue_pair);
  // What the kernel does for a process that dies.
  void DestroyAll();

  RemoteKey AddKey(std::span<std::byte> bytes, Rights rights);
  void RemoveKey(uint64_t key);

  // Returns false if a queue is full.
  bool Post(const std::shared_ptr<QueuePair>& from, const SimAddress& to, const Work& work,
            OpId op);

  // Runs what waited for this process to poll, and moves the new entries to `out`.
  void Poll(std::vector<NicEntry>& out);
  // As Device::IdleTime(). Only a device that runs over sockets can tell.
  Duration IdleTime(const QueuePair& ours, const SimAddress& theirs) const;
  bool has_news() const { return !entries_.empty() || !unpolled_.empty(); }

 private:
  struct Transfer;
  using TransferPtr = std::shared_ptr<Transfer>;
  struct KeyRecord {
    std::span<std::byte> bytes;
    uint64_t address = 0;
    Rights rights = Rights::kRead;
  };

  // The initiator's side. Static, because either card may be gone by the time an event runs.
  static void Depart(const TransferPtr& transfer, size_t offset, size_t bytes);
  static void Complete(const TransferPtr& transfer, WorkError error);
  static void OnSilence(const TransferPtr& transfer);
  static bool CopyLocal(const Transfer& transfer, size_t offset, std::span<std::byte> bytes,
                        bool to_memory);
  // The target's side.
  struct Fragment;
  static void Arrive(Fragment fragment);
  static void Refuse(const TransferPtr& transfer, WorkError error);
  std::byte* Translate(Transfer& transfer);
  void Land(QueuePair& target, Fragment& fragment, std::byte* base);
  void Place(QueuePair& target, Fragment& fragment, std::byte* at);
  static void ShowLater(const std::shared_ptr<QueuePair>& target);
  static void Answer(const TransferPtr& transfer, Callback<void()>&& at_initiator);

  TimePoint ArrivalTime(TimePoint& last);
  void Push(NicEntry entry);
  void Break(QueuePair& queue_pair, WorkError error, bool displaced = false);
  void Flush(const QueuePair* queue_pair);
  void Poison(const Transfer& transfer);

  World& world_;
  Process& process_;
  const SimProfile profile_;
  const SimHardware hardware_;
  const uint64_t address_space_;
  std::map<uint32_t, std::shared_ptr<QueuePair>> queue_pairs_;
  std::map<uint64_t, KeyRecord> keys_;
  std::list<TransferPtr> in_flight_;  // In posting order.
  size_t unread_completions_ = 0;
  size_t unread_arrivals_ = 0;
  TimePoint wire_free_at_;
  std::vector<NicEntry> entries_;
  // Fragments that need the process to poll: for progress, or to free a receive buffer.
  std::vector<Callback<void()>> unpolled_;
  std::vector<Callback<void()>> polled_;
  bool polling_ = false;
};

}  // namespace fenceline::internal
