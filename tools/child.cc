#include "tools/child.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>

#include "transport/base/errors.h"

namespace fenceline::tools {

Child::Child(const std::vector<std::string>& arguments, std::string_view input) {
  // By its own name where that still exists, so that `ps` and `pkill` know it.
  std::error_code error;
  std::string program = std::filesystem::read_symlink("/proc/self/exe", error);
  if (error || access(program.c_str(), X_OK) != 0) program = "/proc/self/exe";
  std::vector<const char*> argv{program.c_str()};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  argv.push_back(nullptr);

  const internal::Descriptor in(memfd_create("input", MFD_CLOEXEC));
  std::array<int, 2> out{-1, -1};
  const bool ready = in && pwrite(in.get(), input.data(), input.size(), 0) >= 0 &&
                     pipe2(out.data(), O_CLOEXEC) == 0;
  output_ = internal::Descriptor(out[0]);
  const internal::Descriptor childs_end(out[1]);
  const pid_t parent = getpid();
  if (ready) process_ = fork();
  if (process_ < 0) throw Error(internal::SystemFailure("cannot start the serving process", errno));
  if (process_ > 0) return;

  // Ctrl-C is for the parent, which stops this one when it has finished.
  setpgid(0, 0);
  std::signal(SIGTTOU, SIG_IGN);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() == parent && dup2(in.get(), STDIN_FILENO) >= 0 &&
      dup2(childs_end.get(), STDOUT_FILENO) >= 0) {
    execv(argv[0], const_cast<char* const*>(argv.data()));
  }
  _exit(127);
}

Child::~Child() {
  kill(process_, SIGTERM);
  kill(process_, SIGCONT);  // Someone may have stopped it, to see what happens.
  while (waitpid(process_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

std::string Child::ReadLine() {
  std::string line;
  for (char letter = 0; letter != '\n';) {
    const ssize_t count = read(output_.get(), &letter, 1);
    if (count == 0 || (count < 0 && errno != EINTR)) return {};
    if (count == 1 && letter != '\n') line += letter;
  }
  return line;
}

}  // namespace fenceline::tools
