#include <fenceline/transfer.h>

#include "tests/support/traffic/kinds.h"

namespace fenceline::test {
namespace {

class TransferTraffic final : public Traffic {
 public:
  TransferTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options), halves_{{{0, 0, size_}, {size_, size_, size_}}} {
    const auto on_notification = [this](const transfer::Notification& notification) {
      Heard(target_part_, "on_notification");
      CheckBytes(notification.payload.text());
    };
    target_ = Keep(target_part_,
                   transfer::Agent::Start(far, {.on_notification = on_notification}).value());
    exposure_ = Keep(exposure_part_, target_->Expose("all", *far_.memory).value());
    const auto on_word_back = [this](const transfer::Notification& notification) {
      Heard(agent_part_, "on_notification");
      if (const auto use = Use({&receipt_part_}))
        receipt_ = Keep(receipt_part_, notification.Defer());
      --awaited_;
    };
    agent_ = Keep(agent_part_, transfer::Agent::Start(near, {.slice_bytes = size_ / 2,
                                                             .on_notification = on_word_back})
                                   .value());
    NotifyBack();
    segment_ = Keep(segment_part_, agent_->Open(far_.address, "all").value());
    prepared_ = Keep(prepared_part_, agent_->Prepare(Batch(transfer::Op::kRead)).value());
    AddPart("TakeBack()", far_).end = [this] {
      const auto use = Use({&exposure_part_});
      if (!use) return;
      const size_t safe = Promise(target_part_, "on_safe");
      Made(safe, exposure_->TakeBack([this, safe] { Reclaim(far_), Kept(safe); }));
    };
  }

  void Submit() override {
    const auto use = Use({&agent_part_, &segment_part_, &prepared_part_, near_.memory_part});
    if (!use) return;
    for (const bool writes : {true, false}) {
      const size_t done = Promise(agent_part_, "on_done");
      const auto on_done = [this, done](const transfer::Report& report) {
        Kept(done);
        Answered(report.status);
      };
      const auto on_failure = [this](const Status& /*why*/) { Heard(agent_part_, "on_failure"); };
      const Result<transfer::BatchId> id =
          writes ? agent_->Submit(Batch(transfer::Op::kWrite), on_done, on_failure)
                 : agent_->Submit(*prepared_, on_done, on_failure);
      if (Made(done, id.status())) newest_ = *id;
      Accepted(id.status());
    }
  }

  Status Exercise() override {
    constexpr std::array<uint32_t, 2> kPages{1, 0};
    const Result<transfer::Exposure> loan = target_->Lend(*far_.memory, size_ / 2, kPages);
    if (!loan.ok()) return loan.status();
    Result<transfer::Segment> pages = agent_->Open(far_.address, loan->name());
    if (!pages.ok()) return pages.status();
    transfer::Batch batch = Batch(transfer::Op::kWrite);
    batch.segment = &*pages;
    const Status ready = pages->WaitUntilReady(options_.timeout);
    return ready.ok() ? agent_->Run(batch).status : ready;
  }

  void CallInherited() override {
    constexpr uint32_t kPage = 0;
    const transfer::Batch batch = Batch(transfer::Op::kWrite);
    FL_EXPECT_CLOSED(transfer::Agent::Start(near_.engine, {.service = "other"}));
    FL_EXPECT_CLOSED(target_->Expose("other", *far_.memory));
    FL_EXPECT_CLOSED(target_->Lend(*far_.memory, size_, {&kPage, 1}));
    FL_EXPECT_CLOSED(exposure_->TakeBack(kIgnore));
    FL_EXPECT_CLOSED(agent_->Open(far_.address, exposure_->name()));
    FL_EXPECT_CLOSED(segment_->WaitUntilReady(kForever));
    FL_EXPECT_CLOSED(agent_->Prepare(batch));
    FL_EXPECT_CLOSED(agent_->Submit(batch, kIgnore));
    FL_EXPECT_CLOSED(agent_->Submit(*prepared_, kIgnore));
    FL_EXPECT_CLOSED(agent_->Run(batch).status);
    receipt_->Confirm();
    if (agent_->Cancel(newest_)) Violate("a child cancelled its parent's batch");
    if (segment_->size() != 2 * size_) Violate("a child does not know the segment's size");
  }

 private:
  // A batch the other way, whose Receipt is kept.
  void NotifyBack() {
    awaited_ = 1;
    Keep(AddPart("near Exposure", near_), agent_->Expose("back", *near_.memory).value());
    const transfer::Segment* back =
        Keep(AddPart("far Segment", far_), target_->Open(near_.address, "back").value());
    const size_t done = Promise(target_part_, "on_done");
    const transfer::Batch batch{
        .memory = far_.memory, .segment = back, .timeout = kForever, .notify = "back"};
    Made(done,
         target_->Submit(batch, [this, done](const auto& /*report*/) { Kept(done); }).status());
  }

  transfer::Batch Batch(transfer::Op op) const {
    const bool writes = op == transfer::Op::kWrite;
    return {.op = op,
            .memory = near_.memory,
            .segment = segment_,
            .blocks = {&halves_[writes ? 0 : 1], 1},
            .timeout = options_.timeout,
            .notify = writes ? std::optional<Bytes>("xxx") : std::nullopt};
  }

  const std::array<transfer::Block, 2> halves_;
  Part& target_part_ = AddPart("far Agent", far_, Frees::kMemory);
  Part& exposure_part_ = AddPart("Exposure", far_, Frees::kMemory);
  Part& agent_part_ = AddPart("near Agent", near_, Frees::kMemory);
  Part& segment_part_ = AddPart("Segment", near_);
  Part& prepared_part_ = AddPart("Prepared", near_);
  Part& receipt_part_ = AddPart("Receipt", near_);
  transfer::Receipt* receipt_ = nullptr;
  transfer::Agent* target_ = nullptr;
  transfer::Exposure* exposure_ = nullptr;
  transfer::Agent* agent_ = nullptr;
  transfer::Segment* segment_ = nullptr;
  transfer::Prepared* prepared_ = nullptr;
  std::atomic<transfer::BatchId> newest_{};
};

}  // namespace

std::unique_ptr<Traffic> StartTransferTraffic(Engine& near, Engine& far,
                                              const TrafficOptions& options) {
  return std::make_unique<TransferTraffic>(near, far, options);
}

}  // namespace fenceline::test
