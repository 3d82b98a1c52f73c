// The stand-in is loaded into other people's programs, before their own libraries. libfmt would
// bring this system's C++ library with it, which theirs may have outgrown. So what the stand-in
// needs of libfmt is compiled in here.
#define FMT_HEADER_ONLY
#include <fmt/format.h>

namespace fenceline::nic {
namespace {

[[gnu::used]] constexpr std::string (*kKeptFormat)(fmt::string_view,
                                                   fmt::format_args) = fmt::vformat;

}  // namespace
}  // namespace fenceline::nic
