// Finds send buffers that change before the program may know that the NIC has read them. A real NIC
// reads them after the post has returned, and this one mostly before, which would hide the bug.
//
// Besides a completion, anything that arrives from a peer may be its answer, after which programs
// rightly use the buffer again. So each buffer is compared before either can be seen. A comparison
// overwrites Keys::parts().
#pragma once

#include <list>
#include <map>

#include "soft/nic/request.h"

namespace fenceline::nic {

class Machine;
class QueuePair;
struct Region;

class BufferWatch {
 public:
  explicit BufferWatch(Machine& machine) : machine_(machine) {}

  // A post calls the first for each request, and the second at its end, which keeps the checksums
  // from delaying the data.
  void OnPost(const QueuePair& pair, const Request& request);
  void Seal();

  // The program is about to see the completion of the request with this serial number.
  void OnPolled(const QueuePair& pair, uint64_t serial);
  // It is about to see something from a peer, or the NIC to lose the right to read a buffer. A
  // queue pair's own writes do not answer it, so `but` may name one.
  void CompareAll(const QueuePair* but = nullptr) {
    if (!sealed_.empty()) Drain(but);
  }
  // If so, the NIC must compare all before it changes this memory.
  bool Covers(std::span<const iovec> parts) const;
  void BeforeDeregistration(const Region& region);
  void Forget(const QueuePair& pair);

 private:
  struct Buffer {
    const QueuePair* pair = nullptr;
    uint64_t serial = 0;
    uint64_t id = 0;
    unsigned opcode = 0;
    bool is_signalled = false;
    uint64_t bytes = 0;
    std::vector<ibv_sge> list;
    uint64_t landings = 0;  // As Tables::landings, before it was sent.
    bool is_sampled = false;
    uint64_t checksum = 0;
    TimePoint sealed_at;
  };

  void Drain(const QueuePair* but);
  std::optional<uint64_t> Checksum(const Buffer& buffer);
  void Compare(const Buffer& buffer);
  void Judge(const Buffer& buffer, uint64_t checksum);
  // For one whose own completion the program is not waiting for. `checked` was found mapped just
  // now.
  void CompareIfMapped(const Buffer& buffer, TimePoint now, iovec& checked);

  Machine& machine_;
  std::list<Buffer> unsealed_;
  std::map<const QueuePair*, std::list<Buffer>> sealed_;
  std::list<Buffer> spare_;
  // A range around all that is sealed.
  uintptr_t first_ = UINTPTR_MAX;
  uintptr_t end_ = 0;
  // The bytes that may be read whole. Beyond them only samples are, so a stream keeps its speed.
  int64_t allowance_ = kAllowance;
  TimePoint refilled_at_;
  static constexpr int64_t kAllowance = 64 << 20;
};

}  // namespace fenceline::nic
