#include "benchmarks/instant_device.h"

#include <cstring>

#include "transport/base/wire.h"
#include "transport/control/tcp_control.h"
#include "transport/runtime/loop.h"
#include "transport/runtime/system_host.h"

namespace fenceline::benchmarks {
namespace {

using namespace internal;
using Kind = DeviceEvent::Kind;

constexpr size_t kMessageBytes = 4096;

TimePoint paced = kNever;  // NOLINT(*-non-const-global-variables)

class InstantDevice final : public Device {
 public:
  const Limits& limits() const override { return limits_; }

  RegionId Register(const MemoryRange& /*memory*/) override {
    const RegionId region{++last_id_, 1};
    filling_.events.push_back({.kind = Kind::kRegistered, .region = region, .result = &result_});
    return region;
  }

  void Deregister(RegionId region) override {
    filling_.events.push_back({.kind = Kind::kDeregistered, .region = region});
  }

  GrantId Grant(LinkId /*link*/, RegionId /*region*/, std::span<std::byte> /*bytes*/,
                Rights /*rights*/) override {
    const GrantId grant{++last_id_, 1};
    filling_.events.push_back({.kind = Kind::kGranted, .grant = grant, .result = &result_});
    return grant;
  }

  void Revoke(GrantId grant, Quiet /*quiet*/) override {
    filling_.events.push_back({.kind = Kind::kRevoked, .grant = grant});
  }

  LinkId OpenLink(const LinkOptions& /*options*/) override {
    const LinkId link{static_cast<uint32_t>(peers_.size()), 1};
    peers_.push_back(nullptr);
    filling_.events.push_back({.kind = Kind::kLinkOpened, .link = link, .result = &result_});
    return link;
  }

  Status Connect(LinkId link, std::string_view address) override {
    peers_[link.index] =
        reinterpret_cast<InstantDevice*>(Load<uint64_t>(address.data()));  // NOLINT(*-int-to-ptr)
    filling_.events.push_back({.kind = Kind::kLinkUp, .link = link});
    return {};
  }

  bool AdoptSocket(Descriptor& /*socket*/, std::string_view /*token*/) override { return false; }

  Duration IdleTime(LinkId /*link*/) override { return Duration::max(); }

  void CloseLink(LinkId link, Quiet /*quiet*/) override {
    filling_.events.push_back({.kind = Kind::kLinkClosed, .link = link});
  }

  bool IsPinning() const override { return false; }
  void HurryClose(LinkId /*link*/, Duration /*limit*/) override {}

  // ci/bench leaves it out of the count, by this name.
  size_t Post(std::span<const Work> batch) override {
    for (const Work& work : batch) {
      if (work.opcode == Opcode::kSend) peers_[work.link.index]->Receive(work.local);
      filling_.events.push_back({.link = work.link, .id = work.id});
    }
    return batch.size();
  }

  std::span<const DeviceEvent> Poll(TimePoint /*now*/, bool /*sweep*/) override {
    if (filling_.events.empty()) return {};
    std::swap(filling_, reported_);
    filling_.events.clear();
    filling_.used = 0;
    return reported_.events;
  }

  Duration Arm(TimePoint /*now*/, Waits& /*descriptors*/) override { return {}; }

 private:
  struct Arrivals {
    std::vector<DeviceEvent> events;
    std::unique_ptr<std::array<std::byte, 1 << 20>> bytes =
        std::make_unique_for_overwrite<std::array<std::byte, 1 << 20>>();
    size_t used = 0;
  };

  void Receive(std::span<const Segment> parts) {
    FL_CHECK(filling_.used + kMessageBytes <= filling_.bytes->size());
    std::byte* const first = filling_.bytes->data() + filling_.used;
    size_t bytes = 0;
    for (const Segment& part : parts) {
      std::memcpy(first + bytes, part.data, part.bytes);
      bytes += part.bytes;
    }
    filling_.used += bytes;
    filling_.events.push_back({.kind = Kind::kReceived, .message = {first, bytes}});
  }

  const Limits limits_{.provider = "instant",
                       .max_send_bytes = kMessageBytes,
                       .max_transfer_bytes = 1 << 30,
                       .max_segments = 4,
                       .can_write = true,
                       .can_read = true,
                       .passive_target = true,
                       .fences_alone = true};
  // Of every command. No write or read moves a byte, so one key serves all grants.
  const CommandResult result_{.status = {},
                              .key = {.address = 0, .key = 1},
                              .address = Encode(reinterpret_cast<uint64_t>(this))};
  uint32_t last_id_ = 0;
  std::vector<InstantDevice*> peers_;
  Arrivals filling_;
  Arrivals reported_;
};

class PacedHost final : public Host {
 public:
  // The real clock is read all the same, for its cost.
  TimePoint Now() override {
    const TimePoint real = std::chrono::steady_clock::now();
    return paced == kNever ? real : paced += Duration(100);
  }
  uint64_t Random() override { return real_->Random(); }
  bool has_virtual_time() const override { return false; }
  void Sleep(Duration timeout, const Waits& descriptors) override {
    real_->Sleep(timeout, descriptors);
  }
  void Wake() override { real_->Wake(); }
  Result<int> Watch(const Waits& descriptors) override { return real_->Watch(descriptors); }

 private:
  const std::unique_ptr<Host> real_ = MakeSystemHost().value();
};

}  // namespace

Engine OpenInstantEngine() {
  const EngineOptions options{.peer_timeout = std::chrono::minutes(10)};
  return Assemble({.device_name = "instant",
                   .host = std::make_unique<PacedHost>(),
                   .device = std::make_unique<InstantDevice>(),
                   .control = MakeTcpControl(options).value()},
                  options)
      .value();
}

void PaceInstantClock() { paced = std::chrono::steady_clock::now(); }

}  // namespace fenceline::benchmarks
