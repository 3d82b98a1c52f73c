// Completion queues and channels.
#include <sched.h>

#include <bit>

#include "soft/nic/api/common.h"

namespace fenceline::nic {
namespace {

constexpr uint64_t kTimestamps =
    IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

// Hands up to `most` completions to `take`. Negative once a ruined queue is empty.
template <typename Take>
int PollInto(CompletionQueue& queue, int most, const Take& take) {
  int count = 0;
  bool yields = false;
  {
    const Entered machine(queue.context);
    if (queue.size() < static_cast<size_t>(most)) machine->Poll();
    for (Completion completion; count < most && queue.Pop(completion);) {
      // libefa consumes the entry of a queue pair that is gone, and reports an error for it.
      if (completion.pair == nullptr && machine->profile().is_efa())
        return count > 0 ? count : -EINVAL;
      if (completion.serial == 0) {
        machine->buffers().CompareAll();
      } else if (completion.pair != nullptr) {
        machine->buffers().OnPolled(*completion.pair, completion.serial);
      }
      take(count++, completion);
    }
    if (count == 0 && queue.ruined()) return -EOVERFLOW;
    yields = count == 0 && machine->ShouldYield();
  }
  if (yields) sched_yield();
  return count;
}

int PollPlain(ibv_cq* queue, int most, ibv_wc* entries) {
  return PollInto(CompletionQueue::Of(queue), most, [&](int index, const Completion& completion) {
    entries[index] = completion.entry;
  });
}

int NextPoll(ibv_cq_ex* queue) {
  CompletionQueue& own = CompletionQueue::Of(queue);
  const int count = PollInto(own, 1, [&](int /*index*/, const Completion& completion) {
    own.current = completion;
    own.wr_id = completion.entry.wr_id;
    own.status = completion.entry.status;
  });
  return count > 0 ? 0 : count == 0 ? ENOENT : -count;
}

int StartPoll(ibv_cq_ex* queue, ibv_poll_cq_attr* attributes) {
  if (attributes != nullptr && attributes->comp_mask != 0) {
    return Refuse(EINVAL, "ibv_start_poll: comp_mask must be zero");
  }
  std::unique_lock polling(CompletionQueue::Of(queue).polling);
  const int error = NextPoll(queue);
  if (error == 0) polling.release();
  return error;
}

template <typename Value, auto kField>
Value ReadField(ibv_cq_ex* queue) {
  return CompletionQueue::Of(queue).current.entry.*kField;
}

void InstallReaders(CompletionQueue& queue) {
  queue.start_poll = StartPoll;
  queue.next_poll = NextPoll;
  queue.end_poll = [](ibv_cq_ex* own) { CompletionQueue::Of(own).polling.unlock(); };
  queue.read_opcode = ReadField<ibv_wc_opcode, &ibv_wc::opcode>;
  queue.read_vendor_err = ReadField<uint32_t, &ibv_wc::vendor_err>;
  queue.read_byte_len = ReadField<uint32_t, &ibv_wc::byte_len>;
  queue.read_imm_data = ReadField<__be32, &ibv_wc::imm_data>;
  queue.read_qp_num = ReadField<uint32_t, &ibv_wc::qp_num>;
  queue.read_src_qp = ReadField<uint32_t, &ibv_wc::src_qp>;
  queue.read_wc_flags = ReadField<unsigned, &ibv_wc::wc_flags>;
  queue.read_slid = ReadField<uint32_t, &ibv_wc::slid>;
  queue.read_sl = ReadField<uint8_t, &ibv_wc::sl>;
  queue.read_dlid_path_bits = ReadField<uint8_t, &ibv_wc::dlid_path_bits>;
  queue.read_completion_ts = queue.read_completion_wallclock_ns = [](ibv_cq_ex* own) {
    return CompletionQueue::Of(own).current.time;
  };
}

int RequestNotification(ibv_cq* queue, int solicited_only) {
  const Entered machine(queue->context);
  CompletionQueue::Of(queue).Arm(solicited_only != 0);
  return 0;
}

// It rounds up as real NICs do. Zero if it refuses.
int GrantEntries(uint32_t entries) {
  if (entries >= 1 && entries <= kMaxCompletionEntries) {
    return static_cast<int>(std::bit_ceil(entries + 1) - 1);
  }
  Refuse(EINVAL, "a completion queue has 1 to {} entries, not {}", kMaxCompletionEntries,
         static_cast<int>(entries))
      .MinusOne();
  return 0;
}

}  // namespace

void InstallCompletionFunctions(Context& context) {
  context.context.ops.poll_cq = PollPlain;
  context.context.ops.req_notify_cq = RequestNotification;
  context.create_cq_ex = CreateCompletionQueue;
}

ibv_cq_ex* CreateCompletionQueue(ibv_context* context, ibv_cq_init_attr_ex* attributes) {
  AdoptAfterFork(context);
  const Command machine(context);
  if (const int error = machine.RefuseIfGone()) return Refused{error};
  const uint64_t fields = IBV_WC_STANDARD_FLAGS | (machine->profile().is_efa() ? 0 : kTimestamps);
  const uint32_t flags =
      (attributes->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ? attributes->flags : 0;
  if ((attributes->wc_flags & ~fields) != 0 ||
      (attributes->comp_mask & ~IBV_CQ_INIT_ATTR_MASK_FLAGS) != 0 ||
      (flags & ~(IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN)) != 0) {
    return Unsupported("a completion queue with these flags");
  }
  if (const int error = CheckHugePages(machine->profile(), "MLX_CQ_ALLOC_TYPE"))
    return Refused{error};
  const int entries = GrantEntries(attributes->cqe);
  if (entries == 0) return nullptr;
  if (attributes->comp_vector >= kCompletionVectors) {
    return Refuse(EINVAL, "comp_vector must be below {}", kCompletionVectors);
  }
  if (const int error = machine->RefuseCreation(internal::Fault::kResourceError); error != 0) {
    return Refused{error};
  }
  auto* queue = new CompletionQueue;
  queue->context = context;
  queue->channel = attributes->channel;
  queue->cq_context = attributes->cq_context;
  queue->cqe = entries;
  queue->stamps_time = (attributes->wc_flags & kTimestamps) != 0;
  queue->handle = queue->number = machine->NextSerial() & 0xffffff;
  queue->ignores_overrun = (flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN) != 0;
  InstallReaders(*queue);
  if (queue->channel != nullptr) ++queue->channel->refcnt;
  ++Context::Of(context).queues;
  return queue;
}

extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  AdoptAfterFork(context);
  auto channel = std::make_unique<CompletionChannel>();
  if (!channel->queue.counter) return Refuse(errno, "cannot make an event descriptor");
  channel->context = context;
  channel->fd = channel->queue.counter.get();
  const Entered machine(context);
  if (const int error = machine.RefuseIfGone()) return Refused{error};
  ++Context::Of(context).queues;
  return channel.release();
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const Entered machine(channel->context);
  if (channel->refcnt > 0) {
    if (machine.is_gone()) machine->KeepUndestroyed(channel);
    return Refuse(EBUSY, "ibv_destroy_comp_channel: {} queues still use it", channel->refcnt);
  }
  --Context::Of(channel->context).queues;
  delete static_cast<CompletionChannel*>(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user, ibv_comp_channel* channel,
                      int vector) {
  ibv_cq_init_attr_ex attributes{};
  attributes.cqe = entries;
  attributes.cq_context = user;
  attributes.channel = channel;
  attributes.comp_vector = vector;
  return ibv_cq_ex_to_cq(CreateCompletionQueue(context, &attributes));
}

int ibv_resize_cq(ibv_cq* queue, int entries) {
  const Command machine(queue->context);
  if (const int error = machine.RefuseIfGone()) return error;
  CompletionQueue& own = CompletionQueue::Of(queue);
  const int granted = GrantEntries(entries);
  if (granted == 0) return EINVAL;
  if (static_cast<size_t>(entries) < own.size()) {
    return Refuse(EINVAL, "ibv_resize_cq: the queue holds {} entries", own.size());
  }
  own.cqe = granted;
  return 0;
}

int ibv_destroy_cq(ibv_cq* queue) {
  CompletionQueue& own = CompletionQueue::Of(queue);
  Command machine(own.context);
  if (const int error = machine.RefuseDestruction(queue)) return error;
  if (const int error = CheckHandle("ibv_destroy_cq", own.handle, own.number)) return error;
  if (own.users > 0)
    return Refuse(EBUSY, "ibv_destroy_cq: a queue pair still uses it; destroy that first");
  own.Disarm();
  machine->DropEvents(own.context, queue);
  if (auto* channel = static_cast<CompletionChannel*>(own.channel)) {
    if (!machine->abandoned()) channel->queue.Drop([&](ibv_cq* each) { return each == queue; });
    machine.AwaitAcknowledgements("ibv_destroy_cq", own.comp_events_given,
                                  own.comp_events_completed);
    --channel->refcnt;
  }
  machine.AwaitAcknowledgements("ibv_destroy_cq", own.async_events_given,
                                own.async_events_completed);
  --Context::Of(own.context).queues;
  delete &own;
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** queue, void** user) {
  for (eventfd_t one = 0; eventfd_read(channel->fd, &one) == 0;) {
    const Entered machine(channel->context);
    std::deque<ibv_cq*>& events = static_cast<CompletionChannel*>(channel)->queue.events;
    if (events.empty()) continue;
    *queue = events.front();
    events.pop_front();
    CompletionQueue& own = CompletionQueue::Of(*queue);
    *user = own.cq_context;
    ++own.comp_events_given;
    return 0;
  }
  return -1;
}

void ibv_ack_cq_events(ibv_cq* queue, unsigned count) {
  CompletionQueue& own = CompletionQueue::Of(queue);
  Entered(own.context).Acknowledge(own.comp_events_completed, count);
}

}  // extern "C"
}  // namespace fenceline::nic
