// What stands behind a Fetcher, and List().
#include <algorithm>
#include <filesystem>

#include "checkpoint/batch_fetcher.h"
#include "checkpoint/caller.h"
#include "checkpoint/part.h"
#include "checkpoint/switch.h"
#include "transport/base/errors.h"

namespace fenceline {
namespace internal::checkpoint {
namespace {

// A checkpoint that changes this often under one fetch will not stand still.
constexpr int kMostChanges = 5;

Hello HelloOf(const api::FetchOptions& options) {
  if (!options.name.empty()) RequirePlainName("the checkpoint's name", options.name);
  if (options.rank >= api::kMaxSenders)
    InvalidArgument(fmt::format("give a rank from 0 to {}", api::kMaxSenders - 1));
  return {.role = Role::kFetcher,
          .rank = options.rank.value_or(kNoRank),
          .timeout = options.timeout,
          .name = options.name,
          .is_named = 1,
          .exclude = options.exclude};
}

std::string EncodePaths(const std::vector<std::string>& paths) {
  std::string encoded;
  for (std::string_view path : paths) {
    while (path.starts_with("./")) path.remove_prefix(2);
    while (path.ends_with('/')) path.remove_suffix(1);
    RequirePlainPath("the path", path);
    Writer{encoded}(path);
  }
  if (encoded.size() <= kFullCallBytes) return encoded;
  InvalidArgument(fmt::format("the paths are over the limit of {} bytes in all; name their folders",
                              kFullCallBytes));
}

class Fetching final : public Task {
 public:
  // It has a folder or memory.
  Fetching(Engine& engine, std::string_view address, const std::string& folder,
           api::Fetcher::Memory memory, api::FetchOptions options)
      : Task(engine, options.on_done),
        options_(std::move(options)),
        policy_{options_.extras, Exclusions(options_.exclude, true)},
        paths_(EncodePaths(options_.paths)),
        memory_(std::move(memory)),
        caller_(std::in_place, *this, engine, address, HelloOf(options_)) {
    std::error_code ignored;
    const bool has_nothing_to_compare =
        options_.on_change && !std::filesystem::exists(folder, ignored);
    if (!memory_.place && !has_nothing_to_compare) tree_.emplace(folder);
  }

 private:
  Status Run() override {
    const Status status = Caught([&] {
      for (int changes = 1; !TryToFetch(changes);) {
        if (memory_.restart) memory_.restart();
      }
    });
    caller_->Leave();
    caller_.reset();
    return status;
  }

  bool TryToFetch(int& changes) try {
    caller_->Greet();
    const std::string answer = caller_->Ask(Call::kOpen, paths_);
    std::string_view name;
    uint64_t total_bytes = 0;
    if (!Decode(answer, name, total_bytes) || (!options_.name.empty() && name != options_.name))
      ProtocolError();
    name_ = name;
    caller_->KeepTo(name_);
    Update([&](api::Progress& progress) {
      progress = {.total_bytes = total_bytes, .bytes_sent = progress.bytes_sent, .name = name_};
    });
    if (tree_) {
      FetchToFolder();
    } else {
      memory_.place ? FetchToMemory() : ReportAllAsNew();
    }
    return true;
  } catch (const StartOver&) {
    return false;
  } catch (const Error& error) {
    // Another fetch into our folder has one of our files. Once it has ended we find that in place.
    if (error.code() == Code::kBusy && !options_.on_change) {
      if (!crowded_since_) crowded_since_ = Now();
      if (Now() - *crowded_since_ > options_.timeout) throw;
      Update(
          [](api::Progress& progress) { progress.waiting_for = "another fetch into its folder"; });
      Pause(std::chrono::milliseconds(10 + (SystemRandom() % 200)));
      return false;
    }
    if (error.code() != Code::kStale || changes++ == kMostChanges) throw;
    return false;
  }

  void ForEachBatch(const std::function<void(const std::vector<Entry>&)>& visit) {
    for (uint8_t from_start = 1;; from_start = 0) {
      const std::vector<Entry> entries =
          DecodeEntries(caller_->Ask(Call::kEntries, Encode(from_start)));
      if (entries.empty()) return;
      for (const Entry& entry : entries) {
        if (RootOf(entry.path) != name_ || entry.size == kUnknownSize) ProtocolError();
      }
      visit(entries);
    }
  }

  static std::vector<BatchFetcher::File> FilesOf(const std::vector<Entry>& entries) {
    std::vector<BatchFetcher::File> files;
    uint64_t start = 0;
    for (const Entry& entry : entries) {
      if (entry.kind == EntryKind::kFile) files.push_back({.entry = &entry, .start = start});
      start += entry.size;
    }
    return files;
  }

  void ReportAllAsNew() {
    ForEachBatch([&](const std::vector<Entry>& entries) {
      for (const BatchFetcher::File& file : FilesOf(entries)) {
        options_.on_change({.path = file.entry->path, .bytes = file.entry->size});
        Update([&](api::Progress& progress) {
          ++progress.files;
          progress.bytes_sent = progress.bytes += file.entry->size;
        });
      }
    });
  }

  void FetchToMemory() {
    ForEachBatch([&](const std::vector<Entry>& entries) {
      std::vector<BatchFetcher::File> files = FilesOf(entries);
      std::vector<std::span<std::byte>> places;
      for (const BatchFetcher::File& file : files) {
        const Entry& entry = *file.entry;
        const std::string path = IsRoot(entry) ? entry.path : entry.path.substr(name_.size() + 1);
        if (places.emplace_back(memory_.place(path, entry.size)).size() >= entry.size) continue;
        InvalidArgument(fmt::format("{} has {} bytes, and its place only {}; give it more",
                                    Quoted(path), entry.size, places.back().size()));
      }
      const auto store = [&](const BatchFetcher::File& file, uint64_t offset, Bytes bytes) {
        std::ranges::copy(bytes, places[&file - files.data()].subspan(offset).begin());
      };
      BatchFetcher(*this, *caller_, files, {.reuse = {}, .store = store}).Run();
      Update([&](api::Progress& progress) { progress.files += files.size(); });
    });
    caller_->Ask(Call::kVerify);
  }

  void FetchBatch(Part& part, const std::vector<Entry>& entries) {
    std::vector<BatchFetcher::File> files = FilesOf(entries);
    const std::vector<uint64_t> held = part.Begin(0, entries.size());
    if (held.size() != files.size()) ProtocolError();
    for (size_t i = 0; i < files.size(); ++i) files[i].held = held[i];
    BatchFetcher::Target target{
        .reuse = [&](auto blocks) { return part.Reuse(blocks); },
        .store = [&](const auto& file, uint64_t offset,
                     Bytes bytes) { part.Write(0, file.start + offset, bytes); }};
    if (options_.on_change) target.store = nullptr;
    BatchFetcher(*this, *caller_, files, target).Run();
    const std::vector<bool> in_place = part.Commit(0);
    Update([&](api::Progress& progress) { progress.files += files.size(); });
    for (size_t i = 0; i < files.size() && options_.on_change; ++i) {
      if (!in_place[i])
        options_.on_change({.path = files[i].entry->path, .bytes = files[i].fetched});
    }
  }

  void FetchToFolder() {
    const bool is_dry_run = options_.on_change != nullptr;
    Tree tree = tree_->Twin(is_dry_run);
    const Partials claims(tree);
    Part part(*tree_, {.extras = options_.extras, .is_dry_run = is_dry_run});
    ForEachBatch([&](const std::vector<Entry>& entries) {
      for (const Entry& entry : entries) {
        if (IsRoot(entry) && entry.kind == EntryKind::kFolder && !is_dry_run)
          claims.ClaimRoot(entry.path, policy_.Merges(entry));
      }
      part.List(entries);
    });
    if (part.listing().is_inside_folder()) ProtocolError();
    const std::array listings{&part.listing()};
    Preview(tree, policy_, listings, [&](const std::string& path) {
      if (is_dry_run) options_.on_change({.path = path, .is_deletion = true});
    });
    ForEachBatch([&](const std::vector<Entry>& entries) { FetchBatch(part, entries); });
    if (!part.has_committed_all()) ProtocolError();
    caller_->Ask(Call::kVerify);
    if (!is_dry_run) Switch(*tree_, policy_).Run(listings);
  }

  const api::FetchOptions options_;
  const Policy policy_;
  const std::string paths_;
  const api::Fetcher::Memory memory_;
  std::optional<Caller> caller_;
  std::optional<Tree> tree_;
  std::string name_;
  std::optional<TimePoint> crowded_since_;
};

class Cataloguing final : public Task {
 public:
  Cataloguing(Engine& engine, std::string_view address, Duration timeout,
              std::vector<api::Stored>& into)
      : Task(engine, {}),
        caller_(*this, engine, address, {.role = Role::kFetcher, .timeout = timeout}),
        into_(into) {}

 private:
  Status Run() override {
    std::optional<std::string> answer;
    while (!answer) try {
        caller_.Greet();
        answer = caller_.Ask(Call::kCatalog);
      } catch (const StartOver&) {
        continue;
      }
    caller_.Leave();
    for (Reader reader(*answer); !reader.complete();) {
      api::Stored& stored = into_.emplace_back();
      std::string_view name;
      Duration::rep time = 0;
      reader(name, stored.senders, stored.files, stored.bytes, time);
      if (!reader.ok()) ProtocolError();
      stored.name = name;
      stored.time += Duration(time);
    }
    return {};
  }

  Caller caller_;
  std::vector<api::Stored>& into_;
};

}  // namespace
}  // namespace internal::checkpoint

namespace checkpoint {

using internal::checkpoint::Cataloguing;
using internal::checkpoint::Fetching;

Result<Fetcher> Fetcher::Start(Engine& engine, std::string_view address, const std::string& folder,
                               FetchOptions options) {
  return Fetching::Launch<Fetcher, Fetching>(engine, address, folder, Memory(), std::move(options));
}

Result<Fetcher> Fetcher::Start(Engine& engine, std::string_view address, Memory memory,
                               FetchOptions options) {
  if (!memory.place) return internal::EmptyCallback("memory.place");
  if (options.on_change)
    return Status(Code::kInvalidArgument, "a dry run compares with a folder; give one");
  return Fetching::Launch<Fetcher, Fetching>(engine, address, "", std::move(memory),
                                             std::move(options));
}

Result<std::vector<Stored>> List(Engine& engine, std::string_view address, Duration timeout,
                                 const std::stop_token& stop) {
  std::vector<Stored> stored;
  Result<Fetcher> listing =
      Cataloguing::Launch<Fetcher, Cataloguing>(engine, address, timeout, stored);
  if (!listing.ok()) return listing.status();
  const std::stop_callback cancel(stop, [&] { listing->Cancel(); });
  const Status status = listing->Wait();
  return status.ok() ? Result<std::vector<Stored>>(std::move(stored)) : status;
}

}  // namespace checkpoint
}  // namespace fenceline
