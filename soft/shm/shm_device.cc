#include "soft/shm/shm_device.h"

#include <utility>

#include "soft/shm/shm_link.h"

namespace fenceline::internal {
namespace {

// After this a loop that never sleeps stops polling a link, so that idle ones cost nothing.
constexpr Duration kAwakeTime = std::chrono::milliseconds(2);

class ShmDevice final : public CopyingDevice {
 public:
  ShmDevice(Resources resources, Rendezvous rendezvous)
      : CopyingDevice("shm", std::move(resources)), rendezvous_(std::move(rendezvous)) {}
  ~ShmDevice() override { CloseEverything(); }

 private:
  void FindEndpoint(const LinkOptions& /*options*/, EndpointCallback done) override {
    done(std::shared_ptr<Endpoint>(std::make_shared<ShmLink>(*this, rendezvous_, awake_)));
  }

  void Reap(TimePoint now, Effort effort) override {
    BeginPoll(now);
    if (effort != Effort::kQuick) [[unlikely]] {
      Sweep();
    } else if (descriptors_are_due()) [[unlikely]] {
      PollDescriptors();
    }
    for (ShmLink& link : awake_) link.Poll();
    // The last may have found no room for their messages.
    if (room_for_arrivals().size() < kRoomForARecord && !awake_.empty()) [[unlikely]]
      awake_.PushBack(awake_.TakeFront());
  }

  void Sweep() {
    for (ShmLink& link : awake_) {
      if (link.IdleTime({}) >= kAwakeTime) link.TryToSleep();
    }
    PollDescriptors();
  }

  Duration ArmBackEnd(TimePoint /*now*/, Waits& descriptors) override {
    descriptors.push_back(Readable(epoll()));
    for (ShmLink& link : awake_) link.TryToSleep();
    return awake_.empty() ? Duration::max() : Duration::zero();
  }

  const Rendezvous rendezvous_;
  List<ShmLink> awake_;
};

}  // namespace

Result<std::unique_ptr<Device>> OpenShmDevice(const std::string& folder) {
  Result<CopyingDevice::Resources> resources = CopyingDevice::Resources::Acquire();
  if (!resources.ok()) return resources.status();
  Result<Rendezvous> rendezvous = Rendezvous::Open(folder);
  if (!rendezvous.ok()) return rendezvous.status();
  return {std::make_unique<ShmDevice>(std::move(*resources), std::move(*rendezvous))};
}

}  // namespace fenceline::internal
