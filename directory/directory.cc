#include <fenceline/directory.h>

#include <algorithm>

#include "directory/membership.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline {

// What the handle holds. The membership has a thread of its own, which shares it.
struct internal::DirectoryState final : Counted {
  DirectoryState(Core& core, std::shared_ptr<Membership> membership)
      : Counted(core), membership(std::move(membership)) {}

  std::shared_ptr<Membership> membership;
};

namespace {

using internal::DirectoryState;
using internal::Enter;
using internal::Entering;
using internal::Failure;
using internal::Loop;
using internal::Membership;
using internal::Printable;

constexpr size_t kMaxMemberNameBytes = 255;

Status DirectoryClosed() { return {Code::kClosed, "the directory or its engine is closed"}; }

Status NormalizeEndpoints(std::vector<std::string>& endpoints) {
  if (endpoints.empty())
    return {Code::kInvalidArgument, "etcd has no endpoint; give one, as in http://127.0.0.1:2379"};
  for (std::string& endpoint : endpoints) {
    endpoint = std::string(internal::Trim(endpoint));
    while (endpoint.ends_with('/')) endpoint.pop_back();
    // It would end up in logs.
    if (endpoint.find('@') != std::string::npos) {
      return {Code::kInvalidArgument,
              "an etcd endpoint has credentials in it; give them as user and password"};
    }
    const std::string lowercase = internal::Lowercase(endpoint);
    if (lowercase.starts_with("http://") || lowercase.starts_with("https://")) continue;
    return Failure(Code::kInvalidArgument,
                   "'{}' is not an etcd endpoint; write http://HOST:PORT or https://HOST:PORT",
                   Printable(endpoint, 128));
  }
  return {};
}

Status Complete(DirectoryOptions& options, Loop& loop) {
  if (loop.closed()) return internal::EngineClosed();
  if (loop.host().has_virtual_time()) {
    return {Code::kUnsupported, "a simulated cluster cannot reach etcd; use AdvanceEpoch() there"};
  }
  if (options.name.size() > kMaxMemberNameBytes) {
    return Failure(Code::kInvalidArgument, "the name has {} bytes; give it at most {}",
                   options.name.size(), kMaxMemberNameBytes);
  }
  if (options.lease < std::chrono::seconds(2) || options.lease > std::chrono::hours(1)) {
    return Failure(Code::kInvalidArgument, "the lease is {}; set it from 2s to 1h",
                   internal::FormatDuration(options.lease));
  }
  if (Status status = NormalizeEndpoints(options.etcd.endpoints); !status.ok()) return status;
  if (options.name.empty()) return {};
  if (!options.address.empty()) return loop.core().control().CheckAddress(options.address);
  return loop.AddressForPeers("DirectoryOptions::address").status();
}

Result<std::string> AwaitAddress(Loop& loop, const Membership& membership, std::string_view name,
                                 Duration timeout) {
  const std::string key(name);
  const auto has_address = [&] {
    return membership.members().contains(key) && !membership.members().at(key).value.empty();
  };
  loop.Drive(loop.core().After(timeout),
             [&] { return loop.closed() || membership.fenced() || has_address(); });
  if (loop.closed()) return DirectoryClosed();
  if (membership.fenced()) return membership.status();
  if (has_address()) return membership.members().at(key).value;
  if (membership.members().contains(key)) {
    return Failure(Code::kTimeout, "'{}' is in the directory with no address; have it Listen()",
                   Printable(name, kMaxMemberNameBytes));
  }
  return Failure(Code::kTimeout, "'{}' is not in the directory: {}",
                 Printable(name, kMaxMemberNameBytes),
                 membership.status().ok() ? "check the name and the deployment"
                                          : membership.status().message());
}

}  // namespace

Result<Directory> Directory::Join(Engine& engine, DirectoryOptions options) try {
  const Status status = Enter(engine, [&](Loop& loop) { return Complete(options, loop); });
  if (!status.ok()) return status;
  const std::shared_ptr<Loop> loop = internal::Access::loop(engine);
  auto membership =
      std::make_shared<Membership>(loop, std::move(options), loop->core().settings().deployment);
  Directory directory;
  {
    const internal::Entry entry(*loop);
    auto& state = internal::New<DirectoryState>(loop->core(), membership);
    internal::Access::Bind(directory.handle_, *loop, state,
                           [](Loop& its_loop, DirectoryState& leaving) {
                             std::shared_ptr<Membership> last = std::move(leaving.membership);
                             const Loop::Unlock unlock(its_loop);
                             std::exchange(last, nullptr)->Leave();
                           });
  }
  membership->Join();
  return directory;
} catch (const Error& error) {
  return Status(error.code(), error.what());
}

Result<std::string> Directory::Resolve(std::string_view name, Duration timeout) const {
  // A callback may destroy this Directory meanwhile. Its callbacks then go after the lock.
  std::shared_ptr<Membership> membership;
  return Enter(handle_, [&](const DirectoryState& state, Loop& loop) {
    membership = state.membership;
    return AwaitAddress(loop, *membership, name, timeout);
  });
}

std::map<std::string, std::string> Directory::members() const {
  return Enter<Entering::kQuiet>(handle_, [](const DirectoryState& state) {
    std::map<std::string, std::string> members;
    for (const auto& [name, entry] : state.membership->members()) members[name] = entry.value;
    return members;
  });
}

uint64_t Directory::epoch() const {
  return Enter<Entering::kQuiet>(
      handle_, [](const DirectoryState& state) { return Number(state.core().epoch()); });
}

Status Directory::status() const {
  return Enter<Entering::kQuiet>(handle_, [](const DirectoryState& state, const Loop& loop) {
    return loop.closed() ? DirectoryClosed() : state.membership->status();
  });
}

}  // namespace fenceline
