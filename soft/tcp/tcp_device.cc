#include "soft/tcp/tcp_device.h"

#include <algorithm>
#include <array>
#include <utility>

#include "soft/tcp/tcp_link.h"

namespace fenceline::internal {
namespace {

// A link counts as busy for this long after its last input.
constexpr Duration kBusyTime = std::chrono::milliseconds(1);

// Asking the epoll set and then reading takes two system calls for a message. So while no more
// links are busy than one RPC client has, they are read directly, and the set is asked now and
// then.
class TcpDevice final : public CopyingDevice, private TcpLinks {
 public:
  explicit TcpDevice(Resources resources) : CopyingDevice("tcp", std::move(resources)) {}
  ~TcpDevice() override { CloseEverything(); }

  bool AdoptSocket(Descriptor& socket, std::string_view token) override {
    const auto found = expecting_.find(token);
    if (found == expecting_.end()) return false;
    found->second->Adopt(std::move(socket));
    return true;
  }

 private:
  struct Recent {
    TcpLink* link = nullptr;
    TimePoint busy_until;
  };

  void FindEndpoint(const LinkOptions& /*options*/, EndpointCallback done) override {
    done(
        std::shared_ptr<Endpoint>(std::make_shared<TcpLink>(*this, static_cast<TcpLinks&>(*this))));
  }

  void Reap(TimePoint now, Effort effort) override {
    BeginPoll(now);
    const auto is_direct = [&](const Recent& recent) { return now < recent.busy_until; };
    if (effort != Effort::kQuick || descriptors_are_due() || now < crowded_until_ ||
        waiting_to_send_ > 0 || std::ranges::none_of(recent_, is_direct)) {
      return PollDescriptors();
    }
    for (size_t left = recent_.size(); left > 0 && !has_events(); --left) {
      const Recent& recent = recent_[turn_++ % recent_.size()];
      if (is_direct(recent)) recent.link->Poll();
    }
  }

  Duration ArmBackEnd(TimePoint /*now*/, Waits& descriptors) override {
    descriptors.push_back(Readable(epoll()));
    return Duration::max();
  }

  std::map<std::string, TcpLink*, std::less<>>& expecting() override { return expecting_; }

  void OnInput(TcpLink& link) override {
    auto* place = std::ranges::find(recent_, &link, &Recent::link);
    if (place == recent_.end()) {
      place = std::ranges::min_element(recent_, {}, &Recent::busy_until);
      crowded_until_ = std::max(crowded_until_, place->busy_until);
    }
    *place = {.link = &link, .busy_until = now() + kBusyTime};
  }

  void OnWaitingToSend(bool waits) override { waits ? ++waiting_to_send_ : --waiting_to_send_; }

  void OnShut(TcpLink& link) override {
    for (Recent& recent : recent_) {
      if (recent.link == &link) recent = {};
    }
  }

  std::map<std::string, TcpLink*, std::less<>> expecting_;
  std::array<Recent, 2> recent_;
  size_t turn_ = 0;
  TimePoint crowded_until_;
  size_t waiting_to_send_ = 0;
};

}  // namespace

Result<std::unique_ptr<Device>> OpenTcpDevice() {
  Result<CopyingDevice::Resources> resources = CopyingDevice::Resources::Acquire();
  if (!resources.ok()) return resources.status();
  return {std::make_unique<TcpDevice>(std::move(*resources))};
}

}  // namespace fenceline::internal
