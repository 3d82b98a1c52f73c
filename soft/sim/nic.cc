#include "soft/sim/nic.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "transport/base/errors.h"
#include "transport/base/pages.h"
#include "transport/base/wire.h"

#include "soft/access_rules.h"

namespace fenceline::internal {
namespace {

// It is larger than any memory.
uint64_t NewAddressSpace(World& world) { return (++world.last_address_space & 0x7ffff) << 44; }

QueuePair* Find(World& world, const SimAddress& address, bool any_nonce) {
  const auto found = world.queue_pairs.find({address.machine, address.number});
  if (found == world.queue_pairs.end() || found->second->failed) return nullptr;
  return any_nonce || found->second->address.nonce == address.nonce ? found->second : nullptr;
}

}  // namespace

void QueuePair::ShowWritesTo(std::span<const std::byte> bytes) {
  ShowWrites([&](const HiddenWrite& write) {
    return std::less()(write.at, bytes.data() + bytes.size()) &&
           std::less()(bytes.data(), write.at + write.data.size());
  });
}

struct Nic::Transfer {
  Transfer(World& world, const SimProfile& profile, const SimHardware& hardware,
           std::shared_ptr<QueuePair> from, const SimAddress& to, const Work& work, OpId op)
      : world(world),
        profile(profile),
        retry_time(hardware.retry_time),
        waits_for_receiver(hardware.waits_for_receiver),
        from(std::move(from)),
        to(to),
        work(work),
        op(op),
        posted(world.now()) {
    for (const Segment& segment : work.local) bytes += segment.bytes;
    if (work.local.size() == 1) {
      this->work.local = {&(sole_segment = work.local.front()), 1};
    } else {
      this->work.local = segments = {work.local.begin(), work.local.end()};
    }
  }

  bool lets_go_at_failure() const { return profile.fences_by_key() && to.fences_by_key != 0; }

  World& world;
  const SimProfile profile;
  const Duration retry_time;
  const bool waits_for_receiver;
  std::shared_ptr<QueuePair> from;
  SimAddress to;
  Work work;
  // What `work` points to. Most has one, which spares an allocation.
  Segment sole_segment;
  std::vector<Segment> segments;
  OpId op;
  TimePoint posted;
  std::list<TransferPtr>::iterator place;  // Among those in flight.
  size_t bytes = 0;
  size_t fragments_to_land = 0;
  size_t fragments_to_return = 0;  // Reads.
  bool started = false;
  bool completed = false;
  bool refused = false;
  bool timing_out = false;
  std::byte* translated = nullptr;  // Kept where the key is checked once.
};

struct Nic::Fragment {
  TransferPtr transfer;
  uint32_t offset = 0;
  uint32_t bytes = 0;
  std::vector<std::byte> data;
};

Nic::Nic(World& world, Process& process, const SimProfile& profile, const SimHardware& hardware)
    : world_(world),
      process_(process),
      profile_(profile),
      hardware_(hardware),
      address_space_(NewAddressSpace(world)) {
  process.nics.push_back(this);
}

Nic::~Nic() {
  DestroyAll();
  std::erase(process_.nics, this);
}

Result<std::shared_ptr<QueuePair>> Nic::CreateQueuePair(std::optional<uint64_t> public_key) {
  if (process_.dead) return Status(Code::kUnavailable, "the process has crashed");
  if (queue_pairs_.size() >= hardware_.max_endpoints) {
    return Failure(Code::kUnavailable,
                   "the device has all of its {} endpoints in use; use fewer lanes",
                   hardware_.max_endpoints);
  }
  uint32_t& number = world_.lowest_free_number.try_emplace(process_.machine, 1).first->second;
  for (auto used = world_.queue_pairs.lower_bound({process_.machine, number});
       used != world_.queue_pairs.end() && used->first == std::pair(process_.machine, number);
       ++used) {
    ++number;
  }
  auto queue_pair = std::make_shared<QueuePair>();
  queue_pair->nic = this;
  queue_pair->address = {.machine = process_.machine,
                         .number = number,
                         .nonce = public_key ? *public_key : world_.random().Next(),
                         .mtu_bytes = hardware_.mtu_bytes,
                         .fences_by_key = static_cast<uint8_t>(profile_.fences_by_key())};
  const SimAddress& address = queue_pair->address;
  queue_pair->name = Encode(address.machine, address.number, address.nonce, address.mtu_bytes,
                            address.fences_by_key);
  world_.queue_pairs[{process_.machine, number}] = queue_pair.get();
  queue_pairs_[number] = queue_pair;
  return queue_pair;
}

void Nic::Destroy(QueuePair& queue_pair) {
  if (queue_pair.nic == nullptr) return;
  const std::shared_ptr<QueuePair> keep = queue_pairs_.extract(queue_pair.address.number).mapped();
  world_.queue_pairs.erase({process_.machine, queue_pair.address.number});
  uint32_t& lowest = world_.lowest_free_number[process_.machine];
  lowest = std::min(lowest, queue_pair.address.number);
  queue_pair.failed = true;
  queue_pair.ShowWrites([](const HiddenWrite& /*write*/) { return true; });
  const size_t first_flush = entries_.size();
  Flush(&queue_pair);
  if (world_.random().Chance(0.5)) {
    unread_completions_ -= entries_.size() - first_flush;
    entries_.resize(first_flush);
  }
  queue_pair.nic = nullptr;
  if (!profile_.close_is_heard || queue_pair.peer.number == 0) return;
  world_.Carry(process_.machine, queue_pair.peer.machine, ArrivalTime(queue_pair.last_arrival),
               [&world = world_, peer = queue_pair.peer] {
                 QueuePair* other = Find(world, peer, false);
                 if (other != nullptr) other->nic->Break(*other, WorkError::kUnreachable);
               });
}

void Nic::DestroyAll() {
  while (!queue_pairs_.empty()) Destroy(*queue_pairs_.begin()->second);
  keys_.clear();
}

RemoteKey Nic::AddKey(std::span<std::byte> bytes, Rights rights) {
  uint64_t key = profile_.keys_recur ? 1 : world_.random().Next();
  for (auto used = keys_.lower_bound(key); used != keys_.end() && used->first == key; ++used) ++key;
  // Elsewhere all grants start at one address, so an old address always fits a new grant.
  const uint64_t address = profile_.has_public_links ? NewAddressSpace(world_)
                           : profile_.shares_keys    ? address_space_
                                                     : 0;
  keys_[key] = {.bytes = bytes, .address = address, .rights = rights};
  return {.address = address, .key = key};
}

void Nic::RemoveKey(uint64_t key) {
  for (const auto& entry : queue_pairs_) {
    entry.second->ShowWrites([&](const HiddenWrite& write) { return write.key == key; });
  }
  keys_.erase(key);
}

bool Nic::Post(const std::shared_ptr<QueuePair>& from, const SimAddress& to, const Work& work,
               OpId op) {
  // One more could overrun the completion queue, which would ruin it.
  if (from->outstanding >= hardware_.queue_depth ||
      in_flight_.size() + unread_completions_ >= hardware_.completion_entries) {
    return false;
  }
  const auto transfer = std::make_shared<Transfer>(world_, profile_, hardware_, from, to, work, op);
  transfer->place = in_flight_.insert(in_flight_.end(), transfer);
  ++from->outstanding;

  const size_t mtu = std::min(hardware_.mtu_bytes, to.mtu_bytes);
  const size_t longest = work.opcode == Opcode::kSend ? std::min(mtu, profile_.max_send_bytes)
                                                      : hardware_.max_transfer_bytes;
  if (from->failed || transfer->bytes > longest || work.local.size() > profile_.max_segments) {
    Complete(transfer, from->failed ? WorkError::kFlushed : WorkError::kLength);
    return true;
  }
  transfer->started = true;
  const size_t fragments = transfer->bytes == 0 ? 1 : (transfer->bytes - 1) / mtu + 1;
  transfer->fragments_to_land = transfer->fragments_to_return = fragments;
  // A read's bytes come the other way. They are charged to its requests, as that is simpler.
  const double slow_rate = work.opcode == Opcode::kRead ? world_.Rate(to.machine, process_.machine)
                                                        : world_.Rate(process_.machine, to.machine);
  for (size_t offset = 0; offset < fragments * mtu; offset += mtu) {
    const size_t bytes = std::min(mtu, transfer->bytes - offset);
    const auto cross = [&](TimePoint& free_at, double rate) {
      return free_at = std::max(free_at, world_.now()) +
                       Duration(static_cast<int64_t>(static_cast<double>(bytes) * 1e9 / rate));
    };
    TimePoint departure = cross(wire_free_at_, hardware_.bytes_per_second);
    if (slow_rate > 0) {
      departure = std::max(departure, cross(from->crossing_until[to.machine], slow_rate));
    } else if (const auto slow = from->crossing_until.find(to.machine);
               slow != from->crossing_until.end()) {
      departure = std::max(departure, slow->second);  // It overtakes nothing.
    }
    world_.At(departure, [transfer, offset, bytes] { Depart(transfer, offset, bytes); });
  }
  return true;
}

Duration Nic::IdleTime(const QueuePair& ours, const SimAddress& theirs) const {
  const uint32_t here = process_.machine;
  const QueuePair* other = Find(world_, theirs, false);
  if (profile_.passive_target || other == nullptr || world_.IsCut(here, theirs.machine) ||
      world_.IsCut(theirs.machine, here)) {
    return Duration::max();
  }
  const auto idle = [&](const QueuePair& sender, uint32_t to) {
    const auto found = sender.crossing_until.find(to);
    return found == sender.crossing_until.end() ? Duration::max()
                                                : Until(found->second, world_.now());
  };
  return std::min(idle(ours, theirs.machine), idle(*other, here));
}

// One packet in twenty takes a long way round, so that it comes after whatever was meant to follow
// it.
TimePoint Nic::ArrivalTime(TimePoint& last) {
  Random& random = world_.random();
  const int64_t latency = hardware_.latency.count();
  const uint64_t spread = !profile_.ordered && random.Chance(0.05) ? latency * 50 : latency / 2;
  const TimePoint when = world_.now() + hardware_.latency + Duration(random.Below(spread));
  if (!profile_.ordered) return when;
  last = std::max(last, when);
  return last;
}

bool Nic::CopyLocal(const Transfer& transfer, size_t offset, std::span<std::byte> bytes,
                    bool to_memory) {
  const Nic* nic = transfer.from->nic;
  if (nic == nullptr) return false;
  for (const Segment& segment : transfer.work.local) {
    const size_t skipped = std::min(offset, segment.bytes);
    const std::span<std::byte> memory(segment.data + skipped,
                                      std::min(segment.bytes - skipped, bytes.size()));
    offset -= skipped;
    if (memory.empty()) continue;
    if (transfer.world.MayTouch({nic->process_, memory, to_memory, {}, transfer.posted})) {
      std::memcpy(to_memory ? memory.data() : bytes.data(),
                  to_memory ? bytes.data() : memory.data(), memory.size());
    }
    bytes = bytes.subspan(memory.size());
  }
  return true;
}

void Nic::Depart(const TransferPtr& transfer, size_t offset, size_t bytes) {
  QueuePair& from = *transfer->from;
  if (from.failed || (transfer->completed && transfer->lets_go_at_failure())) return;
  Fragment fragment{.transfer = transfer,
                    .offset = static_cast<uint32_t>(offset),
                    .bytes = static_cast<uint32_t>(bytes),
                    .data = {}};
  const Opcode opcode = transfer->work.opcode;
  if (opcode == Opcode::kSend || (opcode == Opcode::kWrite && !transfer->profile.target_copies)) {
    fragment.data.resize(bytes);
    CopyLocal(*transfer, offset, fragment.data, false);
  }
  World& world = transfer->world;
  const bool no_answer = world.IsCut(from.address.machine, transfer->to.machine) ||
                         world.IsCut(transfer->to.machine, from.address.machine);
  // The initiator gives up on it, yet the packet is only delayed, and may still land.
  if (no_answer && transfer->profile.silence <= SimProfile::Silence::kTimeout) OnSilence(transfer);
  world.Carry(from.address.machine, transfer->to.machine, from.nic->ArrivalTime(from.last_arrival),
              [fragment = std::move(fragment)]() mutable { Arrive(std::move(fragment)); });
  if (opcode == Opcode::kSend && transfer->profile.send_completes_early) {
    Complete(transfer, WorkError::kNone);
  }
}

void Nic::OnSilence(const TransferPtr& transfer) {
  if (std::exchange(transfer->timing_out, true)) return;
  World& world = transfer->world;
  if (transfer->profile.silence == SimProfile::Silence::kReset) {
    Answer(transfer, [transfer] { Complete(transfer, WorkError::kUnreachable); });
  } else if (transfer->profile.silence == SimProfile::Silence::kTimeout ||
             (transfer->profile.silence == SimProfile::Silence::kRetriesRunOut &&
              world.random().Chance(0.75))) {
    world.At(world.now() + transfer->retry_time,
             [transfer] { Complete(transfer, WorkError::kRetryExceeded); });
  }
}

void Nic::Arrive(Fragment fragment) {
  Transfer& transfer = *fragment.transfer;
  const bool is_send = transfer.work.opcode == Opcode::kSend;
  QueuePair* target =
      Find(transfer.world, transfer.to,
           is_send ? transfer.profile.messages_outlive_endpoint : transfer.lets_go_at_failure());
  if (target == nullptr || (is_send && target->is_public)) {
    OnSilence(fragment.transfer);
    return;
  }
  Nic& nic = *target->nic;
  const bool needs_buffer = is_send || transfer.work.has_immediate;
  const bool not_ready = needs_buffer && nic.unread_arrivals_ >= nic.hardware_.receive_buffers;
  if (not_ready && !transfer.waits_for_receiver && !transfer.refused) {
    Refuse(fragment.transfer, WorkError::kReceiverNotReady);
  }
  // A connection executes nothing that follows what it has refused.
  if (transfer.refused || transfer.from->refused) return;
  const bool must_wait = (!nic.polling_ && !transfer.profile.passive_target) || not_ready ||
                         (transfer.profile.ordered && !nic.unpolled_.empty());
  if (must_wait) {
    nic.unpolled_.emplace_back(
        [fragment = std::move(fragment)]() mutable { Arrive(std::move(fragment)); });
    nic.process_.wake();
    return;
  }
  const bool needs_key = !is_send && NeedsKey(transfer.bytes);
  std::byte* base = needs_key ? nic.Translate(transfer) : nullptr;
  if (!needs_key || base != nullptr) {
    nic.Land(*target, fragment, base);
    return;
  }
  Refuse(fragment.transfer, WorkError::kRemoteAccess);
  if (transfer.profile.error_breaks_link && !target->is_public)
    nic.Break(*target, WorkError::kRemoteAccess);
}

void Nic::Refuse(const TransferPtr& transfer, WorkError error) {
  transfer->refused = true;
  transfer->from->refused = transfer->profile.error_breaks_link;
  if (transfer->profile.silence == SimProfile::Silence::kNothing) return;
  Answer(transfer, [transfer, error] { Complete(transfer, error); });
}

std::byte* Nic::Translate(Transfer& transfer) {
  const bool is_checked_once = profile_.key_checked_once || transfer.profile.key_checked_once;
  if (transfer.translated != nullptr && is_checked_once) return transfer.translated;
  RemoteKey& remote = transfer.work.remote;
  if (profile_.keys_recur) remote.key &= UINT32_MAX;
  const auto key = keys_.find(remote.key);
  if (key == keys_.end()) return nullptr;
  const std::span<std::byte> granted = key->second.bytes;
  const Rights needed = transfer.work.opcode == Opcode::kRead ? Rights::kRead : Rights::kWrite;
  if (!Allows(key->second.rights, needed) ||
      !KeyCovers(key->second.address, granted.size(), remote.address, transfer.bytes)) {
    return nullptr;
  }
  transfer.translated = granted.data() + (remote.address - key->second.address);
  return transfer.translated;
}

void Nic::Land(QueuePair& target, Fragment& fragment, std::byte* base) {
  const TransferPtr& transfer = fragment.transfer;
  const Opcode opcode = transfer->work.opcode;
  if (opcode != Opcode::kSend) {
    const std::span<std::byte> memory(base + fragment.offset, fragment.bytes);
    const bool allowed = world_.MayTouch(
        {process_, memory, opcode == Opcode::kWrite, transfer->from->name, transfer->posted});
    if (profile_.target_copies) {
      if (allowed && !CopyLocal(*transfer, fragment.offset, memory, opcode == Opcode::kRead)) {
        return;
      }
    } else if (opcode == Opcode::kWrite) {
      if (allowed) Place(target, fragment, memory.data());
    } else {
      target.ShowWritesTo(memory);
      fragment.data.resize(memory.size());
      if (allowed) CopyBytes(memory, fragment.data.data());
      --transfer->fragments_to_land;
      const TransferPtr kept = transfer;  // The fragment is about to move.
      Answer(kept, [fragment = std::move(fragment)]() mutable {
        Transfer& read = *fragment.transfer;
        if (read.from->failed || (read.completed && read.lets_go_at_failure())) return;
        CopyLocal(read, fragment.offset, fragment.data, true);
        if (--read.fragments_to_return == 0) Complete(fragment.transfer, WorkError::kNone);
      });
      return;
    }
  }
  if (--transfer->fragments_to_land > 0) return;
  if (opcode == Opcode::kSend || transfer->work.has_immediate) {
    ++unread_arrivals_;
    target.ShowWritesFrom(transfer->from->address);
    const bool is_send = opcode == Opcode::kSend;
    Push({.kind = is_send ? NicEntry::Kind::kReceived : NicEntry::Kind::kWritten,
          .queue_pair = queue_pairs_[target.address.number],
          .immediate = transfer->work.immediate,
          .message = is_send ? std::move(fragment.data) : std::vector<std::byte>()});
  }
  if (!transfer->completed) Answer(transfer, [transfer] { Complete(transfer, WorkError::kNone); });
}

void Nic::Place(QueuePair& target, Fragment& fragment, std::byte* at) {
  if (!profile_.passive_target || hardware_.write_delay == Duration::zero()) {
    CopyBytes(fragment.data, at);
    return;
  }
  const TimePoint until = world_.now() + hardware_.write_delay;
  target.hidden_writes.push_back({.source = fragment.transfer->from->address.nonce,
                                  .key = fragment.transfer->work.remote.key,
                                  .until = until,
                                  .at = at,
                                  .data = std::move(fragment.data)});
  if (!std::exchange(target.awaits_showing, true)) ShowLater(queue_pairs_[target.address.number]);
}

// One event stands for all of them, as most are shown sooner.
void Nic::ShowLater(const std::shared_ptr<QueuePair>& target) {
  const TimePoint until = target->hidden_writes.front().until;
  target->nic->world_.At(until, [target, until] {
    target->ShowWrites([&](const HiddenWrite& write) { return write.until <= until; });
    target->awaits_showing = !target->hidden_writes.empty();
    if (target->awaits_showing) ShowLater(target);
  });
}

// Answers travel apart from the target's own sends, so a reply may overtake the acknowledgement.
void Nic::Answer(const TransferPtr& transfer, Callback<void()>&& at_initiator) {
  QueuePair& from = *transfer->from;
  if (from.nic == nullptr) return;
  transfer->world.Carry(transfer->to.machine, from.address.machine,
                        from.nic->ArrivalTime(from.last_answer), std::move(at_initiator));
}

void Nic::Complete(const TransferPtr& transfer, WorkError error) {
  Nic* nic = transfer->from->nic;
  if (nic == nullptr || std::exchange(transfer->completed, true)) return;
  // A card keeps no copy of what it writes. Until now it could have read it again, to retransmit.
  if (transfer->started && transfer->work.opcode == Opcode::kWrite && !nic->process_.dead) {
    for (const Segment& segment : transfer->work.local) {
      nic->world_.MayTouch(
          {nic->process_, {segment.data, segment.bytes}, false, {}, transfer->posted});
    }
  }
  nic->in_flight_.erase(transfer->place);
  --transfer->from->outstanding;
  ++nic->unread_completions_;
  nic->Push({.kind = NicEntry::Kind::kCompleted,
             .queue_pair = transfer->from,
             .op = transfer->op,
             .error = error});
  if (error == WorkError::kNone || error == WorkError::kFlushed) return;
  if (nic->profile_.error_breaks_link) nic->Break(*transfer->from, error);
  // The adapter lends an initiator to one public link at a time.
  if (!nic->profile_.error_spreads || transfer->from->is_public) return;
  for (const auto& [number, other] : nic->queue_pairs_) {
    if (other->outstanding > 0 && !other->is_public) nic->Break(*other, WorkError::kFlushed, true);
  }
}

void Nic::Break(QueuePair& queue_pair, WorkError error, bool displaced) {
  if (std::exchange(queue_pair.failed, true)) return;
  if (!displaced) Flush(&queue_pair);
  Push({.kind =
            profile_.shared_endpoint ? NicEntry::Kind::kEndpointFailed : NicEntry::Kind::kLinkDown,
        .queue_pair = queue_pairs_[queue_pair.address.number],
        .error = error,
        .displaced = displaced});
  Flush(&queue_pair);
}

void Nic::Flush(const QueuePair* queue_pair) {
  if (queue_pair->outstanding == 0) return;
  std::vector<TransferPtr> flushed;
  for (const TransferPtr& transfer : in_flight_) {
    if (transfer->from.get() == queue_pair) flushed.push_back(transfer);
  }
  for (const TransferPtr& transfer : flushed) Complete(transfer, WorkError::kFlushed);
  for (const TransferPtr& transfer : flushed) Poison(*transfer);
}

// As the gate of fabric:shm does: work that the target has not executed yet would touch our memory
// later, so the target loses its endpoint.
void Nic::Poison(const Transfer& transfer) {
  if (!profile_.target_copies || process_.dead || transfer.work.opcode == Opcode::kSend ||
      transfer.fragments_to_land == 0 || transfer.refused) {
    return;
  }
  world_.At(world_.now(), [&world = world_, to = transfer.to] {
    if (QueuePair* target = Find(world, to, false)) {
      target->nic->Break(*target, WorkError::kUnreachable, true);
    }
  });
}

void Nic::Push(NicEntry entry) {
  entries_.push_back(std::move(entry));
  process_.wake();
}

void Nic::Poll(std::vector<NicEntry>& out) {
  if (!unpolled_.empty()) {
    polling_ = true;
    polled_.swap(unpolled_);
    for (Callback<void()>& arrive : polled_) arrive();
    polled_.clear();
    polling_ = false;
  }
  unread_completions_ = unread_arrivals_ = 0;
  out.clear();
  out.swap(entries_);
}

}  // namespace fenceline::internal
