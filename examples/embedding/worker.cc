#include "examples/embedding/worker.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <system_error>
#include <utility>

namespace embedding {

const std::atomic<bool>& Interrupted() {
  static std::atomic<bool> interrupted = false;
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { interrupted = true; });
  return interrupted;
}

Worker::Worker(bool as_thread, std::atomic<bool>& failed, const Body& body) {
  const auto run = [body, &failed](const std::atomic<bool>& stop) {
    try {
      body(stop);
    } catch (const std::exception& error) {
      if (!failed.exchange(true)) std::fprintf(stderr, "error: %s\n", error.what());
    }
  };
  if (as_thread) {
    thread_ = std::thread(run, std::cref(stop_thread_));
    return;
  }
  // Safe because the parent has no threads and no engine. An engine does not survive a fork.
  const std::atomic<bool>& interrupted = Interrupted();
  process_ = fork();
  if (process_ < 0) throw std::system_error(errno, std::generic_category(), "cannot fork");
  if (process_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  run(interrupted);
  _exit(0);
}

void Worker::Stop() { End(SIGTERM); }
void Worker::Kill() { End(SIGKILL); }

void Worker::End(int signal) {
  stop_thread_ = true;
  if (thread_.joinable()) thread_.join();
  if (process_ <= 0) return;
  kill(process_, signal);
  waitpid(std::exchange(process_, -1), nullptr, 0);
}

}  // namespace embedding
