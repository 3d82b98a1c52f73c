#include "hw/fabric/domain.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>

#include <algorithm>
#include <cstring>

#include "transport/base/errors.h"
#include "transport/base/random.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

class FabricKey final : public Key {
 public:
  FabricKey(std::shared_ptr<Domain> domain, Fid<fid_mr> region, uint64_t address)
      : domain_(std::move(domain)), region_(std::move(region)), address_(address) {}

  RemoteKey remote() const override {
    return {.address = address_, .key = fi_mr_key(region_.get())};
  }

 private:
  std::shared_ptr<Domain> domain_;
  Fid<fid_mr> region_;
  uint64_t address_;
};

Info Hints(const FabricProfile& profile, std::string_view provider) {
  Info hints(LoadLibfabric()->dupinfo(nullptr));
  FL_CHECK(hints != nullptr);
  hints->caps =
      FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->fabric_attr->prov_name = strndup(provider.data(), provider.size());
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_PROV_KEY | FI_MR_ALLOCATED |
                                (profile.avoid_virtual_addresses ? 0 : FI_MR_VIRT_ADDR);
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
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
  return hints;
}

}  // namespace

Result<Info> FindProvider(const FabricProfile& profile, std::string_view provider,
                          std::string_view local_host) {
  const Libfabric& library = *LoadLibfabric();
  const uint32_t api =
      std::min<uint32_t>(library.version, FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION));
  const std::string node(local_host);
  const Info hints = Hints(profile, provider);
  fi_info* first = nullptr;
  const int result = library.getinfo(api, node.empty() ? nullptr : node.c_str(), nullptr,
                                     node.empty() ? 0 : FI_SOURCE, hints.get(), &first);
  if (result != 0) {
    return FabricFailure(fmt::format("provider {} has no endpoint on '{}'", provider, node),
                         result);
  }
  const Info list(first);
  // A core provider's name also finds the utility providers on top of it. Prefer the plain one.
  const fi_info* chosen = first;
  for (const fi_info* info = first; info != nullptr; info = info->next) {
    if (info->fabric_attr->prov_name != provider) continue;
    chosen = info;
    break;
  }
  Info info(library.dupinfo(chosen));
  FL_CHECK(info != nullptr);
  // Some providers still answer with the mode from before 1.5, which stands for these three.
  constexpr int kBasicMode = 1;
  if (info->domain_attr->mr_mode == kBasicMode) {
    info->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  }
  return info;
}

bool HasIpAddresses(const fi_info& info) {
  return info.addr_format == FI_SOCKADDR || info.addr_format == FI_SOCKADDR_IN ||
         info.addr_format == FI_SOCKADDR_IN6;
}

Result<std::string> NameOf(fid& object) {
  std::string name(512, '\0');
  size_t size = name.size();
  const int result = fi_getname(&object, name.data(), &size);
  if (result != 0) return FabricFailure("cannot read an endpoint's address", result);
  name.resize(size);
  return name;
}

Result<std::shared_ptr<Domain>> Domain::Open(Info info) {
  auto domain = std::make_shared<Domain>();
  domain->info_ = std::move(info);
  int result = LoadLibfabric()->fabric(domain->info_->fabric_attr, Out(domain->fabric_), nullptr);
  if (result == 0) {
    result = fi_domain(domain->fabric(), domain->info_.get(), Out(domain->domain_), nullptr);
  }
  if (result != 0) return FabricFailure("cannot open a libfabric domain", result);
  return domain;
}

Result<Fid<fid_mr>> Domain::Register(std::span<std::byte> bytes, uint64_t access) {
  // Where the choice is ours, a key is random: an old one must not come back, nor be guessed.
  const size_t key_bits = std::clamp<size_t>(info_->domain_attr->mr_key_size, 1, 8) * 8;
  Fid<fid_mr> region;
  int result = -FI_ENOKEY;
  for (int tries = 0; tries < 8 && result == -FI_ENOKEY; ++tries) {
    const uint64_t key = SystemRandom() >> (64 - std::min<size_t>(key_bits, 63));
    result = fi_mr_reg(get(), bytes.data(), bytes.size(), access, 0, key, 0, Out(region), nullptr);
  }
  if (result == 0) return region;
  const Status failure = FabricFailure("cannot register " + FormatSize(bytes.size()), result);
  if (result != -FI_ENOMEM) return failure;
  return Status(failure.code(), failure.message() + "; check `ulimit -l`", failure.vendor_code());
}

Result<std::unique_ptr<Key>> Domain::Expose(std::span<std::byte> bytes, Rights rights) {
  Result<Fid<fid_mr>> region =
      Register(bytes, (Allows(rights, Rights::kRead) ? FI_REMOTE_READ : 0) |
                          (Allows(rights, Rights::kWrite) ? FI_REMOTE_WRITE : 0));
  if (!region.ok()) return region.status();
  const bool by_address = (info_->domain_attr->mr_mode & FI_MR_VIRT_ADDR) != 0;
  return {std::make_unique<FabricKey>(shared_from_this(), std::move(*region),
                                      by_address ? reinterpret_cast<uintptr_t>(bytes.data()) : 0)};
}

Result<Fid<fid_mr>> Domain::RegisterLocal(std::span<std::byte> bytes) {
  return Register(bytes, FI_SEND | FI_RECV | FI_READ | FI_WRITE);
}

Result<void*> Domain::Describe(RegionId region, std::span<std::byte> bytes) {
  auto found = local_.find(region);
  if (found == local_.end()) {
    Result<Fid<fid_mr>> registered = RegisterLocal(bytes);
    if (!registered.ok()) return registered.status();
    found = local_.emplace(region, std::move(*registered)).first;
  }
  return fi_mr_desc(found->second.get());
}

}  // namespace fenceline::internal
