#include "soft/nic/tables.h"

#include <fmt/core.h>

#include <algorithm>
#include <span>

#include "soft/access_rules.h"
#include "soft/nic/opcodes.h"

namespace fenceline::nic {
namespace {

template <typename... Args>
Judgement Deny(Verdict verdict, fmt::format_string<Args...> format, Args&&... args) {
  return {.verdict = verdict, .reason = fmt::format(format, std::forward<Args>(args)...)};
}

// For what the requesting program has got wrong.
template <typename... Args>
Judgement Blame(Bug bug, Verdict verdict, fmt::format_string<Args...> format, Args&&... args) {
  return {
      .verdict = verdict, .reason = fmt::format(format, std::forward<Args>(args)...), .bug = bug};
}

std::string_view AccessName(unsigned access) {
  switch (access) {
    case IBV_ACCESS_LOCAL_WRITE: return "IBV_ACCESS_LOCAL_WRITE";
    case IBV_ACCESS_REMOTE_WRITE: return "IBV_ACCESS_REMOTE_WRITE";
    case IBV_ACCESS_REMOTE_READ: return "IBV_ACCESS_REMOTE_READ";
    case IBV_ACCESS_MW_BIND: return "IBV_ACCESS_MW_BIND";
    default: return "IBV_ACCESS_REMOTE_ATOMIC";
  }
}

const KeyRecord& RecordOf(const Tables& tables, uint32_t key) {
  return tables.keys[(key >> 8) % kMaxKeys];
}

Judgement AuthorizeKey(const Tables& tables, std::string_view name, uint32_t key, uint32_t domain,
                       uint64_t address, uint64_t bytes, unsigned access) {
  constexpr Verdict kNo = Verdict::kBadAccess;
  const Bug bug = name == "lkey" ? Bug::kLocalKey : Bug::kRemoteKey;
  const KeyRecord& record = RecordOf(tables, key);
  if (key == 0 || record.key.load(std::memory_order_acquire) != key) {
    if (key != 0 && record.last_withdrawn == key) {
      return Blame(bug, kNo, "{} {:#x} was {}; keep it valid until its work has completed", name,
                   key, record.kind == KeyRecord::kFree ? "deregistered" : "invalidated");
    }
    return Blame(bug, kNo, "{} {:#x} is not registered, or no longer", name, key);
  }
  if (record.domain != domain) {
    return Blame(bug, kNo, "{} {:#x} is of another protection domain than the queue pair", name,
                 key);
  }
  if ((record.access & access) != access) {
    return Blame(bug, kNo, "{} {:#x} lacks {}", name, key, AccessName(access & ~record.access));
  }
  if (!internal::KeyCovers(record.first, record.length, address, bytes)) {
    return Blame(bug, kNo,
                 "{} bytes at {:#x} are out of bounds: {} {:#x} covers {} bytes at {:#x}{}", bytes,
                 address, name, key, record.length, record.first,
                 record.last_withdrawn == key ? ". A deregistered region had the same key" : "");
  }
  const uint64_t host = record.host + (address - record.first);
  const KeyRecord& region = record.region != 0 ? RecordOf(tables, record.region << 8) : record;
  if (host < region.lost_end && host + bytes > region.lost_first) {
    return Blame(
        Bug::kFreedMemory, kNo,
        "the memory of {} {:#x} was unmapped while registered. A real NIC would use its old "
        "pages; register the new ones",
        name, key);
  }
  return {.host = host};
}

// For the flaw `old-keys`. Numbers are given out from the bottom.
Judgement AuthorizeAnyKey(const Tables& tables, uint32_t domain, const Packet& packet,
                          unsigned access) {
  constexpr size_t kKeysSearched = 4096;
  Judgement judgement;
  for (const KeyRecord& record : std::span(tables.keys).first(kKeysSearched)) {
    judgement =
        AuthorizeKey(tables, "rkey", record.key, domain, packet.address, packet.total, access);
    if (judgement.ok()) break;
  }
  return judgement;
}

}  // namespace

Judgement Admit(const Tables& tables, const PairRecord& record, const Packet& packet) {
  constexpr Verdict kSilent = Verdict::kSilent;
  if (record.number.load(std::memory_order_acquire) != packet.target) {
    return Deny(kSilent, "queue pair {:#x} does not exist, or is not in RTR or RTS", packet.target);
  }
  if (record.nic != packet.target_nic && packet.target_nic != kEveryNic) {
    return Deny(kSilent, "queue pair {:#x} is on NIC {}, and the address is that of NIC {}",
                packet.target, record.nic, packet.target_nic);
  }
  if ((tables.ports_down >> record.nic & 1) != 0) return Deny(kSilent, "the peer's port is down");
  if ((tables.address_kinds[record.nic % kMaxNics] & BitOf(packet.target_kind)) == 0) {
    return Deny(kSilent, "the peer's port does not have that GID");
  }
  if (std::min<uint32_t>(packet.total, packet.mtu) > tables.port_mtu) {
    return Deny(kSilent, "its packets exceed the MTU of the peer's port, {}", tables.port_mtu);
  }
  if (record.service != packet.service) {
    return Deny(kSilent, "queue pair {:#x} is of another type", packet.target);
  }
  if (record.service != Service::kRc && record.service != Service::kUc) {
    // Nothing says that EFA checks the Q_Key of RDMA, so no program should rely on it.
    const bool is_unchecked = record.service == Service::kSrd && !IsSend(packet.opcode);
    if (record.secret == packet.secret || is_unchecked) return {};
    // The others change theirs, to shut out old peers.
    return Blame(record.service == Service::kUd ? Bug::kRequest : Bug::kNone, kSilent,
                 "{} {:#x} is not that of queue pair {:#x}",
                 record.service == Service::kDcTarget ? "DC key" : "Q_Key", packet.secret,
                 packet.target);
  }
  if (record.peer != packet.source) {
    return Deny(kSilent, "queue pair {:#x} is connected to {:#x}, not to {:#x}", packet.target,
                record.peer, packet.source);
  }
  if (record.ece_options != packet.ece_options) {
    return Deny(kSilent, "the ECE options are {:#x} at the requester and {:#x} at the responder",
                packet.ece_options, record.ece_options);
  }
  if (record.mtu != packet.mtu && packet.total > std::min(record.mtu, packet.mtu)) {
    return Blame(Bug::kState, Verdict::kInvalid,
                 "the path MTU is {} at the requester and {} at the responder", packet.mtu,
                 record.mtu);
  }
  return {};
}

Judgement AuthorizeRemote(const Tables& tables, const PairRecord& record, const Packet& packet) {
  const unsigned access = IsWrite(packet.opcode)    ? IBV_ACCESS_REMOTE_WRITE
                          : IsAtomic(packet.opcode) ? IBV_ACCESS_REMOTE_ATOMIC
                                                    : IBV_ACCESS_REMOTE_READ;
  if (record.service == Service::kSrd) {
    if ((tables.known_nics[record.domain % kMaxDomains] >> packet.source_nic & 1) == 0) {
      return Deny(Verdict::kUnknownPeer, "the target has no address handle for the initiator");
    }
  } else if ((record.access & access) == 0) {
    return Blame(Bug::kState, Verdict::kInvalid, "qp_access_flags of queue pair {:#x} lack {}{}",
                 packet.target, AccessName(access),
                 IsWrite(packet.opcode) ? "" : ", or its max_dest_rd_atomic is 0");
  }
  if ((IsAtomic(packet.opcode) || packet.opcode == IBV_WR_ATOMIC_WRITE) &&
      packet.address % 8 != 0) {
    return Blame(Bug::kRequest, Verdict::kInvalid,
                 "the atomic's address {:#x} is not a multiple of 8", packet.address);
  }
  if (!internal::NeedsKey(packet.total)) return {};
  Judgement judgement =
      AuthorizeKey(tables, "rkey", packet.key, record.domain, packet.address, packet.total, access);
  if (tables.flaw == Flaw::kOldKeys && !judgement.ok() && packet.total <= packet.mtu) {
    return AuthorizeAnyKey(tables, record.domain, packet, access);
  }
  if (tables.flaw == Flaw::kNoWindows && record.service == Service::kDcTarget &&
      RecordOf(tables, packet.key).kind != KeyRecord::kRegion) {
    return Deny(Verdict::kBadAccess, "the NIC's flaw is that a DC target takes no window");
  }
  const uint32_t bound_by = RecordOf(tables, packet.key).pair;
  if (!judgement.ok() || bound_by == 0 || bound_by == packet.target) return judgement;
  return Blame(Bug::kRemoteKey, Verdict::kBadAccess,
               "window {:#x} was bound through queue pair {:#x}", packet.key, bound_by);
}

Judgement AuthorizeLocal(const Tables& tables, uint32_t domain, uint32_t key, uint64_t address,
                         uint64_t bytes, unsigned access) {
  Judgement judgement = AuthorizeKey(tables, "lkey", key, domain, address, bytes, access);
  if (!judgement.ok() || RecordOf(tables, key).kind == KeyRecord::kRegion) return judgement;
  return Blame(Bug::kLocalKey, Verdict::kBadAccess, "lkey {:#x} is a window's", key);
}

}  // namespace fenceline::nic
