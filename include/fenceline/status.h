// How Fenceline reports failure: a code to act on, and a message with the cause and the remedy.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace fenceline {

// Classified by what the caller should do. The values travel between peers and never change.
enum class Code : uint8_t {
  kOk = 0,
  kInvalidArgument = 1,  // Correct the call.
  kUnsupported = 2,      // Choose another device.
  kUnavailable = 3,      // A resource or a peer is missing for now. Try later.
  kBusy = 4,             // Back-pressure. Try again when earlier work has finished.
  kTimeout = 5,          // The deadline passed.
  kCancelled = 6,        // By the caller, or because the object was destroyed.
  kRefused = 7,          // The peer's epoch, deployment, secret or configuration differs.
  kInterrupted = 8,      // The lane broke. It is being rebuilt; new work waits for that.
  kHandlerFailed = 9,    // The peer's application reported an error.
  kClosed = 10,          // The object or its engine is gone.
  kStale = 11,           // The peer has restarted, or has taken its memory back. Open it again.
};

std::string_view ToString(Code code);

class [[nodiscard]] Status {
 public:
  // What became of an operation at its peer.
  enum class Outcome : uint8_t {
    kDone,        // The peer has finished with it: with success, or with an error of its own.
    kNotStarted,  // It had no effect, and never will. A retry is safe.
    kUnknown,     // Any part of it may have taken effect, or may still.
  };

  Status() = default;
  Status(Code code, std::string message, int vendor_code = 0)
      : code_(code),
        outcome_(code == Code::kOk ? Outcome::kDone : Outcome::kNotStarted),
        vendor_code_(vendor_code),
        message_(std::move(message)) {}
  Status(Status status, Outcome outcome) : Status(std::move(status)) { outcome_ = outcome; }

  bool ok() const { return code_ == Code::kOk; }
  Code code() const { return code_; }
  const std::string& message() const { return message_; }
  // Of the call, batch, zero-copy message, stream or token request that this answers. If the call
  // that would start it fails, it is not started.
  Outcome outcome() const { return outcome_; }
  // The errno or provider code behind the failure, or 0. For diagnosis only.
  int vendor_code() const { return vendor_code_; }

 private:
  Code code_ = Code::kOk;
  Outcome outcome_ = Outcome::kDone;
  int vendor_code_ = 0;
  std::string message_;
};

std::string_view ToString(Status::Outcome outcome);

// Thrown by Result::value(), and in tests by a sim::Node that is down.
class Error : public std::runtime_error {
 public:
  explicit Error(const Status& status)
      : std::runtime_error(status.message()), code_(status.code()) {}
  Code code() const { return code_; }

 private:
  Code code_;
};

// A value, or the reason why there is none. Every way to the value throws Error if there is none.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status status) : status_(std::move(status)) {}

  bool ok() const { return value_.has_value(); }
  const Status& status() const { return status_; }

  T& value() & { return Checked(*this); }
  const T& value() const& { return Checked(*this); }
  T value() && { return std::move(Checked(*this)); }
  T& operator*() { return value(); }
  const T& operator*() const { return value(); }
  T* operator->() { return &value(); }
  const T* operator->() const { return &value(); }

 private:
  template <typename Self>
  static auto& Checked(Self& self) {
    if (!self.value_.has_value()) throw Error(self.status_);
    return *self.value_;
  }

  Status status_;
  std::optional<T> value_;
};

}  // namespace fenceline
