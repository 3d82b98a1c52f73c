#include "hw/shared_library.h"

#include <cstdlib>

#include "transport/base/errors.h"

namespace fenceline::internal {

namespace {

const char* PathOf(const SharedLibrary::Names& names) {
  const char* named = secure_getenv(names.variable);
  return named != nullptr && *named != '\0' ? named : names.soname;
}

}  // namespace

bool SharedLibrary::IsLoaded(const Names& names) {
  return dlopen(PathOf(names), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD) != nullptr;
}

SharedLibrary::SharedLibrary(const Names& names) : names_(names), path_(PathOf(names)) {
  handle_ = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ != nullptr) return;
  status_ = Failure(Code::kUnsupported,
                    "cannot load {} ({}); install it (Debian: {}), or give its path in {}",
                    names.library, dlerror(),  // NOLINT(concurrency-mt-unsafe): per thread.
                    names.package, names.variable);
}

void SharedLibrary::DeclareKeyRevocation() {
  using Ignore = int(const char* kinds);
  if (auto* ignore = reinterpret_cast<Ignore*>(dlsym(RTLD_DEFAULT, "fenceline_nic_ignore"))) {
    ignore("remote-key");
  }
}

void* SharedLibrary::Require(const char* name) {
  void* symbol = handle_ != nullptr ? dlsym(handle_, name) : nullptr;
  if (symbol == nullptr && status_.ok()) {
    status_ = Failure(Code::kUnsupported, "{} has no {}; check that it is {}, and a recent one",
                      path_, name, names_.library);
  }
  return symbol;
}

}  // namespace fenceline::internal
