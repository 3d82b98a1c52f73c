#pragma once

#include <fenceline/bytes.h>

#include <cstddef>
#include <memory>
#include <span>

#include "transport/base/list.h"
#include "transport/core/loop.h"

namespace fenceline::internal {

// A transport's use of registered memory, from submission until the network is done with it.
class Loan : public ListNode<Loan> {
 public:
  // The owner wants the memory back. Cancel the work, and fence if need be.
  virtual void Recall() = 0;
  virtual bool ends_by_itself() const { return true; }

 protected:
  ~Loan() = default;
};

// What a Memory handle refers to. All but the accessors need the loop's lock.
class Registration {
 public:
  Registration(std::shared_ptr<Loop> loop, const MemoryRange& range, RegionId region, int numa_node)
      : loop_(std::move(loop)), range_(range), region_(region), numa_node_(numa_node) {}

  // The registration behind `memory`, if it is registered with `loop`.
  static Result<Registration*> Of(const Memory& memory, const Loop& loop);
  // The same, for a transport that may copy from it.
  static Result<Registration*> OfHost(const Memory& memory, const Loop& loop);

  Loop& loop() const { return *loop_; }
  const MemoryRange& range() const { return range_; }
  std::span<std::byte> bytes() const { return range_.bytes; }
  RegionId region() const { return region_; }
  int numa_node() const { return numa_node_; }
  bool ending() const { return ending_; }
  bool Contains(Bytes part) const;

  void Lend(Loan& loan) {
    loans_.PushBack(loan);
    ++loop_->loans();
  }
  void Return(Loan& loan) {
    loans_.Remove(loan);
    --loop_->loans();
  }

  // Blocks until every loan is returned, and deregisters.
  void End();

 private:
  void Recall(bool all);

  const std::shared_ptr<Loop> loop_;
  const MemoryRange range_;
  const RegionId region_;
  const int numa_node_;
  List<Loan> loans_;
  bool ending_ = false;
};

}  // namespace fenceline::internal
