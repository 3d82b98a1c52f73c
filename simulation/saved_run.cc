#include "simulation/saved_run.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>

#include "simulation/trace.h"
#include "transport/base/errors.h"
#include "transport/base/files.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kRunVersion = 1;
constexpr const char* kDefaultFolder = "fenceline-failures";

const KindSpec& RunKind() {
  static const auto* const profiles = [] {
    auto* names = new std::vector<std::string_view>();
    for (const SimProfile& profile : SimProfiles()) names->push_back(profile.name);
    return names;
  }();
  static const auto* const kind =
      new KindSpec{"run",
                   {{.name = "version"},
                    {.name = "test", .type = KeySpec::Type::kName},
                    {.name = "seed", .fallback = 1},
                    {.name = "profile", .type = KeySpec::Type::kWord, .words = *profiles}}};
  return *kind;
}

// "virtual void {anonymous}::Suite_Case_Test::TestBody()" gives "Suite_Case".
std::string_view OwnWordsOf(std::string_view function) {
  for (const std::string_view noise : {"{anonymous}::", "(anonymous namespace)::"}) {
    if (const size_t at = function.find(noise); at < function.find("()")) {
      function.remove_prefix(at + noise.size());
    }
  }
  function = function.substr(0, std::min(function.find("_Test::TestBody"), function.find('(')));
  return function.substr(function.find_last_of(" :") + 1);
}

}  // namespace

Result<SavedRun> SavedRun::Parse(std::string_view text) {
  // Before the rest is read, so that a newer file is refused for its version and not for a new
  // word.
  const Result<std::vector<Line>> first = ParseLines(text, std::array{&RunKind()}, 1);
  if (!first.ok() || first->empty() || !first->front().Has("version")) {
    const bool is_plan = ParsePlan(text, Dialect::kCluster).ok();
    return Failure(Code::kInvalidArgument, "{}a saved run starts with the line 'run version={}'",
                   first.ok() || is_plan ? "" : first.status().message() + " In any case, ",
                   kRunVersion);
  }
  const Line& head = first->front();
  if (head.Get("version") != kRunVersion) {
    return head.Error(fmt::format(
        "this release reads version {}, and the run has version {}; use a newer release",
        kRunVersion, head.Get("version")));
  }
  std::vector<const KindSpec*> vocabulary = PlanVocabulary(Dialect::kCluster);
  std::ranges::replace(vocabulary, &SeedKind(), &RunKind());
  const Result<std::vector<Line>> lines = ParseLines(text, vocabulary, kMaxRules + 2);
  if (!lines.ok()) return lines.status();
  const std::span<const Line> rules = std::span(*lines).subspan(1);
  for (const Line& rule : rules) {
    if (rule.Is("run")) return rule.Error("run is given twice; keep one");
  }
  Result<Plan> plan = MakePlan(rules, Dialect::kCluster);
  if (!plan.ok()) return plan.status();
  return SavedRun{.test = std::string(head.Name("test")),
                  .seed = head.Get("seed"),
                  .profile = SimProfiles()[head.Get("profile")],
                  .rules = std::move(plan->rules)};
}

Result<SavedRun> SavedRun::Load(const std::string& text_or_path) {
  const bool is_path = IsPath(text_or_path);
  const Result<std::string> text = is_path ? ReadFile(text_or_path, kMaxTextBytes) : text_or_path;
  Result<SavedRun> run = text.ok() ? Parse(*text) : text.status();
  if (run.ok()) return run;
  return Failure(Code::kInvalidArgument, "{}: {}", kReplayVariable, run.status().message());
}

std::string SavedRun::ToString() const {
  return fmt::format("run version={}{}{} seed={} profile={}\n{}", kRunVersion,
                     test.empty() ? "" : " test=", test, seed, profile.name,
                     internal::ToString(rules));
}

std::string NameOfSearch(const sim::SearchOptions& options) {
  const std::string_view words =
      options.name.empty() ? OwnWordsOf(options.caller.function_name()) : options.name;
  std::string name;
  const auto is_upper = [&](size_t at) { return words[at] >= 'A' && words[at] <= 'Z'; };
  const auto is_lower = [&](size_t at) {
    return at < words.size() && words[at] >= 'a' && words[at] <= 'z';
  };
  for (size_t at = 0; at < words.size(); ++at) {
    const bool is_plain = is_upper(at) || is_lower(at) || (words[at] >= '0' && words[at] <= '9');
    const bool starts_word = at > 0 && is_upper(at) && (is_lower(at - 1) || is_lower(at + 1));
    if ((!is_plain || starts_word) && !name.empty() && name.back() != '-') name += '-';
    if (is_plain) name += Lowercase(words.substr(at, 1));
  }
  if (name.ends_with('-')) name.pop_back();
  if (!name.empty() && name.size() <= kMaxNameLength) return name;
  return fmt::format("{}-{:08x}", name.empty() ? "test" : name.substr(0, kMaxNameLength - 9),
                     static_cast<uint32_t>(HashOf(words)));
}

FailureFolder::FailureFolder(std::string test) : test_(std::move(test)), folder_(kDefaultFolder) {
  // The first is Bazel's.
  for (const char* variable : {"TEST_UNDECLARED_OUTPUTS_DIR", "FENCELINE_FAILURES"}) {
    const char* value = secure_getenv(variable);
    if (value != nullptr && *value != '\0') folder_ = value;
  }
  std::error_code error;
  folder_ = fs::absolute(folder_, error);
  static std::atomic<uint64_t> searches = 0;
  unfinished_path_ = folder_ / fmt::format("{}-unfinished-{}-{}.run", test_, getpid(), ++searches);
  // Another search that ends may remove the folder in between.
  for (int tries = 0; tries < 3 && !unfinished_; ++tries) {
    has_made_folder_ = fs::create_directories(folder_, error) || has_made_folder_;
    unfinished_ =
        Descriptor(open(unfinished_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  }
}

FailureFolder::~FailureFolder() {
  if (unfinished_) unlink(unfinished_path_.c_str());
  if (has_made_folder_ || folder_.filename() == kDefaultFolder) rmdir(folder_.c_str());
}

void FailureFolder::NoteRunning(const SavedRun& run) {
  if (!unfinished_) return;
  std::string text = run.ToString();
  // Blank lines cost less than truncating.
  unfinished_bytes_ = std::max(unfinished_bytes_, text.size());
  text.resize(unfinished_bytes_, '\n');
  WriteAt(unfinished_.get(), 0, std::as_bytes(std::span(text)));
}

std::string FailureFolder::Save(uint64_t seed, std::string_view extension,
                                std::string_view contents) {
  std::error_code error;
  fs::create_directories(folder_, error);
  // An earlier file may have been edited by hand.
  for (int copy = 1;; ++copy) {
    std::string path = folder_ / fmt::format("{}-{}{}{}", test_, seed,
                                             copy == 1 ? "" : fmt::format("-{}", copy), extension);
    if (fs::exists(path, error)) {
      const Result<std::string> old = ReadFile(path, contents.size());
      if (old.ok() && *old == contents) return path;
      continue;
    }
    const Status saved = WriteFile(path, contents);
    if (saved.ok()) return path;
    fmt::print(stderr, "fenceline warning: {}; set FENCELINE_FAILURES to another folder\n",
               saved.message());
    return {};
  }
}

}  // namespace fenceline::internal
