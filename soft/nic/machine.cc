// The books of a process's NICs. progress.cc has their work.
#include "soft/nic/machine.h"

#include <bit>
#include <cstdlib>
#include <thread>

#include "soft/nic/direct.h"
#include "soft/nic/queue_pair.h"
#include "soft/nic/region_watch.h"
#include "transport/base/errors.h"
#include "transport/base/signals.h"

namespace fenceline::nic {
namespace {

// NOLINTBEGIN(*-non-const-global-variables)
std::mutex starting;
std::atomic<Machine*> running = nullptr;
Machine* last_abandoned = nullptr;  // Or a leak checker would blame the program.
// NOLINTEND(*-non-const-global-variables)

void HoldForLife(pthread_mutex_t& mutex) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&mutex, &attributes);
  pthread_mutex_lock(&mutex);
}

}  // namespace

const Result<Settings>& ProcessSettings() {
  static const auto* const settings = [] {
    const auto* parsed = new Result<Settings>(Settings::Parse(Choices::FromEnvironment()));
    if (!parsed->ok()) Say(parsed->status().message());
    return parsed;
  }();
  return *settings;
}

Machine::Machine(const Settings& settings)
    : settings_(settings),
      fabric_(settings),
      keys_(fabric_, settings.profile.family == Family::kMlx5 || settings.profile.is_efa()),
      pins_(settings.profile),
      faults_(*this, settings.plan),
      random_(settings.plan.seed),
      by_index_(settings.profile.max_pairs()),
      last_index_(internal::SystemRandom() % by_index_.size()) {
  for (int nic = 0; nic < settings.nics; ++nic) gids_.emplace_back(settings.profile, nic);
}

Machine* Machine::IfRunning() { return running; }

Machine* Machine::OfProcess() {
  if (!ProcessSettings().ok()) return Refused{EINVAL};
  [[maybe_unused]] static const bool handled = (HandleForks(), true);
  const std::lock_guard guard(starting);
  if (running != nullptr) return running;
  std::unique_ptr<Machine> machine(new Machine(*ProcessSettings()));
  if (const Status status = machine->Start(); !status.ok()) {
    Say(status.message());
    return Refused{status.vendor_code() != 0 ? status.vendor_code() : ENOSPC};
  }
  return running = machine.release();
}

Status Machine::Start() {
  if (Status status = fabric_.Join(); !status.ok()) return status;
  for (int nic = 0; nic < settings_.nics; ++nic) PublishAddresses(nic);
  kick_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!kick_) return internal::SystemFailure("cannot make an event descriptor", errno);
  const auto run = [](void* machine) -> void* {
    HoldForLife(static_cast<Machine*>(machine)->tables().alive);
    static_cast<Machine*>(machine)->RunThread();
  };
  const int error = StartThread("fenceline-nic", run, this);
  return error == 0 ? Status() : internal::SystemFailure("cannot start a thread", error);
}

int StartThread(const char* name, void* (*run)(void*), void* with) {
  const internal::SignalsBlocked blocked;
  pthread_t thread{};
  if (const int error = pthread_create(&thread, nullptr, run, with)) return error;
  pthread_setname_np(thread, name);
  return pthread_detach(thread);
}

// A child that kept the sockets would hide its parent's death from the peers.
void Machine::HandleForks() {
  const auto before = [] {
    starting.lock();
    if (running != nullptr) running.load()->Lock();
  };
  const auto in_parent = [] {
    if (running != nullptr) running.load()->lock_.unlock();
    starting.unlock();
  };
  const auto in_child = [] {
    if (Machine* machine = running.exchange(nullptr)) {
      machine->abandoned_ = true;
      machine->older_ = std::exchange(last_abandoned, machine);
      machine->waiters_ = 0;
      machine->kick_ = {};
      RegionWatch::Abandon();
      machine->fabric_.Abandon();
      machine->multicast_.Abandon();
      if (machine->connections_ != nullptr) machine->connections_->Abandon();
      machine->lock_.unlock();
    }
    starting.unlock();
  };
  pthread_atfork(before, in_parent, in_child);
}

Refused Machine::RefuseInChild() {
  return Refuse(EIO,
                "the device was in use before a fork; open it again in the child, or with "
                "librdmacm fork before making queues and regions");
}

int Machine::RefuseCreation(internal::Fault kind) {
  if (abandoned_) return RefuseInChild();
  return faults_.RefusesCreation(kind) ? Refuse(ENOMEM, "a call fails: the fault plan says so") : 0;
}

// EFA's own status, which is all that libfabric looks at.
uint32_t Machine::VendorCode(ibv_wc_status status) const {
  if (!profile().is_efa()) return 0;
  switch (status) {
    case IBV_WC_SUCCESS: return 0;
    case IBV_WC_WR_FLUSH_ERR: return 1;
    case IBV_WC_LOC_QP_OP_ERR: return 4;
    case IBV_WC_LOC_PROT_ERR: return 5;
    case IBV_WC_LOC_LEN_ERR: return 6;
    case IBV_WC_REM_ACCESS_ERR: return 7;
    case IBV_WC_REM_ABORT_ERR: return 8;
    case IBV_WC_REM_INV_RD_REQ_ERR: return 9;
    case IBV_WC_RNR_RETRY_EXC_ERR: return 10;
    case IBV_WC_REM_INV_REQ_ERR: return 11;
    case IBV_WC_RESP_TIMEOUT_ERR: return 13;
    case IBV_WC_REM_OP_ERR: return 14;
    default: return 12;
  }
}

void Machine::Raise(ibv_context* context, const ibv_async_event& event) const {
  if (!abandoned_ && !Context::Of(context).is_gone) Context::Of(context).async.Push(event);
}

void Machine::DropEvents(ibv_context* context, const void* object) const {
  if (abandoned_) return;
  Context::Of(context).async.Drop([&](const ibv_async_event& event) {
    return !IsOfPort(event.event_type) && std::bit_cast<const void*>(event.element) == object;
  });
}

void Machine::SetPort(int nic, bool up) {
  if (IsDown(nic) != up) return;
  tables().ports_down ^= uint64_t{1} << nic;
  RaiseOnPort(nic, up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}

void Machine::RaiseOnPort(int nic, ibv_event_type type) const {
  for (Context* context : contexts_) {
    if (context->nic != nic) continue;
    Raise(&context->context, {.element = {.port_num = kOnlyPort}, .event_type = type});
  }
}

void Machine::PublishAddresses(int nic) { tables().address_kinds[nic] = gids_[nic].kinds(); }

void Machine::AddAddress(int nic, AddressKind kind) {
  if (!gids_[nic].Add(kind)) return;
  PublishAddresses(nic);
  RaiseOnPort(nic, IBV_EVENT_GID_CHANGE);
}

void Machine::RemoveRoutableAddresses(int nic) {
  if (!gids_[nic].RemoveRoutable()) return;
  PublishAddresses(nic);
  RaiseOnPort(nic, IBV_EVENT_GID_CHANGE);
}

std::vector<int> Machine::ListedIndexes(const Settings& settings) {
  const Machine* machine = running;
  std::vector<int> indexes;
  for (int nic = 0; nic < settings.nics; ++nic) {
    if (machine != nullptr && machine->HasRemoved(nic)) continue;
    indexes.push_back(machine != nullptr ? machine->DeviceIndex(nic) : nic);
  }
  return indexes;
}

// Nothing is flushed: the kernel takes the queues away, and what was posted never completes.
void Machine::RemoveNic(int nic) {
  removed_nics_ |= uint64_t{1} << nic;
  ++removals_[nic];
  if (connections_ != nullptr) connections_->OnNicRemoved(nic);
  RaiseOnPort(nic, IBV_EVENT_DEVICE_FATAL);
  for (Context* context : contexts_) {
    if (context->nic != nic || context->is_gone.exchange(true)) continue;
    Stop(*context);
    std::erase_if(context->async.events,
                  [](const ibv_async_event& event) { return !IsOfPort(event.event_type); });
    // The descriptor is ready from now on, as the kernel's is with its error.
    eventfd_write(context->async.counter.get(), uint64_t{1} << 62);
  }
}

void Machine::Stop(Context& context) {
  for (QueuePair* pair : std::vector(enlisted_)) {
    if (pair->qp_base.context == &context.context) pair->Retire();
  }
  for (const Domain* domain : context.domains) {
    if (!abandoned_) RegionWatch::RemoveDomain(*domain);
    keys_.FreeAllOf(domain->number);
  }
  pins_.Remove(context, context.pinned);
}

uint32_t Machine::NewDomain() {
  if (free_domains_.empty()) return last_domain_ + 1 < kMaxDomains ? ++last_domain_ : 0;
  const uint32_t domain = free_domains_.front();
  free_domains_.pop_front();
  return domain;
}

// Numbers come round again, as on a real NIC, but not at once.
uint32_t Machine::Enlist(QueuePair& pair) {
  if (enlisted_.size() == by_index_.size()) return 0;
  do {
    last_index_ = (last_index_ + 1) % by_index_.size();
  } while (by_index_[last_index_] != nullptr);
  by_index_[last_index_] = &pair;
  enlisted_.push_back(&pair);
  return fabric_.slot() << profile().index_bits | last_index_;
}

void Machine::Dismiss(QueuePair& pair) {
  by_index_[pair.number() % by_index_.size()] = nullptr;
  multicast_.DetachAll(pair.number());
  std::erase(enlisted_, &pair);
  std::erase(active_, &pair);
}

QueuePair* Machine::FindPair(uint32_t number) const {
  return SlotOf(number) == fabric_.slot() ? by_index_[number % by_index_.size()] : nullptr;
}

void Machine::Connect(QueuePair& pair) {
  faults_.PlaceOf(pair, pair.attributes.dest_qp_num);
  fabric_.Reach(SlotOf(pair.attributes.dest_qp_num));
}

void Machine::Activate(QueuePair& pair) {
  if (!std::exchange(pair.is_active, true)) active_.push_back(&pair);
}

void Machine::Lock() {
  if (lock_.try_lock()) return;
  ++waiters_;
  lock_.lock();
  --waiters_;
}

// The caller may be the holder, if an allocator unmaps for it. So the wait has a limit.
void Machine::AwaitOwnCopies() {
  ++waiters_;
  for (int tries = 0; tries < 1000; ++tries) {
    if (const std::unique_lock turn(lock_, std::try_to_lock); turn) break;
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  --waiters_;
}

int RefuseIfGone(ibv_context* context) {
  if (!Context::Of(context).is_gone) return 0;
  return Refuse(EIO, "the NIC was removed under this context; close it, and open the NIC again");
}

bool IsOfPort(ibv_event_type type) {
  return type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR ||
         type == IBV_EVENT_GID_CHANGE || type == IBV_EVENT_DEVICE_FATAL;
}

int Entered::RefuseDestruction(const void* object) const {
  if (!is_gone()) return 0;
  const char* allowed = secure_getenv("RDMAV_ALLOW_DISASSOC_DESTROY");
  if (allowed != nullptr && std::string_view(allowed) != "0") return 0;
  machine_.KeepUndestroyed(object);
  return RefuseIfGone();
}

ibv_context* Command::Wait(ibv_context* context, uint64_t pinned_bytes) {
  const Profile& profile = Context::Of(context).machine->profile();
  const Uncancellable whole;
  std::this_thread::sleep_for(profile.command_time +
                              profile.pin_time_per_gb * (static_cast<double>(pinned_bytes) / 1e9));
  return context;
}

void Entered::AwaitAcknowledgements(std::string_view call, uint32_t given,
                                    const uint32_t& acknowledged) {
  const auto done = [&] { return static_cast<int32_t>(given - acknowledged) <= 0; };
  if (machine_.abandoned_ || done()) return;
  Explain("{} waits until {} more of its events are acknowledged", call, given - acknowledged);
  machine_.acknowledged_.wait(lock_, done);
}

void Entered::Acknowledge(uint32_t& acknowledged, unsigned count) {
  acknowledged += count;
  if (!machine_.abandoned_) machine_.acknowledged_.notify_all();
}

}  // namespace fenceline::nic
