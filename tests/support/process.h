#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "transport/base/descriptor.h"

namespace fenceline::test {

// A real child process. It is killed when this object, or the test, ends.
class Process {
 public:
  struct Ended {
    int status = 0;  // The exit status, or 128 plus the signal.
    std::string out;
    std::string err;
    uint64_t peak_resident_kib = 0;
  };

  // `environment` has NAME=VALUE entries to add.
  explicit Process(const std::vector<std::string>& argv,
                   const std::vector<std::string>& environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  pid_t pid() const { return pid_; }
  void Signal(int signal) const;
  // What it has written so far.
  std::string out() const;
  std::string err() const;
  // Waits for the first line of standard output, or of standard error.
  std::string FirstLine(bool of_err = false) const;
  Ended Wait();

 private:
  pid_t pid_ = -1;
  internal::Descriptor out_;
  internal::Descriptor err_;
};

std::string Contents(const std::string& path);
// A numeric field of /proc/PID/status, such as "VmRSS".
uint64_t StatusField(pid_t pid, const std::string& name);
size_t OpenDescriptors(pid_t pid);
// A new file in the test's own folder.
std::string TemporaryFile(const std::string& name, const std::string& contents);

}  // namespace fenceline::test
