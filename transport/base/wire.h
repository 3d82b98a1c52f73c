// Little-endian fields, for everything that crosses the network.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

namespace fenceline::internal {

static_assert(std::endian::native == std::endian::little, "big-endian hosts are not supported");

template <typename T>
concept WireField = (std::is_integral_v<T> || std::is_enum_v<T>) && !std::is_same_v<T, bool>;

template <WireField T>
void Store(void* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

template <WireField T>
T Load(const void* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// Writer and Reader share their call syntax, so one function can describe a layout for both.
class Writer {
 public:
  explicit Writer(std::string& out) : out_(out) {}

  template <typename... Fields>
  void operator()(const Fields&... fields) {
    const size_t start = out_.size();
    out_.resize(start + (SizeOf(fields) + ... + 0));
    [[maybe_unused]] char* at = &out_[start];
    ((at = Put(at, fields)), ...);
  }

 private:
  template <WireField T>
  static size_t SizeOf(T value) {
    return sizeof value;
  }
  static size_t SizeOf(std::string_view text) { return sizeof(uint32_t) + text.size(); }

  template <WireField T>
  static char* Put(char* at, T value) {
    Store(at, value);
    return at + sizeof value;
  }
  static char* Put(char* at, std::string_view text) {
    at = Put(at, static_cast<uint32_t>(text.size()));
    return at + text.copy(at, text.size());
  }

  std::string& out_;
};

// A short input leaves the remaining fields as they were, and complete() false.
class Reader {
 public:
  explicit Reader(std::string_view in) : in_(in) {}

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (Get(fields), ...);
  }

  bool ok() const { return ok_; }
  // Every field was there, and nothing is left over.
  bool complete() const { return ok_ && in_.empty(); }

 private:
  template <WireField T>
  void Get(T& value) {
    const std::string_view bytes = Next(sizeof value);
    if (ok_) value = Load<T>(bytes.data());
  }
  void Get(std::string_view& text) {
    uint32_t size = 0;
    Get(size);
    text = Next(size);
  }
  [[gnu::always_inline]] std::string_view Next(size_t size) {
    ok_ = ok_ && size <= in_.size();
    if (!ok_) return {};
    const std::string_view bytes = in_.substr(0, size);
    in_.remove_prefix(size);
    return bytes;
  }

  std::string_view in_;
  bool ok_ = true;
};

template <typename... Fields>
std::string Encode(const Fields&... fields) {
  std::string out;
  Writer{out}(fields...);
  return out;
}

template <typename... Fields>
bool Decode(std::string_view in, Fields&... fields) {
  Reader reader(in);  // NOLINT(misc-const-correctness): it misses the call in a template.
  reader(fields...);
  return reader.complete();
}

}  // namespace fenceline::internal
