#include "fault/decorate.h"

#include "fault/faulty_control.h"
#include "fault/faulty_device.h"

namespace fenceline::internal {

Decorators Decorate(Parts& parts, const Plan& plan, Checker::Report report) {
  const auto injector = std::make_shared<Injector>(plan.seed);
  for (const Line& rule : plan.rules) injector->Add(rule, parts.host->Now());
  const auto violations = std::make_shared<uint64_t>(0);
  auto checker =
      std::make_unique<Checker>(MakeFaultyDevice(std::move(parts.device), injector),
                                [violations, report = std::move(report)](const std::string& text) {
                                  ++*violations;
                                  report(text);
                                });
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
