#include "tools/trial.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <set>

#include "tools/command.h"
#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

constexpr size_t kKeptBytes = 16 << 10;
constexpr size_t kKeptLines = 20;
constexpr int kLookMilliseconds = 2;
constexpr int kSignalled = 128;

std::set<pid_t> OurChildren() {
  const Result<std::string> list = internal::ReadFile("/proc/thread-self/children", 16 << 20);
  std::set<pid_t> children;
  for (const std::string_view word :
       internal::Split(list.ok() ? std::string_view(*list) : "", ' ')) {
    const Result<uint64_t> number = internal::ParseCount(word);
    if (number.ok()) children.insert(static_cast<pid_t>(*number));
  }
  return children;
}

// Those that have left the group become our children as their parents die.
void KillAllBut(const std::set<pid_t>& spared) {
  for (bool has_killed = true; std::exchange(has_killed, false);) {
    for (const pid_t child : OurChildren()) {
      if (spared.contains(child) || kill(child, SIGKILL) != 0) continue;
      waitpid(child, nullptr, 0);
      has_killed = true;
    }
  }
}

[[noreturn]] void BeChild(const std::function<int()>& body, int output, pid_t parent) {
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int each : {SIGINT, SIGTERM}) signal(each, SIG_DFL);
  int status = 126;
  const internal::Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  if (getppid() == parent && dup2(nothing.get(), STDIN_FILENO) >= 0 &&
      dup2(output, STDOUT_FILENO) >= 0 && dup2(output, STDERR_FILENO) >= 0) {
    try {
      status = body();
    } catch (const std::exception& error) {
      fmt::print(stderr, "error: {}\n", error.what());
    }
  }
  _exit(status);
}

// Returns whether there was any.
bool TakeOutput(int pipe, std::string& kept, int wait_milliseconds) {
  pollfd wanted{.fd = pipe, .events = POLLIN, .revents = 0};
  std::array<char, 1 << 16> buffer{};
  if (poll(&wanted, 1, wait_milliseconds) <= 0) return false;
  const ssize_t count = read(pipe, buffer.data(), buffer.size());
  if (count <= 0) return false;
  kept.append(buffer.data(), count);
  kept.erase(0, kept.size() - std::min(kept.size(), kKeptBytes));
  return true;
}

std::string LastLines(std::string_view output) {
  const std::vector<std::string_view> lines = internal::Split(internal::Trim(output), '\n');
  std::string last;
  for (const std::string_view line : std::span(lines).last(std::min(lines.size(), kKeptLines))) {
    std::string plain(line.substr(0, line.find_last_not_of('\r') + 1));
    std::ranges::replace(plain, '\t', ' ');
    last += fmt::format("  {}\n", internal::Printable(plain));
  }
  return last;
}

}  // namespace

Trial Trial::Of(const std::function<int()>& body, Duration timeout) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  signal(SIGCHLD, SIG_DFL);  // If it were ignored, there would be no status to wait for.
  const std::set<pid_t> inherited = OurChildren();
  std::array<int, 2> ends{-1, -1};
  const bool has_pipe = pipe2(ends.data(), O_CLOEXEC) == 0;
  const internal::Descriptor output(ends[0]);
  // Ours stays open, so that the pipe never reads as ended.
  const internal::Descriptor childs_end(ends[1]);
  std::fflush(nullptr);
  const auto start = std::chrono::steady_clock::now();
  const pid_t parent = getpid();
  const pid_t child = has_pipe ? fork() : -1;
  if (child < 0) throw Error(internal::SystemFailure("cannot start the command", errno));
  if (child == 0) BeChild(body, childs_end.get(), parent);

  Trial trial;
  std::string kept;
  siginfo_t ended{};
  // It is not reaped yet, so that its group's number cannot pass to another.
  while (waitid(P_PID, child, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 && ended.si_pid == 0) {
    trial.has_hung = std::chrono::steady_clock::now() - start >= timeout;
    if (trial.has_hung || Interrupted()) break;
    TakeOutput(output.get(), kept, kLookMilliseconds);
  }
  trial.time = std::chrono::steady_clock::now() - start;
  trial.status =
      ended.si_status + (ended.si_pid == 0 || ended.si_code == CLD_EXITED ? 0 : kSignalled);
  kill(-child, SIGKILL);
  kill(child, SIGKILL);
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  KillAllBut(inherited);
  TakeOutput(output.get(), kept, 0);
  trial.last_output = LastLines(kept);
  return trial;
}

std::string Trial::Ending() const {
  if (has_hung) return "hangs for " + internal::RoundDuration(time);
  const char* name = status > kSignalled ? sigabbrev_np(status - kSignalled) : nullptr;
  return fmt::format("exits with {}{}", status,
                     name != nullptr ? fmt::format(" (SIG{})", name) : "");
}

}  // namespace fenceline::tools
