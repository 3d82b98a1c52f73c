#include "soft/sim/real_time.h"

#include "soft/sim/sim_control.h"
#include "soft/sim/sim_device.h"
#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

std::shared_ptr<World> SharedWorld() {
  static std::mutex mutex;
  static std::weak_ptr<World> current;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<World> world = current.lock();
  if (world == nullptr) current = world = std::make_shared<World>(1, World::Time::kReal);
  return world;
}

}  // namespace

void JoinRealTimeWorld(Parts& parts, const SimProfile& profile, size_t rails,
                       const EngineOptions& options) {
  static std::atomic<uint32_t> machines = 0;
  const uint32_t machine = ++machines;
  const std::shared_ptr<World> world = SharedWorld();
  Process* process = nullptr;
  {
    const auto lock = world->Enter();
    process = &world->NewProcess(machine);
    // The host outlives the device and the control plane, and only they cause wakes.
    process->wake = [host = parts.host.get()] { host->Wake(); };
  }
  const SimHardware hardware{.rails = rails};
  parts.device = MakeSimDevice(world, *process, profile, hardware);
  parts.control = std::make_unique<SimControl>(world, *process, fmt::format("sim-{}", machine),
                                               options, hardware.latency);
}

}  // namespace fenceline::internal
