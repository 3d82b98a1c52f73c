#include "checkpoint/send.h"

#include <algorithm>
#include <filesystem>

#include "transport/base/errors.h"
#include "transport/runtime/entry.h"

namespace fenceline {
namespace internal::checkpoint {
namespace {

WalkOptions WalkOptionsOf(const api::SendOptions& options) {
  return {.links = options.links,
          .exclusions = Exclusions(options.exclude, !options.name.empty()),
          .umask = Umask()};
}

}  // namespace

Paths::Paths(std::string name) : name_(std::move(name)) {
  if (!name_.empty()) RequirePlainName("the checkpoint's name", name_);
}

void Paths::Claim(Snapshot::Group& items) {
  std::set<std::string> paths;
  for (Item& item : items) {
    // The walk names a marker as what it is.
    if (item.source.empty() || !item.path.ends_with(kMarkerSuffix))
      RequirePlainPath("the path", item.path);
    if (claimed_.contains(item.path) || !paths.insert(item.path).second) {
      InvalidArgument(fmt::format(
          "two paths would both arrive as {}; give each its own, or send a folder that holds them",
          Quoted(item.path)));
    }
    if (!name_.empty()) item.path = name_ + "/" + item.path;
  }
  claimed_.merge(paths);
}

void Inventory(Snapshot::Group items, const api::SendOptions& options,
               const std::function<void()>& check, const Visit& visit) {
  Paths(options.name).Claim(items);
  Snapshot snapshot(WalkOptionsOf(options), check);
  snapshot.Add(std::move(items));
  snapshot.Visit(0, visit);
}

Sending::Sending(Engine& engine, std::string_view address, api::SendOptions options,
                 std::optional<Snapshot::Group> all)
    : Task(engine, options.on_done),
      options_(std::move(options)),
      paths_(options_.name),
      snapshot_(WalkOptionsOf(options_), [this] { CheckNotStopped(); }),
      backlog_(std::make_shared<Backlog>(options_.buffer_bytes,
                                         [this](const Status& reason) { Abort(reason); })) {
  RequirePositive("rank_timeout", options_.rank_timeout);
  if (options_.rank >= api::kMaxSenders)
    InvalidArgument(fmt::format("give a rank from 0 to {}", api::kMaxSenders - 1));
  Hello hello{.role = options_.on_change ? Role::kDryRun : Role::kSender,
              .rank = options_.rank.value_or(kNoRank),
              .timeout = options_.timeout,
              .rank_timeout = options_.rank_timeout,
              .name = options_.name,
              .is_named = static_cast<uint8_t>(!options_.name.empty()),
              .exclude = options_.exclude};
  if (all && all->size() == 1 && hello.name.empty()) hello.name = all->front().path;
  Update([&](api::Progress& progress) { progress.name = options_.name; });
  caller_.emplace(*this, engine, address, std::move(hello));
  source_ = stream::Source::Connect(engine, address,
                                    {.service = kCheckpointData,
                                     .chunks = 8,
                                     .chunk_bytes = kBlockBytes,
                                     .timeout = options_.timeout})
                .value();
  batches_.emplace(*this, *caller_, source_, snapshot_, options_.on_change);
  if (!all) return;
  Add(std::move(*all));
  Commit();
}

void Sending::RequireOpen() const {
  CheckNotStopped();
  if (is_committed_) throw Error({Code::kClosed, "the checkpoint is committed; start another"});
}

void Sending::Add(Snapshot::Group items) {
  const std::scoped_lock lock(queue_mutex_);
  RequireOpen();
  paths_.Claim(items);
  queue_.push_back(std::move(items));
  added_.notify_all();
}

std::shared_ptr<Feed> Sending::Open(const std::string& path) {
  const std::scoped_lock lock(queue_mutex_);
  RequireOpen();
  Snapshot::Group items{{.path = path}};
  paths_.Claim(items);
  auto feed = std::make_shared<Feed>(backlog_, path);
  items.front().input = feed;
  queue_.push_back(std::move(items));
  added_.notify_all();
  return feed;
}

void Sending::Commit() {
  const std::scoped_lock lock(queue_mutex_);
  if (is_committed_) return;
  RequireOpen();
  if (backlog_->open_feeds() > 0) InvalidArgument("a writer is still open; close it first");
  // A rank may have nothing to add.
  if (queue_.empty() && snapshot_.groups() == 0 && !options_.name.empty())
    queue_.push_back({{.path = options_.name}});
  is_committed_ = true;
  added_.notify_all();
}

void Sending::Abort(const Status& reason) {
  aborts_ = true;
  Stop(reason);
}

bool Sending::needs_commit() const {
  const std::scoped_lock lock(queue_mutex_);
  return !is_committed_ && !stop_token().stop_requested();
}

bool Sending::TakeGroups(size_t sent) {
  std::unique_lock lock(queue_mutex_);
  added_.wait(lock, stop_token(),
              [&] { return snapshot_.groups() > sent || !queue_.empty() || is_committed_; });
  CheckNotStopped();
  for (Snapshot::Group& group : std::exchange(queue_, {})) snapshot_.Add(std::move(group));
  return is_committed_;
}

void Sending::List(size_t first_group) {
  std::string encoded;
  size_t entries = 0;
  uint64_t bytes = 0;
  const auto flush = [&] {
    if (std::exchange(entries, 0) > 0) caller_->Ask(Call::kList, std::exchange(encoded, {}));
    Update([&](api::Progress& progress) { progress.total_bytes += std::exchange(bytes, 0); });
  };
  for (size_t group = first_group; group < snapshot_.groups(); ++group) {
    snapshot_.Visit(group, [&](const Found& found) {
      if (found.is_left_out)
        return Warn(Quoted(found.source) + " is no file, folder or link, and is left out");
      EncodeEntry(found.entry, encoded);
      if (found.entry.size != kUnknownSize) bytes += found.entry.size;
      if (++entries == kMaxBatchEntries || encoded.size() > kFullCallBytes) flush();
    });
  }
  flush();
}

void Sending::Move(size_t first_group) {
  std::vector<Found> batch;
  uint64_t bytes = 0;
  const auto flush = [&] {
    batches_->Finish();
    if (!batch.empty()) batches_->Begin(std::exchange(batch, {}));
    bytes = 0;
  };
  for (size_t group = first_group; group < snapshot_.groups(); ++group) {
    snapshot_.Visit(group, [&](const Found& found) {
      if (found.is_left_out) return;
      if (found.entry.size == kUnknownSize) flush();
      batch.emplace_back(found).names = {};
      bytes += found.entry.size;
      if (batch.size() == kMaxBatchEntries || bytes >= kBatchBytes) flush();
    });
  }
  flush();
  batches_->Finish();
}

void Sending::ReportDeletions(std::string_view answer) const {
  Reader reader(answer);
  uint64_t unlisted = 0;
  for (reader(unlisted); reader.ok() && !reader.complete();) {
    std::string_view path;
    reader(path);
    options_.on_change({.path = std::string(path), .is_deletion = true});
  }
  if (unlisted > 0) Warn(fmt::format("{} more would be deleted, and are not listed", unlisted));
}

void Sending::SendAll() {
  caller_->Greet();
  batches_->Reset();
  snapshot_.Rewind();
  Update(
      [](api::Progress& progress) { progress.files = progress.bytes = progress.total_bytes = 0; });
  size_t sent = 0;
  for (bool is_last = false; !is_last; sent = snapshot_.groups()) {
    is_last = TakeGroups(sent);
    List(sent);
    const std::string answer = is_last ? caller_->Ask(Call::kListed) : "";
    if (is_last && options_.on_change) ReportDeletions(answer);
    Move(sent);
  }
  if (options_.on_change) return;
  snapshot_.Verify();
  has_asked_for_switch_ = true;
  caller_->Ask(Call::kSwitch);
}

Status Sending::Run() {
  Status status = Caught([&] {
    for (;;) {
      try {
        return SendAll();
      } catch (const StartOver& over) {
        if (!batches_->has_read_input() && !options_.on_change) continue;
        throw Error(Failure(Code::kStale, "{}; run it again to send what is missing", over.what()));
      }
    }
  });
  // What may not be sent is the caller's to correct, while the receiver goes on waiting.
  const bool can_resume = status.ok() || status.code() == Code::kInvalidArgument ||
                          status.code() == Code::kCancelled || status.code() == Code::kStale ||
                          status.code() == Code::kClosed;
  Stop(status.ok() ? HandleClosed() : status);
  backlog_->End(status);
  aborts_ || !can_resume
      ? caller_->Abort(status.message(), aborts_)
      : caller_->Leave(status.ok() ? Leaving::kHasSucceeded : Leaving::kMayResume);
  batches_.reset();
  source_ = {};
  caller_.reset();
  if (status.ok()) return status;
  return {status, has_asked_for_switch_ ? Status::Outcome::kUnknown : Status::Outcome::kNotStarted};
}

}  // namespace internal::checkpoint

namespace checkpoint {
namespace {

using internal::checkpoint::Item;
using internal::checkpoint::ItemAt;
using internal::checkpoint::Sending;

template <typename Action>
Status WithSending(const Sender& sender, const Action& action) {
  auto* sending = static_cast<Sending*>(Sending::Of(sender));
  if (sending == nullptr) return internal::HandleClosed();
  return internal::checkpoint::Caught([&] { action(*sending); });
}

// It is read later, when the process may have another working folder.
Item Anchored(Item item) {
  item.source = std::filesystem::absolute(item.source);
  return item;
}

}  // namespace

Result<Sender> Sender::Start(Engine& engine, std::string_view address, SendOptions options) {
  return Sending::Launch<Sender, Sending>(engine, address, std::move(options));
}

Status Sender::AddPath(const std::string& source, const std::string& path) {
  return WithSending(*this, [&](Sending& to) { to.Add({Anchored(ItemAt(source, path))}); });
}

Status Sender::AddPaths(const std::vector<std::string>& sources) {
  return WithSending(*this, [&](Sending& to) {
    std::vector<Item> items;
    items.reserve(sources.size());
    for (const std::string& source : sources) items.push_back(Anchored(ItemAt(source)));
    to.Add(std::move(items));
  });
}

Status Sender::AddMemory(const std::string& path, Bytes bytes) {
  return WithSending(*this, [&](Sending& to) { to.Add({{.path = path, .memory = bytes}}); });
}

Result<Writer> Sender::Open(const std::string& path) {
  Writer writer;
  const Status status = WithSending(*this, [&](Sending& to) { writer.feed_ = to.Open(path); });
  return status.ok() ? Result<Writer>(std::move(writer)) : status;
}

Status Sender::Commit() {
  return WithSending(*this, [](Sending& to) { to.Commit(); });
}

void Sender::Abort(std::string_view reason) {
  static_cast<void>(
      WithSending(*this, [&](Sending& to) { to.Abort({Code::kCancelled, std::string(reason)}); }));
}

}  // namespace checkpoint
}  // namespace fenceline
