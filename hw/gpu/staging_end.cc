#include "hw/gpu/staging_end.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>

#include "transport/base/pages.h"

namespace fenceline::internal {
namespace {

// They lie before the slots, where no grant reaches.
constexpr size_t kMessageRoomBytes = 4096;
constexpr unsigned kForEveryContext = 1;

}  // namespace

// Jobs share it. It is pinned for the GPU by its first copy, as a peer may have no GPU at all.
class StagingEnd::Buffer {
 public:
  explicit Buffer(Pages pages) : pages_(std::move(pages)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    if (pinned_by_ == nullptr) return;
    const Gpu::Current current(*pinned_by_);
    pinned_by_->cuda().cuMemHostUnregister(bytes().data());
  }

  std::span<std::byte> bytes() const { return pages_.bytes(); }
  bool is_pinned() const { return pinned_by_ != nullptr; }

  Status Copy(Towards towards, std::span<const StagedCopy> all) {
    std::vector<Gpu::Copy> copies;
    for (auto next = all.begin(); next != all.end();) {
      const std::shared_ptr<Gpu>& gpu = next->gpu->gpu;
      std::call_once(pinning_, [&] { Pin(gpu); });
      copies.clear();
      const Extent* checked = nullptr;
      for (const GpuMemory* last = nullptr; next != all.end() && next->gpu->gpu == gpu; ++next) {
        const bool is_same = std::exchange(last, next->gpu.get()) == next->gpu.get();
        if (!last->StillHas({next->user, next->bytes}, checked)) {
          return {Code::kInvalidArgument, "GPU memory was freed while it was registered"};
        }
        if (is_same && copies.back().on_gpu + copies.back().bytes == next->user &&
            copies.back().on_host + copies.back().bytes == next->slot) {
          copies.back().bytes += next->bytes;
        } else {
          copies.push_back({.on_gpu = next->user, .on_host = next->slot, .bytes = next->bytes});
        }
      }
      if (Status status = gpu->Run(towards, copies, pinned_by_ != nullptr); !status.ok())
        return status;
    }
    return {};
  }

 private:
  // Copies work without, at less speed.
  void Pin(const std::shared_ptr<Gpu>& gpu) {
    const Gpu::Current current(*gpu);
    if (gpu->cuda().cuMemHostRegister(bytes().data(), bytes().size(), kForEveryContext) == 0) {
      pinned_by_ = gpu;
    }
  }

  const Pages pages_;
  std::once_flag pinning_;
  std::shared_ptr<Gpu> pinned_by_;
};

void StagingEnd::MakeSlots() {
  if (context_.spare_buffers.empty()) {
    Result<Pages> pages = Pages::Allocate(kMessageRoomBytes + kStagingSlots * kSlotBytes);
    if (!pages.ok()) return Fail(WorkError::kOther, ENOMEM);
    buffer_ = std::make_shared<Buffer>(std::move(*pages));
  } else {
    buffer_ = std::move(context_.spare_buffers.back());
    context_.spare_buffers.pop_back();
  }
  context_.inner.Register(
      {.bytes = buffer_->bytes(), .rail = rail_}, Awaited([this](const Result<RegionId>& region) {
        if (!region.ok()) return Fail(WorkError::kLocalProtection, region.status().vendor_code());
        region_ = *region;
        for (size_t at = 0; at < kMessageRoomBytes; at += kStagingMessageBytes) {
          free_messages_.push_back(&buffer_->bytes()[at]);
        }
        if (!has_failed_) OnSlotsMade();
      }));
}

Segment StagingEnd::slots() const {
  return Part(&buffer_->bytes()[kMessageRoomBytes], kStagingSlots * kSlotBytes);
}

void StagingEnd::Copy(Towards towards, std::vector<StagedCopy> copies,
                      Callback<void(const Status&)> done) {
  std::erase_if(copies, [&](const StagedCopy& copy) {
    if (copy.gpu != nullptr) return copy.bytes == 0;
    towards == Towards::kHost ? CopyBytes({copy.user, copy.bytes}, copy.slot)
                              : CopyBytes({copy.slot, copy.bytes}, copy.user);
    return true;
  });
  if (copies.empty()) return done({});
  context_.inner.RunAside(
      kCommandJob,
      [buffer = buffer_, towards, copies = std::move(copies)] {
        return buffer->Copy(towards, copies);
      },
      Awaited(std::move(done)));
}

void StagingEnd::Post(Opcode opcode, Segment local, RemoteKey remote, Callback<void()> done) {
  if (has_failed_) return;
  context_.inner.Post(link_, opcode, local, remote,
                      [this, self = shared_from_this(), done = std::move(done)](
                          WorkError error, int vendor_code) mutable {
                        if (error != WorkError::kNone) Fail(error, vendor_code);
                        if (!has_failed_) done();
                      });
}

void StagingEnd::Send(StagingMessage message) {
  message.to = peers_token_;
  message.from = token_;
  unsent_.push_back(message.ToBytes());
  SendQueued();
}

void StagingEnd::SendQueued() {
  for (; !unsent_.empty() && !free_messages_.empty(); unsent_.pop_front()) {
    std::byte* const place = free_messages_.back();
    free_messages_.pop_back();
    std::memcpy(place, unsent_.front().data(), unsent_.front().size());
    Post(Opcode::kSend, Part(place, unsent_.front().size()), {}, [this, place] {
      free_messages_.push_back(place);
      SendQueued();
    });
  }
}

// What has failed may land later, so no slot is used again.
void StagingEnd::Fail(WorkError error, int vendor_code) {
  if (!std::exchange(has_failed_, true)) OnFailed(error, vendor_code);
}

void StagingEnd::Close(Quiet quiet) {
  Fail(WorkError::kFlushed);
  OnClosing(quiet);
}

bool StagingEnd::Finish() {
  if (awaited_ > 0) return false;
  if (region_) {
    context_.inner.Deregister(std::exchange(region_, {}), Awaited([] {}));
    return false;
  }
  const std::shared_ptr<Buffer> buffer = std::move(buffer_);
  if (buffer == nullptr || !buffer->is_pinned()) return true;
  // The next peer must not find this one's bytes.
  context_.inner.RunAside(
      kCommandJob,
      [bytes = buffer->bytes()] {
        std::memset(bytes.data(), 0, bytes.size());
        return Status();
      },
      [&spares = context_.spare_buffers, buffer](const Status&) { spares.push_back(buffer); });
  return true;
}

}  // namespace fenceline::internal
