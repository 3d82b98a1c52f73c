#include "hw/shared_library.h"

#include <cstdlib>

#include "transport/base/errors.h"

namespace fenceline::internal {

SharedLibrary::SharedLibrary(const Names& names) : names_(names) {
  const char* named = secure_getenv(names.variable);
  path_ = named != nullptr && *named != '\0' ? named : names.soname;
  handle_ = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ != nullptr) return;
  status_ = Failure(Code::kUnsupported,
                    "cannot load {} ({}); install it (Debian: {}), or give its path in {}",
                    names.library, dlerror(),  // NOLINT(concurrency-mt-unsafe): per thread.
                    names.package, names.variable);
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
