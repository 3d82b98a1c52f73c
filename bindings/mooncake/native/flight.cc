#include "bindings/mooncake/native/flight.h"

#include <utility>

namespace fenceline::mooncake {

namespace {

Status Verdict(const Status& status, bool peer_is_quiet) {
  if (status.ok()) return status;
  std::string message = status.message();
  // The library's remedy is one that our callers cannot take.
  if (status.code() == Code::kStale) {
    message = message.substr(0, message.find(';')) +
              "; get its addresses again, and after a restart call send_probe";
  }
  if (!peer_is_quiet) {
    message +=
        ". The peer could not be asked to stop, so a write may still land there until it "
        "unregisters that memory";
  }
  return {status.code(), message};
}

}  // namespace

std::shared_ptr<Flight> Flight::Start(transfer::Agent& agent, const Plan& plan,
                                      std::shared_ptr<const Peer> peer,
                                      Clock::time_point deadline) {
  auto flight = std::make_shared<Flight>(agent);
  // One more, so that it does not finish while it is being submitted.
  flight->unfinished_ = plan.size() + 1;
  flight->segments_ = plan.remote();
  flight->peer_ = std::move(peer);
  flight->ids_.reserve(plan.size());
  size_t submitted = 0;
  for (bool goes_on = true; goes_on && submitted < plan.size(); ++submitted) {
    const Result<transfer::BatchId> id = agent.Submit(
        plan.batch(submitted, deadline),
        [flight](const transfer::Report& report) {
          if (!report.status.ok()) flight->Fail(report.status);
          flight->Finish(1, report.peer_is_quiet);
        },
        // The copy above lasts until on_done, which comes after this.
        [early = flight.get()](const Status& status) { early->Fail(status); });
    if (!id.ok()) {
      flight->Fail(id.status());
      break;
    }
    goes_on = flight->Add(*id);
    if (!goes_on) agent.Cancel(*id);
  }
  flight->Finish(plan.size() - submitted + 1, true);
  return flight;
}

bool Flight::Add(transfer::BatchId id) {
  const std::scoped_lock lock(mutex_);
  if (status_.ok()) ids_.push_back(id);
  return status_.ok();
}

void Flight::Fail(const Status& status) {
  std::vector<transfer::BatchId> others;
  {
    const std::scoped_lock lock(mutex_);
    if (!status_.ok()) return;
    status_ = status;
    others.swap(ids_);
  }
  for (const transfer::BatchId id : others) agent_.Cancel(id);
}

void Flight::Finish(size_t count, bool peer_is_quiet) {
  // A call whose verdict nobody collects must not keep its peer dialled.
  Peer::Table segments;
  std::shared_ptr<const Peer> peer;
  {
    const std::scoped_lock lock(mutex_);
    peer_is_quiet_ = peer_is_quiet_ && peer_is_quiet;
    unfinished_ -= count;
    if (unfinished_ > 0) return;
    segments.swap(segments_);
    peer.swap(peer_);
    std::vector<transfer::BatchId>().swap(ids_);
  }
  finished_.notify_all();
}

void Flight::LookAtPeer() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Peer> peer = peer_;
  lock.unlock();
  if (peer == nullptr) return;
  if (const Status status = peer->CheckListening(); !status.ok()) Fail(status);
}

std::optional<Status> Flight::Poll() {
  LookAtPeer();
  const std::scoped_lock lock(mutex_);
  if (unfinished_ > 0) return std::nullopt;
  return Verdict(status_, peer_is_quiet_);
}

Status Flight::Wait() {
  std::unique_lock lock(mutex_);
  while (!finished_.wait_for(lock, kLookInterval, [&] { return unfinished_ == 0; })) {
    lock.unlock();
    LookAtPeer();
    lock.lock();
  }
  return Verdict(status_, peer_is_quiet_);
}

}  // namespace fenceline::mooncake
