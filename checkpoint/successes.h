// Lets a rank that died just as its checkpoint took its place hear of that when it is run again,
// alone or with the others. Otherwise it would wait for ranks that have finished.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/desk.h"

namespace fenceline::internal::checkpoint {

class Successes {
 public:
  using Senders = std::vector<std::shared_ptr<const Visitor>>;

  void Add(const std::string& name, Senders senders) {
    std::erase_if(kept_, [&](const auto& each) {
      return each.first == name || std::ranges::all_of(each.second, &Visitor::knows_of_success);
    });
    if (kept_.size() == kMostNames) kept_.pop_front();
    kept_.emplace_back(name, std::move(senders));
  }

  // Whether the part with that stamp is in place, and only sent again for such a death. If all
  // ranks have heard, or one brings something else, it is a new version in which one part is the
  // same.
  bool IsRepeat(const std::string& name, uint64_t stamp, TimePoint now) {
    const auto found = std::ranges::find(kept_, name, &decltype(kept_)::value_type::first);
    if (found == kept_.end()) return false;
    const auto died = [&](const auto& each) {
      return !each->knows_of_success && each->is_gone(now);
    };
    const auto sent_it = [&](const auto& each) { return each->part_stamp == stamp; };
    if (std::ranges::any_of(found->second, sent_it))
      return std::ranges::any_of(found->second, died);
    kept_.erase(found);
    return false;
  }

 private:
  static constexpr size_t kMostNames = 64;

  std::deque<std::pair<std::string, Senders>> kept_;
};

}  // namespace fenceline::internal::checkpoint
