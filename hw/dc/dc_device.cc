#include "hw/dc/dc_device.h"

#include <algorithm>

#include "hw/dc/link.h"
#include "hw/verbs/card_device.h"

namespace fenceline::internal {
namespace {

class DcDevice final : public CardDevice {
 public:
  explicit DcDevice(Parts parts) : CardDevice(std::move(parts)) {}
  ~DcDevice() override { CloseEverything(); }

  // In this call, because it tells whether the NIC will do.
  Status OpenFirstPort() {
    const Result<PortState> state = card()->QueryPort();
    if (!state.ok()) return state.status();
    const auto port = std::make_shared<DcPort>(*this, card(), *state);
    Status status = port->Open();
    if (status.ok()) Add(port);
    return status;
  }

 private:
  void FindEndpoint(const LinkOptions& options, EndpointCallback done) override {
    WithWorkingPort([this, &options, done = std::move(done)](const Status& status) mutable {
      status.ok() ? DcLink::Open(*this, ports_.back(), port_changes_, options, std::move(done))
                  : done(status);
    });
  }

  // A registration for each grant would cost each peer the pool's page tables, and its time.
  std::optional<size_t> SharedKeyBytes(const MemoryRange& pool) const override {
    return TakesWindows(pool) ? std::nullopt : std::optional(card()->shape().max_region_bytes);
  }

  void MakeSharedKey(const MemoryRange& memory, KeyCallback done) override {
    card()->ExposeAlone(*this, memory, memory.all_rights(), std::move(done));
  }

  // Calls `done` once the last port has the NIC's present addresses, or cannot be given it.
  void WithWorkingPort(StatusCallback done) {
    awaiting_port_.push_back(std::move(done));
    if (awaiting_port_.size() > 1) return;
    WithWorkingCard([this](const Status& status) {
      if (!status.ok()) return EndWaiting(status);
      port_changes_ = card()->port_changes();
      RunAside(
          kCommandJob, [card = card()] { return card->QueryPort(); },
          [this](const Result<PortState>& state) {
            state.ok() && !HasPortAt(*state) ? OpenPortAside(*state) : EndWaiting(state.status());
          });
    });
  }

  // A port's links send from the GIDs that it knows, so a new kind needs a new port.
  bool HasPortAt(const PortState& state) const {
    return !ports_.empty() && !ports_.back()->target->failed() &&
           state.HasAddressOf(ports_.back()->state) &&
           state.offered == ports_.back()->state.offered;
  }

  void OpenPortAside(const PortState& state) {
    const auto port = std::make_shared<DcPort>(*this, card(), state);
    RunAside(
        kCommandJob, [port] { return port->Open(); },
        [this, port](const Status& status) {
          status.ok() ? Add(port) : DestroyAside(port);
          EndWaiting(status);
        });
  }

  void EndWaiting(const Status& status) {
    for (StatusCallback& done : std::exchange(awaiting_port_, {})) done(status);
  }

  void Add(const std::shared_ptr<DcPort>& port) {
    // The card is new.
    if (ports_.empty()) ExpireSharedKeys();
    port->keys = ports_.empty() ? std::make_shared<WindowKeys>(card()->domain(), card()->settings())
                                : ports_.back()->keys;
    ports_.push_back(port);
  }

  void DestroyAside(const std::shared_ptr<DcPort>& port) {
    RunAside(kCommandJob, [port] { port->Destroy(); }, [] {});
  }

  void Reap(TimePoint now, Effort effort) override {
    for (const std::shared_ptr<DcPort>& port : ports_) port->initiators.SetTime(now);
    CardDevice::Reap(now, effort);
    if (effort == Effort::kQuick) return;
    const DcPort* in_use = ports_.empty() || card()->failed() ? nullptr : ports_.back().get();
    std::erase_if(ports_, [&](const std::shared_ptr<DcPort>& port) {
      if (port.use_count() > 1 || port.get() == in_use || port->initiators.has_jobs()) return false;
      // Destroying the target deletes its completions, and with them its receive buffers.
      card()->Drain(*this);
      DestroyAside(port);
      return true;
    });
  }

  // Links open on the last. The others wait for theirs to close.
  std::vector<std::shared_ptr<DcPort>> ports_;
  std::vector<StatusCallback> awaiting_port_;  // One look at the NIC serves them all.
  uint64_t port_changes_ = 0;                  // The card's count when that look began.
};

Result<std::unique_ptr<Device>> MakeDcDevice(CardDevice::Parts parts) {
  if (!LoadLibmlx5().ok()) return LoadLibmlx5().status();
  if (!LoadLibmlx5()->is_supported(parts.card->domain()->context->device)) {
    return Status(Code::kUnsupported,
                  "only mlx5 NICs have DC; use verbs, or try `fenceline exec --nic mlx5`");
  }
  Limits& limits = parts.limits;
  limits.provider = "mlx5 dc";
  limits.max_grant_bytes = std::min(limits.max_grant_bytes, kMaxWindowBytes);
  limits.has_public_links = true;
  limits.rotates_keys = true;
  auto device = std::make_unique<DcDevice>(std::move(parts));
  if (Status status = device->OpenFirstPort(); !status.ok()) return status;
  return {std::move(device)};
}

}  // namespace

Result<std::unique_ptr<Device>> OpenDcDevice(const VerbsSettings& settings) {
  return CardDevice::Open(settings, MakeDcDevice);
}

}  // namespace fenceline::internal
