#include "tests/support/process.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

namespace fenceline::test {
namespace {

internal::Descriptor Capture() {
  internal::Descriptor file(memfd_create("output", MFD_CLOEXEC));
  fcntl(file.get(), F_SETFL, O_APPEND);
  return file;
}

std::string Captured(const internal::Descriptor& file) {
  return Contents("/proc/self/fd/" + std::to_string(file.get()));
}

std::vector<char*> Pointers(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size());
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  return pointers;
}

}  // namespace

Process::Process(const std::vector<std::string>& argv, const std::vector<std::string>& environment)
    : out_(Capture()), err_(Capture()) {
  std::vector<char*> arguments = Pointers(argv);
  arguments.push_back(nullptr);
  std::vector<char*> variables = Pointers(environment);
  for (char** variable = environ; *variable != nullptr; ++variable) variables.push_back(*variable);
  variables.push_back(nullptr);
  pid_ = fork();
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(out_.get(), STDOUT_FILENO);
  dup2(err_.get(), STDERR_FILENO);
  execvpe(arguments[0], arguments.data(), variables.data());
  _exit(127);
}

Process::~Process() {
  if (pid_ <= 0) return;
  Signal(SIGKILL);
  const Ended ended = Wait();
  EXPECT_EQ(ended.status, 128 + SIGKILL) << "the process had ended by itself:\n" << ended.err;
}

void Process::Signal(int signal) const {
  ASSERT_GT(pid_, 0);
  kill(pid_, signal);
}

std::string Process::out() const { return Captured(out_); }
std::string Process::err() const { return Captured(err_); }

std::string Process::FirstLine(bool of_err) const {
  for (int tries = 0; tries < 30'000; ++tries) {
    const std::string text = of_err ? err() : out();
    if (const size_t end = text.find('\n'); end != std::string::npos) return text.substr(0, end);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  ADD_FAILURE() << "the process printed no line:\n" << err();
  return {};
}

Process::Ended Process::Wait() {
  int status = 0;
  rusage usage{};
  wait4(std::exchange(pid_, -1), &status, 0, &usage);
  return {.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
          .out = out(),
          .err = err(),
          .peak_resident_kib = static_cast<uint64_t>(usage.ru_maxrss)};
}

std::string Contents(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

uint64_t StatusField(pid_t pid, const std::string& name) {
  const std::string status = Contents("/proc/" + std::to_string(pid) + "/status");
  return std::stoull(status.substr(status.find("\n" + name + ":") + name.size() + 2));
}

size_t OpenDescriptors(pid_t pid) {
  return std::ranges::distance(
      std::filesystem::directory_iterator("/proc/" + std::to_string(pid) + "/fd"));
}

std::string TemporaryFile(const std::string& name, const std::string& contents) {
  const std::string path = ::testing::TempDir() + name;
  std::ofstream(path) << contents;
  return path;
}

}  // namespace fenceline::test
