#include "transport/token/text.h"

#include <algorithm>
#include <charconv>

#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline {
namespace {

using internal::Failure;

constexpr std::string_view kOwnForm = "fl1";
constexpr size_t kMaxTokenBytes = 1024;

bool IsHex(std::string_view text) {
  return text.find_first_not_of("0123456789abcdefABCDEF") == std::string_view::npos;
}

uint64_t HexValue(std::string_view digits) {
  uint64_t value = 0;
  std::from_chars(digits.begin(), digits.end(), value, 16);
  return value;
}

std::string FromHex(std::string_view digits) {
  std::string bytes;
  for (; digits.size() >= 2; digits.remove_prefix(2))
    bytes += static_cast<char>(HexValue(digits.substr(0, 2)));
  return bytes;
}

template <typename Range>
std::string ToHex(const Range& bytes) {
  std::string digits;
  for (const auto byte : bytes) digits += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  return digits;
}

// Keeps the first problem.
class FieldReader {
 public:
  explicit FieldReader(std::string_view text) : fields_(internal::Split(text, ':')) {}

  bool has_more() const { return next_ < fields_.size(); }
  bool Skip(std::string_view word) {
    const bool found = has_more() && internal::Lowercase(fields_[next_]) == word;
    next_ += found ? 1 : 0;
    return found;
  }

  // A width of zero is any even number of digits.
  std::string_view Digits(std::string_view name, size_t width) {
    name_ = name;
    const std::string_view field = has_more() ? fields_[next_] : "";
    const bool missing = !has_more();
    ++next_;
    const bool fits = width == 0 ? !field.empty() && field.size() % 2 == 0 : field.size() == width;
    if (fits && IsHex(field)) return field;
    Reject(missing
               ? "is missing; pass on the whole token"
               : fmt::format(
                     "is '{}'; it must be {} hexadecimal digit{}", internal::Printable(field, 48),
                     width == 0 ? "pairs of" : std::to_string(width), width == 1 ? "" : "s"));
    return {};
  }

  uint64_t Number(std::string_view name, size_t width) { return HexValue(Digits(name, width)); }

  // The field that was read last.
  void Reject(std::string_view problem) {
    if (!status_.ok()) return;
    status_ =
        Failure(Code::kInvalidArgument, "field {} of the token, {}, {}", next_, name_, problem);
  }

  const Status& status() const { return status_; }

 private:
  const std::vector<std::string_view> fields_;
  size_t next_ = 0;
  std::string_view name_;
  Status status_;
};

void ReadCuObjectFields(FieldReader& reader, token::Fields& fields) {
  fields.rkey = reader.Number("the rkey", 8);
  fields.lid = reader.Number("the LID", 4);
  fields.dct_number = reader.Number("the DCT number", 6);
  const uint64_t has_gid = reader.Number("the GID flag", 1);
  if (has_gid > 1) reader.Reject("must be 0 or 1");
  const std::string gid = FromHex(reader.Digits("the GID", 32));
  if (has_gid == 1) std::ranges::copy(gid, fields.gid.emplace().begin());
}

void ReadWindow(FieldReader& reader, token::Fields& fields) {
  fields.window_offset = reader.Number("the window's address", 16) - fields.address;
  if (fields.window_offset > fields.size) reader.Reject("lies outside the buffer");
  fields.window_size = reader.Number("the window's size", 16);
  if (fields.window_size > fields.size - fields.window_offset)
    reader.Reject("goes past the end of the buffer");
  if (reader.has_more()) reader.Reject("must be the last");
}

}  // namespace

Result<token::Fields> token::Parse(std::string_view text) {
  if (text.size() > kMaxTokenBytes) {
    return Failure(Code::kInvalidArgument, "the token has {} bytes; none has more than {}",
                   text.size(), kMaxTokenBytes);
  }
  FieldReader reader(internal::Trim(text));
  Fields fields;
  fields.address = reader.Number("the address", 16);
  fields.window_size = fields.size = reader.Number("the size", 8);
  if (fields.size > UINT64_MAX - fields.address) reader.Reject("goes past the end of memory");
  if (reader.Skip(kOwnForm)) {
    fields.incarnation = reader.Number("the incarnation", 16);
    fields.serial = reader.Number("the serial number", 16);
    if (fields.serial == 0 && fields.size > 0) reader.Reject("cannot be zero");
    fields.peer = FromHex(reader.Digits("the peer's address", 0));
  } else {
    ReadCuObjectFields(reader, fields);
  }
  if (reader.has_more()) ReadWindow(reader, fields);
  if (!reader.status().ok()) return reader.status();
  return fields;
}

std::string internal::FormatToken(const token::Fields& fields) {
  const std::string start = fmt::format("{:016x}:{:08x}", fields.address, fields.size);
  if (!fields.peer.empty()) {
    return fmt::format("{}:{}:{:016x}:{:016x}:{}", start, kOwnForm, fields.incarnation,
                       fields.serial, ToHex(fields.peer));
  }
  return fmt::format("{}:{:08x}:{:04x}:{:06x}:{}:{}", start, fields.rkey, fields.lid,
                     fields.dct_number, fields.gid ? 1 : 0,
                     ToHex(fields.gid.value_or(std::array<uint8_t, 16>{})));
}

}  // namespace fenceline
