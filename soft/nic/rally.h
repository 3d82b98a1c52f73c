// Recognises a program that answers RDMA writes with writes, and spins on its memory in between.
//
// Without ptrace its NIC must place each write, and waking the thread for that costs ten times the
// rest. So the post that ends the program's turn waits briefly for the answer, and places it
// itself.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace fenceline::nic {

class Rally {
 public:
  void OnWriteArrived(bool needed_thread) {
    ++arrivals_;
    needs_help_ = needs_help_ || needed_thread;
    if (posts_ == 0) return;
    is_steady_ = std::exchange(posts_per_turn_, posts_) == posts_;
    posts_ = 0;
  }

  // Returns whether this post should wait.
  bool OnPost() {
    if (++posts_ != posts_per_turn_ || !is_steady_ || !needs_help_) return false;
    // A program that has gone over to polling, or could have more in flight, shows it only so.
    if (++turns_ % kTurnsBetweenTrials == 0) return needs_help_ = false;
    if (turns_off_ == 0) return true;
    --turns_off_;
    return false;
  }

  void OnWaited(bool was_answered) {
    turns_off_ = back_off_ = was_answered ? 0 : std::min(2 * back_off_ + 1, kMostTurnsOff);
  }

  uint64_t arrivals() const { return arrivals_; }

 private:
  static constexpr uint32_t kTurnsBetweenTrials = 4096;
  static constexpr uint32_t kMostTurnsOff = 255;

  uint64_t arrivals_ = 0;
  uint32_t posts_ = 0;  // Since the last arrival.
  uint32_t posts_per_turn_ = 0;
  bool is_steady_ = false;
  bool needs_help_ = false;
  uint32_t turns_ = 0;
  uint32_t turns_off_ = 0;
  uint32_t back_off_ = 0;
};

}  // namespace fenceline::nic
