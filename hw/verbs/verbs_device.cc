#include "hw/verbs/verbs_device.h"

#include <algorithm>
#include <map>

#include "hw/verbs/connection.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

// Below this, default lanes of slot RPC do not fit.
constexpr size_t kComfortableMemlock = size_t{64} << 20;

Limits LimitsOf(const Card::Shape& shape, const SurveyedPort& port) {
  const size_t reach = Windows::Reach(shape.max_region_bytes);
  return {.provider = "verbs rc",
          .max_send_bytes = shape.message_bytes,
          .max_transfer_bytes = std::min<size_t>({port.attributes.max_msg_sz, reach, 1 << 30}),
          .max_segments = shape.max_segments,
          .max_grant_bytes = reach,
          .can_write = true,
          .can_read = shape.reads_started > 0,
          .passive_target = true,
          .fences_alone = true,
          .rail_numa_nodes = {port.numa_node}};
}

class VerbsDevice final : public Adapter {
 public:
  VerbsDevice(std::shared_ptr<Card> card, const SurveyedPort& port)
      : Adapter(LimitsOf(card->shape(), port)), card_(std::move(card)) {}

  ~VerbsDevice() override { CloseEverything(); }

 private:
  Result<std::shared_ptr<Endpoint>> EndpointFor(const LinkOptions& /*options*/) override {
    if (Status status = ReplaceFailedCard(); !status.ok()) return status;
    return Connection::Open(*this, card_, connecting_);
  }

  Status OnRegister(RegionId region, const MemoryRange& memory) override {
    Status status = ReplaceFailedCard();
    if (status.ok()) status = card_->regions().Add(region, memory);
    if (status.ok()) regions_.emplace(region, memory);
    return status;
  }

  void OnDeregister(RegionId region) override {
    card_->regions().Remove(region);
    regions_.erase(region);
  }

  // A NIC that was reset comes back under its name, and knows nothing.
  Status ReplaceFailedCard() {
    if (!card_->failed()) return {};
    if (card_.use_count() > 1) return {Code::kUnavailable, "the NIC has failed, and is closing"};
    Result<std::shared_ptr<Card>> card =
        Card::Open(card_->settings(), card_->shape().message_bytes);
    if (!card.ok()) return {Code::kUnavailable, "the NIC has failed: " + card.status().message()};
    for (const auto& [region, memory] : regions_) {
      if (Status status = (*card)->regions().Add(region, memory); !status.ok()) return status;
    }
    replaced_ = std::exchange(card_, std::move(*card));
    return {};
  }

  void TakeBackBuffers() override {
    replaced_ = nullptr;
    card_->Refill();
  }

  void Reap(TimePoint /*now*/, Effort effort) override {
    if (!connecting_.empty()) std::erase_if(connecting_, std::mem_fn(&Connection::PollConnecting));
    card_->Reap(*this, effort != Effort::kQuick, effort == Effort::kDrain);
  }

  Duration ArmBackEnd(TimePoint /*now*/, Waits& descriptors) override {
    const Duration sleep = card_->Arm(descriptors);
    return connecting_.empty() ? sleep : std::min<Duration>(sleep, std::chrono::milliseconds(1));
  }

  std::shared_ptr<Card> card_;
  std::shared_ptr<Card> replaced_;  // Its last arrivals are in use until the next poll.
  std::vector<Connection*> connecting_;
  std::map<RegionId, MemoryRange> regions_;
};

// A message is one packet, so a connection that fails cannot take a half-filled buffer with it.
Result<std::unique_ptr<Device>> OpenPort(VerbsSettings settings, const SurveyedPort& port) {
  if (!port.state.ok()) return port.state.status();
  settings.nic = port.nic;
  settings.port = port.port;
  Result<std::shared_ptr<Card>> card = Card::Open(settings, port.state->mtu_bytes());
  if (!card.ok()) return card.status();
  return {std::make_unique<VerbsDevice>(std::move(*card), port)};
}

}  // namespace

Result<std::unique_ptr<Device>> OpenVerbsDevice(const VerbsSettings& settings) {
  const Result<std::vector<SurveyedPort>> ports = SurveyPorts(settings);
  if (!ports.ok()) return ports.status();
  std::string reasons;
  Code code = Code::kUnsupported;
  for (const SurveyedPort& port : *ports) {
    Result<std::unique_ptr<Device>> device = OpenPort(settings, port);
    if (device.ok()) return device;
    if (reasons.empty()) code = device.status().code();
    reasons += fmt::format("{}{}: {}", reasons.empty() ? "" : ". ", Printable(port.name(), 80),
                           device.status().message());
  }
  return Status(code, reasons);
}

std::vector<DeviceInfo> ListVerbsDevices() {
  const VerbsSettings settings = VerbsSettings::Parse({}).value();
  Result<std::vector<SurveyedPort>> ports = SurveyPorts(settings);
  if (!ports.ok()) return {{.name = "verbs", .usable = false, .reason = ports.status().message()}};
  std::vector<DeviceInfo> list{
      {.name = "verbs", .usable = false, .reason = "none of its NICs is usable; see each"}};
  for (SurveyedPort& port : *ports) {
    if (const Status status = OpenPort(settings, port).status(); !status.ok()) port.state = status;
    DeviceInfo info = Describe(port);
    if (info.usable && LockedMemoryLimit() < kComfortableMemlock) {
      info.reason += fmt::format(", but only {} of memory may be locked; {}",
                                 FormatSize(LockedMemoryLimit()), kMemlockRemedy);
    }
    if (info.usable && !std::exchange(list.front().usable, true)) {
      list.front().reason = "uses " + info.name;
    }
    list.push_back(std::move(info));
  }
  return list;
}

}  // namespace fenceline::internal
