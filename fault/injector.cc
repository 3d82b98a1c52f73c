#include "fault/injector.h"

#include <algorithm>

namespace fenceline::internal {

void Injector::Add(const Line& line) {
  std::erase_if(rules_, [](const Rule& rule) { return rule.spent; });
  Rule rule{.line = line,
            .strike = {.fault = FaultOf(line).value()},
            .from = Later(Now(), line.Time("at")),
            .after = line.Get("after"),
            .every = line.Get("every")};
  if (line.Has("rate")) rule.rate = static_cast<double>(line.Get("rate")) / kCertain;
  for (const KeySpec& key : line.kind().keys) {
    if (key.name == "for") rule.strike.duration = line.Time("for");
    if (key.name == "peer") rule.strike.place.peer = line.Get("peer");
    if (key.name == "rail") rule.strike.place.rail = line.Get("rail");
    if (key.name == "status") rule.strike.status = static_cast<WorkError>(line.Get("status") + 1);
    if (key.name == "when") rule.strike.moment = static_cast<Strike::Moment>(line.Get("when"));
    if (key.name == "address") rule.strike.is_ipv4 = line.Get("address") != 0;
  }
  const Fault fault = rule.strike.fault;
  const bool strikes_link =
      (fault >= Fault::kAvRemove && fault <= Fault::kPortDown) || fault == Fault::kDisconnect;
  rule.is_timed = (strikes_link || fault >= Fault::kGidAdd) && !line.Has("after") &&
                  !line.Has("every") && !line.Has("rate");
  if (rule.is_timed) ++timed_rules_;
  rules_.push_back(rule);
}

void Injector::Draw(Fault first, Fault last, LinkPlace link, std::vector<Strike>& strikes) {
  if (rules_.empty()) return;
  if (journal_ != nullptr) journal_->Count(first, last);
  const TimePoint now = Now();
  for (Rule& rule : rules_) {
    const Strike& strike = rule.strike;
    if (rule.spent || strike.fault < first || strike.fault > last || now < rule.from ||
        !strike.place.Includes(link) || ++rule.occasions <= rule.after) {
      continue;
    }
    if (rule.every != 0 && (rule.occasions - rule.after) % rule.every != 0) continue;
    if (rule.rate >= 0 && !random_.Chance(rule.rate)) continue;
    Fire(rule, strikes);
  }
}

void Injector::DrawDue(TimePoint now, const std::function<bool(LinkPlace)>& has_link,
                       std::vector<Strike>& strikes) {
  for (Rule& rule : rules_) {
    if (rule.is_timed && !rule.spent && now >= rule.from &&
        (rule.strike.fault >= Fault::kGidAdd || has_link(rule.strike.place))) {
      Fire(rule, strikes);
    }
  }
}

TimePoint Injector::NextDue(TimePoint now) const {
  TimePoint next = kNever;
  for (const Rule& rule : rules_) {
    if (rule.is_timed && !rule.spent && rule.from > now) next = std::min(next, rule.from);
  }
  return next;
}

void Injector::Fire(Rule& rule, std::vector<Strike>& strikes) {
  rule.spent = rule.every == 0 && rule.rate < 0;
  if (rule.is_timed) --timed_rules_;
  ++counts_[static_cast<size_t>(rule.strike.fault)];
  strikes.push_back(rule.strike);
  if (journal_ != nullptr) journal_->NoteStrike(rule.line);
  if (listener_) listener_(rule.line);
}

void Injector::AddCounters(std::map<std::string, uint64_t>& counters) const {
  uint64_t& total = counters["faults_injected"];
  for (size_t fault = 0; fault < kFaultKinds; ++fault) {
    total += counts_[fault];
    if (counts_[fault] > 0) counters[CounterName(static_cast<Fault>(fault))] += counts_[fault];
  }
}

std::string CounterName(Fault fault) {
  std::string name =
      "fault_" + std::string(FaultKinds(Dialect::kPlan)[static_cast<size_t>(fault)].name);
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace fenceline::internal
