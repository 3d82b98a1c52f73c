// What a receiver that keeps listening has received: the only things that it ever deletes. Any
// thread may call it. Failures are thrown.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/listing.h"
#include "checkpoint/tree.h"

namespace fenceline::internal::checkpoint {

// Below the receiver's folder: the record of a checkpoint, and the sign that it was deleted but for
// files of others.
std::string ReceiptPath(const std::string& name);
std::string RemnantPath(const std::string& name);

class Catalog {
 public:
  // While one is held, the checkpoint of that name is not deleted.
  using Pin = std::shared_ptr<const std::string>;
  using Warn = std::function<void(const std::string&)>;

  // It keeps that many, or with zero all.
  Catalog(const Tree& tree, uint32_t keep, Warn warn);

  // Those that are there and whole, oldest first.
  std::vector<api::Stored> List();
  // The top-most paths of those that only that rank has sent.
  std::vector<std::string> PathsOf(const std::string& name, uint32_t rank);
  // All that was received under that name, if there is a record.
  void ForEachOf(const std::string& name, const VisitRecord& visit);
  // It becomes the newest.
  void Add(const std::string& name, uint32_t senders, const Listing& listing);
  // Deletes what is due. It only warns of what it cannot.
  void Prune();
  // Says once that one which Prune() has passed over is no longer pinned.
  bool TakeDuePruning() { return is_due_.exchange(false); }

  // An empty name means the newest.
  Pin PinToFetch(const std::string& name);
  // These two do not wait for the disk. The first is null while that one is being deleted.
  Pin TryPin(const std::string& name);
  std::string newest() const;

 private:
  struct Receipt {
    api::Stored stored;
    uint64_t sequence = 0;
    uint64_t header_bytes = 0;
    bool is_whole = false;
  };

  // Oldest first.
  std::vector<Receipt> ReadAll();
  std::optional<Receipt> Read(const std::string& path);
  void ForEach(const Receipt& receipt, const VisitRecord& visit);
  bool IsAsReceived(const Record& record, const struct stat& status);
  void Delete(const Receipt& receipt);
  void DeleteEntries(const Receipt& receipt);

  const uint32_t keep_;
  const Warn warn_;
  std::atomic<bool> is_due_ = false;

  std::mutex disk_mutex_;
  Tree tree_;
  std::set<std::string> damaged_;  // Each is warned of once.

  mutable std::mutex names_mutex_;
  std::multiset<std::string> pinned_;
  std::set<std::string> passed_over_;
  std::string being_deleted_;
  std::string newest_;
};

}  // namespace fenceline::internal::checkpoint
