#include "bindings/mooncake/native/batch_ids.h"

#include <algorithm>
#include <utility>

#include "bindings/mooncake/native/errors.h"

namespace fenceline::mooncake {
namespace {

Status UnknownId(uint64_t id) {
  return {Code::kInvalidArgument, "there is no batch " + std::to_string(id) +
                                      "; ask for each once, and before " +
                                      std::to_string(BatchIds::kMost) + " later ones pile up"};
}

}  // namespace

void BatchIds::MakeRoom() {
  const std::scoped_lock lock(mutex_);
  while (flights_.size() >= kMost) {
    const auto oldest = std::ranges::find_if(
        flights_, [](const auto& entry) { return entry.second->is_finished(); });
    if (oldest == flights_.end()) {
      Refuse(std::to_string(kMost) +
             " batches are unfinished; wait for some with get_batch_transfer_status");
    }
    flights_.erase(oldest);
  }
}

uint64_t BatchIds::Add(std::shared_ptr<Flight> flight) {
  const std::scoped_lock lock(mutex_);
  flights_[++last_id_] = std::move(flight);
  return last_id_;
}

std::shared_ptr<Flight> BatchIds::Find(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = flights_.find(id);
  return found != flights_.end() ? found->second : nullptr;
}

void BatchIds::Free(std::span<const uint64_t> ids) {
  const std::scoped_lock lock(mutex_);
  for (const uint64_t id : ids) flights_.erase(id);
}

// The ids stay until the end, so that another thread that asks for one waits too.
Status BatchIds::Wait(std::span<const uint64_t> ids) {
  Status first;
  for (const uint64_t id : ids) {
    const std::shared_ptr<Flight> flight = Find(id);
    Status status = flight ? flight->Wait() : UnknownId(id);
    if (first.ok()) first = std::move(status);
  }
  Free(ids);
  return first;
}

std::optional<Status> BatchIds::Poll(uint64_t id) {
  const std::shared_ptr<Flight> flight = Find(id);
  std::optional<Status> status = flight ? flight->Poll() : UnknownId(id);
  if (status) Free({&id, 1});
  return status;
}

}  // namespace fenceline::mooncake
