#include "hw/verbs/card_device.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr Duration kRemovalPause = std::chrono::milliseconds(100);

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

}  // namespace

// A message is one packet, so a connection that fails cannot take a half-filled buffer with it.
Result<std::unique_ptr<Device>> CardDevice::OpenPort(VerbsSettings settings,
                                                     const SurveyedPort& port, const Maker& make) {
  if (!port.state.ok()) return port.state.status();
  settings.nic = port.nic;
  settings.port = port.port;
  const Result<std::shared_ptr<Card>> card = Card::Open(settings, port.state->mtu_bytes());
  if (!card.ok()) return card.status();
  return make(*card, LimitsOf((*card)->shape(), port));
}

Result<std::unique_ptr<Device>> CardDevice::Open(const VerbsSettings& settings, const Maker& make) {
  const Result<std::vector<SurveyedPort>> ports = SurveyPorts(settings);
  if (!ports.ok()) return ports.status();
  std::string reasons;
  Code code = Code::kUnsupported;
  for (const SurveyedPort& port : *ports) {
    Result<std::unique_ptr<Device>> device = OpenPort(settings, port, make);
    if (device.ok()) return device;
    if (reasons.empty()) code = device.status().code();
    reasons += fmt::format("{}{}: {}", reasons.empty() ? "" : ". ",
                           Printable(port.name(settings.for_dc ? "dc" : "verbs"), 80),
                           device.status().message());
  }
  return Status(code, reasons);
}

Status CardDevice::OnRegister(RegionId region, const MemoryRange& memory) {
  Status status = ReplaceFailedCard();
  if (status.ok()) status = card_->regions().Add(region, memory);
  if (status.ok()) regions_.emplace(region, memory);
  return status;
}

void CardDevice::OnDeregister(RegionId region) {
  card_->regions().Remove(region);
  regions_.erase(region);
}

Status CardDevice::ReplaceFailedCard() {
  if (!card_->failed()) return {};
  if (card_.use_count() > 1) return {Code::kUnavailable, "the NIC has failed, and is closing"};
  Result<std::shared_ptr<Card>> card = Card::Open(card_->settings(), card_->shape().message_bytes);
  if (!card.ok()) return {Code::kUnavailable, "the NIC has failed: " + card.status().message()};
  for (const auto& [region, memory] : regions_) {
    if (Status status = (*card)->regions().Add(region, memory); !status.ok()) return status;
  }
  replaced_ = std::exchange(card_, std::move(*card));
  return {};
}

void CardDevice::TakeBackBuffers() {
  replaced_ = nullptr;
  card_->Refill();
}

void CardDevice::Reap(TimePoint now, Effort effort) {
  if (effort == Effort::kSweep && now >= retry_removals_at_) {
    retry_removals_at_ = Later(now, kRemovalPause);
    card_->regions().RetryRemovals();
  }
  card_->Reap(*this, effort != Effort::kQuick, effort == Effort::kDrain);
}

Duration CardDevice::ArmBackEnd(TimePoint /*now*/, Waits& descriptors) {
  return card_->Arm(descriptors);
}

}  // namespace fenceline::internal
