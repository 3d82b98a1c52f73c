#include "soft/nic/setup/settings.h"

#include <cstdlib>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::nic {
namespace {

constexpr size_t kMaxFabricBytes = 64;

void ReadVariable(const char* name, std::string& value) {
  const char* text = secure_getenv(name);
  if (text != nullptr && *text != '\0') value = text;
}

}  // namespace

Choices Choices::FromEnvironment() {
  Choices choices;
  std::string ptrace;
  ReadVariable("FENCELINE_NIC", choices.nic);
  ReadVariable("FENCELINE_NIC_COUNT", choices.nics);
  ReadVariable("FENCELINE_NIC_FABRIC", choices.fabric);
  ReadVariable("FENCELINE_NIC_FAULTS", choices.faults);
  ReadVariable("FENCELINE_NIC_IGNORE", choices.ignore);
  ReadVariable("FENCELINE_NIC_PTRACE", ptrace);
  choices.no_ptrace = ptrace == "0";
  return choices;
}

std::map<std::string, std::string> Choices::ToEnvironment() const {
  return {{"FENCELINE_NIC", nic},           {"FENCELINE_NIC_COUNT", nics},
          {"FENCELINE_NIC_FABRIC", fabric}, {"FENCELINE_NIC_FAULTS", faults},
          {"FENCELINE_NIC_IGNORE", ignore}, {"FENCELINE_NIC_PTRACE", no_ptrace ? "0" : "1"}};
}

Result<Settings> Settings::Parse(const Choices& choices) {
  using internal::Failure;
  const Result<Profile> profile = ParseProfile(choices.nic);
  if (!profile.ok()) return profile.status();
  const Result<uint64_t> nics = internal::ParseCount(internal::Trim(choices.nics));
  if (!nics.ok() || *nics < 1 || *nics > kMaxNics) {
    return Failure(Code::kInvalidArgument, "'{}' is not a number of NICs; give 1 to {}",
                   internal::Printable(choices.nics, 64), kMaxNics);
  }
  if (choices.fabric.empty() || choices.fabric.size() > kMaxFabricBytes) {
    return Failure(Code::kInvalidArgument, "the fabric's name has {} bytes; give it 1 to {}",
                   choices.fabric.size(), kMaxFabricBytes);
  }
  Result<internal::Plan> plan = internal::LoadPlan(choices.faults, internal::Dialect::kNic);
  if (!plan.ok()) return plan.status();
  const Result<unsigned> ignored = ParseBugs(choices.ignore);
  if (!ignored.ok()) return ignored.status();
  return Settings{.profile = *profile,
                  .nics = static_cast<int>(*nics),
                  .fabric = choices.fabric,
                  .plan = std::move(*plan),
                  .ignored_bugs = *ignored,
                  .uses_ptrace = !choices.no_ptrace};
}

}  // namespace fenceline::nic
