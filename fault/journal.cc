#include "fault/journal.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdlib>

#include "transport/base/descriptor.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

constexpr size_t kMostStrikes = 100;
constexpr std::string_view kStrikeMark = "strike ";

}  // namespace

std::unique_ptr<Journal> Journal::FromEnvironment(Layer layer) {
  const char* path = secure_getenv(kJournalVariable);
  return path != nullptr && *path != '\0' ? std::make_unique<Journal>(path, layer) : nullptr;
}

// As it goes, because a process may end in any way.
void Journal::Count(Fault first, Fault last) {
  const uint64_t count = ++occasions_[static_cast<size_t>(first)];
  if (count >> std::countr_zero(count) >= 16) return;
  Append(fmt::format("{} {} {} {}\n", static_cast<int>(layer_), static_cast<int>(first),
                     static_cast<int>(last), count));
}

void Journal::NoteStrike(const Line& rule) {
  if (++strikes_ <= kMostStrikes) Append(fmt::format("{}{}\n", kStrikeMark, rule.ToString()));
}

// It keeps no descriptor, which the program might close.
void Journal::Append(const std::string& line) const {
  const int error = errno;
  if (const Descriptor file(open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC)); file) {
    [[maybe_unused]] const ssize_t written = write(file.get(), line.data(), line.size());
  }
  errno = error;
}

JournalSummary JournalSummary::Of(std::string_view journal) {
  JournalSummary summary;
  for (const std::string_view line : Split(journal, '\n')) {
    if (line.starts_with(kStrikeMark))
      summary.strikes.emplace_back(line.substr(kStrikeMark.size()));
    std::vector<uint64_t> numbers;
    for (const std::string_view word : Split(line, ' ')) {
      if (const Result<uint64_t> number = ParseCount(word); number.ok()) numbers.push_back(*number);
    }
    if (numbers.size() != 4 || numbers[0] >= summary.occasions.size()) continue;
    for (uint64_t kind = numbers[1]; kind <= numbers[2] && kind < kNicFaultKinds; ++kind) {
      uint64_t& most = summary.occasions[numbers[0]][kind];
      most = std::max(most, numbers[3]);
    }
  }
  return summary;
}

}  // namespace fenceline::internal
