// Running the fenceline command.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <nlohmann/json.hpp>

#include "tests/support/process.h"
#include "tests/support/rig.h"

namespace fenceline::test {

using Json = nlohmann::json;
using Words = std::vector<std::string>;

inline Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Words Command(Words words) {
  words.insert(words.begin(), "tools/fenceline");
  return words;
}

inline Process::Ended Fenceline(const Words& words, const Words& environment = {}) {
  return Process(Command(words), environment).Wait();
}

inline std::string Succeeded(const Process::Ended& run) {
  EXPECT_EQ(run.status, 0) << run.out << run.err;
  return run.out + run.err;
}

inline std::string FreePort() {
  const internal::Descriptor probe(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  EXPECT_EQ(bind(probe.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
  getsockname(probe.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return std::to_string(ntohs(address.sin_port));
}

inline std::string ListeningAddress(const Process& server) {
  const std::string line = server.FirstLine(true);
  const size_t start = line.find("127.0.0.1");
  return line.substr(start, line.find(' ', start) - start);
}

}  // namespace fenceline::test
