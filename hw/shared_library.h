#pragma once

#include <dlfcn.h>
#include <fenceline/status.h>

#include <string>

namespace fenceline::internal {

// A back end's library, loaded at run time so that one binary runs with or without it. It is never
// unloaded.
class SharedLibrary {
 public:
  struct Names {
    const char* library;  // For people.
    const char* soname;
    const char* variable;  // May hold another path.
    const char* package;   // Debian's.
  };

  explicit SharedLibrary(const Names& names);
  // Whether the process has it already.
  static bool IsLoaded(const Names& names);

  template <typename Function>
  void FindOptional(Function*& function, const char* name) const {
    function = handle_ != nullptr ? reinterpret_cast<Function*>(dlsym(handle_, name)) : nullptr;
  }

  template <typename Function>
  void Find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(Require(name));
  }

  // Tells a virtual NIC, if there is one, that we revoke keys under our peers' work on purpose.
  static void DeclareKeyRevocation();

  // The first failure to load or to find.
  const Status& status() const { return status_; }

 private:
  void* Require(const char* name);

  const Names names_;
  std::string path_;
  void* handle_ = nullptr;
  Status status_;
};

}  // namespace fenceline::internal
