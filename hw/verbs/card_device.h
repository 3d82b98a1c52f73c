// What the verbs and dc devices share: a card, which is replaced if it fails, and its regions.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "hw/verbs/card.h"

namespace fenceline::internal {

class CardDevice : public Adapter {
 public:
  using Maker = std::function<Result<std::unique_ptr<Device>>(std::shared_ptr<Card>, Limits)>;
  // On the best port that `settings` allow and `make` takes.
  static Result<std::unique_ptr<Device>> Open(const VerbsSettings& settings, const Maker& make);
  static Result<std::unique_ptr<Device>> OpenPort(VerbsSettings settings, const SurveyedPort& port,
                                                  const Maker& make);

 protected:
  CardDevice(std::shared_ptr<Card> card, Limits limits)
      : Adapter(std::move(limits)), card_(std::move(card)) {}

  // A NIC that was reset comes back under its name, and knows nothing.
  Status ReplaceFailedCard();
  const std::shared_ptr<Card>& card() const { return card_; }

  Status OnRegister(RegionId region, const MemoryRange& memory) final;
  void OnDeregister(RegionId region) final;
  void TakeBackBuffers() final;
  void Reap(TimePoint now, Effort effort) override;
  Duration ArmBackEnd(TimePoint now, Waits& descriptors) final;

 private:
  std::shared_ptr<Card> card_;
  std::shared_ptr<Card> replaced_;  // Its last arrivals are in use until the next poll.
  std::map<RegionId, MemoryRange> regions_;
  TimePoint retry_removals_at_;
};

}  // namespace fenceline::internal
