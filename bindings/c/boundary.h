// What all C functions share: handles, checks of pointers, and the wall that stops exceptions.
#pragma once

#include <fenceline/c.h>
#include <fenceline/fenceline.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <list>
#include <mutex>
#include <new>
#include <optional>

struct fl_engine {
  fenceline::Engine object;
  std::optional<fenceline::Runner> runner = {};
  std::mutex mutex = {};
  std::list<std::string> addresses = {};
};

struct fl_memory {
  fenceline::Memory object;
};

namespace fenceline::internal::c {

static_assert(FL_STALE == static_cast<int>(Code::kStale));

inline fl_code Tell(fl_error* error, Code code, std::string_view message) noexcept {
  if (error != nullptr) {
    error->code = static_cast<fl_code>(code);
    error->message[message.copy(error->message, sizeof error->message - 1)] = '\0';
  }
  return static_cast<fl_code>(code);
}

// For callbacks. Only as much of it is written as the message needs.
struct Told : fl_error {
  explicit Told(const Status& status) {
    Tell(this, status.code(), status.message());
  }  // NOLINT(*-member-init)
};

// `body` returns a Status, or nothing, or throws.
template <typename Body>
fl_code Guarded(fl_error* error, const Body& body) noexcept {
  try {
    Status status;
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else {
      status = body();
    }
    return Tell(error, status.code(), status.message());
  } catch (const Error& thrown) {
    return Tell(error, thrown.code(), thrown.what());
  } catch (const std::exception& thrown) {
    return Tell(error, Code::kUnavailable, thrown.what());
  }
}

// For the functions that have no code to return.
template <typename Value, typename Body>
Value Or(Value fallback, const Body& body) noexcept {
  Guarded(nullptr, [&] { fallback = body(); });
  return fallback;
}

[[noreturn]] inline void Reject(const std::string& message) {
  throw Error({Code::kInvalidArgument, message});
}

template <typename T>
T* Given(T* pointer, const char* name) {
  if (pointer == nullptr) Reject(std::string(name) + " is NULL; give one");
  return pointer;
}

template <typename T>
std::span<const T> Listed(const T* first, size_t count, const char* name) {
  return {count > 0 ? Given(first, name) : first, count};
}

inline Bytes BytesAt(const void* data, size_t bytes, const char* name) {
  return {bytes > 0 ? Given(data, name) : data, bytes};
}

// `make` returns the Result of what the handle holds.
template <typename Handle, typename Make>
fl_code Create(Handle** handle, fl_error* error, const Make& make) noexcept {
  return Guarded(error, [&] {
    *Given(handle, "the place for the handle") = nullptr;
    *handle = new Handle{make().value()};
  });
}

// As this release knows them: a caller's struct may be shorter, or longer.
template <typename Options>
Options Read(const Options* given) {
  Options options{};
  if (given == nullptr) return options;
  if (given->size < sizeof given->size) Reject("the options' size is not set; set it to sizeof");
  std::memcpy(&options, given, std::min(given->size, sizeof options));
  const std::span all(reinterpret_cast<const unsigned char*>(given), given->size);
  if (std::ranges::any_of(all.subspan(std::min(all.size(), sizeof options)), std::identity())) {
    throw Error({Code::kUnsupported,
                 "an option is set that Fenceline " FENCELINE_VERSION " lacks; upgrade it"});
  }
  return options;
}

// Zero and NULL leave the default.
template <typename Field, typename Value>
void Override(Field& field, Value value) {
  if (value) field = Field(value);
}

template <typename Enum, typename Value>
Enum Chosen(const Value& value, int first, int last, const char* name) {
  // In C++ the enum cannot hold what C may have put there.
  int number = 0;
  std::memcpy(&number, &value, sizeof number);
  if (number < first || number > last)
    Reject(std::to_string(number) + " is no " + name + "; use its constants");
  return static_cast<Enum>(number);
}

inline transfer::Op OpOf(const fl_op& op) {
  return Chosen<transfer::Op>(op, FL_WRITE, FL_READ, "fl_op");
}

inline transfer::Access AccessOf(const fl_access& access) {
  return Chosen<transfer::Access>(access, FL_ACCESS_READ, FL_ACCESS_READ_WRITE, "fl_access");
}

template <typename Handle>
auto* ObjectOf(const Handle* handle) {
  return handle != nullptr ? &handle->object : nullptr;
}

// For the caller to free. It ends with a zero byte.
inline void* Copied(Bytes bytes) {
  auto* copy = static_cast<std::byte*>(std::malloc(bytes.size() + 1));
  if (copy == nullptr) throw std::bad_alloc();
  *std::ranges::copy(bytes, copy).out = std::byte{0};
  return copy;
}

inline Callback<void()> Plain(void (*function)(void*), void* context) {
  if (function == nullptr) return {};
  return [=] { function(context); };
}

inline Callback<void(const Status&)> WithStatus(void (*function)(void*, const fl_error*),
                                                void* context) {
  if (function == nullptr) return {};
  return [=](const Status& status) {
    const Told told(status);
    function(context, &told);
  };
}

}  // namespace fenceline::internal::c
