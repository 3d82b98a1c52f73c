#include "fault/decorate.h"

#include "fault/faulty_control.h"
#include "fault/faulty_device.h"

namespace fenceline::internal {

Decorators Decorate(Parts& parts, const Plan& plan, Checker::Report report) {
  const auto clock = [host = parts.host.get()] { return host->Now(); };
  const auto injector = std::make_shared<Injector>(plan.seed, clock);
  for (const Line& rule : plan.rules) injector->Add(rule);
  const auto violations = std::make_shared<uint64_t>(0);
  const auto count = [violations, report = std::move(report)](const std::string& text) {
    ++*violations;
    report(text);
  };
  // The decorator relies on the contract too, so a real device gets a checker of its own.
  if (!parts.host->has_virtual_time()) {
    injector->KeepJournal(Layer::kEngine);
    parts.device = std::make_unique<Checker>(std::move(parts.device), count);
  }
  auto checker =
      std::make_unique<Checker>(MakeFaultyDevice(std::move(parts.device), injector), count, clock);
  Decorators decorators{.injector = injector, .checker = checker.get()};
  parts.device = std::move(checker);
  parts.control = MakeFaultyControl(std::move(parts.control), injector);
  parts.add_counters = [injector, violations](std::map<std::string, uint64_t>& counters) {
    injector->AddCounters(counters);
    counters["contract_violations"] = *violations;
  };
  return decorators;
}

}  // namespace fenceline::internal
