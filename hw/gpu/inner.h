// The device under the GPU decorator, for the decorator's own commands and work. Each ends in a
// callback, from a later Poll().
#pragma once

#include <fenceline/callback.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>

#include "hw/executor.h"
#include "transport/device.h"

namespace fenceline::internal {

class InnerDevice {
 public:
  using OnCompleted = Callback<void(WorkError error, int vendor_code)>;

  explicit InnerDevice(std::unique_ptr<Device> device) : device_(std::move(device)) {}
  InnerDevice(const InnerDevice&) = delete;
  InnerDevice& operator=(const InnerDevice&) = delete;
  // Waits for the jobs, and then destroys the device before what the callbacks hold. None runs.
  ~InnerDevice();

  Device* operator->() const { return device_.get(); }

  void Register(const MemoryRange& memory, Callback<void(const Result<RegionId>&)> done);
  void Deregister(RegionId region, Callback<void()> done);
  void Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights,
             Callback<void(GrantId, const CommandResult&)> done);
  void Revoke(GrantId grant, Quiet quiet, Callback<void()> done);
  // Of any size. It waits here for as long as the device takes no more.
  void Post(LinkId link, Opcode opcode, Segment local, RemoteKey remote, OnCompleted done);
  // Before the link is closed. What still waits is dropped, with its callback.
  void Withdraw(LinkId link) { unposted_.erase(link); }

  // Call it before RunAside().
  Status StartThreads();
  void RunAside(JobCost cost, std::function<Status()> work, Callback<void(const Status&)> then);

  bool idle() const;
  // These two return whether there was any: jobs that are done, and work that the device took.
  bool EndJobs(TimePoint now);
  bool Offer();
  // Returns false if the event is not one of ours.
  bool Consume(const DeviceEvent& event);
  Duration Arm(TimePoint now, Waits& descriptors);

 private:
  struct Unposted {
    Opcode opcode = Opcode::kSend;
    Segment local;
    RemoteKey remote;
    std::shared_ptr<OnCompleted> done;  // Its pieces share it.
  };
  using OpId = Id<Unposted>;

  // Returns whether none is left.
  bool Offer(LinkId link, std::deque<Unposted>& queue);
  void OnCompletion(const DeviceEvent& event);

  std::unique_ptr<Device> device_;
  std::unique_ptr<Executor> executor_;
  uint64_t jobs_started_ = 0;
  uint64_t jobs_ended_ = 0;
  bool is_ending_ = false;
  std::map<RegionId, Callback<void(const DeviceEvent&)>> region_commands_;
  std::map<GrantId, Callback<void(const DeviceEvent&)>> grant_commands_;
  std::map<LinkId, std::deque<Unposted>> unposted_;
  LinkId last_first_;
  bool has_unoffered_ = false;
  SlotMap<OpId, std::shared_ptr<OnCompleted>> posted_;
  std::vector<Work> batch_;
};

}  // namespace fenceline::internal
