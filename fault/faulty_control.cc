#include "fault/faulty_control.h"

#include <algorithm>
#include <map>

#include "fault/control_decorator.h"

namespace fenceline::internal {
namespace {

class FaultyControl final : public ControlDecorator {
 public:
  FaultyControl(std::unique_ptr<ControlPlane> inner, std::shared_ptr<Injector> injector)
      : ControlDecorator(std::move(inner)), injector_(std::move(injector)) {}

  void Send(ChannelId channel, std::string_view frame) override {
    strikes_.clear();
    injector_->Draw(Fault::kControlDrop, Fault::kControlReorder, {}, strikes_);
    bool send_now = true;
    for (const Strike& strike : strikes_) {
      send_now = send_now && strike.fault == Fault::kControlDuplicate;
    }
    if (send_now) ControlDecorator::Send(channel, frame);
    if (send_now && !held_.empty()) {
      Release([&](const Held& held) { return held.waits_for_next && held.channel == channel; });
    }
    for (const Strike& strike : strikes_) {
      if (strike.fault == Fault::kControlDrop) continue;
      held_.push_back({.channel = channel,
                       .dialled = dialled_.contains(channel) && dialled_[channel],
                       .frame = std::string(frame),
                       .due = Later(injector_->Now(), strike.duration),
                       .waits_for_next = strike.fault == Fault::kControlReorder});
    }
  }

  void Close(ChannelId channel) override {
    dialled_.erase(channel);
    ControlDecorator::Close(channel);
  }

  void Poll(TimePoint now, ControlPlane::Sink& sink) override {
    if (!held_.empty()) Release([&](const Held& held) { return held.due <= now; });
    ControlDecorator::Poll(now, sink);
  }

  Duration Arm(TimePoint now, Waits& descriptors) override {
    Duration sleep = ControlDecorator::Arm(now, descriptors);
    for (const Held& held : held_) sleep = std::min(sleep, Until(now, held.due));
    return sleep;
  }

 private:
  struct Held {
    ChannelId channel{};
    bool dialled = false;
    std::string frame;
    TimePoint due;
    bool waits_for_next = false;
  };

  void OnDialled(ChannelId channel, const Ends& ends) override {
    dialled_[channel] = true;
    ControlDecorator::OnDialled(channel, ends);
  }

  void OnAccepted(ChannelId channel, const Ends& ends) override {
    dialled_[channel] = false;
    ControlDecorator::OnAccepted(channel, ends);
  }

  void OnClosed(ChannelId channel, const Status& reason) override {
    dialled_.erase(channel);
    ControlDecorator::OnClosed(channel, reason);
  }

  template <typename IsDue>
  [[gnu::noinline]] void Release(const IsDue& is_due) {
    std::erase_if(held_, [&](const Held& held) {
      if (!is_due(held)) return false;
      const auto later =
          std::find_if(dialled_.lower_bound(held.channel), dialled_.end(),
                       [&](const auto& entry) { return entry.second == held.dialled; });
      if (later != dialled_.end()) ControlDecorator::Send(later->first, held.frame);
      return true;
    });
  }

  const std::shared_ptr<Injector> injector_;

  std::map<ChannelId, bool> dialled_;  // The open channels.
  std::vector<Held> held_;
  std::vector<Strike> strikes_;
};

}  // namespace

std::unique_ptr<ControlPlane> MakeFaultyControl(std::unique_ptr<ControlPlane> inner,
                                                std::shared_ptr<Injector> injector) {
  return std::make_unique<FaultyControl>(std::move(inner), std::move(injector));
}

}  // namespace fenceline::internal
