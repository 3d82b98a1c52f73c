// What the initiator's and the target's side of a staged link share: the slots, the copies between
// them and a GPU, the messages, and the order in which it all ends.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "hw/gpu/gpu.h"
#include "hw/gpu/inner.h"
#include "hw/gpu/staging.h"

namespace fenceline::internal {

// Some of the user's bytes, and their place in a slot.
struct StagedCopy {
  std::shared_ptr<const GpuMemory> gpu;  // Null if they are the host's.
  std::byte* user = nullptr;
  std::byte* slot = nullptr;
  size_t bytes = 0;
};

class StagingEnd : public std::enable_shared_from_this<StagingEnd> {
 public:
  class Buffer;

  // What the ends of all links share.
  struct Context {
    InnerDevice& inner;
    std::vector<DeviceEvent>& events;  // For the caller's next Poll().
    std::function<void(LinkId, WorkError, int vendor_code)> report_down;
    // Pinned slots of links that have ended. Unpinning waits for the application's kernels, and
    // holds up every copy and launch of the process meanwhile, so it is left to the engine's end.
    std::vector<std::shared_ptr<Buffer>>& spare_buffers;
  };

  StagingEnd(const StagingEnd&) = delete;
  StagingEnd& operator=(const StagingEnd&) = delete;
  virtual ~StagingEnd() = default;

  // Before the inner link is closed. It starts nothing more.
  void Close(Quiet quiet);
  // Once that has closed. Returns true when no copy is queued and the slots are gone.
  bool Finish();

 protected:
  StagingEnd(Context context, LinkId link, uint32_t rail, uint32_t token)
      : context_(std::move(context)), link_(link), token_(token), rail_(rail) {}

  // OnSlotsMade() or OnFailed() follows.
  void MakeSlots();
  virtual void OnSlotsMade() = 0;
  // Once, for an error or for Close().
  virtual void OnFailed(WorkError error, int vendor_code) = 0;
  virtual void OnClosing(Quiet /*quiet*/) {}
  void Fail(WorkError error, int vendor_code = 0);
  bool has_failed() const { return has_failed_; }

  // All of them, one after the other.
  Segment slots() const;
  std::byte* Payload(size_t slot) const {
    return slots().data + slot * kSlotBytes + kSlotTableBytes;
  }
  Segment Part(std::byte* start, size_t bytes) const { return {start, bytes, region_}; }

  // `done` runs in any case, and at once if no GPU takes part.
  void Copy(Towards towards, std::vector<StagedCopy> copies, Callback<void(const Status&)> done);
  // `done` runs only after success, and unless this end has failed.
  void Post(Opcode opcode, Segment local, RemoteKey remote, Callback<void()> done);
  void Send(StagingMessage message);

  // For a callback that Finish() must wait for.
  template <typename Function>
  auto Awaited(Function function) {
    ++awaited_;
    return [this, self = shared_from_this(),
            function = std::move(function)](const auto&... results) mutable {
      --awaited_;
      function(results...);
    };
  }

  // NOLINTBEGIN(*-non-private-member-variables-in-classes)
  const Context context_;
  const LinkId link_;
  const uint32_t token_;
  uint32_t peers_token_ = 0;
  // NOLINTEND(*-non-private-member-variables-in-classes)

 private:
  void SendQueued();

  const uint32_t rail_;
  std::shared_ptr<Buffer> buffer_;
  RegionId region_;
  size_t awaited_ = 0;
  bool has_failed_ = false;
  std::deque<std::string> unsent_;
  std::vector<std::byte*> free_messages_;
};

}  // namespace fenceline::internal
