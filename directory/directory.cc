#include <fenceline/directory.h>

#include <algorithm>

#include "directory/membership.h"
#include "transport/base/errors.h"
#include "transport/base/text.h"

namespace fenceline {
namespace {

using internal::Failure;
using internal::Loop;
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

}  // namespace

Result<Directory> Directory::Join(Engine& engine, DirectoryOptions options) try {
  const std::shared_ptr<Loop> loop = internal::Access::loop(engine);
  if (loop == nullptr) return internal::EngineClosed();
  {
    const Loop::QuietLock lock(*loop);
    if (Status status = Complete(options, *loop); !status.ok()) return status;
  }
  Directory directory;
  directory.membership_ = std::make_shared<internal::Membership>(
      loop, std::move(options), loop->core().settings().deployment);
  directory.membership_->Join();
  return directory;
} catch (const Error& error) {
  return Status(error.code(), error.what());
}

Directory& Directory::operator=(Directory&& other) noexcept {
  Directory old(std::move(other));
  std::swap(membership_, old.membership_);
  return *this;
}

Directory::~Directory() {
  if (membership_ != nullptr && !membership_->loop().LeakIfInherited(membership_))
    membership_->Leave();
}

Result<std::string> Directory::Resolve(std::string_view name, Duration timeout) const {
  // Our own reference: a callback that runs meanwhile may destroy this Directory.
  const std::shared_ptr<internal::Membership> membership = membership_;
  if (membership == nullptr) return DirectoryClosed();
  Loop& loop = membership->loop();
  const Loop::Lock lock(loop);
  const std::string key(name);
  const auto has_address = [&] {
    return membership->members().contains(key) && !membership->members().at(key).value.empty();
  };
  loop.Drive(internal::Later(loop.Tick(), timeout),
             [&] { return loop.closed() || membership->fenced() || has_address(); });
  if (loop.closed()) return DirectoryClosed();
  if (membership->fenced()) return membership->status();
  if (has_address()) return membership->members().at(key).value;
  if (membership->members().contains(key)) {
    return Failure(Code::kTimeout, "'{}' is in the directory with no address; have it Listen()",
                   Printable(name, kMaxMemberNameBytes));
  }
  return Failure(Code::kTimeout, "'{}' is not in the directory: {}",
                 Printable(name, kMaxMemberNameBytes),
                 membership->status().ok() ? "check the name and the deployment"
                                           : membership->status().message());
}

std::map<std::string, std::string> Directory::members() const {
  std::map<std::string, std::string> members;
  if (membership_ == nullptr) return members;
  const Loop::QuietLock lock(membership_->loop());
  for (const auto& [name, member] : membership_->members()) members[name] = member.value;
  return members;
}

uint64_t Directory::epoch() const {
  if (membership_ == nullptr) return 0;
  const Loop::QuietLock lock(membership_->loop());
  return Number(membership_->loop().core().epoch());
}

Status Directory::status() const {
  if (membership_ == nullptr || membership_->loop().inherited()) return DirectoryClosed();
  const Loop::QuietLock lock(membership_->loop());
  return membership_->loop().closed() ? DirectoryClosed() : membership_->status();
}

}  // namespace fenceline
