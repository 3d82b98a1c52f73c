#include "tools/strict.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "soft/nic/setup/sysfs.h"
#include "transport/base/descriptor.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

constexpr size_t kMaxBugsBytes = 256 << 20;

// A terminal signals the whole foreground group, but tells only the session's leader of a hang-up.
bool HasReachedChild(const siginfo_t& signal, pid_t child) {
  if (signal.si_code != SI_KERNEL) return signal.si_pid == child;
  return signal.si_signo == SIGINT || signal.si_signo == SIGQUIT ||
         (signal.si_signo == SIGHUP && getsid(0) != getpid());
}

int AwaitChild(pid_t child, const sigset_t& signals) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t got{};
    if (sigwaitinfo(&signals, &got) > 0 && got.si_signo != SIGCHLD &&
        !HasReachedChild(got, child)) {
      kill(child, got.si_signo);
    }
  }
  return status;
}

// Test runners hide their children's output, so what was not said here is said again.
size_t RepeatUnseenBugs(std::string_view records) {
  struct stat own{};
  fstat(STDERR_FILENO, &own);
  const std::string here = fmt::format("{}:{} ", own.st_dev, own.st_ino);
  size_t count = 0;
  for (const std::string_view record : internal::Split(records, '\n')) {
    if (record.empty()) continue;
    ++count;
    if (!record.starts_with(here)) fmt::print(stderr, "{}\n", record.substr(record.find(' ') + 1));
  }
  return count;
}

// Without a dump, which would take the place of the program's.
void DieOf(int number) {
  const rlimit no_dump{};
  setrlimit(RLIMIT_CORE, &no_dump);
  sigset_t one{};
  sigaddset(&one, number);
  signal(number, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &one, nullptr);
  raise(number);
}

}  // namespace

std::optional<int> ForkAndCollectBugs() {
  std::string path = nic::PrivateFolder().value() / "bugs-XXXXXX";
  const internal::Descriptor file(mkostemp(path.data(), O_CLOEXEC));
  if (!file) throw Error(internal::SystemFailure("cannot make " + path, errno));
  // NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread.
  setenv(nic::kBugsVariable, path.c_str(), 1);

  sigset_t signals{};
  sigset_t before{};
  for (const int each : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM}) {
    sigaddset(&signals, each);
  }
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  // If it were ignored, there would be no status to wait for.
  const sighandler_t on_child = signal(SIGCHLD, SIG_DFL);
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) raise(SIGKILL);
    signal(SIGCHLD, on_child);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return std::nullopt;
  }
  const Status started =
      child > 0 ? Status() : internal::SystemFailure("cannot start the program", errno);
  const int status = child > 0 ? AwaitChild(child, signals) : 0;
  const Result<std::string> records = internal::ReadFile(path, kMaxBugsBytes);
  unlink(path.c_str());
  if (!started.ok()) throw Error(started);
  const size_t bugs = RepeatUnseenBugs(records.value());
  if (bugs > 0) {
    fmt::print(stderr, "error: --strict fails the run, as the virtual NIC found {} {}\n", bugs,
               bugs == 1 ? "bug" : "bugs");
  }
  if (WIFSIGNALED(status)) DieOf(WTERMSIG(status));
  if (WIFSIGNALED(status)) return 128 + WTERMSIG(status);
  return WEXITSTATUS(status) == 0 && bugs > 0 ? nic::kExitBugFound : WEXITSTATUS(status);
}

}  // namespace fenceline::tools
