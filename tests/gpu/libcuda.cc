// A stand-in for CUDA's driver, with two GPUs, that is as harsh as the real one may be:
//  - The processor faults on its memory.
//  - A queued copy reads and writes at the last moment, some time after its stream is waited for.
//  - What a NIC writes through a dma-buf stays out of sight until a flush.
//  - Most calls need a current context, and a forked child has none.
//  - The application is always capturing a graph, so a thread must relax that mode to wait.
//  - A batch of copies faults on host memory that is not pinned, and on what was freed.
//  - Memory from cuMemCreate is many allocations, each unmapped alone, and refuses pointer
//    attributes.
// FENCELINE_TEST_CUDA may have the words "old", for no dma-buf, "hopper", for a GPU that needs no
// flush, and "stale", for one whose flush does nothing.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace {

using Address = uint64_t;

enum Error : uint16_t {
  kSuccess = 0,
  kInvalidValue = 1,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kNotFound = 500,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
};

constexpr int kGpus = 2;
constexpr size_t kPage = 4096;

struct Allocation {
  size_t bytes = 0;
  int gpu = 0;
  uint64_t id = 0;
  bool is_virtual = false;
  bool is_managed = false;
  std::byte* cells = nullptr;
};

// The NIC's view, and what that held when the GPU last looked.
struct Export {
  Address start = 0;
  std::byte* nics = nullptr;
  std::vector<std::byte> seen;
};

struct Copy {
  Address to = 0;
  Address from = 0;
  size_t bytes = 0;
  bool to_gpu = false;
};

struct Driver {
  std::mutex mutex;
  std::condition_variable changed;
  std::atomic<pid_t> process = 0;
  std::map<Address, Allocation> allocations;
  std::list<Export> exports;
  std::map<Address, size_t> pinned;
  uint64_t last_id = 0;
  bool holds_copies = false;
  size_t held = 0;
  std::atomic<int> resources = 0;
};

Driver& TheDriver() {
  static auto* const driver = new Driver();
  return *driver;
}

// Each is its GPU's number plus one.
thread_local std::vector<uintptr_t> contexts;
thread_local int capture_mode = 0;

bool Has(std::string_view word) {
  const char* words = secure_getenv("FENCELINE_TEST_CUDA");
  return words != nullptr && std::string_view(words).find(word) != std::string_view::npos;
}

std::byte* Pointer(Address address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(*-int-to-ptr)
}

// Runs `body` under the lock, if this thread has a context.
template <typename Body>
int InContext(const Body& body) {
  if (TheDriver().process != getpid()) return kNotInitialized;
  if (contexts.empty()) return kInvalidContext;
  const std::scoped_lock lock(TheDriver().mutex);
  return body(TheDriver());
}

std::pair<const Address, Allocation>* Find(Address address) {
  auto& all = TheDriver().allocations;
  auto found = all.upper_bound(address);
  if (found == all.begin()) return nullptr;
  --found;
  return address - found->first < found->second.bytes ? &*found : nullptr;
}

// Gives `use` the cells of each part, and its offset. Returns false at a hole.
template <typename Use>
bool ForEachPart(Address start, size_t bytes, const Use& use) {
  for (size_t done = 0; done < bytes;) {
    const auto* found = Find(start + done);
    if (found == nullptr) return false;
    const size_t within = start + done - found->first;
    const size_t part = std::min(bytes - done, found->second.bytes - within);
    use(found->second.cells + within, done, part);
    done += part;
  }
  return true;
}

bool IsAllocated(Address start, size_t bytes) {
  return ForEachPart(start, bytes, [](auto...) {});
}

bool IsPinned(Address address) {
  return std::ranges::any_of(
      TheDriver().pinned, [&](const auto& range) { return address - range.first < range.second; });
}

bool Load(std::byte* to, Address from, size_t bytes) {
  return ForEachPart(from, bytes, [&](const std::byte* cells, size_t offset, size_t part) {
    std::memcpy(to + offset, cells, part);
  });
}

bool Store(Address to, const std::byte* from, size_t bytes, const Export* source = nullptr) {
  for (Export& view : TheDriver().exports) {
    const Address first = std::max(to, view.start);
    const Address end = std::min(to + bytes, view.start + view.seen.size());
    if (first >= end) continue;
    std::memcpy(&view.seen[first - view.start], from + (first - to), end - first);
    if (&view != source)
      std::memcpy(view.nics + (first - view.start), from + (first - to), end - first);
  }
  return ForEachPart(to, bytes, [&](std::byte* cells, size_t offset, size_t part) {
    std::memcpy(cells, from + offset, part);
  });
}

[[gnu::no_sanitize_thread]] void Flush(Export& view) {
  std::vector<std::byte> now(kPage);
  for (size_t page = 0; page < view.seen.size(); page += kPage) {
    if (std::memcmp(view.nics + page, &view.seen[page], kPage) == 0) continue;
    std::memcpy(now.data(), view.nics + page, kPage);
    for (size_t first = 0, end = 0; first < kPage; first = end + 1) {
      for (end = first; end < kPage && now[end] != view.seen[page + end];) ++end;
      if (end > first) Store(view.start + page + first, &now[first], end - first, &view);
    }
  }
}

std::byte* Map(void* at, size_t bytes, int protection) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0);
  return static_cast<std::byte*>(mmap(at, bytes, protection, flags, -1, 0));
}

Address Reserve(size_t bytes) { return reinterpret_cast<Address>(Map(nullptr, bytes, PROT_NONE)); }

int Allocate(Address at, Allocation allocation) {
  return InContext([&](Driver& driver) {
    allocation.gpu = static_cast<int>(contexts.back() - 1);
    allocation.id = ++driver.last_id;
    allocation.cells = Map(nullptr, allocation.bytes, PROT_READ | PROT_WRITE);
    driver.allocations[at] = allocation;
    return kSuccess;
  });
}

int Enqueue(void* stream, const Copy& copy) {
  return InContext([&](Driver&) {
    if (!IsAllocated(copy.to_gpu ? copy.to : copy.from, copy.bytes)) return kInvalidValue;
    static_cast<std::vector<Copy>*>(stream)->push_back(copy);
    return kSuccess;
  });
}

int Count(int change) {
  return InContext([&](Driver& driver) {
    driver.resources += change;
    return kSuccess;
  });
}

std::atomic<int> unpinnings = 0;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage)
extern "C" {

// For tests: while copies are held, none lands. It returns how many streams wait for that.
size_t StandInHoldCopies(bool holds) {
  Driver& driver = TheDriver();
  const std::scoped_lock lock(driver.mutex);
  driver.holds_copies = holds;
  driver.changed.notify_all();
  return driver.held;
}

// Streams, pinned buffers and holds on contexts.
int StandInResources() {
  const std::scoped_lock lock(TheDriver().mutex);
  return TheDriver().resources + static_cast<int>(TheDriver().pinned.size());
}

// A real driver holds up the whole process for these, until every kernel has ended.
int StandInUnpinnings() { return unpinnings; }

int cuInit(unsigned /*flags*/) {
  pid_t none = 0;
  TheDriver().process.compare_exchange_strong(none, getpid());
  return TheDriver().process == getpid() ? kSuccess : kNotInitialized;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kNotInitialized  ? "initialization error"
          : error == kInvalidDevice ? "invalid device ordinal"
                                    : "invalid argument";
  return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  if (TheDriver().process != getpid()) return kNotInitialized;
  *device = ordinal;
  return ordinal >= 0 && ordinal < kGpus ? kSuccess : kInvalidDevice;
}

int cuDeviceGetName(char* name, int bytes, int /*device*/) {
  std::snprintf(name, bytes, "a stand-in for a GPU");
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  const std::map<int, int> values = {{75, Has("hopper") ? 9 : 8},
                                     {91, 1},
                                     {118, Has("hopper") ? 100 : 0},
                                     {124, Has("old") ? 0 : 1}};
  *value = values.contains(attribute) ? values.at(attribute) : 0;
  return kSuccess;
}

// Where the virtual NIC's sysfs has them, and in capitals, as the real driver writes.
int cuDeviceGetPCIBusId(char* text, int bytes, int device) {
  std::snprintf(text, bytes, "0000:%02X:00.0", 0x4a + device);
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = Pointer(device + 1);
  ++TheDriver().resources;
  return kSuccess;
}

int cuDevicePrimaryCtxRelease_v2(int /*device*/) {
  --TheDriver().resources;
  return kSuccess;
}

int cuCtxPushCurrent_v2(void* context) {
  contexts.push_back(reinterpret_cast<uintptr_t>(context));
  return kSuccess;
}

int cuCtxPopCurrent_v2(void** context) {
  if (contexts.empty()) return kInvalidContext;
  *context = Pointer(contexts.back());
  contexts.pop_back();
  return kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

int cuCtxSynchronize() { return Count(0); }

int cuPointerGetAttributes(unsigned count, const int* attributes, void** values, Address address) {
  if (TheDriver().process != getpid()) return kNotInitialized;
  const std::scoped_lock lock(TheDriver().mutex);
  const auto* found = Find(address);
  const Allocation what = found != nullptr ? found->second : Allocation{.gpu = -2};
  for (unsigned index = 0; index < count; ++index) {
    switch (attributes[index]) {
      case 2:
        *static_cast<unsigned*>(values[index]) = found != nullptr ? 2 : IsPinned(address) ? 1 : 0;
        break;
      case 7: *static_cast<uint64_t*>(values[index]) = what.id; break;
      case 8: *static_cast<unsigned*>(values[index]) = what.is_managed ? 1 : 0; break;
      case 9: *static_cast<int*>(values[index]) = what.gpu; break;
      default: return kInvalidValue;
    }
  }
  return kSuccess;
}

int cuPointerSetAttribute(const void* /*value*/, int /*attribute*/, Address address) {
  return InContext([&](Driver&) {
    const auto* found = Find(address);
    return found == nullptr ? kInvalidValue : found->second.is_virtual ? kNotSupported : kSuccess;
  });
}

int cuMemGetAddressRange_v2(Address* start, size_t* bytes, Address address) {
  return InContext([&](Driver&) {
    const auto* found = Find(address);
    if (found == nullptr) return kNotFound;
    *start = found->first;
    *bytes = found->second.bytes;
    return kSuccess;
  });
}

// A page of nothing follows each.
int cuMemAlloc_v2(Address* address, size_t bytes) {
  return Allocate(*address = Reserve(bytes + kPage), {.bytes = bytes});
}

int cuMemAllocManaged(Address* address, size_t bytes, unsigned /*flags*/) {
  return Allocate(*address = Reserve(bytes), {.bytes = bytes, .is_managed = true});
}

// Its addresses stay reserved.
int cuMemFree_v2(Address address) {
  return InContext([&](Driver& driver) {
    const auto entry = driver.allocations.extract(address);
    if (!entry) return kInvalidValue;
    munmap(entry.mapped().cells, entry.mapped().bytes);
    driver.exports.remove_if([&](const Export& view) {
      return view.start - address < entry.mapped().bytes &&
             munmap(view.nics, view.seen.size()) == 0;
    });
    return kSuccess;
  });
}

int cuMemAddressReserve(Address* address, size_t bytes, size_t /*alignment*/, Address /*hint*/,
                        uint64_t /*flags*/) {
  *address = Reserve(bytes);
  return kSuccess;
}

int cuMemCreate(uint64_t* handle, size_t /*bytes*/, const void* /*properties*/,
                uint64_t /*flags*/) {
  *handle = 1;
  return kSuccess;
}

int cuMemMap(Address address, size_t bytes, size_t /*offset*/, uint64_t /*handle*/,
             uint64_t /*flags*/) {
  return Allocate(address, {.bytes = bytes, .is_virtual = true});
}

int cuMemUnmap(Address address, size_t /*bytes*/) { return cuMemFree_v2(address); }

int cuMemSetAccess(Address address, size_t bytes, const void* /*rights*/, size_t /*count*/) {
  return InContext([&](Driver&) { return IsAllocated(address, bytes) ? kSuccess : kInvalidValue; });
}

int cuMemGetHandleForAddressRange(void* handle, Address address, size_t bytes, int type,
                                  uint64_t flags) {
  return InContext([&](Driver& driver) {
    if (Has("old")) return kNotSupported;
    if (type != 1 || flags != 0 || address % kPage != 0 || bytes % kPage != 0 || bytes == 0 ||
        !IsAllocated(address, bytes - kPage + 1)) {
      return kInvalidValue;
    }
    const int file = memfd_create("dma-buf", 0);
    if (ftruncate(file, static_cast<off_t>(bytes)) != 0) return kInvalidValue;
    Export& view = driver.exports.emplace_back();
    view.start = address;
    view.nics =
        static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    view.seen.resize(bytes);
    Load(view.seen.data(), address, bytes);
    std::memcpy(view.nics, view.seen.data(), bytes);
    *static_cast<int*>(handle) = file;
    return kSuccess;
  });
}

int cuFlushGPUDirectRDMAWrites(int /*target*/, int /*scope*/) {
  if (Has("stale")) return kSuccess;
  return InContext([&](Driver& driver) {
    for (Export& view : driver.exports) {
      const auto* found = Find(view.start);
      if (found != nullptr && found->second.gpu + 1U == contexts.back()) Flush(view);
    }
    return kSuccess;
  });
}

int cuMemHostRegister_v2(Address data, size_t bytes, unsigned /*flags*/) {
  return InContext([&](Driver& driver) {
    return driver.pinned.emplace(data, bytes).second ? kSuccess : kInvalidValue;
  });
}

int cuMemHostUnregister(Address data) {
  ++unpinnings;
  return InContext(
      [&](Driver& driver) { return driver.pinned.erase(data) > 0 ? kSuccess : kInvalidValue; });
}

int cuStreamCreate(void** stream, unsigned /*flags*/) {
  const int result = Count(1);
  if (result == kSuccess) *stream = new std::vector<Copy>();
  return result;
}

int cuStreamDestroy_v2(void* stream) {
  delete static_cast<std::vector<Copy>*>(stream);
  return Count(-1);
}

int cuStreamSynchronize(void* stream) {
  if (capture_mode != 2) return kCaptureUnsupported;
  Driver& driver = TheDriver();
  std::this_thread::sleep_for(std::chrono::microseconds(100));
  std::unique_lock lock(driver.mutex);
  ++driver.held;
  driver.changed.wait(lock, [&] { return !driver.holds_copies; });
  --driver.held;
  bool is_sound = true;
  for (const Copy& copy : std::exchange(*static_cast<std::vector<Copy>*>(stream), {})) {
    is_sound = is_sound && (copy.to_gpu ? Store(copy.to, Pointer(copy.from), copy.bytes)
                                        : Load(Pointer(copy.to), copy.from, copy.bytes));
  }
  return is_sound ? kSuccess : kInvalidValue;
}

int cuMemcpyDtoHAsync_v2(Address to, Address from, size_t bytes, void* stream) {
  return Enqueue(stream, {.to = to, .from = from, .bytes = bytes, .to_gpu = false});
}

int cuMemcpyHtoDAsync_v2(Address to, Address from, size_t bytes, void* stream) {
  return Enqueue(stream, {.to = to, .from = from, .bytes = bytes, .to_gpu = true});
}

int cuMemcpyBatchAsync_v2(const Address* to, const Address* from, const size_t* bytes, size_t count,
                          const int* attributes, const size_t* /*firsts*/, size_t attribute_count,
                          void* stream) {
  return InContext([&](Driver&) {
    if (attribute_count != 1 || *attributes != 1) return kInvalidValue;
    for (size_t index = count; index-- > 0;) {
      const bool to_gpu = Find(to[index]) != nullptr;
      if (!IsAllocated(to_gpu ? to[index] : from[index], bytes[index]) ||
          !IsPinned(to_gpu ? from[index] : to[index]))
        std::abort();
      static_cast<std::vector<Copy>*>(stream)->push_back(
          {to[index], from[index], bytes[index], to_gpu});
    }
    return kSuccess;
  });
}

// These two are how a test stands in for a kernel.
int cuMemcpyDtoH_v2(std::byte* to, Address from, size_t bytes) {
  return InContext([&](Driver& driver) {
    if (Has("hopper")) std::ranges::for_each(driver.exports, Flush);
    return Load(to, from, bytes) ? kSuccess : kInvalidValue;
  });
}

int cuMemcpyHtoD_v2(Address to, const std::byte* from, size_t bytes) {
  return InContext([&](Driver&) { return Store(to, from, bytes) ? kSuccess : kInvalidValue; });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)
