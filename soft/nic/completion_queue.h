#pragma once

#include <infiniband/verbs.h>

#include <mutex>
#include <vector>

#include "soft/nic/objects.h"

namespace fenceline::nic {

class QueuePair;

struct Completion {
  ibv_wc entry{};
  // Polling it frees this many slots of the pair's send queue. Null once the pair was reset.
  QueuePair* pair = nullptr;
  uint32_t slots = 0;
  uint64_t serial = 0;  // The request's, or zero for a receive.
  uint64_t time = 0;    // In nanoseconds of CLOCK_REALTIME, where the queue asks for it.
  uint8_t source_nic = 0;
  bool took_no_receive = false;
};

// EFA's view. The headers of older releases lack its second function.
struct EfaCqFunctions {
  uint64_t comp_mask = 0;
  int (*read_sgid)(EfaCqFunctions*, ibv_gid*) = nullptr;
  bool (*is_unsolicited)(EfaCqFunctions*) = nullptr;
};

class CompletionQueue : public ibv_cq_ex {
 public:
  static CompletionQueue& Of(ibv_cq* queue) { return Of(reinterpret_cast<ibv_cq_ex*>(queue)); }
  static CompletionQueue& Of(ibv_cq_ex* queue) { return *static_cast<CompletionQueue*>(queue); }
  CompletionQueue() : ibv_cq_ex{} {}
  ibv_cq* plain() { return ibv_cq_ex_to_cq(this); }

  void Push(const Completion& completion, bool solicited = false);
  bool Pop(Completion& completion);
  size_t size() const { return count_; }
  // For a pair that was reset or destroyed.
  void Forget(const QueuePair& pair, bool erase);

  void Arm(bool solicited_only);
  void Disarm();
  // It has overrun, and takes nothing more.
  bool ruined() const { return ruined_; }

  NewerFunctions newer{};
  VendorView<EfaCqFunctions, CompletionQueue> efa;
  uint32_t number = 0;  // What its handle should be.
  bool stamps_time = false;
  bool ignores_overrun = false;
  size_t users = 0;
  uint32_t comp_events_given = 0;
  uint32_t async_events_given = 0;
  // Held from a successful start_poll to end_poll.
  std::mutex polling;
  Completion current;

 private:
  enum class Armed : uint8_t { kNo, kSolicited, kAny };

  Completion& At(size_t position) { return ring_[(first_ + position) & (ring_.size() - 1)]; }

  std::vector<Completion> ring_;  // It grows with use.
  size_t first_ = 0;
  size_t count_ = 0;
  Armed armed_ = Armed::kNo;
  bool ruined_ = false;
};

}  // namespace fenceline::nic
