#include "soft/sim/world.h"

#include <algorithm>

namespace fenceline::internal {

std::unique_lock<std::mutex> World::Enter() {
  if (!real_time_) return {};
  std::unique_lock lock(mutex_);
  const TimePoint now = std::chrono::steady_clock::now();
  while (now_ < now || next_event() <= now) Advance(now);
  return lock;
}

void World::Advance(TimePoint limit) {
  if (queue_.empty() || next_event() > limit) {
    now_ = std::max(now_, limit);
    return;
  }
  std::ranges::pop_heap(queue_, std::less<>());
  now_ = std::max(now_, queue_.back().when);
  Happening happening = happenings_.Take(queue_.back().event);
  queue_.pop_back();
  const auto cut = happening.travels ? cut_.find(happening.path) : cut_.end();
  if (cut == cut_.end()) {
    happening.run();
  } else {
    cut->second.push_back(std::move(happening.run));
  }
}

void World::Schedule(TimePoint when, Happening happening) {
  queue_.push_back(
      {.when = when, .order = next_order_++, .event = happenings_.Insert(std::move(happening))});
  std::ranges::push_heap(queue_, std::less<>());
}

void World::At(TimePoint when, Callback<void()> event) {
  Schedule(when, {.run = std::move(event), .path = {}});
}

void World::Carry(uint32_t from, uint32_t to, TimePoint when, Callback<void()> arrival) {
  Schedule(when, {.run = std::move(arrival), .travels = true, .path = {from, to}});
}

void World::Mend(uint32_t from, uint32_t to) {
  auto held = cut_.extract({from, to});
  if (!held) return;
  for (Callback<void()>& arrival : held.mapped()) arrival();
}

void World::MendAll() {
  while (!cut_.empty()) Mend(cut_.begin()->first.first, cut_.begin()->first.second);
}

}  // namespace fenceline::internal
