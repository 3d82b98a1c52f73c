// What the NIC must know of the libraries that call it.
#include <dlfcn.h>

#include <algorithm>

#include "soft/nic/api/common.h"

namespace fenceline::nic {
namespace {

std::string_view LibraryOf(const void* caller) {
  Dl_info object{};
  if (dladdr(caller, &object) == 0 || object.dli_fname == nullptr) return {};
  const std::string_view path = object.dli_fname;
  return path.substr(path.rfind('/') + 1);
}

}  // namespace

bool IsRdmacm(const void* caller) { return LibraryOf(caller).starts_with("librdmacm"); }
bool IsUcx(const void* caller) { return LibraryOf(caller).starts_with("libuct"); }

bool IsMiddleware(const void* caller) {
  constexpr auto kLibraries =
      std::to_array<std::string_view>({"libuct", "libfabric", "libverbs-fi", "libefa-fi", "libpsm",
                                       "libmpi", "libopen-pal", "mca_"});
  const std::string_view name = LibraryOf(caller);
  return std::ranges::any_of(kLibraries,
                             [&](std::string_view each) { return name.starts_with(each); });
}

}  // namespace fenceline::nic
