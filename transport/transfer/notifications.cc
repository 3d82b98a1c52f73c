#include "transport/transfer/notifications.h"

#include "transport/transfer/agent.h"

namespace fenceline::internal {
namespace {

constexpr size_t kRememberedSenders = 16384;
// They must fit in a control frame.
constexpr size_t kSerialsInCloseReason = 4096;

}  // namespace

Delivery::Delivery(TransferAgent& agent)
    : Counted(agent.core()),
      Output(agent.consumer(), *this, TransferAgent::kNotification),
      agent(agent) {}

bool Delivery::Begin() {
  if (exposure != nullptr) std::exchange(exposure, nullptr)->undelivered.Remove(*this);
  return !answer;
}

void Delivery::Settle(Seen seen) {
  if (!Begin()) return;
  answer = seen;
  name = payload = {};
  for (const uint64_t session : std::exchange(askers, {})) {
    agent->target().TellNotified(session, serial, seen);
  }
}

void Notifications::OnSessionOpened(uint64_t sender) {
  Sender& record = senders_[sender];
  if (record.sessions++ == 0) departed_.erase(record.departure);
}

void Notifications::OnSessionFenced(uint64_t sender) {
  Sender& record = senders_[sender];
  if (--record.sessions > 0) return;
  departed_[record.departure = ++departures_] = sender;
  if (departed_.size() > kRememberedSenders) {
    senders_.erase(departed_.extract(departed_.begin()).mapped());
  }
}

void Notifications::Receive(const Arrival& arrival, Exposure* exposure) {
  auto& serials = senders_[arrival.sender].serials;
  serials.RaiseFloor(arrival.floor);
  const auto answer = [&](Seen seen) {
    agent_.target().TellNotified(arrival.session, arrival.serial, seen);
  };
  if (const auto found = serials.seen().find(arrival.serial); found != serials.seen().end()) {
    ++agent_.core().counters().transfer_notifications_repeated;
    Delivery& first = *found->second;
    return first.answer ? answer(*first.answer) : first.askers.push_back(arrival.session);
  }
  // Nobody waits for the answer to one below the floor.
  if (exposure == nullptr || exposure->ending() || !serials.IsNew(arrival.serial))
    return answer(Seen::kTooLate);
  ++agent_.core().counters().transfer_target_notifications;
  auto& delivery = New<Delivery>(agent_);
  delivery.serial = arrival.serial;
  delivery.askers = {arrival.session};
  delivery.exposure = exposure;
  delivery.name = exposure->name();
  delivery.payload = arrival.payload;
  exposure->undelivered.PushBack(delivery);
  serials.Add(arrival.serial, delivery);
  delivery.Emit();
}

std::string Notifications::HandledSerials(uint64_t sender) const {
  std::string serials;
  const auto& seen = senders_.at(sender).serials.seen();
  for (auto newest = seen.rbegin();
       newest != seen.rend() && serials.size() < kSerialsInCloseReason * sizeof(uint64_t);
       ++newest) {
    if (newest->second->answer == Seen::kYes) Writer{serials}(newest->first);
  }
  return serials;
}

void Notifications::Shutdown() {
  for (auto& entry : senders_) entry.second.serials = {};
}

}  // namespace fenceline::internal
