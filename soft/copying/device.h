// What the tcp and shm devices share.
//
// They keep one rule: only a buffer's owner touches it, by a plain copy inside Post() or Poll(). So
// nothing is pinned, no command is slow, and a fence is a change to a local table, whatever the
// peer does.
#pragma once

#include <sys/epoll.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>

#include "hw/adapter.h"
#include "soft/copying/block.h"
#include "transport/base/pages.h"

namespace fenceline::internal {

class CopyingLink;

// A link copies about this much in each direction for one Post() or Poll(), so that bulk data
// starves neither other links nor the loop that sends heartbeats.
inline constexpr size_t kTurnBytes = size_t{512} << 10;

class CopyingDevice : public Adapter {
 public:
  // What a device needs of the system.
  struct Resources {
    static Result<Resources> Acquire();

    Descriptor epoll;
    Pages arrivals;
  };

  // The rest is for links.

  // Of the last Poll().
  TimePoint now() const { return now_; }
  // `link` gets OnReady(). Returns false, with errno set, if it fails.
  bool Watch(int operation, int fd, uint32_t events, CopyingLink& link);

  // Where messages lie until the next Poll(). A link stops reading when too little is left, and
  // goes on then.
  std::span<std::byte> room_for_arrivals() const { return room_; }
  void KeepArrivals(size_t bytes) {
    room_ = room_.subspan(std::min(RoundUp(bytes, kCacheLineBytes), room_.size()));
  }
  // Nothing was kept since room_for_arrivals() gave `room`.
  void ReturnArrivals(std::span<std::byte> room) { room_ = room; }

 protected:
  CopyingDevice(std::string provider, Resources resources);

  // Starts each Reap().
  void BeginPoll(TimePoint now) {
    now_ = now;
    room_ = resources_.arrivals.bytes();
  }
  // Calls OnReady() on the links whose descriptors are.
  void PollDescriptors();
  // For a loop that spins on its busy links: whether the others are due for a look.
  bool descriptors_are_due() const { return now_ >= descriptors_due_; }
  int epoll() const { return resources_.epoll.get(); }

 private:
  void Pin(RegionId region, const MemoryRange& memory, StatusCallback done) final;
  void Unpin(RegionId /*region*/, Callback<void()> done) final { done(); }

  const Resources resources_;
  std::span<std::byte> room_;
  TimePoint now_;
  TimePoint descriptors_due_;
  size_t turn_ = 0;
};

}  // namespace fenceline::internal
