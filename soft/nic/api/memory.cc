// Protection domains, regions and windows.
#include <sys/mman.h>

#include "soft/nic/api/common.h"
#include "soft/nic/region_watch.h"

namespace fenceline::nic {
namespace {

constexpr unsigned kRemoteChanges = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
constexpr unsigned kKnownAccess = IBV_ACCESS_LOCAL_WRITE | kRemoteChanges | IBV_ACCESS_REMOTE_READ |
                                  IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_HUGETLB |
                                  IBV_ACCESS_OPTIONAL_RANGE;

uintptr_t PageBytes() { return sysconf(_SC_PAGESIZE); }

int CheckAccess(const Profile& profile, unsigned access) {
  if ((access & IBV_ACCESS_ON_DEMAND) != 0) return Unsupported("on-demand paging");
  if ((access & ~kKnownAccess) != 0) {
    return Refuse(EINVAL, "the access flags {:#x} are unknown", access & ~kKnownAccess);
  }
  if ((access & kRemoteChanges) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    return Refuse(
        Bug::kRequest, EINVAL,
        "a registration fails: remote write and atomic access need IBV_ACCESS_LOCAL_WRITE too");
  }
  if (profile.is_efa() && (access & (IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_MW_BIND)) != 0) {
    return Refuse(EOPNOTSUPP, "EFA has no atomics and no windows");
  }
  if (((access & IBV_ACCESS_REMOTE_WRITE) != 0 && profile.rdma < Rdma::kWrite) ||
      ((access & IBV_ACCESS_REMOTE_READ) != 0 && profile.rdma < Rdma::kRead)) {
    return Refuse(EOPNOTSUPP, "this EFA NIC lacks the RDMA that access flags {:#x} allow", access);
  }
  return 0;
}

int CheckPages(void* address, size_t bytes, unsigned access) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(address) % PageBytes();
  // The kernel counts pages, and no bytes within a page make one.
  if (offset + bytes == 0 || bytes > PTRDIFF_MAX)
    return Refuse(EINVAL, "cannot register {} bytes", bytes);
  const bool writes = (access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)) != 0;
  if (TouchPages(address, bytes, writes)) return 0;
  return Refuse(EFAULT, "the {} bytes at {} are not all mapped for {}", bytes, address,
                writes ? "writing" : "reading");
}

void PublishRegion(Machine& machine, const Region& region, const void* host) {
  machine.keys().Publish(region.key, NumberOf(region.pd),
                         {.first = (region.access & IBV_ACCESS_ZERO_BASED) != 0 ? 0 : region.first,
                          .length = region.length,
                          .host = reinterpret_cast<uintptr_t>(host),
                          .access = region.access});
  if (region.is_watched) RegionWatch::Add(machine, region);
}

// Before its key goes.
void StopWatching(Machine& machine, const Region& region) {
  if (machine.abandoned()) return;
  machine.buffers().BeforeDeregistration(region);
  if (region.is_watched) RegionWatch::Remove(region);
}

// `caller` is the program's code, or null for a dma-buf, whose mapping is our own.
Region* Register(const void* caller, ibv_pd* domain, void* address, size_t bytes, uint64_t first,
                 unsigned access) {
  AdoptAfterFork(domain->context);
  const bool is_dmabuf = caller == nullptr;
  const bool is_of_middleware = !is_dmabuf && IsMiddleware(caller);
  Context& context = Context::Of(domain->context);
  const Charge charge = Charge::For(address, std::min<size_t>(bytes, PTRDIFF_MAX), is_dmabuf);
  int error = CheckAccess(context.machine->profile(), access);
  // Twice: before any page is touched, and again once others have had their turn.
  if (error == 0) error = Entered(domain->context)->pins().Check(context, charge);
  if (error == 0) error = CheckPages(address, bytes, access);
  if (error != 0) return Refused{error};
  if ((reinterpret_cast<uintptr_t>(address) - first) % PageBytes() != 0) {
    return Refuse(EINVAL, "the iova {:#x} and the memory differ in their offset in the page",
                  first);
  }
  const Command machine(domain->context, bytes);
  error = machine.RefuseIfGone();
  if (error == 0) error = machine->RefuseCreation(internal::Fault::kRegistrationError);
  if (error == 0) error = machine->pins().Check(context, charge);
  if (error != 0) return Refused{error};
  const uint32_t key = machine->keys().Allocate(KeyRecord::kRegion, NumberOf(domain));
  if (key == 0) return Refuse(ENOMEM, "the process has its {} keys", kMaxKeys - 1);
  auto* region = new Region{{.context = domain->context,
                             .pd = domain,
                             .addr = address,
                             .length = bytes,
                             .handle = key >> 8,
                             .lkey = key,
                             .rkey = key},
                            key,
                            first,
                            access};
  region->is_watched = !is_dmabuf && !is_of_middleware && bytes > 0 && LooksFor(Bug::kFreedMemory);
  if (is_of_middleware) static_cast<Domain*>(domain)->is_of_middleware = true;
  region->charge = charge;
  machine->pins().Add(context, charge);
  PublishRegion(*machine, *region, address);
  ++static_cast<Domain*>(domain)->users;
  return region;
}

ibv_mw* AllocateWindow(ibv_pd* domain, ibv_mw_type type) {
  const Command machine(domain->context);
  if (const int error = machine.RefuseIfGone()) return Refused{error};
  if (machine->profile().is_efa()) return Refuse(EOPNOTSUPP, "EFA has no windows");
  if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2) {
    return Refuse(EINVAL, "a window's type is 1 or 2");
  }
  if (const int error = machine->RefuseCreation(internal::Fault::kRegistrationError); error != 0) {
    return Refused{error};
  }
  const uint32_t key = machine->keys().Allocate(
      type == IBV_MW_TYPE_1 ? KeyRecord::kWindow1 : KeyRecord::kWindow2, NumberOf(domain));
  if (key == 0) return Refuse(ENOMEM, "the process has its {} keys", kMaxKeys - 1);
  ++static_cast<Domain*>(domain)->users;
  return new ibv_mw{
      .context = domain->context, .pd = domain, .rkey = key, .handle = key >> 8, .type = type};
}

// mlx5 says EIO when its firmware fails, which is also what a NIC that was removed says.
int RefuseDeregistration(const Entered& machine, const void* object) {
  if (machine.is_gone()) return machine.RefuseDestruction(object);
  if (machine->abandoned() || !machine->faults().RefusesDeregistration()) return 0;
  return Refuse(EIO, "a key stays valid: the fault plan says so");
}

int DeallocateWindow(ibv_mw* window) {
  const Command machine(window->context);
  if (const int error = RefuseDeregistration(machine, window); error != 0) return error;
  if (!machine.is_gone()) machine->keys().Free(window->handle << 8);
  --static_cast<Domain*>(window->pd)->users;
  delete window;
  return 0;
}

// Of rdma-core 59, whose header we may not have.
struct RegionAttributes {
  enum : uint64_t { kIova = 1, kAddress = 2, kFile = 4, kFileOffset = 8 };
  size_t length;
  int access;
  uint64_t given;
  uint64_t iova;
  void* address;
  int file;
  uint64_t file_offset;
};

}  // namespace

void InstallMemoryFunctions(Context& context) {
  context.context.ops.alloc_mw = AllocateWindow;
  context.context.ops.dealloc_mw = DeallocateWindow;
}

Binding BindingOf(const ibv_mw& window, uint32_t key, const ibv_mw_bind_info& range) {
  return {.window = window.handle,
          .key = key,
          .region_key = range.mr != nullptr ? range.mr->lkey : 0,
          .address = range.addr,
          .length = range.length,
          .access = range.mw_access_flags};
}

extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  AdoptAfterFork(context);
  const Command machine(context);
  if (const int error = machine.RefuseIfGone()) return Refused{error};
  const uint32_t number = machine->NewDomain();
  if (number == 0) return Refuse(ENOMEM, "the process has its {} domains", kMaxDomains - 1);
  auto* domain = new Domain{{.context = context, .handle = number}, number};
  machine->tables().known_nics[number] = 0;
  Context::Of(context).domains.insert(domain);
  return domain;
}

int ibv_dealloc_pd(ibv_pd* domain) {
  const Command machine(domain->context);
  if (const int error = machine.RefuseDestruction(domain)) return error;
  auto* own = static_cast<Domain*>(domain);
  if (const int error = CheckHandle("ibv_dealloc_pd", own->handle, own->number)) return error;
  if (own->users > 0) return Refuse(EBUSY, "ibv_dealloc_pd: {} objects still use it", own->users);
  machine->FreeDomain(own->number);
  Context::Of(own->context).domains.erase(own);
  delete own;
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, size_t bytes, uint64_t iova,
                         unsigned access) {
  return Register(__builtin_return_address(0), domain, address, bytes, iova, access);
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* domain, void* address, size_t bytes, uint64_t iova, int access) {
  return Register(__builtin_return_address(0), domain, address, bytes, iova, access);
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* address, size_t bytes, int access) {
  return Register(__builtin_return_address(0), domain, address, bytes,
                  reinterpret_cast<uintptr_t>(address), access);
}

// Any descriptor that can be mapped will do, such as a memfd.
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t bytes, uint64_t iova, int file,
                          int access) {
  if ((access & (IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED)) != 0) {
    return Refuse(EINVAL, "a dma-buf region cannot have windows, nor be zero-based");
  }
  const uint64_t skipped = offset % PageBytes();
  const int protection = PROT_READ | ((access & IBV_ACCESS_LOCAL_WRITE) != 0 ? PROT_WRITE : 0);
  void* mapping = mmap(nullptr, skipped + bytes, protection, MAP_SHARED, file,
                       static_cast<off_t>(offset - skipped));
  if (mapping == MAP_FAILED) return Refuse(errno, "descriptor {} cannot be mapped", file);
  Region* region =
      Register(nullptr, domain, static_cast<std::byte*>(mapping) + skipped, bytes, iova, access);
  if (region == nullptr) {
    munmap(mapping, skipped + bytes);
    return nullptr;
  }
  region->addr = reinterpret_cast<void*>(offset);  // NOLINT(*-int-to-ptr)
  region->mapping = mapping;
  region->mapped_bytes = skipped + bytes;
  return region;
}

// NOLINTNEXTLINE(misc-use-internal-linkage): exported.
ibv_mr* RegisterByAttributes(ibv_pd* domain, const void* attributes) __asm__("ibv_reg_mr_ex");
ibv_mr* RegisterByAttributes(ibv_pd* domain, const void* attributes) {
  const auto& in = *static_cast<const RegionAttributes*>(attributes);
  const auto given = [&](uint64_t bit) { return (in.given & bit) != 0; };
  if (in.given >= 2 * RegionAttributes::kFileOffset)
    return Unsupported("a DMA handle or an ibv_buf");
  if (given(RegionAttributes::kFile) == given(RegionAttributes::kAddress)) {
    return Refuse(EINVAL, "ibv_reg_mr_ex needs either an address or a descriptor");
  }
  if (given(RegionAttributes::kFile)) {
    return ibv_reg_dmabuf_mr(domain, given(RegionAttributes::kFileOffset) ? in.file_offset : 0,
                             in.length, given(RegionAttributes::kIova) ? in.iova : 0, in.file,
                             in.access);
  }
  return Register(
      __builtin_return_address(0), domain, in.address, in.length,
      given(RegionAttributes::kIova) ? in.iova : reinterpret_cast<uintptr_t>(in.address),
      in.access);
}

int ibv_rereg_mr(ibv_mr* region, int flags, ibv_pd* domain, void* address, size_t bytes,
                 int access) {
  if (!ProcessSettings()->profile.is_mellanox_like()) {
    Unsupported("ibv_rereg_mr, on any NIC but ib and mlx5,").MinusOne();
    return IBV_REREG_MR_ERR_CMD;
  }
  auto& own = *static_cast<Region*>(region);
  const bool moves = (flags & IBV_REREG_MR_CHANGE_TRANSLATION) != 0;
  Region next = own;
  if ((flags & IBV_REREG_MR_CHANGE_PD) != 0) next.pd = domain;
  if ((flags & IBV_REREG_MR_CHANGE_ACCESS) != 0) next.access = access;
  if (moves) {
    next.addr = address;
    next.length = bytes;
    next.first = reinterpret_cast<uintptr_t>(address);
  }
  if (flags == 0 || (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) != 0 || own.mapping != nullptr ||
      next.pd == nullptr || next.pd->context != own.context ||
      (access != 0 && (flags & IBV_REREG_MR_CHANGE_ACCESS) == 0)) {
    Refuse(EINVAL, "ibv_rereg_mr: the flags do not fit the arguments, or it is a dma-buf")
        .MinusOne();
    return IBV_REREG_MR_ERR_INPUT;
  }
  if (CheckAccess(Context::Of(own.context).machine->profile(), next.access) != 0 ||
      CheckPages(next.addr, next.length, next.access) != 0) {
    return IBV_REREG_MR_ERR_CMD;
  }
  const Command machine(own.context, moves ? bytes : 0);
  if (machine.RefuseIfGone() != 0) return IBV_REREG_MR_ERR_CMD;
  if (machine->keys().HasWindows(own.lkey)) {
    Refuse(EBUSY, "ibv_rereg_mr: a window is bound to the region").MinusOne();
    return IBV_REREG_MR_ERR_CMD;
  }
  if (moves) {
    // The new pages are pinned before the old ones are let go.
    Context& context = Context::Of(own.context);
    next.charge = Charge::For(address, bytes, false);
    if (machine->pins().Check(context, next.charge) != 0) return IBV_REREG_MR_ERR_CMD;
    machine->pins().Add(context, next.charge);
    machine->pins().Remove(context, own.charge);
  }
  StopWatching(*machine, own);
  machine->keys().Withdraw(own.key);
  --static_cast<Domain*>(own.pd)->users;
  ++static_cast<Domain*>(next.pd)->users;
  own = next;
  PublishRegion(*machine, own, own.addr);
  return 0;
}

int ibv_dereg_mr(ibv_mr* region) {
  const Command machine(region->context);
  auto* own = static_cast<Region*>(region);
  const uint32_t key = own->key;
  if (const int error = CheckHandle("ibv_dereg_mr", own->handle, key >> 8)) return error;
  if (!machine.is_gone() && machine->keys().HasWindows(key)) {
    return Refuse(EBUSY, "ibv_dereg_mr: a window is bound to the region; deallocate that first");
  }
  if (const int error = RefuseDeregistration(machine, region); error != 0) return error;
  if (!machine.is_gone()) {
    StopWatching(*machine, *own);
    machine->keys().Free(key);
    machine->stragglers().Forget(own->lkey);
    machine->pins().Remove(Context::Of(own->context), own->charge);
  }
  --static_cast<Domain*>(own->pd)->users;
  if (own->mapping != nullptr) munmap(own->mapping, own->mapped_bytes);
  delete own;
  return 0;
}

}  // extern "C"
}  // namespace fenceline::nic
