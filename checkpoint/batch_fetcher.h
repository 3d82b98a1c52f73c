// Fetches the files of one batch, with several calls under way. Failures are thrown.
#pragma once

#include <deque>

#include "checkpoint/caller.h"
#include "checkpoint/part.h"

namespace fenceline::internal::checkpoint {

class BatchFetcher {
 public:
  struct File {
    const Entry* entry = nullptr;
    uint64_t start = 0;  // In the batch.
    uint64_t held = 0;
    uint64_t fetched = 0;
  };
  // With no `store` it only compares.
  struct Target {
    std::function<std::vector<bool>(std::span<const Part::Block>)> reuse;
    std::function<void(const File&, uint64_t offset, Bytes)> store;
  };

  BatchFetcher(Task& task, Caller& caller, std::vector<File>& files, Target target)
      : task_(task), caller_(caller), files_(files), target_(std::move(target)) {}

  void Run();

 private:
  struct Request {
    Call call{};
    size_t most_bytes = 0;
    size_t bytes = 0;
    std::vector<Part::Block> blocks = {};
    std::string body = {};
  };

  void Add(Request& request, const Part::Block& block);
  void Launch(Request& request);
  void FinishOldest();
  void Compare(Request& request, std::string_view answer);
  // Returns false if it is damaged.
  bool Store(const Request& request, std::string_view answer) const;
  void Count(const Request& request);

  Task& task_;
  Caller& caller_;
  std::vector<File>& files_;
  const Target target_;
  Request to_compare_{Call::kDigests, kMaxComparedBytes};
  Request to_read_{Call::kRead, kBlockBytes};
  std::deque<std::pair<Request, Caller::Asked>> in_flight_;
};

}  // namespace fenceline::internal::checkpoint
