#include "hw/verbs/verbs_device.h"

#include "hw/memlock.h"
#include "hw/verbs/card_device.h"
#include "hw/verbs/connection.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

class VerbsDevice final : public CardDevice {
 public:
  explicit VerbsDevice(Parts parts) : CardDevice(std::move(parts)) {}
  ~VerbsDevice() override { CloseEverything(); }

 private:
  void FindEndpoint(const LinkOptions& /*options*/, EndpointCallback done) override {
    WithWorkingCard([this, done = std::move(done)](const Status& status) mutable {
      status.ok() ? Connection::Open(*this, card(), std::move(done)) : done(status);
    });
  }
};

Result<std::unique_ptr<Device>> MakeVerbsDevice(CardDevice::Parts parts) {
  return {std::make_unique<VerbsDevice>(std::move(parts))};
}

}  // namespace

Result<std::unique_ptr<Device>> OpenVerbsDevice(const VerbsSettings& settings) {
  return CardDevice::Open(settings, MakeVerbsDevice);
}

Result<std::vector<TriedPort>> TryVerbsPorts() {
  const VerbsSettings settings = VerbsSettings::Parse({}).value();
  Result<std::vector<SurveyedPort>> ports = SurveyPorts(settings);
  if (!ports.ok()) return ports.status();
  const std::string low = MemlockWarning();
  std::vector<TriedPort> tried;
  for (SurveyedPort& port : *ports) {
    if (const Status status = CardDevice::OpenPort(settings, port, MakeVerbsDevice).status();
        !status.ok())
      port.state = status;
    DeviceInfo info = Describe(port);
    if (info.usable && !low.empty()) info.reason += ", but " + low;
    tried.push_back({.info = std::move(info), .is_efa = port.is_efa});
  }
  return tried;
}

std::vector<DeviceInfo> ListVerbsDevices() {
  const Result<std::vector<TriedPort>> ports = TryVerbsPorts();
  if (!ports.ok()) return {{.name = "verbs", .usable = false, .reason = ports.status().message()}};
  std::vector<DeviceInfo> list{
      {.name = "verbs", .usable = false, .reason = "none of its NICs is usable; see each"}};
  for (const TriedPort& port : *ports) {
    if (port.info.usable && !std::exchange(list.front().usable, true)) {
      list.front().reason = "uses " + port.info.name;
    }
    list.push_back(port.info);
  }
  return list;
}

}  // namespace fenceline::internal
