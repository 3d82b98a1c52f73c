// The contract checker. It stands between a transport and its device, and reports whichever of them
// breaks a rule of transport/device.h. It keeps its own books, and shares no code with the fences.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "transport/device.h"

namespace fenceline::internal {

class Checker final : public Device {
 public:
  using Report = std::function<void(const std::string& violation)>;

  // A call that would corrupt the device is reported, and not passed on.
  Checker(
      std::unique_ptr<Device> inner, Report report,
      std::function<TimePoint()> clock = [] { return TimePoint(); })
      : inner_(std::move(inner)), report_(std::move(report)), clock_(std::move(clock)) {}

  // Told of each operation that the device accepts.
  void set_post_listener(std::function<void(const Work&)> listener) {
    on_post_ = std::move(listener);
  }

  // Whether the contract lets the network touch these bytes now: for an operation that the endpoint
  // at `initiator` posted at `posted`, or as the local buffer of one of ours.
  bool IsGranted(std::span<const std::byte> bytes, bool is_write, std::string_view initiator,
                 TimePoint posted) const;
  bool IsLent(std::span<const std::byte> bytes, bool is_write) const;

  // Regions, grants, links and operations.
  size_t live_resources() const {
    return regions_.size() + grants_.size() + links_.size() + ops_.size();
  }

  const Limits& limits() const override { return inner_->limits(); }
  Result<RegionId> Register(const MemoryRange& memory) override;
  void Deregister(RegionId region) override;
  Result<Granted> Grant(LinkId link, RegionId region, std::span<std::byte> bytes,
                        Rights rights) override;
  void Revoke(GrantId grant, Quiet quiet) override;
  Result<OpenedLink> OpenLink(const LinkOptions& options) override;
  Status Connect(LinkId link, std::string_view remote_address) override;
  void CloseLink(LinkId link, Quiet quiet) override;
  size_t Post(std::span<const Work> batch) override;
  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override;
  Duration Arm(TimePoint now, Waits& descriptors) override { return inner_->Arm(now, descriptors); }

 private:
  struct Loan {
    std::vector<Segment> segments;
    bool is_destination = false;
    LinkId link;
  };
  struct Link {
    bool up = false;
    bool closing = false;
    size_t outstanding = 0;
    std::shared_ptr<std::string> peer = std::make_shared<std::string>();
    std::vector<Loan> failed;  // Lent until the link has closed.
  };
  struct GrantRecord {
    Segment range;
    Rights rights = Rights::kRead;
    TimePoint since;
    // The address that its link is connected to. It may outlive the link.
    std::shared_ptr<std::string> peer;
    bool revoking = false;
  };

  // Reports unless `holds`, and returns it.
  bool Transport(bool holds, const char* otherwise) const;
  bool Inner(bool holds, const char* otherwise) const;
  bool IsOpen(LinkId link) const;
  bool IsRegistered(const Segment& segment) const;
  bool IsValid(const Work& work) const;
  bool Note(const DeviceEvent& event);
  bool NoteCompletion(const DeviceEvent& event);
  template <typename Predicate>
  bool AnyLoan(const Predicate& predicate) const;

  const std::unique_ptr<Device> inner_;
  const Report report_;
  const std::function<TimePoint()> clock_;
  std::function<void(const Work&)> on_post_;

  std::map<RegionId, std::span<std::byte>> regions_;
  std::map<GrantId, GrantRecord> grants_;
  std::map<LinkId, Link> links_;
  std::map<uint64_t, Loan> ops_;
  std::vector<DeviceEvent> events_;
};

}  // namespace fenceline::internal
