// What one fetcher has asked for, at the receiver. Every path is walked through a Tree, so no
// request leaves the folder. Failures are thrown, and kStale means that it has changed meanwhile.
#pragma once

#include "checkpoint/catalog.h"
#include "checkpoint/exclusions.h"
#include "checkpoint/protocol.h"

namespace fenceline::internal::checkpoint {

class Served {
 public:
  // Lists it. `paths` is the body of the Open call.
  Served(const Tree& tree, Catalog& catalog, const Hello& hello, std::string_view paths);

  // These three give the answers to their calls, one at a time.
  std::string Describe() const { return Encode(*name_, total_bytes_); }
  std::string Entries(bool from_start);
  // Returns only if all is as it was listed.
  void Verify();

  // Any number of threads may call these two.
  std::string Digests(std::string_view blocks) const;
  // Returns how much of `into` it has filled.
  size_t Read(std::string_view blocks, std::span<std::byte> into) const;

 private:
  // With its status.
  using Visitor = std::function<void(const Entry&, const struct stat&)>;

  void Select(std::string_view paths);
  void RequireAsReceived(Catalog& catalog);
  // Returns a digest of all that it has seen.
  uint64_t Walk(const Visitor& visit);
  void WalkFrom(const std::string& path, const Visitor& visit);
  void ReadBlocks(std::string_view blocks, size_t most_bytes,
                  const std::function<std::span<std::byte>(size_t)>& room,
                  const std::function<void(Bytes)>& on_read) const;

  Tree tree_;
  const Catalog::Pin name_;
  const Exclusions exclusions_;
  std::vector<std::string> selected_;  // In the order of a listing, and none below another.
  Listing listing_;
  uint64_t next_entry_ = 0;
  uint64_t total_bytes_ = 0;
  uint64_t stamp_ = 0;
};

}  // namespace fenceline::internal::checkpoint
