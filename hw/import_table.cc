#include "hw/import_table.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>

#include "transport/base/errors.h"

namespace fenceline::internal {
namespace {

template <typename Type>
Type* At(uintptr_t address) {
  return reinterpret_cast<Type*>(address);  // NOLINT(*-int-to-ptr)
}

// The other library will call into this one for as long as the process lives.
void StayLoaded() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&StayLoaded), &self) == 0) return;
  dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

}  // namespace

ImportTable::ImportTable(const void* function) {
  StayLoaded();
  auto is_it = [&](const dl_phdr_info& library) {
    base_ = library.dlpi_addr;
    segments_ = {library.dlpi_phdr, library.dlpi_phnum};
    path_ = library.dlpi_name;
    return IsIn(reinterpret_cast<uintptr_t>(function), PT_LOAD);
  };
  const auto visit = [](dl_phdr_info* library, size_t /*size*/, void* test) {
    return (*static_cast<decltype(is_it)*>(test))(*library) ? 1 : 0;
  };
  if (dl_iterate_phdr(visit, &is_it) == 0) return;
  for (const ElfW(Phdr) & segment : segments_) {
    if (segment.p_type == PT_DYNAMIC) ReadDynamicSection(At<ElfW(Dyn)>(base_ + segment.p_vaddr));
  }
}

void ImportTable::ReadDynamicSection(const ElfW(Dyn) * entries) {
  std::map<int64_t, uintptr_t> values;
  for (; entries->d_tag != DT_NULL; ++entries) values[entries->d_tag] = entries->d_un.d_ptr;
  // glibc has added the base to these, unless the section is read-only.
  const auto address = [&](int64_t tag) {
    return IsIn(values[tag], PT_LOAD) ? values[tag] : base_ + values[tag];
  };
  symbols_ = At<ElfW(Sym)>(address(DT_SYMTAB));
  names_ = At<char>(address(DT_STRTAB));
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    relocations_.emplace_back(At<ElfW(Rela)>(address(table)), values[size] / sizeof(ElfW(Rela)));
  }
}

bool ImportTable::IsIn(uintptr_t address, uint32_t segment_type) const {
  return std::ranges::any_of(segments_, [&](const ElfW(Phdr) & segment) {
    return segment.p_type == segment_type && address - (base_ + segment.p_vaddr) < segment.p_memsz;
  });
}

void ImportTable::Redirect(const char* name, void** previous, void* replacement) {
  for (const std::span<const ElfW(Rela)> table : relocations_) {
    for (const ElfW(Rela) & relocation : table) {
      // Whatever the architecture calls it, such a relocation stores the function's address.
      if (relocation.r_addend != 0) continue;
      const ElfW(Sym)& symbol = symbols_[ELF64_R_SYM(relocation.r_info)];
      if (symbol.st_shndx != SHN_UNDEF || std::strcmp(names_ + symbol.st_name, name) != 0) continue;
      void** const entry = At<void*>(base_ + relocation.r_offset);
      if (*entry == replacement) continue;
      *previous = Resolve(name, *entry);
      if (*previous != nullptr) Write(entry, replacement);
    }
  }
}

// If the application has loaded the library lazily, an entry may still lead to the stub that would
// look the name up, and write over the replacement.
void* ImportTable::Resolve(const char* name, void* entry) const {
  if (!IsIn(reinterpret_cast<uintptr_t>(entry), PT_LOAD)) return entry;
  if (void* global = dlsym(RTLD_DEFAULT, name)) return global;
  void* const library = dlopen(path_.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return library != nullptr ? dlsym(library, name) : nullptr;
}

void ImportTable::Write(void** entry, void* value) {
  const auto page_bytes = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t page = reinterpret_cast<uintptr_t>(entry) & ~(page_bytes - 1);
  // The loader protects a page only if the segment reaches its end.
  const bool is_protected = IsIn(page + page_bytes - 1, PT_GNU_RELRO);
  if (!status_.ok()) return;
  if (is_protected && mprotect(At<void>(page), page_bytes, PROT_READ | PROT_WRITE) != 0) {
    status_ = Failure(Code::kUnsupported, "{}; let the process call mprotect",
                      SystemFailure("cannot redirect the imports of " + path_, errno).message());
    return;
  }
  __atomic_store_n(entry, value, __ATOMIC_RELEASE);
  if (is_protected) mprotect(At<void>(page), page_bytes, PROT_READ);
}

}  // namespace fenceline::internal
