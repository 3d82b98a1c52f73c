// What `fenceline exec` tells the virtual NIC, through the environment.
#pragma once

#include <map>
#include <string>

#include "fault/plan.h"
#include "soft/nic/setup/bugs.h"
#include "soft/nic/setup/profile.h"

namespace fenceline::nic {

// It names the file in which `exec --strict` collects the bugs, one on each line. A line starts
// with the device and inode of the standard error that it was also said on, or with zeroes.
inline constexpr const char* kBugsVariable = "FENCELINE_NIC_BUGS";
inline constexpr int kExitBugFound = 66;

// As typed.
struct Choices {
  static Choices FromEnvironment();
  std::map<std::string, std::string> ToEnvironment() const;

  std::string nic = "roce";
  std::string nics = "1";
  std::string fabric = "default";
  std::string faults;
  std::string ignore;
  bool no_ptrace = false;
};

struct Settings {
  static Result<Settings> Parse(const Choices& choices);

  Profile profile;
  int nics = 1;
  std::string fabric;
  internal::Plan plan;
  unsigned ignored_bugs = 0;  // A bit for each.
  bool uses_ptrace = true;
};

}  // namespace fenceline::nic
