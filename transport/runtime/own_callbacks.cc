#include "transport/runtime/own_callbacks.h"

#include <cstdio>

namespace fenceline::internal {

struct Loop::OwnCallbacks::Alarm final : Counted, Output, ListNode<Alarm> {
  Alarm(OwnCallbacks& driver, Callback<void()> callback)
      : Counted(driver.loop().core()),
        Output(&driver, *this),
        timer(core().timers(), [this] { Emit(); }),
        callback(std::move(callback)) {}

  Timer timer;
  Callback<void()> callback;
};

void Loop::OwnCallbacks::After(TimePoint when, Callback<void()> callback) {
  auto& alarm = New<Alarm>(*this, std::move(callback));
  alarm.Ref();
  alarms_.PushBack(alarm);
  alarm.timer.Set(when);
}

void Loop::OwnCallbacks::DropAlarms() {
  for (Alarm& alarm : alarms_) {
    alarm.timer.Cancel();
    alarm.Emit();
  }
}

void Loop::OwnCallbacks::Deliver(Output& output) {
  if (&output == &loop().core().reporter()) return DeliverReport();
  auto& alarm = static_cast<Alarm&>(output);
  alarms_.Remove(alarm);
  alarm.Unref();
  CallUser([&, run = !loop().closed()] {
    run ? alarm.callback.CallAndReset() : void(alarm.callback = {});
  });
}

void Loop::OwnCallbacks::DeliverReport() {
  CallUser([&, report = loop().core().reporter().Next()] {
    if (const Event* event = std::get_if<Event>(&report)) return on_event_(*event);
    try {
      const auto& line = std::get<Reporter::Line>(report);
      on_log_(line.level, line.text);
    } catch (...) {
      // Logging this in the usual way would call the same sink again, without end.
      std::fputs("fenceline error: on_log threw an exception\n", stderr);
    }
  });
}

}  // namespace fenceline::internal
