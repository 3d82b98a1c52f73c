#include "hw/dc/dc_device.h"

#include <algorithm>

#include "hw/dc/link.h"
#include "hw/verbs/card_device.h"
#include "transport/base/random.h"

namespace fenceline::internal {
namespace {

class DcDevice final : public CardDevice {
 public:
  DcDevice(std::shared_ptr<Card> card, Limits limits)
      : CardDevice(std::move(card), std::move(limits)) {}
  ~DcDevice() override { CloseEverything(); }

  Status EnsurePort() {
    if (Status status = ReplaceFailedCard(); !status.ok()) return status;
    const Result<PortState> state = card()->QueryPort();
    if (!state.ok()) return state.status();
    if (!ports_.empty() && !ports_.back()->target->failed() &&
        state->HasAddressOf(ports_.back()->state)) {
      return {};
    }
    const auto port = std::make_shared<DcPort>(card(), *state);
    Result<std::unique_ptr<DcTarget>> target =
        DcTarget::Open(*card(), *state, SystemRandom(), false);
    Status status = target.ok() ? port->initiators.Grow() : target.status();
    if (!status.ok()) return status;
    port->target = std::move(*target);
    port->keys = ports_.empty() ? std::make_shared<WindowKeys>(card()->domain(), card()->settings())
                                : ports_.back()->keys;
    ports_.push_back(port);
    return {};
  }

 private:
  Result<std::shared_ptr<Endpoint>> EndpointFor(const LinkOptions& /*options*/) override {
    if (Status status = EnsurePort(); !status.ok()) return status;
    return {std::make_shared<DcLink>(*this, ports_.back())};
  }

  void Reap(TimePoint now, Effort effort) override {
    for (const std::shared_ptr<DcPort>& port : ports_) port->initiators.SetTime(now);
    CardDevice::Reap(now, effort);
    if (effort == Effort::kQuick) return;
    std::erase_if(ports_,
                  [&, newest = ports_.empty() ? nullptr : ports_.back().get()](const auto& port) {
                    if (port.use_count() > 1 || (port.get() == newest && !card()->failed()))
                      return false;
                    // Destroying the target deletes its completions, and with them its receive
                    // buffers.
                    card()->Drain(*this);
                    return true;
                  });
  }

  // Links open on the last. The others wait for theirs to close.
  std::vector<std::shared_ptr<DcPort>> ports_;
};

Result<std::unique_ptr<Device>> MakeDcDevice(const std::shared_ptr<Card>& card, Limits limits) {
  if (!LoadLibmlx5().ok()) return LoadLibmlx5().status();
  if (!LoadLibmlx5()->is_supported(card->domain()->context->device)) {
    return Status(Code::kUnsupported,
                  "only mlx5 NICs have DC; use verbs, or try `fenceline exec --nic mlx5`");
  }
  limits.provider = "mlx5 dc";
  limits.max_grant_bytes = std::min(limits.max_grant_bytes, kMaxWindowBytes);
  limits.has_public_links = true;
  auto device = std::make_unique<DcDevice>(card, std::move(limits));
  if (Status status = device->EnsurePort(); !status.ok()) return status;
  return {std::move(device)};
}

}  // namespace

Result<std::unique_ptr<Device>> OpenDcDevice(const VerbsSettings& settings) {
  return CardDevice::Open(settings, MakeDcDevice);
}

}  // namespace fenceline::internal
