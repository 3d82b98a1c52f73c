// A DC target cannot shut out one peer. So each grant has a key of its own, and withdrawing that is
// the fence. The keys are memory windows, which spares a large pool from being pinned again.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "hw/verbs/card.h"

namespace fenceline::internal {

// mlx5 binds a window to no more.
inline constexpr size_t kMaxWindowBytes = size_t{1} << 31;

// For jobs, on any thread. They take turns.
class WindowKeys : public std::enable_shared_from_this<WindowKeys> {
 public:
  WindowKeys(std::shared_ptr<ProtectionDomain> domain, VerbsSettings settings)
      : domain_(std::move(domain)), settings_(std::move(settings)) {}

  // When the key is withdrawn, nothing reaches the memory through it.
  Result<std::unique_ptr<Key>> Bind(const ibv_mw_bind_info& range);

 private:
  struct Window {
    Owned<ibv_mw> handle;
    uint32_t binds = 0;
    bool unbind_failed = false;  // Each try may take a second, so there is only one.
  };
  class WindowKey;

  Status OpenBinder();
  Status Rebind(Window& window, const ibv_mw_bind_info& range);
  Result<Window> Take();
  void LayAside(Window window);
  // It takes the window only if it succeeds.
  bool Withdraw(Window& window);

  const std::shared_ptr<ProtectionDomain> domain_;
  const VerbsSettings settings_;
  std::mutex mutex_;  // For all that follows.
  // A bind is a work request, and a DC initiator cannot post one. This pair is connected to itself.
  Owned<ibv_cq> completions_;
  Owned<ibv_qp> binder_;
  std::vector<Window> free_;
  std::deque<Window> used_up_;
  std::set<uint32_t> freed_early_;  // Their numbers, which the NIC may give out again at once.
};

}  // namespace fenceline::internal
