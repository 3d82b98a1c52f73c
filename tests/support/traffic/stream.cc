#include <fenceline/stream.h>

#include "tests/support/traffic/kinds.h"

namespace fenceline::test {
namespace {

class StreamTraffic final : public Traffic {
 public:
  StreamTraffic(Engine& near, Engine& far, const TrafficOptions& options)
      : Traffic(near, far, options), bytes_(size_, 'x') {
    awaited_ = 1 + static_cast<int>(held_.size());
    Keep(receiver_part_,
         stream::Receiver::Start(far, {.chunks = 3, .timeout = options.timeout},
                                 [this](stream::Incoming incoming) { Answer(std::move(incoming)); })
             .value());
    source_ = Keep(
        source_part_,
        stream::Source::Connect(near, far_.address,
                                {.chunks = 8, .chunk_bytes = size_ / 2, .timeout = options.timeout})
            .value());
    endless_ = Keep(writers_part_, source_->Open("read").value());
    for (size_t i = 0; i < held_.size(); ++i) Keep(writers_part_, source_->Open("wait").value());
  }

  void Submit() override {
    const auto use = Use({&source_part_, &writers_part_});
    if (!use) return;
    Result<stream::Writer> writer = source_->Open("sink");
    const Result<size_t> taken = writer.ok() ? writer->TryWriteAt(0, bytes_) : writer.status();
    if (!taken.ok() || *taken < size_) return;
    const size_t closed = Promise(source_part_, "on_closed");
    const Status status =
        writer->Close([this, closed](const Status& result) { Kept(closed), Answered(result); });
    Made(closed, status);
    Accepted(status);
    Keep(writers_part_, std::move(*writer));
  }

  Status Exercise() override {
    Result<stream::Writer> writer = source_->Open("sink");
    Status status = writer.ok() ? writer->Append(bytes_) : writer.status();
    if (status.ok()) status = writer->Close();
    if (status.ok()) status = endless_->Append(bytes_);
    const std::scoped_lock lock(reading_);
    std::string into(size_, '\0');
    for (size_t left = size_; status.ok() && left > 0;) {
      const Result<size_t> count = reader_.load()->Read(
          std::as_writable_bytes(std::span(into).first(left)), options_.timeout);
      if (!count.ok() || *count == 0) return count.status();
      CheckBytes(std::string_view(into).substr(0, *count));
      left -= *count;
    }
    return status;
  }

  void CallInherited() override {
    std::array<std::byte, 8> into{};
    FL_EXPECT_CLOSED(stream::Receiver::Start(near_.engine, {}, kIgnore));
    FL_EXPECT_CLOSED(stream::Source::Connect(near_.engine, far_.address));
    FL_EXPECT_CLOSED(source_->Open("child"));
    FL_EXPECT_CLOSED(endless_->Append("child"));
    FL_EXPECT_CLOSED(endless_->WriteAt(0, "child"));
    FL_EXPECT_CLOSED(endless_->WriteAt(0, 1, [](auto... /*part*/) { return Status(); }));
    FL_EXPECT_CLOSED(endless_->TryWriteAt(0, "child"));
    FL_EXPECT_CLOSED(endless_->Close());
    FL_EXPECT_CLOSED(endless_->Close(kIgnore));
    endless_->Abort({Code::kCancelled, "child"});
    FL_EXPECT_CLOSED(reader_.load()->Read(into));
    FL_EXPECT_CLOSED(held_[0]->Consume(SinkFor(Promise(receiver_part_, "finish"))));
    FL_EXPECT_CLOSED(held_[0]->Read());
    FL_EXPECT_CLOSED(held_[0]->SaveTo("/proc/none/child"));
    held_[1]->Refuse("child");
  }

 private:
  stream::Sink SinkFor(size_t finish) {
    return {.write = [this](uint64_t /*at*/,
                            Bytes bytes) { return CheckBytes(bytes.text()), Status(); },
            .finish = [this, finish](
                          const Result<uint64_t>& /*size*/) { return Kept(finish), Status(); }};
  }

  void Answer(stream::Incoming incoming) {
    Heard(receiver_part_, "on_stream");
    if (incoming.name() == "sink") {
      const size_t finish = Promise(receiver_part_, "finish", Due::kWithPart);
      Made(finish, incoming.Consume(SinkFor(finish)));
      return;
    }
    const bool waits = incoming.name() == "wait";
    const auto use = Use({waits ? &incoming_part_ : &reader_part_});
    if (!use) return;
    if (waits) {
      held_[holds_++ % held_.size()] = Keep(incoming_part_, std::move(incoming));
    } else if (Result<stream::Reader> reader = incoming.Read(); reader.ok()) {
      reader_ = Keep(reader_part_, std::move(*reader));
    }
    --awaited_;
  }

  const std::string bytes_;
  Part& receiver_part_ = AddPart("Receiver", far_);
  Part& incoming_part_ = AddPart("Incomings", far_);
  Part& reader_part_ = AddPart("Reader", far_);
  Part& source_part_ = AddPart("Source", near_);
  Part& writers_part_ = AddPart("Writers", near_);
  stream::Source* source_ = nullptr;
  stream::Writer* endless_ = nullptr;
  std::mutex reading_;
  // Empty until there is one.
  stream::Reader none_;
  std::atomic<stream::Reader*> reader_ = &none_;
  std::array<stream::Incoming*, 2> held_{};
  size_t holds_ = 0;
};

}  // namespace

std::unique_ptr<Traffic> StartStreamTraffic(Engine& near, Engine& far,
                                            const TrafficOptions& options) {
  return std::make_unique<StreamTraffic>(near, far, options);
}

}  // namespace fenceline::test
