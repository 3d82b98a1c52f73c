#include "tools/seed_workers.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "transport/base/errors.h"
#include "transport/base/text.h"
#include "transport/base/wire.h"

namespace fenceline::tools {
namespace {

constexpr uint64_t kMaxJobs = 1024;

std::string Encode(const SeedBlock& block) {
  std::string bytes;
  internal::Writer writer(bytes);
  writer(block.hashes.size(), block.counters.size());
  for (const uint64_t hash : block.hashes) writer(hash);
  for (const auto& [name, count] : block.counters) writer(std::string_view(name), count);
  return internal::Encode(std::string_view(bytes));
}

SeedBlock Decode(std::string_view bytes) {
  internal::Reader reader(bytes);
  size_t hashes = 0;
  size_t counters = 0;
  reader(hashes, counters);
  SeedBlock block{.hashes = std::vector<uint64_t>(hashes), .counters = {}};
  for (uint64_t& hash : block.hashes) reader(hash);
  for (; counters > 0; --counters) {
    std::string_view name;
    reader(name);
    reader(block.counters[std::string(name)]);
  }
  return block;
}

// It ends in silence at the first trouble, which the parent then meets for itself.
[[noreturn]] void Work(int output, uint64_t first, uint64_t step, uint64_t blocks,
                       const SeedWorkers::RunBlock& run) try {
  const rlimit no_dump{};
  setrlimit(RLIMIT_CORE, &no_dump);
  dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);
  for (const int each : {SIGINT, SIGTERM}) signal(each, SIG_DFL);
  FILE* results = fdopen(output, "w");
  for (uint64_t number = first; results != nullptr && number < blocks; number += step) {
    const SeedBlock block = run(number);
    const std::string bytes = Encode(block);
    if (block.has_failed || std::fwrite(bytes.data(), bytes.size(), 1, results) != 1 ||
        std::fflush(results) != 0) {
      break;
    }
  }
  _exit(0);
} catch (...) {
  _exit(1);
}

}  // namespace

SeedWorkers::SeedWorkers(size_t jobs, uint64_t blocks, const RunBlock& run) {
  jobs = std::min<uint64_t>(jobs, blocks);
  const pid_t parent = getpid();
  for (size_t job = 0; jobs > 1 && job < jobs; ++job) {
    std::array<int, 2> ends{-1, -1};
    const pid_t process = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
    if (process < 0) {
      throw Error(
          internal::SystemFailure(fmt::format("--jobs: cannot start job {}", job + 1), errno));
    }
    if (process == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (getppid() != parent) _exit(1);
      Work(ends[1], job, jobs, blocks, run);
    }
    close(ends[1]);
    workers_.push_back({.process = process, .results = {fdopen(ends[0], "r"), std::fclose}});
  }
}

SeedWorkers::~SeedWorkers() {
  for (const Worker& worker : workers_) kill(worker.process, SIGKILL);
  for (const Worker& worker : workers_) waitpid(worker.process, nullptr, 0);
}

std::optional<SeedBlock> SeedWorkers::Take(uint64_t number) {
  if (workers_.empty()) return std::nullopt;
  auto& results = workers_[number % workers_.size()].results;
  uint32_t size = 0;
  if (results != nullptr && std::fread(&size, sizeof size, 1, results.get()) == 1) {
    std::string bytes(size, '\0');
    if (std::fread(bytes.data(), size, 1, results.get()) == 1) return Decode(bytes);
  }
  results.reset();
  return std::nullopt;
}

size_t ParseJobs(const std::string& typed) {
  cpu_set_t allowed{};
  if (internal::Lowercase(internal::Trim(typed)) == "all") {
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMaxJobs;
  }
  const Result<uint64_t> jobs = internal::ParseCount(typed);
  if (jobs.ok() && *jobs >= 1 && *jobs <= kMaxJobs) return *jobs;
  UsageError(fmt::format("--jobs: '{}' is not a number of jobs; give 1 to {}, or all",
                         internal::Printable(typed, 64), kMaxJobs));
}

}  // namespace fenceline::tools
