// What the verbs and dc devices share: a card, which is replaced if it fails, and its regions.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "hw/verbs/card.h"

namespace fenceline::internal {

class CardDevice : public Adapter {
 public:
  struct Parts {
    std::shared_ptr<Card> card;
    Limits limits;
    std::unique_ptr<Executor> executor;
  };
  using Maker = std::function<Result<std::unique_ptr<Device>>(Parts)>;
  // On the best port that `settings` allow and `make` takes.
  static Result<std::unique_ptr<Device>> Open(const VerbsSettings& settings, const Maker& make);
  static Result<std::unique_ptr<Device>> OpenPort(VerbsSettings settings, const SurveyedPort& port,
                                                  const Maker& make);

 protected:
  explicit CardDevice(Parts parts)
      : Adapter(std::move(parts.limits), std::move(parts.executor)), card_(std::move(parts.card)) {}

  // Calls `done` once card() works, or cannot be made to. A NIC that was reset comes back under its
  // name, and knows nothing.
  void WithWorkingCard(StatusCallback done);
  const std::shared_ptr<Card>& card() const { return card_; }

  void Pin(RegionId region, const MemoryRange& memory, StatusCallback done) final;
  void Unpin(RegionId region, Callback<void()> done) final;
  void TakeBackBuffers() final;
  void Reap(TimePoint now, Effort effort) override;
  Duration ArmBackEnd(TimePoint now, Waits& descriptors) final;

 private:
  void ReplaceCard();
  void TryToUnpin(const std::shared_ptr<PinnedRegion>& region, Callback<void()> done);

  std::shared_ptr<Card> card_;
  std::map<RegionId, MemoryRange> regions_;
  std::vector<StatusCallback> awaiting_card_;                // While it is being replaced.
  std::vector<std::shared_ptr<PinnedRegion>> still_pinned_;  // The NIC would not let go of them.
  TimePoint unpin_again_at_;
};

}  // namespace fenceline::internal
