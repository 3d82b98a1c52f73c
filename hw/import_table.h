// Makes a loaded library call a function of ours in place of one that it imports. The rest of the
// process is not affected.
#pragma once

#include <fenceline/status.h>
#include <link.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fenceline::internal {

class ImportTable {
 public:
  // Of the library that defines `function`.
  explicit ImportTable(const void* function);

  // `previous` is set first, to what the library has called so far. That may be a replacement too.
  // A name that the library does not import is left out.
  template <typename Function, typename Replacement>
  void Redirect(const char* name, Function*& previous, Replacement replacement) {
    Function* const function = replacement;
    Redirect(name, reinterpret_cast<void**>(&previous), reinterpret_cast<void*>(function));
  }

  // The first failure.
  const Status& status() const { return status_; }

 private:
  void Redirect(const char* name, void** previous, void* replacement);
  void ReadDynamicSection(const ElfW(Dyn) * entries);
  bool IsIn(uintptr_t address, uint32_t segment_type) const;
  void* Resolve(const char* name, void* entry) const;
  void Write(void** entry, void* value);

  std::string path_;
  uintptr_t base_ = 0;
  std::span<const ElfW(Phdr)> segments_;
  const ElfW(Sym) * symbols_ = nullptr;
  const char* names_ = nullptr;
  std::vector<std::span<const ElfW(Rela)>> relocations_;
  Status status_;
};

}  // namespace fenceline::internal
