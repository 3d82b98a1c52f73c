// What a process's NICs know of its queue pairs and keys. The process writes it, and its peers read
// it, so that the same rules judge a packet whichever of them carries it out.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

#include "soft/nic/channel.h"

namespace fenceline::nic {

inline constexpr uint32_t kMaxPairs = 1 << 14;
inline constexpr uint32_t kMaxKeys = 1 << 20;
inline constexpr uint32_t kMaxDomains = 1 << 16;
inline constexpr uint32_t kPsnMask = 0xffffff;

struct PairRecord {
  uint32_t psn() const { return sequence & kPsnMask; }
  void Advance(uint64_t from, uint32_t psn) {
    sequence.compare_exchange_strong(from, (from & ~uint64_t{kPsnMask}) | (psn & kPsnMask));
  }

  std::atomic<uint32_t> number;  // Zero unless it is ready to receive.
  // The next PSN that it expects, below a count of its connections. A peer that copies advances it,
  // and the count keeps a late one from advancing the next connection's.
  std::atomic<uint64_t> sequence;
  uint32_t domain;
  uint32_t access;
  uint32_t peer;
  uint32_t ece_options;
  uint16_t mtu;
  uint8_t nic;
  Service service;
  uint64_t secret;
};

// A key is the index of its record, and then a byte that may change when the record is used again.
struct KeyRecord {
  enum Kind : uint8_t { kFree, kRegion, kWindow1, kWindow2 };

  std::atomic<uint32_t> key;  // Zero unless it is valid.
  uint32_t domain;
  uint32_t access;
  uint32_t pair;  // A type 2 window serves only the queue pair that bound it.
  uint64_t first;
  uint64_t length;
  // What its owner has unmapped of it, or a range around that.
  std::atomic<uint64_t> lost_first;
  std::atomic<uint64_t> lost_end;
  uint64_t host;  // Where `first` is in the owner's memory.

  uint32_t region;  // The index of a bound window's region.
  uint32_t last_withdrawn;
  // Its owner has freed the memory. Peers then send packets, so that the owner sees them.
  std::atomic<bool> is_released;

  // For the owner alone.
  uint32_t windows;  // How many are bound to a region.
  uint8_t variant;
  Kind kind;
};

struct Tables {
  // The NIC thread holds it for life, and the kernel marks it when the process ends.
  pthread_mutex_t alive;
  // It rises after anything is withdrawn.
  alignas(64) std::atomic<uint64_t> revision;
  std::atomic<uint64_t> ports_down;  // A bit for each NIC.
  uint32_t port_mtu;
  Flaw flaw;
  std::array<std::atomic<uint8_t>, kMaxNics> address_kinds;  // As GidTable::kinds().
  // A peer raises it before it copies a write into this process.
  alignas(64) std::atomic<uint64_t> landings;
  // The NICs for which each domain has an address handle.
  alignas(64) std::array<std::atomic<uint64_t>, kMaxDomains> known_nics;
  std::array<PairRecord, kMaxPairs> pairs;
  std::array<KeyRecord, kMaxKeys> keys;
};

struct Judgement {
  bool ok() const { return verdict == Verdict::kDone; }

  Verdict verdict = Verdict::kDone;
  std::string reason = {};
  Bug bug = Bug::kNone;
  uint64_t host = 0;  // The first byte of the range that was judged.
};

// Whether the packet reaches the queue pair of `record`. It does not look at the sequence number.
Judgement Admit(const Tables& tables, const PairRecord& record, const Packet& packet);
// For an admitted write, read or atomic: the whole message's memory.
Judgement AuthorizeRemote(const Tables& tables, const PairRecord& record, const Packet& packet);
Judgement AuthorizeLocal(const Tables& tables, uint32_t domain, uint32_t key, uint64_t address,
                         uint64_t bytes, unsigned access);

// How far a fragment advances the sequence number.
inline uint32_t PacketsIn(uint32_t bytes, uint32_t mtu) {
  return bytes == 0 ? 1 : (bytes + mtu - 1) / mtu;
}

}  // namespace fenceline::nic
