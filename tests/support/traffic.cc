// The books of a Traffic. traffic/ has each transport's part.
#include "tests/support/traffic.h"

#include <algorithm>

namespace fenceline::test {

Traffic::Traffic(Engine& near, Engine& far, TrafficOptions options)
    : options_(std::move(options)),
      size_(options_.bytes),
      near_{.engine = near, .poison = 'N'},
      far_{.engine = far, .poison = 'F'} {
  for (Side* side : {&near_, &far_}) {
    const std::string which = side == &near_ ? "near" : "far";
    side->address = side->engine.Listen("127.0.0.1:0").value();
    side->bytes.assign(2 * size_, 'x');
    side->engine_part = &AddPart(which + " Engine", *side, Frees::kMemory);
    side->engine_part->end = [side] { side->engine = {}; };
    side->memory_part = &AddPart(which + " Memory", *side, Frees::kMemory);
    side->memory =
        Keep(*side->memory_part, side->engine.Register(side->bytes.data(), 2 * size_).value());
  }
}

Traffic::Part& Traffic::AddPart(std::string name, Side& side, Frees frees) {
  const std::scoped_lock lock(mutex_);
  return parts_.emplace_back(
      Part{.name = std::move(name), .side = &side, .frees_memory = frees == Frees::kMemory});
}

void Traffic::Hold(Part& part, std::shared_ptr<void> object) {
  const std::scoped_lock lock(mutex_);
  part.objects.push_back(std::move(object));
}

std::shared_lock<std::shared_mutex> Traffic::Use(std::initializer_list<const Part*> parts) {
  std::shared_lock lock(using_);
  if (std::ranges::any_of(parts, &Part::ending)) lock.unlock();
  return lock;
}

void Traffic::Destroy(Part& part) {
  {
    const std::scoped_lock lock(using_);
    part.ending = true;
  }
  if (part.end) part.end();
  part.objects.clear();
}

void Traffic::End(size_t index) {
  Part& part = parts_[index];
  Destroy(part);
  const std::scoped_lock lock(mutex_);
  part.ended_by = std::this_thread::get_id();
  for (const Owed& owed : promises_) {
    const bool with_engine =
        owed.part->side->engine_part == &part && owed.due == Due::kWithPartOrEngine;
    const bool due = with_engine || (owed.part == &part && owed.due != Due::kInTheEnd);
    if (due && owed.made && owed.calls == 0)
      Violate(std::string(owed.name) + " had not run when the " + part.name + " had ended");
  }
  if (part.frees_memory) Reclaim(*part.side);
}

std::vector<std::string> Traffic::Finish() {
  for (size_t index = parts_.size(); index-- > 0;) {
    if (!parts_[index].ending) End(index);
  }
  for (const Owed& owed : promises_) {
    if (owed.calls == (owed.made ? 1 : 0)) continue;
    Violate(std::string(owed.name) + " ran " + std::to_string(owed.calls) +
            " times after its call " + (owed.made ? "succeeded" : "failed"));
  }
  for (const Side* side : {&near_, &far_}) {
    if (options_.peers_are_honest &&
        side->bytes.find_first_not_of(side->poison) != std::string::npos)
      Violate("the " + side->memory_part->name + " was written to after it was safe");
  }
  return violations_;
}

std::vector<std::string> Traffic::FinishInherited() {
  for (Part& part : parts_) Destroy(part);
  return violations_;
}

size_t Traffic::Promise(Part& part, const char* name, Due due) {
  const std::scoped_lock lock(mutex_);
  promises_.push_back({.part = &part, .name = name, .due = due});
  return promises_.size() - 1;
}

bool Traffic::Made(size_t promise, const Status& call) {
  const std::scoped_lock lock(mutex_);
  return promises_[promise].made = call.ok();
}

void Traffic::Kept(size_t promise) {
  std::unique_lock lock(mutex_);
  ++promises_.at(promise).calls;
  const Owed owed = promises_[promise];
  lock.unlock();
  RunCallback(*owed.part, owed.name, owed.due);
}

void Traffic::Heard(const Part& part, const char* name) {
  RunCallback(part, name, Due::kWithPartOrEngine);
}

// A callback may end its own part, but no other thread's destructor may return while it runs.
void Traffic::RunCallback(const Part& part, const char* name, Due due) {
  ++callbacks_;
  CheckNotEnded(part, name, due, false);
  if (options_.in_callback && due != Due::kWithPart) options_.in_callback();
  CheckNotEnded(part, name, due, true);
}

void Traffic::CheckNotEnded(const Part& part, const char* name, Due due, bool by_other_threads) {
  const std::scoped_lock lock(mutex_);
  const auto check = [&](const Part& owner) {
    if (owner.ended_by == std::thread::id()) return;
    if (by_other_threads && owner.ended_by == std::this_thread::get_id()) return;
    Violate(std::string(name) + " ran after the " + owner.name + " had ended");
  };
  if (due != Due::kInTheEnd) check(part);
  if (due == Due::kWithPartOrEngine) check(*part.side->engine_part);
}

void Traffic::CheckBytes(std::string_view bytes) {
  if (options_.peers_are_honest && bytes.find_first_not_of('x') != std::string_view::npos)
    Violate("wrong bytes came, as they do if memory is read after it was safe");
}

void Traffic::Reclaim(Side& side) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(side.reclaimed, true)) return;
  CheckBytes(side.bytes);
  std::ranges::fill(side.bytes, side.poison);
}

void Traffic::ExpectClosed(const char* call, const Status& status) {
  if (status.code() == Code::kClosed && status.message().find("fork") != std::string::npos) return;
  Violate(std::string(call) + " gave '" + std::string(ToString(status.code())) +
          "': " + status.message());
}

void Traffic::Violate(std::string what) {
  const std::scoped_lock lock(mutex_);
  violations_.push_back(std::move(what));
}

}  // namespace fenceline::test
