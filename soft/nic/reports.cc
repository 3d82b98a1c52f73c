#include "soft/nic/reports.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cctype>
#include <cstdlib>

#include "soft/nic/kept_variable.h"
#include "soft/nic/machine.h"
#include "transport/base/errors.h"

namespace fenceline::nic {
namespace {

// NOLINTNEXTLINE(*-non-const-global-variables)
std::atomic<unsigned> ignored_by_program = 0;

// A number starts with a digit, and may be hexadecimal.
size_t HashWithoutNumbers(std::string_view line) {
  size_t hash = 0;
  bool in_number = false;
  for (const unsigned char letter : line) {
    in_number = (in_number ? std::isalnum(letter) : std::isdigit(letter)) != 0;
    if (!in_number) hash = hash * 131 + letter;
  }
  return hash;
}

// It takes no lock, which a fork could leave held.
bool IsFirstMention(std::string_view line) {
  static std::array<std::atomic<size_t>, 512> mentioned;
  const size_t hash = HashWithoutNumbers(line) << 1 | 1;
  for (std::atomic<size_t>& entry : mentioned) {
    size_t found = 0;
    if (entry.compare_exchange_strong(found, hash)) return true;
    if (found == hash) return false;
  }
  return false;
}

const KeptVariable kBugsFile(kBugsVariable);

void TellStrictParent(std::string_view line) {
  if (kBugsFile.get() == nullptr) return;
  const Uncancellable whole;
  struct stat shown{};
  if (!IsSilent()) fstat(STDERR_FILENO, &shown);
  const StackText record("{}:{} fenceline nic [{}]: {:.640}\n", shown.st_dev, shown.st_ino,
                         getpid(), line);
  const Descriptor file(open(kBugsFile.get(), O_WRONLY | O_APPEND | O_CLOEXEC));
  // Without the file, the parent has ended.
  if ((file && write(file.get(), record.c_str(), record.view().size()) > 0) || errno == ENOENT)
    return;
  Say(internal::SystemFailure("this process ends, as it cannot tell `exec --strict`", errno)
          .message());
  _exit(kExitBugFound);
}

}  // namespace

bool LooksFor(Bug bug) {
  const unsigned by_user = ProcessSettings().ok() ? ProcessSettings()->ignored_bugs : 0;
  return bug != Bug::kNone && ((by_user | ignored_by_program) & BitOf(bug)) == 0;
}

void ReportLine(Bug bug, std::string_view line) {
  if (!LooksFor(bug)) return Explains() ? Say(line) : void();
  const int error = errno;
  const StackText report("bug ({}): {}", NameOf(bug), line);
  const bool is_first = IsFirstMention(report.view());
  if (is_first || Explains()) Say(report.view());
  if (is_first) TellStrictParent(report.view());
  errno = error;
}

// For a program that does one of these on purpose. It finds this by dlsym(), and only here.
// NOLINTNEXTLINE(misc-use-internal-linkage): exported.
extern "C" int fenceline_nic_ignore(const char* kinds) {
  const Result<unsigned> bits = ParseBugs(kinds);
  if (bits.ok()) ignored_by_program |= *bits;
  if (!bits.ok()) Say("fenceline_nic_ignore: " + bits.status().message());
  return bits.ok() ? 0 : EINVAL;
}

}  // namespace fenceline::nic
