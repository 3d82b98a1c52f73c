#include "hw/verbs/card_device.h"

#include <algorithm>
#include <cstdlib>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr Duration kUnpinningPause = std::chrono::milliseconds(100);

std::string RetryAdvice(const Card& card) {
  const VerbsSettings& settings = card.settings();
  const double seconds = 4.096e-6 * (1U << settings.timeout) * (settings.retries + 1);
  return fmt::format(
      "if the peer is up, raise the device's timeout={} ({:.2g} s in all), or lower its mtu={} if "
      "only large transfers fail",
      settings.timeout, seconds, card.shape().message_bytes);
}

Limits LimitsOf(const Card& card, const SurveyedPort& port) {
  const Card::Shape& shape = card.shape();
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
          .reaches_gpu_memory = true,
          .rail_attachments = {port.attachment},
          .retry_advice = RetryAdvice(card)};
}

}  // namespace

// A message is one packet, so a connection that fails cannot take a half-filled buffer with it.
Result<std::unique_ptr<Device>> CardDevice::OpenPort(VerbsSettings settings,
                                                     const SurveyedPort& port, const Maker& make) {
  if (!port.state.ok()) return port.state.status();
  // libmlx5 then takes no locks, and a job that destroys a queue pair would corrupt the loop's
  // poll. The NIC's name does not tell its driver, since udev renames NICs.
  const char* unlocked = secure_getenv("MLX5_SINGLE_THREADED");
  if (port.is_mellanox && unlocked != nullptr && std::string_view(unlocked) == "1") {
    return Status(Code::kUnsupported,
                  "the NIC's commands run on threads of their own; unset MLX5_SINGLE_THREADED");
  }
  settings.nic = port.nic;
  settings.port = port.port;
  const Result<std::shared_ptr<Card>> card =
      Card::Open(settings, port.state->mtu_bytes(), std::make_shared<GidKeeper>());
  if (!card.ok()) return card.status();
  Result<std::unique_ptr<Executor>> executor = MakeThreadedExecutor();
  if (!executor.ok()) return executor.status();
  return make({.card = *card, .limits = LimitsOf(**card, port), .executor = std::move(*executor)});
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

void CardDevice::Pin(RegionId region, const MemoryRange& memory, StatusCallback done) {
  WithWorkingCard([this, region, memory, done = std::move(done)](const Status& status) mutable {
    if (!status.ok()) return done(status);
    // The job's share of the card keeps that from being replaced meanwhile.
    RunAside(
        PinningJob(memory.bytes.size()),
        [card = card_, memory] { return card->regions().Pin(memory); },
        [this, region, memory, done = std::move(done)](Result<PinnedRegion> pinned) mutable {
          if (pinned.ok()) {
            card_->regions().Add(region, std::move(*pinned));
            regions_.emplace(region, memory);
          }
          done(pinned.status());
        });
  });
}

void CardDevice::Unpin(RegionId region, Callback<void()> done) {
  // Two cards pin the memory while one replaces the other.
  if (!awaiting_card_.empty()) {
    awaiting_card_.emplace_back([this, region, done = std::move(done)](const Status&) mutable {
      Unpin(region, std::move(done));
    });
    return;
  }
  regions_.erase(region);
  TryToUnpin(std::make_shared<PinnedRegion>(card_->regions().Take(region)), std::move(done));
}

// No fence rests on this, for the region's grants were revoked before. So `done` need not wait for
// a NIC that refuses.
void CardDevice::TryToUnpin(const std::shared_ptr<PinnedRegion>& region, Callback<void()> done) {
  RunAside(
      PinningJob(region->windows.whole().bytes.size()), [region] { return region->Unpin(); },
      [this, region, done = std::move(done)](bool is_unpinned) mutable {
        if (!is_unpinned) still_pinned_.push_back(region);
        done();
      });
}

void CardDevice::WithWorkingCard(StatusCallback done) {
  if (!card_->failed()) return done({});
  if (awaiting_card_.empty() && card_.use_count() > 1) {
    return done({Code::kUnavailable, "the NIC has failed, and is closing"});
  }
  awaiting_card_.push_back(std::move(done));
  if (awaiting_card_.size() == 1) ReplaceCard();
}

void CardDevice::ReplaceCard() {
  const auto reopen = [settings = card_->settings(), message_bytes = card_->shape().message_bytes,
                       keeper = card_->keeper(),
                       regions = regions_]() -> Result<std::shared_ptr<Card>> {
    Result<std::shared_ptr<Card>> card = Card::Open(settings, message_bytes, keeper);
    if (!card.ok()) {
      return Status(Code::kUnavailable, "the NIC has failed: " + card.status().message());
    }
    for (const auto& [id, memory] : regions) {
      Result<PinnedRegion> pinned = (*card)->regions().Pin(memory);
      if (!pinned.ok()) return pinned.status();
      (*card)->regions().Add(id, std::move(*pinned));
    }
    return card;
  };
  size_t bytes = 0;
  for (const auto& entry : regions_) bytes += entry.second.bytes.size();
  RunAside(PinningJob(bytes), reopen, [this, bytes](Result<std::shared_ptr<Card>> card) {
    const auto end_waiting = [this, status = card.status()] {
      for (StatusCallback& done : std::exchange(awaiting_card_, {})) done(status);
    };
    if (!card.ok()) return end_waiting();
    // The old card pins every region until it is destroyed, so a deregistration waits for that.
    RunAside(
        PinningJob(bytes), [old = std::exchange(card_, *card)]() mutable { old = nullptr; },
        end_waiting);
  });
}

void CardDevice::TakeBackBuffers() { card_->receives().Refill(); }

void CardDevice::Reap(TimePoint now, Effort effort) {
  if (effort == Effort::kSweep && !still_pinned_.empty() && now >= unpin_again_at_) {
    unpin_again_at_ = Later(now, kUnpinningPause);
    for (const auto& region : std::exchange(still_pinned_, {})) TryToUnpin(region, [] {});
  }
  card_->Reap(*this, effort != Effort::kQuick, effort == Effort::kDrain);
}

Duration CardDevice::ArmBackEnd(TimePoint /*now*/, Waits& descriptors) {
  return card_->Arm(descriptors);
}

}  // namespace fenceline::internal
