// What all C functions share: handles, checks of pointers, structs that grow, and the catching of
// exceptions.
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

static_assert(FL_NOT_STARTED == static_cast<int>(Status::Outcome::kNotStarted) &&
              FL_FATE_UNKNOWN == static_cast<int>(Status::Outcome::kUnknown));

inline fl_code SetError(fl_error* error, Code code, std::string_view message,
                        Status::Outcome outcome) noexcept {
  if (error != nullptr) {
    error->code = static_cast<fl_code>(code);
    error->message[message.copy(error->message, sizeof error->message - 1)] = '\0';
    error->outcome = static_cast<fl_fate>(outcome);
  }
  return static_cast<fl_code>(code);
}

// For callbacks. Only as much of it is written as the message needs.
struct CStatus : fl_error {
  explicit CStatus(const Status& status) {
    SetError(this, status.code(), status.message(), status.outcome());
  }  // NOLINT(*-member-init)
};

// `body` returns a Status, or nothing. It throws Error to refuse.
template <typename Body>
fl_code Guarded(fl_error* error, const Body& body) noexcept {
  try {
    Status status;
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
    } else {
      status = body();
    }
    return SetError(error, status.code(), status.message(), status.outcome());
  } catch (const Error& thrown) {
    return SetError(error, thrown.code(), thrown.what(), Status::Outcome::kNotStarted);
  } catch (const std::exception& thrown) {
    // Memory may run out after the work has started.
    return SetError(error, Code::kUnavailable, thrown.what(), Status::Outcome::kUnknown);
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

// A caller need not zero the padding at the end of a struct, so no later field may come to lie
// there.
#define FL_ENDS_WITH(Struct, field) \
  static_assert(offsetof(Struct, field) + sizeof(Struct::field) == sizeof(Struct))
FL_ENDS_WITH(fl_engine_options, max_peer_metrics);
FL_ENDS_WITH(fl_memory_options, dmabuf_offset);
FL_ENDS_WITH(fl_rpc_client_options, reserved);
FL_ENDS_WITH(fl_rpc_server_options, shards);
FL_ENDS_WITH(fl_rpc_call, size);
FL_ENDS_WITH(fl_transfer_options, context);
FL_ENDS_WITH(fl_batch, reserved);
FL_ENDS_WITH(fl_token_options, address);
FL_ENDS_WITH(fl_token_request, size);
#undef FL_ENDS_WITH

// No struct will grow beyond this, so a larger size was never set.
inline constexpr size_t kMaxStructBytes = 1024;

template <typename Struct>
inline constexpr size_t kBytesThroughSize = offsetof(Struct, size) + sizeof(size_t);

// As this release knows it: the caller's struct may be shorter, or longer.
template <typename Struct>
Struct ReadSized(const Struct* given, size_t size, const char* name) {
  if (size < kBytesThroughSize<Struct> || size > kMaxStructBytes || size % alignof(Struct) != 0) {
    Reject(std::string(name) + ": size is not set; start from zeros, and set it to sizeof");
  }
  Struct known{};
  std::memcpy(&known, given, std::min(size, sizeof known));
  const std::span all(reinterpret_cast<const unsigned char*>(given), size);
  if (std::ranges::any_of(all.subspan(std::min(size, sizeof known)), std::identity())) {
    throw Error({Code::kUnsupported, std::string(name) +
                                         ": a field is set that Fenceline " FENCELINE_VERSION
                                         " lacks; upgrade it"});
  }
  return known;
}

template <typename Options>
Options ReadOptions(const Options* given) {
  return given != nullptr ? ReadSized(given, given->size, "options") : Options{};
}

// For a call, a batch or a token request.
template <typename Operation>
Operation ReadOperation(const Operation* given, const char* name) {
  const size_t size = Given(given, name)->size;
  return ReadSized(given, size != 0 ? size : kBytesThroughSize<Operation>, name);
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
    const CStatus converted(status);
    function(context, &converted);
  };
}

}  // namespace fenceline::internal::c
