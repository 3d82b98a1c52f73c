#include "hw/gpu/inner.h"

#include <algorithm>

namespace fenceline::internal {
namespace {

// A device gives no sign when it can take work again.
constexpr Duration kRefusalNap = std::chrono::microseconds(200);
constexpr size_t kWorkAtOnce = 64;

template <typename Id>
bool EndCommand(std::map<Id, Callback<void(const DeviceEvent&)>>& commands, Id id,
                const DeviceEvent& event) {
  auto entry = commands.extract(id);
  if (entry) entry.mapped()(event);
  return !entry.empty();
}

}  // namespace

InnerDevice::~InnerDevice() {
  is_ending_ = true;
  if (executor_ != nullptr) executor_->Finish();
  device_ = nullptr;
}

void InnerDevice::Register(const MemoryRange& memory,
                           Callback<void(const Result<RegionId>&)> done) {
  region_commands_[device_->Register(memory)] =
      [done = std::move(done)](const DeviceEvent& event) mutable {
        done(event.result->status.ok() ? Result(event.region) : event.result->status);
      };
}

void InnerDevice::Deregister(RegionId region, Callback<void()> done) {
  device_->Deregister(region);
  region_commands_[region] = [done = std::move(done)](const DeviceEvent&) mutable { done(); };
}

void InnerDevice::Grant(LinkId link, RegionId region, std::span<std::byte> bytes, Rights rights,
                        Callback<void(GrantId, const CommandResult&)> done) {
  grant_commands_[device_->Grant(link, region, bytes, rights)] =
      [done = std::move(done)](const DeviceEvent& event) mutable {
        done(event.grant, *event.result);
      };
}

void InnerDevice::Revoke(GrantId grant, Quiet quiet, Callback<void()> done) {
  device_->Revoke(grant, quiet);
  grant_commands_[grant] = [done = std::move(done)](const DeviceEvent&) mutable { done(); };
}

void InnerDevice::Post(LinkId link, Opcode opcode, Segment local, RemoteKey remote,
                       OnCompleted done) {
  const auto shared = std::make_shared<OnCompleted>(std::move(done));
  std::deque<Unposted>& queue = unposted_[link];
  do {
    const size_t bytes = std::min(local.bytes, device_->limits().max_transfer_bytes);
    queue.push_back({opcode, {local.data, bytes, local.region}, remote, shared});
    local.data += bytes;
    local.bytes -= bytes;
    remote.address += bytes;
  } while (local.bytes > 0);
  has_unoffered_ = true;
}

bool InnerDevice::Offer(LinkId link, std::deque<Unposted>& queue) {
  while (!queue.empty()) {
    batch_.clear();
    for (size_t index = 0; index < std::min(queue.size(), kWorkAtOnce); ++index) {
      const Unposted& op = queue[index];
      batch_.push_back({.opcode = op.opcode,
                        .link = link,
                        .id = kDecoratorsIds | posted_.Insert(op.done).index,
                        .local = {&op.local, 1},
                        .remote = op.remote});
    }
    const size_t accepted = device_->Post(batch_);
    for (const Work& refused : std::span(batch_).subspan(accepted)) {
      posted_.Take(posted_.KeyAt(static_cast<uint32_t>(refused.id)));
    }
    queue.erase(queue.begin(), queue.begin() + static_cast<ptrdiff_t>(accepted));
    if (accepted < batch_.size()) return false;
  }
  return true;
}

// The callback runs for the first piece that fails, or else for the last.
void InnerDevice::OnCompletion(const DeviceEvent& event) {
  const auto done = posted_.Take(posted_.KeyAt(static_cast<uint32_t>(event.id)));
  if (!*done || (event.error == WorkError::kNone && done.use_count() > 1)) return;
  std::exchange(*done, {})(event.error, event.vendor_code);
}

Status InnerDevice::StartThreads() {
  if (executor_ != nullptr) return {};
  Result<std::unique_ptr<Executor>> executor = MakeThreadedExecutor();
  if (executor.ok()) executor_ = std::move(*executor);
  return executor.status();
}

void InnerDevice::RunAside(JobCost cost, std::function<Status()> work,
                           Callback<void(const Status&)> then) {
  const auto status = std::make_shared<Status>();
  ++jobs_started_;
  executor_->Start({.cost = cost,
                    .work = [status, work = std::move(work)] { *status = work(); },
                    .then =
                        [this, status, then = std::move(then)]() mutable {
                          ++jobs_ended_;
                          if (!is_ending_) then(*status);
                        }});
}

bool InnerDevice::idle() const {
  return jobs_started_ == jobs_ended_ && region_commands_.empty() && grant_commands_.empty() &&
         unposted_.empty() && posted_.empty();
}

bool InnerDevice::EndJobs(TimePoint now) {
  const uint64_t before = jobs_ended_;
  if (executor_ != nullptr) executor_->Poll(now);
  return jobs_ended_ != before;
}

bool InnerDevice::Offer() {
  const size_t before = posted_.size();
  has_unoffered_ = false;
  // Links may share the device's queue, so each is first in turn.
  auto entry = unposted_.upper_bound(last_first_);
  for (size_t left = unposted_.size(); left > 0; --left) {
    if (entry == unposted_.end()) entry = unposted_.begin();
    const LinkId link = entry->first;
    const bool had_posted = posted_.size() != before;
    entry = Offer(link, entry->second) ? unposted_.erase(entry) : std::next(entry);
    if (!had_posted && posted_.size() != before) last_first_ = link;
  }
  return posted_.size() != before;
}

bool InnerDevice::Consume(const DeviceEvent& event) {
  using Kind = DeviceEvent::Kind;
  switch (event.kind) {
    case Kind::kCompleted:
      if (IsDecoratorsId(event.id)) OnCompletion(event);
      return IsDecoratorsId(event.id);
    case Kind::kRegistered:
    case Kind::kDeregistered: return EndCommand(region_commands_, event.region, event);
    case Kind::kGranted:
    case Kind::kRevoked: return EndCommand(grant_commands_, event.grant, event);
    default: return false;
  }
}

Duration InnerDevice::Arm(TimePoint now, Waits& descriptors) {
  if (has_unoffered_) return {};
  return std::min({device_->Arm(now, descriptors),
                   executor_ != nullptr ? executor_->Arm(now, descriptors) : Duration::max(),
                   unposted_.empty() ? Duration::max() : kRefusalNap});
}

}  // namespace fenceline::internal
