#include <fenceline/engine.h>

#include "transport/runtime/entry.h"

namespace fenceline {
namespace internal {
namespace {

template <typename Done>
void AwaitCommand(Loop& loop, const Done& done) {
  if (loop.simulated_runners() == 0) {
    loop.Await(kNever, done);
  } else if (!loop.Await(loop.core().After(std::chrono::microseconds(1)), done)) {
    loop.Drive(kNever, done);
  }
}

}  // namespace

Status AwaitRegistration(Loop& loop, Region& region) {
  const Shared<Region> held = region;
  AwaitCommand(loop, [&] { return !region.registering(); });
  return loop.closed() && region.status().ok() ? EngineClosed() : region.status();
}

Result<Memory> ToMemory(Loop& loop, Region& region) {
  static constexpr auto kTakeBack = [](Loop& loop, Region& region) {
    const auto returned = [&] { return !region.has_leases(); };
    // Asking may break a lane that others use, and most leases end by themselves in a moment.
    region.AskForLeases(false);
    loop.Await(loop.core().After(loop.core().settings().drain_timeout), returned);
    region.AskForLeases(true);
    loop.Await(kNever, returned);
    region.Close();
    AwaitCommand(loop, [&] { return region.deregistered(); });
  };
  const Shared<Region> held = region;
  const Status status = AwaitRegistration(loop, region);
  if (!status.ok()) {
    kTakeBack(loop, region);
    return status;
  }
  if (region.numa_node < 0 && region.range().is_host() && loop.core().limits().rails() > 1) {
    region.numa_node = loop.host().NumaNodeOf(region.bytes().data());
  }
  return Access::Wrap<Memory>(loop, region, kTakeBack);
}

}  // namespace internal

Result<Memory> Engine::Register(void* data, size_t bytes, const MemoryOptions& options) {
  return internal::Enter(*this, [&](internal::Loop& loop) -> Result<Memory> {
    if (data == nullptr || bytes == 0) {
      return Status(Code::kInvalidArgument, "there is nothing to register; give at least one byte");
    }
    const internal::MemoryRange range{.bytes = {static_cast<std::byte*>(data), bytes},
                                      .dmabuf = options.dmabuf,
                                      .dmabuf_offset = options.dmabuf_offset,
                                      .gpu = options.gpu,
                                      .read_only = options.read_only,
                                      .is_pool = true};
    auto& region = internal::New<internal::Region>(loop.core(), range);
    region.numa_node = options.numa_node;
    return ToMemory(loop, region);
  });
}

std::span<std::byte> Memory::bytes() const {
  return handle_ ? handle_->bytes() : std::span<std::byte>();
}

}  // namespace fenceline
