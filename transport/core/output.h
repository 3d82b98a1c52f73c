// How news leaves a state machine: as data, in a queue that the runtime empties afterwards.
#pragma once

#include <cstddef>
#include <cstdint>

#include "transport/base/list.h"
#include "transport/core/counted.h"

namespace fenceline::internal {

class Output;

// Where outputs go. The runtime derives from it.
struct Consumer {
  List<Output>& queue;
  size_t queued = 0;  // Of this consumer's, as several share a queue.
};

// Says that the object which derives from it has news. The consumer asks the object what that is.
class Output : public ListNode<Output> {
 public:
  // With no consumer the news is dropped. `owner` is held while the output is queued.
  Output(Consumer* consumer, Counted& owner, uint8_t kind = 0)
      : consumer(consumer), owner(owner), kind(kind) {}

  // One that is queued already keeps its place.
  void Emit() {
    if (linked() || consumer == nullptr) return;
    owner.Ref();
    ++consumer->queued;
    consumer->queue.PushBack(*this);
  }

  Consumer* consumer;
  Counted& owner;
  const uint8_t kind;  // Tells one machine's outputs apart.
};

}  // namespace fenceline::internal
