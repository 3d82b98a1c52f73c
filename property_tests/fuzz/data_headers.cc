// Data headers: messages and immediate data, handed to a live engine as if its device had them.
#include "property_tests/fuzz/victim.h"
#include "tests/support/device_decorator.h"
#include "transport/core/frames.h"

namespace fenceline::internal {
namespace {

class ArrivalFeeder final : public DeviceDecorator {
 public:
  using DeviceDecorator::DeviceDecorator;

  // The first byte says what the piece is. With `header`, which is a current one, the fuzzer gets
  // past the identity checks.
  void Feed(std::string_view piece, const DataHeader& header) {
    if (piece.empty()) return;
    const auto mode = static_cast<unsigned char>(piece.front());
    message_.assign((mode & 1) != 0 ? DataHeader::kBytes : 0, std::byte{0});
    if (!message_.empty()) header.StoreAt(message_.data());
    const Bytes rest(piece.substr(1));
    message_.insert(message_.end(), rest.begin(), rest.end());
    next_ = {.kind = DeviceEvent::Kind::kReceived, .message = message_};
    if ((mode & 2) == 0 || inboxes_.empty()) return;
    // A write into the first inbox, with any immediate data.
    std::copy_n(message_.begin(), std::min(message_.size(), inboxes_.size() - 16),
                inboxes_.begin() + 16);
    next_ = {
        .kind = DeviceEvent::Kind::kWritten,
        .immediate = static_cast<uint32_t>((mode >> 2 & 7) | (mode >> 5) << kImmediateTagBits)};
  }

  std::span<const DeviceEvent> Poll(TimePoint now, bool sweep) override {
    const std::span<const DeviceEvent> real = DeviceDecorator::Poll(now, sweep);
    events_.assign(real.begin(), real.end());
    if (next_) events_.insert(events_.begin(), *std::exchange(next_, std::nullopt));
    return events_;
  }

  GrantId Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights) override {
    inboxes_ = bytes;
    return DeviceDecorator::Grant(link, region, bytes, rights);
  }
  void Revoke(GrantId grant, Quiet quiet) override {
    inboxes_ = {};
    DeviceDecorator::Revoke(grant, quiet);
  }

 private:
  std::span<std::byte> inboxes_;
  std::vector<std::byte> message_;
  std::optional<DeviceEvent> next_;
  std::vector<DeviceEvent> events_;
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  std::string_view input(data, size);
  if (input.empty()) return 0;
  ArrivalFeeder* feeder = nullptr;
  Victim victim(input.front() % 2 == 0, [&](Parts& parts, const Decorators&) {
    auto owned = std::make_unique<ArrivalFeeder>(std::move(parts.device));
    feeder = owned.get();
    parts.device = std::move(owned);
  });
  const DataHeader header{.incarnation = victim.incarnation(),
                          .epoch = Epoch{1},
                          .lane = {.index = 0, .generation = Generation{1}}};
  for (input.remove_prefix(1); !input.empty(); victim.Step()) {
    feeder->Feed(NextPiece(input), header);
  }
  return 0;
}

}  // namespace fenceline::internal
