#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace fenceline {

template <typename Signature>
class Callback;

// Like std::function, but move-only, and it allocates nothing for captures of up to 48 bytes.
template <typename... Args>
class Callback<void(Args...)> {
 public:
  Callback() = default;

  template <typename F>
    requires(!std::is_same_v<F, Callback> && std::is_invocable_v<F&, Args...>)
  Callback(F function) {
    // A null pointer or an empty std::function makes an empty Callback.
    if constexpr (std::is_pointer_v<F> ||
                  (std::is_constructible_v<bool, F> && !std::is_convertible_v<F, bool>)) {
      if (!function) return;
    }
    if constexpr (sizeof(F) <= kInlineBytes && alignof(F) <= alignof(void*) &&
                  std::is_nothrow_move_constructible_v<F>) {
      Store(std::move(function));
    } else {
      Store([boxed = std::make_unique<F>(std::move(function))](Args... args) {
        (*boxed)(std::forward<Args>(args)...);
      });
    }
  }

  Callback(Callback&& other) noexcept : storage_(other.storage_) { Take(other); }
  Callback& operator=(Callback&& other) noexcept {
    if (this != &other) {
      Reset();
      storage_ = other.storage_;
      Take(other);
    }
    return *this;
  }
  ~Callback() {
    if (relocate_ != nullptr) relocate_(storage_.data(), nullptr);
  }

  explicit operator bool() const { return call_ != nullptr; }
  void operator()(Args... args) { Forward(std::forward<Args>(args)...); }
  // The same, and spares a move.
  void Forward(Args&&... args) { call_(storage_.data(), std::forward<Args>(args)...); }
  // Calls it for the last time. It is empty from the start of that call, which must not assign to
  // it.
  void CallAndReset(Args... args) {
    const auto reset = [](Callback* self) { self->Reset(); };
    const std::unique_ptr<Callback, decltype(reset)> afterwards(this);
    std::exchange(call_, nullptr)(storage_.data(), std::forward<Args>(args)...);
  }

 private:
  static constexpr size_t kInlineBytes = 48;

  template <typename F>
  void Store(F function) {
    ::new (storage_.data()) F(std::move(function));
    call_ = [](void* self, Args&&... args) {
      (*std::launder(static_cast<F*>(self)))(std::forward<Args>(args)...);
    };
    if constexpr (!std::is_trivially_copyable_v<F>) {
      relocate_ = [](void* from, void* to) {
        F* source = std::launder(static_cast<F*>(from));
        if (to != nullptr) ::new (to) F(std::move(*source));
        std::destroy_at(source);
      };
    }
  }

  // Its bytes have been copied, which is enough for plain data.
  void Take(Callback& other) {
    call_ = std::exchange(other.call_, nullptr);
    if (other.relocate_ == nullptr) return;
    relocate_ = std::exchange(other.relocate_, nullptr);
    relocate_(other.storage_.data(), storage_.data());
  }

  void Reset() {
    call_ = nullptr;
    if (relocate_ != nullptr) std::exchange(relocate_, nullptr)(storage_.data(), nullptr);
  }

  alignas(void*) std::array<std::byte, kInlineBytes> storage_{};
  void (*call_)(void*, Args&&...) = nullptr;
  // Moves the function to `to`, if there is one, and destroys the original. Null for plain data.
  void (*relocate_)(void* from, void* to) = nullptr;
};

}  // namespace fenceline
