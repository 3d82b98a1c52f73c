// How the processes under `fenceline exec --search` tell it what a fault could strike, and what one
// has struck. They append lines to a file.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "fault/plan.h"

namespace fenceline::internal {

inline constexpr const char* kJournalVariable = "FENCELINE_FAULT_JOURNAL";

// Where a plan is carried out.
enum class Layer : uint8_t { kNic, kEngine };

class Journal {
 public:
  // Null unless a search is asking.
  static std::unique_ptr<Journal> FromEnvironment(Layer layer);
  Journal(std::string path, Layer layer) : path_(std::move(path)), layer_(layer) {}

  // One occasion for each of these kinds.
  void Count(Fault first, Fault last);
  void NoteStrike(const Line& rule);

 private:
  void Append(const std::string& line) const;

  const std::string path_;
  const Layer layer_;
  std::array<uint64_t, kNicFaultKinds> occasions_{};  // By `first`.
  size_t strikes_ = 0;
};

struct JournalSummary {
  static JournalSummary Of(std::string_view journal);

  // By layer and kind: the most that one NIC or engine had, to within an eighth.
  std::array<std::array<uint64_t, kNicFaultKinds>, 2> occasions{};
  std::vector<std::string> strikes;  // Their rules, in order.
};

}  // namespace fenceline::internal
