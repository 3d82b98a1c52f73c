#pragma once

#include <memory>
#include <utility>

#include "transport/device.h"

namespace fenceline::internal {

// Passes everything on. Override what you want to see or change.
class DeviceDecorator : public Device {
 public:
  explicit DeviceDecorator(std::unique_ptr<Device> inner) : inner_(std::move(inner)) {}

  const Limits& limits() const override { return inner_->limits(); }
  RegionId Register(const MemoryRange& memory) override { return inner_->Register(memory); }
  void Deregister(RegionId region) override { inner_->Deregister(region); }
  GrantId Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) override {
    return inner_->Grant(link, region, bytes, rights);
  }
  void Revoke(GrantId grant, Quiet quiet) override { inner_->Revoke(grant, quiet); }
  LinkId OpenLink(const LinkOptions& options) override { return inner_->OpenLink(options); }
  Status Connect(LinkId link, std::string_view address) override {
    return inner_->Connect(link, address);
  }
  bool AdoptSocket(Descriptor& socket, std::string_view token) override {
    return inner_->AdoptSocket(socket, token);
  }
  void CloseLink(LinkId link, Quiet quiet) override { inner_->CloseLink(link, quiet); }
  void HurryClose(LinkId link, Duration limit) override { inner_->HurryClose(link, limit); }
  size_t Post(std::span<const Work> batch) override { return inner_->Post(batch); }
  Duration IdleTime(LinkId link) override { return inner_->IdleTime(link); }
  bool IsPinning() const override { return inner_->IsPinning(); }
  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override {
    return inner_->Poll(now, sweep);
  }
  Duration Arm(TimePoint now, Waits& descriptors) override { return inner_->Arm(now, descriptors); }

 private:
  const std::unique_ptr<Device> inner_;
};

}  // namespace fenceline::internal
