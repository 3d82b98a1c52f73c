#include "hw/fabric/library.h"

#include <dlfcn.h>

#include <cerrno>
#include <cstdlib>

#include "transport/base/errors.h"

#ifdef __SANITIZE_ADDRESS__
// Provider net of 1.17 leaks a few KiB for each endpoint. Our own handles to libfabric are all
// RAII.
extern "C" __attribute__((weak)) const char* __lsan_default_suppressions() {
  return "leak:libfabric.so";
}
extern "C" __attribute__((weak)) const char* __lsan_default_options() {
  return "print_suppressions=0";
}
#endif

namespace fenceline::internal {
namespace {

constexpr uint32_t kOldestVersion = FI_VERSION(1, 17);

Result<Libfabric> Load() {
  const char* named = secure_getenv("FENCELINE_LIBFABRIC");
  const char* path = named != nullptr && *named != '\0' ? named : "libfabric.so.1";
  const SignalKeeper keeper(SignalKeeper::Defaults::kRestore);
  void* handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return Failure(
        Code::kUnsupported,
        "cannot load libfabric ({}); install it (Debian: libfabric1), or give its path in "
        "FENCELINE_LIBFABRIC",
        dlerror());  // NOLINT(concurrency-mt-unsafe): per thread in glibc.
  }
  Libfabric library;
  decltype(&::fi_version) version = nullptr;
  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (function == nullptr) missing = name;
  };
  find(library.getinfo, "fi_getinfo");
  find(library.freeinfo, "fi_freeinfo");
  find(library.dupinfo, "fi_dupinfo");
  find(library.fabric, "fi_fabric");
  find(library.strerror, "fi_strerror");
  find(version, "fi_version");
  if (missing != nullptr) {
    return Failure(Code::kUnsupported, "{} has no {}; check that it is libfabric", path, missing);
  }
  library.version = version();
  if (library.version < kOldestVersion) {
    return Failure(Code::kUnsupported, "libfabric {} is too old; install 1.17 or later",
                   library.VersionText());
  }
  return library;
}

}  // namespace

std::string Libfabric::VersionText() const {
  return fmt::format("{}.{}", FI_MAJOR(version), FI_MINOR(version));
}

const Result<Libfabric>& LoadLibfabric() {
  // Never destroyed: an engine with static storage may close after this would have been.
  static const auto* const library = new Result<Libfabric>(Load());
  return *library;
}

Status FabricFailure(std::string_view what, int64_t result) {
  const int error = static_cast<int>(-result);
  if (error == EMFILE) return SystemFailure(what, error);
  return {Code::kUnavailable, fmt::format("{}: {}", what, LoadLibfabric()->strerror(error)), error};
}

SignalKeeper::SignalKeeper(Defaults defaults) : defaults_(defaults) {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &before_[i]);
}

SignalKeeper::~SignalKeeper() {
  for (size_t i = 0; i < kSignals.size(); ++i) {
    if (defaults_ == Defaults::kMayBeTaken && before_[i].sa_handler == SIG_DFL) continue;
    sigaction(kSignals[i], &before_[i], nullptr);
  }
}

}  // namespace fenceline::internal
