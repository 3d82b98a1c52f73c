#include "soft/copying/device.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "soft/copying/link.h"
#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

constexpr size_t kArrivalBytes = size_t{512} << 10;
constexpr size_t kCopiedSegments = 64;
// A system call this often takes a few per cent of a spin.
constexpr Duration kDescriptorInterval = std::chrono::microseconds(10);

}  // namespace

Result<CopyingDevice::Resources> CopyingDevice::Resources::Acquire() {
  Descriptor epoll = Descriptor::Uninherited([] { return epoll_create1(EPOLL_CLOEXEC); });
  if (!epoll) return SystemFailure("cannot create the device's epoll set", errno);
  Result<Pages> arrivals = Pages::Allocate(kArrivalBytes);
  if (!arrivals.ok()) return arrivals.status();
  return Resources{.epoll = std::move(epoll), .arrivals = std::move(*arrivals)};
}

CopyingDevice::CopyingDevice(std::string provider, Resources resources)
    : Adapter({.provider = std::move(provider),
               .max_send_bytes = kCopiedSendBytes,
               .max_transfer_bytes = kCopiedTransferBytes,
               .max_segments = kCopiedSegments,
               .can_write = true,
               .can_read = true,
               .fences_alone = true},
              nullptr),
      resources_(std::move(resources)) {}

bool CopyingDevice::Watch(int operation, int fd, uint32_t events, CopyingLink& link) {
  epoll_event event{.events = events, .data = {.ptr = &link}};
  return epoll_ctl(epoll(), operation, fd, &event) == 0;
}

// The kernel puts those that it reports behind the others that are ready. Among them each is first
// in turn, as the last may find no room for their messages.
void CopyingDevice::PollDescriptors() {
  descriptors_due_ = now_ + kDescriptorInterval;
  std::array<epoll_event, 32> ready;  // NOLINT(*-member-init): the kernel fills it.
  const int count = epoll_wait(epoll(), ready.data(), ready.size(), 0);
  ++turn_;
  for (int i = 0; i < count; ++i) {
    const epoll_event& event = ready[(turn_ + i) % count];
    static_cast<CopyingLink*>(event.data.ptr)->OnReady(event.events);
  }
  if (std::cmp_equal(count, ready.size())) descriptors_due_ = {};
}

void CopyingDevice::Pin(RegionId /*region*/, const MemoryRange& memory, StatusCallback done) {
  if (memory.is_host()) return done({});
  done({Code::kUnsupported, "tcp and shm cannot use GPU or dma-buf memory; register host memory"});
}

}  // namespace fenceline::internal
