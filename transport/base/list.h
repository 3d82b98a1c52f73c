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
  bool linked() const { return next_ != nullptr; }

 private:
  template <typename, typename>
  friend class List;
  ListNode* previous_ = nullptr;
  ListNode* next_ = nullptr;
};

// An intrusive queue: it owns nothing and allocates nothing. It is a ring through `ends_`, so that
// no change has to branch.
template <typename T, typename Tag = T>
class List {
  using Node = ListNode<Tag>;

 public:
  List() { ends_.previous_ = ends_.next_ = &ends_; }
  List(const List&) = delete;
  List& operator=(const List&) = delete;

  bool empty() const { return size_ == 0; }
  size_t size() const { return size_; }
  T* front() const { return empty() ? nullptr : &ItemOf(ends_.next_); }
  T* back() const { return empty() ? nullptr : &ItemOf(ends_.previous_); }

  // It has read ahead, so the item in hand may leave the list. No other may.
  class Iterator {
   public:
    explicit Iterator(Node* node) : node_(node), next_(node->next_) {}
    T& operator*() const { return ItemOf(node_); }
    Iterator& operator++() { return *this = Iterator(next_); }
    bool operator==(const Node* end) const { return node_ == end; }

   private:
    Node* node_;
    Node* next_;
  };
  Iterator begin() const { return Iterator(ends_.next_); }
  const Node* end() const { return &ends_; }

  void PushBack(T& item) { Link(*ends_.previous_, item, ends_); }
  void PushFront(T& item) { Link(ends_, item, *ends_.next_); }

  // PushBack() for many, at less cost each. The list is whole again when this is destroyed.
  class Appender {
   public:
    explicit Appender(List& list) : list_(list), last_(list.ends_.previous_) {}
    Appender(const Appender&) = delete;
    Appender& operator=(const Appender&) = delete;
    ~Appender() {
      Join(*last_, list_.ends_);
      list_.size_ += count_;
    }

    void Add(Node& node) {
      Join(*std::exchange(last_, &node), node);
      ++count_;
    }

   private:
    List& list_;
    Node* last_;
    size_t count_ = 0;
  };

  // Leaves `other` empty.
  void Append(List& other) {
    if (other.empty()) return;
    Join(*ends_.previous_, *other.ends_.next_);
    Join(*other.ends_.previous_, ends_);
    Join(other.ends_, other.ends_);
    size_ += std::exchange(other.size_, 0);
  }

  void Remove(T& item) {
    Node& node = item;
    Join(*node.previous_, *std::exchange(node.next_, nullptr));
    --size_;
  }

  // It must not be empty.
  T& TakeFront() {
    T& item = ItemOf(ends_.next_);
    Remove(item);
    return item;
  }
  // The same for the first `count`, at less cost each. `use` must leave the list alone.
  template <typename Use>
  void TakeFront(size_t count, Use use) {
    Node* node = ends_.next_;
    for (size_t i = 0; i < count; ++i)
      use(ItemOf(std::exchange(node, std::exchange(node->next_, nullptr))));
    Join(ends_, *node);
    size_ -= count;
  }
  T* PopFront() { return empty() ? nullptr : &TakeFront(); }

 private:
  static T& ItemOf(Node* node) { return static_cast<T&>(*node); }
  static void Join(Node& first, Node& second) {
    first.next_ = &second;
    second.previous_ = &first;
  }
  void Link(Node& previous, Node& node, Node& next) {
    FL_CHECK(!node.linked());
    Join(previous, node);
    Join(node, next);
    ++size_;
  }

  Node ends_;
  size_t size_ = 0;
};

}  // namespace fenceline::internal
