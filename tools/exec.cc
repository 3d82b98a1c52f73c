#include "tools/exec.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>

#include "soft/nic/setup/sysfs.h"
#include "tools/command.h"
#include "tools/strict.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::tools {
namespace {

namespace fs = std::filesystem;

constexpr auto kStandIns = std::to_array({"libibverbs.so.1", "libmlx5.so.1", "libefa.so.1"});
// One variable of the environment has up to 128 KiB.
constexpr size_t kLongestInlinePlan = 100'000;

// Beside the command, in a build or an installed tree.
fs::path FindStandIns() {
  const fs::path root = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  for (const char* folder : {"soft/nic", "lib/fenceline"}) {
    if (fs::exists(root / folder / kStandIns.front())) return root / folder;
  }
  throw Error(internal::Failure(
      Code::kUnavailable,
      "the virtual NIC's libraries are not in {0}/soft/nic or {0}/lib/fenceline; keep the command "
      "in the tree that it was built in",
      root.string()));
}

// LD_PRELOAD cannot quote its separators, so such a folder is named through a link.
fs::path PlainNameFor(const fs::path& folder) {
  if (folder.native().find_first_of(" :$") == std::string::npos) return folder;
  fs::path link =
      nic::PrivateFolder().value() / fmt::format("lib-{:x}", std::hash<std::string>()(folder));
  std::error_code exists;
  fs::create_directory_symlink(folder, link, exists);
  return link;
}

std::string Variable(const char* name) {
  const char* value = secure_getenv(name);
  return value != nullptr ? value : "";
}

// The program may change its folder, and the plan's file may be a pipe that is now empty.
std::string PlanForChildren(const std::string& typed, const internal::Plan& plan) {
  for (const internal::Line& rule : plan.rules) {
    if (!rule.kind().name.starts_with("control-")) continue;
    fmt::print(stderr, "warning: a NIC has no control plane, so {} strikes nothing\n",
               rule.kind().name);
    break;
  }
  std::string text = plan.rules.empty() ? "" : plan.ToString();
  if (text.size() <= kLongestInlinePlan) return text;
  std::error_code error;
  if (fs::is_regular_file(typed, error)) return fs::absolute(typed);
  UsageError("--faults: a plan of this length must be in a regular file");
}

}  // namespace

nic::Settings CheckExec(const nic::Choices& choices, const std::vector<std::string>& program) {
  nic::Settings settings = nic::Settings::Parse(choices).value();
  if (program.empty())
    UsageError("`fenceline exec` needs a program, as in `fenceline exec -- ibv_devinfo`");
  return settings;
}

int RunExec(nic::Choices choices, bool is_strict, const std::vector<std::string>& program) {
  const nic::Settings settings = CheckExec(choices, program);
  choices.faults = PlanForChildren(choices.faults, settings.plan);
  std::map<std::string, std::string> variables = choices.ToEnvironment();
  const fs::path folder = PlainNameFor(FindStandIns());
  // After what is there, because a sanitizer's runtime must come first.
  std::string& preload = variables["LD_PRELOAD"] = Variable("LD_PRELOAD");
  for (const char* library : kStandIns)
    preload += (preload.empty() ? "" : ":") + (folder / library).string();
  // Where that runtime is not preloaded, it need not mind us: we pass each call on to it.
  variables["ASAN_OPTIONS"] = "verify_asan_link_order=0:" + Variable("ASAN_OPTIONS");
  // Many programs never look at the files, but libfabric's efa provider cannot do without.
  if (const Result<fs::path> root = nic::MakeFiles(settings);
      root.ok() || settings.profile.is_efa()) {
    variables[nic::kRootVariable] = root.value();
    variables["SYSFS_PATH"] = *root / "sys";
  } else {
    fmt::print(stderr, "warning: the NICs will be missing from /sys and /dev: {}\n",
               root.status().message());
  }
  // NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  // The provider would pass the NIC by, for peers on this machine.
  if (settings.profile.is_efa()) setenv("FI_EFA_ENABLE_SHM_TRANSFER", "0", 0);
  // NOLINTEND(concurrency-mt-unsafe)

  if (is_strict) {
    if (const std::optional<int> status = ForkAndCollectBugs()) return *status;
  }
  std::vector<const char*> argv(program.size() + 1);
  std::ranges::transform(program, argv.begin(), &std::string::c_str);
  execvp(argv[0], const_cast<char**>(argv.data()));
  const int error = errno;
  fmt::print(
      stderr, "error: {}; check its name, its permissions and PATH\n",
      internal::SystemFailure("cannot run " + internal::Printable(program[0]), error).message());
  return error == ENOENT ? 127 : 126;
}

}  // namespace fenceline::tools
