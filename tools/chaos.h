// `fenceline chaos` and `fenceline replay`.
#pragma once

#include <string>

namespace fenceline::tools {

// As typed.
struct ChaosFlags {
  std::string transport;
  std::string profile;
  std::string seeds;
  std::string seconds;
  std::string first_seed = "1";
  std::string jobs = "1";
  std::string save;
  bool json = false;
};

struct ReplayFlags {
  std::string file;
  std::string trace;
  bool json = false;
};

int RunChaos(const ChaosFlags& flags);
int RunReplay(const ReplayFlags& flags);

}  // namespace fenceline::tools
