// The sending side of a checkpoint: what stands behind a Sender.
#pragma once

#include <set>

#include "checkpoint/batch_sender.h"
#include "checkpoint/feed.h"

namespace fenceline::internal::checkpoint {

// Puts the items under the checkpoint's name, if it has one, and refuses two of one path.
class Paths {
 public:
  explicit Paths(std::string name);

  void Claim(Snapshot::Group& items);

 private:
  const std::string name_;
  std::set<std::string> claimed_;
};

// Visits what would be sent, with no receiver. What may not be sent is thrown as kInvalidArgument.
void Inventory(Snapshot::Group items, const api::SendOptions& options,
               const std::function<void()>& check, const Visit& visit);

// Failures are thrown.
class Sending final : public Task {
 public:
  // With `all`, that is added and committed. If it is one item, that names the checkpoint.
  Sending(Engine& engine, std::string_view address, api::SendOptions options,
          std::optional<Snapshot::Group> all = {});

  void Add(Snapshot::Group items);
  std::shared_ptr<Feed> Open(const std::string& path);
  void Commit();
  void Abort(const Status& reason);
  bool needs_commit() const override;

 private:
  Status Run() override;
  void SendAll();
  // Waits until there are groups beyond the first `sent`, or no more will come. Returns the latter.
  bool TakeGroups(size_t sent);
  void List(size_t first_group);
  void Move(size_t first_group);
  void ReportDeletions(std::string_view answer) const;
  void RequireOpen() const;

  const api::SendOptions options_;
  Paths paths_;
  Snapshot snapshot_;
  const std::shared_ptr<Backlog> backlog_;

  mutable std::mutex queue_mutex_;
  std::condition_variable_any added_;
  std::vector<Snapshot::Group> queue_;
  bool is_committed_ = false;
  std::atomic<bool> aborts_ = false;

  std::optional<Caller> caller_;
  stream::Source source_;
  std::optional<BatchSender> batches_;
  bool has_asked_for_switch_ = false;
};

}  // namespace fenceline::internal::checkpoint
