#include "hw/fabric/library.h"

#include <unistd.h>

#include <cerrno>

#include "hw/fabric/port_call.h"
#include "hw/own_call.h"
#include "hw/shared_library.h"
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
  const SignalKeeper keeper;
  SharedLibrary file({.library = "libfabric",
                      .soname = "libfabric.so.1",
                      .variable = "FENCELINE_LIBFABRIC",
                      .package = "libfabric1; efa needs 2.4 or later"});
  Libfabric library;
  decltype(&::fi_version) version = nullptr;
  file.Find(library.getinfo, "fi_getinfo");
  file.Find(library.freeinfo, "fi_freeinfo");
  file.Find(library.dupinfo, "fi_dupinfo");
  file.Find(library.fabric, "fi_fabric");
  file.Find(library.strerror, "fi_strerror");
  file.Find(version, "fi_version");
  file.FindOptional(library.ibv_is_fork_initialized, "ibv_is_fork_initialized");
  if (!file.status().ok()) return file.status();
  SharedLibrary::DeclareKeyRevocation();
  library.version = version();
  library.loaded_by = getpid();
  if (library.version < kOldestVersion) {
    return Failure(Code::kUnsupported, "libfabric {} is too old; install 1.17 or later",
                   library.VersionText());
  }
  ImportTable imports(reinterpret_cast<const void*>(library.getinfo));
  Supervise(Supervised::kLibfabric, imports);
  PortCall::Redirect(imports);
  if (!imports.status().ok()) return imports.status();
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

SignalKeeper::SignalKeeper() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], nullptr, &before_[i]);
}

SignalKeeper::~SignalKeeper() {
  for (size_t i = 0; i < kSignals.size(); ++i) {
    struct sigaction now{};
    sigaction(kSignals[i], nullptr, &now);
    if (now.sa_handler != before_[i].sa_handler) sigaction(kSignals[i], &before_[i], nullptr);
  }
}

}  // namespace fenceline::internal
