#pragma once

#include <deque>
#include <utility>

namespace fenceline::internal {

// Objects that are used again, with their storage. They never move, and it allocates only while it
// grows. The last one given back is the first one taken, so few of them are touched.
template <typename T>
class Pool {
 public:
  // `args` are for the constructor, if there is no free one.
  template <typename... Args>
  T& Take(Args&&... args) {
    if (free_ == nullptr) return Grow(std::forward<Args>(args)...);
    return *std::exchange(free_, free_->next_free);
  }
  void Give(T& item) {
    Node& node = static_cast<Node&>(item);
    node.next_free = std::exchange(free_, &node);
  }

  // Of all that it has made, free or not.
  size_t size() const { return size_; }
  T& operator[](size_t index) { return nodes_[index]; }
  bool has_free() const { return free_ != nullptr; }

 private:
  struct Node final : T {
    using T::T;
    Node* next_free = nullptr;
  };

  template <typename... Args>
  [[gnu::noinline]] T& Grow(Args&&... args) {
    T& item = nodes_.emplace_back(std::forward<Args>(args)...);
    ++size_;
    return item;
  }

  std::deque<Node> nodes_;
  size_t size_ = 0;
  Node* free_ = nullptr;
};

}  // namespace fenceline::internal
