#pragma once

#include <cstddef>
#include <utility>

#include "transport/base/check.h"

namespace fenceline::internal {

// Derive from ListNode<Tag> once for each kind of list that the object can be in. An object must
// leave its list before it is destroyed or moved.
template <typename Tag>
class ListNode {
 public:
  bool linked() const { return linked_; }

 private:
  template <typename, typename>
  friend class List;
  ListNode* previous_ = nullptr;
  ListNode* next_ = nullptr;
  bool linked_ = false;
};

// An intrusive queue: it owns nothing and allocates nothing.
template <typename T, typename Tag = T>
class List {
 public:
  List() = default;
  List(const List&) = delete;
  List& operator=(const List&) = delete;

  bool empty() const { return head_ == nullptr; }
  size_t size() const { return size_; }
  T* front() const { return static_cast<T*>(head_); }
  T* back() const { return static_cast<T*>(tail_); }
  static T* Next(T& item) { return static_cast<T*>(static_cast<Node&>(item).next_); }

  // It has read ahead, so the item in hand may leave the list. No other may.
  class Iterator {
   public:
    explicit Iterator(T* item) : item_(item), next_(item != nullptr ? Next(*item) : nullptr) {}
    T& operator*() const { return *item_; }
    Iterator& operator++() { return *this = Iterator(next_); }
    bool operator==(const Iterator& other) const { return item_ == other.item_; }

   private:
    T* item_;
    T* next_;
  };
  Iterator begin() const { return Iterator(front()); }
  Iterator end() const { return Iterator(nullptr); }

  void PushBack(T& item) {
    Node& node = item;
    FL_CHECK(!node.linked_);
    node.linked_ = true;
    node.previous_ = tail_;
    node.next_ = nullptr;
    (tail_ != nullptr ? tail_->next_ : head_) = &node;
    tail_ = &node;
    ++size_;
  }

  void PushFront(T& item) {
    Node& node = item;
    FL_CHECK(!node.linked_);
    node.linked_ = true;
    node.previous_ = nullptr;
    node.next_ = head_;
    (head_ != nullptr ? head_->previous_ : tail_) = &node;
    head_ = &node;
    ++size_;
  }

  // Leaves `other` empty.
  void Append(List& other) {
    if (other.empty()) return;
    other.head_->previous_ = tail_;
    (tail_ != nullptr ? tail_->next_ : head_) = std::exchange(other.head_, nullptr);
    tail_ = std::exchange(other.tail_, nullptr);
    size_ += std::exchange(other.size_, 0);
  }

  void Remove(T& item) {
    Node& node = item;
    FL_CHECK(node.linked_);
    node.linked_ = false;
    (node.previous_ != nullptr ? node.previous_->next_ : head_) = node.next_;
    (node.next_ != nullptr ? node.next_->previous_ : tail_) = node.previous_;
    --size_;
  }

  T* PopFront() {
    Node* node = head_;
    if (node == nullptr) return nullptr;
    node->linked_ = false;
    head_ = node->next_;
    (head_ != nullptr ? head_->previous_ : tail_) = nullptr;
    --size_;
    return static_cast<T*>(node);
  }

 private:
  using Node = ListNode<Tag>;
  Node* head_ = nullptr;
  Node* tail_ = nullptr;
  size_t size_ = 0;
};

}  // namespace fenceline::internal
