// A NIC writes its completions to the host and the bytes to a GPU, so the first may be seen first.
// This holds events back until the bytes that they tell of have arrived.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <unordered_set>
#include <vector>

#include "hw/gpu/gpu.h"
#include "hw/gpu/loopback.h"

namespace fenceline::internal {

class Flusher {
 public:
  explicit Flusher(InnerDevice& inner) : inner_(inner) {}

  // From now on the rail's NIC may write to the region. `start` is its first byte, as the inner
  // device names it, and `gpu` is null if CUDA does not know it.
  void Watch(RegionId region, std::shared_ptr<Gpu> gpu, uint32_t rail, const Segment& start,
             std::string_view local_host);
  // The completion of that operation tells of bytes.
  void WatchRead(uint64_t id) { reads_.insert(id); }
  // `done` runs, now or later, when no NIC reads the region for us.
  void Forget(RegionId region, Callback<void()> done);

  // Returns false if the event is not one of its own.
  bool Consume(const DeviceEvent& event);
  // Takes the events of one poll, and puts in their place those that may be seen now. They keep
  // their order, and are valid until the next call.
  void Pass(std::vector<DeviceEvent>& events, TimePoint now);
  // The longest safe sleep.
  Duration Arm(TimePoint now) const;
  bool idle() const { return rails_.empty() && loopbacks_.empty() && flushing_.events.empty(); }

 private:
  // Events, with copies of all that they point to.
  struct Held {
    void Add(DeviceEvent event);

    std::vector<DeviceEvent> events;
    std::list<std::string> messages;
    std::list<CommandResult> results;
    bool tells_of_bytes = false;
  };
  struct Rail {
    std::string local_host;
    // For each GPU, its regions. A read of any will do. One that has no known GPU stands alone.
    std::map<std::pair<std::shared_ptr<Gpu>, RegionId>, std::map<RegionId, Segment>> sources;
    Loopback* loopback = nullptr;
    bool is_awaited = false;
    bool has_retried = false;
    size_t source_turn = 0;
    size_t failures = 0;  // In a row.
    TimePoint paused_until;
    TimePoint abandon_at = kNever;  // Of its read.
  };

  bool TellsOfBytes(const DeviceEvent& event);
  void Begin(TimePoint now);
  void Read(uint32_t index, Rail& rail, TimePoint now);
  void OnReadFailed(uint32_t index, Rail& rail, TimePoint now);
  bool HasEnded(TimePoint now);
  void Tidy(TimePoint now);

  InnerDevice& inner_;
  std::map<uint32_t, Rail> rails_;
  std::list<Loopback> loopbacks_;
  std::unordered_set<uint64_t> reads_;
  // Each waits for those that were busy.
  std::vector<std::pair<std::vector<const Loopback*>, Callback<void()>>> forgotten_;
  Held flushing_;  // The reads under way began after these.
  Held waiting_;
  std::vector<Held> passed_;
  TimePoint give_up_at_;
  TimePoint not_before_;
};

}  // namespace fenceline::internal
