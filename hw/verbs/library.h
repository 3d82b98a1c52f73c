// libibverbs, loaded when first asked for. The data path is inline in its header, and calls through
// the context, so it needs no symbol.
#pragma once

#include <fenceline/status.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <memory>
#include <string_view>

namespace fenceline::internal {

#define FL_VERBS_FUNCTIONS(X) \
  X(get_device_list)          \
  X(free_device_list)         \
  X(open_device)              \
  X(close_device)             \
  X(query_device)             \
  X(get_async_event)          \
  X(ack_async_event)          \
  X(alloc_pd)                 \
  X(dealloc_pd)               \
  X(reg_mr_iova2)             \
  X(dereg_mr)                 \
  X(create_comp_channel)      \
  X(destroy_comp_channel)     \
  X(create_cq)                \
  X(destroy_cq)               \
  X(get_cq_event)             \
  X(ack_cq_events)            \
  X(create_srq)               \
  X(destroy_srq)              \
  X(create_qp)                \
  X(modify_qp)                \
  X(destroy_qp)               \
  X(qp_to_qp_ex)              \
  X(create_ah)                \
  X(destroy_ah)               \
  X(fork_init)

struct Libibverbs {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define FL_DECLARE(name) decltype(&::ibv_##name) name = nullptr;
  FL_VERBS_FUNCTIONS(FL_DECLARE)
#undef FL_DECLARE
  // It fills the structure only as far as `flags`.
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*) = nullptr;
  decltype(&::_ibv_query_gid_table) query_gid_table = nullptr;
  // Null in releases that lack them.
  decltype(&::ibv_reg_dmabuf_mr) reg_dmabuf_mr = nullptr;
  decltype(&::ibv_query_ece) query_ece = nullptr;
  decltype(&::ibv_set_ece) set_ece = nullptr;
};

// Loads FENCELINE_LIBIBVERBS, or else libibverbs.so.1, once, and makes it safe to fork.
const Result<Libibverbs>& LoadLibibverbs();
// Once it is loaded.
inline const Libibverbs& Ibv() { return *LoadLibibverbs(); }

// These return an errno.
inline int TryToFree(ibv_mr* region) { return Ibv().dereg_mr(region); }
inline int TryToFree(ibv_mw* window) { return ibv_dealloc_mw(window); }
inline int TryToFree(ibv_qp* pair) { return Ibv().destroy_qp(pair); }

struct VerbsDeleter {
  void operator()(ibv_device** list) const { Ibv().free_device_list(list); }
  void operator()(ibv_context* context) const;
  void operator()(ibv_pd* domain) const { Ibv().dealloc_pd(domain); }
  void operator()(ibv_mr* region) const { TryToFree(region); }
  void operator()(ibv_comp_channel* channel) const;
  void operator()(ibv_cq* queue) const { Ibv().destroy_cq(queue); }
  void operator()(ibv_srq* queue) const { Ibv().destroy_srq(queue); }
  void operator()(ibv_qp* pair) const { TryToFree(pair); }
  void operator()(ibv_ah* handle) const { Ibv().destroy_ah(handle); }
  void operator()(ibv_mw* window) const { TryToFree(window); }
};
template <typename Object>
using Owned = std::unique_ptr<Object, VerbsDeleter>;

// No forked child keeps the descriptors of these two. They are null, with errno set, if they fail.
Owned<ibv_context> OpenContext(ibv_device& device);
Owned<ibv_comp_channel> OpenChannel(ibv_context& context);

// Whether the NIC was removed or reset under this context, and so has forgotten all its objects.
bool IsGone(ibv_context& context);

// Each try to free an object is a command to the firmware, and a line in the kernel's log if it
// fails.
inline constexpr std::chrono::milliseconds kRefusalPause{10};

// For an object that a fence rests on. If the NIC refuses, the object lives on: try again later.
template <typename Object>
[[nodiscard]] bool Free(Owned<Object>& object) {
  if (object == nullptr) return true;
  ibv_context& context = *object->context;
  // A NIC that is gone says EIO, but so does one whose firmware has failed this command.
  const int error = TryToFree(object.get());
  if (error != 0 && (error != EIO || !IsGone(context))) return false;
  static_cast<void>(object.release());  // NOLINT(bugprone-unused-return-value)
  return true;
}

// For a call that pins `bytes`. Where the limit on locked memory may be the cause, it says so.
Status PinFailure(std::string_view what, size_t bytes, int error);

}  // namespace fenceline::internal
