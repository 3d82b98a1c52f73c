// Runs scenarios ahead in other processes, for `chaos --jobs`.
//
// The seeds come in blocks, which the workers take in turn, and the caller reads in order. So it
// sees what one process would have seen. It runs a block itself if that was not clean.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tools/command.h"

namespace fenceline::tools {

struct SeedBlock {
  static constexpr uint64_t kSeeds = 32;

  std::vector<uint64_t> hashes;  // Of each scenario's trace.
  Counts counters;
  bool has_failed = false;  // In its last scenario.
};

class SeedWorkers {
 public:
  using RunBlock = std::function<SeedBlock(uint64_t number)>;

  // With one job it starts nothing.
  SeedWorkers(size_t jobs, uint64_t blocks, const RunBlock& run);
  SeedWorkers(const SeedWorkers&) = delete;
  SeedWorkers& operator=(const SeedWorkers&) = delete;
  ~SeedWorkers();

  // Ask for each in order. Nothing if it has failed, or its worker has ended.
  std::optional<SeedBlock> Take(uint64_t number);

 private:
  struct Worker {
    pid_t process = -1;
    std::unique_ptr<FILE, int (*)(FILE*)> results{nullptr, std::fclose};
  };

  std::vector<Worker> workers_;
};

// The value of --jobs.
size_t ParseJobs(const std::string& typed);

}  // namespace fenceline::tools
