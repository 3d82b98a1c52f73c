#include <algorithm>
#include <cmath>

#include "check/checks.h"
#include "transport/base/errors.h"
#include "transport/base/pattern.h"
#include "transport/base/text.h"

namespace fenceline::check {
namespace {

using namespace std::chrono_literals;

constexpr size_t kSmallestMtu = 256;
constexpr size_t kLargestPacket = size_t{16} << 10;  // Above every MTU.
constexpr uint64_t kSeed = 0x5eed;

std::string MtuRemedy(const Rail& rail, size_t passed) {
  const RailName& name = rail.name();
  const bool has_setting = name.family == "verbs" || name.family == "dc";
  if (!has_setting || passed < kSmallestMtu || passed >= rail.limits().max_send_bytes) {
    return "check the MTU and the drop counters of both ports, and of each switch between them";
  }
  return fmt::format(
      "a switch on the way has a smaller MTU than the ports. Raise it, or give both ends the "
      "setting mtu={0}, as in --device {1}{2}:mtu={0}",
      passed, name.family, rail.rails() > 1 ? ":all" : "");
}

void Require(const Status& status, std::string_view what) {
  if (!status.ok()) throw Error(Failure(status.code(), "{} {}", what, status.message()));
}

uint64_t MedianLatencyNs(Rail& rail, const Traffic& write, Duration length) {
  std::vector<Duration> times;
  for (const TimePoint end = Now() + length; times.size() < 3 || Now() < end;) {
    const TimePoint start = Now();
    Require(rail.Perform(write), "a small write");
    times.push_back(Now() - start);
  }
  std::ranges::sort(times);
  return times[times.size() / 2].count();
}

uint64_t BytesPerSecond(Rail& rail, const Traffic& writes, Duration length) {
  const TimePoint start = Now();
  rail.Start(writes);
  rail.Await([&] { return rail.error() != WorkError::kNone; }, length);
  rail.StopPosting();
  Require(rail.Finish(), "a large write");
  const std::chrono::duration<double> elapsed = Now() - start;
  return std::llround(static_cast<double>(rail.succeeded() * writes.local.bytes) / elapsed.count());
}

}  // namespace

Finding Connects(Rail& rail) {
  const Limits& ours = rail.limits();
  rail.Tell(ours.provider);
  if (const std::string theirs = rail.Hear(); theirs != ours.provider) {
    return Fail(fmt::format("one end has '{}', and the other '{}'", ours.provider, theirs),
                "give both ends the same settings, and the same libfabric");
  }
  if (!ours.can_write) return Fail("the device has no one-sided writes", "choose another device");
  try {
    rail.Connect();
  } catch (const NoPath& error) {
    return Fail(error.what(),
                rail.name().family == "efa"
                    ? "check that the machines share a subnet and a security group that admits all "
                      "of its own traffic, and that each has `ulimit -l` and pages left on its NIC"
                    : "each rail must reach the other end's rail of the same place in --device: "
                      "check cables, addresses, gid= and firewalls");
  }
  return Pass("a message has crossed each way");
}

// On dc the key is a window that another queue pair has bound, at the NIC's own addresses.
Finding KeysAdmit(Rail& rail) {
  const std::string remedy =
      rail.name().family == "dc"
          ? "this NIC's DC target refuses memory windows; use --device verbs"
          : "check that no IOMMU or virtual function forbids RDMA; see `dmesg`";
  const bool reads = rail.BothCanRead();
  const Segment memory = rail.Allocate(64);
  rail.Connect();
  const RemoteKey key = rail.Share(memory, Rights::kReadWrite);
  if (!rail.is_target()) {
    FillPattern(BytesOf(memory), kSeed);
    Status status = rail.Perform({.local = memory, .remote = key});
    if (!status.ok()) return Fail("a write with a granted key " + status.message(), remedy);
    if (reads) {
      std::ranges::fill(BytesOf(memory), std::byte{0});
      status = rail.Perform({.opcode = Opcode::kRead, .local = memory, .remote = key});
    }
    if (!status.ok()) return Fail("a read with a granted key " + status.message(), remedy);
  }
  rail.Announce();
  rail.Swap();
  if (!HasPattern(BytesOf(memory), kSeed)) return Fail("the bytes have not arrived", remedy);
  return Pass(reads ? "a granted key admits a write and a read" : "a granted key admits a write");
}

Finding PacketsPass(Rail& rail) {
  const Segment memory = rail.Allocate(kLargestPacket);
  rail.Connect();
  const RemoteKey key = rail.Share(memory, Rights::kWrite);
  if (!rail.is_target()) FillPattern(BytesOf(memory), kSeed);
  for (size_t bytes = kSmallestMtu; !rail.is_target() && bytes <= kLargestPacket; bytes *= 2) {
    const Status status = rail.Perform({.local = First(memory, bytes), .remote = key});
    if (status.ok()) continue;
    return Fail(fmt::format("a write of {} bytes {}", bytes, status.message()),
                MtuRemedy(rail, bytes / 2));
  }
  rail.Announce();
  rail.Swap();
  if (!HasPattern(BytesOf(memory), kSeed)) return Fail("wrong bytes arrive", MtuRemedy(rail, 0));
  return Pass(fmt::format("writes of {} bytes to {} arrive whole", kSmallestMtu,
                          FormatSize(kLargestPacket)));
}

Finding Speed(Rail& rail) {
  const Duration length = std::min<Duration>(100ms, Duration(2s) / rail.rails());
  const Segment memory = rail.Allocate(kMiB / 2);
  std::ranges::fill(BytesOf(memory), std::byte{1});
  rail.Connect();
  const RemoteKey key = rail.Share(memory, Rights::kWrite);
  Finding found;
  if (!rail.is_target()) {
    found.latency_ns =
        MedianLatencyNs(rail, {.local = First(memory, 8), .remote = key}, length / 4);
    found.bytes_per_s = BytesPerSecond(
        rail, {.local = memory, .remote = key, .count = SIZE_MAX, .depth = 8}, length);
    found.detail = fmt::format("{:.1f} MB/s; a small write completes in {}",
                               static_cast<double>(found.bytes_per_s) / 1e6,
                               RoundDuration(Duration(found.latency_ns)));
  }
  rail.Swap();
  return found;
}

Finding DeadPeerGivesAnError(Rail& rail) {
  const Segment memory = rail.Allocate(64);
  rail.Connect();
  const RemoteKey key = rail.Share(memory, Rights::kWrite);
  if (rail.is_target()) rail.Vanish();
  rail.Swap();
  if (rail.is_target()) return {};
  const TimePoint start = Now();
  const Status status = rail.Perform({.local = memory, .remote = key});
  if (status.ok() || status.code() == Code::kTimeout) {
    return Fail("a write to a peer that has gone " + (status.ok() ? "succeeds" : status.message()),
                "each lost peer will displace the lanes of all others. Update the EFA driver and "
                "libfabric, and report this output");
  }
  const Duration took = Now() - start;
  return {.detail = "a write to a peer that has gone fails after " + RoundDuration(took),
          .error_after_ns = static_cast<uint64_t>(took.count())};
}

}  // namespace fenceline::check
