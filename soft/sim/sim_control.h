#pragma once

#include <fenceline/engine.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "soft/sim/world.h"
#include "transport/core/control_plane.h"

namespace fenceline::internal {

// The simulator's control plane. It behaves as TCP does: a partition delays frames, and a crash
// resets its connections. An address is any "host:port"; the host is only a name.
class SimControl final : public ControlPlane {
 public:
  SimControl(std::shared_ptr<World> world, Process& process, std::string name,
             const EngineOptions& options, Duration latency);
  ~SimControl() override;

  std::optional<Result<std::string>> Listen(std::string_view address) override;
  Status CheckAddress(std::string_view address) const override;
  ChannelId Dial(std::string_view address) override;
  void Send(ChannelId channel, std::string_view frame) override;
  void KeepAlive(ChannelId channel, Duration interval) override;
  void Close(ChannelId channel) override;
  void Poll(TimePoint now, Sink& sink) override;
  Duration Arm(TimePoint now, Waits& descriptors) override;

  // What the kernel does for a process that dies. The caller holds World::Enter().
  void CloseAll();

 private:
  using News = ControlNews;

  struct Watchdog {
    Duration interval{};
    TimePoint due = kNever;
    TimePoint looks_at = kNever;
  };

  void Connect(ChannelId channel, const std::string& address);
  void Wind(ChannelId channel, Duration interval);
  void Schedule(ChannelId channel, Watchdog& watchdog);
  void OnWatchdog(ChannelId channel, TimePoint when);
  News& NewsOf(News::Kind kind, ChannelId channel, std::string_view text = {});
  // These give the news back to the world's pool once it is read or lost.
  void Tell(Process& other, News& news);
  void Receive(Process& from, News& news);
  void Deliver(Sink& sink);
  void CloseLocked(ChannelId channel);

  const std::shared_ptr<World> world_;
  Process& process_;
  const std::string name_;
  const std::string secret_;
  const Duration first_interval_;
  const Duration latency_;
  // Both ends know a channel by one number, but for its lowest bit.
  std::map<ChannelId, Process*> channels_;
  std::map<ChannelId, Watchdog> watchdogs_;
  std::vector<News*> inbox_;
  std::vector<News*> reading_;
};

}  // namespace fenceline::internal
