#pragma once

#include <rdma/fi_domain.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "hw/adapter.h"
#include "hw/fabric/fabric_device.h"
#include "hw/fabric/library.h"
#include "hw/retired_keys.h"
#include "transport/base/pages.h"

namespace fenceline::internal {

// Asks for what the device interface needs, and offers every mode that this adapter can obey.
// `local_host` may be empty.
Result<Info> FindProvider(const FabricProfile& profile, std::string_view provider,
                          std::string_view local_host);

// For a profile that has a NIC and names none: all that would do, in the provider's order.
std::vector<std::string> ListNics(const FabricProfile& profile);

bool HasIpAddresses(const fi_info& info);

// A peer's name as this machine must write it. A link-local address holds an interface's index,
// which means something only to the machine that wrote it.
std::string InOurScope(const fi_info& ours, std::string_view name);

// An endpoint's or listener's own address.
Result<std::string> NameOf(fid& object);

// A fabric and a domain, and memory registration by the provider's rules. On a NIC, jobs may use
// all but the calls that take a RegionId.
class Domain : public std::enable_shared_from_this<Domain> {
 public:
  static Result<std::shared_ptr<Domain>> Open(Info info, const FabricProfile& profile);

  fi_info& info() const { return *info_; }
  fid_fabric* fabric() const { return fabric_.get(); }
  fid_domain* get() const { return domain_.get(); }

  Result<std::unique_ptr<Key>> Expose(const MemoryRange& memory, Rights rights);

  bool needs_descriptors() const {
    return (info_->domain_attr->mr_mode & (FI_MR_LOCAL | FI_MR_HMEM)) != 0;
  }
  Result<Fid<fid_mr>> RegisterLocal(const MemoryRange& memory);
  using LocalKeys = std::vector<Fid<fid_mr>>;  // One for each window.
  Result<LocalKeys> Pin(const MemoryRange& memory);

  void Add(RegionId region, LocalKeys keys) { local_[region] = std::move(keys); }
  // The descriptor for the bytes from `start` on. A region that was not added is pinned now.
  Result<void*> Describe(RegionId region, const MemoryRange& memory, const std::byte* start);
  LocalKeys Take(RegionId region);

 private:
  class FabricKey;

  uint64_t AddressOf(const MemoryRange& memory) const;
  Result<Fid<fid_mr>> RegisterOnce(const MemoryRange& memory, uint64_t access);
  // Under a key that no fenced peer has.
  Result<Fid<fid_mr>> Register(const MemoryRange& memory, uint64_t access);
  std::unique_ptr<Key> MakeDecoy();

  Info info_;
  Fid<fid_fabric> fabric_;
  Fid<fid_domain> domain_;
  size_t max_region_bytes_ = SIZE_MAX;
  std::map<RegionId, LocalKeys> local_;
  Pages decoy_;
  std::optional<RetiredKeys> retired_;  // On a NIC. Elsewhere keys are random.
};

}  // namespace fenceline::internal
