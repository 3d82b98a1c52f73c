#pragma once

#include <string>
#include <string_view>

namespace fenceline::internal {

// A file that someone typed, without what editors and shells on Windows add: as UTF-8 with no
// byte-order mark, and with LF for CRLF. What is marked as UTF-16 and is not keeps its bytes.
std::string PlainText(std::string_view bytes);

}  // namespace fenceline::internal
