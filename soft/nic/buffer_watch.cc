#include "soft/nic/buffer_watch.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "soft/nic/machine.h"
#include "soft/nic/opcodes.h"
#include "soft/nic/queue_pair.h"
#include "soft/nic/reports.h"

namespace fenceline::nic {
namespace {

constexpr uint64_t kAlwaysWhole = 4096;
constexpr size_t kSamples = 16;
constexpr size_t kSampleBytes = 64;
// 250 MB a second, which takes a few percent of a processor.
constexpr Duration kTimeForEachByte{4};
constexpr Duration kTooSoonToRelease = std::chrono::microseconds(5);

bool IsSameRange(const ibv_sge& one, const ibv_sge& other) {
  return one.addr == other.addr && one.length == other.length && one.lkey == other.lkey;
}

}  // namespace

void BufferWatch::OnPost(const QueuePair& pair, const Request& request) {
  if (request.list.empty() || Fetches(request.work.opcode) || !LooksFor(Bug::kBufferReuse)) return;
  if (spare_.empty()) spare_.emplace_back();
  unsealed_.splice(unsealed_.end(), spare_, spare_.begin());
  Buffer& buffer = unsealed_.back();
  buffer.pair = &pair;
  buffer.serial = request.state.serial;
  buffer.id = request.work.id;
  buffer.opcode = request.work.opcode;
  buffer.is_signalled = pair.signals_all || (request.work.flags & IBV_SEND_SIGNALED) != 0;
  buffer.bytes = request.state.total;
  buffer.list = request.list;
  buffer.landings = machine_.tables().landings;
}

void BufferWatch::Seal() {
  while (!unsealed_.empty()) {
    Buffer& buffer = unsealed_.front();
    const TimePoint now = buffer.sealed_at = Machine::Now();
    buffer.is_sampled = false;
    if (buffer.bytes > kAlwaysWhole) {
      allowance_ = std::min(
          kAllowance, allowance_ + (now - std::exchange(refilled_at_, now)) / kTimeForEachByte);
      buffer.is_sampled = allowance_ <= 0;
      if (!buffer.is_sampled) allowance_ -= static_cast<int64_t>(buffer.bytes);
    }
    const std::optional<uint64_t> checksum = Checksum(buffer);
    buffer.checksum = checksum.value_or(0);
    if (sealed_.empty()) std::tie(first_, end_) = std::pair(UINTPTR_MAX, 0);
    for (const iovec& part : machine_.keys().parts()) {
      first_ = std::min(first_, reinterpret_cast<uintptr_t>(part.iov_base));
      end_ = std::max(end_, reinterpret_cast<uintptr_t>(part.iov_base) + part.iov_len);
    }
    std::list<Buffer>& to = checksum ? sealed_[buffer.pair] : spare_;
    // A program that refills one buffer may never poll.
    if (checksum && !to.empty() && to.back().is_sampled == buffer.is_sampled &&
        std::ranges::equal(to.back().list, buffer.list, IsSameRange)) {
      Judge(to.back(), *checksum);
    }
    to.splice(to.end(), unsealed_, unsealed_.begin());
  }
}

std::optional<uint64_t> BufferWatch::Checksum(const Buffer& buffer) {
  Keys& keys = machine_.keys();
  if (!keys.Resolve(buffer.list, buffer.pair->domain(), 0, 0, buffer.bytes).ok()) {
    return std::nullopt;
  }
  uint64_t sum = 0;
  for (const iovec& part : keys.parts()) {
    if (!buffer.is_sampled || part.iov_len <= kSamples * kSampleBytes) {
      sum = XXH3_64bits_withSeed(part.iov_base, part.iov_len, sum);
      continue;
    }
    for (size_t i = 0; i < kSamples; ++i) {
      const size_t offset = (part.iov_len - kSampleBytes) * i / (kSamples - 1);
      sum =
          XXH3_64bits_withSeed(static_cast<std::byte*>(part.iov_base) + offset, kSampleBytes, sum);
    }
  }
  return sum;
}

void BufferWatch::Compare(const Buffer& buffer) {
  if (machine_.tables().landings != buffer.landings) return;
  Judge(buffer, Checksum(buffer).value_or(buffer.checksum));
}

// A peer that copies directly gives no notice, so all that it leaves is doubt.
void BufferWatch::Judge(const Buffer& buffer, uint64_t checksum) {
  if (checksum == buffer.checksum) return;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (machine_.tables().landings != buffer.landings) return;
  Report(
      Bug::kBufferReuse,
      "{} with wr_id {} on queue pair {:#x}: its {} bytes at {:#x} changed before its completion "
      "was polled. A real NIC may send the new bytes; wait for the completion, or use "
      "IBV_SEND_INLINE",
      OpcodeName(buffer.opcode), buffer.id, buffer.pair->number(), buffer.bytes,
      buffer.list.front().addr);
}

// The program may have learnt in another way that it was sent, and released the memory unseen. That
// takes time, which spares a quick exchange the system call.
void BufferWatch::CompareIfMapped(const Buffer& buffer, TimePoint now, iovec& checked) {
  Keys& keys = machine_.keys();
  if (now > buffer.sealed_at + kTooSoonToRelease &&
      keys.Resolve(buffer.list, buffer.pair->domain(), 0, 0, buffer.bytes).ok()) {
    for (const iovec& part : keys.parts()) {
      if (part.iov_base == checked.iov_base && part.iov_len <= checked.iov_len) continue;
      if (!TouchPages(part.iov_base, part.iov_len, false)) return;
      checked = part;
    }
  }
  Compare(buffer);
}

void BufferWatch::OnPolled(const QueuePair& pair, uint64_t serial) {
  const auto found = sealed_.find(&pair);
  if (found == sealed_.end()) return;
  std::list<Buffer>& buffers = found->second;
  iovec checked{};
  for (auto next = buffers.begin(); next != buffers.end() && next->serial <= serial;) {
    const auto buffer = next++;
    if (buffer->serial != serial && pair.service() == Service::kSrd) continue;
    buffer->serial == serial ? Compare(*buffer) : CompareIfMapped(*buffer, Machine::Now(), checked);
    spare_.splice(spare_.begin(), buffers, buffer);
  }
  if (buffers.empty()) sealed_.erase(found);
}

// What is not sealed yet is still in its post. Its checksum will cover what the NIC now changes.
void BufferWatch::Drain(const QueuePair* but) {
  const TimePoint now = Machine::Now();
  iovec checked{};
  for (auto next = sealed_.begin(); next != sealed_.end();) {
    const auto entry = next++;
    if (entry->first == but) continue;
    for (const Buffer& buffer : entry->second) CompareIfMapped(buffer, now, checked);
    spare_.splice(spare_.begin(), entry->second);
    sealed_.erase(entry);
  }
}

bool BufferWatch::Covers(std::span<const iovec> parts) const {
  return !sealed_.empty() && std::ranges::any_of(parts, [&](const iovec& part) {
    const auto first = reinterpret_cast<uintptr_t>(part.iov_base);
    return first < end_ && first + part.iov_len > first_;
  });
}

void BufferWatch::BeforeDeregistration(const Region& region) {
  for (const auto& [pair, buffers] : sealed_) {
    const auto early = std::ranges::find_if(buffers, [&](const Buffer& buffer) {
      return buffer.is_signalled && buffer.landings == machine_.tables().landings &&
             std::ranges::count(buffer.list, region.key, &ibv_sge::lkey) > 0;
    });
    if (early == buffers.end() || static_cast<const Domain*>(region.pd)->is_of_middleware) continue;
    Report(Bug::kLocalKey,
           "{} with wr_id {} on queue pair {:#x}: its lkey {:#x} was deregistered before its "
           "completion "
           "was polled. A real NIC may fail it; wait for the completion, or destroy the queue pair "
           "first",
           OpcodeName(early->opcode), early->id, pair->number(), region.key);
  }
  CompareAll();
}

void BufferWatch::Forget(const QueuePair& pair) {
  std::erase_if(unsealed_, [&](const Buffer& buffer) { return buffer.pair == &pair; });
  sealed_.erase(&pair);
}

}  // namespace fenceline::nic
