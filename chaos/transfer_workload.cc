#include "chaos/transfer_workload.h"

#include <fenceline/transfer.h>

#include <algorithm>

#include "chaos/harness.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"

namespace fenceline::internal {
namespace {

using transfer::Fate;

// One process's agent and pool. It is kept to the end, to see that it stays as it was left.
struct PoolProcess {
  std::vector<std::byte> bytes;
  std::vector<uint32_t> free;
  Memory memory;
  transfer::Agent agent;
};

struct BatchState {
  uint32_t number = 0;
  Node* from = nullptr;
  Node* to = nullptr;
  bool reads = false;
  bool notifies = false;
  bool in_series = false;  // Its first region goes ahead, as a batch with `more`.
  bool named = false;      // Its one page is exposed by a name, and not lent with a ticket.

  PoolProcess* lender = nullptr;
  std::vector<uint32_t> pages;
  transfer::Exposure loan;
  bool taking_back = false;
  bool safe = false;

  std::vector<std::byte> local;
  Memory memory;
  transfer::Segment segment;
  transfer::BatchId id{};
  int failures = 0;
  int answers = 0;
  int notifications = 0;
  std::optional<transfer::Report> other_half;  // Of a series, until both have ended.
  transfer::Report report;
};

class TransferWorkload final : public Workload {
 public:
  TransferWorkload(Harness& harness, const Line& setup)
      : harness_(harness),
        setup_(setup),
        page_bytes_(setup.Get("page-size")),
        regions_(setup.Get("regions")),
        current_(harness.nodes().size()) {}

  void OnStart(Node& /*node*/) override {}
  void OnStop(Node& node) override { Disconnect(node); }

  void Disconnect(Node& node) override {
    PoolProcess* process = std::exchange(current_[node.number - 1], nullptr);
    if (process == nullptr) return;
    process->agent = {};
    for (BatchState& batch : batches_) {
      if (batch.lender == process) OnSafe(batch);
      if (batch.from == &node && batch.answers == 0) Violate(batch, "outlived its agent");
    }
    process->memory = {};
  }

  void Apply(Node& node, const Line& step) override {
    if (step.Is("batch")) {
      Submit({.from = &node,
              .to = &harness_.nodes()[step.Get("to") - 1],
              .reads = step.Word("op") == "read",
              .notifies = step.Word("notify") == "yes",
              .in_series = step.Word("series") == "yes" && regions_ > 1,
              .named = step.Word("named") == "yes" && step.Get("pages") == 1 && regions_ == 1},
             step.Get("pages"), harness_.Scaled(step.Time("timeout")));
    } else if (step.Is("abort")) {
      AbortNewest(node, step.Word("by"));
    } else if (step.Is("take-back") && step.Word("by") == "call") {
      TakeBackNewest(node);
    } else {
      harness_.Note(node.number, Trace::Sort::kStep, 0, {},
                    [] { return std::string("destroys its pool's registration and its agent"); });
      if (step.Is("take-back")) DropPool(node);
      Disconnect(node);
    }
  }

  bool FinishWork(Duration limit) override {
    if (!harness_.cluster().RunUntil([&] { return unanswered_ == 0; }, limit)) return false;
    for (BatchState& batch : batches_) TakeBack(batch);
    return harness_.cluster().RunUntil([&] { return lent_ == 0; }, limit);
  }

  bool UseEverything(Duration limit) override { return ReachTheFirstNode(limit); }

  void CheckAtEnd() override {
    for (const BatchState& batch : batches_) {
      if (!HasPattern(batch.local, kPoisonSeed))
        Violate(batch, "changed its memory after it was done");
      if (batch.report.notification == Fate::kDone && batch.notifications == 0) {
        Violate(batch, "was said to have notified its peer, and had not");
      }
    }
    for (PoolProcess& process : processes_) {
      for (uint32_t page = 0; page < kTransferPoolPages; ++page) CheckFree(process, page);
    }
  }

 private:
  void Violate(const BatchState& batch, std::string_view what) {
    harness_.Violate(fmt::format("batch {} {}", batch.number, what));
  }

  Oracle& oracle() { return harness_.driver().oracle(); }
  std::span<std::byte> Page(std::span<std::byte> bytes, size_t index) const {
    return bytes.subspan(index * page_bytes_, page_bytes_);
  }
  std::span<std::byte> PageOf(PoolProcess& process, size_t region, uint32_t page) const {
    return Page(process.bytes, region * kTransferPoolPages + page);
  }
  // A batch has each of its pages in each region. `i` counts them all, as its report does.
  size_t Blocks(const BatchState& batch) const { return regions_ * batch.pages.size(); }
  std::span<std::byte> Remote(const BatchState& batch, size_t i) const {
    return PageOf(*batch.lender, i / batch.pages.size(), batch.pages[i % batch.pages.size()]);
  }
  Result<Memory> Register(Node& node, std::span<std::byte> bytes) const {
    const size_t each = bytes.size() / regions_;
    std::vector<MemoryRegion> regions(regions_);
    for (size_t i = 0; i < regions_; ++i) regions[i] = {&bytes[i * each], each};
    return node.engine.Register(regions);
  }
  std::span<std::byte> Destination(BatchState& batch, size_t i) const {
    return batch.reads ? Page(batch.local, i) : Remote(batch, i);
  }
  static uint64_t Seed(const BatchState& batch, size_t i) { return batch.number * 100 + i; }

  void CheckFree(PoolProcess& process, uint32_t page) {
    for (size_t region = 0; region < regions_; ++region) {
      if (!HasPattern(PageOf(process, region, page), kPoisonSeed)) {
        harness_.Violate("a page changed after it was said to be safe");
      }
    }
  }

  // Null if its registration meets an injected fault.
  PoolProcess* ProcessOf(Node& node) {
    PoolProcess*& current = current_[node.number - 1];
    if (current != nullptr) return current;
    PoolProcess& process = processes_.emplace_back();
    process.bytes.resize(regions_ * kTransferPoolPages * page_bytes_);
    for (uint32_t page = 0; page < kTransferPoolPages; ++page) Free(process, page);
    Result<Memory> memory = Register(node, process.bytes);
    if (!memory.ok()) return nullptr;
    process.memory = std::move(*memory);
    process.agent =
        transfer::Agent::Start(node.engine,
                               {.slice_bytes = setup_.Get("slice"),
                                .retries = static_cast<uint32_t>(setup_.Get("retries")),
                                .max_links = setup_.Get("links"),
                                .on_notification = [this](const auto& news) { OnNotified(news); }})
            .value();
    return current = &process;
  }

  void Free(PoolProcess& process, uint32_t page) {
    for (size_t region = 0; region < regions_; ++region) {
      FillPattern(PageOf(process, region, page), kPoisonSeed);
      oracle().Forbid(PageOf(process, region, page));
    }
    process.free.push_back(page);
  }

  void Submit(BatchState wanted, size_t pages, Duration timeout) {
    PoolProcess* own = ProcessOf(*wanted.from);
    PoolProcess* lender = wanted.to->alive ? ProcessOf(*wanted.to) : nullptr;
    if (own == nullptr || lender == nullptr || lender->free.size() < pages) return;
    wanted.local.resize(regions_ * pages * page_bytes_);
    Result<Memory> memory = Register(*wanted.from, wanted.local);
    if (!memory.ok()) return;
    BatchState& batch = batches_.emplace_back(std::move(wanted));
    batch.number = static_cast<uint32_t>(batches_.size());
    batch.memory = std::move(*memory);
    batch.lender = lender;
    std::vector<transfer::Block> blocks;
    for (size_t i = 0; i < pages; ++i) {
      batch.pages.push_back(lender->free.back());
      lender->free.pop_back();
      CheckFree(*lender, batch.pages.back());
      blocks.push_back({.local = i * page_bytes_, .remote = i * page_bytes_, .bytes = page_bytes_});
    }
    for (size_t i = 0; i < Blocks(batch); ++i) {
      oracle().Allow(Remote(batch, i));
      FillPattern(batch.reads ? Remote(batch, i) : Page(batch.local, i), Seed(batch, i));
      FillPattern(Destination(batch, i), kPoisonSeed);
    }
    constexpr auto kAccess = transfer::Access::kReadWrite;
    batch.loan =
        (batch.named ? lender->agent.Expose(fmt::format("batch {}", batch.number), lender->memory,
                                            kAccess, Remote(batch, 0))
                     : lender->agent.Lend(lender->memory, page_bytes_, batch.pages, kAccess))
            .value();
    ++lent_;
    batch.segment = own->agent.Open(batch.to->address, batch.loan.name()).value();
    Launch(own->agent, batch, blocks, timeout);
  }

  void Launch(transfer::Agent& agent, BatchState& batch, std::span<const transfer::Block> blocks,
              Duration timeout) {
    harness_.Note(batch.from->number, Trace::Sort::kBegin, batch.number, {blocks.size()}, [&] {
      return fmt::format("starts batch {}, which {} {} pages that node {} has lent", batch.number,
                         batch.reads ? "reads" : "writes", blocks.size(), batch.to->number);
    });
    transfer::Batch request{.op = batch.reads ? transfer::Op::kRead : transfer::Op::kWrite,
                            .memory = &batch.memory,
                            .segment = &batch.segment,
                            .blocks = blocks,
                            .timeout = timeout};
    if (batch.notifies) request.notify = Bytes(&batch.number, sizeof batch.number);
    ++unanswered_;
    if (batch.in_series) {
      LaunchSeries(agent, batch, request);
    } else {
      batch.id = agent
                     .Submit(
                         request, [this, &batch](const auto& report) { OnDone(batch, report); },
                         [&batch](const Status& /*status*/) { ++batch.failures; })
                     .value();
    }
    // Timers fire in order, so this holds on a paused node and on a slow machine too.
    batch.from->engine.After(timeout, [this, &batch] {
      if (batch.answers + batch.failures == 0) Violate(batch, "had no answer at its deadline");
    });
  }

  // An abort strikes the first half.
  void LaunchSeries(transfer::Agent& agent, BatchState& batch, transfer::Batch last) {
    std::vector<transfer::RegionPair> pairs(regions_);
    for (uint32_t region = 0; region < regions_; ++region) pairs[region] = {region, region};
    transfer::Batch first = last;
    first.notify.reset();
    first.more = true;
    first.regions = std::span(pairs).first(1);
    last.regions = std::span(pairs).subspan(1);
    const auto submit = [&](const transfer::Batch& half) {
      return agent.Submit(
          half,
          [this, &batch, is_first = half.more](auto& report) {
            OnHalfDone(batch, report, is_first);
          },
          [&batch](const Status& /*status*/) { batch.failures = 1; });
    };
    batch.id = submit(first).value();
    if (const Status refusal = submit(last).status(); !refusal.ok()) {
      const std::vector fates(Blocks(batch) - batch.pages.size(), Fate::kNotStarted);
      OnHalfDone(batch, {.status = refusal, .blocks = fates}, false);
    }
  }

  void OnHalfDone(BatchState& batch, const transfer::Report& report, bool is_first) {
    if (!batch.other_half) {
      batch.other_half = report;
      return;
    }
    const transfer::Report& first = is_first ? report : *batch.other_half;
    transfer::Report whole = is_first ? *batch.other_half : report;
    if (!first.status.ok() && whole.notification != Fate::kNotStarted) {
      Violate(batch, "began to notify its peer although its first half failed");
    }
    if (!first.status.ok()) whole.status = first.status;
    whole.blocks.insert(whole.blocks.begin(), first.blocks.begin(), first.blocks.end());
    whole.peer_is_quiet = whole.peer_is_quiet && first.peer_is_quiet;
    OnDone(batch, whole);
  }

  void OnDone(BatchState& batch, const transfer::Report& report) {
    const Status& status = report.status;
    harness_.Note(batch.from->number, Trace::Sort::kEnd, batch.number,
                  {static_cast<uint64_t>(status.code()), report.peer_is_quiet}, [&] {
                    return fmt::format("batch {} {}{}", batch.number,
                                       status.ok() ? "succeeds" : "fails: ", status.message());
                  });
    if (++batch.answers > 1 || batch.failures != (status.ok() ? 0 : 1)) {
      Violate(batch, "was not answered exactly once");
      return;
    }
    --unanswered_;
    batch.report = report;
    if (status.ok() &&
        (!report.peer_is_quiet || (report.notification == Fate::kDone) != batch.notifies ||
         std::cmp_not_equal(std::ranges::count(report.blocks, Fate::kDone), Blocks(batch)))) {
      Violate(batch, "succeeded in part");
    }
    if (report.notification == Fate::kNotStarted && batch.notifications > 0) {
      Violate(batch, "notified its peer, and was said not to have");
    }
    if (batch.reads || !batch.safe) CheckBlocks(batch);
    FillPattern(batch.local, kPoisonSeed);
    oracle().Forbid(batch.local);
    // Its report on the peer's pages is checked too, although they are still lent.
    for (size_t i = 0; i < Blocks(batch) && !batch.reads && !batch.safe; ++i) {
      if (report.peer_is_quiet) oracle().Forbid(Remote(batch, i));
    }
    batch.segment = {};
    batch.memory = {};
  }

  void CheckBlocks(BatchState& batch) {
    for (size_t i = 0; i < batch.report.blocks.size(); ++i) {
      const Fate fate = batch.report.blocks[i];
      if (fate == Fate::kUnknown) continue;
      harness_.driver().ShowWrites(Destination(batch, i));
      if (!HasPattern(Destination(batch, i), fate == Fate::kDone ? Seed(batch, i) : kPoisonSeed)) {
        Violate(batch, fate == Fate::kDone ? "has a block that is done, with the wrong bytes"
                                           : "touched a block that it had not started");
      }
    }
  }

  void OnNotified(const transfer::Notification& news) {
    BatchState& batch = batches_.at(Load<uint32_t>(news.payload.data()) - 1);
    harness_.Note(batch.to->number, Trace::Sort::kWork, 0, {batch.number},
                  [&] { return fmt::format("is notified of batch {}", batch.number); });
    if (++batch.notifications > 1) Violate(batch, "notified its peer twice");
    if (batch.safe) Violate(batch, "notified its peer after its pages were safe");
    for (size_t i = 0; i < Blocks(batch) && !batch.safe; ++i) {
      if (!HasPattern(Remote(batch, i), Seed(batch, i))) {
        Violate(batch, "notified its peer before its bytes had landed");
      }
    }
    if (batch.number % 2 == 0) TakeBack(batch);
  }

  void TakeBack(BatchState& batch) {
    if (batch.safe || std::exchange(batch.taking_back, true)) return;
    harness_.Note(batch.to->number, Trace::Sort::kStep, 0, {batch.number},
                  [&] { return fmt::format("takes back the pages of batch {}", batch.number); });
    (void)batch.loan.TakeBack([this, &batch] { OnSafe(batch); });
  }

  void OnSafe(BatchState& batch) {
    if (batch.safe) return;
    if (batch.answers > 0 && !batch.reads) CheckBlocks(batch);
    batch.safe = true;
    --lent_;
    for (const uint32_t page : batch.pages) Free(*batch.lender, page);
  }

  // And those that are finished with, so that the pool does not run out.
  void TakeBackNewest(Node& node) {
    bool newest = true;
    for (auto batch = batches_.rbegin(); batch != batches_.rend(); ++batch) {
      if (batch->to != &node || batch->taking_back || batch->safe) continue;
      if (std::exchange(newest, false) || batch->answers > 0) TakeBack(*batch);
    }
  }

  void DropPool(Node& node) {
    PoolProcess* process = current_[node.number - 1];
    if (process == nullptr) return;
    process->memory = {};
    for (const BatchState& batch : batches_) {
      for (size_t i = 0; i < Blocks(batch) && batch.lender == process; ++i) {
        oracle().Forbid(Remote(batch, i));
      }
    }
  }

  void AbortNewest(Node& node, std::string_view by) {
    const auto batch = std::find_if(
        batches_.rbegin(), batches_.rend(),
        [&](const BatchState& other) { return other.from == &node && other.answers == 0; });
    if (batch == batches_.rend()) return;
    harness_.Note(node.number, Trace::Sort::kStep, 0, {batch->number},
                  [&] { return fmt::format("aborts batch {}, by its {}", batch->number, by); });
    if (by == "id") ProcessOf(node)->agent.Cancel(batch->id);
    if (by == "segment") batch->segment = {};
    if (by != "memory") return;
    batch->memory = {};
    oracle().Forbid(batch->local);
  }

  bool ReachTheFirstNode(Duration limit) {
    const size_t first = batches_.size();
    const auto target = std::ranges::find_if(harness_.nodes(), &Node::alive);
    size_t wanted = 0;
    for (Node& node : harness_.nodes()) {
      if (!node.alive || wanted + 2 > kTransferPoolPages) continue;
      for (const bool reads : {false, true}) {
        Submit({.from = &node, .to = &*target, .reads = reads, .notifies = !reads}, 1,
               harness_.AmpleTimeout());
        ++wanted;
      }
    }
    return FinishWork(limit) && batches_.size() == first + wanted &&
           std::all_of(batches_.begin() + static_cast<ptrdiff_t>(first), batches_.end(),
                       [](const BatchState& batch) { return batch.report.status.ok(); });
  }

  Harness& harness_;
  const Line setup_;
  const size_t page_bytes_;
  const size_t regions_;
  std::deque<PoolProcess> processes_;
  std::vector<PoolProcess*> current_;  // For each node.
  std::deque<BatchState> batches_;
  size_t unanswered_ = 0;
  size_t lent_ = 0;
};

}  // namespace

std::unique_ptr<Workload> MakeTransferWorkload(Harness& harness, const Line& setup) {
  return std::make_unique<TransferWorkload>(harness, setup);
}

}  // namespace fenceline::internal
