#include "soft/nic/completion_queue.h"

#include <algorithm>
#include <chrono>

#include "soft/nic/log.h"
#include "soft/nic/machine.h"
#include "soft/nic/queue_pair.h"

namespace fenceline::nic {

void CompletionQueue::Push(const Completion& completion, bool solicited) {
  if (ruined_) return;
  Machine& machine = *Context::Of(context).machine;
  // An EFA queue is several, each of the size that it reports.
  if (count_ >= static_cast<size_t>(cqe) * (machine.profile().is_efa() ? 2 : 1)) {
    Report(
        ignores_overrun ? Bug::kNone : Bug::kOverrun,
        "the completion of wr_id {} on queue pair {:#x} is lost: its completion queue has overrun "
        "its {} entries; poll it sooner, or make it larger",
        completion.entry.wr_id, completion.entry.qp_num, cqe);
    // EFA has no guard against it.
    if (ignores_overrun || machine.profile().is_efa())
      return completion.pair->sender().Release(completion.slots);
    ruined_ = true;
    machine.Raise(context, {.element = {.cq = plain()}, .event_type = IBV_EVENT_CQ_ERR});
    machine.NoteOverrun();
    return;
  }
  if (count_ == ring_.size()) {
    std::rotate(ring_.begin(), ring_.begin() + std::exchange(first_, 0), ring_.end());
    ring_.resize(std::max<size_t>(16, ring_.size() * 2));
  }
  Completion& stored = At(count_++) = completion;
  if (stamps_time) stored.time = std::chrono::system_clock::now().time_since_epoch() / Duration(1);
  const bool wanted = solicited || completion.entry.status != IBV_WC_SUCCESS;
  if (armed_ == Armed::kNo || (armed_ == Armed::kSolicited && !wanted)) return;
  Disarm();
  if (!machine.abandoned()) static_cast<CompletionChannel*>(channel)->queue.Push(plain());
}

bool CompletionQueue::Pop(Completion& completion) {
  if (count_ == 0) return false;
  completion = At(0);
  first_ = (first_ + 1) & (ring_.size() - 1);
  --count_;
  if (completion.pair != nullptr) completion.pair->sender().Release(completion.slots);
  return true;
}

void CompletionQueue::Forget(const QueuePair& pair, bool erase) {
  size_t kept = 0;
  for (size_t i = 0; i < count_; ++i) {
    if (At(i).pair == &pair && erase) continue;
    if (At(i).pair == &pair) At(i).pair = nullptr;
    At(kept++) = At(i);
  }
  count_ = kept;
}

void CompletionQueue::Arm(bool solicited_only) {
  if (channel == nullptr) return;
  const Armed before = armed_;
  armed_ = std::max(armed_, solicited_only ? Armed::kSolicited : Armed::kAny);
  if (before == Armed::kNo) Context::Of(context).machine->NoteArmed();
}

void CompletionQueue::Disarm() {
  if (std::exchange(armed_, Armed::kNo) != Armed::kNo) Context::Of(context).machine->NoteDisarmed();
}

}  // namespace fenceline::nic
