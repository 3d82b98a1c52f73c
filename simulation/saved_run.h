// One run of a user's test, as text: what a search saves, and FENCELINE_REPLAY takes.
// docs/formats.md describes it.
#pragma once

#include <fenceline/sim.h>

#include <filesystem>
#include <string>
#include <vector>

#include "fault/plan.h"
#include "soft/sim/profile.h"
#include "transport/base/descriptor.h"

namespace fenceline::internal {

inline constexpr const char* kReplayVariable = "FENCELINE_REPLAY";

struct SavedRun {
  static Result<SavedRun> Parse(std::string_view text);
  // From a file or from the text itself.
  static Result<SavedRun> Load(const std::string& text_or_path);
  std::string ToString() const;

  std::string test;  // Empty for any.
  uint64_t seed = 1;
  SimProfile profile;
  std::vector<Line> rules;
};

// A name that a line and a file can have.
std::string NameOfSearch(const sim::SearchOptions& options);

// The files of one search.
class FailureFolder {
 public:
  explicit FailureFolder(std::string test);
  FailureFolder(const FailureFolder&) = delete;
  FailureFolder& operator=(const FailureFolder&) = delete;
  ~FailureFolder();

  // If the test aborts or hangs in this run, that is left in a file.
  void NoteRunning(const SavedRun& run);
  // Returns the path, or nothing after a warning. It replaces no file that has other contents.
  std::string Save(uint64_t seed, std::string_view extension, std::string_view contents);

 private:
  const std::string test_;
  std::filesystem::path folder_;
  std::filesystem::path unfinished_path_;
  Descriptor unfinished_;
  size_t unfinished_bytes_ = 0;
  bool has_made_folder_ = false;
};

}  // namespace fenceline::internal
