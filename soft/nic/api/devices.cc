// Listing, opening and asking the NICs, and their asynchronous events.
#include <fcntl.h>
#include <net/if.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "soft/nic/api/common.h"

namespace fenceline::nic {
namespace {

std::atomic<ibv_fork_status>& ForkStatus() {
  static std::atomic<ibv_fork_status> status = IBV_FORK_DISABLED;
  return status;
}

template <size_t Size>
void PutText(char (&field)[Size], const std::string& text) {  // NOLINT(*-c-arrays)
  text.copy(field, Size - 1);
}

Nic* MakeNic(const Profile& profile, int index) {
  auto* nic = new Nic{};
  nic->index = index;
  nic->node_type = profile.is_efa() ? IBV_NODE_UNSPECIFIED : IBV_NODE_CA;
  nic->transport_type = profile.is_efa() ? IBV_TRANSPORT_UNSPECIFIED : IBV_TRANSPORT_IB;
  PutText(nic->name, profile.NicName(nic->number()));
  PutText(nic->dev_name, fmt::format("uverbs{}", nic->number()));
  PutText(nic->dev_path, fmt::format("/sys/class/infiniband_verbs/{}", nic->dev_name));
  PutText(nic->ibdev_path, fmt::format("/sys/class/infiniband/{}", nic->name));
  return nic;
}

// Each index has one for good, because librdmacm tells devices apart by their addresses. The list
// takes no lock, which a fork could leave held.
Nic* NicWithIndex(const Profile& profile, int index) {
  static std::atomic<Nic*> newest = nullptr;
  while (true) {
    Nic* first = newest;
    for (Nic* nic = first; nic != nullptr; nic = nic->older) {
      if (nic->index == index) return nic;
    }
    Nic* made = MakeNic(profile, index);
    made->older = first;
    if (!newest.compare_exchange_strong(first, made)) delete made;
  }
}

ibv_device_attr DeviceAttributes(const Context& context) {
  const Profile& profile = context.machine->profile();
  ibv_device_attr device{};
  PutText(device.fw_ver, std::string(kFirmwareVersion));
  device.node_guid = device.sys_image_guid = NicGuid(context.nic);
  device.max_mr_size = UINT64_MAX;
  device.page_size_cap = ~uint64_t{0xfff};
  device.vendor_id = profile.vendor_id;
  device.vendor_part_id = profile.part_id;
  device.max_qp = static_cast<int>(profile.max_pairs());
  device.max_qp_wr = static_cast<int>(profile.max_send_requests);
  device.max_sge = static_cast<int>(profile.max_segments);
  device.max_sge_rd = static_cast<int>(profile.max_rdma_segments);
  device.max_cq = device.max_ah = 1 << 20;
  device.max_cqe = kMaxCompletionEntries;
  device.max_mr = kMaxKeys - 1;
  device.max_pd = kMaxDomains - 1;
  device.max_pkeys = device.phys_port_cnt = 1;
  if (profile.is_efa()) return device;
  device.device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID |
                            IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_MEM_WINDOW |
                            IBV_DEVICE_MEM_WINDOW_TYPE_2B | IBV_DEVICE_MEM_MGT_EXTENSIONS;
  device.max_qp_rd_atom = device.max_qp_init_rd_atom = kMaxReadsInFlight;
  device.max_res_rd_atom = device.max_qp * kMaxReadsInFlight;
  device.atomic_cap = IBV_ATOMIC_HCA;
  device.max_mw = device.max_mr;
  device.local_ca_ack_delay = 15;
  device.max_mcast_grp = kMaxGroups;
  device.max_mcast_qp_attach = device.max_qp;
  device.max_total_mcast_qp_attach = kMaxGroups * device.max_qp;
  if (!profile.has_shared_receives) return device;
  device.device_cap_flags |= IBV_DEVICE_SRQ_RESIZE;
  device.max_srq = 1 << 20;
  device.max_srq_wr = kMaxReceiveRequests;
  device.max_srq_sge = device.max_sge;
  return device;
}

// The caller's structure may be of an older or a newer release.
template <typename Attributes>
int CopyOut(const Attributes& from, void* to, size_t bytes) {
  std::memset(to, 0, bytes);
  std::memcpy(to, &from, std::min(bytes, sizeof from));
  return 0;
}

int QueryDeviceEx(ibv_context* context, const ibv_query_device_ex_input* input,
                  ibv_device_attr_ex* to, size_t bytes) {
  if (input != nullptr && input->comp_mask != 0) return Refuse(EINVAL, "comp_mask must be zero");
  if (const int error = RefuseIfGone(context)) return error;
  ibv_device_attr_ex device{};
  device.orig_attr = DeviceAttributes(Context::Of(context));
  device.device_cap_flags_ex = device.orig_attr.device_cap_flags;
  device.phys_port_cnt_ex = 1;
  if (!Context::Of(context).machine->profile().is_efa()) {
    device.completion_timestamp_mask = UINT64_MAX;
    device.hca_core_clock = 1'000'000;  // In kHz.
  }
  return CopyOut(device, to, bytes);
}

int QueryClock(ibv_context* /*context*/, ibv_values_ex* values) {
  values->comp_mask &= IBV_VALUES_MASK_RAW_CLOCK;
  values->raw_clock = {
      .tv_sec = 0, .tv_nsec = std::chrono::system_clock::now().time_since_epoch() / Duration(1)};
  return 0;
}

int CheckPort(uint32_t port) {
  return port == kOnlyPort ? 0
                           : Refuse(EINVAL, "there is no port {}; the NIC has only port 1", port);
}

int QueryPort(ibv_context* context, uint8_t number, ibv_port_attr* to, size_t bytes) {
  if (const int error = CheckPort(number); error != 0) return error;
  if (const int error = RefuseIfGone(context)) return error;
  const Context& own = Context::Of(context);
  const Profile& profile = own.machine->profile();
  const bool down = own.machine->IsDown(own.nic);
  ibv_port_attr port{};
  port.state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
  port.phys_state = down ? 3 : 5;  // Disabled, or link up.
  port.max_mtu = IBV_MTU_4096;
  port.active_mtu = static_cast<ibv_mtu>(std::countr_zero(profile.mtu / 128));
  port.gid_tbl_len = static_cast<int>(own.machine->gids(own.nic).slots());
  port.max_msg_sz = profile.max_send_bytes;
  port.pkey_tbl_len = port.max_vl_num = 1;
  port.lid = profile.Lid(own.nic);
  port.sm_lid = profile.Lid(0);
  port.active_width = 2;   // Four lanes,
  port.active_speed = 32;  // of 25 Gb/s.
  port.link_layer = profile.is_efa()        ? IBV_LINK_LAYER_UNSPECIFIED
                    : profile.is_ethernet() ? IBV_LINK_LAYER_ETHERNET
                                            : IBV_LINK_LAYER_INFINIBAND;
  port.port_cap_flags = profile.port_capabilities();
  if (profile.is_ethernet()) port.flags = IBV_QPF_GRH_REQUIRED;
  return CopyOut(port, to, bytes);
}

ibv_gid_entry DescribeGid(const GidTable& gids, uint32_t index) {
  const GidEntry& gid = *gids.At(index);
  return {.gid = GidOf(gid.bytes),
          .gid_index = index,
          .port_num = kOnlyPort,
          .gid_type = gid.type,
          .ndev_ifindex = gid.type != GidEntry::kInfiniBand ? if_nametoindex("lo") : 0};
}

// ENODATA is for an empty slot.
int QueryGid(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry& entry) {
  if (const int error = CheckPort(port); error != 0) return error;
  const Entered machine(context);
  if (const int error = machine.RefuseIfGone()) return error;
  const GidTable& gids = machine->gids(Context::Of(context).nic);
  if (index >= gids.slots()) {
    return Refuse(EINVAL, "GID index {} is beyond the table's {} slots", index, gids.slots());
  }
  entry = gids.At(index) != nullptr ? DescribeGid(gids, index) : ibv_gid_entry{};
  return gids.At(index) != nullptr ? 0 : ENODATA;
}

// The inline functions would fail by themselves where these are null, but in silence.
void InstallRefusals(Context& context) {
  context.open_xrcd = [](auto...) -> ibv_xrcd* { return Unsupported("XRC"); };
  context.create_srq_ex = [](auto...) -> ibv_srq* { return Unsupported("XRC or tag matching"); };
  context.alloc_dm = [](auto...) -> ibv_dm* { return Unsupported("device memory"); };
  context.alloc_td = [](auto...) -> ibv_td* { return Unsupported("a thread domain"); };
  context.alloc_parent_domain = [](auto...) -> ibv_pd* { return Unsupported("a parent domain"); };
  context.alloc_null_mr = [](auto...) -> ibv_mr* { return Unsupported("ibv_alloc_null_mr"); };
  context.ibv_create_flow = [](auto...) -> ibv_flow* { return Unsupported("flow steering"); };
  context.create_wq = [](auto...) -> ibv_wq* { return Unsupported("ibv_create_wq"); };
  context.create_counters = [](auto...) -> ibv_counters* {
    return Unsupported("ibv_create_counters");
  };
  context.advise_mr = [](auto...) -> int { return Unsupported("on-demand paging"); };
  context.modify_cq = [](auto...) -> int { return Unsupported("CQ moderation"); };
  context.modify_qp_rate_limit = [](auto...) -> int { return Unsupported("packet pacing"); };
}

// The counters of the event's object: how many were fetched, and how many acknowledged.
struct EventBooks {
  ibv_context* context = nullptr;
  uint32_t* given = nullptr;
  uint32_t* acknowledged = nullptr;
};

EventBooks BooksOf(const ibv_async_event& event) {
  if (IsOfPort(event.event_type)) return {};
  switch (event.event_type) {
    case IBV_EVENT_CQ_ERR: {
      CompletionQueue& queue = CompletionQueue::Of(event.element.cq);
      return {queue.context, &queue.async_events_given, &queue.async_events_completed};
    }
    case IBV_EVENT_SRQ_LIMIT_REACHED: {
      auto* queue = static_cast<SharedReceiveQueue*>(event.element.srq);
      return {queue->context, &queue->events_given, &queue->events_completed};
    }
    default: {
      ibv_qp* pair = event.element.qp;
      return {pair->context, &QueuePair::Of(pair).events_given, &pair->events_completed};
    }
  }
}

}  // namespace

void AdoptAfterFork(ibv_context* context) {
  if (context == nullptr) {
    Report(Bug::kState,
           "a verbs call has a null context, and crashes. An id has one only once it is bound to a "
           "NIC's address, or has resolved one");
  }
  Context& own = Context::Of(context);
  Machine* parents = own.machine;
  if (!parents->abandoned()) return;
  const Locked inherited(*parents);
  if (own.machine != parents || own.is_gone || own.queues > 0 ||
      std::ranges::any_of(own.domains, [](const Domain* domain) { return domain->users > 0; })) {
    return;
  }
  Machine* machine = Machine::OfProcess();
  const EventQueue<ibv_async_event> fresh;
  if (machine == nullptr || !fresh.counter) return;
  fcntl(fresh.counter.get(), F_SETFL, fcntl(context->async_fd, F_GETFL));
  dup3(fresh.counter.get(), context->async_fd, O_CLOEXEC);
  own.async.events.clear();
  parents->contexts().erase(&own);
  const Locked locked(*machine);
  for (Domain* domain : own.domains) domain->handle = domain->number = machine->NewDomain();
  machine->contexts().insert(&own);
  own.machine = machine;
}

extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  if (count != nullptr) *count = 0;
  if (!ProcessSettings().ok()) return Refused{EINVAL};
  const Settings& settings = *ProcessSettings();
  auto* list = new ibv_device*[settings.nics + 1]();
  int listed = 0;
  for (const int index : Machine::ListedIndexes(settings))
    list[listed++] = NicWithIndex(settings.profile, index);
  if (count != nullptr) *count = listed;
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }
const char* ibv_get_device_name(ibv_device* device) { return device->name; }
int ibv_get_device_index(ibv_device* device) { return static_cast<Nic*>(device)->index; }
__be64 ibv_get_device_guid(ibv_device* device) {
  return NicGuid(static_cast<Nic*>(device)->number());
}
const char* ibv_get_sysfs_path() { return "/sys"; }

int ibv_read_sysfs_file(const char* folder, const char* name, char* text, size_t room) {
  const Descriptor file(open(fmt::format("{}/{}", folder, name).c_str(), O_RDONLY | O_CLOEXEC));
  ssize_t bytes = file && room > 0 ? read(file.get(), text, room - 1) : -1;
  if (bytes > 0 && text[bytes - 1] == '\n') --bytes;
  if (bytes >= 0) text[bytes] = '\0';
  return static_cast<int>(bytes);
}

ibv_context* ibv_open_device(ibv_device* device) {
  Machine* machine = Machine::OfProcess();
  if (machine == nullptr) return nullptr;
  auto own = std::make_unique<Context>();
  own->commands = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!own->async.counter || !own->commands)
    return Refuse(errno, "cannot make an event descriptor");
  own->machine = machine;
  own->nic = static_cast<Nic*>(device)->number();
  own->sz = sizeof(verbs_context);
  own->query_port = QueryPort;
  own->query_device_ex = QueryDeviceEx;
  own->query_rt_values = QueryClock;
  ibv_context& context = own->context;
  context.device = device;
  context.cmd_fd = own->commands.get();
  context.async_fd = own->async.counter.get();
  context.num_comp_vectors = kCompletionVectors;
  context.abi_compat = __VERBS_ABI_IS_EXTENDED;  // NOLINT(*-int-to-ptr)
  InstallRefusals(*own);
  InstallMemoryFunctions(*own);
  InstallCompletionFunctions(*own);
  InstallPairFunctions(*own);
  const Entered entered(&context);
  if (entered->HasRemoved(own->nic)) return Refuse(ENOENT, "{} was removed", device->name);
  entered->contexts().insert(own.release());
  return &context;
}

// As in the kernel, what is left on the context stops. Its memory stays, as with libibverbs.
int ibv_close_device(ibv_context* context) {
  const Entered machine(context);
  Context& own = Context::Of(context);
  machine->Stop(own);
  for (const Domain* domain : own.domains) machine->FreeDomain(domain->number);
  machine->contexts().erase(&own);
  own.async.counter = {};
  own.commands = {};
  if (own.domains.empty() && own.queues == 0) delete &own;
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* attributes) {
  if (const int error = RefuseIfGone(context)) return error;
  *attributes = DeviceAttributes(Context::Of(context));
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* attributes) {
  return QueryPort(context, port, reinterpret_cast<ibv_port_attr*>(attributes),
                   offsetof(ibv_port_attr, port_cap_flags2));
}

int ibv_query_gid(ibv_context* context, uint8_t port, int index, ibv_gid* gid) {
  ibv_gid_entry entry{};
  if (const int error = QueryGid(context, port, index, entry); error != 0 && error != ENODATA)
    return -1;
  *gid = entry.gid;
  return 0;
}

// Its values are 0 for InfiniBand and RoCE v1, and 1 for RoCE v2.
int ibv_query_gid_type(ibv_context* context, uint8_t port, unsigned index, unsigned* type) {
  ibv_gid_entry entry{};
  if (const int error = QueryGid(context, port, index, entry); error != 0 && error != ENODATA)
    return -1;
  *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 1 : 0;
  return 0;
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* entry,
                      uint32_t flags, size_t entry_bytes) {
  if (flags != 0 || entry_bytes < sizeof *entry) return Refuse(EINVAL, "flags must be zero");
  return QueryGid(context, port, index, *entry);
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t room,
                             uint32_t flags, size_t entry_bytes) {
  if (flags != 0 || entry_bytes < sizeof *entries)
    return -Refuse(EINVAL, "flags must be zero").error;
  const Entered machine(context);
  if (const int error = machine.RefuseIfGone()) return -error;
  const GidTable& gids = machine->gids(Context::Of(context).nic);
  size_t count = 0;
  for (uint32_t index = 0; index < gids.slots(); ++index) {
    if (gids.At(index) == nullptr) continue;
    if (count == room) return -Refuse(EINVAL, "the GID table has more than {} entries", room).error;
    CopyOut(DescribeGid(gids, index), reinterpret_cast<std::byte*>(entries) + count++ * entry_bytes,
            entry_bytes);
  }
  return static_cast<ssize_t>(count);
}

int ibv_query_pkey(ibv_context* /*context*/, uint8_t port, int index, __be16* key) {
  if (CheckPort(port) != 0) return -1;
  if (index != 0)
    return Refuse(ENOENT, "there is no P_Key {}; the table has one", index).MinusOne();
  *key = 0xffff;
  return 0;
}

int ibv_get_pkey_index(ibv_context* /*context*/, uint8_t port, __be16 key) {
  if (CheckPort(port) != 0) return -1;
  return key == 0xffff ? 0 : Refuse(ENOENT, "the only P_Key is 0xffff").MinusOne();
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  for (eventfd_t one = 0; eventfd_read(context->async_fd, &one) == 0;) {
    const Entered machine(context);
    std::deque<ibv_async_event>& events = Context::Of(context).async.events;
    if (events.empty() && machine.is_gone()) return Refused{EIO}.MinusOne();
    if (events.empty()) continue;
    *event = events.front();
    events.pop_front();
    if (const EventBooks books = BooksOf(*event); books.given != nullptr) ++*books.given;
    return 0;
  }
  return -1;
}

void ibv_ack_async_event(ibv_async_event* event) {
  const EventBooks books = BooksOf(*event);
  if (books.context != nullptr) Entered(books.context).Acknowledge(*books.acknowledged, 1);
}

// Keys name addresses and pin nothing, so a fork moves no page from under them.
int ibv_fork_init() {
  ForkStatus() = IBV_FORK_ENABLED;
  return 0;
}

ibv_fork_status ibv_is_fork_initialized() {
  const bool is_old = ProcessSettings().ok() && !ProcessSettings()->profile.copies_on_fork;
  return is_old ? ForkStatus().load() : IBV_FORK_UNNEEDED;
}

int ibv_dontfork_range(void* /*base*/, size_t /*bytes*/) { return 0; }
int ibv_dofork_range(void* /*base*/, size_t /*bytes*/) { return 0; }

// Real providers announce themselves when they are loaded. They find no device here.
void verbs_register_driver_25(const void* /*driver*/) {}
void verbs_register_driver_33(const void* /*driver*/) {}
void verbs_register_driver_34(const void* /*driver*/) {}
void verbs_register_driver_57(const void* /*driver*/) {}
void verbs_register_driver_59(const void* /*driver*/) {}
void verbs_register_driver_64(const void* /*driver*/) {}
void verbs_register_driver_65(const void* /*driver*/) {}
bool verbs_allow_disassociate_destroy = false;  // NOLINT(*-non-const-global-variables)

}  // extern "C"
}  // namespace fenceline::nic
