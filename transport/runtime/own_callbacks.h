#pragma once

#include <functional>

#include "transport/runtime/loop.h"

namespace fenceline::internal {

// The engine's own callbacks: on_log, on_event, and those of After().
class Loop::OwnCallbacks final : public Driver {
 public:
  OwnCallbacks(Loop& loop, const EngineOptions& options)
      : Driver(loop), on_log_(options.on_log), on_event_(options.on_event) {}

  void After(TimePoint when, Callback<void()> callback);
  // Their callbacks are destroyed from the loop, and not called.
  void DropAlarms();

 private:
  struct Alarm;

  void Deliver(Output& output) override;
  void DeliverReport();

  const std::function<void(LogLevel, std::string_view)> on_log_;
  const std::function<void(const Event&)> on_event_;
  List<Alarm> alarms_;
};

}  // namespace fenceline::internal
