#include "hw/fabric/domain.h"

#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstring>

#include "hw/gpu/cuda.h"
#include "hw/own_call.h"
#include "hw/windows.h"
#include "transport/base/errors.h"
#include "transport/base/random.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// These came with 1.20, and the headers that we build with may be older.
constexpr uint32_t kDmabufVersion = FI_VERSION(1, 20);
constexpr uint64_t kRegisterDmabuf = uint64_t{1} << 40;
struct DmabufRange {
  int descriptor = -1;
  uint64_t offset = 0;
  size_t bytes = 0;
  void* base = nullptr;  // The address of the descriptor's first byte.
};

// An EFA NIC does not tell its limit, which other processes draw on too. So it is met by trying.
std::string WhatFillsTheNic(const MemoryRange& memory) {
  constexpr size_t kCopies = 3;
  constexpr size_t kSmallPageBytes = 4096;
  std::string text = ". The NIC holds about 22 million pages for all processes";
  if (memory.keys_ahead) {
    text += fmt::format(", and a Memory is registered {} times: {} pages of 4 KiB for this one",
                        kCopies, kCopies * ((memory.bytes.size() - 1) / kSmallPageBytes + 1));
  }
  return text + "; use huge pages or register less, and check `ulimit -l`";
}

Info Hints(const FabricProfile& profile, std::string_view provider) {
  Info hints(LoadLibfabric()->dupinfo(nullptr));
  FL_CHECK(hints != nullptr);
  hints->caps =
      FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->fabric_attr->prov_name = strndup(provider.data(), provider.size());
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_PROV_KEY | FI_MR_ALLOCATED |
                                (profile.avoid_virtual_addresses ? 0 : FI_MR_VIRT_ADDR);
  // FI_THREAD_DOMAIN would forbid a job to touch even a memory region while the loop polls. EFA
  // pins outside of its locks.
  hints->domain_attr->threading = profile.nic ? FI_THREAD_SAFE : FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->cq_data_size = sizeof(uint32_t);
  if (profile.manual_progress) {
    hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  }
  if (profile.model == FabricProfile::Model::kConnected) {
    hints->ep_attr->type = FI_EP_MSG;
    hints->ep_attr->rx_ctx_cnt = FI_SHARED_CONTEXT;
  } else {
    hints->ep_attr->type = FI_EP_RDM;
  }
  if (profile.nic) {
    hints->fabric_attr->name = strdup(profile.nic->fabric.c_str());
    if (!profile.nic->name.empty()) {
      hints->domain_attr->name = strdup((profile.nic->name + profile.nic->domain_suffix).c_str());
    }
    // Without FI_REMOTE_COMM alone it opens provider shm too, and then cannot sleep.
    hints->caps |= FI_HMEM | FI_REMOTE_COMM;
    hints->domain_attr->mr_mode |= FI_MR_HMEM;
  }
  return hints;
}

// The first of a list.
Result<Info> AskProvider(const FabricProfile& profile, std::string_view provider,
                         std::string_view local_host) {
  const Libfabric& library = *LoadLibfabric();
  // To a program that asks for less than 1.18, EFA offers no RDMA on most machines.
  const uint32_t api = std::min<uint32_t>(
      library.version,
      profile.nic ? kDmabufVersion : FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION));
  const OwnCall call;
  const std::string node(local_host);
  const Info hints = Hints(profile, provider);
  fi_info* first = nullptr;
  const auto ask = [&] {
    return library.getinfo(api, node.empty() ? nullptr : node.c_str(), nullptr,
                           node.empty() ? 0 : FI_SOURCE, hints.get(), &first);
  };
  int result = ask();
  // A machine with no accelerator.
  if (result == -FI_ENODATA && (hints->caps & FI_HMEM) != 0) {
    hints->caps &= ~FI_HMEM;
    hints->domain_attr->mr_mode &= ~FI_MR_HMEM;
    result = ask();
  }
  if (result != 0) {
    return FabricFailure(fmt::format("provider {} has no endpoint on '{}'", provider, node),
                         result);
  }
  return Info(first);
}

}  // namespace

class Domain::FabricKey final : public Key {
 public:
  // `keeps` is null for a key that the domain owns.
  FabricKey(Domain& domain, std::shared_ptr<Domain> keeps, Fid<fid_mr> region,
            const MemoryRange& memory)
      : domain_(domain),
        keeps_(std::move(keeps)),
        region_(std::move(region)),
        remote_{.address = domain.AddressOf(memory), .key = fi_mr_key(region_.get())},
        bytes_(memory.bytes.size()) {}

  RemoteKey remote() const override { return remote_; }
  bool Withdraw() override { return region_.Close(); }
  bool Retire() override {
    return domain_.retired_ ? domain_.retired_->Retire(*this, bytes_) : Withdraw();
  }

 private:
  Domain& domain_;
  const std::shared_ptr<Domain> keeps_;
  FencedFid<fid_mr> region_;
  const RemoteKey remote_;
  const size_t bytes_;
};

Result<Info> FindProvider(const FabricProfile& profile, std::string_view provider,
                          std::string_view local_host) {
  const Result<Info> list = AskProvider(profile, provider, local_host);
  if (!list.ok()) return list.status();
  const fi_info* const first = list->get();
  // A core provider's name also finds the utility providers on top of it. Prefer the plain one.
  const fi_info* chosen = first;
  for (const fi_info* info = first; info != nullptr; info = info->next) {
    if (info->fabric_attr->prov_name != provider) continue;
    chosen = info;
    break;
  }
  Info info(LoadLibfabric()->dupinfo(chosen));
  FL_CHECK(info != nullptr);
  // Some providers still answer with the mode from before 1.5, which stands for these three.
  constexpr int kBasicMode = 1;
  if (info->domain_attr->mr_mode == kBasicMode) {
    info->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  }
  // EFA clears a 9 KiB packet for each receive when an endpoint starts, so the NIC's own limit
  // would cost each rebuild over 100 MiB of page faults.
  constexpr size_t kMostNicReceives = 2048;
  if (profile.nic) {
    info->rx_attr->size = std::min(info->rx_attr->size, kMostNicReceives);
    info->tx_attr->size = std::min(info->tx_attr->size, profile.nic->max_sends);
  }
  return info;
}

std::vector<std::string> ListNics(const FabricProfile& profile) {
  const Result<Info> list = AskProvider(profile, profile.providers.front(), {});
  std::vector<std::string> nics;
  for (const fi_info* info = list.ok() ? list->get() : nullptr; info != nullptr;
       info = info->next) {
    std::string name = info->domain_attr->name;
    if (!name.ends_with(profile.nic->domain_suffix)) continue;
    name.resize(name.size() - profile.nic->domain_suffix.size());
    if (std::ranges::find(nics, name) == nics.end()) nics.push_back(std::move(name));
  }
  return nics;
}

bool HasIpAddresses(const fi_info& info) {
  return info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
         info.addr_format == FI_SOCKADDR_IN6;
}

std::string InOurScope(const fi_info& ours, std::string_view name) {
  sockaddr_in6 own{};
  sockaddr_in6 peer{};
  if (!HasIpAddresses(ours) || ours.src_addrlen != sizeof own || name.size() != sizeof peer) {
    return std::string(name);
  }
  std::memcpy(&own, ours.src_addr, sizeof own);
  std::memcpy(&peer, name.data(), sizeof peer);
  peer.sin6_scope_id = IN6_IS_ADDR_LINKLOCAL(&peer.sin6_addr) ? own.sin6_scope_id : 0;
  return {reinterpret_cast<const char*>(&peer), sizeof peer};
}

Result<std::string> NameOf(fid& object) {
  std::string name(512, '\0');
  size_t size = name.size();
  const int result = fi_getname(&object, name.data(), &size);
  if (result != 0) return FabricFailure("cannot read an endpoint's address", result);
  name.resize(size);
  return name;
}

Result<std::shared_ptr<Domain>> Domain::Open(Info info, const FabricProfile& profile) {
  const OwnCall call;
  auto domain = std::make_shared<Domain>();
  domain->info_ = std::move(info);
  if (profile.nic) {
    domain->max_region_bytes_ = profile.nic->max_region_bytes;
    Result<Pages> page = Pages::Allocate(1);
    if (!page.ok()) return page.status();
    domain->decoy_ = std::move(*page);
    domain->retired_.emplace([own = domain.get()] { return own->MakeDecoy(); });
  }
  int result = LoadLibfabric()->fabric(domain->info_->fabric_attr, Out(domain->fabric_), nullptr);
  if (result == 0) {
    result = fi_domain(domain->fabric(), domain->info_.get(), Out(domain->domain_), nullptr);
  }
  if (result != 0) return FabricFailure("cannot open a libfabric domain", result);
  return domain;
}

uint64_t Domain::AddressOf(const MemoryRange& memory) const {
  const bool by_address = (info_->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  return by_address ? reinterpret_cast<uintptr_t>(memory.bytes.data()) : 0;
}

Result<Fid<fid_mr>> Domain::RegisterOnce(const MemoryRange& memory, uint64_t access) {
  const std::span<std::byte> bytes = memory.bytes;
  const iovec range{.iov_base = bytes.data(), .iov_len = bytes.size()};
  const DmabufRange dmabuf{.descriptor = memory.dmabuf,
                           .offset = memory.dmabuf_offset,
                           .bytes = bytes.size(),
                           .base = bytes.data() - (memory.dmabuf < 0 ? 0 : memory.dmabuf_offset)};
  Padded<fi_mr_attr> attributes;
  attributes.mr_iov = memory.dmabuf < 0 ? &range : reinterpret_cast<const iovec*>(&dmabuf);
  attributes.iov_count = 1;
  attributes.access = access;
  attributes.iface = memory.gpu < 0 ? FI_HMEM_SYSTEM : FI_HMEM_CUDA;
  attributes.device.cuda = std::max(memory.gpu, 0);
  // Where the choice is ours, a key is random: an old one must not come back, nor be guessed.
  const size_t key_bits = std::clamp<size_t>(info_->domain_attr->mr_key_size, 1, 8) * 8;
  // The provider may export a dma-buf itself, which needs a current context, and a job's thread has
  // none. If there is none to be had, the provider tells whether that matters.
  const CudaContext context(memory.gpu);
  const OwnCall call;
  Fid<fid_mr> region;
  int result = -FI_ENOKEY;
  for (int tries = 0; tries < 8 && result == -FI_ENOKEY; ++tries) {
    attributes.requested_key = SystemRandom() >> (64 - std::min<size_t>(key_bits, 63));
    result =
        fi_mr_regattr(get(), &attributes, memory.dmabuf < 0 ? 0 : kRegisterDmabuf, Out(region));
  }
  // Such a key is the provider's own, for GPU memory that it would copy. Staging does that better.
  if (result == 0 && retired_ && fi_mr_key(region.get()) > UINT32_MAX) result = -FI_EOPNOTSUPP;
  if (result == 0) return region;
  const Status failure = FabricFailure("cannot register " + FormatSize(bytes.size()), result);
  std::string remedy;
  if (result == -FI_ENOMEM) {
    remedy = retired_ ? WhatFillsTheNic(memory) : "; check `ulimit -l`";
  } else if (!memory.is_host()) {
    remedy = "; GPU memory needs a libfabric with CUDA, and dma-buf or a peer-memory module";
  }
  return Status(failure.code(), failure.message() + remedy, failure.vendor_code());
}

// Local keys too: before libfabric 2.5, EFA gives each key every remote right.
Result<Fid<fid_mr>> Domain::Register(const MemoryRange& memory, uint64_t access) {
  for (int tries = 0; tries < RetiredKeys::kTries; ++tries) {
    Result<Fid<fid_mr>> region = RegisterOnce(memory, access);
    if (!region.ok() || !retired_ ||
        !retired_->Recurs({AddressOf(memory), fi_mr_key(region->get())}, memory.bytes.size())) {
      return region;
    }
    if (!FabricKey(*this, nullptr, std::move(*region), memory).Retire()) break;
  }
  return KeysRecur();
}

std::unique_ptr<Key> Domain::MakeDecoy() {
  const MemoryRange memory{.bytes = decoy_.bytes()};
  Result<Fid<fid_mr>> region = RegisterOnce(memory, FI_SEND);
  if (!region.ok()) return nullptr;
  return std::make_unique<FabricKey>(*this, nullptr, std::move(*region), memory);
}

Result<std::unique_ptr<Key>> Domain::Expose(const MemoryRange& memory, Rights rights) {
  Result<Fid<fid_mr>> region =
      Register(memory, (Allows(rights, Rights::kRead) ? FI_REMOTE_READ : 0) |
                           (Allows(rights, Rights::kWrite) ? FI_REMOTE_WRITE : 0));
  if (!region.ok()) return region.status();
  return {std::make_unique<FabricKey>(*this, shared_from_this(), std::move(*region), memory)};
}

Result<Fid<fid_mr>> Domain::RegisterLocal(const MemoryRange& memory) {
  return Register(memory, FI_SEND | FI_WRITE | (memory.read_only ? 0 : FI_RECV | FI_READ));
}

Result<Domain::LocalKeys> Domain::Pin(const MemoryRange& memory) {
  const Windows windows(memory, max_region_bytes_);
  LocalKeys keys;
  while (keys.size() < windows.count()) {
    Result<Fid<fid_mr>> key = RegisterLocal(windows[keys.size()]);
    if (!key.ok()) return key.status();
    keys.push_back(std::move(*key));
  }
  return keys;
}

Result<void*> Domain::Describe(RegionId region, const MemoryRange& memory, const std::byte* start) {
  LocalKeys& keys = local_[region];
  if (keys.empty()) {
    Result<LocalKeys> pinned = Pin(memory);
    if (!pinned.ok()) return pinned.status();
    keys = std::move(*pinned);
  }
  return fi_mr_desc(keys[Windows(memory, max_region_bytes_).IndexOf(start)].get());
}

Domain::LocalKeys Domain::Take(RegionId region) {
  auto entry = local_.extract(region);
  return entry ? std::move(entry.mapped()) : LocalKeys();
}

}  // namespace fenceline::internal
