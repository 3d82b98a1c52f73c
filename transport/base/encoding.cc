#include "transport/base/encoding.h"

#include <iconv.h>

#include <cstdint>

namespace fenceline::internal {
namespace {

std::string FromUtf16(std::string bytes) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return bytes;
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  return unread == 0 ? text.substr(0, text.size() - room) : bytes;
}

}  // namespace

std::string PlainText(std::string_view bytes) {
  constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
  while (bytes.starts_with(kUtf8Mark)) bytes.remove_prefix(kUtf8Mark.size());
  const bool is_utf16 = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  const std::string text = is_utf16 ? FromUtf16(std::string(bytes)) : std::string(bytes);
  std::string plain;
  for (const char letter : text) {
    if (letter == '\n' && plain.ends_with('\r')) plain.pop_back();
    plain += letter;
  }
  return plain;
}

}  // namespace fenceline::internal
