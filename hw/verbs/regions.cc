#include "hw/verbs/regions.h"

#include <algorithm>
#include <bit>
#include <cerrno>

#include "transport/base/errors.h"
#include "transport/base/random.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// The NIC's addresses lie above every pointer. They come round after 4 EiB of registrations.
constexpr uint64_t kFirstAddress = uint64_t{1} << 62;
constexpr uint64_t kSmallestPage = uint64_t{64} << 10;  // On any processor.
constexpr uint64_t kLargestPage = uint64_t{1} << 30;

class VerbsKey final : public Key {
 public:
  VerbsKey(RemoteKey remote, std::shared_ptr<ProtectionDomain> domain, Owned<ibv_mr> own)
      : remote_(remote), domain_(std::move(domain)), own_(std::move(own)) {}
  RemoteKey remote() const override { return remote_; }
  bool Withdraw() override { return Free(own_); }

 private:
  const RemoteKey remote_;
  const std::shared_ptr<ProtectionDomain> domain_;
  Owned<ibv_mr> own_;
};

}  // namespace

unsigned RemoteAccess(Rights rights) {
  return (Allows(rights, Rights::kRead) ? IBV_ACCESS_REMOTE_READ : 0) |
         (Allows(rights, Rights::kWrite) ? IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE : 0);
}

// Relaxed ordering is safe throughout: nothing polls memory, and a completion at the target makes
// the earlier writes of its queue pair visible; hw/gpu flushes those to a GPU. A kernel that lacks
// the flag ignores it.
Result<Owned<ibv_mr>> ProtectionDomain::Register(const MemoryRange& memory, unsigned access,
                                                 uint64_t shift) const {
  const size_t bytes = memory.bytes.size();
  const uint64_t address = reinterpret_cast<uintptr_t>(memory.bytes.data()) + shift;
  access |= IBV_ACCESS_RELAXED_ORDERING;
  Owned<ibv_mr> region;
  errno = EOPNOTSUPP;
  if (memory.dmabuf < 0) {
    region.reset(Ibv().reg_mr_iova2(domain.get(), memory.bytes.data(), bytes, address, access));
  } else if (Ibv().reg_dmabuf_mr != nullptr) {
    region.reset(Ibv().reg_dmabuf_mr(domain.get(), memory.dmabuf_offset, bytes, address,
                                     memory.dmabuf, static_cast<int>(access)));
  }
  if (region != nullptr) return region;
  const int error = errno;
  const std::string_view nic = context->device->name;
  if (memory.dmabuf >= 0 && (error == EOPNOTSUPP || error == EPROTONOSUPPORT)) {
    return Failure(Code::kUnsupported, "{} cannot use dma-buf memory; register host memory", nic);
  }
  if (error == EFAULT) {
    return Failure(
        Code::kInvalidArgument,
        "{} cannot pin that memory. If it is a GPU's, give its dma-buf or load the GPU's "
        "peer-memory module; if it is mapped for reading only, set read_only",
        nic);
  }
  return PinFailure(fmt::format("cannot register {} with {}", FormatSize(bytes), nic), bytes,
                    error);
}

// A token outlives the card, the engine and the process that issued it, while its DC key is fixed
// and its target's number recurs. So the addresses start at random.
Regions::Regions(std::shared_ptr<ProtectionDomain> domain, size_t max_region_bytes,
                 bool for_windows)
    : domain_(std::move(domain)),
      max_region_bytes_(max_region_bytes),
      for_windows_(for_windows),
      next_address_(SystemRandom()) {}

// The bytes keep their offset in any page that they could fill, so huge pages still serve.
uint64_t Regions::NextShift(std::span<const std::byte> bytes) {
  if (!for_windows_) return 0;
  const auto pointer = reinterpret_cast<uintptr_t>(bytes.data());
  const uint64_t page =
      std::bit_ceil(std::clamp<uint64_t>(bytes.size(), kSmallestPage, kLargestPage));
  const std::scoped_lock lock(address_mutex_);
  const uint64_t lowest = kFirstAddress + next_address_ % kFirstAddress;
  const uint64_t address = lowest + (pointer - lowest) % page;
  next_address_ = address + bytes.size();
  return address - pointer;
}

Result<PinnedRegion> Regions::Pin(const MemoryRange& memory) {
  unsigned access = memory.read_only ? 0 : IBV_ACCESS_LOCAL_WRITE;
  if (for_windows_ && TakesWindows(memory)) access |= IBV_ACCESS_MW_BIND;
  if (memory.is_pool && !for_windows_) access |= RemoteAccess(memory.all_rights());
  PinnedRegion region{.windows = Windows(memory, max_region_bytes_),
                      .domain = domain_,
                      .keys = {},
                      .shift = NextShift(memory.bytes)};
  for (size_t window = 0; window < region.windows.count(); ++window) {
    Result<Owned<ibv_mr>> key = domain_->Register(region.windows[window], access, region.shift);
    if (!key.ok()) return key.status();
    region.keys.push_back(std::move(*key));
  }
  return region;
}

bool PinnedRegion::Unpin() {
  bool all = true;
  for (Owned<ibv_mr>& key : keys) all = Free(key) && all;
  return all;
}

void Regions::Add(RegionId id, PinnedRegion region) {
  if (regions_.size() <= id.index) regions_.resize(id.index + 1);
  regions_[id.index] = std::move(region);
}

std::unique_ptr<Key> Regions::BorrowPoolKey(RegionId id, std::span<std::byte> bytes) const {
  const PinnedRegion& region = regions_[id.index];
  return std::make_unique<BorrowedKey>(
      RemoteKey{.address = reinterpret_cast<uintptr_t>(bytes.data()),
                .key = region.keys[region.windows.IndexOf(bytes.data())]->rkey});
}

std::optional<ibv_mw_bind_info> Regions::WindowRange(RegionId id, std::span<std::byte> bytes,
                                                     Rights rights) const {
  const PinnedRegion& region = regions_[id.index];
  const size_t index = region.windows.IndexOf(bytes.data());
  const bool fits =
      bytes.data() + bytes.size() <= std::to_address(region.windows[index].bytes.end());
  if (!fits || !TakesWindows(region.windows.whole())) return std::nullopt;
  return ibv_mw_bind_info{.mr = region.keys[index].get(),
                          .addr = reinterpret_cast<uintptr_t>(bytes.data()) + region.shift,
                          .length = bytes.size(),
                          .mw_access_flags = RemoteAccess(rights) & ~IBV_ACCESS_LOCAL_WRITE};
}

Result<std::unique_ptr<Key>> Regions::MakeKey(const MemoryRange& memory, Rights rights) {
  const uint64_t shift = NextShift(memory.bytes);
  RemoteKey remote{.address = reinterpret_cast<uintptr_t>(memory.bytes.data()) + shift};
  Result<Owned<ibv_mr>> own = domain_->Register(memory, RemoteAccess(rights), shift);
  if (!own.ok()) return own.status();
  remote.key = (*own)->rkey;
  return {std::make_unique<VerbsKey>(remote, domain_, std::move(*own))};
}

}  // namespace fenceline::internal
