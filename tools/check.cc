#include "tools/check.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

#include "check/check.h"
#include "tools/child.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

using check::Finding;
using check::Role;
using check::Row;
using check::Verdict;

constexpr auto kVerdicts = std::to_array<std::string_view>({"pass", "skip", "fail"});

std::string_view NameOf(Verdict verdict) { return kVerdicts[static_cast<size_t>(verdict)]; }
std::string_view NameOf(Role role) { return role == Role::kListener ? "listener" : "connector"; }

size_t CountChecks(const std::vector<Row>& rows, Verdict verdict) {
  std::map<std::string_view, Verdict> worst;
  for (const Row& row : rows) worst[row.check] = std::max(worst[row.check], row.finding.verdict);
  return std::ranges::count(worst, verdict, [](const auto& entry) { return entry.second; });
}

void PrintAsJson(const internal::DeviceName& device, const std::vector<Row>& rows,
                 bool is_complete) {
  auto list = nlohmann::ordered_json::array();
  for (const auto& [name, rail, target, found] : rows) {
    auto& entry = list.emplace_back();
    entry["name"] = name;
    entry["rail"] = rail;
    if (target) entry["target"] = NameOf(*target);
    entry["result"] = NameOf(found.verdict);
    entry["detail"] = found.detail;
    if (!found.remedy.empty()) entry["remedy"] = found.remedy;
    if (found.bytes_per_s != 0) entry["bytes_per_s"] = found.bytes_per_s;
    if (found.latency_ns != 0) entry["p50_us"] = static_cast<double>(found.latency_ns) / 1e3;
    if (found.error_after_ns != 0) {
      entry["error_after_ms"] = static_cast<double>(found.error_after_ns) / 1e6;
    }
  }
  PrintJsonObject({{"device", device.ToString()},
                   {"complete", is_complete},
                   {"passed", CountChecks(rows, Verdict::kPass)},
                   {"skipped", CountChecks(rows, Verdict::kSkip)},
                   {"failed", CountChecks(rows, Verdict::kFail)},
                   {"checks", list}});
}

// Such as "rail 0, 3 to the listener: ". It leaves out what goes without saying.
std::string PlaceOf(const std::vector<const Row*>& alike, size_t rails) {
  std::map<std::optional<Role>, std::set<size_t>> places;
  for (const Row* row : alike) places[row->target].insert(row->rail);
  if (places.size() == 2 && places[Role::kListener] == places[Role::kConnector]) {
    places = {{std::nullopt, places[Role::kListener]}};
  }
  std::string text;
  for (const auto& [target, indices] : places) {
    std::string place;
    for (const size_t index : indices.size() < rails ? indices : std::set<size_t>()) {
      place += fmt::format("{}{}", place.empty() ? "rail " : ", ", index);
    }
    if (place.empty() && places.size() > 1) place = "every rail";
    if (target) place += fmt::format("{}to the {}", place.empty() ? "" : " ", NameOf(*target));
    text += (text.empty() ? "" : ", and ") + place;
  }
  return text.empty() ? text : text + ": ";
}

void PrintRails(const internal::DeviceName& device) {
  for (size_t rail = 0; rail < device.rails.size(); ++rail) {
    const internal::DeviceName one{.rails = {device.rails[rail]}};
    fmt::print("rail {} is {}\n", rail, internal::Printable(one.ToString()));
  }
}

// Rails and directions with the same finding share a line.
void PrintAsText(const internal::DeviceName& device, const std::vector<Row>& rows) {
  const auto words = [](const Row& row) {
    return std::tie(row.check, row.finding.verdict, row.finding.detail, row.finding.remedy);
  };
  for (const Row& row : rows) {
    std::vector<const Row*> alike;
    for (const Row& other : rows) {
      if (words(other) == words(row)) alike.push_back(&other);
    }
    if (alike.front() != &row) continue;
    const Finding& found = row.finding;
    fmt::print("{}  {:<11}  {}{}\n", NameOf(found.verdict), row.check,
               PlaceOf(alike, device.rails.size()), found.detail);
    if (!found.remedy.empty()) fmt::print("{:19}remedy: {}\n", "", found.remedy);
  }
  std::fflush(stdout);
}

check::Options OptionsOf(const CheckFlags& flags) {
  check::Options options{.role = flags.listen ? Role::kListener : Role::kConnector,
                         .device = ChooseDevice(flags.peer.device),
                         .trust = flags.peer.ToOptions(),
                         .wait = Flag("--deadline", internal::ParseDuration(flags.deadline))};
  if (options.wait <= Duration::zero()) UsageError("--deadline: give a time above 0, such as 5min");
  if (options.device.simulated()) {
    UsageError(
        "the simulator has no hardware to check; try `fenceline exec -- fenceline check "
        "--device verbs`");
  }
  options.on_listening = [&flags](const std::string& address) {
    if (!flags.as_child) return fmt::print(stderr, "listening on {} for the other end\n", address);
    fmt::print("{}\n", address);
    std::fflush(stdout);
  };
  options.on_note = [&flags](const std::string& note) {
    if (!flags.as_child) fmt::print(stderr, "note: {}\n", note);
  };
  options.on_check = [&flags](std::string_view name) {
    if (!flags.as_child) ShowProgress(name);
  };
  options.on_stuck = [](const Status& reason) {
    ShowProgress({});
    fmt::print(stderr, "error: {}\n", reason.message());
    std::_Exit(kExitFailed);
  };
  return options;
}

}  // namespace

int RunCheck(const CheckFlags& flags) {
  check::Options options = OptionsOf(flags);
  std::optional<Child> child;
  options.address = [&] {
    if (flags.listen || flags.connect) return flags.listen ? *flags.listen : *flags.connect;
    options.on_note("both ends are on this machine, so no cable or switch is tested");
    std::vector<std::string> arguments{"check", "--listen=127.0.0.1:0", "--as-child",
                                       "--device=" + options.device.ToString()};
    if (!options.trust.secret.empty()) arguments.emplace_back("--secret-file=/dev/stdin");
    std::string address = child.emplace(arguments, options.trust.secret).ReadLine();
    if (address.empty()) throw Error({Code::kUnavailable, "the other end did not start"});
    return address;
  };
  std::vector<Row> rows;
  // Text comes as it is found, as the next check may hang the machine.
  options.on_rows = [&](const std::vector<Row>& more) {
    if (!flags.as_child && !flags.json) {
      ShowProgress({});
      if (rows.empty()) PrintRails(options.device);
      PrintAsText(options.device, more);
    }
    rows.insert(rows.end(), more.begin(), more.end());
  };
  try {
    check::Run(options);
  } catch (const Error&) {
    if (flags.json && !rows.empty()) PrintAsJson(options.device, rows, false);
    throw;
  }
  // It ends by itself, and removes its files.
  if (child) child->ReadLine();
  if (flags.json) {
    PrintAsJson(options.device, rows, true);
  } else if (!flags.as_child) {
    fmt::print("Checks, each by its worst result: {} passed, {} skipped, {} failed\n",
               CountChecks(rows, Verdict::kPass), CountChecks(rows, Verdict::kSkip),
               CountChecks(rows, Verdict::kFail));
  }
  return CountChecks(rows, Verdict::kFail) > 0 ? kExitFailed : kExitFine;
}

}  // namespace fenceline::tools
