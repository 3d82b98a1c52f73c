#include "soft/nic/direct.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <linux/futex.h>

#include <cerrno>
#include <csignal>
#include <thread>

#include "soft/nic/opcodes.h"

namespace fenceline::nic {
namespace {

// Without this, a copy could reach whoever has the process's number next.
// The kernel marks the word of a robust mutex. Trying the lock would disturb that mark.
bool IsAlive(Tables& tables) {
  const unsigned word = std::atomic_ref(tables.alive.__data.__lock).load();
  return (word & FUTEX_TID_MASK) != 0 && (word & FUTEX_OWNER_DIED) == 0;
}

uint64_t NextTurn(pid_t process) {
  thread_local pid_t known_process = 0;  // It differs after a fork.
  thread_local uint64_t thread = 0;
  thread_local uint32_t count = 0;
  if (std::exchange(known_process, process) != process) thread = gettid();
  return thread << 32 | ++count;
}

// The copy sleeps only in state D. Where /proc says nothing, only the thread's end is sure.
bool MayBeCopying(pid_t process, pid_t thread) {
  const Descriptor file(
      open(fmt::format("/proc/{}/task/{}/stat", process, thread).c_str(), O_RDONLY | O_CLOEXEC));
  std::array<char, 128> text{};
  const ssize_t bytes = file ? read(file.get(), text.data(), text.size()) : -1;
  if (bytes <= 0) return tgkill(process, thread, 0) == 0;
  const size_t name_end = std::string_view(text.data(), bytes - 2).rfind(')');
  return name_end == std::string_view::npos || text[name_end + 2] == 'R' ||
         text[name_end + 2] == 'D';
}

void CopyWithinProcess(std::span<const iovec> local, std::byte* remote, bool writes) {
  for (const iovec& part : local) {
    std::memmove(writes ? remote : part.iov_base, writes ? part.iov_base : remote, part.iov_len);
    remote += part.iov_len;
  }
}

}  // namespace

Copied CopyDirectly(const Fabric& fabric, Wire& wire, const PairRecord& record,
                    const Packet& packet, std::span<const iovec> local, uint64_t& host) {
  Tables& tables = *wire.tables;
  const uint64_t revision = tables.revision;
  if (!Admit(tables, record, packet).ok()) return Copied::kNotAtAll;
  if (record.service == Service::kRc && record.psn() != packet.psn) return Copied::kNotAtAll;
  const Judgement memory = AuthorizeRemote(tables, record, packet);
  if (!memory.ok() || !IsAlive(tables)) return Copied::kNotAtAll;
  if (tables.keys[(packet.key >> 8) % kMaxKeys].is_released) return Copied::kNotAtAll;
  host = memory.host;
  auto* remote = reinterpret_cast<std::byte*>(host + packet.offset);  // NOLINT(*-int-to-ptr)
  const bool writes = IsWrite(packet.opcode);
  if (wire.pid == fabric.pid()) {
    CopyWithinProcess(local, remote, writes);
    return Copied::kAll;
  }

  if (writes) ++tables.landings;
  DirectCopy& copy = wire.channel->copy;
  copy.pair.store(packet.target, std::memory_order_relaxed);
  copy.key.store(packet.key, std::memory_order_relaxed);
  copy.range = {remote, packet.bytes};
  copy.turn = NextTurn(fabric.pid());
  ssize_t bytes = 0;
  if (tables.revision == revision) {
    bytes = (writes ? process_vm_writev : process_vm_readv)(wire.pid, local.data(), local.size(),
                                                            &copy.range, 1, 0);
  }
  copy.turn.store(0, std::memory_order_release);
  if (bytes == packet.bytes) return Copied::kAll;
  if (bytes == 0) return Copied::kNotNow;
  if (bytes > 0 || errno == EFAULT) return Copied::kUnmapped;
  if (errno != ENOMEM) wire.tables = nullptr;
  return Copied::kNotAtAll;
}

bool CopyUnchecked(const Wire& wire, const Packet& packet, std::span<const iovec> local,
                   uint64_t host) {
  // NOLINTNEXTLINE(*-int-to-ptr)
  const iovec remote{reinterpret_cast<void*>(host + packet.offset), packet.bytes};
  const auto copy = IsWrite(packet.opcode) ? process_vm_writev : process_vm_readv;
  return IsAlive(*wire.tables) &&
         copy(wire.pid, local.data(), local.size(), &remote, 1, 0) == packet.bytes;
}

void FenceCopies(Fabric& fabric, uint32_t pair, uint32_t key) {
  ++fabric.tables().revision;
  for (const Wire& wire : fabric.wires()) {
    if (wire.requests || wire.channel == nullptr) continue;
    DirectCopy& copy = wire.channel->copy;
    const uint64_t turn = copy.turn;
    if (turn == 0 || (copy.pair != pair && copy.key != key)) continue;
    std::atomic_ref(copy.range.iov_len) = 0;
    while (copy.turn == turn && MayBeCopying(wire.pid, static_cast<pid_t>(turn >> 32))) {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }
}

}  // namespace fenceline::nic
