// What `fenceline exec` tells the virtual NIC, through the environment.
#pragma once

#include <map>
#include <string>

#include "fault/plan.h"
#include "soft/nic/setup/profile.h"

namespace fenceline::nic {

// As typed.
struct Choices {
  static Choices FromEnvironment();
  std::map<std::string, std::string> ToEnvironment() const;

  std::string nic = "roce";
  std::string nics = "1";
  std::string fabric = "default";
  std::string faults;
  bool no_ptrace = false;
};

struct Settings {
  static Result<Settings> Parse(const Choices& choices);

  Profile profile;
  int nics = 1;
  std::string fabric;
  internal::Plan plan;
  bool uses_ptrace = true;
};

}  // namespace fenceline::nic
