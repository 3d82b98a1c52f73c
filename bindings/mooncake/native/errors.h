// Below module.cc a failure is an Error, with its cause and remedy. module.cc writes that to
// standard error, and returns the number that Mooncake's callers expect.
#pragma once

#include <fenceline/status.h>

#include <array>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <string>

namespace fenceline::mooncake {

// A failure for which Mooncake has a number other than -1.
class NumberedError : public Error {
 public:
  enum Number : int { kNotRegistered = -3, kOverlaps = -7 };

  NumberedError(Number number, const std::string& message)
      : Error({Code::kInvalidArgument, message}), number_(number) {}
  int number() const { return number_; }

 private:
  Number number_;
};

[[noreturn]] inline void Refuse(const std::string& message) {
  throw Error({Code::kInvalidArgument, message});
}

inline std::string Hex(uint64_t number) {
  std::array<char, 16> digits{};
  char* const end = std::to_chars(digits.begin(), digits.end(), number, 16).ptr;
  return std::string("0x").append(digits.begin(), end);
}

inline std::string BytesAt(uint64_t bytes, uint64_t address) {
  return std::to_string(bytes) + " bytes at " + Hex(address);
}

// In one write, so that the lines of several threads do not mix.
inline void Log(const std::string& level, const std::string& text) {
  const std::string line = "fenceline " + level + ": " + text + "\n";
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace fenceline::mooncake
