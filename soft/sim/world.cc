#include "soft/sim/world.h"

#include <algorithm>

namespace fenceline::internal {

std::unique_lock<std::mutex> World::CatchUp() {
  std::unique_lock lock(mutex_);
  const TimePoint now = std::chrono::steady_clock::now();
  while (now_ < now || next_event() <= now) Advance(now);
  return lock;
}

void World::RunNext() {
  now_ = std::max(now_, queue_.front().when);
  Happening& happening = *queue_.front().happening;
  std::ranges::pop_heap(queue_, IsLater());
  queue_.pop_back();
  const auto cut = happening.travels ? cut_.find(happening.path) : cut_.end();
  if (cut == cut_.end()) {
    happening.run.CallAndReset();
  } else {
    cut->second.push_back(std::move(happening.run));
  }
  happenings_.Give(happening);
}

World::Happening& World::Schedule(TimePoint when, Callback<void()>& event) {
  Happening& happening = happenings_.Take();
  happening.run = std::move(event);
  queue_.push_back({.when = when, .order = next_order_++, .happening = &happening});
  std::ranges::push_heap(queue_, IsLater());
  return happening;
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
