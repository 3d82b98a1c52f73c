// What the files of the stand-in's C interface share. exports.txt lists what it exports.
#pragma once

#include <infiniband/verbs.h>

#include "soft/nic/machine.h"
#include "soft/nic/queue_pair.h"

// The header hides these exported functions behind macros.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

namespace fenceline::nic {

inline constexpr int kMaxCompletionEntries = (1 << 22) - 1;
inline constexpr int kCompletionVectors = 4;

// The kernel finds an object by its handle. These return an error number.
inline int CheckHandle(std::string_view call, uint32_t found, uint32_t given) {
  if (found == given) return 0;
  return Refuse(Bug::kRequest, ENOENT,
                "{}: the object's handle is {}, and was {}; something has overwritten it", call,
                found, given);
}
// By `variable`, a user can demand that mlx5 keep a kind of queue in huge pages.
int CheckHugePages(const Profile& profile, const char* variable);

// By the address of its code. UCX, libfabric and MPI leave freed memory registered on purpose, in
// caches that have their own ways to learn of what is unmapped.
bool IsMiddleware(const void* caller);
bool IsUcx(const void* caller);
bool IsRdmacm(const void* caller);

// Before anything is made on a context. librdmacm keeps its contexts for good, so a forked child
// must be able to use them. One with nothing but unused domains becomes the child's own.
void AdoptAfterFork(ibv_context* context);

// Each fills in its part of a new context's function tables.
void InstallMemoryFunctions(Context& context);
void InstallCompletionFunctions(Context& context);
void InstallPairFunctions(Context& context);

ibv_cq_ex* CreateCompletionQueue(ibv_context* context, ibv_cq_init_attr_ex* attributes);
ibv_qp* CreatePair(ibv_context* context, ibv_qp_init_attr_ex& attributes,
                   const VendorAttributes& vendor);
// The same, from the older structure.
ibv_qp* CreatePair(ibv_pd* domain, ibv_qp_init_attr& attributes, const VendorAttributes& vendor);

// The ibv_wr_ functions that `pair.builders` names.
void InstallBuilders(QueuePair& pair);
void SetTarget(Request::Work& work, ibv_ah* handle, uint32_t target, uint64_t secret);
// For the request that is being built.
void SetDraftTarget(QueuePair& pair, ibv_ah* handle, uint32_t target, uint64_t secret);
void AppendInline(Request& request, const void* data, size_t bytes);
Binding BindingOf(const ibv_mw& window, uint32_t key, const ibv_mw_bind_info& range);

}  // namespace fenceline::nic
