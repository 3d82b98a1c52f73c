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

  // A call that would corrupt the device is reported, and not passed on. No event ends it.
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

  std::vector<std::span<const std::byte>> Regions() const;
  // Regions, grants, links and operations, from their first command to their last event.
  size_t live_resources() const {
    return regions_.size() + grants_.size() + links_.size() + ops_.size();
  }

  const Limits& limits() const override { return inner_->limits(); }
  RegionId Register(const MemoryRange& memory) override;
  void Deregister(RegionId region) override;
  GrantId Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) override;
  void Revoke(GrantId grant, Quiet quiet) override;
  LinkId OpenLink(const LinkOptions& options) override;
  Status Connect(LinkId link, std::string_view remote_address) override;
  bool AdoptSocket(Descriptor& socket, std::string_view token) override {
    return inner_->AdoptSocket(socket, token);
  }
  void CloseLink(LinkId link, Quiet quiet) override;
  void HurryClose(LinkId link, Duration limit) override { inner_->HurryClose(link, limit); }
  size_t Post(std::span<const Work> batch) override;
  Duration IdleTime(LinkId link) override { return inner_->IdleTime(link); }
  bool IsPinning() const override { return inner_->IsPinning(); }
  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override;
  Duration Arm(TimePoint now, Waits& descriptors) override { return inner_->Arm(now, descriptors); }

 private:
  // Of a region, grant or link. It may be used only between its two commands.
  enum class Phase : uint8_t { kStarting, kUsable, kEnding };

  struct Region {
    Phase phase = Phase::kStarting;
    std::span<std::byte> bytes;
    std::optional<uint32_t> rail;
  };
  struct Loan {
    std::vector<Segment> segments;
    bool is_destination = false;
    LinkId link;
  };
  struct Link {
    Phase phase = Phase::kStarting;
    uint32_t rail = 0;
    bool is_public = false;
    bool up = false;
    size_t outstanding = 0;
    std::shared_ptr<std::string> peer = std::make_shared<std::string>();
    std::vector<Loan> failed;  // Lent until the link has closed.
  };
  struct GrantRecord {
    Phase phase = Phase::kStarting;
    Segment range;
    Rights rights = Rights::kRead;
    TimePoint since = {};  // When its key became known.
    // The address that its link is connected to. It may outlive the link. Null admits anybody.
    std::shared_ptr<std::string> peer;
  };

  using Ops = std::map<uint64_t, Loan>;

  // Reports unless `holds`, and returns it.
  bool Transport(bool holds, const char* otherwise) const {
    if (!holds) Blame("the transport ", otherwise);
    return holds;
  }
  bool Inner(bool holds, const char* otherwise) const {
    if (!holds) Blame("the device ", otherwise);
    return holds;
  }
  [[gnu::cold]] void Blame(const char* who, const char* what) const;
  // Null, and reported, unless it is open.
  Link* OpenLinkOf(LinkId id);
  bool IsRegistered(const Segment& segment, const Link& link) const;
  bool IsValid(const Work& work);
  void NotePost(const Work& work);
  // Those that keep the contract.
  std::span<const DeviceEvent> Sift(std::span<const DeviceEvent> events);
  bool Note(const DeviceEvent& event);
  bool NoteCompletion(const DeviceEvent& event);
  bool NoteLinkEvent(const DeviceEvent& event);
  template <typename Records, typename Key>
  bool NoteStarted(Records& records, Key id, const CommandResult* result);
  template <typename Records, typename Key>
  bool NoteEnded(Records& records, Key id, const char* otherwise);
  template <typename Records, typename Key>
  static bool IsIn(Phase phase, const Records& records, Key id) {
    const auto found = records.find(id);
    return found != records.end() && found->second.phase == phase;
  }
  template <typename Predicate>
  bool AnyLoan(const Predicate& predicate) const;

  const std::unique_ptr<Device> inner_;
  const Report report_;
  const std::function<TimePoint()> clock_;
  std::function<void(const Work&)> on_post_;

  std::map<RegionId, Region> regions_;
  std::map<GrantId, GrantRecord> grants_;
  std::map<LinkId, Link> links_;
  Ops ops_;
  std::vector<Ops::node_type> spare_ops_;  // So that a post allocates nothing.
  std::vector<DeviceEvent> events_;
};

}  // namespace fenceline::internal
