#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

namespace fenceline::internal {

class Core;

// An object of one engine that several hold: handles, lanes, queued outputs. The core frees it when
// the present call or event has been handled, so no method has to keep its own object alive.
class Counted {
 public:
  explicit Counted(Core& core) : core_(core) {}
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  virtual ~Counted() = default;

  Core& core() const { return core_; }
  void Ref() { ++references_; }
  void Unref() {
    if (--references_ == 0) FreeSoon();
  }

 private:
  friend class Core;
  [[gnu::cold]] void FreeSoon();

  Core& core_;
  uint32_t references_ = 0;
  bool awaits_freeing_ = false;
};

// Holds a Counted. `T` may be incomplete where the pointer is only copied or destroyed.
template <typename T>
class Shared {
 public:
  Shared() = default;
  Shared(std::nullptr_t) {}
  Shared(T& object) : object_(&object) { object_->Ref(); }
  Shared(const Shared& other) : object_(other.object_) {
    if (object_ != nullptr) object_->Ref();
  }
  Shared(Shared&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Shared& operator=(Shared other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Shared() {
    if (object_ != nullptr) object_->Unref();
  }

  T* get() const { return static_cast<T*>(object_); }
  T& operator*() const { return static_cast<T&>(*object_); }
  T* operator->() const { return &**this; }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  Counted* object_ = nullptr;
};

// The object lasts until the present call or event has been handled, and then while it is held.
template <typename T, typename... Args>
T& New(Args&&... args) {
  return *Shared<T>(*new T(std::forward<Args>(args)...));
}

}  // namespace fenceline::internal
