#include "hw/gpu/gpu.h"

#include "check/checks.h"
#include "transport/base/pattern.h"

namespace fenceline::check {
namespace {

constexpr size_t kGpuBytes = kMiB;
// Bytes that lag behind their completion do so only now and then.
constexpr uint64_t kRounds = 32;

Result<std::shared_ptr<Gpu>> FirstGpu() {
  const Result<Cuda>& cuda = LoadCuda();
  if (!cuda.ok()) return Status(Code::kUnsupported, "there is no CUDA driver");
  const Status started = cuda->Check(cuda->cuInit(0), "there is no GPU");
  return started.ok() ? Gpu::Open(0) : started;
}

Segment AllocateOn(const std::shared_ptr<Gpu>& gpu, Rail& rail) {
  const Gpu::Current current(*gpu);
  Cuda::Address address = 0;
  const Status status =
      gpu->cuda().Check(gpu->cuda().cuMemAlloc(&address, kGpuBytes), "cannot allocate on the GPU");
  if (!status.ok()) throw Error(status);
  auto* const start = reinterpret_cast<std::byte*>(address);  // NOLINT(*-int-to-ptr)
  const auto free = [gpu](void* data) {
    const Gpu::Current again(*gpu);
    gpu->cuda().cuMemFree(AddressOf(data));
  };
  return rail.Register({.bytes = {start, kGpuBytes}, .gpu = 0}, {start, free});
}

}  // namespace

Finding GpuSeesWrites(Rail& rail) {
  const Result<std::shared_ptr<Gpu>> gpu = rail.is_target() ? FirstGpu() : std::shared_ptr<Gpu>();
  if (rail.Either(!gpu.ok())) return Skip(gpu.status().message());
  const Segment on_host = rail.Allocate(kGpuBytes);
  const Segment memory = rail.is_target() ? AllocateOn(*gpu, rail) : on_host;
  const std::string warning = rail.warning();
  rail.Connect();
  const RemoteKey key = rail.Share(memory, Rights::kWrite);
  for (uint64_t round = 1; round <= kRounds; ++round) {
    if (!rail.is_target()) {
      FillPattern(BytesOf(on_host), round);
      const Status status = rail.Perform({.local = on_host, .remote = key});
      if (!status.ok()) {
        return Fail("a write to the GPU " + status.message(),
                    "the NIC cannot reach the GPU. Turn off PCIe ACS or set the IOMMU to pass "
                    "through, or use host memory");
      }
    }
    rail.Announce();
    if (rail.is_target()) {
      const Gpu::Copy copy{memory.data, on_host.data, kGpuBytes};
      const Status status = gpu.value()->Run(Towards::kHost, {&copy, 1});
      if (!status.ok()) throw Error(status);
      if (!HasPattern(BytesOf(on_host), round)) {
        return Fail("the GPU shows old bytes after the flush",
                    "a kernel may read old bytes. Use host memory, update the GPU's driver, and "
                    "report this output");
      }
    }
    rail.Swap();
  }
  if (!rail.is_target()) return {};
  // Staging keeps the promises, and proves nothing of the NIC.
  if (!warning.empty()) return Skip("the bytes arrive, but " + warning);
  return Pass(rail.limits().reaches_gpu_memory
                  ? "GPU memory registers, and shows each write after the flush"
                  : "GPU memory is staged, and shows each write");
}

}  // namespace fenceline::check
