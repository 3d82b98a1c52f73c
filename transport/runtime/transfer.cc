#include "transport/runtime/transfer.h"

#include <algorithm>

#include "transport/base/errors.h"
#include "transport/runtime/driver.h"
#include "transport/transfer/agent.h"

namespace fenceline {
namespace internal {

struct PreparedPlan final : Counted, BatchPlan {
  using Counted::Counted;
};

class HostedExposure final : public Exposure {
 public:
  using Exposure::Exposure;
  Callback<void()> on_safe;
};

namespace {

struct PendingBatch : BatchRecord, Completion<transfer::Report> {
  using BatchRecord::BatchRecord;
  BatchPlan own_plan;
  Shared<PreparedPlan> prepared;
};

}  // namespace

class TransferDriver final
    : public Hosted<TransferAgent, decltype(transfer::AgentOptions::on_notification)> {
 public:
  using Hosted::Hosted;

  Status Plan(const transfer::Batch& batch, BatchPlan& plan) const {
    return TransferAgent::Plan(batch, SegmentOf(batch), plan);
  }

  // `source` is a Batch or a PreparedPlan. The callbacks are taken only if it succeeds.
  template <typename Source>
  Result<transfer::BatchId> Submit(Source& source, Callback<void(const transfer::Report&)>& on_done,
                                   Callback<void(const Status&)>& on_failure) {
    PendingBatch& batch = TakeRecord(this);
    if (Status status =
            on_done ? Start(batch, source, core().After(source.timeout)) : EmptyCallback("on_done");
        !status.ok()) {
      if (status.code() != Code::kBusy) NoteRefusal(source, status);
      Recycle(batch);
      return status;
    }
    batch.on_done = std::move(on_done);
    batch.on_failure = std::move(on_failure);
    return transfer::BatchId{batch.id.Pack()};
  }

  Status Run(const transfer::Batch& source, transfer::Report& report) {
    const TimePoint deadline = core().After(source.timeout);
    PendingBatch& batch = TakeRecord(nullptr);
    Status status = Plan(source, batch.own_plan);
    if (status.ok()) {
      const BatchPlan& plan = batch.own_plan;
      status = RunBlocking(
          loop(), deadline,
          [&] {
            return has_room() || closed() || plan.memory->ending() || !plan.segment->ended.ok();
          },
          [&] {
            return plan.memory->ending() ? Status(Code::kCancelled, "its memory was destroyed")
                                         : TransferAgent::Submit(batch, plan, deadline);
          },
          [&] { return batch.released(); });
    }
    status.ok() ? void(report = std::move(batch.answer)) : NoteRefusal(source, status);
    Recycle(batch);
    return status;
  }

 private:
  static SegmentState* SegmentOf(const transfer::Batch& batch) {
    const auto* segment = batch.segment != nullptr ? &Access::handle(*batch.segment) : nullptr;
    return segment != nullptr && *segment ? &**segment : nullptr;
  }
  static SegmentState* SegmentOf(const BatchPlan& plan) { return plan.segment.get(); }

  // A caller that only logs the error must not go on to announce what it has not sent.
  template <typename Source>
  [[gnu::cold]] void NoteRefusal(const Source& source, const Status& refusal) const {
    SegmentState* segment = source.more ? SegmentOf(source) : nullptr;
    if (segment != nullptr && segment->agent.get() == this) segment->series.OnRefused(refusal);
  }

  PendingBatch& TakeRecord(Consumer* consumer) {
    PendingBatch& batch = records_.Take(*this);
    batch.consumer = consumer;
    return batch;
  }

  Status Start(PendingBatch& batch, const transfer::Batch& source, TimePoint deadline) {
    const Status status = Plan(source, batch.own_plan);
    return status.ok() ? TransferAgent::Submit(batch, batch.own_plan, deadline) : status;
  }

  Status Start(PendingBatch& batch, PreparedPlan& plan, TimePoint deadline) {
    batch.prepared = plan;
    return TransferAgent::Submit(batch, plan, deadline);
  }

  void Recycle(PendingBatch& batch) {
    batch.prepared = nullptr;
    batch.own_plan.memory = nullptr;
    batch.own_plan.segment = nullptr;
    records_.Give(batch);
  }

  void Deliver(Output& output) override {
    if (output.kind == kBatch) {
      auto& batch = static_cast<PendingBatch&>(output);
      if (batch.Deliver(*this, batch, batch.answer)) Recycle(batch);
    } else if (output.kind == kExposureReturned) {
      CallOnce(*this, static_cast<HostedExposure&>(output).on_safe);
    } else {
      Notify(static_cast<Delivery&>(output));
    }
  }

  // The answer follows the callback, because the initiator may then write to the same bytes again.
  void Notify(Delivery& delivery) {
    if (!delivery.Begin()) return;
    bool returned = !callbacks;
    if (callbacks) {
      CallUser([&, name = std::move(delivery.name), payload = std::move(delivery.payload)] {
        callbacks({.exposure = name, .payload = payload, .delivery = &delivery});
        returned = true;
      });
    }
    if (!delivery.deferred) delivery.Settle(returned ? Seen::kYes : Seen::kNotHandled);
  }

  Pool<PendingBatch> records_;
};

namespace {

template <Entering kHow, typename Begin>
Result<transfer::Exposure> NewExposure(transfer::Agent& agent, const Begin& begin) {
  return Enter<kHow>(Access::handle(agent), [&](TransferDriver& driver, Loop& loop) {
    auto& exposure = New<HostedExposure>(driver);
    if (const Status status = begin(exposure); !status.ok())
      return Result<transfer::Exposure>(status);
    return Result(
        Access::Wrap<transfer::Exposure>(loop, exposure, [](Loop& loop, Exposure& exposure) {
          exposure.OnWanted();
          loop.Await(kNever, [&] { return !exposure.lent(); });
        }));
  });
}

}  // namespace

Result<transfer::Exposure> LendPagesOf(transfer::Agent& agent, const Memory& memory,
                                       std::optional<Bytes> part, size_t page_bytes,
                                       std::span<const uint32_t> pages, transfer::Access access) {
  return NewExposure<Entering::kQuiet>(agent, [&](Exposure& exposure) {
    return exposure.LendPages(memory, page_bytes, pages, access, part);
  });
}

}  // namespace internal

namespace transfer {

using internal::Enter;
using internal::Entering;
using internal::Loop;
using internal::SegmentState;
using internal::TransferDriver;

Result<std::vector<Block>> Pages(size_t page_bytes, std::span<const uint32_t> local,
                                 std::span<const uint32_t> remote) {
  if (local.size() != remote.size() || page_bytes > UINT32_MAX) {
    return internal::Failure(Code::kInvalidArgument,
                             "there are {} local and {} remote pages of {} bytes; give as many of "
                             "each, of less than 4 GiB",
                             local.size(), remote.size(), page_bytes);
  }
  std::vector<Block> blocks(local.size());
  for (size_t i = 0; i < blocks.size(); ++i) {
    blocks[i] = {
        .local = local[i] * page_bytes, .remote = remote[i] * page_bytes, .bytes = page_bytes};
  }
  return blocks;
}

const std::string& Exposure::name() const {
  static const std::string none;
  return handle_ ? handle_->name() : none;
}

Status Exposure::TakeBack(Callback<void()> on_safe) {
  return Enter(handle_, [&](internal::HostedExposure& exposure) {
    Status status = on_safe ? exposure.TakeBack() : internal::EmptyCallback("on_safe");
    if (status.ok()) exposure.on_safe = std::move(on_safe);
    return status;
  });
}

Status Segment::WaitUntilReady(Duration timeout) {
  return Enter(handle_, [&](SegmentState& segment, Loop& loop) {
    const auto ended = [&] {
      return segment.agent->closed() ? internal::AgentClosed() : segment.ended;
    };
    if (!ended().ok()) return ended();
    internal::Destination& destination = *segment.destination;
    destination.Enter();
    Status status = internal::AwaitReadiness(loop, timeout, [&](bool is_last) {
      return ended().ok() ? destination.Readiness(segment, is_last) : ended();
    });
    destination.Leave();
    return status;
  });
}

std::optional<uint64_t> Segment::size(size_t region) const {
  if (!handle_) return std::nullopt;
  const Loop::QuietLock lock(handle_.loop());
  return region < handle_->sizes.size() ? std::optional(handle_->sizes[region]) : std::nullopt;
}

std::optional<size_t> Segment::regions() const {
  if (!handle_) return std::nullopt;
  const Loop::QuietLock lock(handle_.loop());
  return handle_->sizes.empty() ? std::nullopt : std::optional(handle_->sizes.size());
}

void Segment::FailSeries(const Status& reason) const {
  Enter(handle_, [&](SegmentState& segment) { segment.series.OnRefused(reason); });
}

Receipt Notification::Defer() const {
  if (delivery == nullptr) return {};
  return Enter(&static_cast<internal::Driver*>(delivery->consumer)->loop(), [&](Loop& loop) {
    if (std::exchange(delivery->deferred, true)) return Receipt();
    return internal::Access::Wrap<Receipt>(loop, *delivery, [](Loop&, internal::Delivery& dropped) {
      dropped.Settle(internal::Seen::kNotHandled);
    });
  });
}

void Receipt::Confirm() {
  Enter(handle_, [&](internal::Delivery& delivery) {
    delivery.Settle(internal::Seen::kYes);
    internal::Access::Unbind(handle_);
  });
}

Result<Agent> Agent::Start(Engine& engine, AgentOptions options) {
  auto on_notification = std::exchange(options.on_notification, {});
  return Enter(engine, [&](Loop& loop) -> Result<Agent> {
    auto& agent = internal::New<TransferDriver>(loop, std::move(options));
    if (Status status = agent.TransferAgent::Start(); !status.ok()) return status;
    agent.callbacks = std::move(on_notification);
    return internal::Access::Wrap<Agent>(loop, agent, [](Loop&, TransferDriver& ending) {
      ending.Shutdown();
      ending.WaitUntilEnded([&] { return ending.idle(); });
    });
  });
}

Result<Exposure> Agent::Expose(std::string_view name, const Memory& memory, Access access) {
  return internal::NewExposure<Entering::kTimed>(*this, [&](internal::Exposure& exposure) {
    return exposure.Expose(name, memory, access, std::nullopt);
  });
}

Result<Exposure> Agent::Expose(std::string_view name, const Memory& memory, Access access,
                               Bytes part) {
  return internal::NewExposure<Entering::kTimed>(*this, [&](internal::Exposure& exposure) {
    return exposure.Expose(name, memory, access, part);
  });
}

Result<Exposure> Agent::Lend(const Memory& memory, size_t page_bytes,
                             std::span<const uint32_t> pages, Access access) {
  return internal::LendPagesOf(*this, memory, std::nullopt, page_bytes, pages, access);
}

Result<Segment> Agent::Open(std::string_view address, std::string_view name) {
  return Enter<Entering::kQuiet>(
      handle_, [&](TransferDriver& agent, Loop& loop) -> Result<Segment> {
        const Result<SegmentState*> opened = agent.Open(address, name);
        if (!opened.ok()) return opened.status();
        return internal::Access::Wrap<Segment>(loop, **opened, [](Loop&, SegmentState& segment) {
          const Status reason(Code::kCancelled, "the Segment was destroyed");
          if (segment.destination != nullptr) return segment.destination->End(segment, reason);
          for (internal::BatchRecord& batch : segment.batches) batch.Fail(reason);
        });
      });
}

Result<BatchId> Agent::Submit(const Batch& batch, Callback<void(const Report&)> on_done,
                              Callback<void(const Status&)> on_failure) {
  return Enter(handle_,
               [&](TransferDriver& agent) { return agent.Submit(batch, on_done, on_failure); });
}

Result<BatchId> Agent::Submit(const Prepared& batch, Callback<void(const Report&)> on_done,
                              Callback<void(const Status&)> on_failure) {
  return Enter(handle_, [&](TransferDriver& agent, Loop& loop) -> Result<BatchId> {
    if (batch.plan_ == nullptr || &batch.plan_->loop() != &loop) {
      return Status(Code::kInvalidArgument, "the batch was not prepared by this agent; prepare it");
    }
    return agent.Submit(**batch.plan_, on_done, on_failure);
  });
}

Result<Prepared> Agent::Prepare(const Batch& batch) {
  const auto handle = std::make_shared<detail::Handle<internal::PreparedPlan>>();
  const Status status = Enter<Entering::kQuiet>(handle_, [&](TransferDriver& agent, Loop& loop) {
    auto& plan = internal::New<internal::PreparedPlan>(loop.core());
    internal::Access::Bind(*handle, loop, plan, internal::kNothingToClose);
    const Status planned = agent.Plan(batch, plan);
    return planned.ok() ? plan.CheckRemote() : planned;
  });
  if (!status.ok()) return status;
  Prepared prepared;
  prepared.plan_ = handle;
  return prepared;
}

bool Agent::Cancel(BatchId id) {
  return Enter(handle_, [&](TransferDriver& agent) {
    auto* batch =
        agent.Find(internal::Id<internal::BatchRecord>::Unpack(static_cast<uint64_t>(id)));
    if (batch == nullptr || batch->answered()) return false;
    batch->Cancel();
    return true;
  });
}

Report Agent::Run(const Batch& batch) {
  Report report;
  Status refusal = Enter(handle_, [&](TransferDriver& agent) { return agent.Run(batch, report); });
  if (refusal.ok()) return report;
  return {
      .status = std::move(refusal),
      .blocks = std::vector(std::min(internal::CountBlocks(batch), kMaxBlocks), Fate::kNotStarted)};
}

}  // namespace transfer
}  // namespace fenceline
