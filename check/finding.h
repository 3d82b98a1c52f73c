#pragma once

#include <cstdint>
#include <string>
#include <utility>

namespace fenceline::check {

// Where the two ends differ, the later one here stands.
enum class Verdict : uint8_t { kPass, kSkip, kFail };

// What a check has found, on one rail and in one direction.
struct Finding {
  Verdict verdict = Verdict::kPass;
  std::string detail = {};
  std::string remedy = {};  // Of a failure.
  // Zero where it was not measured.
  uint64_t bytes_per_s = 0;
  uint64_t latency_ns = 0;
  uint64_t error_after_ns = 0;
};

inline Finding Pass(std::string proof) { return {.detail = std::move(proof)}; }
inline Finding Skip(std::string reason) { return {Verdict::kSkip, std::move(reason)}; }
inline Finding Fail(std::string what, std::string remedy) {
  return {Verdict::kFail, std::move(what), std::move(remedy)};
}

}  // namespace fenceline::check
