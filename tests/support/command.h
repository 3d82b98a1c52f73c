// Running the fenceline command.
#pragma once

#include <nlohmann/json.hpp>

#include "tests/support/process.h"
#include "tests/support/rig.h"

namespace fenceline::test {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

inline Words Command(Words words) {
  words.insert(words.begin(), "tools/fenceline");
  return words;
}

inline Process::Ended Fenceline(const Words& words, const Words& environment = {}) {
  return Process(Command(words), environment).Wait();
}

inline std::string ListeningAddress(const Process& server) {
  const std::string line = server.FirstLine(true);
  const size_t start = line.find("127.0.0.1");
  return line.substr(start, line.find(' ', start) - start);
}

}  // namespace fenceline::test
