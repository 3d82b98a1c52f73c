#include "transport/transfer/notifications.h"

#include <algorithm>

#include "transport/transfer/agent.h"

namespace fenceline::internal {
namespace {

constexpr size_t kRememberedSenders = 16384;
// They must fit in a control frame.
constexpr size_t kSerialsInLastWord = 4096;

}  // namespace

void Delivery::Settle(Seen seen) {
  if (answer) return;
  answer = seen;
  name = payload = {};
  for (const uint64_t session : std::exchange(askers, {})) {
    agent->target().TellNotified(session, serial, seen);
  }
}

Notifications::Notifications(TransferAgent& agent) : Task(agent.tasks()), agent_(agent) {}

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

void Notifications::Receive(const Arrival& arrival, const Exposed& exposed) {
  Sender& sender = senders_[arrival.sender];
  sender.floor = std::max(sender.floor, arrival.floor);
  sender.known.erase(sender.known.begin(), sender.known.lower_bound(sender.floor));
  const auto answer = [&](Seen seen) {
    agent_.target().TellNotified(arrival.session, arrival.serial, seen);
  };
  if (const auto found = sender.known.find(arrival.serial); found != sender.known.end()) {
    ++agent_.core().counters().transfer_notifications_repeated;
    Delivery& first = *found->second;
    return first.answer ? answer(*first.answer) : first.askers.push_back(arrival.session);
  }
  // Below the floor it may be a repeat that we have forgotten, and nobody waits for its answer.
  if (exposed.ending() || arrival.serial < sender.floor) return answer(Seen::kTooLate);
  const auto delivery = std::make_shared<Delivery>();
  delivery->agent = &agent_;
  delivery->serial = arrival.serial;
  delivery->askers = {arrival.session};
  delivery->exposure = exposed.terms().id;
  delivery->name = exposed.terms().name;
  delivery->payload = arrival.payload;
  waiting_.push_back(sender.known[arrival.serial] = delivery);
  agent_.core().tasks().Push(*this);
}

std::string Notifications::HandledSerials(uint64_t sender) const {
  std::string serials;
  const auto& known = senders_.at(sender).known;
  for (auto newest = known.rbegin();
       newest != known.rend() && serials.size() < kSerialsInLastWord * sizeof(uint64_t); ++newest) {
    if (newest->second->answer == Seen::kYes) Writer{serials}(newest->first);
  }
  return serials;
}

void Notifications::Drop(uint64_t exposure) {
  for (const std::shared_ptr<Delivery>& delivery : waiting_) {
    if (delivery->exposure == exposure) delivery->Settle(Seen::kTooLate);
  }
}

// All that are due, so that none comes after the word that its pages are safe. The answer follows
// the callback, because the initiator may then write to the same bytes again.
void Notifications::Run(Loop& loop) {
  const std::shared_ptr<TransferAgent> agent = agent_.shared_from_this();
  for (size_t due = waiting_.size(); due > 0 && !waiting_.empty(); --due) {
    const std::shared_ptr<Delivery> next = std::move(waiting_.front());
    waiting_.pop_front();
    if (next->answer) continue;
    // If the callback ends the agent or the engine, that must find the rest queued.
    if (!waiting_.empty()) agent->core().tasks().Push(*this);
    const std::string name = std::move(next->name);
    const std::string payload = std::move(next->payload);
    auto callback = agent->on_notification();
    bool returned = callback == nullptr;
    if (callback != nullptr) {
      loop.CallUser(agent->tasks(), [&] {
        (*std::exchange(callback, {}))(
            {.exposure = name, .payload = payload, .delivery = next.get()});
        returned = true;
      });
    }
    if (!next->deferred) next->Settle(returned ? Seen::kYes : Seen::kNotHandled);
  }
}

}  // namespace fenceline::internal
