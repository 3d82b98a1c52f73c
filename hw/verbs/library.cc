#include "hw/verbs/library.h"

#include <unistd.h>

#include <cerrno>

#include "hw/memlock.h"
#include "hw/own_call.h"
#include "hw/shared_library.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline::internal {
namespace {

Result<Libibverbs> LoadVerbs() {
  SharedLibrary file({.library = "libibverbs",
                      .soname = "libibverbs.so.1",
                      .variable = "FENCELINE_LIBIBVERBS",
                      .package = "libibverbs1 and ibverbs-providers"});
  Libibverbs library;
#define FL_FIND(name) file.Find(library.name, "ibv_" #name);
  FL_VERBS_FUNCTIONS(FL_FIND)
#undef FL_FIND
  file.Find(library.query_port, "ibv_query_port");
  file.Find(library.query_gid_table, "_ibv_query_gid_table");
  file.FindOptional(library.reg_dmabuf_mr, "ibv_reg_dmabuf_mr");
  file.FindOptional(library.query_ece, "ibv_query_ece");
  file.FindOptional(library.set_ece, "ibv_set_ece");
  if (!file.status().ok()) return file.status();
  SharedLibrary::DeclareKeyRevocation();

  // It fails only if the application has registered memory already, and then the choice was its
  // own.
  decltype(&::ibv_is_fork_initialized) fork_status = nullptr;
  file.FindOptional(fork_status, "ibv_is_fork_initialized");
  if (fork_status == nullptr || fork_status() == IBV_FORK_DISABLED) library.fork_init();
  return library;
}

}  // namespace

const Result<Libibverbs>& LoadLibibverbs() {
  // Never destroyed: an engine with static storage may close after this would have been.
  static const auto* const library = new Result<Libibverbs>(LoadVerbs());
  return *library;
}

Owned<ibv_context> OpenContext(ibv_device& device) {
  Owned<ibv_context> context(Ibv().open_device(&device));
  if (context != nullptr) WithholdFromChildren({context->cmd_fd, context->async_fd});
  return context;
}

void VerbsDeleter::operator()(ibv_context* context) const {
  StopWithholding({context->cmd_fd, context->async_fd});
  Ibv().close_device(context);
}

Owned<ibv_comp_channel> OpenChannel(ibv_context& context) {
  Owned<ibv_comp_channel> channel(Ibv().create_comp_channel(&context));
  if (channel != nullptr) WithholdFromChildren({channel->fd});
  return channel;
}

void VerbsDeleter::operator()(ibv_comp_channel* channel) const {
  StopWithholding({channel->fd});
  // A removed NIC refuses to destroy the queue, which then holds on to its channel for good.
  if (Ibv().destroy_comp_channel(channel) != 0 && IsGone(*channel->context)) close(channel->fd);
}

// The kernel makes a channel with no help from the firmware, which may be what is failing.
bool IsGone(ibv_context& context) {
  const Owned<ibv_comp_channel> channel = OpenChannel(context);
  return channel == nullptr && errno == EIO;
}

Status PinFailure(std::string_view what, size_t bytes, int error) {
  Status failure = SystemFailure(what, error);
  const size_t limit = LockedMemoryLimit();
  if ((error != ENOMEM && error != EPERM) || limit == SIZE_MAX) return failure;
  return {Code::kUnavailable,
          fmt::format("{}. It needs {} more of locked memory, and the limit is {}; {}",
                      failure.message(), FormatSize(bytes), FormatSize(limit), kMemlockRemedy),
          error};
}

}  // namespace fenceline::internal
